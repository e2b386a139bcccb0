"""The gradients of pooling, in the reproducible order: each window adds to its cells in turn."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import FLOAT64, INT64, Array, DType
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.partition import (
    INDEX_BYTES,
    Block,
    Region,
    block_shape,
    covering,
    cube_shape,
    dense_steps,
    inside,
    lattice,
    restricted_axes,
    slices,
)
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import needs_runs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, shared_evenly
from gpuconv._cpu.sums import Sums, start_sums

from .windows import Work, divisors, real_axes, run_on_grid

_FEW_CHANNELS = 16
_CELLS = 1 << 20
_PLANE_CELLS = 1 << 21
"""The largest block. Windows that straddle blocks are searched once for each."""

_Add = Callable[[Operands[Any], Sums, Scratch], None]
"""Adds what some windows send to a block of `x`."""


Find = Callable[[Array, Scratch], Array]
"""From the whole of the forward input, the indices of one block's winners, in scratch."""


class Searcher(NamedTuple):
    """A way to find the winners."""

    finder: Callable[[Block], Find]
    block_shape: Callable[[Shape], Shape]
    """How many of some windows to search at once."""
    scratch_bytes: int
    scatter: Callable[[Array, Array, Array], None] | None = None
    """Adds terms in turn to the cells at some indices, and skips those that are out of range."""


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


def _counts_terms(problem: Problem) -> bool:
    return needs_runs(problem) and problem.precision == "reproducible"


def adding_in(problem: Problem) -> DType:
    """Where the order is free, float64 spares counting each cell's terms into runs."""
    return FLOAT64 if needs_runs(problem) and not _counts_terms(problem) else problem.sum_dtype


def _overlap(problem: Problem) -> bool:
    return any(axis.span > axis.stride for axis in problem.axes)


def _add_shares(problem: Problem, cells: Block, planes: Block, block: Block) -> _Add:
    axes = restricted_axes(real_axes(problem), Region(outputs=block[3:], cells=cells[3:]))
    index, divisor, ours = slices(block), divisors(problem, block[3:]), slices(planes)
    overlapping, order = _overlap(problem), _order(problem)

    def add(operands: Operands[Any], sums: Sums, scratch: Scratch) -> None:
        shares = scratch.array("shares", tuple(map(len, block)), problem.sum_dtype, order)
        np.divide(operands.y[index].astype(shares.dtype, copy=False), divisor(), out=shares)
        shares += 0  # As a sum that starts at +0 does, this turns -0 into +0.
        for steps in product(*map(_spread, axes)):
            to, outputs = zip(*steps, strict=True)
            if overlapping:
                sums.add_to(itemgetter((*ours, *to)), shares[(..., *outputs)])
            else:
                sums.array[(*ours, *to)] = shares[(..., *outputs)]

    return add


def _order(problem: Problem) -> Shape:
    """Of the sums' axes. Overlapping windows add along rows, rather than over a few channels."""
    if problem.kind == "avg_pool_grad" and problem.groups < _FEW_CHANNELS and _overlap(problem):
        return tuple(range(3 + problem.rank))
    return problem.memory_order


def _among(flat: Array, sizes: Shape, cells: Sequence[range]) -> Array:
    """Turn indices in a plane into indices in a box of it. Those outside it are out of range."""
    first, last = (np.ravel_multi_index([some[end] for some in cells], sizes) for end in (0, -1))
    if last - first + 1 == prod(map(len, cells)):
        flat -= first
        return flat
    positions = zip(np.unravel_index(flat.ravel(), sizes), cells, strict=True)
    found, lengths = [at - some.start for at, some in positions], tuple(map(len, cells))
    within = ((at >= 0) & (at < length) for at, length in zip(found, lengths, strict=True))
    moved = np.ravel_multi_index(found, lengths, mode="clip")
    return np.reshape(np.where(reduce(np.logical_and, within), moved, -1), flat.shape)


def _within(block: Block, part: Block) -> Block:
    """A part of a block, counted from the start of the whole array."""
    return tuple(whole[some] for whole, some in zip(block, slices(part), strict=True))


