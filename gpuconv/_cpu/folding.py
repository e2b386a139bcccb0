"""The input gradient under a padding mode: the gradient of the padded input, folded back.

Axes are folded one at a time, the last first, and each cell sums the positions that stand for it
in ascending order, however the work is cut.
"""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, as_slice, sources
from gpuconv._core.partition import Block, block_shape, box, covering, cut, inside, rebased, slices
from gpuconv._core.problem import Operands, Problem, Shape

from .results import write

RunPart = Callable[[Problem, Operands[Any]], None]

_FEW = 32
"""Positions of padding that are cheaper to add one by one than with `np.add.at` (an estimate)."""
_SCAN = 1 << 18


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


def fold_in_parts(
    problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart
) -> None:
    """Give `run` input gradients with zero padding, whose results are in the sum dtype."""
    dtype, extents = problem.sum_dtype, problem.shapes.x
    halos = [min(max(0, len(axis.reach) - axis.size), 4 * axis.size + 64) for axis in problem.axes]

    def cost(shape: Shape) -> int:
        lengths = [n + min(halo, 4 * n + 64) for n, halo in zip(shape[3:], halos, strict=True)]
        outputs = (
            min(a.out, n // a.stride + 1) for a, n in zip(problem.axes, lengths, strict=True)
        )
        planes = shape[2] * prod(lengths) * (problem.rank + 1) + problem.filters * prod(outputs)
        return shape[0] * shape[1] * planes * dtype.itemsize

    shape = block_shape(extents, cost, limit=max(limit_bytes, 2 * cost((1,) * len(extents))))
    longest = [n + min(halo, 4 * n + 64) for n, halo in zip(shape[3:], halos, strict=True)]

    def stretches(number: int, cells: range) -> Iterator[range]:
        axis = problem.axes[number]
        for stretch in _stretches(axis, cells):
            while stretch := range(_next_read(axis, stretch.start), stretch.stop):
                yield stretch[: longest[number]]
                stretch = stretch[longest[number] :]

    def empty(block: Block) -> Array:
        n, g, c, *spatial = map(len, block)
        if problem.channels_last:
            return np.moveaxis(np.empty((n, *spatial, g, c), dtype), (-2, -1), (1, 2))
        return np.empty((n, g, c, *spatial), dtype)

    def unfolded(block: Block) -> Array:
        """The gradient at these positions."""
        n, g, c = slices(block[:3])
        outputs = [covering(a, at) for a, at in zip(problem.axes, block[3:], strict=True)]
        triples = zip(problem.axes, outputs, block[3:], strict=True)
        part = problem.but(
            axes=tuple(
                rebased(a.part(out), at)._replace(overhang=0, mode="zeros")
                for a, out, at in triples
            ),
            batch=len(block[0]),
            groups=len(block[1]),
            channels=len(block[2]),
            x=dtype,
        )
        y, x = operands.y[(n, g, slice(None), *slices(outputs))], empty(block)
        run(part, Operands.of(x=x, y=y, weight=operands.weight[g, :, c]))
        return x

    def folded(block: Block, number: int) -> Array:
        """The block holds positions along the axes before `number`, and cells from there on."""
        if number == problem.rank:
            return unfolded(block)
        at, sums = 3 + number, empty(block)
        sums.fill(0)
        for positions in stretches(number, block[at]):
            values = folded((*block[:at], positions, *block[at + 1 :]), number + 1)
            axis = problem.axes[number]
            _add_back(values.swapaxes(0, at), positions, sums.swapaxes(0, at), block[at], axis)
        return sums

    for block in cut(box(extents), shape):
        write(folded(block, 0), operands.x[slices(block)], problem.dtype)
