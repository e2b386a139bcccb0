"""Convolutions and input gradients on ``halo.cu``, after ``halo_weights.cu``."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.algorithm import Offer
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms import params, split_k
from gpuconv._cuda.algorithms.task import Task
from gpuconv._cuda.model import SIMPLE_THREADS, Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor, Struct
from gpuconv._cuda.runtime.tensor import Tensor, dense_strides

from .cores import Core
from .layers import Layer, Sweep, describe, sweeps
from .schedules import Schedule, menu, schedules
from .tilings import STAGES, THREADS, Tiling, tilings

_WORD = np.dtype(np.uint32)


class Variant(NamedTuple):
    layer: Layer
    schedule: Schedule


def fits(problem: Problem, core: Core, card: Card) -> bool:
    """Whether shared memory holds some tile's halo."""
    return bool(tilings(describe(problem, sweeps(problem), core, False), card))


def offers(task: Task, core: Core, thorough: bool) -> list[Offer]:
    program, problem, operands = task
    source, result, _ = params.flow(problem, operands)
    along, card = sweeps(problem), program.card
    # A bundle's channels must be evenly spaced.
    even = problem.groups > 1 and all(_bundles(one, problem.groups) for one in (source, result))
    layer = describe(problem, along, core, even)
    if not tilings(layer, card):
        layer = describe(problem, along, core, False)
    bundles, extents = (
        problem.groups // layer.bundled,
        (problem.batch, *(s.axis.out for s in along)),
    )
    large, small = menu(layer, bundles, card)
    chosen = dict.fromkeys(tilings(layer, card), True) if thorough else {large: False, small: True}
    found = []
    for tiling, may_split in chosen.items():
        packing = _packing_seconds(card, layer, tiling, bundles)
        for schedule in schedules(layer, tiling, extents, bundles, card, may_split):
            label = f"{tiling.label},waves={schedule.waves}"
            found.append(Offer(packing + schedule.total, label, Variant(layer, schedule)))
    return found


def record(task: Task, variant: Variant) -> None:
    (program, problem, operands), (layer, schedule) = task, variant
    source, result, weight = params.flow(problem, operands)
    along = sweeps(problem)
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


def _bundles(tensor: Tensor, bundled: int) -> Any:
    """A view whose groups are bundles, or None."""
    samples, groups, channels, *rest = tensor.shape
    shape = samples, groups // bundled, bundled * channels, *rest
    return tensor.reshaped(shape) if bundled > 1 else tensor


def _packed_shape(layer: Layer, tiling: Tiling, bundles: int) -> tuple[int, ...]:
    """In chunks."""
    slabs = ceil_div(layer.planes, tiling.planes)
    return bundles, ceil_div(layer.columns, tiling.columns), slabs, tiling.chunks, tiling.columns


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


