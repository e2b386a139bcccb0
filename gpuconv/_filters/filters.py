"""What `gpuconv.signal` and `gpuconv.ndimage` share: one kernel over every axis of one array."""

from collections.abc import Sequence
from math import log2, sqrt
from typing import Any, NamedTuple

import numpy as np

from gpuconv._api.arguments import MAX_RANK
from gpuconv._api.convolution import conv, conv_transpose
from gpuconv._core.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_whole,
    real_dtype,
    result_dtype,
    sum_dtype,
)
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.overlap import same_file
from gpuconv._core.problem import Precision, Shape

from .devices import module_of, on_host

_NEARLY_WHOLE = 2.0**-30
"""More than the rounding error of a float64 sum over 16-bit data, and far less than one."""

_FFT_BITS = 42
"""A float64 FFT convolution errs by at most about ``13 * log2(cells) * 2**-53`` times the product
of its operands' norms. With that product below 2**42, the error is less than a half."""

_FFT_TAPS = 256
"""Smaller kernels gain nothing from an FFT of whole numbers (an estimate)."""


class Border(NamedTuple):
    """How an array is extended: by ``(before, after)`` cells along each axis, and with what."""

    padding: Sequence[tuple[int, int]]
    mode: PaddingMode = "zeros"
    fill: complex = 0
    """What stands in for the zeros."""
    absent: bool = False
    """Whether the zeros are not there at all, so that even a NaN in the kernel adds nothing."""


class DoesNotFit(OverflowError):
    """An integer result is beyond its dtype. Each adapter adds its own cure."""


def flipped(array: Any) -> Any:
    return array[(slice(None, None, -1),) * array.ndim] if array.ndim else array


def conjugated(array: Any) -> Any:
    return array.conj() if array.dtype.kind == "c" else array


def correlate(
    x: Any, kernel: Any, border: Border, out: Any, precision: Precision = "full", skip: bool = False
) -> None:
    """Fill `out`, which is on the device of `x`, casting as SciPy does but never wrapping.

    With `skip`, a tap of zero is no part of the window, even over a NaN.
    """
    if not out.size:
        return
    if not is_whole(out.dtype):
        dtype = sum_dtype(result_dtype(real_dtype(x.dtype), real_dtype(out.dtype)))
        return _float_sums(x, kernel, border, out, dtype, precision, skip)
    kernel = on_host(kernel)
    if is_whole(x.dtype) and _all_whole(kernel) and _all_whole(np.asarray(border.fill)):
        return _whole_sums(x, kernel, border, out, precision)
    sums = module_of(x).empty(out.shape, FLOAT64)
    _float_sums(x, kernel, border, sums, FLOAT64, precision, skip)
    _truncate(sums, out, _NEARLY_WHOLE if is_whole(x.dtype) else 0)


def _slide(x: Any, kernel: Any, border: Border, out: Any, precision: Precision = "full") -> None:
    """The call of the core. Axes along which the window is one cell wide become its batch."""
    x, border = _filled(x, border, kernel.dtype)
    if not x.ndim:
        x, kernel, out, border = x[None], kernel[None], out[None], Border([(0, 0)])
    padding = border.padding
    moving = [i for i, pair in enumerate(padding) if kernel.shape[i] > 1 or any(pair)]
    first = moving[0] if moving else x.ndim - 1
    if x.ndim - first > MAX_RANK:
        order = [*(i for i in range(x.ndim) if i not in moving), *moving]
        x, kernel, out = (array.transpose(*order) for array in (x, kernel, out))
        first, padding = x.ndim - len(moving), [padding[i] for i in order]
    one_channel, padding = (*[slice(None)] * first, None), padding[first:]
    x, kernel, out = x[one_channel], kernel[(*[0] * first, None, None)], out[one_channel]
    if border.absent and not is_whole(out.dtype):
        along = zip(kernel.shape[2:], padding, strict=True)
        crops = [(taps - 1 - before, taps - 1 - after) for taps, (before, after) in along]
        conv_transpose(x, flipped(kernel), padding=crops, precision=precision, out=out)
    else:
        conv(x, kernel, padding=padding, padding_mode=border.mode, precision=precision, out=out)


def _filled(x: Any, border: Border, dtype: DType) -> tuple[Any, Border]:
    """The core pads with zeros only, so any other constant is written around a copy."""
    if border.fill == 0 or not any(map(any, border.padding)):
        return x, border
    sides = list(zip(x.shape, border.padding, strict=True))
    padded = module_of(x).full(
        [size + sum(pair) for size, pair in sides],
        border.fill,
        np.result_type(x.dtype, dtype, border.fill) if dtype != INT64 else INT64,
    )
    padded[tuple(slice(before, before + size) for size, (before, _) in sides)] = x
    return padded, Border([(0, 0)] * x.ndim)


def _float_sums(
    x: Any, kernel: Any, border: Border, out: Any, dtype: DType, precision: Precision, skip: bool
) -> None:
    """Sum in the real `dtype`, or in its complex form."""
    holes = skip and not on_host(kernel).all()
    wide = np.result_type(dtype, np.complex64) if kernel.dtype.kind == "c" else dtype
    xp, kernel = module_of(x), kernel.astype(wide, copy=False)
    if holes and (xp.may_share_memory(x, out) or same_file(x, out)):
        x = x.copy()
    _slide(x, kernel, border, out, precision)
    # Zero times anything that is not finite is NaN, and one NaN makes the maximum NaN.
    if holes and any(xp.isnan(part.max()) for part in _parts(out)):
        x, border = _filled(x, border, dtype)
        with np.errstate(all="ignore"):
            out[...] = _around_holes(x, kernel, border, out.shape)


