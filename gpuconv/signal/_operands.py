"""Two operands of equal standing: their checks, SciPy's modes, and which slides over which."""

from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np

from gpuconv._api import dispatch
from gpuconv._api.arguments import one_of
from gpuconv._api.arrays import as_array
from gpuconv._core import dtypes
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Pairs, Precision, Shape
from gpuconv._filters import filters, planning
from gpuconv._filters.devices import beside
from gpuconv._filters.filters import Border
from gpuconv._filters.sliding import real_parts

Mode = Literal["full", "valid", "same"]

MODES = get_args(Mode)
CURE = "convert in1 first, as with in1.astype(float), or to a wider integer dtype"
_TINY_PRODUCTS = 1 << 20
_OUTPUT_OVERHEAD = 100
"""What each output costs `np.convolve` besides its products, in products."""


def operands(in1: Any, in2: Any) -> tuple[Any, Any, dtypes.DType]:
    """Both as arrays, and the dtype of their product."""
    first, second = as_array("in1", in1), as_array("in2", in2)
    if first.ndim != second.ndim:
        raise ValueError(
            f"in1 has shape {first.shape} and in2 has shape {second.shape}; "
            "they need the same number of axes"
        )
    return first, second, _product_dtype(first.dtype, second.dtype)


@lru_cache(64)
def _product_dtype(first: dtypes.DType, second: dtypes.DType) -> dtypes.DType:
    return np.result_type(dtypes.checked("in1", first), dtypes.checked("in2", second))


def chosen_precision(precision: Any, default: Precision) -> Precision:
    chosen: Precision = one_of("precision", precision, (None, *get_args(Precision))) or default
    return chosen


@lru_cache(256)
def geometry(
    shape: Shape, window: Shape, mode: Mode, odd_cell_before: bool = True
) -> tuple[Pairs, Shape]:
    """The padding under which a sliding window gives this mode's part, and that part's shape."""
    axes = [Axis(size, taps) for size, taps in zip(shape, window, strict=True)]
    if mode != "valid":
        pairs = [axis.named_padding(mode)[:: -1 if odd_cell_before else 1] for axis in axes]
    elif any(a.size < a.taps for a in axes) and any(a.size > a.taps for a in axes):
        raise ValueError(
            f"mode='valid' needs one array to be at least as large as the other along every axis, "
            f"but their shapes are {shape} and {window}"
        )
    else:
        pairs = [(max(0, axis.taps - axis.size),) * 2 for axis in axes]
    padding = tuple((before, after) for before, after in pairs)
    return padding, tuple(axis.fit(*pair).out for axis, pair in zip(axes, padding, strict=True))


def unflipped(array: Any) -> Any:
    """For a reduction. CuPy gives one of an array that is not contiguous to a single block."""
    return array[(..., *(slice(None, None, -1 if step < 0 else 1) for step in array.strides))]


def largest(array: Any) -> float:
    """The greatest magnitude of any real or imaginary part. NaN if there is one."""
    array = unflipped(array)
    joined = array.dtype.kind == "c" and array.ndim and array.flags.c_contiguous
    parts = [array.view(array.real.dtype)] if joined else real_parts(array)
    ends = [float(end) for part in parts for end in (part.min(), part.max())]
    return float(np.abs(ends).max())


def is_tiny(first: Any, second: Any, dtype: dtypes.DType, precision: Any) -> bool:
    """Whether `np.convolve` would be done before the core had started (measured on Zen 5)."""
    on_host = type(first) is np.ndarray is type(second)
    if not (on_host and first.ndim == 1 and dtype.char in "fdFD" and precision != "reproducible"):
        return False
    outputs, taps = first.size + second.size, min(first.size, second.size)
    if outputs * (taps + _OUTPUT_OVERHEAD) > _TINY_PRODUCTS:
        return False
    return not planning.explaining() and dispatch.request({}).device != "cuda"


def convolve_tiny(first: Any, second: Any, mode: Mode, dtype: dtypes.DType) -> Any:
    [(before, _)], [outputs] = geometry(first.shape, second.shape, mode)
    full = np.convolve(first.astype(dtype, copy=False), second.astype(dtype, copy=False))
    return full[len(second) - 1 - before :][:outputs]


def swapped(x: Any, kernel: Any, border: Border) -> tuple[Any, Any, Border]:
    """The operands and border that slide `x` over a larger kernel instead, which is less work.

    The sums are the same, if the border of `x` is absent.
    """
    along = zip(x.shape, kernel.shape, border.padding, strict=True)
    padding = [(before + n - taps, after + n - taps) for n, taps, (before, after) in along]
    return filters.flipped(beside(kernel, x)), filters.flipped(x), Border(padding, absent=True)


def correlate_into(x: Any, kernel: Any, border: Border, out: Any, precision: Precision) -> None:
    """Correlate into a new array. Sums have its precision, as SciPy's do."""
    try:
        filters.correlate(x, kernel, border, out, precision, as_float64=False, fresh=True)
    except filters.DoesNotFit as error:
        raise OverflowError(f"{error}; {CURE}") from None
