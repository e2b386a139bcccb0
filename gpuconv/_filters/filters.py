"""What `gpuconv.signal` and `gpuconv.ndimage` share: one kernel over every axis of one array."""

from functools import cache
from typing import Any, get_args

import numpy as np

from gpuconv._api.arguments import one_of
from gpuconv._core.dtypes import (
    FLOAT32,
    FLOAT64,
    DoesNotFit,
    DType,
    is_whole,
    real_dtype,
    result_dtype,
    sum_dtype,
)
from gpuconv._core.problem import Precision

from . import integers, planning, zeros
from .devices import apart, can_read, module_of, on_gpu
from .sliding import Border, Part, conjugated, flipped, parts, plan, real_parts, slide, unfilled
from .weights import Weights, cast, in_float32_range, weights_of

__all__ = ["Border", "DoesNotFit", "conjugated", "correlate", "flipped"]

_PRECISIONS = get_args(Precision)
_CHECKED_TAPS = 32
"""So many weights on a GPU can be checked there. More are summed in float64 (an estimate)."""
_FEW_TAPS = 9
"""With more, a search for zeros is worth a wait, since the GPU mends tap by tap (an estimate)."""


@np.errstate(all="ignore")
def correlate(
    x: Any,
    kernel: Any,
    border: Border,
    out: Any,
    precision: Precision = "full",
    skip: bool = False,
    *,
    as_float64: bool = True,
    fresh: bool = False,
) -> None:
    """Fill `out`, which is on the device of `x`, casting as SciPy does but never wrapping.

    With `skip`, a tap of zero is no part of the window, even over a NaN. With `as_float64`, sums
    are narrower only where that loses next to nothing, or under ``"fast"``. A `fresh` integer
    `out` may be partly written when `DoesNotFit` is raised; any other is left as it was.
    """
    one_of("precision", precision, _PRECISIONS)
    if not out.size:
        return
    whole = Part(x, border, out)
    if not x.ndim:
        whole, kernel = Part(x[None], Border([(0, 0)]), out[None]), kernel[None]
    if planning.explaining():
        _explain(whole, kernel, precision, skip, as_float64, out)
    if is_whole(out.dtype):
        return integers.correlate(whole, kernel, precision, skip, fresh)

    dtype, weights, doubtful = _float_method(whole, kernel, precision, skip, as_float64)
    if weights is None and (doubtful or skip):
        _checked_on_gpu(whole, kernel, dtype, precision, skip, doubtful)
    elif weights is None:
        slide(whole.x, cast(kernel, dtype), whole.border, whole.out, precision)
    elif not (skip and weights.has_zeros):
        slide(whole.x, weights.cast(dtype), whole.border, whole.out, precision)
    elif out.dtype.kind == "c":
        _complex_sums(whole, weights, dtype, precision)
    else:
        zeros.real_sums(whole, weights, dtype, precision)


def _float_method(
    whole: Part, kernel: Any, precision: Precision, skip: bool, as_float64: bool
) -> tuple[DType, Weights | None, bool]:
    """The real dtype of the sums, the weights if the host has looked at them, and a doubt.

    The doubt is whether float32 will do, and is left to the GPU that holds the weights.
    """
    x, border, out = whole
    dtype = _sum_dtype(x.dtype, out.dtype)
    doubtful = as_float64 and precision != "fast" and dtype == FLOAT32
    extreme_fill = border.fill != 0 and not in_float32_range(abs(border.fill))
    if doubtful and (precision == "reproducible" or extreme_fill):
        dtype, doubtful = FLOAT64, False  # Reproducible bits may not depend on who has looked.
    if not (doubtful or skip):
        return dtype, None, False
    is_complex = out.dtype.kind == "c"
    if on_gpu(kernel) and on_gpu(x):
        waits = skip and (is_complex or (kernel.size > _FEW_TAPS and can_read(kernel)))
        if not waits and doubtful and (is_complex or kernel.size > _CHECKED_TAPS):
            return FLOAT64, None, False
        if not waits:
            return dtype, None, doubtful
    weights = weights_of(kernel)
    if doubtful and not (weights.suit_float32 or _exact_in_float32(x, weights, border)):
        dtype = FLOAT64
    return dtype, weights, False


def _explain(
    whole: Part, kernel: Any, precision: Precision, skip: bool, as_float64: bool, out: Any
) -> None:
    """Give the plan of the sums, as if they were one call of the core."""
    dtype, weights = FLOAT64, weights_of(kernel) if skip else None
    if not is_whole(out.dtype):
        dtype, weights, _ = _float_method(whole, kernel, precision, skip, as_float64)
    dense = plan(whole, cast(kernel, dtype), precision)
    if skip and weights and zeros.is_sparse(weights):
        planning.stop(dense, out, "sparse", "nearly all weights are zero")
    planning.stop(dense, out)


@cache
def _sum_dtype(x: DType, out: DType) -> DType:
    return sum_dtype(result_dtype(real_dtype(x), real_dtype(out)))


def _exact_in_float32(x: Any, weights: Weights, border: Border) -> bool:
    if not (is_whole(x.dtype) and weights.whole) or border.fill:
        return False
    negative, positive = weights.totals
    return bool(256**x.itemsize * (positive - negative) <= 2**24)


def _checked_on_gpu(
    whole: Part, kernel: Any, dtype: DType, precision: Precision, skip: bool, doubtful: bool
) -> None:
    """A second launch looks at the weights and mends the result, so the host need not wait."""
    (x, border, out), kernel = whole, apart(kernel, whole.out)
    for part in unfilled(apart(x, out), border, out, dtype):
        slide(part.x, cast(kernel, dtype), part.border, part.out, precision)
        zeros.launch_sparse(part, kernel, skip=skip, narrow=doubtful)


def _complex_sums(whole: Part, weights: Weights, dtype: DType, precision: Precision) -> None:
    """As real sums, each of which leaves out its own weights of zero."""
    factors = [Weights(values) for values in real_parts(weights.values)]
    for x, border, out in parts(*whole, temporaries=8):
        xp = module_of(x)
        totals, term = xp.zeros((2, *out.shape), dtype), xp.empty(out.shape, dtype)
        fills = border.fill.real, border.fill.imag
        for i, (cells, fill) in enumerate(zip(real_parts(x), fills, strict=False)):
            for j, factor in enumerate(factors):
                zeros.real_sums(
                    Part(cells, border._replace(fill=fill), term), factor, dtype, precision
                )
                totals[(i + j) % 2] += -term if i and j else term
        for target, total in zip(real_parts(out), totals, strict=True):
            target[...] = total
