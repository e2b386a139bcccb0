"""Correlation and convolution with the caller's own weights."""

from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuconv._api.arguments import one_of
from gpuconv._core.dtypes import FLOAT64, DType
from gpuconv._core.problem import Precision
from gpuconv._filters import filters
from gpuconv._filters.devices import as_array, device_of, module_of, on_host
from gpuconv._filters.planning import explainable

from . import _arguments
from ._arguments import Ints, Mode, NanPolicy
from ._calls import Probe


class Correlation(NamedTuple):
    """What a `Probe` learns of a call."""

    border: filters.Border
    dtype: DType


class _Options(NamedTuple):
    mode: Any
    cval: Any
    precision: Precision
    nan_policy: Any
    flip: bool


@explainable
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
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
        Where to put the result, or its dtype; that of `input` by default. Into integers, sums are
        truncated.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
        How `input` is extended. ``"reflect"`` repeats the edge and ``"mirror"`` does not.
    cval : scalar
        The value beyond the edges under ``"constant"``.
    origin : int or sequence of int
        Moves the kernel's centre from ``taps // 2``, along each of `axes`.
    axes : int or sequence of int, optional
        The axes to filter; all by default.
    precision : {"full", "reproducible", "fast"}
        ``"full"`` keeps SciPy's accuracy. ``"fast"`` may sum in float32 or take the FFT.
    nan_policy : {"propagate", "omit"}
        ``"omit"`` takes NaN for a missing cell, and rescales each sum by the weight that is left.
        No weight may then be negative.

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
    options = _Options(mode, cval, precision, nan_policy, flip=False)
    return _along_axes(input, weights, output, origin, axes, options)


@explainable
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """Convolve an array with a kernel, as `scipy.ndimage.convolve` does.

    Parameters
    ----------
    input, weights, output, mode, cval, origin, axes, precision, nan_policy
        As in `correlate`, but `weights` is flipped about its centre and not conjugated.

    Examples
    --------
    >>> convolve([0.0, 0, 1, 0, 0], [1, 2, 3])
    array([0., 1., 2., 3., 0.])
    """
    options = _Options(mode, cval, precision, nan_policy, flip=True)
    return _along_axes(input, weights, output, origin, axes, options)


@explainable
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """Correlate each line of an array with a kernel, as `scipy.ndimage.correlate1d` does.

    Parameters
    ----------
    weights : array
        With one axis. As in SciPy, a weight of zero does spread a NaN here.
    axis : int
        The axis along which the lines run.
    input, output, mode, cval, origin, precision, nan_policy
        As in `correlate`.

    Examples
    --------
    >>> correlate1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ 3,  8, 12,  7])
    """
    options = _Options(mode, cval, precision, nan_policy, flip=False)
    return _along_axis(input, weights, output, origin, axis, options)


@explainable
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """Convolve each line of an array with a kernel, as `scipy.ndimage.convolve1d` does.

    Parameters
    ----------
    input, weights, axis, output, mode, cval, origin, precision, nan_policy
        As in `correlate1d`, but `weights` is flipped about its centre and not conjugated.

    Examples
    --------
    >>> convolve1d([1, 4, 9, 16], [-1, 0, 1], mode="nearest")
    array([ -3,  -8, -12,  -7])
    """
    options = _Options(mode, cval, precision, nan_policy, flip=True)
    return _along_axis(input, weights, output, origin, axis, options)


def _operands(input: Any, weights: Any) -> tuple[Any, Any]:
    x = input if type(input) is Probe else as_array("input", input)
    return x, as_array("weights", weights)


def _along_axes(
    input: Any, weights: Any, output: Any, origin: Any, axes: Any, options: _Options
) -> Any:
    x, kernel = _operands(input, weights)
    chosen = _arguments.chosen_axes(axes, x.ndim)
    if kernel.ndim != len(chosen) or not kernel.size:
        raise RuntimeError(
            f"weights has shape {kernel.shape}; it needs {len(chosen)} axes, one for each filtered "
            "axis of input, and at least one weight"
        )
    origins = dict(zip(chosen, _arguments.per_axis("origin", origin, len(chosen)), strict=True))
    return _filter(x, kernel, output, origins, options, skip=True)


