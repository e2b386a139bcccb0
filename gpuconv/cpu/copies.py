"""Strided copies, arranged so that NumPy runs them in its fastest loops."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..problem import Shape

_LONG_RUN_BYTES = 2048
_SMALL_CELLS = 1024


@lru_cache(1024)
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

    On Zen 5, rows of up to a few hundred cells move twice as fast as single wide items, and every
    second cell 2.5 times as fast as the low half of a wider integer: see `every_nth`.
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


def copy(target: Array, source: Array) -> None:
    """``target[...] = source``."""
    target, source = paired(target, source)
    target[...] = source


def every_nth(target: Array, source: Array, step: int) -> tuple[Array, Array]:
    """Views that copy ``source[::step]`` to `target`. `source` has `step` cells for each one."""
    source, wide = source[: step * len(target)], step * source.itemsize
    if wide in (2, 4, 8) and sys.byteorder == "little":
        return target.view(f"u{source.itemsize}"), source.view(f"u{wide}")
    return target, source[::step]


def seconds(cells: float, run: float, dtype: DType) -> float:
    """The time to copy cells in runs of this length, within the cache (fitted on Zen 5)."""
    return cells * min(0.27e-9, 0.011e-9 * dtype.itemsize + 1.2e-9 / run)
