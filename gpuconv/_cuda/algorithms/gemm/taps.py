"""The GEMM that gathers tap by tap: ``gemm.cu``, with any packing before and split sum after."""

from math import prod
from typing import NamedTuple

from gpuconv._core.algorithm import Offer
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms import params, split_k
from gpuconv._cuda.algorithms.task import Task
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor
from gpuconv._cuda.runtime.tensor import Tensor

from . import plans
from .cores import Core
from .forms import Access, Form, access, form_of, pack, packing_seconds
from .plans import Dimensions, Launch

_MAX_PHASES = 100
"""Over all axes. This many just fit a launch's parameters."""


class Variant(NamedTuple):
    form: Form
    size: Dimensions
    accesses: tuple[Access, Access]
    """To the source, and to the weight."""
    launch: Launch


def accepts(problem: Problem) -> bool:
    phases = sum(min(axis.stride, axis.size) for axis in problem.axes)
    return phases <= _MAX_PHASES or not problem.transposed


def packs(task: Task, core: Core) -> tuple[bool, bool]:
    """Whether tensor cores need a copy of the source, and of the weight."""
    form = form_of(task.problem, task.operands, core)
    source, _, weight = form.view(task.operands)
    source_axis, weight_axis = form.line_axes
    return (
        access(source, source_axis, core, False) == "packed",
        access(weight, weight_axis, core, False) == "packed",
    )


