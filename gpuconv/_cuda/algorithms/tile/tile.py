"""Shared-memory tiles with a halo: ``tile.cu``."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.algorithms import params
from gpuconv._cuda.algorithms.combine import Pass, passes, record_passes
from gpuconv._cuda.algorithms.strip import strip
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.algorithms.views import (
    THIN,
    still,
    with_last_axis_first,
    with_one_row,
    with_two_axes,
)
from gpuconv._cuda.runtime.program import Divisor, Program

from .staging import Typical, typical_sizes
from .tile_search import Search, Tiling

# Where other arrangements than the plain one are worth a search. These are estimates.
_LARGE_WINDOW = 2048
_LONG_WINDOW = 128
_TAP_BLOCK = 1024
_STRIP_TAPS = 32
"""Up to here, strips serve small planes better than any tile."""

_View = tuple[Problem, Operands[Any], int]


class _Variant(NamedTuple):
    problem: Problem
    operands: Operands[Any]
    taps: int
    """Along x, that are staged at a time."""
    tilings: list[Tiling]
    """One for each pass."""


def _offers(task: Task, thorough: bool) -> Iterator[Offer]:
    """Of two passes, the first takes its best tiling and the offers differ in the second."""
    program, problem, operands = task
    require(problem.kind != "grad_weight" and not problem.empty)
    require(all(params.real_size(a) == a.size for a in problem.axes) or not problem.transposed)
    require(problem.precision != "reproducible" or not params.run_length(problem))
    problem, operands = with_two_axes(problem, operands)
    arrangements = [
        (
            name,
            view,
            [Search.of(one, view[2], program.card) for one in passes(Task(program, *view[:2]))],
        )
        for name, view in _arrangements(problem, operands)
    ]
    # A complex filter has two channels.
    one_plane = problem.groups == 1 and max(problem.filters, problem.channels) <= 2
    one_row = problem.axes[-2] == still(1)
    sizes = typical_sizes(one_plane, one_row, problem.groups == 1)

    def offer(name: str, view: _View, tilings: list[Tiling]) -> Offer:
        seconds = sum(each.seconds for each in tilings)
        return Offer(seconds, name + tilings[-1].label, _Variant(*view, tilings))

    if thorough:
        for name, view, (*first, last) in arrangements:
            if (earlier := _at_this_size(first, _best_for(first, sizes[0]))) is not None:
                yield from (offer(name, view, [*earlier, tiling]) for tiling in last.tilings())
        return
    length = _menu_length(task, arrangements[0][2][0], one_plane and one_row)
    twins = 0 if problem.kind == "max_pool_grad" else 2 if length == 3 and not one_plane else 1
    for size in sizes[:length]:
        found = []
        for name, view, searches in arrangements:
            if size not in sizes[:twins]:  # Those that have a second kernel for aligned rows.
                searches = [replace(s, source=s.source._replace(along_x=1)) for s in searches]
            best = _best_for(searches, size.by_rows() if view[0].axes[-2] == still(1) else size)
            if tilings := _at_this_size(searches, best):
                found.append((sum(one.seconds for one in best if one), offer(name, view, tilings)))
        if found:
            yield min(found, key=itemgetter(0))[1]


def _menu_length(task: Task, search: Search, signal: bool) -> int:
    """All the kernels that "auto" may pick for one layer share a budget of six."""
    misaligned_groups = search.source.along_planes < search.result.along_planes
    if misaligned_groups or task.problem.kind == "max_pool_grad":
        return 1
    if not strip.suits(task):
        return 3
    # A signal may be one long row, or the many short rows of an image.
    return 2 if signal or task.problem.taps > _STRIP_TAPS else 1


def _best_for(searches: list[Search], size: Typical) -> list[Tiling | None]:
    return [search.best_for(size) for search in searches]


def _at_this_size(searches: list[Search], best: list[Tiling | None]) -> list[Tiling] | None:
    found = [one and search.like(one) for search, one in zip(searches, best, strict=True)]
    return [one for one in found if one] if all(found) else None


def _record(task: Task, variant: _Variant) -> None:
    problem, operands, taps, tilings = variant
    each = iter(tilings)
    record_passes(
        task.program,
        problem,
        operands,
        lambda program, step: _launch(program, step, taps, next(each)),
    )


ALGORITHM: GpuAlgorithm = Algorithm(_offers, _record)


def _arrangements(problem: Problem, operands: Operands[Any]) -> Iterator[tuple[str, _View]]:
    """Named choices of the tile's two axes, and of the taps along x that are staged at a time."""
    *_, y, x = problem.axes
    yield "", (problem, operands, x.taps)
    if problem.rank > 2 and x.taps == 1 and x.size < THIN and not operands.indices:
        yield "turned,", (*with_last_axis_first(problem, operands), y.taps)
    if y.span * x.span > _LARGE_WINDOW or max(y.span, x.span) > _LONG_WINDOW:
        if y.taps > 1:  # Stage one row of taps at a time.
            problem, operands = with_one_row(problem, operands)
            yield "by-row,", (problem, operands, x.taps)
        up = x.stride if problem.transposed else 1
        blocks = (round_up(_TAP_BLOCK, up), up) if x.dilation > 1 else (round_up(_TAP_BLOCK, up),)
        for taps in blocks:
            if taps < x.taps and not problem.pooling:
                yield f"taps={taps},", (problem, operands, taps)


