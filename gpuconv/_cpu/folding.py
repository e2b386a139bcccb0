"""A gradient under a padding mode: the gradient of the padded input, folded back.

Axes are folded one at a time, the last first, and each cell sums the positions that stand for it
in ascending order, however the work is cut.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, as_slice, sources
from gpuconv._core.lowering import empty_planes
from gpuconv._core.partition import (
    INDEX_BYTES,
    Block,
    Region,
    block_shape,
    box,
    cube_shape,
    cut,
    inside,
    relative,
    restrict,
    restricted_axes,
    slices,
    trailing,
    window_span,
)
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Shape
from gpuconv._core.summation import folding_needs_runs

from .results import write
from .sums import LongSums

RunPart = Callable[[Problem, Operands[Any]], None]
Spread = Callable[[Callable[[Block], Any], Iterable[Block]], Iterable[Any]]
"""`map`, or a function like it that makes its calls on other threads."""

_FEW = 32
"""Positions of padding that are cheaper to add one by one than with `np.add.at` (an estimate)."""
_SCAN = 1 << 18
"""Positions of padding that are looked up at a time."""


def _next_read(axis: Axis, position: int) -> int:
    """The first position from this one on that some window reads, or the end of their reach."""
    axis = axis if axis.taps <= axis.out else axis.swapped()
    firsts = np.arange(axis.taps) * axis.dilation - axis.before
    steps = np.maximum(0, -((firsts - position) // axis.stride))
    return int((firsts + steps * axis.stride)[steps < axis.out].min(initial=axis.reach.stop))


@cached
def _stretches(axis: Axis, cells: range) -> list[range]:
    """Ascending ranges of positions that stand for these cells, and hold all that are read."""
    found: list[range] = []
    start = axis.reach.start
    while start < axis.reach.stop:
        stop = min(start + _SCAN, axis.reach.stop)
        if start >= 0 and stop <= axis.size:  # Real cells need no table.
            stop = min(axis.size, axis.reach.stop)
            edges = [max(start, cells.start), min(stop, cells.stop)]
        else:
            table = sources(range(start, stop), axis.size, axis.mode)
            ours = (table >= cells.start) & (table < cells.stop)
            edges = (np.flatnonzero(np.diff(ours, prepend=False, append=False)) + start).tolist()
        found += filter(None, map(range, edges[::2], edges[1::2]))
        start = _next_read(axis, stop)
    charge(len(found) * INDEX_BYTES)
    return found


def _add_back(values: Array, positions: range, target: Array, cells: range, axis: Axis) -> None:
    """Along the first axis, add each position's values to the cell that it stands for."""
    size, mode = axis.size, axis.mode
    real = inside(positions, size)
    for side in (range(real.start), real, range(real.stop, len(positions))):
        some, at = values[as_slice(side)], positions[as_slice(side)]
        if side is real:
            target[at.start - cells.start :][: len(at)] += some
        elif len(side) > _FEW:
            np.add.at(target, sources(at, size, mode) - cells.start, some)
        else:
            for cell, value in zip(sources(at, size, mode) - cells.start, some, strict=True):
                target[cell] += value


def _add_back_in_runs(
    values: Array, positions: range, sums: LongSums, block: Block, at: int, axis: Axis
) -> None:
    """As `_add_back`, along axis `at` of a dense block."""
    found = list(np.nonzero(values))
    terms = values[*found]
    found[at] = (sources(positions, axis.size, axis.mode) - block[at].start)[found[at]]
    sums.scatter(np.ravel_multi_index(found, tuple(map(len, block))), terms)


def run_each(run: Callable[[Block], None], blocks: Iterable[Block], spread: Spread) -> None:
    for _ in spread(np.errstate(all="ignore")(run), blocks):
        pass


def with_padding(x: Array, axes: Sequence[Axis], positions: Block) -> Array:
    """What `x` holds at some positions: a copy, unless they are all real cells."""
    patch = Patch(list(map(Axis.cells_at, axes, positions)))
    if patch.view is not None:
        return np.asarray(x[patch.view])
    copy = np.empty_like(x, shape=(*x.shape[:3], *patch.shape))
    patch.fill(x, copy)
    return copy


