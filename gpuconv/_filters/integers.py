"""Filters with an integer result: exact on whole numbers, truncated otherwise, never wrapped."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil, inf, isfinite, log2, sqrt
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.dtypes import FLOAT32, FLOAT64, INT64, DoesNotFit, DType, is_whole, limits
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Precision
from gpuconv._cuda.algorithms import truncate

from . import zeros
from .devices import launch, module_of, on_gpu
from .ranges import Ends, ends_of, weights_and_ends
from .sliding import Border, Part, parts, slide
from .weights import Weights

_LEAST_SLACK = 2.0**-30
"""A sum of integers this near a whole number is that number, whatever its rounding error."""
_UNIFORM_SLACK = 2.0**-24
"""Up to this, one allowance serves all sums. Beyond it each has its own."""

_FFT_BITS = 42
"""A float64 FFT convolution errs by at most about ``13 * log2(cells) * 2**-53`` times the product
of its operands' norms. With that product below 2**42, the error is less than a half."""
_FFT_TAPS = 256
"""Smaller kernels gain nothing from an FFT in float64 (an estimate)."""


class _Range(NamedTuple):
    least: float
    most: float

    @property
    def largest(self) -> float:
        return max(-self.least, self.most)

    def fits(self, dtype: DType, margin: float = 0) -> bool:
        """Whether truncation brings all of it, and a margin, into `dtype`. Bool holds anything."""
        if dtype.kind == "b":
            return True
        low, high = limits(dtype)
        return low - 1 < self.least - margin and self.most + margin < high + 1

    def misfit(self, dtype: DType) -> DoesNotFit:
        return DoesNotFit(
            f"part of the result runs from {self.least:g} to {self.most:g}, "
            f"which does not fit {dtype}"
        )


def _range_of(array: Any) -> _Range:
    return _Range(array.min().item(), array.max().item())


def _cells_of(x: Any, fill: float, ends: Ends | None = None) -> _Range:
    """What a window may hold, zero included: by the dtype of `x`, or by its `ends`."""
    if not (is_whole(x.dtype) and isfinite(fill)):
        return _Range(-inf, inf)
    least, most = ends or limits(x.dtype)
    return _Range(min(least, fill, 0), max(most, fill, 0))


def _sums_of(cells: _Range, weights: Weights) -> _Range:
    negative, positive = weights.totals
    if not (weights.finite and isfinite(cells.largest)):
        return _Range(-inf, inf)
    return _Range(
        cells.least * positive + cells.most * negative,
        cells.most * positive + cells.least * negative,
    )


def _size_of(cells: _Range, weights: Weights) -> float:
    """A bound on the sum of a window's absolute products."""
    negative, positive = weights.totals
    return cells.largest * (positive - negative)


def _cancel(cells: _Range, weights: Weights) -> bool:
    """Whether a window's products may have both signs."""
    return not (0 in cells and 0 in weights.totals)


def _error_of(sizes: Any, weights: Weights) -> Any:
    """A bound on the rounding error of float64 sums, that of the weights themselves included."""
    return sizes * ((weights.taps + 2) * 2.0**-53)


def _surely_fits(cells: _Range, weights: Weights, dtype: DType) -> bool:
    margin = 4 * max(_LEAST_SLACK, _error_of(_size_of(cells, weights), weights))
    return _sums_of(cells, weights).fits(dtype, margin)


class _Method(NamedTuple):
    """How the sums of a part are made."""

    sums: Callable[[Part], Any]
    slack: float = 0
    temporaries: int = 1


