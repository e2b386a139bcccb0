"""Few results with long sums, cut so that they fill the card: ``split.cu``, or pooling teams."""

from math import prod
from typing import Any

from gpuconv._core.problem import Operands, Problem, swap, swap_operands
from gpuconv._cuda.algorithms import params, pool, slices
from gpuconv._cuda.runtime.program import Divisor, Program, Unsupported, require

from .split_search import Search, Tiling
from .staging import Access, with_two_axes


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    if problem.pooling:
        pool.record_teams(program, problem, operands)
        return
    require(problem.precision != "reproducible" and not problem.empty)
    problem, operands = with_two_axes(problem, operands)
    # A convolution with more taps than outputs is a weight gradient on swapped geometry.
    swapped = problem.kind == "conv" and max(16, problem.windows) <= problem.taps
    require(swapped or problem.kind == "grad_weight")
    gradient, views = (swap(problem), swap_operands(operands)) if swapped else (problem, operands)
    search = Search(gradient, Access.of(views.x), Access.of(views.y), program.card)
    if (best := search.best()) is None:
        raise Unsupported
    result = getattr(operands, problem.result)
    partial = slices.partial_sums(program, result, best.slices, problem.sum_dtype, False)
    views = operands._replace(**{problem.result: partial})
    _launch(program, gradient, swap_operands(views) if swapped else views, best)
    slices.record_sum(program, partial, best.slices, result, operands.bias, problem.relu)


def _launch(program: Program, problem: Problem, operands: Operands[Any], best: Tiling) -> None:
    x, y, partial = operands[:3]
    patch = best.patch
    program.launch(
        "split",
        {
            **params.window_constants(problem),
            "Source": x.dtype,
            "Gradient": y.dtype,
            "Sum": partial.dtype,
            "Y": patch.y,
            "X": patch.x,
            "SOURCE": best.source.layout,
            "GRADIENT": best.gradient.layout,
            "THREAD_FILTERS": patch.filters,
            "WHOLE_PATCHES": patch.whole,
            "RESIDENT": program.card.promised_blocks(best.threads, patch.registers, best.resident),
        },
        [x, y, partial],
        [
            [params.window(problem), x.steps, y.steps, partial.steps],
            [problem.groups, problem.filters, problem.channels],
            [Divisor(count) for count in (*best.boxes, *best.tiles)],
            [problem.batch * prod(best.tiles), best.slices, partial.size],
        ],
        blocks=prod(best.boxes) * best.slices,
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        extent=best.slices * partial.size,
    )