def _around_holes(x: Any, kernel: Any, border: Border, shape: Shape) -> Any:
    """Sum the finite cells, then count the others that lie under taps that are not zero."""
    xp = module_of(x)
    if "c" in (x.dtype.kind, kernel.dtype.kind):
        result = xp.zeros(shape, np.result_type(x.dtype, kernel.dtype))
        for i, cells in enumerate(_parts(x)):
            for j, taps in enumerate(_parts(kernel)):
                term, part = _around_holes(cells, taps, border, shape), _parts(result)[(i + j) % 2]
                part += -term if i and j else term
        return result

    finite, signs = xp.isfinite(x), module_of(kernel).sign(kernel)
    sums, touched, balance = (xp.empty(shape, kernel.dtype) for _ in range(3))
    _slide(xp.where(finite, x, 0), kernel, border, sums)
    _slide(~finite, abs(signs), border, touched)
    _slide(xp.where(xp.isinf(x), xp.copysign(1, x), 0), signs, border, balance)
    # Infinities of one sign give that infinity. Any other mixture gives NaN.
    spoilt = xp.where(abs(balance) == touched, balance * np.inf, np.nan)
    return xp.where(touched > 0, sums + spoilt, sums)


def _parts(array: Any) -> list[Any]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _all_whole(values: Any) -> bool:
    if is_whole(values.dtype):
        return True
    return bool(((values == np.trunc(values)) & (abs(values) < 2.0**63)).all())


def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _whole_sums(x: Any, kernel: Any, border: Border, out: Any, precision: Precision) -> None:
    """Exact sums, through floats wherever those are exact, since the core is quickest on them."""
    xp, border = module_of(x), border._replace(fill=int(border.fill.real))
    ends = _limits(x.dtype) if x.itemsize <= 2 or not x.size else (int(x.min()), int(x.max()))
    largest = max(abs(value) for value in (*ends, border.fill, 1))
    bound = largest * float(abs(kernel.astype(FLOAT64)).sum())
    digits = int(_FFT_BITS - log2(largest * sqrt(max(x.size, kernel.size) * kernel.size)))
    if bound >= 2**62:
        sums = _wrapped_sums(x, kernel, border, out, bound)
    elif precision == "fast" and kernel.size > _FFT_TAPS and digits > 0:
        sums = _sums_by_digits(x, kernel.astype(INT64), border, out.shape, digits)
    else:
        dtype: DType = FLOAT32 if bound < 2**24 and x.itemsize <= 2 else FLOAT64
        kernel = kernel.astype(dtype if bound < 2**53 else INT64)
        sums = xp.empty(out.shape, kernel.dtype)
        _slide(x, kernel, border, sums)
    _truncate(sums, out)


def _sums_by_digits(x: Any, kernel: Any, border: Border, shape: Shape, bits: int) -> Any:
    """Take so few bits of the kernel at a time that rounding undoes the error of an FFT."""
    xp, signs, sizes = module_of(x), np.sign(kernel), abs(kernel)
    sums, term = xp.zeros(shape, INT64), xp.empty(shape, INT64)
    for shift in range(0, int(sizes.max()).bit_length(), bits):
        digit = signs * ((sizes >> shift) % (1 << bits))
        _slide(x, digit.astype(FLOAT64), border, term, "fast")
        term <<= shift
        sums += term
    return sums


def _wrapped_sums(x: Any, kernel: Any, border: Border, out: Any, bound: float) -> Any:
    """Sums modulo 2**64, once an estimate in floats has shown that they did not wrap."""
    sums, estimate = (module_of(x).empty(out.shape, dtype) for dtype in (INT64, FLOAT64))
    _slide(x, kernel.astype(FLOAT64), border, estimate)
    signed = border._replace(fill=(int(border.fill.real) + 2**63) % 2**64 - 2**63)
    _slide(x.astype(INT64), kernel.astype(INT64), signed, sums)
    sums = sums.view(np.uint64) if out.dtype.kind == "u" else sums
    too_rough = bound * kernel.size > 2**112  # The estimate's own error could hide a wrap.
    if too_rough or float(abs(estimate - sums).max()) > 2**62:
        raise _misfit(estimate.min().item(), estimate.max().item(), out.dtype)
    return sums


def _misfit(least: float, most: float, dtype: DType) -> DoesNotFit:
    return DoesNotFit(f"the result runs from {least:g} to {most:g}, which does not fit {dtype}")


def _truncate(sums: Any, out: Any, slack: float = 0) -> None:
    """Round towards zero into `out`. A sum within `slack` of the next whole number is that one."""
    if out.dtype.kind == "b":
        out[...] = sums != 0 if is_whole(sums.dtype) else abs(sums) >= 1 - slack
        return
    least, most = sums.min().item(), sums.max().item()
    low, high = _limits(out.dtype)
    if not (low - 1 < least - slack and most + slack < high + 1):
        raise _misfit(least, most, out.dtype)
    if slack:
        sums += slack if least >= 0 else module_of(sums).copysign(slack, sums)
    out[...] = sums
