"""Convolutions and input gradients on ``halo.cu``, after ``halo_weights.cu``."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.algorithm import Offer
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms import params, split_k, views
from gpuconv._cuda.algorithms.task import Task
from gpuconv._cuda.model import SIMPLE_THREADS, Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor, Struct
from gpuconv._cuda.runtime.tensor import Tensor

from .cores import Core
from .layers import GemmAxis, Layer, Slide, describe, gemm_axes
from .schedules import EITHER, Schedule, Sized, menu, schedules
from .tilings import THREADS, Tiling, tilings

_WORD = np.dtype(np.uint32)


class Variant(NamedTuple):
    layer: Layer
    schedule: Schedule


def fits(problem: Problem, core: Core, card: Card) -> bool:
    """Whether shared memory holds some tile's halo."""
    return bool(tilings(describe(problem, core, problem.sum_dtype, False), card))


def offers(task: Task, core: Core, thorough: bool, kernels: int = 6) -> list[Offer]:
    """A layer's menu takes so many `kernels`, of which one packs the weight."""
    program, problem, operands = _simplified(task)
    source, result, _ = params.flow(problem, operands)
    along, card = gemm_axes(problem), program.card
    # A bundle's channels must be evenly spaced.
    even = problem.groups > 1 and all(_bundles(one, problem.groups) for one in (source, result))
    layer = describe(problem, core, result.dtype, even)
    if not tilings(layer, card):
        layer = describe(problem, core, result.dtype, False)
    bundles = problem.groups // layer.bundled
    sized = Sized(layer, (problem.batch, *(one.axis.out for one in along)), bundles, card)
    if thorough:
        offered = [(tiling, EITHER) for tiling in tilings(layer, card)]
    else:
        offered = menu(layer, bundles, card, kernels - 1)
    found = []
    for tiling, fills in offered:
        packing = _packing_seconds(card, layer, tiling, bundles)
        for schedule in schedules(sized, tiling, fills):
            label = f"{tiling.label},waves={schedule.waves}"
            found.append(Offer(packing + schedule.total, label, Variant(layer, schedule)))
    return found


def record(task: Task, variant: Variant) -> None:
    task = _simplified(task)
    program, problem, operands = task
    layer, schedule = variant
    source, result, weight = params.flow(problem, operands)
    along = gemm_axes(problem)
    with program.derived_from(weight):
        packed = _pack(program, problem, along, layer, schedule.tiling, weight)
    if schedule.splits == 1:
        _launch(task, along, variant, [source, packed, operands.bias, result], problem.relu)
        return
    sums = split_k.partial_sums(
        program, result, schedule.splits, problem.sum_dtype, problem.channels_last
    )
    _launch(task, along, variant, [source, packed, None, sums], False)
    split_k.record_sum(program, sums, schedule.splits, result, operands.bias, problem.relu, False)


def _simplified(task: Task) -> Task:
    """The images of a pointwise layer as signals, whose blocks need no whole lines."""
    program, problem, operands = task
    pointwise = all(map(views.is_still, problem.axes))
    return Task(program, *views.simplified(problem, operands)) if pointwise else task


def _bundles(tensor: Tensor, bundled: int) -> Any:
    """A view whose groups are bundles, or None."""
    samples, groups, channels, *rest = tensor.shape
    shape = samples, groups // bundled, bundled * channels, *rest
    return tensor.reshaped(shape) if bundled > 1 else tensor


def _packed_shape(layer: Layer, tiling: Tiling, bundles: int) -> tuple[int, ...]:
    """In chunks."""
    slabs, columns = ceil_div(layer.planes, tiling.tile.planes), tiling.tile.columns
    return bundles, ceil_div(layer.columns, columns), slabs, tiling.ring.chunks, columns


def _packing_seconds(card: Card, layer: Layer, tiling: Tiling, bundles: int) -> float:
    chunks = prod(_packed_shape(layer, tiling, bundles))
    return card.simple_seconds(chunks, 100 + 15 * layer.chunk, 1, chunks * 16 * (1 + layer.parts))


