"""Pooling straight from the index map: ``pool.cu``, with one thread or a team for each cell."""

from functools import partial
from math import prod
from typing import Any

from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program, require

from . import params
from .combine import Pass, record_passes


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    """One thread for each cell. It runs every pooling and gradient."""
    record_passes(program, problem, operands, partial(_launch, team=1, spacing=1))


def record_teams(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    """A team for each cell, for wide and global windows. It reorders an average's sum."""
    require(problem.pooling and not problem.empty and problem.taps >= 16)
    require(problem.kind == "max_pool" or problem.precision != "reproducible")
    record_passes(program, problem, operands, _launch_teams)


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


def _launch_teams(program: Program, step: Pass) -> None:
    step = _flattened(step._replace(op="argmax") if step.op == "max" else step)
    # Neighbouring threads must read neighbouring cells: other channels', if those are adjacent.
    spacing = 16 if params.stored_last(step.source) else 1
    terms = params.terms(step.problem)
    teams = [team for team in (4, 8, 16, 32, 64, 256, 1024) if 2 * team <= terms] or [1]
    options = (partial(_launch, team=n, spacing=spacing) for n in teams if n * spacing <= 1024)
    program.cheapest(options, step)


def _launch(program: Program, step: Pass, team: int, spacing: int) -> None:
    problem, cells, card = step.problem, step.target.size, program.card
    threads = max(SIMPLE_THREADS, team * spacing)
    blocks, terms = ceil_div(cells, threads // team), params.terms(problem)
    each = ceil_div(terms, team)
    instructions = 70 + each * (8 + 12 * problem.rank) + 20 * (team - 1).bit_length()
    # A warp's load takes a clock for each cache line that it touches.
    apart = team if spacing == 1 else 32
    step_bytes = problem.axes[-1].stride * step.source.dtype.itemsize
    lines = 1 if problem.transposed or params.stored_last(step.source) else step_bytes * 32 / 128
    lines = min(max(1, lines if problem.windows > 1 else 32), max(1, 32 // apart))
    shared = threads // 2 * 16 if team > 1 else 0
    program.launch(
        "pool",
        {**step.constants(), "TEAM": team, "SPACING": spacing},
        [step.source, step.result, step.winners],
        [
            params.window(problem),
            params.pooling(problem, step.winners),
            params.numbering(step.target),
            [step.source.steps, params.strides(step.result, problem.rank), terms],
        ],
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
