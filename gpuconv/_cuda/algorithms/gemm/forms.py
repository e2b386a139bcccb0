"""The ways to read a problem as the one GEMM that ``gemm_loader.cuh`` knows, and to pack for it."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

from gpuconv._core.geometry import Axis, round_up
from gpuconv._core.problem import Operands, Problem, swap, swap_operands
from gpuconv._cuda.algorithms import copy, params
from gpuconv._cuda.algorithms.params import Flow
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from .cores import Core


class Form(NamedTuple):
    """A convolution or input gradient, with rows (sample, *out) and terms (channel, *taps)."""

    problem: Problem
    terms_adjacent: bool
    """Whether the loader reads along channels. Otherwise it reads along samples and filters."""
    view: Callable[[Operands[Any]], Flow]
    """From the operands of the original problem."""
    label: str = ""


def forms(problem: Problem, operands: Operands[Any]) -> Iterator[Form]:
    if problem.kind == "grad_weight":
        swapped = swap(problem)
        yield Form(swapped, False, lambda views: params.flow(swapped, swap_operands(views)))
    else:
        yield Form(problem, True, lambda views: params.flow(problem, views))
    pointwise = all(
        a.taps == a.stride == 1 and a.out == a.size and not a.before for a in problem.axes
    )
    if pointwise and all(_pixels(t) and not params.stored_last(t) for t in operands[:2]):
        yield from _pointwise_forms(problem)


def _pixels(tensor: Tensor) -> Any:
    """A view with one spatial axis, or None."""
    return tensor.reshaped((*tensor.shape[:3], prod(tensor.shape[3:])))


def _pointwise_forms(problem: Problem) -> Iterator[Form]:
    """With one tap, channels-first data needs no packing: the loader reads along its pixels."""
    batch, pixels = problem.batch, problem.windows

    def flat(views: Operands[Any]) -> Operands[Any]:
        return Operands.of(**{role: _pixels(getattr(views, role)) for role in ("x", "y", "weight")})

    def summing_pixels(views: Operands[Any]) -> Flow:
        x, y, weight = flat(views)[:3]
        return Flow(x.transpose(2, 1, 3, 0), weight.transpose(2, 0, 1, 3), y.transpose(1, 2, 3, 0))

    def by_sample(views: Operands[Any]) -> Flow:
        source, result, weight = params.flow(problem, flat(views))
        return Flow(source.transpose(3, 0, 2, 1), result.transpose(3, 0, 2, 1), weight)

    plain = problem.but(kind="conv", axes=(Axis(1, 1, out=1),), y=problem.dtype)
    if problem.kind == "grad_weight":  # Pixels become channels, and samples taps.
        axes = (Axis(batch, batch, out=1),)
        yield Form(
            plain.but(axes=axes, batch=problem.channels, channels=pixels),
            True,
            summing_pixels,
            "pixels,",
        )
    elif problem.groups == 1:  # Pixels become samples, and samples groups that share the weight.
        if problem.transposed:
            plain = plain.but(channels=problem.filters, filters=problem.channels)
        yield Form(plain.but(batch=pixels, groups=batch), False, by_sample, "pixels,")


class Factor(NamedTuple):
    """One operand, as the loader will read it."""

    tensor: Tensor
    gather: bool = False
    low: int = 0
    """Cells from a high TF32 part to its low part."""


def factor(
    program: Program, tensor: Tensor, axis: int, core: Core, gather: bool, alarm: Tensor | None
) -> Factor:
    """An operand as it is, if the loader can read it so, or else packed with `axis` fastest."""
    if tensor.dtype == core.factor and core.transform == "convert":
        if tensor.vector(axis) == core.chunk:
            return Factor(tensor)
        if gather and tensor.shape[axis] % core.chunk == 0:
            return Factor(tensor, gather=True)
    others = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    order = list(range(len(others)))
    order.insert(axis, len(others))
    shape = (*others, round_up(tensor.shape[axis], core.chunk))
    parts = program.empty((1 + core.split, *shape), core.factor)
    high, low = parts[0].transpose(*order), parts.steps[0]
    copy.pack(program, tensor, high, axis, core.transform, low, alarm)
    return Factor(high, low=low)


class Phase(NamedTuple):
    taps: range
    cells: range
    before: int


class Gemm(NamedTuple):
    """A form, on a core, with its operands ready."""

    problem: Problem
    terms_adjacent: bool
    core: Core
    source: Factor
    weight: Factor

    @property
    def adjacent(self) -> int:
        """The channels or samples along the lines of a tile."""
        return round_up(self.source.tensor.shape[2 if self.terms_adjacent else 0], self.core.chunk)

    @property
    def interleave(self) -> int:
        """The phases of the last axis that become columns."""
        problem, last = self.problem, self.problem.axes[-1]
        tiled = last.span == last.taps == last.stride and last.reach == range(last.size)
        wanted = problem.transposed and not problem.channels_last and last.stride in (2, 4)
        return last.stride if tiled and wanted else 1

    @property
    def columns(self) -> int:
        problem = self.problem
        return (problem.channels if problem.transposed else problem.filters) * self.interleave

    def padded(self) -> list[bool]:
        """Along which axes a term may miss the source, in any phase."""
        if self.problem.transposed:
            return [any(phase.axis.padded for phase in a.phases()) for a in self.problem.axes]
        return [axis.padded for axis in self.problem.axes]

    def phases(self) -> list[list[Phase]]:
        """For each axis. A phase with no taps still writes its cells."""
        axes = self.problem.axes
        if not self.problem.transposed:
            return [[Phase(range(a.taps), range(a.out), a.before)] for a in axes]
        every = [[a.phase(r) for r in range(min(a.stride, a.size))] for a in axes]
        if self.interleave > 1:
            del every[-1][1:]
            every[-1][0] = every[-1][0]._replace(taps=range(1))
        return [[Phase(p.taps, p.cells, p.axis.before) for p in axis] for axis in every]
