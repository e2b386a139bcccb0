"""The gradients of pooling, in the reproducible order: each window adds to its cells in turn."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.partition import (
    INDEX_BYTES,
    Block,
    Region,
    block_shape,
    covering,
    cube_shape,
    inside,
    restricted_axes,
    slices,
)
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import needs_runs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, shared_evenly
from gpuconv._cpu.sums import Sums, start_sums

from .windows import Search, Winners, Work, divisors, real_axes, run_on_grid

_CELLS = 1 << 18
_PLANE_CELLS = 1 << 21
"""The largest block. Windows that straddle blocks are searched once for each."""

_Add = Callable[[Operands[Any], Sums, Scratch], None]
"""Adds what some windows send to a block of `x`."""


class Searcher(NamedTuple):
    """A way to find the winners."""

    search: Callable[[Problem, Block], Search]
    block_shape: Callable[[Problem, Shape], Shape]
    """How many of some windows to search at once."""
    scratch_bytes: int


@cached
def _spread(axis: Axis) -> list[tuple[slice, slice]]:
    """Pairs of cells and of outputs that read them, such that each cell's outputs ascend.

    A pair has one tap or one output, whichever makes fewer pairs.
    """
    by_tap = axis.taps <= axis.out
    along = axis if by_tap else axis.swapped()
    steps = []
    for one in covering(along.swapped(), range(axis.size))[:: -1 if by_tap else 1]:
        positions = along.positions(one)
        if many := inside(positions, axis.size):
            outputs = as_slice(many) if by_tap else slice(one, one + 1)
            steps.append((as_slice(positions[as_slice(many)]), outputs))
    charge(len(steps) * INDEX_BYTES)
    return steps


def _add_shares(problem: Problem, cells: Block, planes: Block, block: Block) -> _Add:
    axes = restricted_axes(real_axes(problem), Region(outputs=block[3:], cells=cells[3:]))
    index, divisor, ours = slices(block), divisors(problem, block[3:]), slices(planes)
    overlapping = any(axis.span > axis.stride for axis in problem.axes)

    def add(operands: Operands[Any], sums: Sums, _: Scratch) -> None:
        shares = operands.y[index].astype(problem.sum_dtype, copy=False) / divisor()
        shares += 0  # As a sum that starts at +0 does, this turns -0 into +0.
        for steps in product(*map(_spread, axes)):
            to, outputs = zip(*steps, strict=True)
            if overlapping:
                sums.add_to(itemgetter((*ours, *to)), shares[(..., *outputs)])
            else:
                sums.array[(*ours, *to)] = shares[(..., *outputs)]

    return add


def _among(flat: Array, sizes: Shape, cells: Sequence[range]) -> tuple[Array, Array]:
    """Turn indices in a plane into indices in a box of it, and say which of them lie there."""
    first, last = (np.ravel_multi_index([some[end] for some in cells], sizes) for end in (0, -1))
    if last - first + 1 == prod(map(len, cells)):
        flat -= first
        return flat, (flat >= 0) & (flat <= last - first)
    positions = zip(np.unravel_index(flat.ravel(), sizes), cells, strict=True)
    found, lengths = [at - some.start for at, some in positions], tuple(map(len, cells))
    within = ((at >= 0) & (at < length) for at, length in zip(found, lengths, strict=True))
    moved = np.ravel_multi_index(found, lengths, mode="clip")
    return moved.reshape(flat.shape), reduce(np.logical_and, within).reshape(flat.shape)


def _within(block: Block, part: Block) -> Block:
    """A part of a block, counted from the start of the whole array."""
    return tuple(whole[some] for whole, some in zip(block, slices(part), strict=True))


def _add_to_winners(
    searcher: Searcher, problem: Problem, cells: Block, planes: Block, block: Block
) -> _Add:
    sizes, shape, extents = problem.shapes.x[3:], tuple(map(len, cells)), tuple(map(len, block))

    def plan(tile: Block) -> tuple[tuple[slice, ...], Winners]:
        windows = _within(block, tile)
        return slices(tile), Winners(problem, windows, searcher.search(problem, windows))

    tiles = Grid(extents, searcher.block_shape(problem, extents), plan)

    def find(values: Array, scratch: Scratch) -> Array:
        if len(tiles) == 1:
            return np.asarray(tiles[0][1].find(values, scratch, bits=False)[1])
        flat = scratch.array("winners", extents, INT64)
        for index, winners in tiles:
            flat[index] = winners.find(values, scratch, bits=False)[1]
        return flat

    def add(operands: Operands[Any], sums: Sums, scratch: Scratch) -> None:
        flat = find(operands.values, scratch)
        y, ours = operands.y[slices(block)].astype(problem.sum_dtype, copy=False), None
        if shape[3:] != sizes:
            flat, ours = _among(flat, sizes, cells[3:])
        if prod(shape[:3]) > 1:
            starts = np.arange(0, prod(shape), prod(shape[3:]))
            flat += starts.reshape(*shape[:3], *[1] * len(sizes))[slices(planes)]
        if ours is None:
            sums.scatter(flat.ravel(), y.ravel())
        else:
            sums.scatter(flat[ours], y[ours])

    return add


def _outermost(shape: Shape) -> int:
    """The first axis along which a block has more than one cell."""
    return next((number for number, length in enumerate(shape) if length > 1), 0)


def _gradient(problem: Problem, searcher: Searcher | None, block: Block) -> Work:
    """A block of `x`, from the blocks of `y` that reach it, in row-major order."""
    axes, index, shape = real_axes(problem), slices(block), tuple(map(len, block))
    cells = tuple(range(c.start, min(c.stop, a.size)) for a, c in zip(axes, block[3:], strict=True))
    reached = (*block[:3], *(covering(a, c) if c else c for a, c in zip(axes, cells, strict=True)))
    extents, long, order = tuple(map(len, reached)), needs_runs(problem), None
    if searcher is None:
        plan = partial(_add_shares, problem, (*block[:3], *cells))
        chunk = block_shape(extents, limit=2 * _CELLS)
        order = (0, *range(3, len(shape)), 1, 2) if problem.channels_last else None
    else:
        plan = partial(_add_to_winners, searcher, problem, block)
        # Windows add in row-major order, so a chunk is consecutive, and holds whole tiles.
        tile = searcher.block_shape(problem, extents)
        outer = _outermost(tile)
        chunk = block_shape((*tile[: outer + 1], *extents[outer + 1 :]), limit=_PLANE_CELLS // 2)
    parts = Grid(extents, chunk, lambda part: plan(part[:3], _within(reached, part)))

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        array = target = operands.x[index]
        stored = target if order is None else target.transpose(order)
        if not (target.dtype == problem.dtype == problem.sum_dtype and stored.flags.c_contiguous):
            array = scratch.array("gradient", shape, problem.sum_dtype, order)
        sums = start_sums(array, long)
        for add in parts:
            add(operands, sums, scratch)
        if sums.finish() is not target:
            write(array, target, problem.dtype)

    return work


def prepare(problem: Problem, threads: int, searcher: Searcher) -> Run:
    extents, averaging = problem.shapes.x, problem.kind == "avg_pool_grad"
    shape = block_shape(extents, limit=min(max(_CELLS, prod(extents[3:])), _PLANE_CELLS))
    if not averaging and shape[3] < min(extents[3], 2 * problem.axes[0].span):
        # Slabs thinner than the window would search most windows many times.
        shape = cube_shape((1, 1, 1, *extents[3:]), prod, _PLANE_CELLS, 3)
    # Cutting no further inwards keeps a block consecutive.
    shape = shared_evenly(extents, shape, threads, range(_outermost(shape) + 1))
    plan = partial(_gradient, problem, None if averaging else searcher)
    scratch_bytes = (32 if needs_runs(problem) else 16) * prod(shape) + searcher.scratch_bytes
    return run_on_grid(extents, shape, plan, threads, scratch_bytes)
