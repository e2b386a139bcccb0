"""The convolutions of `scipy.ndimage`, for NumPy and CuPy arrays.

They depart from SciPy where it is silently wrong. Above all, an integer result that does not fit
its dtype raises `OverflowError` instead of wrapping. ``docs/scipy.md`` has the whole list.
"""

import operator
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gpuconv._api.arrays import adopt_out
from gpuconv._core import dtypes
from gpuconv._core.geometry import PaddingMode
from gpuconv._filters import filters
from gpuconv._filters.devices import as_array, device_of, module_of

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]

Mode = Literal[
    "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]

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


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Correlate an array with a kernel, as `scipy.ndimage.correlate` does.

    Parameters
    ----------
    input : array
        A NumPy or CuPy array, or anything that NumPy can convert.
    weights : array
        With one axis for each of `axes`, in the order of `input`. Complex weights are conjugated.
        A weight of zero is no part of the window, so it does not spread a NaN.
    output : array or dtype, optional
        Where to put the result, or its dtype; that of `input` by default. Sums have the precision
        of the wider of `input` and `output`. Into integers they are truncated.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
        How `input` is extended. ``"reflect"`` repeats the edge and ``"mirror"`` does not.
    cval : scalar
        The value beyond the edges under ``"constant"``.
    origin : int or sequence of int
        Moves the kernel's centre from ``taps // 2``, along each of `axes`.
    axes : int or sequence of int, optional
        The axes to filter; all by default.

    Returns
    -------
    array
        Shaped like `input`, and on its device.

    Raises
    ------
    OverflowError
        If the result does not fit an integer `output`.

    Examples
    --------
    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 10]], mode="wrap")
    array([[13, 21, 32],
           [46, 54, 65]])
    """
    return _along_axes(input, weights, output, mode, cval, origin, axes, flip=False)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Any:
    """Convolve an array with a kernel, as `scipy.ndimage.convolve` does.

    Parameters
    ----------
    input, weights, output, mode, cval, origin, axes
        As in `correlate`, but `weights` is flipped about its centre and not conjugated.

    Examples
    --------
    >>> convolve([0.0, 0, 1, 0, 0], [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    return _along_axes(input, weights, output, mode, cval, origin, axes, flip=True)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Correlate each line of an array with a kernel, as `scipy.ndimage.correlate1d` does.

    Parameters
    ----------
    weights : array
        With one axis. As in SciPy, a weight of zero does spread a NaN here.
    axis : int
        The axis along which the lines run.
    input, output, mode, cval, origin
        As in `correlate`.

    Examples
    --------
    >>> correlate1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ 3,  8, 12,  7])
    """
    return _along_axis(input, weights, axis, output, mode, cval, origin, flip=False)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Convolve each line of an array with a kernel, as `scipy.ndimage.convolve1d` does.

    Parameters
    ----------
    input, weights, axis, output, mode, cval, origin
        As in `correlate1d`, but `weights` is flipped about its centre and not conjugated.

    Examples
    --------
    >>> convolve1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ -3,  -8, -12,  -7])
    """
    return _along_axis(input, weights, axis, output, mode, cval, origin, flip=True)


def _along_axes(
    input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flip: bool
) -> Any:
    x, kernel = as_array("input", input), as_array("weights", weights)
    if not (axes is None or hasattr(axes, "__index__") or hasattr(axes, "__iter__")):
        raise ValueError(f"axes={axes!r} must be an int, a sequence of ints or None")
    chosen = range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim, "axes")
    if kernel.ndim != len(chosen) or not kernel.size:
        raise RuntimeError(
            f"weights has shape {kernel.shape}; it needs {len(chosen)} axes, one for each filtered "
            "axis of input, and at least one weight"
        )
    origins = list(origin) if np.iterable(origin) else [origin] * len(chosen)
    if len(origins) != len(chosen):
        raise RuntimeError(f"origin={origin!r} must be one int, or {len(chosen)} of them")
    shifts = dict(zip(chosen, origins, strict=True))
    return _filter(x, kernel, shifts, output, mode, cval, flip, skip=True)


