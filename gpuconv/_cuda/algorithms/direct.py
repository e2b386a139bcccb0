"""One thread for each output cell: ``direct.cu``, or ``pool.cu``. It runs every problem."""

from typing import Any

from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Operands, Problem, swap, swap_operands
from gpuconv._core.summation import reproducible_slices
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Divisor, Program

from . import params, pool, split_k
from .task import one_way


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    if problem.pooling:
        pool.record(program, problem, operands)
        return
    if problem.kind != "grad_weight":
        _launch(program, problem, operands, 1, params.run_length(problem))
        return
    count, weight = reproducible_slices(problem), operands.weight
    if count > 1:
        operands = operands._replace(
            weight=split_k.partial_sums(program, weight, count, problem.sum_dtype, False)
        )
    _launch(program, swap(problem), swap_operands(operands), count, params.run_length(problem))
    if count > 1:
        split_k.record_sum(program, operands.weight, count, weight)


def _launch(
    program: Program, problem: Problem, operands: Operands[Any], count: int, run: int
) -> None:
    source, result, weight = params.flow(problem, operands)
    threads, terms = result.size * count, params.terms(problem) / count
    unfused = 2 * program.card.issue_rate / program.card.fma_rate(problem.sum_dtype)
    instructions = 60 + terms * max(16 + 14 * problem.rank, unfused)
    program.launch(
        "direct",
        {
            **params.window_constants(problem),
            **params.epilogue_constants(problem.sum_dtype, operands.bias, result),
            "Source": source.dtype,
            "Weight": weight.dtype,
            "RUN": run,
        },
        [source, weight, operands.bias, result],
        {
            "convolution": params.convolution(problem, source, weight),
            "numbering": params.numbering(result),
            "result_strides": result.steps,
            "epilogue": params.epilogue(operands.bias, problem.relu),
            "slices": Divisor(count),
            "slice_stride": result.size,
        },
        blocks=ceil_div(threads, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(threads, instructions, 1 + terms / 3, problem.nbytes),
        contract=False,
    )


ALGORITHM = one_way(record)
