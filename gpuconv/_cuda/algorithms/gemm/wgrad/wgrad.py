"""The launch of ``wgrad.cu``, and the sum of its splits."""

from typing import NamedTuple

from gpuconv._core.algorithm import Offer
from gpuconv._core.dtypes import FLOAT32
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms import params, split_k, views
from gpuconv._cuda.algorithms.gemm.cores import Core
from gpuconv._cuda.algorithms.task import Task
from gpuconv._cuda.runtime.structs import Divisor, Struct
from gpuconv._cuda.runtime.tensor import Tensor

from .schedules import Image, Schedule, blocks_of_a_split, ranked, schedule, tap_blocks
from .tilings import Layer, Staging, describe


class Variant(NamedTuple):
    layer: Layer
    schedule: Schedule


def accepts(core: Core) -> bool:
    return core.name == "mma" and core.factor.itemsize < 8


def _planar(task: Task) -> Task:
    """A signal becomes an image of one row."""
    program, problem, operands = task
    return Task(program, *views.with_one_row(problem, operands)) if problem.rank == 1 else task


def _image(problem: Problem) -> Image:
    return Image.of(problem.batch, problem.shapes.y[3:])


def offers(task: Task, core: Core, thorough: bool) -> list[Offer]:
    program, problem, _ = _planar(task)
    layer, card = describe(problem, core), program.card
    tilings = dict.fromkeys(
        one for best in ranked(layer, card) for one in best[: None if thorough else 1]
    )
    found = (schedule(layer, tiling, _image(problem), card) for tiling in tilings)
    return [Offer(one.total, one.tiling.label, Variant(layer, one)) for one in found if one]


def record(task: Task, variant: Variant) -> None:
    task = program, _, operands = _planar(task)
    splits, result = variant.schedule.splits, operands.weight.swapaxes(1, 2)
    sums = split_k.partial_sums(program, result, splits, FLOAT32, channels_last=True)
    _launch(task, variant, sums)
    split_k.record_sum(program, sums, splits, result, reproducible=False)


def _array(tensor: Tensor, staging: Staging, core: Core) -> Struct:
    """`ArrayParams`."""
    channels, vector = tensor.shape[2], min(core.chunk, 16 // tensor.dtype.itemsize)
    return {
        "strides": tensor.steps,
        "channels": channels,
        "aligned": tensor.vector(2, vector) == vector,
        "blocks": Divisor(ceil_div(channels, staging.channels)),
    }


def _launch(task: Task, variant: Variant, sums: Tensor) -> None:
    (program, problem, operands), (layer, (seconds, _, tiling, box, splits)) = task, variant
    x, y, image = operands.x, operands.y, _image(problem)
    axes = [
        {
            "size": axis.size,
            "taps": axis.taps,
            "stride": axis.stride,
            "dilation": axis.dilation,
            "before": axis.before,
            "out": Divisor(axis.out),
            "tap_blocks": Divisor(count),
        }
        for axis, count in zip(problem.axes, tap_blocks(layer, tiling.shape), strict=True)
    ]
    program.launch(
        "wgrad",
        {
            **params.window_constants(problem),
            "CHANNELS_LAST": layer.channels_last,
            "CORE": "Core::mma",
            "TF32X3": layer.core.tf32x3,
            "FOLD": 1,
            "Factor": layer.core.factor,
            "Sum": FLOAT32,
            "Input": x.dtype,
            "Gradient": y.dtype,
            "INPUT": tiling.input,
            "GRADIENT": tiling.gradient,
            "Y_TAPS": tiling.shape.y,
            "X_TAPS": tiling.shape.x,
            "M": tiling.shape.m,
            "N": tiling.shape.n,
            "RESIDENT": tiling.occupancy.resident,
        },
        [x, y, sums],
        {
            "axes": axes,
            "input": _array(x, tiling.input, layer.core),
            "gradient": _array(y, tiling.gradient, layer.core),
            "result_strides": sums.steps,
            "groups": Divisor(problem.groups),
            "boxes_across": Divisor(ceil_div(image.width, box.width)),
            "box_width": Divisor(box.width),
            "row_places": Divisor(box.places),
            "line_places": Divisor(image.line + tiling.shape.x.reach),
            "box_height": box.height,
            "width": image.width,
            "boxes": box.count,
            "splits": splits,
            "split_stride": sums.size,
        },
        blocks=blocks_of_a_split(layer, tiling.shape) * splits,
        threads=32 * tiling.occupancy.warps,
        shared_bytes=tiling.shared_bytes,
        seconds=seconds,
        extent=splits * sums.size,
    )