def _pack(
    program: Program,
    problem: Problem,
    along: list[Sweep],
    layer: Layer,
    tiling: Tiling,
    weight: Tensor,
) -> Tensor:
    shape = _packed_shape(layer, tiling, problem.groups // layer.bundled)
    packed = program.empty((prod(shape), layer.parts, 4), _WORD)
    maps = []
    for axis, sweep, slide in zip(problem.axes, along, layer.slides, strict=True):
        first, step, spacing = 0, 1, 1
        if problem.transposed:  # Its taps run backwards.
            step, spacing = -sweep.axis.dilation * sweep.upsampling, axis.dilation
            first = -step * (sweep.axis.taps - 1)
        divisors = {"taps": Divisor(slide.taps), "spacing": Divisor(spacing)}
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
            "chunks": Divisor(tiling.chunks),
            "slabs": Divisor(shape[2]),
            "column_pairs": Divisor(tiling.columns // 2),
            "column_blocks": Divisor(shape[1]),
            "planes": tiling.planes,
            "threads": prod(shape),
        },
        blocks=ceil_div(prod(shape), SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=_packing_seconds(program.card, layer, tiling, shape[0]),
    )
    return packed


def _has_absent_terms(problem: Problem, layer: Layer, tiling: Tiling) -> bool:
    """Whether the tiles hold zeros that stand for no term, beside cells that may be infinite."""
    filled = tiling.chunks * layer.fold != tiling.planes * problem.taps
    return problem.transposed or layer.bundled > 1 or filled


def _axes(along: list[Sweep], variant: Variant, result: Tensor) -> tuple[list[Struct], int]:
    """Each `HaloAxis`, and the positions of one sample."""
    slides, sides = variant.layer.slides, variant.schedule.box.shape[1:]
    runs = [slide.runs(side) for slide, side in zip(slides, sides, strict=True)]
    sample_pitch, *pitches = dense_strides((1, *map(prod, runs)))
    axes: list[Struct] = [
        {
            "size": axis.size,
            "stride": axis.stride,
            "dilation": axis.dilation,
            "before": axis.before,
            "out": axis.out,
            "box": Divisor(side),
            "boxes": Divisor(ceil_div(axis.out, side)),
            "taps": Divisor(slide.taps),
            "phases": Divisor(phases),
            "length": Divisor(length),
            "shift": slide.shift,
            "pitch": pitch,
            "lead": lead,
            "tail": lead + cells - (axis.out - 1) * upsampling,
        }
        for (axis, upsampling, lead), slide, side, (phases, length), pitch, cells in zip(
            along, slides, sides, runs, pitches, result.shape[3:], strict=True
        )
    ]
    return axes, sample_pitch


def _launch(
    task: Task, along: list[Sweep], variant: Variant, tensors: list[Any], relu: bool
) -> None:
    (program, problem, _), (layer, schedule) = task, variant
    tiling, box, splits = schedule.tiling, schedule.box, schedule.splits
    source, _, bias, result = tensors
    source, result = _bundles(source, layer.bundled), _bundles(result, layer.bundled)
    bundles, column_blocks, slabs, _, _ = _packed_shape(layer, tiling, source.shape[1])
    axes, sample_pitch = _axes(along, variant, result)
    shared = tiling.split_shared_bytes if splits > 1 else tiling.shared_bytes
    absent = _has_absent_terms(problem, layer, tiling) and problem.dtype.kind != "i"
    phased = [slide.taps > 1 and slide.stride * slide.dilation > 1 for slide in layer.slides]
    source_vector = min(layer.chunk, 16 // source.dtype.itemsize)
    result_vector = min(8, 16 // result.dtype.itemsize)
    program.launch(
        "halo",
        {
            **params.window_constants(problem),
            **params.epilogue_constants(problem.sum_dtype, bias, result),
            **_format_constants(problem, layer),
            "Source": source.dtype,
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "PLANES": tiling.planes,
            "POSITIONS": tiling.positions,
            "PASSES": tiling.passes,
            "STEPS": tiling.steps,
            "ROUNDS": tiling.rounds,
            "STAGES": STAGES,
            "INTERLEAVE": layer.interleave,
            "PHASED_AXES": sum(flag << axis for axis, flag in enumerate(phased)),
            "CHANNEL_VECTORS": layer.vectors,
            "MOST_CHANNELS": min(layer.channels, layer.chunk),
            "RAGGED": layer.chunk < layer.channels < slabs * tiling.planes * layer.chunk,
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
            "samples": problem.batch,
            "box_samples": box.shape[0],
            "sample_pitch": sample_pitch,
            "positions": box.positions,
            "channels": layer.channels,
            "slabs": slabs,
            "split_slabs": schedule.split_slabs,
            "split_stride": result.size,
            "column_blocks": Divisor(column_blocks),
            "bundles": Divisor(bundles),
            "sample_boxes": Divisor(ceil_div(problem.batch, box.shape[0])),
            "source_aligned": source.vector(2, source_vector) == source_vector,
            "result_aligned": layer.channels_last and result.vector(2, 8) == result_vector,
        },
        blocks=box.count * bundles * column_blocks * splits,
        threads=THREADS,
        shared_bytes=shared,
        seconds=schedule.seconds,
        hopper=layer.core.name == "wgmma",
        extent=splits * result.size,
    )
