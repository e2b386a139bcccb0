"""Few results with long sums, cut so that they fill the card: ``split.cu``, or pooling teams."""

from collections.abc import Iterable
from math import prod
from typing import Any

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.problem import Operands, Problem, swap, swap_operands
from gpuconv._cuda.algorithms import params, pool, split_k
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.algorithms.views import with_two_axes
from gpuconv._cuda.runtime.program import Divisor, Program

from .split_search import Search, Tiling
from .staging import Access


def _as_gradient(task: Task) -> tuple[Problem, Operands[Any], bool]:
    """The problem and its operands on two axes or more, and whether they have to be swapped.

    A convolution with more taps than outputs is a weight gradient on swapped geometry.
    """
    problem, operands = with_two_axes(task.problem, task.operands)
    swapped = problem.kind == "conv" and max(16, problem.windows) <= problem.taps
    require(swapped or problem.kind == "grad_weight")
    return problem, operands, swapped


def _offers(task: Task, thorough: bool) -> Iterable[Offer]:
    if task.problem.pooling:
        return pool.TEAMS.offers(task, thorough)
    require(task.problem.precision != "reproducible" and not task.problem.empty)
    problem, operands, swapped = _as_gradient(task)
    gradient, views = (swap(problem), swap_operands(operands)) if swapped else (problem, operands)
    card, cells = task.program.card, views.weight.size
    accesses = [Access.ideal(tensor) for tensor in views[:2]]
    if not all(map(Access.holds_for, accesses, views[:2])):
        accesses = [access.by_cells() for access in accesses]
    search = Search(gradient, accesses[0], accesses[1], card)
    return [
        Offer(
            one.seconds + split_k.sum_seconds(card, cells, one.slices, search.sums), one.label, one
        )
        for one in (search.tilings() if thorough else search.menu())
    ]


def _record(task: Task, best: Any) -> None:
    if task.problem.pooling:
        pool.TEAMS.build(task, best)
        return
    program, (problem, operands, swapped) = task.program, _as_gradient(task)
    gradient = swap(problem) if swapped else problem
    result = getattr(operands, problem.result)
    partial = split_k.partial_sums(program, result, best.slices, problem.sum_dtype, False)
    views = operands._replace(**{problem.result: partial})
    _launch(program, gradient, swap_operands(views) if swapped else views, best)
    split_k.record_sum(program, partial, best.slices, result, operands.bias, problem.relu)


ALGORITHM: GpuAlgorithm = Algorithm(_offers, _record)


def _launch(program: Program, problem: Problem, operands: Operands[Any], best: Tiling) -> None:
    x, y, partial = operands[:3]
    swath = best.swath
    program.launch(
        "split",
        {
            **params.window_constants(problem),
            "Source": x.dtype,
            "Gradient": y.dtype,
            "Sum": partial.dtype,
            "Y": swath.y,
            "X": swath.x,
            "SOURCE": best.source.layout,
            "GRADIENT": best.gradient.layout,
            "THREAD_FILTERS": swath.filters,
            "WHOLE_SWATHS": swath.whole,
            "RESIDENT": program.card.promised_blocks(best.threads, swath.registers, best.resident),
        },
        [x, y, partial],
        {
            "window": params.window(problem),
            "source_strides": x.steps,
            "gradient_strides": y.steps,
            "partial_strides": partial.steps,
            "groups": problem.groups,
            "filters": problem.filters,
            "channels": problem.channels,
            "filter_blocks": Divisor(best.boxes[0]),
            "channel_blocks": Divisor(best.boxes[1]),
            "group_blocks": Divisor(best.boxes[2]),
            "tap_blocks": [Divisor(count) for count in best.boxes[3:]],
            "tiles": [Divisor(count) for count in best.tiles],
            "all_tiles": problem.batch * prod(best.tiles),
            "slices": best.slices,
            "slice_stride": partial.size,
        },
        blocks=prod(best.boxes) * best.slices,
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        extent=best.slices * partial.size,
    )
