"""Shared-memory tiles with a halo: ``tile.cu``."""

from math import prod
from typing import Any

from ..problem import Operands, Problem
from . import params
from .combine import Pass, record_passes
from .program import Divisor, Program, Unsupported, require
from .staging import with_two_axes
from .tile_search import Search


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    require(problem.kind != "grad_weight" and not problem.empty)
    require(all(params.real_size(a) == a.size for a in problem.axes) or not problem.transposed)
    record_passes(program, *with_two_axes(problem, operands), _launch)


def _launch(program: Program, step: Pass) -> None:
    search, problem = Search(step, program.card), step.problem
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
            [search.extents, search.outer_visits, patch.leads],
        ],
        blocks=prod(best.grid),
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        contract=problem.precision != "reproducible",
    )
