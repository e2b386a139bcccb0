"""The Python halves of the structs that the kernels' headers define, field for field."""

from math import prod
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, PaddingMode, ceil_div
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.runtime.program import Divisor
from gpuconv._cuda.runtime.tensor import Tensor, dense_strides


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


def numbering(tensor: Tensor) -> list[Any]:
    """`Numbering`."""
    return [tensor.size, stored_last(tensor), *map(Divisor, tensor.shape[1:])]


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
    return axis.real_end if axis.overhang else axis.size


def window(problem: Problem) -> list[Any]:
    """`Window`."""
    return [
        [
            (real_size(axis), axis.taps, axis.before, axis.out),
            [Divisor(n) for n in (axis.stride, axis.dilation, count, _skip(problem, axis))],
        ]
        for axis, count in zip(problem.axes, visits(problem), strict=True)
    ]


def window_constants(problem: Problem) -> dict[str, Any]:
    """What ``window.cuh`` needs."""
    numbers = [get_args(PaddingMode).index(axis.mode) for axis in problem.axes]
    modes = sum(mode << 3 * axis for axis, mode in enumerate(numbers))
    return {"RANK": problem.rank, "MODES": modes, "TRANSPOSED": problem.transposed}


def convolution(problem: Problem, source: Tensor, weight: Tensor | None) -> list[Any]:
    """`Convolution`."""
    counts = Divisor(prod(visits(problem))), terms(problem)
    return [window(problem), counts, source.steps, strides(weight, problem.rank)]


def epilogue(bias: Tensor | None, relu: bool, mend: bool = False) -> list[Any]:
    """`Epilogue`."""
    return [bias.steps if bias else (0, 0), relu, mend]


def epilogue_constants(sums: DType, bias: Tensor | None, result: Tensor) -> dict[str, Any]:
    """What ``epilogue.cuh`` needs."""
    return {"Sum": sums, "Bias": (bias or result).dtype, "Result": result.dtype}


def fixed_divisor(problem: Problem) -> int | None:
    """The divisor of an average, if every window has the same."""
    padding = problem.count_include_pad
    full = not any(axis.overhang or (axis.padded and not padding) for axis in problem.axes)
    return problem.divisor or (problem.taps if full else None)


def pooling(problem: Problem, winners: Tensor | None) -> list[Any]:
    """`Pooling`."""
    bounds = [axis.counted(problem.count_include_pad) for axis in problem.axes]
    return [
        fixed_divisor(problem) or 0,
        [positions.start for positions in bounds],
        [positions.stop for positions in bounds],
        dense_strides(tuple(axis.size for axis in problem.axes)),
        strides(winners, problem.rank),
    ]
