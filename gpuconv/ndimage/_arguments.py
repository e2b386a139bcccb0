"""SciPy's arguments, checked with SciPy's exception types."""

import operator
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpuconv._api.arrays import adopt_out, as_array
from gpuconv._core import dtypes
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import PaddingMode
from gpuconv._filters.devices import module_of

Mode = Literal[
    "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]
Modes = Mode | Sequence[Mode]
Ints = int | Sequence[int]

_MODES: dict[str, PaddingMode] = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "circular",
}


def chosen_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    if not (hasattr(axes, "__index__") or hasattr(axes, "__iter__")):
        raise ValueError(f"axes={axes!r} must be an int, a sequence of ints or None")
    return normalize_axis_tuple(axes, ndim, "axes")


def is_per_axis(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if is_per_axis(value) else [value] * count
    if len(values) != count:
        raise RuntimeError(f"{name}={value!r} must be one value, or {count}: one for each axis")
    return values


def padding_mode(mode: Any) -> PaddingMode:
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"mode={mode!r} is not one of {', '.join(map(repr, _MODES))}")
    return _MODES[mode]


def cells_before(taps: int, origin: SupportsIndex, flip: bool = False) -> int:
    """How far back a window reaches when its tap ``taps // 2 + origin`` lies over each cell."""
    centre = taps // 2 + operator.index(origin)
    if not 0 <= centre < taps:
        raise ValueError(
            f"origin={origin} puts the centre outside a window of {taps} taps; "
            f"it must be from {-(taps // 2)} to {(taps - 1) // 2}"
        )
    return taps - 1 - centre if flip else centre


def window_size(size: Any) -> int:
    """The checked `size` of a ``1d`` function."""
    if size < 1:
        raise RuntimeError(f"size={size!r} must be at least 1")
    return operator.index(size)


def constant(cval: Any, dtype: DType, error: type[Exception] = TypeError) -> complex:
    """`cval` as a number. `error` is what SciPy raises for a complex one on real input."""
    value = cval if type(cval) is float else as_array("cval", cval).item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"cval={cval!r} must be a number")
    if isinstance(value, complex) and dtype.kind != "c":
        raise error(f"cval={cval!r} is complex and input is {dtype}; make input complex too")
    return value


@cache
def checked_dtype(name: str, dtype: DType) -> DType:
    try:
        return dtypes.checked(name, dtype)
    except TypeError as error:
        raise RuntimeError(*error.args) from None


def is_dtype(output: Any) -> bool:
    """Whether `output` only names a dtype, or nothing, so that the result is a new array."""
    return output is None or isinstance(output, str | type | np.dtype)


def result_dtype(output: Any, source: DType, is_complex: bool) -> DType:
    """The dtype that `output` asks for. It may be an array, a dtype or None."""
    if output is None:
        return np.promote_types(source, np.complex64) if is_complex else dtypes.native(source)
    dtype: DType = np.dtype(output) if is_dtype(output) else adopt_out(output).dtype
    if isinstance(output, type | np.dtype) and is_complex and dtype.kind != "c":
        warnings.warn("promoting specified output dtype to complex", stacklevel=5)
        dtype = np.promote_types(dtype, np.complex64)
    checked_dtype("output", dtype)
    if (dtype.kind == "c") != is_complex:
        wanted = "complex" if is_complex else "real"
        raise RuntimeError(f"output is {dtype}; with these operands it must be {wanted}")
    return dtype


def output_array(output: Any, x: Any, dtype: DType) -> Any:
    """The array to fill: `output` itself, or a new one on the current device."""
    if is_dtype(output):
        return module_of(x).empty(x.shape, dtype)
    out = adopt_out(output)
    if out.shape != x.shape:
        raise RuntimeError(f"output has shape {out.shape}; it must have input's, {x.shape}")
    if module_of(out) is not module_of(x):
        raise TypeError("output and input must both be NumPy arrays, or both CuPy arrays")
    if out.size and any(n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True)):
        raise ValueError("output is a broadcast view; pass a real array")
    return out


def with_cure(error: OverflowError) -> OverflowError:
    """The error of a result that does not fit, with what the caller can do about it."""
    return OverflowError(f"{error}; pass output=float, or a wider integer dtype")