def gradient_at(
    problem: Problem, operands: Operands[Any], run: RunPart, block: Block, dtype: DType
) -> Array:
    """The gradient at a block ``(N, G, C, *positions)`` of the padded input, before any folding."""
    region = Region.of_x(problem, block)
    if not all(region.outputs or ()):
        return np.zeros(tuple(map(len, block)), dtype)
    held = block[3:]
    if problem.pooling:  # Winners and divisors depend on whole windows.
        spans = map(window_span, restricted_axes(problem.axes, Region(outputs=region.outputs)))
        pairs = zip(held, spans, strict=True)
        held = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
    unfolded = problem.but(axes=tuple(a._replace(mode="zeros") for a in problem.axes), x=dtype)
    given = operands._replace(x=None, values=None)
    part, views = restrict(unfolded, given, region._replace(cells=held))
    if operands.values is not None:
        values = with_padding(operands.values[slices(block[:3])], problem.axes, held)
        views = views._replace(values=values)
    x: Array = empty_planes(np, part.shapes.x, dtype, problem.channels_last)
    run(part, views._replace(x=x))
    return np.asarray(x[trailing(relative(block[3:], held))])


def fold_in_parts(
    problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart, spread: Spread = map
) -> None:
    """Give `run` gradients with zero padding, whose results are in the sum dtype."""
    dtype, extents = problem.sum_dtype, problem.shapes.x
    halos = [min(max(0, len(axis.reach) - axis.size), 4 * axis.size + 64) for axis in problem.axes]

    # Long sums keep a total and a count for each cell, and some indices for each term.
    long = any(folding_needs_runs(axis, dtype) for axis in problem.axes)
    cell_bytes = dtype.itemsize * (8 if long else 1)

    def padded_lengths(shape: Shape) -> list[int]:
        """The most positions that a block takes at once, along each axis."""
        return [n + min(halo, 4 * n + 64) for n, halo in zip(shape[3:], halos, strict=True)]

    def cost(shape: Shape) -> int:
        lengths = padded_lengths(shape)
        outputs = (
            min(a.out, n // a.stride + 1) for a, n in zip(problem.axes, lengths, strict=True)
        )
        planes = shape[2] * prod(lengths) * (problem.rank + 1) + problem.filters * prod(outputs)
        return shape[0] * shape[1] * planes * cell_bytes

    limit = max(limit_bytes, 2 * cost((1,) * len(extents)))
    shape = cube_shape(block_shape(extents, cost, limit=limit, order=range(3)), cost, limit, 3)
    longest = padded_lengths(shape)

    def stretches(number: int, cells: range) -> Iterator[range]:
        axis = problem.axes[number]
        for stretch in _stretches(axis, cells):
            while stretch := range(_next_read(axis, stretch.start), stretch.stop):
                yield stretch[: longest[number]]
                stretch = stretch[longest[number] :]

    def folded(block: Block, number: int) -> Array:
        """The block holds positions along the axes before `number`, and cells from there on."""
        if number == problem.rank:
            return gradient_at(problem, operands, run, block, dtype)
        at, axis, lengths = 3 + number, problem.axes[number], tuple(map(len, block))
        if axis.mode == "zeros":
            return folded(block, number + 1)
        parts = (
            (folded((*block[:at], positions, *block[at + 1 :]), number + 1), positions)
            for positions in stretches(number, block[at])
        )
        if folding_needs_runs(axis, dtype):
            running = LongSums(np.empty(lengths, dtype))
            for values, positions in parts:
                _add_back_in_runs(values, positions, running, block, at, axis)
            return running.finish()
        sums: Array = empty_planes(np, lengths, dtype, problem.channels_last)
        sums.fill(0)
        for values, positions in parts:
            _add_back(values.swapaxes(0, at), positions, sums.swapaxes(0, at), block[at], axis)
        return sums

    def run_block(block: Block) -> None:
        write(folded(block, 0), operands.x[slices(block)], problem.dtype)

    run_each(run_block, cut(box(extents), shape), spread)
