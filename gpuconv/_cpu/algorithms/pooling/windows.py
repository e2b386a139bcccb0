"""What every way of pooling needs to know about its windows."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.dtypes import INT64, Array, DType, is_whole, sum_dtype
from gpuconv._core.geometry import Axis, sources
from gpuconv._core.partition import Block, covering, inside, slices, some_taps
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.results import write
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


def _flat(positions: Sequence[Array], sizes: Shape) -> Array:
    """The row-major index of every combination of these positions."""
    return reduce(np.add.outer, (at * prod(sizes[n:]) for n, at in enumerate(positions, 1)))


class Winners:
    """Finds the winning cells of a block of `y`, and where they are in their planes."""

    def __init__(self, problem: Problem, block: Block, search: Search) -> None:
        self.index, self._search = slices(block), search
        self._axes = [a.part(some) for a, some in zip(real_axes(problem), block[3:], strict=True)]
        self._sizes, self._worst = problem.shapes.x[3:], worst(problem)
        self._mapped = any(axis.with_mode(axis.mode).mode != "zeros" for axis in self._axes)

    def find(self, x: Array, scratch: Scratch, bits: bool) -> tuple[Array, Array]:
        values, number = self._search(x[self.index[:2]], scratch, bits)
        taps = []
        for axis in self._axes[:0:-1]:
            earlier = number // axis.taps
            taps.append(number - earlier * axis.taps)
            number = earlier
        taps = [number, *taps[::-1]]
        starts = [np.arange(axis.out) * axis.stride - axis.before for axis in self._axes]
        # Empty padding can come first only where every cell ties with it. Then the first real
        # one wins.
        padded = any(axis.before > 0 for axis in self._axes)
        if self._mapped or (padded and (values == self._worst).any()):
            return values, self._by_position(np.ix_(*starts), taps)
        return values, self._by_offset(starts, taps)

    def _by_offset(self, starts: list[Array], taps: list[Array]) -> Array:
        """For winners on real cells: narrow arithmetic, and one pass in int64."""
        steps = [a.dilation * prod(self._sizes[n:]) for n, a in enumerate(self._axes, 1)]
        farthest = sum(step * axis.taps for step, axis in zip(steps, self._axes, strict=True))
        narrow = np.int32 if farthest < 2**31 else np.int64
        offsets = np.multiply(taps[0], steps[0], dtype=narrow)
        for tap, step in zip(taps[1:], steps[1:], strict=True):
            offsets += tap if step == 1 else np.multiply(tap, step, dtype=narrow)
        return np.asarray(offsets + _flat(starts, self._sizes))

    def _by_position(self, starts: Sequence[Array], taps: list[Array]) -> Array:
        flat = np.zeros_like(taps[0], INT64)
        for axis, size, start, tap in zip(self._axes, self._sizes, starts, taps, strict=True):
            at = start + tap.astype(INT64) * axis.dilation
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
