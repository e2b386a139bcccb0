"""The implicit GEMM: ``gemm.cu``, with its packing passes before and any split sum after."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.algorithms import copy, params, slices
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.program import INT32, Divisor, Program, Record, require
from gpuconv._cuda.runtime.tensor import Tensor

from . import cores
from .cores import Core
from .forms import Form, Gemm, factor, forms
from .plans import Plan, plans

_MAX_PHASES = 100
"""Over all axes. This many just fit a launch's parameters."""


def algorithm(choose_core: Callable[[Problem, Card], Core]) -> Record:
    """The implicit GEMM on one kind of core."""

    def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
        require(not problem.pooling and not problem.empty and problem.precision != "reproducible")
        phases = sum(min(axis.stride, axis.size) for axis in problem.axes)
        require(phases <= _MAX_PHASES or not problem.transposed)
        core = choose_core(problem, program.card)
        if not core.split:
            _record_best(program, problem, operands, core)
            return
        # Packing marks the cells that TF32 parts cannot serve. If there are any, the FMA core
        # works out again the outputs that they reach, and leaves the others as they are.
        alarm = program.empty((1,), INT32)
        copy.record(program, None, alarm)
        _record_best(program, problem, operands, core, alarm=alarm)
        with program.only_if(alarm):
            _record_best(program, problem, operands, cores.fma(problem, program.card), mend=True)

    return record


def _record_best(
    program: Program, problem: Problem, operands: Operands[Any], core: Core, **options: Any
) -> None:
    program.cheapest(
        partial(
            _record,
            problem=problem,
            operands=operands,
            core=core,
            form=form,
            gather=gather,
            **options,
        )
        for form in forms(problem, operands)
        if form.terms_adjacent or core.name != "wgmma"
        for gather in {False, core.name == "fma"}
    )


def _record(
    program: Program,
    problem: Problem,
    operands: Operands[Any],
    core: Core,
    form: Form,
    gather: bool,
    alarm: Tensor | None = None,
    mend: bool = False,
) -> None:
    source, into, weight = form.view(operands)
    adjacent = form.terms_adjacent
    gemm = Gemm(
        form.problem,
        adjacent,
        core,
        factor(program, source, 2 if adjacent else 0, core, gather, alarm),
        factor(program, weight, 2 if adjacent else 1, core, gather and not adjacent, alarm),
    )
    result, gradient = getattr(operands, problem.result), problem.kind == "grad_weight"
    options = list(plans(gemm, result, gradient, program.card))
    require(options)
    plan = min(options, key=lambda plan: plan.seconds + plan.sum_seconds)
    if plan.slices == 1:
        _launch(program, gemm, plan, into, operands.bias, problem.relu, mend)
        return
    # The slices take the layout that the GEMM writes best, and only their sum takes the caller's.
    last = gradient or params.stored_last(result) or (adjacent and gemm.interleave == 1)
    sums = slices.partial_sums(program, result, plan.slices, problem.sum_dtype, last)
    _launch(program, gemm, plan, form.view(operands._replace(**{problem.result: sums})).result)
    slices.record_sum(program, sums, plan.slices, result, operands.bias, problem.relu, mend)


def _result_copy(gemm: Gemm, result: Tensor) -> tuple[bool, int]:
    """Whether filters are adjacent in the result, and how many cells one store can take."""
    if not gemm.terms_adjacent:
        return False, result.vector(0, gemm.core.chunk)
    if gemm.interleave > 1:
        return False, result.vector(-1, gemm.interleave)
    if params.stored_last(result):
        return True, result.vector(2)
    phased = gemm.problem.transposed and any(axis.stride > 1 for axis in gemm.problem.axes)
    flat = None if phased else result.reshaped((*result.shape[:3], prod(result.shape[3:])))
    return False, flat.vector(3) if flat else 1


def _launch(
    program: Program,
    gemm: Gemm,
    plan: Plan,
    result: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    mend: bool = False,
) -> None:
    problem, core, source, weight = gemm.problem, gemm.core, gemm.source.tensor, gemm.weight.tensor
    axes = [axis.phase(0).axis if problem.transposed else axis for axis in problem.axes]
    along = list(zip(gemm.phases(), weight.steps[3:], result.steps[3:], strict=True))
    table = [
        [
            Divisor(len(taps)),
            Divisor(len(cells)),
            before,
            taps.start * tap if taps else 0,
            cells.start * cell,
        ]
        for phases, tap, cell in along
        for taps, cells, before in phases
    ]
    filters_adjacent, width = _result_copy(gemm, result)
    program.launch(
        "gemm",
        {
            **params.window_constants(problem),
            **params.epilogue_constants(problem.sum_dtype, bias, result),
            "CORE": f"Core::{core.name}",
            "Factor": core.factor,
            "SPLIT": core.split,
            "TERMS_ADJACENT": gemm.terms_adjacent,
            "GATHER_SOURCE": gemm.source.gather,
            "GATHER_WEIGHT": gemm.weight.gather,
            "ROWS": plan.shape.rows,
            "COLUMNS": plan.shape.columns,
            "WARP_ROWS": plan.shape.warp_rows,
            "WARP_COLUMNS": plan.shape.warp_columns,
            "STAGES": plan.stages,
            "INTERLEAVE": gemm.interleave,
            "PADDED_AXES": sum(padded << axis for axis, padded in enumerate(gemm.padded())),
            "PHASES": len(table),
            "FILTERS_ADJACENT": filters_adjacent,
            "RESULT_COPY": width,
            "RESIDENT": plan.resident,
        },
        [source, weight, bias, result],
        [
            source.steps,
            [weight.steps[:3], [tap * phases[0].taps.step for phases, tap, _ in along]],
            [result.steps[:3], [cell * phases[0].cells.step for phases, _, cell in along]],
            [source.shape[3:], [axis.stride for axis in axes], [axis.dilation for axis in axes]],
            [result.shape[0], source.shape[2], gemm.columns, Divisor(gemm.adjacent)],
            [gemm.source.low, gemm.weight.low, params.epilogue(bias, relu, mend)],
            [Divisor(count) for count in plan.grid],
            [plan.slice_tiles * core.depth, result.size, table],
        ],
        blocks=prod(plan.grid) * plan.slices,
        threads=core.threads(plan.shape),
        shared_bytes=plan.shared_bytes,
        seconds=plan.seconds,
        hopper=core.name == "wgmma",
        extent=max(plan.slices * max(result.size, plan.slice_tiles * core.depth), 2 * source.size),
    )