def _add_to_winners(
    searcher: Searcher, problem: Problem, cells: Block, planes: Block, block: Block
) -> _Add:
    sizes, shape, extents = problem.shapes.x[3:], tuple(map(len, cells)), tuple(map(len, block))

    order = _order(problem)
    steps = dense_steps(shape, order)
    starts = lattice(planes, steps[:3]).reshape(*map(len, planes), *[1] * len(sizes))

    def plan(tile: Block) -> tuple[tuple[slice, ...], Find]:
        return slices(tile), searcher.finder(_within(block, tile))

    tiles = Grid(extents, searcher.block_shape(extents), plan)

    def find(values: Array, scratch: Scratch) -> Array:
        if len(tiles) == 1:
            return np.asarray(tiles[0][1](values, scratch))
        flat = scratch.array("all winners", extents, INT64, order)
        for index, find_some in tiles:
            flat[index] = find_some(values, scratch)
        return flat

    def add(operands: Operands[Any], sums: Sums, scratch: Scratch) -> None:
        flat = find(operands.values, scratch)
        if shape[3:] != sizes:  # Then the block is of one plane.
            flat = _among(flat, sizes, cells[3:])
        if steps[-1] > 1:
            flat *= steps[-1]
        if prod(shape[:3]) > 1:
            flat += starts
        y = np.require(operands.y[slices(block)], problem.sum_dtype, "A")
        to, terms = flat.transpose(order).ravel(), y.transpose(order).ravel()
        if searcher.scatter and not _counts_terms(problem):
            return searcher.scatter(sums.array.reshape(-1), to, terms)
        if shape[3:] != sizes:
            ours = (to >= 0) & (to < sums.array.size)
            to, terms = to[ours], terms[ours]
        if _overlap(problem):
            sums.scatter(to, terms.astype(sums.array.dtype, copy=False))
        else:  # Unlike `add.at`, this lets other threads run. A sum would turn -0 into +0 too.
            sums.array.reshape(-1)[to] = terms + 0

    return add


def _outermost(shape: Shape) -> int:
    """The first axis along which a block has more than one cell."""
    return next((number for number, length in enumerate(shape) if length > 1), 0)


def _gradient(problem: Problem, searcher: Searcher | None, block: Block) -> Work:
    """A block of `x`, from the blocks of `y` that reach it, in row-major order."""
    axes, index, shape = real_axes(problem), slices(block), tuple(map(len, block))
    cells = tuple(range(c.start, min(c.stop, a.size)) for a, c in zip(axes, block[3:], strict=True))
    reached = (*block[:3], *(covering(a, c) if c else c for a, c in zip(axes, cells, strict=True)))
    extents, long, order = tuple(map(len, reached)), _counts_terms(problem), _order(problem)
    if searcher is None:
        plan = partial(_add_shares, problem, (*block[:3], *cells))
        chunk = block_shape(extents, limit=2 * _CELLS)
    else:
        plan = partial(_add_to_winners, searcher, problem, block)
        # Windows add in row-major order, so a chunk is consecutive, and holds whole tiles.
        tile = searcher.block_shape(extents)
        outer = _outermost(tile)
        chunk = block_shape((*tile[: outer + 1], *extents[outer + 1 :]), limit=_PLANE_CELLS // 2)
    parts = Grid(extents, chunk, lambda part: plan(part[:3], _within(reached, part)))

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        array = target = operands.x[index]
        dense = target.transpose(order).flags.c_contiguous
        if not (dense and target.dtype == problem.dtype == adding_in(problem)):
            array = scratch.array("gradient", shape, adding_in(problem), order)
        sums = start_sums(array if searcher is None else array.transpose(order), long)
        for add in parts:
            add(operands, sums, scratch)
        sums.finish()
        if array is not target:
            write(array, target, problem.dtype)

    return work


def prepare(problem: Problem, threads: int, searcher: Searcher) -> Run:
    extents, averaging = problem.shapes.x, problem.kind == "avg_pool_grad"
    # Whole planes spare searching windows twice, and whole pixels spare transposing them.
    whole = prod(extents[1:] if problem.channels_last else extents[3:])
    shape = block_shape(extents, limit=min(max(_CELLS, whole), _PLANE_CELLS))
    if not averaging and shape[3] < min(extents[3], 2 * problem.axes[0].span):
        # Slabs thinner than the window would search most windows many times.
        shape = cube_shape((1, 1, 1, *extents[3:]), prod, _PLANE_CELLS, 3)
    # Cutting no further inwards keeps a block consecutive, and of whole planes or a part of one.
    shape = shared_evenly(extents, shape, threads, range(_outermost(shape) + 1))
    plan = partial(_gradient, problem, None if averaging else searcher)
    cell_bytes = 32 if _counts_terms(problem) else 12 + adding_in(problem).itemsize
    scratch_bytes = cell_bytes * prod(shape) + searcher.scratch_bytes
    return run_on_grid(extents, shape, plan, threads, scratch_bytes)
