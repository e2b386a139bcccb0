"""Sliding a window along the middle axis of ``(outer, length, inner)``, in flat buffers.

A ufunc is four times as fast on flat arrays as on short rows. So a pass slides its window over the
whole flattened block, wasting the cells where it wraps, and a copy then picks out the outputs. Each
step doubles the window's width.
"""

from collections.abc import Iterator
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.problem import Shape
from gpuconv._cpu.runtime.copies import copy, every_nth
from gpuconv._cpu.sums import FEW_TERMS, accurate_sum

_LONG_ROW = 1024
"""From this length on, a ufunc on rows is as fast as on flat arrays (measured on Zen 5)."""


def _other(buffers: list[Array], *used: Array) -> Array:
    return next(buffer for buffer in buffers if all(buffer is not cells for cells in used))


def widenings(taps: int) -> Iterator[tuple[int, int]]:
    """Each step's shift, and the width that it reaches. The halves of the last may overlap."""
    width = 1
    while width < taps:
        shift = min(width, taps - width)
        yield shift, (width := width + shift)


def _extremes(
    combine: np.ufunc, cells: Array, size: int, taps: int, gap: int, buffers: list[Array]
) -> Array:
    for shift, width in widenings(taps):
        target, count = _other(buffers, cells), size - (width - 1) * gap
        combine(cells[:count], cells[shift * gap :][:count], out=target[:count])
        cells = target
    return cells


def _sums(cells: Array, size: int, taps: int, gap: int, buffers: list[Array]) -> Array:
    """No cell may count twice, so each set bit of `taps` adds one more."""
    wide, width = cells, 1
    for bit in bin(taps)[3:]:
        target, count = _other(buffers, cells, wide), size - (2 * width - 1) * gap
        np.add(wide[:count], wide[width * gap :][:count], out=target[:count])
        wide, width = target, 2 * width
        if bit == "1":
            count -= gap
            wide[:count] += cells[width * gap :][:count]
            width += 1
    return wide


def _pick(cells: Array, shape: Shape, axis: Axis, buffers: list[Array]) -> tuple[Array, int]:
    """Keep the cells at which windows start. The new length may exceed `axis.out`."""
    outer, length, inner = shape
    if axis.stride == 1 and length < 1.3 * axis.out:
        return cells, length
    target, size = _other(buffers, cells), prod(shape)
    if inner == 1 and axis.stride > 1 and length % axis.stride == 0:
        np.copyto(*every_nth(target[: size // axis.stride], cells, axis.stride), casting="unsafe")
        return target, length // axis.stride
    rows = cells[:size].reshape(shape)[:, as_slice(axis.positions(0))]
    copy(target[: rows.size].reshape(outer, axis.out, inner), rows)
    return target, axis.out


def pool(
    combine: np.ufunc, cells: Array, shape: Shape, axis: Axis, buffers: list[Array]
) -> tuple[Array, int]:
    """The pooled cells, in one of three buffers, and their length along the axis."""
    outer, length, inner = shape
    size, gap = outer * length * inner, axis.dilation * inner
    wide = axis.taps > FEW_TERMS and (inner == 1 or inner >= FEW_TERMS)
    if axis.taps > 1 and axis.taps * axis.out <= 2 * length and (wide or inner >= _LONG_ROW):
        # The windows hardly overlap, so each is reduced on its own.
        steps = [n * cells.itemsize for n in (gap, length * inner, axis.stride * inner, 1)]
        taps = as_strided(cells, (axis.taps, outer, axis.out, inner), steps)
        target = _other(buffers, cells)
        pooled = target[: taps[0].size].reshape(taps.shape[1:])
        if wide:
            pooled[...] = accurate_sum(taps, axis=0) if combine is np.add else combine.reduce(taps)
        else:
            combine(taps[0], taps[1], out=pooled)
            for tap in taps[2:]:
                combine(pooled, tap, out=pooled)
        return target, axis.out
    if combine is np.add:
        return _pick(_sums(cells, size, axis.taps, gap, buffers), shape, axis, buffers)
    return _pick(_extremes(combine, cells, size, axis.taps, gap, buffers), shape, axis, buffers)


class Contest:
    """Extremes that carry the row-major numbers of their taps along.

    Axes must come last to first, and a later cell wins only if it is strictly better. Its number
    is then the larger of the two, which takes no branch to find.
    """

    def __init__(
        self,
        cells: Array,
        buffers: list[Array],
        tap_buffers: list[Array],
        flags: Array,
        minimum: bool,
    ) -> None:
        self.cells, self.taps = cells, tap_buffers[0]
        self._started = False
        """Until then, every number is 0 and `taps` is not written."""
        self._buffers, self._tap_buffers, self._flags = buffers, tap_buffers, flags
        self._combine = np.minimum if minimum else np.maximum
        self._beats = np.less if minimum else np.greater
        self._has_nan = cells.dtype.kind == "f" and bool(np.isnan(cells.min()))
        self._taps_so_far = 1

    def pool(self, shape: Shape, axis: Axis) -> int:
        """Returns the new length."""
        size, gap = prod(shape), axis.dilation * shape[2]
        for shift, width in widenings(axis.taps):
            self._widen(size - (width - 1) * gap, shift * gap, shift * self._taps_so_far)
        self._taps_so_far *= axis.taps
        self.cells, length = _pick(self.cells, shape, axis, self._buffers)
        if not self._started:
            self.taps.fill(0)
        self.taps, _ = _pick(self.taps, shape, axis, self._tap_buffers)
        return length

    def _widen(self, count: int, distance: int, taps_apart: int) -> None:
        earlier, later = self.cells[:count], self.cells[distance:][:count]
        wins = self._beats(later, earlier, out=self._flags[:count])
        if self._has_nan:
            wins |= np.isnan(later) > np.isnan(earlier)
        cells, taps = _other(self._buffers, self.cells), _other(self._tap_buffers, self.taps)
        self._combine(earlier, later, out=cells[:count])
        numbers = taps[:count]
        if self._started:
            np.add(self.taps[distance:][:count], taps_apart, out=numbers)
            numbers *= wins.view(np.uint8)
            np.maximum(numbers, self.taps[:count], out=numbers)
        else:  # One tap apart.
            numbers[...] = wins.view(np.uint8)
        self.cells, self.taps, self._started = cells, taps, True
