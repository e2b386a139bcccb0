"""The convolutions of `scipy.signal`, for NumPy and CuPy arrays.

They depart from SciPy where it is silently wrong. Above all, a NaN stays in its window under every
`method`, and an integer result that does not fit its dtype raises `OverflowError` instead of
wrapping. ``docs/scipy.md`` has the whole list.
"""

from typing import Any, Literal, get_args

import numpy as np

from gpuconv._api.arguments import one_of
from gpuconv._core import dtypes
from gpuconv._core.geometry import Axis, PaddingMode
from gpuconv._core.problem import Precision
from gpuconv._filters import filters
from gpuconv._filters.devices import as_array, beside, device_of, module_of
from gpuconv._filters.filters import Border, conjugated, flipped

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]

Mode = Literal["full", "valid", "same"]
Method = Literal["auto", "direct", "fft"]
Boundary = Literal["fill", "wrap", "symm", "pad", "circular", "symmetric"]

_BOUNDARIES: dict[str, PaddingMode] = {
    "fill": "zeros",
    "wrap": "circular",
    "symm": "symmetric",
    "pad": "zeros",
    "circular": "circular",
    "symmetric": "symmetric",
}


def convolve(in1: Any, in2: Any, mode: Mode = "full", method: Method = "auto") -> Any:
    """Convolve two arrays, as `scipy.signal.convolve` does.

    Parameters
    ----------
    in1, in2 : array
        NumPy or CuPy arrays with the same number of axes.
    mode : {"full", "valid", "same"}
        Every overlap, complete overlaps only, or the middle of ``"full"`` in the shape of `in1`.
    method : {"auto", "direct", "fft"}
        ``"direct"`` is ``precision="full"``. The others are ``precision="fast"``, which takes the
        FFT where it is the quicker.

    Returns
    -------
    array
        Of dtype ``np.result_type(in1, in2)``, on the device of `in1`.

    Raises
    ------
    OverflowError
        If that dtype is an integer and the result does not fit it.

    Examples
    --------
    >>> convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    return _any_rank(in1, in2, mode, method, correlation=False)


def correlate(in1: Any, in2: Any, mode: Mode = "full", method: Method = "auto") -> Any:
    """Cross-correlate two arrays, as `scipy.signal.correlate` does.

    Parameters
    ----------
    in1, in2, mode, method
        As in `convolve`. `in2` is conjugated and not flipped.

    Examples
    --------
    >>> correlate([1, 2, 3], [1, 10])
    array([10, 21, 32,  3])
    """
    return _any_rank(in1, in2, mode, method, correlation=True)


def convolve2d(
    in1: Any, in2: Any, mode: Mode = "full", boundary: Boundary = "fill", fillvalue: complex = 0
) -> Any:
    """Convolve two images, as `scipy.signal.convolve2d` does.

    Parameters
    ----------
    in1, in2, mode
        As in `convolve`, with two axes.
    boundary : {"fill", "wrap", "symm"}
        How `in1` is extended. ``"symm"`` repeats the edge.
    fillvalue : scalar
        The value beyond the edges under ``"fill"``. It is cast to the result's dtype.

    Examples
    --------
    >>> convolve2d([[1, 2, 3]], [[1, 10]], boundary="wrap")
    array([[31, 12, 23, 31]])
    """
    return _two_axes(in1, in2, mode, boundary, fillvalue, correlation=False)


def correlate2d(
    in1: Any, in2: Any, mode: Mode = "full", boundary: Boundary = "fill", fillvalue: complex = 0
) -> Any:
    """Cross-correlate two images, as `scipy.signal.correlate2d` does.

    Parameters
    ----------
    in1, in2, mode, boundary, fillvalue
        As in `convolve2d`. `in2` is conjugated and not flipped. As in SciPy, ``"same"`` centres an
        even kernel one cell later than `correlate` does.

    Examples
    --------
    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same"), correlate([[1, 2, 3]], [[1, 10]], "same")
    (array([[21, 32,  3]]), array([[10, 21, 32]]))
    """
    return _two_axes(in1, in2, mode, boundary, fillvalue, correlation=True)


def _any_rank(in1: Any, in2: Any, mode: Any, method: Any, correlation: bool) -> Any:
    first, second, dtype = _operands(in1, in2)
    if not first.size:
        raise ValueError(f"in1 has shape {first.shape}; it needs at least one cell")
    direct = one_of("method", method, get_args(Method)) == "direct"
    with device_of(first):
        kernel = conjugated(second) if correlation else flipped(second)
        border = Border(_padding(first, kernel, mode, odd_cell_before=True))
        x, out = first, _result(first, kernel, border, dtype)
        if kernel.size > x.size:
            x, kernel, border = _swapped(x, kernel, border)
        _fill(x, kernel, border._replace(absent=True), out, "full" if direct else "fast")
    return out if out.ndim else out[()]


def _two_axes(in1: Any, in2: Any, mode: Any, boundary: Any, fill: Any, correlation: bool) -> Any:
    x, second, dtype = _operands(in1, in2)
    if x.ndim != 2:
        raise ValueError(f"in1 and in2 have {x.ndim} axes, not 2; use convolve or correlate")
    extension = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
    with device_of(x):
        kernel = conjugated(second) if correlation else flipped(second)
        padding = _padding(x, kernel, mode, odd_cell_before=not correlation)
        border = Border(padding, extension, _fill_value(fill, dtype) if extension == "zeros" else 0)
        out = _result(x, kernel, border, dtype)
        if mode == "valid" and kernel.size > x.size:
            x, kernel, border = _swapped(x, kernel, border)
        _fill(x, kernel, border, out, "full")
    return out


def _operands(in1: Any, in2: Any) -> tuple[Any, Any, dtypes.DType]:
    first, second = as_array("in1", in1), as_array("in2", in2)
    if first.ndim != second.ndim:
        raise ValueError(
            f"in1 has shape {first.shape} and in2 has shape {second.shape}; "
            "they need the same number of axes"
        )
    if not second.size:
        raise ValueError(f"in2 has shape {second.shape}; it needs at least one cell")
    pair = dtypes.checked("in1", first.dtype), dtypes.checked("in2", second.dtype)
    return first, second, np.result_type(*pair)


def _padding(x: Any, kernel: Any, mode: Any, odd_cell_before: bool) -> list[tuple[int, int]]:
    """The padding of `x` under which sliding `kernel` gives this mode's part of the result."""
    one_of("mode", mode, get_args(Mode))
    axes = [Axis(size, taps) for size, taps in zip(x.shape, kernel.shape, strict=True)]
    if mode != "valid":
        pairs = [axis.named_padding(mode) for axis in axes]
        return [(after, before) for before, after in pairs] if odd_cell_before else pairs
    if any(a.size < a.taps for a in axes) and any(a.size > a.taps for a in axes):
        raise ValueError(
            f"mode='valid' needs one array to be at least as large as the other along every axis, "
            f"but their shapes are {x.shape} and {kernel.shape}"
        )
    return [(lack, lack) for lack in (max(0, axis.taps - axis.size) for axis in axes)]