def _format_constants(problem: Problem, layer: Layer) -> dict[str, Any]:
    """What ``halo_format.cuh`` needs."""
    return {
        "RANK": problem.rank,
        "TRANSPOSED": problem.transposed,
        "CHANNELS_LAST": layer.channels_last,
        "CORE": f"Core::{layer.core.name}",
        "Factor": layer.core.factor,
        "Sum": problem.sum_dtype,
        "TF32X3": layer.core.tf32x3,
        "FOLD": layer.fold,
    }


def _columns(layer: Layer) -> Struct:
    return {
        "count": layer.columns,
        "bundled": Divisor(layer.bundled),
        "filters": Divisor(layer.filters // layer.bundled),
        "upsampling": [Divisor(factor) for factor in layer.upsampling],
    }


def _strip_taps(layer: Layer, tiling: Tiling) -> list[int]:
    """Along each axis, the taps that have strips of their own."""
    taps = [slide.taps for slide in layer.slides]
    if tiling.tile.stack > 1:
        taps[-2] = 1
    return taps


def _pack(
    program: Program,
    problem: Problem,
    along: list[GemmAxis],
    layer: Layer,
    tiling: Tiling,
    weight: Tensor,
) -> Tensor:
    shape = _packed_shape(layer, tiling, problem.groups // layer.bundled)
    packed = program.empty((prod(shape), layer.parts, 4), _WORD)
    maps = []
    for axis, own, taps in zip(problem.axes, along, _strip_taps(layer, tiling), strict=True):
        first, step, spacing = 0, 1, 1
        if problem.transposed:  # Its taps run backwards.
            step, spacing = -own.axis.dilation * own.upsampling, axis.dilation
            first = -step * (own.axis.taps - 1)
        divisors = {"taps": Divisor(taps), "spacing": Divisor(spacing)}
        maps.append({**divisors, "first": first, "step": step, "count": axis.taps})
    program.launch(
        "halo_weights",
        {**_format_constants(problem, layer), "Weight": weight.dtype},
        [weight, packed],
        {
            "columns": _columns(layer),
            "axes": maps,
            "weight_strides": weight.steps,
            "channels": layer.channels // layer.bundled,
            "stack_taps": Divisor(layer.stack_window(tiling.tile.stack)[0]),
            "chunks": Divisor(tiling.ring.chunks),
            "slabs": Divisor(shape[2]),
            "column_pairs": Divisor(tiling.tile.columns // 2),
            "column_blocks": Divisor(shape[1]),
            "planes": tiling.tile.planes,
            "threads": prod(shape),
        },
        blocks=ceil_div(prod(shape), SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=_packing_seconds(program.card, layer, tiling, shape[0]),
    )
    return packed


def _has_absent_terms(problem: Problem, layer: Layer, tiling: Tiling) -> bool:
    """Whether the tiles hold zeros that stand for no term, beside cells that may be infinite."""
    filled = tiling.ring.chunks * layer.fold != tiling.tile.planes * problem.taps
    return problem.transposed or layer.bundled > 1 or filled


def _axes(along: list[GemmAxis], variant: Variant, result: Tensor) -> list[Struct]:
    """Each `AxisParams`."""
    layer, tiling, box = variant.layer, variant.schedule.tiling, variant.schedule.box
    slides, strip_taps = layer.stacked(tiling.tile.stack), _strip_taps(layer, tiling)
    axes: list[Struct] = []
    for n, (axis, upsampling, lead) in enumerate(along):
        slide, halo = slides[n], box.axes[n]
        stacks = ceil_div(axis.out, slide.stride // axis.stride)
        side = box.shape[n - 1] if n else box.length
        axes.append(
            {
                "size": axis.size,
                "stride": slide.stride,
                "dilation": axis.dilation,
                "before": axis.before,
                "out": axis.out,
                "box": Divisor(side),
                "boxes": Divisor(ceil_div(stacks, side)),
                "taps": Divisor(strip_taps[n]),
                "phases": Divisor(halo.phases),
                "sites": Divisor(slide.sites(side) if n else side + box.overlap),
                "shift": slide.shift,
                "pitch": halo.pitch,
                "phase_pitch": halo.phase_pitch,
                "lead": lead,
                "tail": lead + result.shape[n + 3] - (axis.out - 1) * upsampling,
            }
        )
    return axes


def _slices(variant: Variant, slices: int) -> Struct:
    """The fields of `Params` that lay out the halo. `slices` are those of all samples."""
    layer, box, stack = variant.layer, variant.schedule.box, variant.schedule.tiling.tile.stack
    slides, lines = layer.stacked(stack), [0]
    if stack > 1:
        phases, _, pitch, phase_pitch = box.axes[-2]
        lines = [n % phases * phase_pitch + n // phases * pitch for n in range(slides[-2].taps)]
    phases = box.axes[0].phases
    return {
        "line_positions": lines,
        "stacks": slices * prod(box.shape),
        "stretch": box.stretch,
        "window_slices": phases * box.overlap + (slides[0].taps - 1) % phases + 1,
        "slice_stacks": Divisor(prod(box.shape)),
        "slice_sites": Divisor(layer.fold * prod(map(Slide.sites, slides[1:], box.shape))),
    }


def _tiling_constants(layer: Layer, tiling: Tiling) -> dict[str, Any]:
    tile, ring = tiling.tile, tiling.ring
    slab_channels = tile.planes * layer.plane_channels
    phased = [s.taps > 1 and s.stride * s.dilation > 1 for s in layer.stacked(tile.stack)]
    return {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "WARPS_ACROSS": tile.warps_across,
        "STACK": tile.stack,
        "STACK_TAPS": layer.stack_window(tile.stack)[0],
        "STACK_STRIDE": layer.slides[-2].stride if tile.stack > 1 else 1,
        "PLANES": tile.planes,
        "SITE_TERMS": tiling.room.site_terms,
        "POSITIONS": tiling.room.positions,
        "BATCH": tiling.batch,
        "PREFETCH": tiling.prefetch,
        "STEPS": ring.steps,
        "ROUNDS": ring.rounds,
        "STAGES": ring.stages,
        "RUN_STEPS": ring.run_steps,
        "INTERLEAVE": layer.interleave,
        "PHASED_AXES": sum(flag << axis for axis, flag in enumerate(phased)),
        "CHANNEL_VECTORS": layer.vectors,
        "MOST_CHANNELS": min(layer.channels, slab_channels),
        "RAGGED": layer.planes > 1 and layer.channels % slab_channels > 0,
    }


def _launch(
    task: Task, along: list[GemmAxis], variant: Variant, tensors: list[Any], relu: bool
) -> None:
    (program, problem, _), (layer, schedule) = task, variant
    tiling, box, splits = schedule.tiling, schedule.box, schedule.splits
    source, _, bias, result = tensors
    source, result = _bundles(source, layer.bundled), _bundles(result, layer.bundled)
    bundles, column_blocks, slabs, _, _ = _packed_shape(layer, tiling, source.shape[1])
    axes = _axes(along, variant, result)
    slices = _slices(variant, problem.batch * axes[0]["box"].value)
    shared = tiling.split_shared_bytes if splits > 1 else tiling.shared_bytes
    absent = _has_absent_terms(problem, layer, tiling) and problem.dtype.kind != "i"
    source_vector = min(layer.chunk, 16 // source.dtype.itemsize)
    result_vector = min(8, 16 // result.dtype.itemsize)
    program.launch(
        "halo",
        {
            **params.window_constants(problem),
            **params.epilogue_constants(problem.sum_dtype, bias, result),
            **_format_constants(problem, layer),
            **_tiling_constants(layer, tiling),
            "Source": source.dtype,
            "REPAIR": layer.core.tf32x3 or absent,
            "RESIDENT": program.card.resident_blocks(THREADS, tiling.registers, shared),
        },
        tensors,
        {
            "axes": axes,
            "columns": _columns(layer),
            "source_strides": source.steps,
            "result_strides": result.steps,
            "epilogue": params.epilogue(bias, relu),
            **slices,
            "channels": layer.channels,
            "slabs": slabs,
            "split_slabs": schedule.split_slabs,
            "split_stride": result.size,
            "column_blocks": Divisor(column_blocks),
            "bundles": Divisor(bundles),
            "stretches": Divisor(ceil_div(slices["stacks"], box.stretch)),
            "source_aligned": source.vector(2, source_vector) == source_vector,
            "result_aligned": layer.channels_last and result.vector(2, 8) == result_vector,
        },
        blocks=box.blocks * bundles * column_blocks * splits,
        threads=THREADS,
        shared_bytes=shared,
        seconds=schedule.seconds,
        hopper=layer.core.name == "wgmma",
        extent=splits * result.size,
    )
