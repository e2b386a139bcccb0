"""The implicit GEMM: packing, stride phases, split sums and the launch of ``gemm.cu``."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ..geometry import ceil_div, round_up
from ..problem import Operands, Problem, swap, swap_operands
from . import copy, cores, params, slices
from .card import L2_BYTES_PER_CLOCK, LATENCY_CLOCKS, Card
from .cores import Core, Shape
from .program import INT32, Divisor, Program, Record, require
from .tensor import Tensor

_MAX_PHASES = 40
"""With 64-bit indices, this many just fit the 4 KiB of a launch's parameters."""


class _Factor(NamedTuple):
    """One operand, as the loader will read it."""

    tensor: Tensor
    gather: bool = False
    low: int = 0
    """Cells from a high TF32 part to its low part."""


class _Gemm(NamedTuple):
    """A problem in the terms of ``gemm_loader.cuh``, where a weight gradient has been swapped."""

    problem: Problem
    core: Core
    terms_adjacent: bool
    source: _Factor
    weight: _Factor

    @property
    def chunk(self) -> int:
        return 16 // self.core.factor.itemsize

    @property
    def adjacent(self) -> int:
        return round_up(self.source.tensor.shape[2 if self.terms_adjacent else 0], self.chunk)


def algorithm(choose_core: Callable[[Problem, Card], Core]) -> Record:
    """The implicit GEMM on one kind of core."""

    def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
        require(not problem.pooling and not problem.empty and problem.precision != "reproducible")
        require(
            not problem.transposed
            or sum(min(a.stride, a.size) for a in problem.axes) <= _MAX_PHASES
        )
        core = choose_core(problem, program.card)
        alarm = program.empty((1,), INT32) if core.split else None
        if alarm:
            copy.record(program, None, alarm)
        can_gather = core.factor.itemsize >= 4 and core.transform == "convert"
        program.cheapest(
            partial(
                _record, problem=problem, operands=operands, core=core, gather=gather, alarm=alarm
            )
            for gather in {False, can_gather}
        )
        if alarm:
            with program.only_if(alarm):
                algorithm(cores.fma)(program, problem, operands)

    return record


def _as_convolution(problem: Problem, operands: Operands[Any]) -> params.Flow:
    if problem.kind == "grad_weight":
        return params.flow(swap(problem), swap_operands(operands))
    return params.flow(problem, operands)


def _record(
    program: Program,
    problem: Problem,
    operands: Operands[Any],
    core: Core,
    gather: bool,
    alarm: Tensor | None,
) -> None:
    forward = problem.kind != "grad_weight"
    source, _, weight = _as_convolution(problem, operands)
    gemm = _Gemm(
        problem if forward else swap(problem),
        core,
        forward,
        _factor(program, source, 2 if forward else 0, core, gather, alarm),
        _factor(program, weight, 2 if forward else 1, core, gather and not forward, alarm),
    )
    result, phases = getattr(operands, problem.result), _phases(gemm.problem)
    plans = [
        plan for shape in core.shapes for plan in _plans(gemm, phases, shape, result, program.card)
    ]
    require(plans)
    best = min(plans, key=lambda plan: plan.seconds + plan.sum_seconds)
    if best.slices == 1:
        _launch(
            program, gemm, phases, best, _as_convolution(problem, operands).result, operands.bias
        )
        return
    last = not forward or params.stored_last(result)
    sums = slices.partial_sums(program, result, best.slices, problem.sum_dtype, last)
    into = _as_convolution(problem, operands._replace(**{problem.result: sums})).result
    _launch(program, gemm._replace(problem=gemm.problem.but(relu=False)), phases, best, into, None)
    slices.record_sum(program, sums, best.slices, result, operands.bias, problem.relu)


