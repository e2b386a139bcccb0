"""A problem as the one GEMM that ``gemm_loader.cuh`` knows, and the packing for it."""

from collections.abc import Callable
from math import prod
from typing import Any, Literal, NamedTuple

from gpuconv._core.geometry import Axis, Phase, round_up
from gpuconv._core.problem import Operands, Problem, swap, swap_operands
from gpuconv._cuda.algorithms import copy, params
from gpuconv._cuda.algorithms.params import Flow
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from .cores import Core

Access = Literal["direct", "gathered", "packed"]


class Form(NamedTuple):
    """A convolution or input gradient, with rows (sample, *out) and terms (channel, *taps)."""

    problem: Problem
    terms_adjacent: bool
    """Whether the loader reads along channels. Otherwise it reads along samples and filters."""
    view: Callable[[Operands[Any]], Flow]
    """From the operands of the original problem."""

    @property
    def line_axes(self) -> tuple[int, int]:
        """Along which the source and the weight are read."""
        return (2, 2) if self.terms_adjacent else (0, 1)

    def padded(self) -> list[bool]:
        """Along which axes a term may miss the source, in any phase.

        Where strided windows overlap, that depends on the remainder of the size. They always count
        as padded, so that all sizes share a kernel.
        """
        if self.problem.transposed:
            return [
                1 < axis.stride < axis.span or any(phase.axis.padded for phase in axis.phases())
                for axis in self.problem.axes
            ]
        return [axis.padded for axis in self.problem.axes]

    def phases(self) -> list[list[Phase]]:
        """For each axis. One with no taps still writes its cells."""
        axes = self.problem.axes
        if not self.problem.transposed:
            return [[Phase(range(a.out), range(a.taps), a)] for a in axes]
        return [[a.phase(r) for r in range(min(a.stride, a.size))] for a in axes]


def is_pointwise(problem: Problem) -> bool:
    return all(a.taps == a.stride == 1 and a.out == a.size and not a.before for a in problem.axes)


def form_of(problem: Problem, operands: Operands[Any], core: Core) -> Form:
    """With one tap, channels-first data needs no packing: the loader reads along its pixels."""
    flat = is_pointwise(problem) and not problem.channels_last and all(map(_pixels, operands[:2]))
    if problem.kind == "grad_weight":
        if flat:
            return _summing_pixels(problem)
        swapped = swap(problem)
        return Form(swapped, False, lambda views: params.flow(swapped, swap_operands(views)))
    if flat and problem.groups == 1 and core.name != "wgmma":
        return _sample_by_sample(problem)
    return Form(problem, True, lambda views: params.flow(problem, views))


def _pixels(tensor: Tensor) -> Any:
    """A view with one spatial axis, or None."""
    return tensor.reshaped((*tensor.shape[:3], prod(tensor.shape[3:])))


def _summing_pixels(problem: Problem) -> Form:
    """Pixels become channels, and samples taps."""

    def view(views: Operands[Any]) -> Flow:
        x, y, weight = map(_pixels, views[:3])
        return Flow(x.transpose(2, 1, 3, 0), weight.transpose(2, 0, 1, 3), y.transpose(1, 2, 3, 0))

    axes = (Axis(problem.batch, problem.batch, out=1),)
    counts = {"batch": problem.channels, "channels": problem.windows}
    return Form(problem.but(kind="conv", axes=axes, y=problem.dtype, **counts), True, view)


def _sample_by_sample(problem: Problem) -> Form:
    """Pixels become samples, and samples groups that share the weight."""

    def view(views: Operands[Any]) -> Flow:
        source, result, weight = map(_pixels, params.flow(problem, views))
        return Flow(source.transpose(3, 0, 2, 1), result.transpose(3, 0, 2, 1), weight)

    counts = {"batch": problem.windows, "groups": problem.batch}
    if problem.transposed:
        counts |= {"channels": problem.filters, "filters": problem.channels}
    axes = (Axis(1, 1, out=1),)
    return Form(problem.but(kind="conv", axes=axes, y=problem.dtype, **counts), False, view)


def access(tensor: Tensor, axis: int, core: Core, may_gather: bool) -> Access:
    """How the loader gets at an operand, which it reads in chunks along `axis`."""
    if tensor.dtype != core.factor or core.transform != "convert":
        return "packed"
    if tensor.vector(axis) == core.chunk:
        return "direct"
    apart = tensor.steps[axis] != 1 and tensor.shape[axis] % core.chunk == 0
    return "gathered" if may_gather and apart else "packed"


def packing_seconds(card: Card, tensor: Tensor, axis: int, core: Core) -> float:
    chunks = (
        tensor.size // tensor.shape[axis] * round_up(tensor.shape[axis], core.chunk) // core.chunk
    )
    nbytes = tensor.size * tensor.dtype.itemsize + chunks * 16 * (1 + core.tf32x3)
    return copy.seconds(card, chunks, core.chunk, nbytes)


def pack(
    program: Program, tensor: Tensor, axis: int, core: Core, is_source: bool
) -> tuple[Tensor, int]:
    """A copy with `axis` fastest, and the cells from a high TF32 part to its low part."""
    others = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    order = list(range(len(others)))
    order.insert(axis, len(others))
    shape = (*others, round_up(tensor.shape[axis], core.chunk))
    parts = program.empty((1 + core.tf32x3, *shape), core.factor)
    high, low = parts[0].transpose(*order), parts.steps[0]
    copy.pack(program, tensor, high, axis, core.transform, low, lenient=is_source)
    return high, low
