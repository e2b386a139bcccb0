"""What every way of pooling needs to know about its windows."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.dtypes import INT64, Array, DType, is_whole, sum_dtype
from gpuconv._core.geometry import Axis, ceil_div, sources
from gpuconv._core.partition import Block, covering, dense_steps, inside, lattice, slices, some_taps
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, run_blocks

Work = Callable[[Operands[Any], Scratch], None]
"""Computes one block of the result."""
Search = Callable[[Array, Scratch, bool], tuple[Array, Array]]
"""Takes a block's planes. Gives each window's first best cell or first NaN, and its tap's number.

Unless the last argument asks for exact bits, the cell may be the wrong one of two zeros or NaNs.
"""

SCRATCH_BYTES = 16 << 20
_KEPT_DIVISORS = 1 << 12


def real_axes(problem: Problem) -> list[Axis]:
    """The axes without cropped cells, and without the taps that never leave empty padding."""

    def real(axis: Axis) -> Axis:
        cropped = axis._replace(size=axis.real_end)
        return some_taps(cropped, covering(cropped.swapped(), range(cropped.size)))

    return [real(axis) if axis.mode == "zeros" else axis for axis in problem.axes]


def compared_dtype(problem: Problem) -> DType:
    """In which the cells of the forward input are compared."""
    return sum_dtype(problem.dtypes.values if problem.transposed else problem.dtype)


def worst(problem: Problem) -> Any:
    """The value that beats no other, which stands in for empty padding."""
    dtype = compared_dtype(problem)
    if dtype.kind == "b":
        return problem.minimum
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_whole(dtype) else (-np.inf, np.inf)
    return high if problem.minimum else low


def _counts(axis: Axis, include_padding: bool, outputs: range) -> Array:
    """`Axis.counts`, worked out only at the borders. It is one number if they all agree."""
    counted, starts = axis.counted(include_padding), axis.part(outputs).positions(0)
    shifted = range(starts.start - counted.start, starts.stop - counted.start, starts.step)
    whole = inside(shifted, max(0, len(counted) - axis.span + 1))
    if len(whole) == len(outputs):
        return np.array([axis.taps])
    counts = np.full(len(outputs), axis.taps)
    for border in (slice(whole.start), slice(whole.stop, None)):
        counts[border] = axis.counts(include_padding, outputs[border])
    return counts


def _divisors(problem: Problem, outputs: Sequence[range]) -> Array:
    if problem.divisor is not None:
        return np.array(problem.divisor, INT64).astype(problem.sum_dtype)
    pairs = zip(problem.axes, outputs, strict=True)
    counts = [_counts(axis, problem.count_include_pad, some) for axis, some in pairs]
    if problem.taps <= 2**24:  # Then no product rounds.
        counts = [count.astype(problem.sum_dtype) for count in counts]
    return np.asarray(reduce(np.multiply.outer, counts)).astype(problem.sum_dtype, copy=False)


def divisors(problem: Problem, outputs: Sequence[range]) -> Callable[[], Array]:
    """What gives these windows' divisors, in the sum dtype. Only a small table is kept."""
    table = _divisors(problem, outputs)
    if table.size > _KEPT_DIVISORS:
        return partial(_divisors, problem, outputs)
    charge(table.nbytes)
    return lambda: table


def _order_of(array: Array) -> Shape:
    return tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))


def _dense(array: Array) -> Array:
    """Ufuncs are slow to start on each short row of a view."""
    if array.transpose(_order_of(array)).flags.c_contiguous:
        return array
    copy(dense := np.empty_like(array), array)
    return dense


class Winners:
    """Finds the winning cells of a block of `y`, and where they are in their planes."""

    def __init__(self, problem: Problem, block: Block, search: Search) -> None:
        self.index, self._search = slices(block), search
        self._axes = [a.part(some) for a, some in zip(real_axes(problem), block[3:], strict=True)]
        self._sizes, self._worst = problem.shapes.x[3:], worst(problem)
        self._mapped = any(axis.with_mode(axis.mode).mode != "zeros" for axis in self._axes)
        self._borders: list[Any] = [
            (..., slice(ceil_div(axis.before, axis.stride)), *[slice(None)] * later)
            for later, axis in enumerate(reversed(self._axes))
            if axis.before > 0
        ]

    def find(self, x: Array, scratch: Scratch, bits: bool) -> tuple[Array, Array]:
        values, number = self._search(x[self.index[:2]], scratch, bits)
        # Empty padding can come first only where every cell ties with it. Then the first real
        # one wins.
        if self._mapped or any((values[border] == self._worst).any() for border in self._borders):
            return values, self._by_position(number)
        return values, self._by_offset(_dense(number), scratch)

    def indices(self, x: Array, scratch: Scratch) -> Array:
        return self.find(x, scratch, bits=False)[1]

    def _by_offset(self, number: Array, scratch: Scratch) -> Array:
        """For winners on real cells: narrow arithmetic, and one pass in int64."""
        axes, cells = self._axes, dense_steps(self._sizes, range(len(self._sizes)))
        steps = [axis.dilation * step for axis, step in zip(axes, cells, strict=True)]
        farthest = sum(step * axis.taps for step, axis in zip(steps, axes, strict=True))
        narrow = np.min_scalar_type(-1 - max(farthest, prod(axis.taps for axis in axes)))
        # Each whole row of taps adds what the step to the next row lacks, and so on outwards. The
        # parts may wrap around, but their sum fits.
        number = number.astype(narrow)
        offsets = number * steps[-1]
        for outer in reversed(range(len(axes) - 1)):
            taps = axes[outer + 1].taps
            number //= taps
            offsets += number * (steps[outer] - taps * steps[outer + 1])
        starts = lattice([axis.positions(0) for axis in axes], cells).reshape(number.shape[3:])
        flat = scratch.array("winners", number.shape, INT64, _order_of(number))
        flat[...] = offsets
        flat += starts
        return flat

    def _by_position(self, number: Array) -> Array:
        taps = np.unravel_index(number.ravel(), [axis.taps for axis in self._axes])
        starts = np.ix_(*(axis.positions(0) for axis in self._axes))
        flat = np.zeros(number.shape, INT64)
        for axis, size, start, tap in zip(self._axes, self._sizes, starts, taps, strict=True):
            at = start + tap.reshape(number.shape) * axis.dilation
            flat *= size
            if axis.mode == "zeros":
                flat += np.maximum(at, at % axis.dilation)
            else:
                flat += sources(at, size, axis.mode)
        return flat

    def write(self, dtype: DType, operands: Operands[Any], scratch: Scratch) -> None:
        """The block of a forward problem."""
        target = operands.y[self.index]
        if operands.indices is None:
            write(self._search(operands.x[self.index[:2]], scratch, True)[0], target, dtype)
        else:
            values, operands.indices[self.index] = self.find(operands.x, scratch, bits=True)
            write(values, target, dtype)


def run_on_grid(
    extents: Shape, shape: Shape, plan: Callable[[Block], Work], threads: int, scratch_bytes: int
) -> Run:
    grid = Grid(extents, shape, plan)
    return lambda operands: run_blocks(
        lambda work, scratch: work(operands, scratch), grid, threads, scratch_bytes, uses_blas=False
    )
