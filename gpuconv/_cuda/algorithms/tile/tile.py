"""Shared-memory tiles with a halo: ``tile.cu``."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.algorithms import params
from gpuconv._cuda.algorithms.combine import Pass, record_passes
from gpuconv._cuda.runtime.program import Divisor, Program, Unsupported, require

from .staging import with_one_row, with_two_axes
from .tile_search import Search

# Where other arrangements than the plain one are worth a search. These are estimates.
_THIN = 16
_LARGE_WINDOW = 2048
_LONG_WINDOW = 128
_TAP_BLOCK = 1024


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    require(problem.kind != "grad_weight" and not problem.empty)
    require(all(params.real_size(a) == a.size for a in problem.axes) or not problem.transposed)
    program.cheapest(
        partial(record_passes, problem=part, operands=views, launch=partial(_launch, taps=taps))
        for part, views, taps in _arrangements(*with_two_axes(problem, operands))
    )


def _arrangements(
    problem: Problem, operands: Operands[Any]
) -> Iterator[tuple[Problem, Operands[Any], int]]:
    """Choices of the tile's two axes, and of the taps along x that are staged at a time."""
    *_, y, x = problem.axes
    yield problem, operands, x.taps
    if problem.rank > 2 and x.taps == 1 and x.size < _THIN and not operands.indices:
        order = 0, 1, 2, problem.rank + 2, *range(3, problem.rank + 2)  # One tap has no order.
        moved = operands._replace(bias=None).map(lambda tensor: tensor.transpose(*order))
        yield problem.but(axes=(x, *problem.axes[:-1])), moved._replace(bias=operands.bias), y.taps
    if y.span * x.span > _LARGE_WINDOW or max(y.span, x.span) > _LONG_WINDOW:
        if y.taps > 1:  # Stage one row of taps at a time.
            problem, operands = with_one_row(problem, operands)
            yield problem, operands, x.taps
        up = x.stride if problem.transposed else 1
        blocks = (round_up(_TAP_BLOCK, up), up) if x.dilation > 1 else (round_up(_TAP_BLOCK, up),)
        yield from ((problem, operands, n) for n in blocks if n < x.taps and not problem.pooling)


def _launch(program: Program, step: Pass, taps: int) -> None:
    search, problem = Search.of(step, taps, program.card), step.problem
    tap_blocks = ceil_div(problem.axes[-1].taps, taps)
    if (best := search.best()) is None:
        raise Unsupported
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
        [
            params.convolution(problem, step.source, step.weight),
            params.pooling(problem, step.winners),
            params.epilogue(step.bias, problem.relu),
            params.strides(step.result, problem.rank),
            [search.planes, search.channels, search.filters],
            [Divisor(count) for count in (problem.groups, *best.grid[:-1])],
            [search.extents, search.rounds, Divisor(tap_blocks), patch.leads],
        ],
        blocks=prod(best.grid),
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        contract=problem.precision != "reproducible",
    )