def _factor(
    program: Program, tensor: Tensor, axis: int, core: Core, gather: bool, alarm: Tensor | None
) -> _Factor:
    """An operand as it is, if the loader can read it so, or else packed with `axis` fastest."""
    chunk = 16 // core.factor.itemsize
    if tensor.dtype == core.factor and core.transform == "convert":
        if tensor.vector(axis) == chunk:
            return _Factor(tensor)
        if gather:
            return _Factor(tensor, gather=True)
    others = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    order = list(range(len(others)))
    order.insert(axis, len(others))
    shape = (*others, round_up(tensor.shape[axis], chunk))
    high, *low = (
        program.empty(shape, core.factor).transpose(*order) for _ in range(1 + core.split)
    )
    distance = (low[0].offset - high.offset) // core.factor.itemsize if low else 0
    copy.pack(program, tensor, high, axis, core.transform, distance, alarm)
    return _Factor(high, low=distance)


class _Phase(NamedTuple):
    taps: range
    cells: range
    before: int


def _phases(problem: Problem) -> list[list[_Phase]]:
    """For each axis. A phase with no taps still writes its cells."""
    if not problem.transposed:
        return [[_Phase(range(a.taps), range(a.out), a.before)] for a in problem.axes]
    every = [[a.phase(r) for r in range(min(a.stride, a.size))] for a in problem.axes]
    return [[_Phase(p.taps, p.cells, p.axis.before) for p in axis] for axis in every]


class _Plan(NamedTuple):
    seconds: float
    sum_seconds: float
    shape: Shape
    stages: int
    shared_bytes: int
    resident: int
    grid: tuple[int, ...]
    """Column blocks, phases along each axis, row blocks and groups."""
    slices: int
    slice_tiles: int


