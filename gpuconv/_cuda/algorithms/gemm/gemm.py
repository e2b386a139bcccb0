"""The implicit GEMM: ``gemm.cu``, with its packing passes before and any split sum after."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from gpuconv._core.algorithm import Algorithm, Offer, build_cheapest, require
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms import copy, params, slices
from gpuconv._cuda.algorithms.task import GpuAlgorithm, Task
from gpuconv._cuda.model import LAUNCH_SECONDS, Card
from gpuconv._cuda.runtime.program import INT32, Divisor, Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import cores
from .cores import Core
from .forms import Form, Gemm, factor, forms
from .plans import Plan, plans

_MAX_PHASES = 100
"""Over all axes. This many just fit a launch's parameters."""
_STANDBY_LAUNCHES = 3
"""Behind a split core: two to pack and one to multiply."""


class _Variant(NamedTuple):
    form: Form
    gather: bool
    plan: Plan


def _algorithm(choose_core: Callable[[Problem, Card], Core], mend: bool = False) -> GpuAlgorithm:
    """The implicit GEMM on one kind of core. With `mend`, it replaces only the result's NaNs."""

    def offers(task: Task, thorough: bool) -> list[Offer]:
        program, problem, _ = task
        require(not problem.pooling and not problem.empty and problem.precision != "reproducible")
        phases = sum(min(axis.stride, axis.size) for axis in problem.axes)
        require(phases <= _MAX_PHASES or not problem.transposed)
        found = sorted(_offers(task, choose_core(problem, program.card)), key=lambda o: o.seconds)
        return found if thorough else found[:1]

    def record(task: Task, variant: _Variant) -> None:
        program, problem, _ = task
        core = choose_core(problem, program.card)
        gemm, alarm = _packed(task, core, variant.form, variant.gather)
        _record(task, gemm, variant.form, variant.plan, mend)
        if alarm:
            # Packing marks the cells that TF32 parts cannot serve. If there are any, the FMA core
            # works out again the outputs that they reach, and leaves the others as they are.
            with program.only_if(alarm):
                build_cheapest([_MENDING], task)

    return Algorithm(offers, record)


_MENDING = _algorithm(cores.fma, mend=True)
ALGORITHMS = {
    "gemm": _algorithm(cores.fma),
    "mma": _algorithm(cores.mma),
    "tf32x3": _algorithm(cores.tf32x3),
    "wgmma": _algorithm(cores.wgmma),
}


def _offers(task: Task, core: Core) -> Iterator[Offer]:
    program, problem, operands = task
    result, gradient = getattr(operands, problem.result), problem.kind == "grad_weight"
    standby = _STANDBY_LAUNCHES * LAUNCH_SECONDS * core.split
    for form in forms(problem, operands):
        if core.name == "wgmma" and not form.terms_adjacent:
            continue
        for gather in (False, True) if core.name == "fma" else (False,):
            packing = program.blank()
            gemm, _ = _packed(task._replace(program=packing), core, form, gather)
            if gather and not (gemm.source.gather or gemm.weight.gather):
                continue
            for plan in plans(gemm, result, gradient, program.card):
                seconds = packing.seconds + plan.seconds + plan.sum_seconds + standby
                label = form.label + "gathered," * gather + plan.label
                yield Offer(seconds, label, _Variant(form, gather, plan))


def _packed(task: Task, core: Core, form: Form, gather: bool) -> tuple[Gemm, Tensor | None]:
    """Record any packing. For split factors, also give the flag that says if one did not fit."""
    program, (source, _, weight) = task.program, form.view(task.operands)
    adjacent, weight_alarm, alarm = form.terms_adjacent, None, None
    with program.derived_from(weight):
        if core.split:
            copy.record(program, None, weight_alarm := program.empty((1,), INT32))
        axis = 2 if adjacent else 1
        weights = factor(program, weight, axis, core, gather and not adjacent, weight_alarm)
    if core.split:
        copy.record(program, weight_alarm, alarm := program.empty((1,), INT32))
    sources = factor(program, source, 2 if adjacent else 0, core, gather, alarm)
    return Gemm(form.problem, adjacent, core, sources, weights), alarm


def _record(task: Task, gemm: Gemm, form: Form, plan: Plan, mend: bool) -> None:
    program, problem, operands = task
    into, adjacent = form.view(operands).result, form.terms_adjacent
    result, gradient = getattr(operands, problem.result), problem.kind == "grad_weight"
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
