"""The Python halves of the structs that the kernels' headers define, field for field."""

from math import prod
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._core import summation
from gpuconv._core.dtypes import FLOAT32, DType
from gpuconv._core.geometry import Axis, PaddingMode, ceil_div
from gpuconv._core.problem import Operands, Problem, Shape
from gpuconv._cuda.runtime.structs import Divisor, Struct
from gpuconv._cuda.runtime.tensor import Tensor, dense_strides

_RUN = 256
"""Terms in each run of a long sum, where the precision leaves that open."""
_AVERAGE_RUN = 16
"""As many as NumPy's pairwise sum adds in a row."""


class Flow(NamedTuple):
    """A problem's operands in the direction that its data flows."""

    source: Tensor
    result: Tensor
    weight: Any
    """``(group, result channel, source channel, *taps)``, or None."""


def flow(problem: Problem, operands: Operands[Any]) -> Flow:
    x, y, weight = operands[:3]
    return (
        Flow(y, x, weight and weight.swapaxes(1, 2)) if problem.transposed else Flow(x, y, weight)
    )


def strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    """`Strides`."""
    return tensor.steps if tensor else (0,) * (3 + rank)


def stored_last(tensor: Tensor) -> bool:
    """Whether a group or channel axis is the fastest in memory."""
    channels, spatial = (
        min((abs(step) for step in steps if step), default=np.inf)
        for steps in (tensor.steps[1:3], tensor.steps[3:])
    )
    return channels < spatial


def numbering(tensor: Tensor) -> Struct:
    """`Numbering`."""
    return numbering_of(tensor.shape, stored_last(tensor))


def numbering_of(shape: Shape, channels_last: bool) -> Struct:
    groups, channels, *extents = map(Divisor, shape[1:])
    return {
        "cells": prod(shape),
        "channels_last": channels_last,
        "groups": groups,
        "channels": channels,
        "extents": extents,
    }


def _skip(problem: Problem, axis: Axis) -> int:
    """Without dilation, only every `stride`-th tap of a transposed window can land."""
    return axis.stride if problem.transposed and axis.dilation == 1 else 1


def visits(problem: Problem) -> list[int]:
    """Along each axis, the taps that are tried for each cell of the result."""
    return [ceil_div(axis.taps, _skip(problem, axis)) for axis in problem.axes]


def terms(problem: Problem) -> int:
    """The terms that are tried for each cell of the result."""
    return (problem.filters if problem.transposed else problem.channels) * prod(visits(problem))


def real_size(axis: Axis) -> int:
    """The cells that count: ceil mode may overhang into cells that the padding cropped."""
    return axis.real_end if axis.overhang and axis.mode == "zeros" else axis.size


def window(problem: Problem) -> Struct:
    """`Window`."""
    axes = [
        {
            "size": real_size(axis),
            "taps": axis.taps,
            "before": axis.before,
            "out": axis.out,
            "end": axis.end,
            "stride": Divisor(axis.stride),
            "dilation": Divisor(axis.dilation),
            "visits": Divisor(count),
            "skip": Divisor(_skip(problem, axis)),
        }
        for axis, count in zip(problem.axes, visits(problem), strict=True)
    ]
    return {"axes": axes}


def window_constants(problem: Problem) -> dict[str, Any]:
    """What ``window.cuh`` needs."""
    numbers = [get_args(PaddingMode).index(axis.mode) for axis in problem.axes]
    modes = sum(mode << 3 * axis for axis, mode in enumerate(numbers))
    return {"RANK": problem.rank, "MODES": modes, "TRANSPOSED": problem.transposed}


def run_length(problem: Problem) -> int:
    """RUN of ``summation.cuh``."""
    if problem.precision == "reproducible":
        return summation.LONGEST_RUN * summation.needs_runs(problem)
    if problem.kind == "avg_pool" and problem.sum_dtype == FLOAT32:
        return _AVERAGE_RUN * (problem.taps > 2 * _AVERAGE_RUN)
    return _RUN * summation.needs_runs(problem)


def convolution(problem: Problem, source: Tensor, weight: Tensor | None) -> Struct:
    """`Convolution`."""
    return {
        "window": window(problem),
        "visits": Divisor(prod(visits(problem))),
        "terms": terms(problem),
        "source_strides": source.steps,
        "weight_strides": strides(weight, problem.rank),
    }


def epilogue(bias: Tensor | None, relu: bool) -> Struct:
    """`Epilogue`."""
    by_group, by_filter = bias.steps if bias else (0, 0)
    return {"group_stride": by_group, "filter_stride": by_filter, "relu": relu}


def epilogue_constants(sums: DType, bias: Tensor | None, result: Tensor) -> dict[str, Any]:
    """What ``epilogue.cuh`` needs."""
    return {"Sum": sums, "Bias": (bias or result).dtype, "Result": result.dtype}


def fixed_divisor(problem: Problem) -> int | None:
    """The divisor of an average, if every window has the same."""
    bounds = ((axis.counted(problem.count_include_pad), axis.reach) for axis in problem.axes)
    full = all(kept.start <= reach.start and reach.stop <= kept.stop for kept, reach in bounds)
    return problem.divisor or (problem.taps if full else None)


def pooling(problem: Problem, winners: Tensor | None) -> Struct:
    """`Pooling`."""
    counted = [axis.counted(problem.count_include_pad) for axis in problem.axes]
    return {
        "divisor": fixed_divisor(problem) or 0,
        "low": [positions.start for positions in counted],
        "high": [positions.stop for positions in counted],
        "index_steps": dense_strides(tuple(axis.size for axis in problem.axes)),
        "winner_strides": strides(winners, problem.rank),
    }
