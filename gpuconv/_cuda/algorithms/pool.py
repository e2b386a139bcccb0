"""Pooling straight from the index map: ``pool.cu``, with one thread or a team for each cell."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program

from . import params
from .combine import Pass, passes, record_passes
from .task import GpuAlgorithm, Task

_TEAMS = 4, 8, 16, 32, 64, 256, 1024
_TALLEST_STACK = 8


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    """One thread for each cell. It runs every pooling and gradient."""
    record_passes(program, problem, operands, partial(_launch, team=1, spacing=1))


def _team_offers(task: Task, _: bool) -> Iterator[Offer]:
    """A team for each cell, for wide and global windows. It reorders an average's sum."""
    problem = task.problem
    require(problem.pooling and not problem.empty and problem.taps >= 16)
    require(problem.kind == "max_pool" or problem.precision != "reproducible")
    first = passes(task)[0]
    terms, spacing = params.terms(first.problem), _spacing(first)
    for team in [n for n in _TEAMS if 2 * n <= terms and n * spacing <= 1024] or [1]:
        _record_teams(Task(trial := task.program.blank(), *task[1:]), team)
        yield Offer(trial.seconds, f"team={team}", team)


def _record_teams(task: Task, team: int) -> None:
    def launch(program: Program, step: Pass) -> None:
        step = _flattened(step._replace(op="argmax") if step.op == "max" else step)
        spacing, terms = _spacing(step), params.terms(step.problem)
        fitting = (n for n in _TEAMS if n <= team and 2 * n <= terms and n * spacing <= 1024)
        _launch(program, step, max(fitting, default=1), spacing)

    record_passes(*task, launch)


TEAMS: GpuAlgorithm = Algorithm(_team_offers, _record_teams)


def _spacing(step: Pass) -> int:
    """Neighbouring threads must read neighbouring cells: other channels', if those are adjacent."""
    return 16 if params.stored_last(step.source) else 1


def _flattened(step: Pass) -> Pass:
    """Global pooling as one axis, if the strides allow: a term then costs no division."""
    problem, size = step.problem, prod(step.source.shape[3:])
    if problem.transposed or any(
        a.taps != a.size or a.span != a.size or a.padded or a.out > 1 or a.before or a.overhang
        for a in problem.axes
    ):
        return step
    source = step.source.reshaped((*step.source.shape[:3], size))
    if source is None:
        return step
    result, winners = (t and t.reshaped((*t.shape[:3], 1)) for t in (step.result, step.winners))
    problem = problem.but(axes=(Axis(size, size, out=1),))
    return step._replace(problem=problem, source=source, result=result, winners=winners)


def _stack(step: Pass) -> int:
    """The groups of one thread. A gradient has few terms, and finding them is most of its work."""
    groups = most = step.problem.groups
    if params.stored_last(step.target):  # Neighbouring threads must still fill a sector.
        most = max(1, groups * step.target.dtype.itemsize // 32)
    return ceil_div(groups, ceil_div(groups, min(most, _TALLEST_STACK)))


def _launch(program: Program, step: Pass, team: int, spacing: int) -> None:
    problem, card = step.problem, program.card
    stack = _stack(step) if problem.transposed and team == 1 and step.target.size else 1
    samples, groups, *rest = step.target.shape
    stacks = samples, ceil_div(groups, stack), *rest
    threads = max(SIMPLE_THREADS, team * spacing)
    blocks, terms = ceil_div(prod(stacks), threads // team), params.terms(problem)
    each = ceil_div(terms, team)
    finding = 8 + 12 * problem.rank * (3 if problem.transposed else 1)
    instructions = 70 + each * (finding + 40 * (stack - 1)) + 20 * (team - 1).bit_length()
    # A warp's load takes a clock for each cache line that it touches.
    apart = team if spacing == 1 else 32
    step_bytes = problem.axes[-1].stride * step.source.dtype.itemsize
    lines = 1 if problem.transposed or params.stored_last(step.source) else step_bytes * 32 / 128
    lines = min(max(1, lines if problem.windows > 1 else 32), max(1, 32 // apart))
    shared = threads // 2 * 16 if team > 1 else 0
    program.launch(
        "pool",
        {**step.constants(), "TEAM": team, "SPACING": spacing, "STACK": stack},
        [step.source, step.result, step.winners],
        {
            "window": params.window(problem),
            "pooling": params.pooling(problem, step.winners),
            "numbering": params.numbering_of(stacks, params.stored_last(step.target)),
            "source_strides": step.source.steps,
            "result_strides": params.strides(step.result, problem.rank),
            "visits": terms,
            "groups": groups,
        },
        blocks=blocks,
        threads=threads,
        shared_bytes=shared,
        seconds=card.seconds(
            blocks=blocks,
            threads=threads,
            resident=card.resident_blocks(threads, 40, shared),
            clocks=threads * max(instructions / card.issue_rate, each * lines / 32),
            waits=1 + each / 4,
            nbytes=step.nbytes,
        ),
    )
