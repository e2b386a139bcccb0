"""`upfirdn` and `resample_poly`."""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, prod
from typing import Any, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuconv._api.arguments import one_of
from gpuconv._api.arrays import as_array
from gpuconv._api.convolution import conv
from gpuconv._core import caches, dtypes
from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array, DType, is_whole, real_dtype
from gpuconv._core.geometry import as_slice, ceil_div
from gpuconv._core.partition import block_shape, box, cut, slices
from gpuconv._core.problem import Precision, Shape
from gpuconv._cpu.results import all_finite
from gpuconv._filters import planning
from gpuconv._filters.devices import device_of, handing_back, module_of, on_gpu
from gpuconv._filters.sliding import cells_read, real_parts
from gpuconv._filters.weights import cast

from ._extension import Extension, extended
from ._levels import Level, level_of, row_blocks
from ._operands import chosen_precision
from ._polyphase import Rates, resample, stop_with_plan

_EXTENSIONS = get_args(Extension)
_LEVELS = get_args(Level)
_LEVELS_AT_ONCE = 1 << 20
_COPIED_CELLS = 1 << 22
_SHORT = 64
"""Signals of up to so many cells are quickest as rows of a matrix (measured on Zen 5)."""
_KEPT_RATE = 1 << 12
"""Default filters have 20 taps for each unit of the larger rate. Longer ones are not kept."""


@planning.explainable
@handing_back
@np.errstate(all="ignore")
def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: Extension = "constant",
    cval: complex = 0,
    *,
    precision: Precision | None = None,
) -> Any:
    """Upsample, filter and downsample, as `scipy.signal.upfirdn` does.

    Parameters
    ----------
    h : array
        The filter, with one axis.
    x : array
        A NumPy or CuPy array, or anything that NumPy can convert.
    up, down : int
        ``up - 1`` zeros go between cells, and every `down`-th output is kept.
    axis : int
        The axis of `x` to resample.
    mode : str
        How `x` is extended: ``"constant"``, ``"edge"``, ``"wrap"``, ``"symmetric"``,
        ``"reflect"``, ``"antisymmetric"``, ``"antireflect"``, ``"smooth"`` or ``"line"``.
    cval : scalar
        The value beyond the ends under ``"constant"``.
    precision : {"full", "reproducible", "fast"}, optional
        ``"full"`` by default.

    Returns
    -------
    array
        Of dtype ``np.result_type(h, x, np.float32)``, on the device of `x`.

    Examples
    --------
    >>> upfirdn([0.5, 1, 0.5], [2, 4, 8], up=2)
    array([1., 2., 3., 4., 6., 8., 4.])
    """
    x, h = as_array("x", x), _filter("h", h)
    rates = Rates(*_at_least_one(int(up), int(down)), first=0)
    axis = normalize_axis_index(axis, x.ndim)
    ends = one_of("mode", mode.lower() if isinstance(mode, str) else mode, _EXTENSIONS)
    outputs = ceil_div((x.shape[axis] - 1) * rates.up + len(h), rates.down)
    dtype = _result_dtype(x.dtype, h.dtype)
    with device_of(x):
        return _resampled(
            x, cast(h, real_dtype(dtype)), rates, axis, outputs, dtype, ends, cval, precision
        )


