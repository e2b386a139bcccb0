"""`convolve2d` and `correlate2d` when `in1`, which they extend, is far smaller than `in2`.

Sliding `in2` would cost its area for every output, nearly all of it over the border.
"""

from typing import Any

import numpy as np

from gpuconv._core.dtypes import FLOAT64, INT64, is_whole
from gpuconv._core.partition import box
from gpuconv._core.problem import Precision
from gpuconv._filters import integers
from gpuconv._filters.devices import beside, can_read, module_of
from gpuconv._filters.sliding import Border, Part, parts, real_parts, restricted

from ._operands import CURE, fill, swapped


@np.errstate(all="ignore")
def fill_from_small(x: Any, kernel: Any, border: Border, out: Any, precision: Precision) -> None:
    """As `fill`."""
    if border.mode != "zeros":
        _repeat_one_period(Part(x, border, out), kernel, precision)
    elif not can_read(kernel) or not can_read(x):
        fill(x, kernel, border, out, precision)
    elif border.fill == 0:
        fill(*swapped(x, kernel, border), out, precision)
        if not is_whole(kernel.dtype) and not _largest(kernel) < np.inf:
            _spoil(Part(x, border, out), kernel)
    elif _can_subtract_fill(x, kernel, border.fill, out):
        _around_fill(Part(x, border, out), kernel, precision)
    else:
        fill(x, kernel, border, out, precision)


def _largest(array: Any) -> float:
    """Of the real and imaginary magnitudes. NaN if there is one."""
    ends = [float(end) for part in real_parts(array) for end in (part.min(), part.max())]
    return float(np.abs(ends).max())


def _repeat_one_period(whole: Part, kernel: Any, precision: Precision) -> None:
    """A wrapped or mirrored `x` is periodic, and so is the result."""
    copies, out = 1 if whole.border.mode == "circular" else 2, whole.out
    period = [min(copies * size, n) for size, n in zip(whole.x.shape, out.shape, strict=True)]
    first = restricted(whole, box(period))
    fill(first.x, kernel, first.border, first.out, precision)
    for known, lines in zip(period, (out[:, : period[1]], out.T), strict=True):
        while known < len(lines):
            more = lines[known : 2 * known]
            more[...] = lines[: len(more)]
            known *= 2


def _spoil(whole: Part, kernel: Any) -> None:
    """The zeros around `x` are real, so a NaN or an Inf of the kernel over one gives NaN."""
    (x, border, out), xp = whole, module_of(whole.x)
    bad = ~xp.isfinite(beside(kernel, x))
    over_x = xp.empty(out.shape, FLOAT64)
    fill(*swapped(xp.ones(x.shape, FLOAT64), bad, border), over_x, "full")
    nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
    out[...] = xp.where(over_x < bad.sum(), nan, out)


def _can_subtract_fill(x: Any, kernel: Any, value: complex, out: Any) -> bool:
    """Whether no step of `_around_fill` can leave the range of its sums."""
    size = (_largest(x) + 2 * abs(value) + 1) * (_largest(kernel) + 1) * kernel.size
    return bool(size < (2.0**62 if is_whole(out.dtype) else 1e300))


def _around_fill(whole: Part, kernel: Any, precision: Precision) -> None:
    """The kernel's sum times the fill, plus what `x` adds by differing from the fill."""
    (x, border, out), xp = whole, module_of(whole.x)
    wide = INT64 if is_whole(out.dtype) else np.result_type(out.dtype, FLOAT64)
    level = border.fill * kernel.sum(dtype=wide).item()
    large, small, around = swapped(x.astype(wide) - border.fill, kernel, border)
    for part in parts(large, around, out, temporaries=2):
        sums = xp.empty(part.out.shape, wide)
        fill(part.x, small, part.border, sums, precision)
        sums += level
        if not is_whole(wide):
            part.out[...] = sums
            continue
        try:
            integers.store(sums, part.out)
        except integers.DoesNotFit as error:
            raise OverflowError(f"{error}; {CURE}") from None
