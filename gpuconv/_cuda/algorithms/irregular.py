"""Pooling with adaptive windows or given winners: ``irregular.cu`` and ``lookup.cu``."""

from collections.abc import Iterator
from math import prod

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.dtypes import FLOAT32, INT64, is_whole
from gpuconv._core.geometry import ceil_div
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Problem
from gpuconv._core.spans import Spans, cells_in_windows, most_met, windows_over_cells
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import INT32, Program
from gpuconv._cuda.runtime.structs import Divisor, Struct
from gpuconv._cuda.runtime.tensor import Tensor, dense_strides

from . import params
from .task import GpuAlgorithm, Task, one_way

_OPS = {
    "avg_pool": "mean",
    "max_pool": "argmax",
    "avg_pool_grad": "spread",
    "max_pool_grad": "route",
    "max_unpool": "route",
}
_TEAMS = 4, 16, 64, 256, 1024
_SHORT_RUN = 32
"""Where the order is free, runs this short leave an average as accurate as a pairwise sum."""


def _spans(spans: list[Spans]) -> list[Struct]:
    """One `Spans` for each axis."""
    return [
        {**s._asdict(), "divisor": Divisor(s.divisor), "widest": Divisor(s.widest)} for s in spans
    ]


def _strides(problem: Problem, *tensors: Tensor | None) -> Struct:
    names = "source_strides", "result_strides", "winner_strides"
    return {n: params.strides(t, problem.rank) for n, t in zip(names, tensors, strict=True)}


def _extent(problem: Problem) -> int:
    """The largest number that working out a span passes through."""
    return max((a.size + 1) * (a.out + 1) if problem.adaptive else 0 for a in problem.axes)


def _spans_of_result(problem: Problem) -> list[Spans]:
    return windows_over_cells(problem) if problem.transposed else cells_in_windows(problem)


def _nbytes(*tensors: Tensor | None) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors if tensor)


def _gather(
    program: Program,
    problem: Problem,
    tensors: tuple[Tensor, Tensor | None, Tensor | None],
    largest_team: int,
) -> None:
    """`tensors` are the source, the result and the winners."""
    source, result, winners = tensors
    target, spans, card = result or winners, _spans_of_result(problem), program.card
    assert target
    op, visits, spacing = (
        _OPS[problem.kind],
        most_met(spans),
        16 if params.stored_last(source) else 1,
    )
    team = max(
        (n for n in _TEAMS if n <= min(largest_team, visits // 2, 1024 // spacing)), default=1
    )
    each, threads = ceil_div(visits, team), max(SIMPLE_THREADS, team * spacing)
    sums = problem.sum_dtype
    sums = INT32 if is_whole(sums) and sums.itemsize < 4 else sums
    run = LONGEST_RUN if problem.precision == "reproducible" else _SHORT_RUN
    in_runs = sums == FLOAT32 and each > run and problem.kind not in ("max_pool", "max_unpool")
    blocks, shared = ceil_div(target.size, threads // team), threads * 8 if team > 1 else 0
    instructions = (
        40 + 25 * problem.rank + each * (8 + 8 * problem.rank) + 20 * (team - 1).bit_length()
    )
    # A warp's load takes a clock for each cache line that it touches.
    step_bytes = spans[-1].scale / spans[-1].divisor * source.dtype.itemsize
    lines = 1 if spacing > 1 else max(1, min(step_bytes / 4, 32 / team))
    program.launch(
        "irregular",
        {
            "RANK": problem.rank,
            "OP": f"Op::{op}",
            "LAST_WINS": problem.kind == "max_unpool",
            "RUN": run if in_runs else 0,
            "TEAM": team,
            "SPACING": spacing if team > 1 else 1,
            "Source": source.dtype,
            "Sum": sums,
            "Result": (result or source).dtype,
            "Winner": winners.dtype if winners else INT32,
        },
        tensors,
        {
            "numbering": params.numbering(target),
            "spans": _spans(spans),
            "windows": _spans(cells_in_windows(problem)),
            **_strides(problem, *tensors),
            "index_steps": dense_strides(problem.shapes.x[3:]),
            "visits": visits,
        },
        blocks=blocks,
        threads=threads,
        shared_bytes=shared,
        extent=max(_extent(problem), prod(problem.shapes.x[3:])),
        seconds=card.seconds(
            blocks=blocks,
            threads=threads,
            resident=card.resident_blocks(threads, 40, shared),
            clocks=threads * max(instructions / card.issue_rate, each * lines / 32),
            waits=1 + each / 4,
            nbytes=_nbytes(*tensors),
        ),
    )


def _look_up(
    program: Program,
    problem: Problem,
    winners: Tensor,
    source: Tensor | None = None,
    result: Tensor | None = None,
    stray: Tensor | None = None,
) -> None:
    over, sizes = windows_over_cells(problem), problem.shapes.x[3:]
    instructions = 40 + 30 * problem.rank + (0 if stray else 15 * problem.rank * most_met(over))
    program.launch(
        "lookup",
        {
            "RANK": problem.rank,
            "CHECK": stray is not None,
            "Source": (source or winners).dtype,
            "Result": (result or winners).dtype,
            "Winner": winners.dtype,
        },
        [source, result, winners, stray],
        {
            "numbering": params.numbering(result or winners),
            "windows": _spans(cells_in_windows(problem)),
            "over": _spans(over),
            "sizes": [Divisor(size) for size in sizes],
            **_strides(problem, source, result, winners),
            "plane": prod(sizes),
            "visits": most_met(over),
        },
        blocks=ceil_div(winners.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        extent=max(len(axis.reach) + abs(axis.before) + axis.size for axis in problem.axes),
        seconds=program.card.simple_seconds(
            winners.size, instructions, 2, _nbytes(source, result, winners)
        ),
    )


def record_check(program: Program, problem: Problem, winners: Tensor, stray: Tensor) -> None:
    """Set `stray` if some index is outside its window."""
    _look_up(program, problem, winners, stray=stray)


def _record(task: Task, team: int) -> None:
    program, problem, operands = task
    source, result, _ = params.flow(problem, operands)
    winners = operands.indices or operands.winners
    if problem.kind == "max_unpool_grad":
        _look_up(program, problem, winners, source, result)
        return
    if values := operands.values:
        forward = problem.but(kind="max_pool", x=values.dtype, y=values.dtype, values=None)
        numbers = INT32 if prod(values.shape[3:]) < 2**31 else INT64
        winners = empty_planes(program, source.shape, numbers, problem.channels_last)
        _gather(program, forward, (values, None, winners), team)
    in_order = problem.precision == "reproducible" and problem.kind != "max_pool"
    _gather(program, problem, (source, result, winners), 1 if in_order else team)


def _team_offers(task: Task, _: bool) -> Iterator[Offer]:
    """A team for each cell, for wide windows. It reorders a sum, and leaves a search as it is."""
    problem = task.problem
    searches = problem.kind == "max_pool" or problem.dtypes.values is not None
    require("unpool" not in problem.kind and (searches or problem.precision != "reproducible"))
    visits = most_met(cells_in_windows(problem) if searches else _spans_of_result(problem))
    for team in _TEAMS:
        if 2 * team <= visits:
            _record(Task(trial := task.program.blank(), *task[1:]), team)
            yield Offer(trial.seconds, f"team={team}", team)


ALGORITHMS: dict[str, GpuAlgorithm] = {
    "direct": one_way(lambda *task: _record(Task(*task), team=1)),
    "split": Algorithm(_team_offers, _record),
}
