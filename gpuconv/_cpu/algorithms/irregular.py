"""Irregular pooling: moving cells to and from their winners here, and the rest in `adaptive`."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.partition import Block, block_shape, box, cut, slices
from gpuconv._core.problem import Operands, Prepare, Problem, Run, Shape
from gpuconv._core.spans import Spans, cells_in_windows, most_met, windows_over_cells
from gpuconv._core.summation import is_long
from gpuconv._cpu import costs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile
from gpuconv._cpu.sums import start_sums

from . import adaptive
from .adaptive import hull, run_by_blocks

_CHECKED_CELLS = 1 << 16
_KEPT_WINNERS = 1 << 21


def seconds(problem: Problem) -> float:
    work = (prod(problem.shapes.x) + 3 * prod(problem.shapes.y)) * adaptive.CELL_SECONDS
    return 50e-6 + costs.call(work, worthwhile(work), 1)


def _coordinates(flat: Array, sizes: Shape) -> list[Array]:
    """Like `np.unravel_index`, but a stray index gives a first coordinate that is out of range."""
    found = []
    for size in sizes[:0:-1]:
        rest = flat // size
        found.append(flat - rest * size)
        flat = rest
    return [flat, *found[::-1]]


def _below(values: Array, limit: Any) -> Array:
    """``0 <= values < limit`` in one comparison: a negative number wraps to a large one."""
    return np.asarray(values.view(np.uint64) < limit)


@cached
def _limits(spans: Spans, windows: range, trailing: int) -> Array:
    """Each window's start and width, along the first of so many trailing axes."""
    starts, stops = spans.of(windows)
    return np.array([starts, stops - starts]).reshape(2, -1, *[1] * (trailing - 1))


def first_stray(problem: Problem, winners: Array) -> tuple[int, ...] | None:
    """The place of an index that is outside its own window, if there is one."""
    spans, sizes = cells_in_windows(problem), problem.shapes.x[3:]
    strays = []

    def check(block: Block, _: object) -> None:
        flat = winners[slices(block)].astype(INT64, copy=False)
        for number, at in enumerate(_coordinates(flat, sizes)):
            starts, widths = _limits(spans[number], block[3 + number], len(sizes) - number)
            if not (inside := _below(at - starts, widths.view(np.uint64))).all():
                offsets = np.argwhere(~inside)[0]
                strays.append(tuple(some[n] for some, n in zip(block, offsets, strict=True)))

    blocks = list(cut(box(winners.shape), block_shape(winners.shape, limit=_CHECKED_CELLS)))
    run_blocks(check, blocks, worthwhile(winners.size * adaptive.CELL_SECONDS), 64 * _CHECKED_CELLS)
    return min(strays, default=None)


def _places(winners: Array, cells: Block, sizes: Shape) -> Array:
    """Each winner's row-major place in a block of cells, or the block's size if it is elsewhere."""
    flat, shape = winners.astype(INT64, copy=False), tuple(map(len, cells))
    plane = prod(shape[3:])
    if shape[4:] == sizes[1:]:  # Whole rows are consecutive.
        places = flat - cells[3].start * prod(sizes[1:])
        inside = _below(places, plane)
    else:
        places, inside = np.zeros_like(flat), np.ones_like(flat, bool)
        for at, held in zip(_coordinates(flat, sizes), cells[3:], strict=True):
            places = places * len(held) + (at - held.start)
            inside &= _below(at - held.start, len(held))
    places += plane * np.arange(prod(shape[:3])).reshape(*shape[:3], *[1] * len(sizes))
    if not inside.all():
        places[~inside] = prod(shape)
    return places.ravel()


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
    winners_of = _winners(problem, plain, windows)

    def run(operands: Operands[Any]) -> None:
        places = _places(winners_of(operands), block, problem.shapes.x[3:])
        terms = operands.y[slices(windows)].astype(dtype, copy=False).ravel()
        target = operands.x[slices(block)]
        in_place = target.dtype == dtype and target.flags.c_contiguous
        cells = target.reshape(-1) if in_place else np.empty(target.size, dtype)
        if places.max(initial=0) == target.size:
            places, terms = places[places < target.size], terms[places < target.size]
        if unpooling:
            cells.fill(0)
            cells[places] = terms
        else:
            sums = start_sums(cells, is_long(most_met(spans), dtype))
            sums.scatter(places, terms)
            sums.finish()
        if not in_place:
            write(cells.reshape(target.shape), target, problem.dtype)

    return run


def _look_up(problem: Problem, block: Block) -> Run:
    """A block of unpooling's gradient."""
    over, sizes = windows_over_cells(problem), problem.shapes.x[3:]
    cells = hull(cells_in_windows(problem), block)
    rivals, count = hull(over, cells), prod(map(len, cells))

    def numbers(windows: Block) -> Array:
        spatial = np.ravel_multi_index(np.ix_(*windows[3:]), problem.shapes.y[3:])
        return np.broadcast_to(spatial, tuple(map(len, windows))).ravel()

    def run(operands: Operands[Any]) -> None:
        places = _places(operands.winners[slices(block)], cells, sizes)
        won = places < count
        if most_met(over) > 1 and count:
            owners = np.full(count + 1, -1)
            owners[_places(operands.winners[slices(rivals)], cells, sizes)] = numbers(rivals)
            won &= owners[places] == numbers(block)
        source, target = operands.x[slices(cells)], operands.y[slices(block)]
        values = source.take(places, mode="clip") if count else np.zeros_like(won, source.dtype)
        values[~won] = 0
        write(values.reshape(target.shape), target, problem.dtype)

    return run


def prepare(problem: Problem, plain: Prepare) -> Run:
    if problem.kind == "max_unpool_grad":
        return run_by_blocks(
            problem.shapes.y, cells_in_windows(problem), partial(_look_up, problem)
        )
    if problem.dtypes.values is not None and prod(problem.shapes.y) <= _KEPT_WINNERS:
        return _search_first(problem, plain)
    if problem.kind in ("max_unpool", "max_pool_grad"):
        plan = partial(_scatter, problem, plain)
        return run_by_blocks(problem.shapes.x, windows_over_cells(problem), plan)
    return adaptive.prepare(problem, plain)
