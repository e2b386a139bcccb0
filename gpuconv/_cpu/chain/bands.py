"""A weighted sum along one axis, as products of a few outputs at a time with a banded matrix."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import ceil_div, round_up

Product = tuple[Array, Array, Array]
"""The two operands of a product, and its output."""
Matmul = Callable[[Array, Array, Array], object]

_FEW_LINES = 16
"""With fewer, lines along the last axis are cut into pieces to make the rows of a matrix."""
_PANEL_BYTES = 1 << 13
"""Of each row of a product. Wider ones push the rows that the next product shares out of cache."""


def products(source: Array, weights: tuple[float, ...], out: Array) -> list[Product]:
    """The products that slide `weights` along the middle one of three dense axes."""
    lines, size, inner = out.shape
    taps = len(weights)
    # The zeros of the band are wasted work, and a small matrix is a slow one (measured on Zen 5).
    width = 16 if taps > 40 or (inner == 1 and out.itemsize == 4) else 8
    if inner > 1:
        return _down_columns(source, weights, out, width)
    source, out = source[..., 0], out[..., 0]
    if lines >= _FEW_LINES or size <= 4 * (taps + width):
        return _along_rows(source, weights, out, width)

    piece = round_up(taps + width, width)
    count, rest = divmod(size, piece)
    pieces = _tiles(source, count, piece, piece + taps - 1)
    found = _along_rows(pieces, weights, _tiles(out, count, piece, piece), width)
    if rest:
        found += _along_rows(source[:, size - rest :], weights, out[:, size - rest :], width)
    return found


def _down_columns(
    source: Array, weights: tuple[float, ...], out: Array, width: int
) -> list[Product]:
    _, size, inner = out.shape
    panels = ceil_div(inner * out.itemsize, _PANEL_BYTES)
    panel = round_up(ceil_div(inner, panels), 16)
    found = []
    for start, count, outputs in _runs_of_tiles(size, width):
        band = _band(weights, outputs, out.dtype)
        cells = _tiles(source.swapaxes(1, 2)[..., start:], count, outputs, band.shape[1])
        sums = _tiles(out.swapaxes(1, 2)[..., start:], count, outputs, outputs)
        for at in range(0, inner, panel):
            right, result = (a[:, at : at + panel].transpose(0, 2, 3, 1) for a in (cells, sums))
            found.append((band, right, result))
    return found


def _along_rows(source: Array, weights: tuple[float, ...], out: Array, width: int) -> list[Product]:
    found = []
    for start, count, outputs in _runs_of_tiles(out.shape[-1], width):
        band = np.ascontiguousarray(_band(weights, outputs, out.dtype).T)
        cells = _tiles(source[..., start:], count, outputs, len(band))
        sums = _tiles(out[..., start:], count, outputs, outputs)
        found.append((cells.swapaxes(-2, -3), band, sums.swapaxes(-2, -3)))
    return found


def _runs_of_tiles(size: int, width: int) -> list[tuple[int, int, int]]:
    """The start, count and width of tiles that cover an axis. The last takes what is left over."""
    count, rest = divmod(size, width)
    if count < 2:
        return [(0, 1, size)]
    if not rest:
        return [(0, count, width)]
    return [(0, count - 1, width), ((count - 1) * width, 1, width + rest)]


def _tiles(cells: Array, count: int, apart: int, width: int) -> Array:
    """The last axis as `count` tiles, which may overlap."""
    *outer, step = cells.strides
    return as_strided(cells, (*cells.shape[:-1], count, width), (*outer, apart * step, step))


@cached
def _band(weights: tuple[float, ...], outputs: int, dtype: DType) -> Array:
    band = np.zeros((outputs, outputs + len(weights) - 1), dtype)
    taps = np.array(weights, dtype)
    for row in range(outputs):
        band[row, row : row + len(taps)] = taps
    return band


class Peak:
    """A bound on the cells of a block, which spares later passes a look at them."""

    def __init__(self) -> None:
        self.bound = 0.0


class GuardedProducts:
    """Products on floats. The zeros of a band would spread NaN and Inf beyond their windows."""

    def __init__(
        self,
        source: Array,
        weights: tuple[float, ...],
        out: Array,
        rounded_to: DType,
        peak: Peak | None,
        matmul: Matmul,
    ) -> None:
        self._source, self._weights, self._out = source, weights, out
        self._cells, self._matmul = source.reshape(-1), matmul
        self._products = products(source, weights, out)
        self._gain = 2 * sum(map(abs, weights))
        self._limit = float(min(np.finfo(out.dtype).max, np.finfo(rounded_to).max))
        self._inherits = peak is not None
        self.peak = peak or Peak()

    def __call__(self) -> None:
        peak = self.peak
        if not (self._inherits and peak.bound * self._gain < self._limit):
            peak.bound = largest(self._cells)
        peak.bound *= self._gain
        if peak.bound < self._limit:
            self._multiply()
        else:
            self._around_holes()

    def _multiply(self) -> None:
        for left, right, out in self._products:
            self._matmul(left, right, out)

    def _around_holes(self) -> None:
        """Multiply with zeros for NaN and Inf, and then add each of those to its own windows."""
        source, out, taps = self._source, self._out, len(self._weights)
        values = (np.nan, np.inf, -np.inf) if min(self._weights) > 0 else (np.nan,)
        holes = []
        for value in values:
            found = np.isnan(source) if np.isnan(value) else source == value
            if found.any():
                np.copyto(source, 0, where=found)
                holes.append((value, _windows_with_any(found, taps)))
        if largest(self._cells) * self._gain < np.finfo(out.dtype).max:
            self._multiply()
        else:
            _tap_by_tap(source, self._weights, out)
        for value, windows in holes:
            np.add(out, value, out=out, where=windows)


def _windows_with_any(flags: Array, taps: int) -> Array:
    covered = 1
    while shift := min(covered, taps - covered):
        flags = flags[:, :-shift] | flags[:, shift:]
        covered += shift
    return flags


def largest(cells: Array) -> float:
    """The greatest magnitude, or NaN. These two reductions start five times sooner than `max`."""
    most: float = cells.item(cells.argmax())
    return max(most, -cells.item(cells.argmin())) if most == most else most


def _tap_by_tap(source: Array, weights: Sequence[float], out: Array) -> None:
    """In float64, in which a mean of the largest float32 values does not overflow."""
    cells, total, term = source.astype(float), np.zeros(out.shape), np.empty(out.shape)
    for tap, weight in enumerate(weights):
        total += np.multiply(cells[:, tap : tap + out.shape[1]], weight, out=term)
    out[...] = total
