"""`convolve2d` and `correlate2d` when `in1`, which they extend, is far smaller than `in2`.

Sliding `in2` would cost its area for every output, nearly all of it over the border.
"""

from typing import Any

import numpy as np

from gpuconv._core.dtypes import FLOAT64, INT64, DoesNotFit, DType, is_whole, sum_dtype
from gpuconv._core.geometry import period
from gpuconv._core.problem import Precision
from gpuconv._filters import integers
from gpuconv._filters.devices import beside, can_read, module_of, on_host
from gpuconv._filters.sliding import Border, Part, parts

from ._operands import CURE, correlate_into, largest, swapped, unflipped


@np.errstate(all="ignore")
def correlate_from_small(
    x: Any, kernel: Any, border: Border, out: Any, precision: Precision
) -> None:
    """As `correlate_into`."""
    entire, readable = Part(x, border, out), can_read(kernel) and can_read(x)
    if border.mode != "zeros":
        _repeat_one_period(entire, kernel, precision, readable and _can_regroup(entire, kernel))
    elif readable and border.fill == 0:
        correlate_into(*swapped(x, kernel, border), out, precision)
        if not is_whole(kernel.dtype) and not _has_finite_sum(kernel):
            _mark_nans(entire, kernel)
    elif readable and _can_regroup(entire, kernel):
        _around_fill(entire, kernel, precision)
    else:
        correlate_into(x, kernel, border, out, precision)


def _sums_dtype(dtype: DType) -> DType:
    """In which a result of this dtype is summed."""
    return INT64 if is_whole(dtype) else sum_dtype(dtype)


def _has_finite_sum(kernel: Any) -> bool:
    """Then so is every cell, which this finds in one pass."""
    return bool(np.isfinite(unflipped(kernel).sum(dtype=sum_dtype(kernel.dtype)).item()))


def _can_regroup(entire: Part, kernel: Any) -> bool:
    """Whether the terms are finite, and stay in the range of the sums however they are grouped."""
    x, border, out = entire
    size = (largest(x) + 2 * abs(border.fill) + 1) * (largest(kernel) + 1) * kernel.size
    dtype = _sums_dtype(out.dtype)
    return bool(size < (2.0**62 if is_whole(dtype) else float(np.finfo(dtype).max) / 4))


def _total_dtype(kernel: Any, out: Any) -> DType:
    """In which many weights are added up."""
    return INT64 if is_whole(out.dtype) else np.result_type(kernel.dtype, FLOAT64)


def _folded(lines: Any, length: int, dtype: DType) -> Any:
    """The sums of the rows that are a multiple of `length` apart."""
    count, rest = divmod(len(lines), length)
    if not count:
        return lines
    sums = lines[: count * length].reshape(count, length, -1).sum(axis=0, dtype=dtype)
    sums[:rest] += lines[count * length :].astype(dtype)
    return sums


def _repeat_one_period(entire: Part, kernel: Any, precision: Precision, fold: bool) -> None:
    """A wrapped or mirrored `x` is periodic, and so is the result.

    Taps that are a period apart meet the same cells, so they can be added up first. That sum has
    no fixed order.
    """
    x, border, out = entire
    periods = [period(size, border.mode) or 1 for size in x.shape]
    if fold and precision != "reproducible":
        dtype = _total_dtype(kernel, out)
        kernel = _folded(_folded(kernel, periods[0], dtype).T, periods[1], dtype).T
    first, padding = out[: periods[0], : periods[1]], []
    for axis, (before, _) in enumerate(border.padding):
        reach = first.shape[axis] + kernel.shape[axis] - 1
        padding.append((before % periods[axis], reach - x.shape[axis] - before % periods[axis]))
    correlate_into(x, kernel, border._replace(padding=padding), first, precision)
    _repeat_rows(out[: len(first)].T, first.shape[1])
    _repeat_rows(out, first.shape[0])


def _repeat_rows(array: Any, known: int) -> None:
    """Fill an array with copies of its first `known` rows."""
    while known < len(array):
        more = array[known : 2 * known]
        more[...] = array[: len(more)]
        known *= 2


def _mark_nans(entire: Part, kernel: Any) -> None:
    """The zeros around `x` are real, so a NaN or an Inf of the kernel over one gives NaN."""
    (x, border, out), xp = entire, module_of(entire.x)
    bad = ~xp.isfinite(beside(kernel, x))
    over_x = xp.empty(out.shape, FLOAT64)
    correlate_into(*swapped(xp.ones(x.shape, FLOAT64), bad, border), over_x, "full")
    nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
    out[...] = xp.where(over_x < bad.sum(), nan, out)


def _around_fill(entire: Part, kernel: Any, precision: Precision) -> None:
    """The kernel's sum times the fill, plus what `x` adds by differing from the fill."""
    (x, border, out), xp = entire, module_of(entire.x)
    dtype = _sums_dtype(out.dtype)
    # NumPy's order of addition depends on the layout, and CuPy's is another.
    ordered = precision == "reproducible"
    weights = np.ascontiguousarray(on_host(kernel)) if ordered else unflipped(kernel)
    level = border.fill * weights.sum(dtype=_total_dtype(kernel, out)).item()
    large, small, around = swapped(x.astype(dtype) - border.fill, kernel, border)
    if dtype == out.dtype:
        correlate_into(large, small, around, out, precision)
        out += level
        return
    for part in parts(large, around, out, temporaries=2):
        sums = xp.empty(part.out.shape, dtype)
        correlate_into(part.x, small, part.border, sums, precision)
        sums += level
        if not is_whole(dtype):
            part.out[...] = sums
            continue
        try:
            integers.store(sums, part.out)
        except DoesNotFit as error:
            raise OverflowError(f"{error}; {CURE}") from None