def _along_axis(
    input: Any, weights: Any, axis: int, output: Any, mode: Any, cval: Any, origin: Any, flip: bool
) -> Any:
    x, kernel = as_array("input", input), as_array("weights", weights)
    if kernel.ndim != 1 or not kernel.size:
        raise RuntimeError(f"weights has shape {kernel.shape}; it must be a non-empty vector")
    shifts = {normalize_axis_index(axis, x.ndim): origin}
    return _filter(x, kernel, shifts, output, mode, cval, flip, skip=False)


def _filter(
    x: Any,
    kernel: Any,
    origins: dict[int, Any],
    output: Any,
    mode: Any,
    cval: Any,
    flip: bool,
    skip: bool,
) -> Any:
    """Filter along the axes that have an origin."""
    _check_dtype("input", x.dtype)
    kernel = kernel[(*(slice(None) if axis in origins else None for axis in range(x.ndim)), ...)]
    padding = [_sides(taps, origins.get(axis, 0), flip) for axis, taps in enumerate(kernel.shape)]
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"mode={mode!r} is not one of {', '.join(map(repr, _MODES))}")
    fill = _constant(cval, x, kernel)
    border = filters.Border(padding, _MODES[mode], fill if _MODES[mode] == "zeros" else 0)
    with device_of(x):
        kernel = filters.flipped(kernel) if flip else filters.conjugated(kernel)
        out = _output(output, x, is_complex="c" in (x.dtype.kind, kernel.dtype.kind))
        try:
            filters.correlate(x, kernel, border, out, skip=skip)
        except filters.DoesNotFit as error:
            raise OverflowError(f"{error}; pass output=float, or a wider integer dtype") from None
    return output if isinstance(output, np.ndarray) else out


def _sides(taps: int, origin: SupportsIndex, flip: bool) -> tuple[int, int]:
    """The padding that puts tap ``taps // 2 + origin`` over each cell."""
    centre = taps // 2 + operator.index(origin)
    if not 0 <= centre < taps:
        raise ValueError(
            f"origin={origin} puts the centre outside a kernel of {taps} taps; "
            f"it must be from {-(taps // 2)} to {(taps - 1) // 2}"
        )
    return (taps - 1 - centre, centre) if flip else (centre, taps - 1 - centre)


def _constant(cval: Any, x: Any, kernel: Any) -> complex:
    value = cval if isinstance(cval, float) else np.asarray(cval).item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"cval={cval!r} must be a number")
    if isinstance(value, complex) and x.dtype.kind != "c":
        error = ValueError if kernel.dtype.kind == "c" else TypeError  # As SciPy has it.
        raise error(f"cval={cval!r} is complex and input is {x.dtype}; make input complex too")
    return value


@cache
def _check_dtype(name: str, dtype: dtypes.DType) -> None:
    try:
        dtypes.checked(name, dtype)
    except TypeError as error:
        raise RuntimeError(*error.args) from None


def _output(output: Any, x: Any, is_complex: bool) -> Any:
    """The array to fill: `output` itself, or a new one of that dtype."""
    if output is None:
        output = np.promote_types(x.dtype, np.complex64) if is_complex else dtypes.native(x.dtype)
    elif isinstance(output, type | np.dtype) and is_complex and np.dtype(output).kind != "c":
        warnings.warn("promoting specified output dtype to complex", stacklevel=5)
        output = np.promote_types(output, np.complex64)
    if isinstance(output, str | type | np.dtype):
        _check_dtype("output", np.dtype(output))
        out = module_of(x).empty(x.shape, output)
    else:
        out = adopt_out(output)
        _check_dtype("output", out.dtype)
    if out.shape != x.shape:
        raise RuntimeError(f"output has shape {out.shape}; it must have input's, {x.shape}")
    if (out.dtype.kind == "c") != is_complex:
        wanted = "complex" if is_complex else "real"
        raise RuntimeError(f"output is {out.dtype}; with these operands it must be {wanted}")
    if module_of(out) is not module_of(x):
        raise TypeError("output and input must both be NumPy arrays, or both CuPy arrays")
    return out
