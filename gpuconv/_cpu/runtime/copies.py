"""Strided copies, arranged so that NumPy runs them in its fastest loops."""

import sys
from math import gcd
from typing import Any

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array
from gpuconv._core.problem import Shape

_LONG_RUN_BYTES = 2048
_SMALL_CELLS = 1024
_LINE_BYTES, _WAY_BYTES, _WAYS = 64, 4096, 12
"""A level-1 cache of 48 KiB."""
_MAX_STAGED_BYTES = 16 << 20


@cached
def _runs(shape: Shape, first: Shape, second: Shape, itemsize: int) -> tuple[Any, ...] | None:
    """How to view two arrays so that each run of cells, adjacent in both, is one item."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(first[axis])))
    outer, run = list(order), itemsize
    while outer and first[outer[-1]] == second[outer[-1]] == run:
        run *= shape[outer.pop()]
    if not itemsize < run < _LONG_RUN_BYTES:
        return None
    return order, (*(shape[axis] for axis in outer), run // itemsize), np.dtype(f"V{run}")


def paired(target: Array, source: Array) -> tuple[Array, Array]:
    """Views with the same effect in a copy.

    Short rows move twice as fast when each is one wide item (measured on Zen 5).
    """
    if target.size > _SMALL_CELLS and target.dtype == source.dtype and target.shape == source.shape:
        recipe = _runs(target.shape, target.strides, source.strides, target.itemsize)
        if recipe is not None:
            order, shape, item = recipe
            return (
                target.transpose(order).reshape(shape).view(item),
                source.transpose(order).reshape(shape).view(item),
            )
    return target, source


@cached
def _staging(shape: Shape, first: Shape, second: Shape, itemsize: int) -> tuple[int, Shape] | None:
    """The bytes and strides of a stopover, if a transposing copy would overflow one cache set."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    inner = min(axes, key=lambda axis: abs(first[axis]))
    stride = abs(second[inner])
    if not stride or shape[inner] * gcd(stride, _WAY_BYTES) <= _WAYS * _WAY_BYTES:
        return None
    nearest = min(axes, key=lambda axis: abs(second[axis]))
    others = sorted(set(axes) - {inner, nearest}, key=lambda axis: abs(second[axis]))
    strides, size = [0] * len(shape), itemsize
    for axis in (nearest, inner, *others):
        strides[axis] = size + _LINE_BYTES * (axis == inner and size % (2 * _LINE_BYTES) == 0)
        size = strides[axis] * shape[axis]
    return (size, tuple(strides)) if nearest != inner and size <= _MAX_STAGED_BYTES else None


def copy(target: Array, source: Array) -> None:
    """``target[...] = source``."""
    if target.size > _SMALL_CELLS and target.shape == source.shape:
        if stage := _staging(target.shape, target.strides, source.strides, source.itemsize):
            cells = np.empty(stage[0], np.uint8)
            staged = np.ndarray(source.shape, source.dtype, cells, 0, stage[1])
            np.copyto(*paired(staged, source))
            source = staged
        target, source = paired(target, source)
    target[...] = source


def every_nth(target: Array, source: Array, step: int) -> tuple[Array, Array]:
    """Views that copy ``source[::step]`` to `target`. `source` has `step` cells for each one.

    Where it can, this narrows wider integers, which NumPy vectorises and a strided copy does not.
    """
    source, wide = source[: step * len(target)], step * source.itemsize
    if wide in (2, 4, 8) and sys.byteorder == "little":
        return target.view(f"u{source.itemsize}"), source.view(f"u{wide}")
    return target, source[::step]