def _launch(program: Program, step: Pass, taps: int, best: Tiling) -> None:
    search, problem = Search.of(step, taps, program.card), step.problem
    tap_blocks = ceil_div(problem.axes[-1].taps, taps)
    swath, (lead_y, lead_x) = best.swath, search.leads(best)
    program.launch(
        "tile",
        {
            **step.constants(),
            "Weight": step.weight.dtype if step.weight else step.sums,
            "Bias": step.bias.dtype if step.bias else problem.dtype,
            "BIASED": bool(step.bias),
            "REPAIRS_NANS": program.repairs_nans,
            "RELU": problem.relu,
            "Y": swath.y,
            "X": swath.x,
            "SOURCE": best.source.layout,
            "WEIGHTS": best.weights.layout,
            "RESULT": best.result.layout,
            "RESULT_BY_CELL": best.result_by_cell.layout,
            "THREAD_FILTERS": swath.filters,
            "TAP_BLOCKS": tap_blocks > 1,
            "ALL_CHANNELS": best.source.layout.extent.channel == search.channels,
            "WIDEN": search.source.converts,
            "CHUNK": swath.chunk,
            "UNROLL_ROWS": swath.unrolled,
            "RESIDENT": program.card.promised_blocks(best.threads, swath.registers, best.resident),
        },
        [step.source, step.weight, step.bias, step.result, step.winners],
        {
            "convolution": params.convolution(problem, step.source, step.weight),
            "pooling": params.pooling(problem, step.winners),
            "epilogue": params.epilogue(step.bias, problem.relu),
            "result_strides": params.strides(step.result, problem.rank),
            "planes": search.planes,
            "channels": search.channels,
            "filters": search.filters,
            "groups": Divisor(problem.groups),
            "filter_blocks": Divisor(best.grid[0]),
            "near_plane_blocks": Divisor(best.grid[1]),
            "tiles": [Divisor(count) for count in best.grid[2:-1]],
            "extents": search.extents,
            "rounds": search.rounds,
            "tap_blocks": Divisor(tap_blocks),
            "taps": [Divisor(axis.taps) for axis in problem.axes],
            "filter_cells": search.channels * problem.taps,
            "wide_stores": search.wide_stores,
            "lead_y": lead_y,
            "lead_x": lead_x,
        },
        blocks=prod(best.grid),
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        contract=problem.precision != "reproducible",
    )
