"""The outputs that a NaN or an Inf decides, at far less than the cost of their products.

Count a window's products that have such a factor. If they are all infinities of one sign, so is
their sum; any other mixture gives NaN. So the count is compared with the *balance*, the sum of
their signs, where a product with a NaN or a zero has none. Both are convolutions of small integers.
A product of two such factors is counted twice, in both.
"""

from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array, is_whole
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
from gpuconv._core.problem import Operands, Prepare, Problem, Shape
from gpuconv._cpu.results import all_finite, finish

_INT8 = np.dtype(np.int8)
_CELLS = 1 << 22
_FLOAT32_COUNT = 1 << 16
"""A float32 transform errs by about a millionth of its largest result: here, far less than 1/2."""


def is_finite(array: Array) -> bool:
    return is_whole(array.dtype) or all_finite(array)


def zeroed(cells: Array) -> Array:
    np.copyto(cells, 0, where=~np.isfinite(cells))
    return cells


def mark(
    problem: Problem,
    operands: Operands[Any],
    convolution: Prepare,
    absent_padding: bool = False,
) -> None:
    """Overwrite those outputs of a forward convolution. Absent padding makes no products."""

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
        groups = slices(block)[1]
        weight = operands.weight[groups]
        outputs = box(map(len, block[3:]))
        if is_finite(weight) and not (outputs := _reached(~np.isfinite(held), patch.axes)):
            continue
        axes = tuple(map(Axis.part, patch.axes, outputs))
        part = problem.but(axes=tuple(a.unfolded() for a in axes), batch=len(x), groups=len(weight))
        read, present = trailing(axis.reach for axis in axes), None
        if absent_padding:
            patch.fill(np.broadcast_to(True, x.shape), present := np.empty(held.shape, bool))
            present = present[read]
        hit, values = _values(part, held[read], present, weight, convolution)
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


def _signs(array: Array) -> Array:
    """That of NaN is 0."""
    signs: Array = (array > 0).astype(np.int8) - (array < 0)
    return signs


def _values(
    part: Problem,
    held: Array,
    present: Array | None,
    weight: Array,
    convolution: Prepare,
) -> tuple[Array, Array]:
    """Which windows of an unpadded problem are hit, and the sums of those that are."""
    marked, infinite = ~np.isfinite(held), np.isinf(held)
    if is_finite(weight) and not infinite.any():
        hit = window_sums(marked.any(axis=2, keepdims=True), part.axes)
        return hit, np.full((*part.shapes.y[:3], *[1] * part.rank), np.nan, part.sum_dtype)

    dtype = FLOAT32 if part.channels * part.taps <= _FLOAT32_COUNT else FLOAT64
    counting = convolution(part.but(x=_INT8, y=dtype, weight=dtype, bias=None, relu=False))

    def summed(cells: Array, taps: Array) -> Array:
        sums = np.zeros(part.shapes.y, dtype)
        if cells.any() and taps.any():
            counting(Operands.of(x=cells.view(_INT8), y=sums, weight=taps.astype(dtype)))
        return sums

    count = window_sums(marked.sum(axis=2, keepdims=True, dtype=np.int32), part.axes)
    marked_taps = ~np.isfinite(weight)
    if present is None:  # Every window meets every tap.
        count = count + marked_taps.sum(axis=tuple(range(2, weight.ndim)), keepdims=True)[:, :, 0]
    else:
        count = count + np.rint(summed(present, marked_taps))
    cell_signs, tap_signs = _signs(held), _signs(weight)
    balance = summed(cell_signs * infinite, tap_signs)
    balance += summed(cell_signs, tap_signs * np.isinf(weight))
    values = np.where(abs(balance) > count - 0.5, balance * np.inf, np.nan)
    return count > 0, values.astype(part.sum_dtype)
