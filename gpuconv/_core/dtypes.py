"""Which dtypes are accepted, which one a result has, and how it is cast into `out`."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
Array = NDArray[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT64 = np.dtype(np.int64)


class DoesNotFit(OverflowError):
    """A stand-in's integer result is beyond its dtype. Each adapter adds its own cure."""


def is_whole(dtype: DType) -> bool:
    """Whether it holds whole numbers: bools or integers."""
    return dtype.kind in "biu"


@cache
def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of a whole dtype."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16."""
    return dtype.itemsize == 2 and not is_whole(dtype)


def checked(name: str, dtype: DType) -> DType:
    """The supported dtype in native byte order."""
    floats = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
    if not is_whole(dtype) and dtype.name not in floats:
        raise TypeError(f"{name} has dtype {dtype}; use bool, an integer or one of {floats}")
    return native(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def result_dtype(*dtypes: DType) -> DType:
    """The dtype of a sum of products of operands with these dtypes."""
    if all(is_whole(dtype) for dtype in dtypes):
        return INT64
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    return np.result_type(*(mean_dtype(sum_dtype(dtype)) for dtype in dtypes))


def mean_dtype(dtype: DType) -> DType:
    """The dtype of an average."""
    return np.result_type(dtype, FLOAT32) if is_whole(dtype) else dtype


def sum_dtype(dtype: DType) -> DType:
    """The dtype in which a result is accumulated."""
    return FLOAT32 if is_half(dtype) else dtype


def real_dtype(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def store(values: Array, out: Array) -> None:
    """Cast into `out`. Into integers, ties round to even, values saturate and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if is_whole(out.dtype) and not np.can_cast(values.dtype, out.dtype):
            values = _saturate(values, out.dtype)
        elif out.dtype.name == "bfloat16" and not np.can_cast(values.dtype, FLOAT32):
            values = _round_to_odd(values)
        np.copyto(out, values, casting="unsafe")


def _round_to_odd(values: Array) -> Array:
    """To float32, through which bfloat16 is reached, such that the two roundings amount to one.

    An inexact result takes the neighbour whose last bit is set, so it is never a tie afterwards.
    """
    if is_whole(values.dtype):  # Low bits that float64 may drop only need to leave a trace.
        sticky_bit = ((values & 4095) > 0).astype(values.dtype) << 11
        traced = (values >> 12 << 12) | sticky_bit
        values = np.where(np.abs(values.astype(FLOAT64)) < 2.0**53, values, traced).astype(FLOAT64)
    rounded = values.astype(FLOAT32)
    bits = rounded.view(np.uint32)
    inexact = (rounded < values) | (rounded > values)
    bits -= np.abs(rounded) > np.abs(values)
    bits |= inexact
    return rounded


def _saturate(values: Array, dtype: DType) -> Array:
    low, high = limits(dtype)
    if is_whole(values.dtype):
        own = np.iinfo(values.dtype)
        return np.asarray(np.clip(values, max(low, own.min), min(high, own.max)))
    rounded = np.rint(values, dtype=sum_dtype(values.dtype).type)
    rounded[np.isnan(rounded)] = 0
    # `high` may not be a float, but `high + 1` is a power of two.
    result: Array = np.maximum(rounded, low).astype(dtype)
    result[rounded >= float(high + 1)] = high
    return result


def check_range(least: float, most: float, dtype: DType) -> None:
    """Raise unless these extremes of a result, which may be NaN, are truncated into `dtype`."""
    low, high = limits(dtype)
    if not low - 1 < least <= most < high + 1:
        culprit = most if low - 1 < least else least
        raise DoesNotFit(f"the result reaches {float(culprit):g}, which does not fit {dtype}")