@planning.explainable
@handing_back
@np.errstate(all="ignore")
def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: Extension | Level = "constant",
    cval: complex | None = None,
    *,
    precision: Precision | None = None,
) -> Any:
    """Change the sampling rate by ``up / down``, as `scipy.signal.resample_poly` does.

    Parameters
    ----------
    x, up, down, axis, precision
        As in `upfirdn`.
    window : str, tuple, list or array
        A list or an array is the low-pass filter itself. Anything else is a window for
        `scipy.signal.firwin`, which designs the filter, so SciPy must then be installed.
    padtype : str
        A `mode` of `upfirdn`. Or ``"mean"``, ``"median"``, ``"minimum"`` or ``"maximum"``, which
        take that level out of the signal before the filter, and put it back afterwards.
    cval : scalar, optional
        The value beyond the ends under ``"constant"``; 0 by default.

    Returns
    -------
    array
        With ``ceil(n * up / down)`` cells along `axis`, on the device of `x`.

    Examples
    --------
    >>> resample_poly([2, 4, 8], 2, 1, window=[0.25, 0.5, 0.25], padtype="edge")
    array([2., 3., 4., 6., 8., 8.])
    """
    x = as_array("x", x)
    if up != int(up) or down != int(down):
        raise ValueError(f"up={up!r} and down={down!r} must be whole numbers")
    up, down = _at_least_one(int(up), int(down))
    one_of("padtype", padtype, (*_EXTENSIONS, *_LEVELS))
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval={cval!r} has no effect under padtype={padtype!r}; leave it out")
    up, down = up // gcd(up, down), down // gcd(up, down)
    with device_of(x):
        if up == down:
            return x.copy()
        axis = normalize_axis_index(axis, x.ndim)
        if isinstance(window, list) or getattr(window, "ndim", 0) > 0:
            h = _filter("window", window)
            averaged = is_whole(x.dtype) and padtype in ("mean", "median")
            dtype = _result_dtype(FLOAT64 if averaged else x.dtype, h.dtype)
        else:
            h = _low_pass(max(up, down), window)
            dtype = _result_dtype(x.dtype, FLOAT64 if is_whole(x.dtype) else FLOAT32)
        rates, outputs = Rates(up, down, (len(h) - 1) // 2), ceil_div(x.shape[axis] * up, down)
        h = cast(h, real_dtype(dtype)) * up
        return _resampled(x, h, rates, axis, outputs, dtype, padtype, cval or 0, precision)


def _filter(name: str, value: Any) -> Any:
    h = as_array(name, value)
    if h.ndim != 1 or not h.size:
        raise ValueError(f"{name} has shape {h.shape}; it must be a non-empty vector")
    return h


def _at_least_one(up: int, down: int) -> tuple[int, int]:
    if up < 1 or down < 1:
        raise ValueError(f"up={up} and down={down} must both be at least 1")
    return up, down


@lru_cache(64)
def _result_dtype(x: DType, h: DType) -> DType:
    checked = dtypes.checked("x", x), dtypes.checked("the filter", h)
    return np.result_type(*map(dtypes.sum_dtype, checked), FLOAT32)


def _low_pass(rate: int, window: Any) -> Array:
    """SciPy's default filter. Designing it takes longer than resampling a short signal."""
    parameters = window if isinstance(window, tuple) else (window,)
    plain = all(type(parameter) in (str, int, float) for parameter in parameters)
    return (_kept_design if plain and rate <= _KEPT_RATE else _design)(rate, window)


def _design(rate: int, window: Any) -> Array:
    from scipy.signal import firwin  # type: ignore[import-untyped]

    h: Array = firwin(20 * rate + 1, 1 / rate, window=window)
    return h


_kept_design = caches.cached(_design)


def _resampled(
    x: Any,
    h: Any,
    rates: Rates,
    axis: int,
    outputs: int,
    dtype: DType,
    mode: Any,
    cval: Any,
    precision: Any,
) -> Any:
    xp, precision = module_of(x), chosen_precision(precision, "full")
    cval = complex(cval) if dtype.kind == "c" else float(cval)
    shape = (*x.shape[:axis], outputs, *x.shape[axis + 1 :])
    if not (x.size and outputs):
        return xp.zeros(shape, dtype)
    result = xp.empty(shape, dtype)
    x, out = x.swapaxes(axis, -1), result.swapaxes(axis, -1)
    if planning.explaining():
        stop_with_plan(x, h, rates, out, precision, result)
    if mode in _LEVELS:
        for rows in row_blocks(x.shape, _LEVELS_AT_ONCE):
            _around_level(x[rows], h, rates, out[rows], level_of(x[rows], mode, dtype), precision)
    elif _many_and_short(x, out) and not cval and precision != "reproducible":
        _as_one_matrix(x, h, rates, out, mode, precision)
    else:
        _with_ends(x, h, rates, out, mode, cval, precision)
    return result


def _many_and_short(x: Any, out: Any) -> bool:
    size = x.shape[-1]
    few_cells = size <= _SHORT and size * out.shape[-1] <= _COPIED_CELLS
    return bool(few_cells and x.size >= _SHORT * size**2 and not on_gpu(x))


def _as_one_matrix(x: Any, h: Any, rates: Rates, out: Any, mode: Any, precision: Precision) -> None:
    """Resampling is linear, its ends included, so each cell's effect is found once for all rows."""
    effects = np.empty((x.shape[-1], out.shape[-1]), h.dtype)
    _with_ends(np.eye(len(effects), dtype=h.dtype), h, rates, effects, mode, 0, precision)
    longest = x.shape.index(max(x.shape[:-1]))
    x, out = x.swapaxes(longest, -2), out.swapaxes(longest, -2)
    conv(x, effects.T[..., None], channels_last=True, out=out)
    if all(map(all_finite, real_parts(out))):
        return
    for rows in row_blocks(x.shape, _COPIED_CELLS // max(effects.shape)):
        # The matrix's zeros may have spread a NaN or an Inf along these rows.
        not_finite = ~np.isfinite(out[rows]).all(axis=-1)
        if not_finite.any():
            redone = out[rows][not_finite]
            _with_ends(x[rows][not_finite], h, rates, redone, mode, 0, precision)
            out[rows][not_finite] = redone


def _with_ends(
    x: Any, h: Any, rates: Rates, out: Any, mode: Any, cval: complex, precision: Precision
) -> None:
    """Resample between zeros, and then compute the outputs that meet any other ends again."""
    resample(x, h, rates, out, precision)
    if mode == "constant" and not cval:
        return
    for end in _ends(x.shape[-1], len(h), rates, out.shape[-1]):
        for rows, some in _blocks(out, end, len(h), rates):
            reach = rates.reach(some, len(h))
            cells = extended(x[rows], reach, out.dtype, mode, cval)
            local = rates.starting_at(some.start, reach.start)
            resample(cells, h, local, out[rows][..., as_slice(some)], precision)


def _ends(size: int, taps: int, rates: Rates, outputs: int) -> list[range]:
    """The runs of outputs whose windows leave the signal."""
    up, down, first = rates
    head = range(outputs)[: max(0, ceil_div(taps - up - first, down))]
    tail = range(outputs)[max(len(head), ceil_div(size * up - first, down)) :]
    return [end for end in (head, tail) if end]


def _blocks(out: Any, outputs: range, taps: int, rates: Rates) -> Iterator[tuple[Any, range]]:
    """The rows and outputs of blocks whose cells, windows included, are few enough to copy."""

    def cells(shape: Shape) -> int:
        return prod(shape[:-1]) * ceil_div(shape[-1] * rates.down + taps, rates.up)

    whole = (*box(out.shape[:-1]), outputs)
    limit = max(_COPIED_CELLS, 4 * taps // rates.up)
    for block in cut(whole, block_shape([*map(len, whole)], cells, limit=limit)):
        yield slices(block[:-1]), block[-1]


def _around_level(x: Any, h: Any, rates: Rates, out: Any, level: Any, precision: Precision) -> None:
    """Resample the signal's difference from a level."""
    for rows, some in _blocks(out, range(out.shape[-1]), len(h), rates):
        cells = cells_read(rates.reach(some, len(h)), x.shape[-1], "zeros")
        difference = x[rows][..., as_slice(cells)] - level[rows]
        target = out[rows][..., as_slice(some)]
        resample(difference, h, rates.starting_at(some.start, cells.start), target, precision)
        target += level[rows]
