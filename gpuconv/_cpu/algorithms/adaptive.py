"""Adaptive pooling and the gradient of its average, a block of the result at a time."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType
from gpuconv._core.partition import Block, block_shape, slices
from gpuconv._core.problem import Operands, Prepare, Problem, Run, Shape
from gpuconv._core.spans import Spans, cells_in_windows, windows_over_cells
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.threads import Grid, run_blocks, shared_evenly, worthwhile

from .span_reductions import InOrder, by_axes, first_largest

BLOCK_CELLS = 1 << 19
_CACHED_CELLS = 1 << 16
_KEPT_TABLE = 1 << 12
CELL_SECONDS = 1e-9
"""One core's time for each cell that a window meets (an estimate)."""


def run_by_blocks(
    extents: Shape, spans: Sequence[Spans], plan: Callable[[Block], Run], in_cache: bool = False
) -> Run:
    """Cut a result into blocks that meet a bounded number of cells, and run a plan for each.

    If `in_cache`, they are small enough for the cache, as long as they outweigh their halos.
    """

    def cost(shape: Shape) -> int:
        pairs = zip(shape[3:], spans, strict=True)
        met = (max(n, s.widest + min(s.limit, (n - 1) * s.scale // s.divisor)) for n, s in pairs)
        return prod(shape[:3]) * prod(met)

    threads = worthwhile(cost(extents) * CELL_SECONDS)
    slab = cost((1, 1, 1, 1, *extents[4:]))
    limit = min(BLOCK_CELLS, max(_CACHED_CELLS, 8 * slab)) if in_cache else BLOCK_CELLS
    shape = block_shape(extents, cost, limit=limit)
    shape = shared_evenly(extents, shape, threads, range(len(extents)))
    # Plans hold tables as long as a block's sides, so only those of short blocks are kept.
    long = sum(n * max(1, s.widest) for n, s in zip(shape[3:], spans, strict=True)) > _KEPT_TABLE

    def plan_each_time(block: Block) -> Run:
        return lambda operands: plan(block)(operands)

    grid, scratch_bytes = Grid(extents, shape, plan_each_time if long else plan), 32 * BLOCK_CELLS
    return lambda views: run_blocks(lambda run, _: run(views), grid, threads, scratch_bytes)


def hull(spans: Sequence[Spans], block: Block) -> Block:
    """All that a block meets on the other side."""
    return (*block[:3], *(s.hull(cells) for s, cells in zip(spans, block[3:], strict=True)))


def _summer(
    problem: Problem, dtype: DType, spans: Sequence[Spans], block: Block, plain: Prepare
) -> Callable[[Array], Array]:
    """What sums a block's `hull`, of this dtype, over the spans."""
    sums = problem.sum_dtype
    if problem.precision == "reproducible":
        like = problem.but(kind="avg_pool", x=dtype, y=sums, divisor=1)
        in_order = InOrder(like, spans, block, plain)
        return lambda x: in_order(x)[0]

    def add_up(x: Array) -> Array:
        total = by_axes(np.add, x.astype(sums, copy=False), spans, block, problem.channels_last)
        return total.astype(sums, copy=False)

    return add_up


def _counts(problem: Problem, windows: Block) -> Array:
    """The cells in each of these windows, in the sum dtype."""
    ends = (s.of(some) for s, some in zip(cells_in_windows(problem), windows[3:], strict=True))
    counts = reduce(np.multiply.outer, (stops - starts for starts, stops in ends))
    return np.asarray(counts).astype(problem.sum_dtype)


def _averages(problem: Problem, plain: Prepare, block: Block) -> Run:
    spans = cells_in_windows(problem)
    add_up, cells = _summer(problem, problem.dtypes.x, spans, block, plain), hull(spans, block)

    def run(operands: Operands[Any]) -> None:
        sums = add_up(operands.x[slices(cells)])
        sums /= _counts(problem, block)
        write(sums, operands.y[slices(block)], problem.dtype)

    return run


def _shares(problem: Problem, plain: Prepare, block: Block) -> Run:
    """The gradient of an average sums its windows' shares, over spans of the same form."""
    spans, dtype = windows_over_cells(problem), problem.sum_dtype
    add_up, windows = _summer(problem, dtype, spans, block, plain), hull(spans, block)

    def run(operands: Operands[Any]) -> None:
        shares = operands.y[slices(windows)].astype(dtype, copy=False) / _counts(problem, windows)
        write(add_up(shares), operands.x[slices(block)], problem.dtype)

    return run


def searcher(
    problem: Problem, plain: Prepare, block: Block
) -> Callable[[Array], tuple[Array, Any]]:
    """What takes all of `x`, and gives the maxima of a block of windows and any indices."""
    spans = cells_in_windows(problem)
    cells, sizes = hull(spans, block), problem.shapes.x[3:]
    shape = tuple(map(len, cells))
    if problem.sum_dtype.itemsize > 4 or prod(shape) > 4 * BLOCK_CELLS:
        in_order = InOrder(problem, spans, block, plain)
        return lambda x: in_order(x[slices(cells)], sizes)

    def search(x: Array) -> tuple[Array, Array]:
        x = x[slices(cells)].astype(problem.sum_dtype, copy=False)
        places = first_largest(x, spans, block, problem.channels_last)
        planes, flat = (array.reshape(*shape[:3], -1) for array in (x, places))
        maxima = np.take_along_axis(planes, flat, axis=3).reshape(places.shape)
        if shape[4:] == sizes[1:]:  # Whole rows are consecutive.
            return maxima, places + cells[3].start * prod(sizes[1:])
        found = zip(np.unravel_index(places.ravel(), shape[3:]), cells[3:], strict=True)
        moved = [at + held.start for at, held in found]
        return maxima, np.ravel_multi_index(moved, sizes).reshape(places.shape)

    return search


def _maxima(problem: Problem, plain: Prepare, block: Block) -> Run:
    spans, search = cells_in_windows(problem), cache(partial(searcher, problem, plain, block))
    cells = slices(hull(spans, block))

    def in_any_order(x: Array) -> Array | None:
        """None if the order may matter, as it does between zeros of both signs."""
        x = x[cells].astype(problem.sum_dtype, copy=False)
        maxima = by_axes(np.maximum, x, spans, block, problem.channels_last)
        if x.dtype.kind != "f" or maxima.all():
            return maxima
        bits = x.view(f"i{x.itemsize}")  # Among which those of -0 are the lowest.
        return None if bits.min() == np.iinfo(bits.dtype).min else maxima

    def run(operands: Operands[Any]) -> None:
        values = in_any_order(operands.x) if operands.indices is None else None
        if values is None:
            values, indices = search()(operands.x)
            if operands.indices is not None:
                operands.indices[slices(block)] = indices
        write(values, operands.y[slices(block)], problem.dtype)

    return run


def prepare(problem: Problem, plain: Prepare) -> Run:
    plan = {"avg_pool": _averages, "avg_pool_grad": _shares, "max_pool": _maxima}[problem.kind]
    spans = windows_over_cells(problem) if problem.transposed else cells_in_windows(problem)
    extents = getattr(problem.shapes, problem.result)
    return run_by_blocks(extents, spans, partial(plan, problem, plain))
