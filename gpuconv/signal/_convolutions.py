"""`convolve` and `correlate`, and their forms for images."""

from typing import Any, Literal, get_args

import numpy as np

from gpuconv._api.arguments import one_of
from gpuconv._core.dtypes import DType, is_whole
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.problem import Precision
from gpuconv._filters import planning
from gpuconv._filters.devices import device_of, handing_back, module_of
from gpuconv._filters.filters import Border, conjugated, flipped

from ._method import takes_fft
from ._operands import (
    MODES,
    Mode,
    chosen_precision,
    convolve_tiny,
    correlate_into,
    geometry,
    is_tiny,
    operands,
    swapped,
)
from ._small_first import correlate_from_small

Method = Literal["auto", "direct", "fft"]
Boundary = Literal["fill", "wrap", "symm", "pad", "circular", "symmetric"]

_METHODS = get_args(Method)
_BOUNDARIES: dict[str, PaddingMode] = {
    "fill": "zeros",
    "wrap": "circular",
    "symm": "symmetric",
    "pad": "zeros",
    "circular": "circular",
    "symmetric": "symmetric",
}


@planning.explainable
@handing_back
def convolve(
    in1: Any,
    in2: Any,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    precision: Precision | None = None,
) -> Any:
    """Convolve two arrays, as `scipy.signal.convolve` does.

    Parameters
    ----------
    in1, in2 : array
        NumPy or CuPy arrays with the same number of axes.
    mode : {"full", "valid", "same"}
        Every overlap, complete overlaps only, or the middle of ``"full"`` in the shape of `in1`.
    method : {"auto", "direct", "fft"}
        ``"direct"`` is ``precision="full"``. ``"fft"`` is ``precision="fast"``, which takes the FFT
        where it is the quicker. ``"auto"`` is ``"fft"`` only where SciPy's is.
    precision : {"full", "reproducible", "fast"}, optional
        If given, it outranks `method`.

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
    return _any_rank(in1, in2, mode, method, precision, correlation=False)


@planning.explainable
@handing_back
def correlate(
    in1: Any,
    in2: Any,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    precision: Precision | None = None,
) -> Any:
    """Cross-correlate two arrays, as `scipy.signal.correlate` does.

    Parameters
    ----------
    in1, in2, mode, method, precision
        As in `convolve`. `in2` is conjugated and not flipped.

    Examples
    --------
    >>> correlate([1, 2, 3], [1, 10])
    array([10, 21, 32,  3])
    """
    return _any_rank(in1, in2, mode, method, precision, correlation=True)


@planning.explainable
@handing_back
def convolve2d(
    in1: Any,
    in2: Any,
    mode: Mode = "full",
    boundary: Boundary = "fill",
    fillvalue: complex = 0,
    *,
    precision: Precision | None = None,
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
    precision : {"full", "reproducible", "fast"}, optional
        ``"full"`` by default. ``"fast"`` allows the FFT.

    Examples
    --------
    >>> convolve2d([[1, 2, 3]], [[1, 10]], boundary="wrap")
    array([[31, 12, 23, 31]])
    """
    return _two_axes(in1, in2, mode, boundary, fillvalue, precision, correlation=False)


@planning.explainable
@handing_back
def correlate2d(
    in1: Any,
    in2: Any,
    mode: Mode = "full",
    boundary: Boundary = "fill",
    fillvalue: complex = 0,
    *,
    precision: Precision | None = None,
) -> Any:
    """Cross-correlate two images, as `scipy.signal.correlate2d` does.

    Parameters
    ----------
    in1, in2, mode, boundary, fillvalue, precision
        As in `convolve2d`. `in2` is conjugated and not flipped. As in SciPy, ``"same"`` centres an
        even kernel one cell later than `correlate` does.

    Examples
    --------
    >>> correlate2d([[1, 2, 3]], [[1, 10]], "same"), correlate([[1, 2, 3]], [[1, 10]], "same")
    (array([[21, 32,  3]]), array([[10, 21, 32]]))
    """
    return _two_axes(in1, in2, mode, boundary, fillvalue, precision, correlation=True)


def _any_rank(in1: Any, in2: Any, mode: Any, method: Any, precision: Any, correlation: bool) -> Any:
    first, second, dtype = operands(in1, in2)
    _check_cells("in1", first)
    _check_cells("in2", second)
    padding, shape = geometry(first.shape, second.shape, one_of("mode", mode, MODES))
    one_of("method", method, _METHODS)
    if is_tiny(first, second, dtype, chosen_precision(precision, "full")):
        return convolve_tiny(
            first, conjugated(second[::-1]) if correlation else second, mode, dtype
        )
    with device_of(first):
        if precision is None and method == "auto":  # Integer results are exact either way.
            method = "fft" if is_whole(dtype) or takes_fft(first, second, mode) else "direct"
        precision = chosen_precision(precision, "fast" if method == "fft" else "full")
        x, kernel = first, conjugated(second) if correlation else flipped(second)
        border, out = Border(padding, absent=True), module_of(x).empty(shape, dtype)
        if kernel.size > x.size:
            x, kernel, border = swapped(x, kernel, border)
        correlate_into(x, kernel, border, out, precision)
    return out if out.ndim else out[()]


def _two_axes(
    in1: Any, in2: Any, mode: Any, boundary: Any, value: Any, precision: Any, correlation: bool
) -> Any:
    x, second, dtype = operands(in1, in2)
    _check_cells("in2", second)
    if x.ndim != 2:
        raise ValueError(f"in1 and in2 have {x.ndim} axes, not 2; use convolve or correlate")
    extension = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
    padding, shape = geometry(x.shape, second.shape, one_of("mode", mode, MODES), not correlation)
    border = Border(padding, extension, _fill_value(value, dtype) if extension == "zeros" else 0)
    precision = chosen_precision(precision, "full")
    with device_of(x):
        kernel = conjugated(second) if correlation else flipped(second)
        out = module_of(x).empty(shape, dtype)
        small_first = kernel.size > 2 * x.size > 0
        if (mode == "valid" and kernel.size > x.size) or (small_first and planning.explaining()):
            correlate_into(*swapped(x, kernel, border), out, precision)
        elif small_first:
            correlate_from_small(x, kernel, border, out, precision)
        else:
            correlate_into(x, kernel, border, out, precision)
    return out


def _check_cells(name: str, array: Any) -> None:
    if not array.size:
        raise ValueError(f"{name} has shape {array.shape}; it needs at least one cell")


@np.errstate(all="ignore")
def _fill_value(value: Any, dtype: DType) -> complex:
    given = np.asarray(value)
    try:
        number = given.item()
        cast: complex = np.asarray(number, dtype).item()
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"fillvalue={value!r} must be one number that fits {dtype}") from None
    return cast
