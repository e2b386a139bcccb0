"""Irregular pooling: moving cells to and from their winners here, and the rest in `adaptive`."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.partition import Block, slices
from gpuconv._core.problem import Operands, Prepare, Problem, Run, Shape
from gpuconv._core.spans import cells_in_windows, most_met, windows_over_cells
from gpuconv._core.summation import is_long
from gpuconv._cpu import costs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import arranged
from gpuconv._cpu.runtime.threads import worthwhile
from gpuconv._cpu.sums import start_sums

from . import adaptive
from .adaptive import hull, run_by_blocks
from .indices import places

_KEPT_WINNERS = 1 << 21


def seconds(problem: Problem) -> float:
    work = (prod(problem.shapes.x) + 3 * prod(problem.shapes.y)) * adaptive.CELL_SECONDS
    return 50e-6 + costs.call(work, worthwhile(work), 1)


def _search(problem: Problem) -> Problem:
    """The forward problem that finds a gradient's winners."""
    dtype = problem.dtypes.values
    return problem.but(kind="max_pool", x=dtype, y=dtype, values=None, indices=INT64)


def _search_first(problem: Problem, plain: Prepare) -> Run:
    """Find all the winners beforehand, so that a window over many blocks is searched once."""
    search = prepare(forward := _search(problem), plain)
    scatter = prepare(problem.but(values=None, winners=INT64), plain)

    def run(operands: Operands[Any]) -> None:
        maxima, winners = (np.empty_like(operands.y, dtype) for dtype in (forward.dtype, INT64))
        search(Operands.of(x=operands.values, y=maxima, indices=winners))
        scatter(operands._replace(values=None, winners=winners))

    return run


def _winners(problem: Problem, plain: Prepare, windows: Block) -> Callable[[Operands[Any]], Array]:
    """What gives the winners of some windows: they are either known, or must be searched for."""
    if problem.dtypes.values is None:
        return lambda operands: operands.winners[slices(windows)]
    search = adaptive.searcher(_search(problem), plain, windows)
    return lambda operands: search(operands.values)[1]


def _scatter(problem: Problem, plain: Prepare, block: Block) -> Run:
    """A block of `x`, from the windows over it, which NumPy takes in row-major order."""
    spans = windows_over_cells(problem)
    windows, unpooling = hull(spans, block), problem.kind == "max_unpool"
    dtype = problem.dtype if unpooling else problem.sum_dtype
    winners_of, order = _winners(problem, plain, windows), problem.memory_order

    def run(operands: Operands[Any]) -> None:
        at, elsewhere = places(problem, winners_of(operands), block)
        terms = operands.y[slices(windows)].transpose(order).astype(dtype, copy=False).ravel()
        if elsewhere is not None:
            at, terms = at[~elsewhere], terms[~elsewhere]
        target = operands.x[slices(block)]
        in_place = target.dtype == dtype and target.transpose(order).flags.c_contiguous
        cells = target.transpose(order).reshape(-1) if in_place else np.empty(target.size, dtype)
        if unpooling:
            cells.view(np.uint8).fill(0)
            cells[at] = terms
        else:
            sums = start_sums(cells, is_long(most_met(spans), dtype))
            sums.scatter(at, terms)
            sums.finish()
        if not in_place:
            write(arranged(cells, target.shape, order), target, problem.dtype)

    return run


def _filled_out(cells: Block, extents: Shape) -> Block:
    """With whole spatial axes in place of most of one, so that its rows are consecutive."""
    pairs = zip(cells[3:], extents[3:], strict=True)
    return (*cells[:3], *(range(size) if size <= 2 * len(some) else some for some, size in pairs))


def _look_up(problem: Problem, block: Block) -> Run:
    """A block of unpooling's gradient. Its `rivals` are all the windows that may name its cells."""
    over, order = windows_over_cells(problem), problem.memory_order
    cells = _filled_out(hull(cells_in_windows(problem), block), problem.shapes.x)
    contested, count = most_met(over) > 1, prod(map(len, cells))
    rivals = hull(over, cells) if contested else block
    pairs = zip(block, rivals, strict=True)
    ours = tuple(slice(own.start - some.start, own.stop - some.start) for own, some in pairs)

    def run(operands: Operands[Any]) -> None:
        at, elsewhere = places(problem, operands.winners[slices(rivals)], cells)
        if elsewhere is not None:
            at[elsewhere] = count
        values = operands.x[slices(cells)].transpose(order).take(at, mode="clip")
        if contested:
            owners, numbers = np.empty(count + 1, np.int32), np.arange(len(at), dtype=np.int32)
            owners[at] = numbers
            # Multiplying the bits by 0 or 1 has no branch to mispredict, unlike `np.where`.
            bits = values.view(f"u{min(8, values.itemsize)}").reshape(len(at), -1)
            bits *= (owners.take(at, mode="clip") == numbers)[:, None]
        values = arranged(values, tuple(map(len, rivals)), order)[ours]
        write(values, operands.y[slices(block)], problem.dtype)

    return run


def prepare(problem: Problem, plain: Prepare) -> Run:
    if problem.kind == "max_unpool_grad":
        plan = partial(_look_up, problem)
        return run_by_blocks(problem.shapes.y, cells_in_windows(problem), plan, in_cache=True)
    if problem.dtypes.values is not None and prod(problem.shapes.y) <= _KEPT_WINNERS:
        return _search_first(problem, plain)
    if problem.kind in ("max_unpool", "max_pool_grad"):
        plan = partial(_scatter, problem, plain)
        return run_by_blocks(problem.shapes.x, windows_over_cells(problem), plan)
    return adaptive.prepare(problem, plain)