def _plans(
    gemm: _Gemm, phases: list[list[_Phase]], shape: Shape, result: Tensor, card: Card
) -> list[_Plan]:
    """One tile shape with each depth of pipeline and number of slices that is worth trying."""
    core, problem, size = gemm.core, gemm.problem, gemm.core.factor.itemsize
    depth, threads = 128 // size // (1 + core.split), core.threads(shape)
    if not gemm.terms_adjacent and shape.columns * size < 128:
        return []
    samples, _, channels = gemm.source.tensor.shape[:3]
    leads = (samples, gemm.adjacent) if gemm.terms_adjacent else (gemm.adjacent, channels)
    rows = leads[0] * prod(len(axis[0].cells) for axis in phases)
    taps = [[len(phase.taps) for phase in axis] for axis in phases]
    tiles = max(1, ceil_div(leads[1] * prod(map(max, taps)), depth))
    evenness = prod(sum(counts) / len(counts) / max(1, *counts) for counts in taps)
    filters = problem.channels if problem.transposed else problem.filters
    grid = (
        ceil_div(filters, shape.columns),
        *map(len, phases),
        ceil_div(rows, shape.rows),
        problem.groups,
    )

    # Clocks for one tile of terms: the core, what it reads from shared memory, and the copies.
    stage_bytes = (shape.rows + shape.columns) * 128
    copies = sum(
        8 * count * (6 * gemm.chunk if factor.gather else 8)
        for count, factor in ((shape.rows, gemm.source), (shape.columns, gemm.weight))
    )
    multiply = shape.rows * shape.columns * depth / core.rate
    reads = (
        threads / 32 * (shape.warp_rows + shape.warp_columns) / (4 if core.name == "wgmma" else 1)
    )
    issue = (copies + 40 * threads) / card.issue_rate
    if core.name == "fma":
        multiply, reads = multiply + issue, reads * 4
    fetched = stage_bytes * (1 + 0.3 * gemm.source.gather) / L2_BYTES_PER_CLOCK / 2
    clocks = max(multiply, reads + stage_bytes / 128, issue, fetched) + 0.2 * (reads + issue)
    ending = (shape.rows * shape.columns * 8 + 300 * threads) / card.issue_rate

    plans, sums = [], problem.sum_dtype.itemsize
    in_flight = core.name == "wgmma"
    least = 1 if gemm.terms_adjacent else ceil_div(tiles * depth, slices.LONGEST_RUN)
    for stages, waves in product((2, 3) if card.arch >= 80 else (2,), (0, 0.5, 1, 2)):
        stages += in_flight
        fitting = card.resident_blocks(threads, shape.registers, stages * stage_bytes)
        wanted = int(waves * card.multiprocessors * fitting) // prod(grid)
        slice_tiles = ceil_div(tiles, max(least, min(wanted, tiles // 2)))
        count = ceil_div(tiles, slice_tiles)
        cell = sums if count > 1 else result.dtype.itemsize
        ended = max(shape[:2]) * (min(shape[:2]) * cell + 16) + shape.rows * 9
        shared = round_up(max(stages * stage_bytes, ended), 1024)
        if shared > card.shared_per_block:
            continue
        resident, partial_bytes = (
            card.resident_blocks(threads, shape.registers, shared),
            count * result.size * sums,
        )
        steps = slice_tiles * evenness
        exposed = max(0, 1.3 / (stages - 1 - in_flight) - clocks / LATENCY_CLOCKS)
        factors = (
            sum(factor.tensor.size for factor in (gemm.source, gemm.weight))
            * size
            * (1 + core.split)
        )
        seconds = card.seconds(
            blocks=prod(grid) * count,
            threads=threads,
            resident=resident,
            clocks=steps * clocks + ending,
            waits=2 + steps * exposed,
            nbytes=factors + result.size * cell * count,
        )
        summing = (
            card.simple_seconds(result.size, 50 + 4 * count, 1, partial_bytes) if count > 1 else 0
        )
        plans.append(
            _Plan(seconds, summing, shape, stages, shared, resident, grid, count, slice_tiles)
        )
    return plans


def _result_copy(gemm: _Gemm, result: Tensor) -> tuple[bool, int]:
    """Whether filters are adjacent in the result, and how many cells one store can take."""
    if not gemm.terms_adjacent:
        return False, result.vector(0, gemm.chunk)
    if params.stored_last(result):
        return True, result.vector(2)
    phased = gemm.problem.transposed and any(axis.stride > 1 for axis in gemm.problem.axes)
    flat = None if phased else result.reshaped((*result.shape[:3], prod(result.shape[3:])))
    return False, flat.vector(3) if flat else 1


def _launch(
    program: Program,
    gemm: _Gemm,
    phases: list[list[_Phase]],
    plan: _Plan,
    result: Tensor,
    bias: Tensor | None,
) -> None:
    problem, core, source, weight = gemm.problem, gemm.core, gemm.source.tensor, gemm.weight.tensor
    axes = [axis.phase(0).axis if problem.transposed else axis for axis in problem.axes]
    tap_steps, cell_steps = weight.steps[3:], result.steps[3:]
    adjacent, width = _result_copy(gemm, result)
    table = [
        (
            Divisor(len(taps)),
            Divisor(len(cells)),
            before,
            taps.start * tap * bool(taps),
            cells.start * cell,
        )
        for axis, tap, cell in zip(phases, tap_steps, cell_steps, strict=True)
        for taps, cells, before in axis
    ]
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
            "PHASES": len(table),
            "FILTERS_ADJACENT": adjacent,
            "RESULT_COPY": width,
            "RESIDENT": plan.resident,
        },
        [source, weight, bias, result],
        [
            source.steps,
            [
                weight.steps[:3],
                [s * axis[0].taps.step for s, axis in zip(tap_steps, phases, strict=True)],
            ],
            [
                result.steps[:3],
                [s * axis[0].cells.step for s, axis in zip(cell_steps, phases, strict=True)],
            ],
            [source.shape[3:], [axis.stride for axis in axes], [axis.dilation for axis in axes]],
            [result.shape[0], source.shape[2], result.shape[2], Divisor(gemm.adjacent)],
            [gemm.source.low, gemm.weight.low, params.epilogue(bias, problem.relu)],
            [Divisor(count) for count in plan.grid],
            [plan.slice_tiles, result.size, table],
        ],
        blocks=prod(plan.grid) * plan.slices,
        threads=core.threads(plan.shape),
        shared_bytes=plan.shared_bytes,
        seconds=plan.seconds,
        hopper=core.name == "wgmma",
        extent=max(plan.slices * result.size, plan.slices * plan.slice_tiles * 64, 2 * source.size),
    )