def correlate(whole: Part, kernel: Any, precision: Precision, skip: bool, fresh: bool) -> None:
    """Fill an integer or bool `out`. Unless it is `fresh`, it is left as it was by an error."""
    x, border, out = whole
    weights, ends = weights_and_ends(kernel, x, out.dtype)
    fill = border.fill.real if border.filled else 0
    exact = is_whole(x.dtype) and weights.whole and abs(fill) < 2**64 and fill == int(fill)
    border = Border(border.padding, border.mode, int(fill) if exact else fill)
    whole, skip = Part(x, border, out), skip or exact
    if precision == "fast" and weights.taps <= _FFT_TAPS:
        precision = "full"

    def measured() -> _Range:
        readable = x.size and is_whole(x.dtype)
        return _cells_of(x, border.fill.real, (ends or ends_of(x)) if readable else None)

    cells = measured() if x.itemsize > 2 else _cells_of(x, border.fill.real)
    size, fits = _size_of(cells, weights), _surely_fits(cells, weights, out.dtype)
    if not fits and x.itemsize <= 2 and cells.least == 0 == weights.totals[0]:
        # One look at the data is cheaper than keeping every sum for a look.
        fits = _surely_fits(measured(), weights, out.dtype)

    error, uniform = _error_of(size, weights), x.itemsize <= 2 or precision != "reproducible"
    if not exact and _LEAST_SLACK < error < 0.125 and not _cancel(cells, weights):
        # Each sum's error is then a share of that sum, which larger weights can make up for.
        weights, error = Weights(weights.cast(FLOAT64) * (1 + 2 * _error_of(1, weights))), 0
    dtype = FLOAT32 if exact and size < 2**24 and x.itemsize <= 2 else FLOAT64
    in_floats = partial(_float_sums, weights=weights, dtype=dtype, precision=precision, skip=skip)
    if exact and (size >= 2**53 or precision == "fast"):
        by_digits = partial(_sums_by_digits, weights=weights, cells=cells, precision=precision)
        method = _Method(by_digits, temporaries=8)
    elif exact or not is_whole(x.dtype):
        method = _Method(in_floats)
    elif error <= (_UNIFORM_SLACK if uniform else _LEAST_SLACK):
        method = _Method(in_floats, 2.0 ** ceil(log2(max(error, _LEAST_SLACK))))
    else:
        snapped = partial(_snapped_sums, in_floats=in_floats, weights=weights, cells=cells)
        method = _Method(snapped, temporaries=8)

    # The core rounds to nearest. Half a unit less, that truncates any sum that is not negative.
    rounds = exact or (method.slack > 0 and _sums_of(cells, weights).least == 0)
    plain = method.sums is in_floats and out.dtype.kind != "b" and not zeros.is_sparse(weights)
    if fits and rounds and plain:
        bias = None if exact else method.slack - 0.5
        return zeros.slide_compact(whole, weights, dtype, precision, bias)

    blocks = parts(*whole, method.temporaries)
    if not (fits or fresh) and len(blocks) > 1:
        for part in blocks:
            _check(method.sums(part), out.dtype, method.slack)
    for part in blocks:
        store(method.sums(part), part.out, method.slack, checked=not fits, fresh=fresh)


def _float_sums(
    part: Part, weights: Weights, dtype: DType, precision: Precision, skip: bool
) -> Any:
    sums = module_of(part.x).empty(part.out.shape, dtype)
    if skip:
        zeros.real_sums(part._replace(out=sums), weights, dtype, precision)
    else:
        slide(part.x, weights.cast(dtype), part.border, sums, precision)
    return sums


def _snapped_sums(
    part: Part, in_floats: Callable[..., Any], weights: Weights, cells: _Range
) -> Any:
    """Sums of large integers. Each that is within its own rounding error of whole is made so."""
    xp, sums = module_of(part.x), in_floats(part)
    if not _cancel(cells, weights):
        sizes = abs(sums)
    else:
        border = part.border._replace(fill=abs(part.border.fill))
        absolute = Part(abs(part.x.astype(FLOAT32)), border, part.out)  # A rough bound will do.
        sizes = in_floats(absolute, weights=Weights(abs(weights.cast(FLOAT64))), dtype=FLOAT32)
    sizes *= _error_of(1, weights)
    misses = xp.rint(sums)
    misses -= sums
    misses *= abs(misses) <= xp.maximum(sizes, _LEAST_SLACK, out=sizes)
    sums += misses
    return sums