def _along_axis(
    input: Any, weights: Any, output: Any, origin: Any, axis: int, options: _Options
) -> Any:
    x, kernel = _operands(input, weights)
    if kernel.ndim != 1 or not kernel.size:
        raise RuntimeError(f"weights has shape {kernel.shape}; it must be a non-empty vector")
    origins = {normalize_axis_index(axis, x.ndim): origin}
    return _filter(x, kernel, output, origins, options, skip=False)


def _filter(
    x: Any, kernel: Any, output: Any, origins: dict[int, Any], options: _Options, skip: bool
) -> Any:
    """Filter along the axes that have an origin."""
    _arguments.checked_dtype("input", x.dtype)
    kernel = kernel[(*(slice(None) if axis in origins else None for axis in range(x.ndim)), ...)]
    border = _border(x, kernel, origins, options)
    is_complex = "c" in (x.dtype.kind, kernel.dtype.kind)
    dtype = _arguments.result_dtype(output, x.dtype, is_complex)
    precision = one_of("precision", options.precision, get_args(Precision))
    omit_nan = _arguments.omits_nan(options.nan_policy)
    if omit_nan and (is_complex or not (on_host(kernel) >= 0).all()):
        raise ValueError("nan_policy='omit' needs real input, and weights that are not negative")
    if type(x) is Probe:
        return Correlation(border, dtype)

    with device_of(x):
        kernel = filters.flipped(kernel) if options.flip else filters.conjugated(kernel)
        out, fresh = _arguments.output_array(output, x, dtype), _arguments.is_dtype(output)
        try:
            if omit_nan and (x.dtype.kind not in "biu" or border.fill != border.fill):
                _around_missing_cells(x, kernel, border, out, precision)
            else:
                filters.correlate(x, kernel, border, out, precision, skip, fresh=fresh)
        except filters.DoesNotFit as error:
            raise _arguments.with_cure(error) from None
    return output if isinstance(output, np.ndarray) else out


def _border(x: Any, kernel: Any, origins: dict[int, Any], options: _Options) -> filters.Border:
    padding = []
    for axis, taps in enumerate(kernel.shape):
        before = _arguments.cells_before(taps, origins.get(axis, 0), options.flip)
        padding.append((before, taps - 1 - before))
    mode = _arguments.padding_mode(options.mode)
    error = ValueError if kernel.dtype.kind == "c" else TypeError  # As SciPy has it.
    fill = _arguments.constant(options.cval, x.dtype, error)
    return filters.Border(padding, mode, fill if mode == "zeros" else 0)


@np.errstate(all="ignore")
def _around_missing_cells(
    x: Any, kernel: Any, border: filters.Border, out: Any, precision: Precision
) -> None:
    """The sums of the valid cells, over the share of the weight that lies on them."""
    xp, missing_fill = module_of(x), border.fill != border.fill
    valid = x == x
    exact: Precision = "full" if precision == "fast" else precision  # An FFT leaves noise in holes.
    sums, weight = xp.empty(x.shape, FLOAT64), xp.empty(x.shape, FLOAT64)
    fills = (0, 0) if missing_fill else (border.fill, int(border.mode == "zeros"))
    values = xp.where(valid, x, x.dtype.type(0))
    for cells, fill, target in zip((values, valid), fills, (sums, weight), strict=True):
        filters.correlate(cells, kernel, border._replace(fill=fill), target, exact, skip=True)
    sums /= weight
    total = on_host(kernel).sum(dtype=FLOAT64).reshape([1] * x.ndim)
    filters.correlate(sums, total, filters.Border([(0, 0)] * x.ndim), out, exact)
