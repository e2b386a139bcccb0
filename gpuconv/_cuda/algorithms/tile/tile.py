"""Shared-memory tiles with a halo: ``tile.cu``."""

from collections.abc import Iterator
from math import prod
from typing import Any

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.algorithms import params
from gpuconv._cuda.algorithms.combine import Pass, passes, record_passes
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.runtime.program import Divisor, Program

from .staging import with_one_row, with_two_axes
from .tile_search import Search, Tiling

# Where other arrangements than the plain one are worth a search. These are estimates.
_THIN = 16
_LARGE_WINDOW = 2048
_LONG_WINDOW = 128
_TAP_BLOCK = 1024


def _offers(task: Task, thorough: bool) -> Iterator[Offer]:
    """Of two passes, the first takes its cheapest tiling and the offers differ in the second."""
    program, problem, operands = task
    require(problem.kind != "grad_weight" and not problem.empty)
    require(all(params.real_size(a) == a.size for a in problem.axes) or not problem.transposed)
    require(problem.precision != "reproducible" or not params.run_length(problem))
    arrangements = _arrangements(*with_two_axes(problem, operands))
    for name, (part, views, taps) in arrangements:
        *first, last = (
            Search.of(p, taps, program.card) for p in passes(Task(program, part, views))
        )
        earlier = [tiling for search in first if (tiling := search.best())]
        if len(earlier) < len(first):
            continue
        for tiling in last.tilings() if thorough else filter(None, [last.best()]):
            tilings = [*earlier, tiling]
            seconds = sum(each.seconds for each in tilings)
            yield Offer(seconds, name + tiling.label, (part, views, taps, tilings))


def _record(task: Task, variant: tuple[Problem, Operands[Any], int, list[Tiling]]) -> None:
    problem, operands, taps, tilings = variant
    each = iter(tilings)
    record_passes(
        task.program,
        problem,
        operands,
        lambda program, step: _launch(program, step, taps, next(each)),
    )


ALGORITHM: GpuAlgorithm = Algorithm(_offers, _record)


def _arrangements(
    problem: Problem, operands: Operands[Any]
) -> Iterator[tuple[str, tuple[Problem, Operands[Any], int]]]:
    """Named choices of the tile's two axes, and of the taps along x that are staged at a time."""
    *_, y, x = problem.axes
    yield "", (problem, operands, x.taps)
    if problem.rank > 2 and x.taps == 1 and x.size < _THIN and not operands.indices:
        order = 0, 1, 2, problem.rank + 2, *range(3, problem.rank + 2)  # One tap has no order.
        moved = operands._replace(bias=None).map(lambda tensor: tensor.transpose(*order))
        turned = problem.but(axes=(x, *problem.axes[:-1]))
        yield "turned,", (turned, moved._replace(bias=operands.bias), y.taps)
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
    patch = best.patch
    program.launch(
        "tile",
        {
            **step.constants(),
            "Weight": step.weight.dtype if step.weight else step.sums,
            "Bias": step.bias.dtype if step.bias else problem.dtype,
            "Y": patch.y,
            "X": patch.x,
            "SOURCE": best.source.layout,
            "WEIGHTS": best.weights.layout,
            "RESULT": best.result.layout,
            "RUN_COPY": best.run_copy,
            "THREAD_FILTERS": patch.filters,
            "TAP_BLOCKS": tap_blocks > 1,
            "ALL_CHANNELS": best.source.layout.extent.channel == search.channels,
            "WIDEN": search.source.converts,
            "CHUNK": patch.chunk,
            "UNROLL_ROWS": patch.unrolled,
            "RESIDENT": program.card.promised_blocks(best.threads, patch.registers, best.resident),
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
            "lead_y": patch.leads[0],
            "lead_x": patch.leads[1],
        },
        blocks=prod(best.grid),
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        contract=problem.precision != "reproducible",
    )
