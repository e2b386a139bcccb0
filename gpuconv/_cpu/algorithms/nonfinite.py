"""The outputs whose windows hold a NaN or an Inf, at far less than the cost of their products.

A NaN anywhere in a window gives NaN. Infinities give their common sign, or NaN if they disagree or
one meets a zero weight: so the signed count of their products must be the plain count.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array
from gpuconv._core.fft import window_sums
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import (
    Block,
    block_shape,
    box,
    covering,
    cube_shape,
    cut,
    slices,
    trailing,
)
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.results import finish

_CELLS = 1 << 22
_FLOAT32_COUNT = 1 << 16
"""A float32 transform errs by about a millionth of its largest result: here, far less than 1/2."""


def zeroed(cells: Array) -> Array:
    np.copyto(cells, 0, where=~np.isfinite(cells))
    return cells


def mark(problem: Problem, operands: Operands[Any], convolution: Callable[[Problem], Run]) -> None:
    """Overwrite those outputs of a forward convolution whose weight is finite."""

    def cells(shape: Shape) -> int:
        reaches = (
            len(axis._replace(out=n).reach) for axis, n in zip(problem.axes, shape[3:], strict=True)
        )
        return shape[0] * shape[1] * max(problem.channels, problem.filters) * prod(reaches)

    extents = problem.shapes.y
    limit = max(_CELLS, 2**problem.rank * cells((1,) * len(extents)))
    shape = cube_shape(block_shape(extents, cells, limit=limit, order=(0, 1)), cells, limit, 3)
    for block in cut(box(extents), shape):
        patch = Patch(list(map(Axis.part, problem.axes, block[3:])))
        x = operands.x[slices(block[:2])]
        patch.fill(x, held := np.empty((*x.shape[:3], *patch.shape), x.dtype))
        if outputs := _reached(~np.isfinite(held), patch.axes):
            axes = tuple(map(Axis.part, patch.axes, outputs))
            held = held[trailing(axis.reach for axis in axes)]
            part = problem.but(
                axes=tuple(a.unfolded() for a in axes), batch=len(x), groups=x.shape[1]
            )
            groups = slices(block)[1]
            hit, values = _values(part, held, operands.weight[groups], convolution)
            target = operands.y[slices(block)][trailing(outputs)]
            cast = np.empty(values.shape, target.dtype)
            bias = None if operands.bias is None else operands.bias[groups]
            finish(values, bias, problem.relu, cast, problem.dtype)
            np.copyto(target, cast, where=hit)


def _reached(marked: Array, axes: tuple[Axis, ...]) -> Block:
    """A box around the outputs that the marked cells reach, or nothing if there are none."""
    outputs, marked = [], np.logical_or.reduce(marked, axis=(0, 1, 2))
    for axis in axes:
        found = np.flatnonzero(marked.reshape(len(marked), -1).any(axis=1))
        if not len(found) or not (some := covering(axis, range(found[0], found[-1] + 1))):
            return ()
        outputs.append(some)
        marked = np.logical_or.reduce(marked, axis=0)
    return tuple(outputs)


def _values(
    part: Problem, held: Array, weight: Array, convolution: Callable[[Problem], Run]
) -> tuple[Array, Array]:
    """Which windows of an unpadded problem are hit, and the sums of those that are."""
    marked, infinite = ~np.isfinite(held), np.isinf(held)
    if not infinite.any():
        hit = window_sums(marked.any(axis=2, keepdims=True), part.axes)
        return hit, np.full((*part.shapes.y[:3], *[1] * part.rank), np.nan, part.sum_dtype)
    count = window_sums(marked.sum(axis=2, keepdims=True, dtype=np.int32), part.axes)
    signs = np.sign(held, where=infinite, out=np.zeros_like(held)).astype(np.int8)
    dtype = FLOAT32 if part.channels * part.taps <= _FLOAT32_COUNT else FLOAT64
    balance = np.empty(part.shapes.y, dtype)
    counting = part.but(x=signs.dtype, y=dtype, weight=dtype, bias=None, relu=False)
    convolution(counting)(Operands.of(x=signs, y=balance, weight=np.sign(weight).astype(dtype)))
    values = np.where(abs(balance) > count - 0.5, balance * np.inf, np.nan)
    return count > 0, values.astype(part.sum_dtype)