def _result(x: Any, kernel: Any, border: Border, dtype: dtypes.DType) -> Any:
    along = zip(x.shape, kernel.shape, border.padding, strict=True)
    shape = [Axis(size, taps).fit(*pair).out for size, taps, pair in along]
    return module_of(x).empty(shape, dtype)


def _swapped(x: Any, kernel: Any, border: Border) -> tuple[Any, Any, Border]:
    """The same result from sliding `x` over the kernel, both flipped, which is less work."""
    along = zip(x.shape, kernel.shape, border.padding, strict=True)
    padding = [(before + n - taps, after + n - taps) for n, taps, (before, after) in along]
    return flipped(beside(kernel, x)), flipped(x), Border(padding)


def _fill_value(value: Any, dtype: dtypes.DType) -> complex:
    given = np.asarray(value)
    try:
        number = given.item()
        cast: complex = np.asarray(number, dtype).item()
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"fillvalue={value!r} must be one number that fits {dtype}") from None
    return cast


def _fill(x: Any, kernel: Any, border: Border, out: Any, precision: Precision) -> None:
    try:
        filters.correlate(x, kernel, border, out, precision)
    except filters.DoesNotFit as error:
        cure = "convert in1 first, as with in1.astype(float), or to a wider integer dtype"
        raise OverflowError(f"{error}; {cure}") from None
