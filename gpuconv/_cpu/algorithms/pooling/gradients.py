"""The gradients of pooling, in the reproducible order: each window adds to its cells in turn."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.partition import (
    INDEX_BYTES,
    Block,
    Region,
    block_shape,
    covering,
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
    """Cuts some windows into blocks that are consecutive in row-major order."""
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
    if all(len(some) == size for some, size in zip(cells[1:], sizes[1:], strict=True)):
        flat -= cells[0].start * prod(sizes[1:])
        return flat, (flat >= 0) & (flat < prod(map(len, cells)))
    positions = zip(np.unravel_index(flat.ravel(), sizes), cells, strict=True)
    found, lengths = [at - some.start for at, some in positions], tuple(map(len, cells))
    within = ((at >= 0) & (at < length) for at, length in zip(found, lengths, strict=True))
    moved = np.ravel_multi_index(found, lengths, mode="clip")
    return moved.reshape(flat.shape), reduce(np.logical_and, within).reshape(flat.shape)


def _add_to_winners(
    searcher: Searcher, problem: Problem, cells: Block, planes: Block, block: Block
) -> _Add:
    winners, sizes = Winners(problem, block, searcher.search(problem, block)), problem.shapes.x[3:]
    shape = tuple(map(len, cells))

    def add(operands: Operands[Any], sums: Sums, scratch: Scratch) -> None:
        flat = winners.find(operands.values, scratch, bits=False)[1]
        y, ours = operands.y[winners.index].astype(problem.sum_dtype, copy=False), None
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
        chunk = searcher.block_shape(problem, extents)

    def plan_part(part: Block) -> _Add:
        pairs = zip(reached, slices(part), strict=True)
        return plan(part[:3], tuple(whole[some] for whole, some in pairs))

    parts = Grid(extents, chunk, plan_part)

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
    shape = shared_evenly(extents, shape, threads, range(len(extents)))
    plan = partial(_gradient, problem, None if averaging else searcher)
    scratch_bytes = (32 if needs_runs(problem) else 16) * prod(shape) + searcher.scratch_bytes
    return run_on_grid(extents, shape, plan, threads, scratch_bytes)