def _digits(values: Any, total: int, bits: int) -> Iterator[tuple[int, Any]]:
    """Each shift and digit of integers of `total` bits. Only the last digit has a sign."""
    if total <= bits:
        yield 0, values
        return
    if not isinstance(values, int) and values.dtype != np.uint64:
        values = values.astype(INT64, copy=False)
    for shift in range(0, total, bits):
        rest = values >> shift
        yield shift, rest & ((1 << bits) - 1) if shift + bits < total else rest


def _sums_by_digits(part: Part, weights: Weights, cells: _Range, precision: Precision) -> Any:
    """Exact sums, from so few bits of each operand at a time that float64 sums lose nothing."""
    (x, border, out), xp, kernel = part, module_of(part.x), weights.values
    kernel = kernel if is_whole(kernel.dtype) else kernel.astype(INT64)
    bits = int(_FFT_BITS - log2(sqrt(max(x.size, kernel.size) * kernel.size)))
    if precision != "fast" or bits < 8:
        precision, bits = "full", 53 - weights.taps.bit_length()
    in_floats = partial(_float_sums, dtype=FLOAT64, precision=precision, skip=True)
    x_total, k_total = (int(ends.largest).bit_length() for ends in (cells, _range_of(kernel)))
    x_bits = min(range(1, bits), key=lambda n: ceil_div(x_total, n) * ceil_div(k_total, bits - n))

    if x_total + k_total > bits and not _surely_fits(cells, weights, out.dtype):
        # One rough sum finds most overflows, at a fraction of the cost.
        rough = _range_of(in_floats(part, weights))
        error = 2.0 ** (x_total + k_total - bits) * weights.taps
        if not rough.fits(out.dtype, -error):
            raise rough.misfit(out.dtype)

    size = _size_of(cells, weights)
    sums = xp.zeros(out.shape, INT64)  # Modulo 2**64.
    estimate = xp.zeros(out.shape, FLOAT64) if size >= 2**62 else None
    digits = [(shift, Weights(digit)) for shift, digit in _digits(kernel, k_total, bits - x_bits)]
    fills = _digits(int(border.fill.real), x_total, x_bits)
    for (x_shift, x_digit), (_, fill) in zip(_digits(x, x_total, x_bits), fills, strict=True):
        for k_shift, k_digit in digits:
            term = in_floats(Part(x_digit, border._replace(fill=fill), out), k_digit)
            term, shift = xp.rint(term, out=term), x_shift + k_shift
            if shift < 64:
                sums += term.astype(INT64) << shift if shift else term.astype(INT64)
            if estimate is not None:
                estimate += term * 2.0**shift
    if estimate is None:
        return sums
    sums = sums.view(np.uint64) if out.dtype.kind == "u" else sums
    too_rough = size > 2**108  # The estimate's own error could hide a wrap.
    if too_rough or float(abs(estimate - sums).max()) > 2**62:
        raise _range_of(estimate).misfit(out.dtype)
    return sums


def _check(sums: Any, dtype: DType, slack: float) -> _Range:
    ends = _range_of(sums)
    if not ends.fits(dtype, slack):
        raise ends.misfit(dtype)
    return ends


def store(sums: Any, out: Any, slack: float = 0, checked: bool = True, fresh: bool = True) -> None:
    """Truncate new, dense `sums` into `out`. One within `slack` of the next whole number is that.

    Unless `out` is `fresh`, nothing is written before the range is `checked`.
    """
    xp = module_of(sums)
    if out.dtype.kind == "b":
        out[...] = sums != 0 if is_whole(sums.dtype) else abs(sums) >= 1 - slack
    elif on_gpu(sums) and not is_whole(sums.dtype):
        direct = out.flags.c_contiguous and (fresh or not checked)
        target, misfit = out if direct else xp.empty(out.shape, out.dtype), xp.zeros(1, np.int32)
        launch(truncate.record, sums, target, misfit, slack=slack)
        if checked and misfit.item():
            raise _range_of(sums).misfit(out.dtype)
        if not direct:
            out[...] = target
    else:
        least = _check(sums, out.dtype, slack).least if checked else -inf
        if slack:
            sums += slack if least >= 0 else np.copysign(slack, sums)
        out[...] = sums
