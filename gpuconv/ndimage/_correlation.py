"""Correlation and convolution with the caller's own weights."""

import os
from collections.abc import Callable, Hashable
from typing import Any, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuconv._api.arguments import NanPolicy, omits_nan, one_of
from gpuconv._api.arrays import as_array, hand_back
from gpuconv._core import caches
from gpuconv._core.dtypes import FLOAT64, is_whole
from gpuconv._core.problem import Precision
from gpuconv._filters import filters
from gpuconv._filters.devices import device_of, module_of, on_host
from gpuconv._filters.planning import explainable, explaining, stop
from gpuconv._filters.sliding import Part, parts, plan

from . import _arguments, _shortcuts
from ._arguments import Ints, Mode
from ._calls import Probe, key_of
from ._shortcuts import Correlation, Shortcut

_shortcuts_by_call: dict[Hashable, Shortcut | None] = {}
caches.register(_shortcuts_by_call.clear)

Along = Callable[[Any, Any, Any, Any], dict[int, Any]]
"""Takes the input, the kernel, `origin` and the axes, and gives the origin along each of those."""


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
    options = mode, cval, origin, axes, precision, nan_policy
    return _run(_along_axes, False, input, weights, output, options)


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
    options = mode, cval, origin, axes, precision, nan_policy
    return _run(_along_axes, True, input, weights, output, options)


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
    options = mode, cval, origin, axis, precision, nan_policy
    return _run(_along_axis, False, input, weights, output, options)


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
    options = mode, cval, origin, axis, precision, nan_policy
    return _run(_along_axis, True, input, weights, output, options)


def _along_axes(x: Any, kernel: Any, origin: Any, axes: Any) -> dict[int, Any]:
    chosen = _arguments.chosen_axes(axes, x.ndim)
    if kernel.ndim != len(chosen) or not kernel.size:
        raise RuntimeError(
            f"weights has shape {kernel.shape}; it needs {len(chosen)} axes, one for each filtered "
            "axis of input, and at least one weight"
        )
    return dict(zip(chosen, _arguments.per_axis("origin", origin, len(chosen)), strict=True))


def _along_axis(x: Any, kernel: Any, origin: Any, axis: Any) -> dict[int, Any]:
    if kernel.ndim != 1 or not kernel.size:
        raise RuntimeError(f"weights has shape {kernel.shape}; it must be a non-empty vector")
    return {normalize_axis_index(axis, x.ndim): origin}


def _checked(
    along: Along, flip: bool, x: Any, kernel: Any, output: Any, options: tuple[Any, ...]
) -> Correlation:
    mode, cval, origin, axes, precision, nan_policy = options
    origins = along(x, kernel, origin, axes)
    _arguments.checked_dtype("input", x.dtype)
    padding = [(0, 0)] * x.ndim
    for axis, taps in zip(sorted(origins), kernel.shape, strict=True):
        before = _arguments.cells_before(taps, origins[axis], flip)
        padding[axis] = before, taps - 1 - before
    mode = _arguments.padding_mode(mode)
    error = ValueError if kernel.dtype.kind == "c" else TypeError  # As SciPy has it.
    fill = _arguments.constant(cval, x.dtype, error)
    is_complex = "c" in (x.dtype.kind, kernel.dtype.kind)
    dtype = _arguments.result_dtype(output, x.dtype, is_complex)
    omit_nan = omits_nan(nan_policy)
    if omit_nan and (is_complex or not (on_host(kernel) >= 0).all()):
        raise ValueError("nan_policy='omit' needs real input, and weights that are not negative")
    return Correlation(
        filters.Border(padding, mode, fill if mode == "zeros" else 0),
        dtype,
        one_of("precision", precision, get_args(Precision)),
        omit_nan and (not is_whole(x.dtype) or (mode == "zeros" and fill != fill)),
    )


def _run(
    along: Along, flip: bool, input: Any, weights: Any, output: Any, options: tuple[Any, ...]
) -> Any:
    x: Any = input if type(input) is Probe else as_array("input", input)
    kernel = as_array("weights", weights)
    plain = type(x) is np.ndarray and type(kernel) is np.ndarray
    shortcut = _shortcut(along, flip, x, kernel, output, options) if plain else None
    if shortcut and not explaining():
        out = shortcut.run(x, kernel.ravel()[::-1] if flip else kernel.ravel(), output)
        if out is not None:
            return out
    call = _checked(along, flip, x, kernel, output, options)
    if type(x) is Probe:
        return call

    kernel = kernel.reshape(call.taps)
    with device_of(x):
        kernel = filters.flipped(kernel) if flip else filters.conjugated(kernel)
        out, fresh = _arguments.output_array(output, x, call.dtype), _arguments.is_dtype(output)
        if shortcut and explaining():
            general = plan(Part(x, call.border, out), kernel.astype(FLOAT64), call.precision)
            stop(general, out, shortcut.name, "the kernel is small")
        try:
            if call.omit_nan:
                _around_missing_cells(x, kernel, call, out, fresh)
            else:
                skip = along is _along_axes
                filters.correlate(x, kernel, call.border, out, call.precision, skip, fresh=fresh)
        except filters.DoesNotFit as error:
            raise _arguments.with_cure(error) from None
    hand_back(input, weights, output)
    return output if isinstance(output, np.ndarray) else out


def _shortcut(
    along: Along, flip: bool, x: Any, kernel: Any, output: Any, options: tuple[Any, ...]
) -> Shortcut | None:
    given = type(output) is np.ndarray
    if not (given or _arguments.is_dtype(output)):
        return None
    arrays = x.shape, x.dtype, kernel.shape, kernel.dtype, output.dtype if given else output
    key = along, flip, arrays, os.environ.get("GPUCONV_DEVICE"), key_of(options)
    try:
        return _shortcuts_by_call[key]
    except KeyError:
        found = None
    if x.dtype.kind in "biuf" and kernel.dtype.kind in "biuf" and kernel.itemsize <= 8:
        call = _checked(along, flip, x, kernel, output, options)
        found = _shortcuts.find(x, call, skip=along is _along_axes)
    caches.charge(caches.ENTRY_BYTES)
    _shortcuts_by_call[key] = found
    return found


@np.errstate(all="ignore")
def _around_missing_cells(x: Any, kernel: Any, call: Correlation, out: Any, fresh: bool) -> None:
    """The sums of the valid cells, over the share of the weight that lies on them."""
    xp, (_, mode, cval, _) = module_of(x), call.border
    fills = (0, 0) if cval != cval else (cval, int(mode == "zeros"))
    # An FFT would leave noise where there is no weight.
    precision: Precision = "full" if call.precision == "fast" else call.precision
    total = on_host(kernel).sum(dtype=FLOAT64).reshape([1] * x.ndim)
    unpadded = filters.Border([(0, 0)] * x.ndim)
    if explaining():
        return filters.correlate(x, kernel, call.border, out, precision)
    result = out if fresh or not is_whole(out.dtype) else xp.empty_like(out)
    for cells, border, target in parts(x, call.border, result, temporaries=4):
        valid = cells == cells
        sums, weight = xp.empty(target.shape, FLOAT64), xp.empty(target.shape, FLOAT64)
        values = xp.where(valid, cells, cells.dtype.type(0))
        for source, fill, into in zip((values, valid), fills, (sums, weight), strict=True):
            filters.correlate(
                source, kernel, border._replace(fill=fill), into, precision, skip=True
            )
        sums /= weight
        filters.correlate(sums, total, unpadded, target, precision, fresh=True)
    if result is not out:
        out[...] = result