def offers(task: Task, core: Core, thorough: bool, may_split: bool = True) -> list[Offer]:
    problem, operands, card = task.problem, task.operands, task.program.card
    form = form_of(problem, operands, core)
    source, _, weight = flow = form.view(operands)
    source_axis, weight_axis = form.line_axes
    size = _dimensions(problem, form, core, flow)
    layer = size._replace(repeats=size.repeats // form.problem.groups * problem.groups)
    rings = plans.menu(layer, problem.kind == "grad_weight", card)
    if thorough:
        rings = dict.fromkeys(plans.rings(size, card), True)

    def accesses(gather: bool) -> tuple[Access, Access]:
        in_weight = gather and not form.terms_adjacent
        return access(source, source_axis, core, gather), access(
            weight, weight_axis, core, in_weight
        )

    plain, gathering = accesses(False), accesses(core.name == "fma")
    gathered = gathering[0] == "gathered", gathering[1] == "gathered"
    found = []
    for ring, splits in rings.items():
        ways = [gathering, plain] if any(gathered) and ring.can_gather(gathered) else [plain]
        for way in ways if thorough else ways[:1]:
            factors = zip((source, weight), form.line_axes, way, strict=True)
            packing = sum(
                packing_seconds(card, t, a, core) for t, a, how in factors if how == "packed"
            )
            read = size if way is plain else size._replace(gathered=gathered)
            for launch in plans.launches(read, ring, card, splits and may_split):
                label = "gathered," * (way is not plain) + launch.label
                seconds = packing + launch.seconds + launch.sum_seconds
                found.append(Offer(seconds, label, Variant(form, read, way, launch)))
    return found


def _adjacent(form: Form, core: Core, source: Tensor) -> int:
    """The channels or samples along the lines of a tile."""
    return round_up(source.shape[form.line_axes[0]], core.chunk)


def _dimensions(problem: Problem, form: Form, core: Core, flow: params.Flow) -> Dimensions:
    source, result, weight = flow
    phases, adjacent = form.phases(), _adjacent(form, core, source)
    samples, _, channels = source.shape[:3]
    samples, channels = (samples, adjacent) if form.terms_adjacent else (adjacent, channels)
    taps = [[len(phase.taps) for phase in axis] for axis in phases]
    return Dimensions(
        core,
        form.terms_adjacent,
        rows=samples * prod(len(axis[0].cells) for axis in phases),
        columns=weight.shape[1],
        terms=channels * prod(map(max, taps)),
        evenness=prod(sum(counts) / len(counts) / max(1, *counts) for counts in taps),
        repeats=form.problem.groups * prod(map(len, phases)),
        sums=problem.sum_dtype,
        result_bytes=result.dtype.itemsize,
        factor_bytes=(source.size + weight.size) * core.factor.itemsize * (1 + core.tf32x3),
    )


def record(task: Task, variant: Variant) -> None:
    (program, problem, operands), (form, size, accesses, launch) = task, variant
    source, into, weight = form.view(operands)
    lows = [0, 0]
    if accesses[1] == "packed":
        with program.derived_from(weight):
            weight, lows[1] = pack(program, weight, form.line_axes[1], size.core, is_source=False)
    if accesses[0] == "packed":
        source, lows[0] = pack(program, source, form.line_axes[0], size.core, is_source=True)
    if launch.splits == 1:
        _launch(program, variant, (source, weight, operands.bias, into), lows, problem.relu)
        return
    # A gradient's splits take the layout that the GEMM writes best, whatever the caller's is.
    result = getattr(operands, problem.result)
    last = problem.kind == "grad_weight" or params.stored_last(result)
    sums = split_k.partial_sums(program, result, launch.splits, problem.sum_dtype, last)
    into = form.view(operands._replace(**{problem.result: sums})).result
    _launch(program, variant, (source, weight, None, into), lows, False)
    split_k.record_sum(program, sums, launch.splits, result, operands.bias, problem.relu, False)


def _result_vector(form: Form, result: Tensor, most: int) -> tuple[bool, int]:
    """Whether filters are adjacent in the result, and how many cells one store can take."""
    if not form.terms_adjacent:
        return False, result.vector(0, most)
    if params.stored_last(result):
        return True, result.vector(2, most)
    phased = form.problem.transposed and any(axis.stride > 1 for axis in form.problem.axes)
    flat = None if phased else result.reshaped((*result.shape[:3], prod(result.shape[3:])))
    return False, flat.vector(3, most) if flat else 1


def _launch(
    program: Program,
    variant: Variant,
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor],
    lows: list[int],
    relu: bool,
) -> None:
    (form, size, _, launch), (source, weight, bias, result) = variant, tensors
    problem, core, tile = form.problem, size.core, launch.ring.tile
    axes = [axis.phase(0).axis if problem.transposed else axis for axis in problem.axes]
    along = list(zip(form.phases(), weight.steps[3:], result.steps[3:], strict=True))
    table = [
        {
            "taps": Divisor(len(taps)),
            "out": Divisor(len(cells)),
            "before": axis.before,
            "weight_offset": taps.start * tap if taps else 0,
            "result_offset": cells.start * cell,
        }
        for phases, tap, cell in along
        for cells, taps, axis in phases
    ]
    most = min(core.chunk, 16 // result.dtype.itemsize)
    filters_adjacent, vector = _result_vector(form, result, most)
    column_blocks, row_blocks = ceil_div(size.columns, tile.columns), ceil_div(size.rows, tile.rows)
    split_terms = launch.split_tiles * core.depth
    program.launch(
        "gemm",
        {
            **params.window_constants(problem),
            **params.epilogue_constants(problem.sum_dtype, bias, result),
            "CORE": f"Core::{core.name}",
            "Factor": core.factor,
            "TF32X3": core.tf32x3,
            "TERMS_ADJACENT": form.terms_adjacent,
            "GATHER_SOURCE": size.gathered[0],
            "GATHER_WEIGHT": size.gathered[1],
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "WARP_ROWS": tile.warp_rows,
            "WARP_COLUMNS": tile.warp_columns,
            "STAGES": launch.ring.stages,
            "PADDED_AXES": sum(padded << axis for axis, padded in enumerate(form.padded())),
            "PHASES": len(table),
            "FILTERS_ADJACENT": filters_adjacent,
            "RESULT_VECTOR": most,
            "RESIDENT": launch.resident,
        },
        tensors,
        {
            "source_strides": source.steps,
            "weight_strides": (*weight.steps[:3], *(tap * p[0].taps.step for p, tap, _ in along)),
            "result_strides": (
                *result.steps[:3],
                *(cell * p[0].cells.step for p, _, cell in along),
            ),
            "size": source.shape[3:],
            "stride": [axis.stride for axis in axes],
            "dilation": [axis.dilation for axis in axes],
            "samples": result.shape[0],
            "channels": source.shape[2],
            "columns": size.columns,
            "adjacent": Divisor(_adjacent(form, core, source)),
            "source_low": lows[0],
            "weight_low": lows[1],
            "epilogue": params.epilogue(bias, relu),
            "column_blocks": Divisor(column_blocks),
            "phase_counts": [Divisor(len(phases)) for phases, _, _ in along],
            "row_blocks": Divisor(row_blocks),
            "groups": Divisor(problem.groups),
            "split_terms": split_terms,
            "split_stride": result.size,
            "result_aligned": vector == most,
            "phases": table,
        },
        blocks=column_blocks * row_blocks * size.repeats * launch.splits,
        threads=core.threads(tile),
        shared_bytes=launch.shared_bytes,
        seconds=launch.seconds,
        hopper=core.name == "wgmma",
        extent=max(launch.splits * max(result.size, split_terms), source.size + lows[0]),
    )
