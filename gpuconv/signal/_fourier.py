"""`fftconvolve` and `oaconvolve`: convolution along some axes, with broadcasting along the rest."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpuconv._api.arguments import one_of
from gpuconv._api.convolution import conv_transpose
from gpuconv._api.operations import explain
from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType, is_whole, native, real_dtype
from gpuconv._core.problem import Precision
from gpuconv._filters import planning
from gpuconv._filters.devices import beside, device_of, module_of
from gpuconv._filters.weights import cast

from ._operands import CURE, MODES, Mode, chosen_precision, geometry, operands


@planning.explainable
def fftconvolve(
    in1: Any, in2: Any, mode: Mode = "full", axes: Any = None, *, precision: Precision | None = None
) -> Any:
    """Convolve two arrays, as `scipy.signal.fftconvolve` does.

    It takes the FFT, in overlapping tiles, unless plain sums are quicker. A NaN or an Inf stays in
    its window.

    Parameters
    ----------
    in1, in2, mode
        As in `convolve`.
    axes : int or sequence of int, optional
        The axes to convolve; all by default. Along the others the arrays are broadcast.
    precision : {"fast", "full", "reproducible"}, optional
        ``"fast"`` by default. The others rule out the FFT.

    Returns
    -------
    array
        Of floats, on the device of `in1`. Integers count as float64.

    Examples
    --------
    >>> fftconvolve([[1, 2, 3]], [[1, 10], [1, -1]], axes=1)
    array([[ 1., 12., 23., 30.],
           [ 1.,  1.,  1., -3.]])
    """
    return _convolve_along(in1, in2, mode, axes, precision)


@planning.explainable
def oaconvolve(
    in1: Any, in2: Any, mode: Mode = "full", axes: Any = None, *, precision: Precision | None = None
) -> Any:
    """Convolve two arrays, as `scipy.signal.oaconvolve` does.

    It is the same as `fftconvolve`, which already works in tiles.

    Examples
    --------
    >>> oaconvolve([1, 2, 3], [1, 10], "same")
    array([ 1., 12., 23.])
    """
    return _convolve_along(in1, in2, mode, axes, precision)


@np.errstate(all="ignore")
def _convolve_along(in1: Any, in2: Any, mode: Any, axes: Any, precision: Any) -> Any:
    first, second, _ = operands(in1, in2)
    one_of("mode", mode, MODES)
    precision = chosen_precision(precision, "fast")
    with device_of(first):
        if not (first.size and second.size):
            return module_of(first).empty(0, FLOAT64)
        sliding = _sliding_axes(first.shape, second.shape, axes)
        if mode == "same" and 1 in first.shape:  # The middle of the broadcast, in in1's shape.
            sizes = zip(first.shape, second.shape, strict=True)
            middle = (slice((n - 1) // 2, (n + 1) // 2) if a == 1 else slice(n) for a, n in sizes)
            second = second[tuple(middle)]
        if not sliding:
            return _product(first, beside(second, first))
        return _convolved(first, second, mode, sliding, precision)


def _sliding_axes(first: Any, second: Any, axes: Any) -> list[int]:
    """The chosen axes along which both are longer than one cell. The others must broadcast."""
    try:
        chosen = (
            range(len(first)) if axes is None else normalize_axis_tuple(axes, len(first), "axes")
        )
    except TypeError:
        raise ValueError(f"axes={axes!r} must be an int, a sequence of ints or None") from None
    if axes is not None and not chosen:
        raise ValueError("axes is empty; name at least one axis, or leave it out")
    longer = [axis for axis, sizes in enumerate(zip(first, second, strict=True)) if min(sizes) > 1]
    if any(axis not in chosen and first[axis] != second[axis] for axis in longer):
        raise ValueError(
            f"in1 has shape {first} and in2 has shape {second}; "
            f"they must broadcast along every axis but axes={axes!r}"
        )
    return [axis for axis in longer if axis in chosen]


def _product(first: Any, second: Any) -> Any:
    """With nothing to slide, SciPy multiplies, and keeps an integer dtype."""
    product = first * second
    if product.dtype.kind in "iu":
        rough = first.astype(FLOAT64) * second
        if float(abs(rough - product).max()) > 2.0 ** (8 * product.itemsize - 1):
            raise OverflowError(f"the result does not fit {product.dtype}; {CURE}")
    return product


@lru_cache(64)
def _float_dtype(*dtypes: DType) -> DType:
    floats = (
        FLOAT64 if is_whole(dtype) else np.promote_types(native(dtype), FLOAT32) for dtype in dtypes
    )
    return np.result_type(*floats)


def _convolved(
    first: Any, second: Any, mode: Mode, sliding: list[int], precision: Precision
) -> Any:
    """A transposed convolution, which is the full one, cropped."""
    xp, dtype = module_of(first), _float_dtype(first.dtype, second.dtype)
    shape, window = (tuple(array.shape[axis] for axis in sliding) for array in (first, second))
    padding, outputs = geometry(shape, window, mode)
    crops = [
        (n - 1 - before, n - 1 - after) for n, (before, after) in zip(window, padding, strict=True)
    ]
    x, kernel = (beside(second, first), first) if prod(window) > prod(shape) else (first, second)
    kernel = cast(kernel, real_dtype(dtype))

    # One kernel serves the batch, and each group has its own.
    others = [axis for axis in range(x.ndim) if axis not in sliding]
    batch = [axis for axis in others if kernel.shape[axis] == 1]
    grouped = [axis for axis in others if kernel.shape[axis] > 1]
    order = (*batch, *grouped, *sliding)
    x, kernel = x.transpose(*order), kernel.transpose(*order)
    samples, groups = x.shape[: len(batch)], kernel.shape[len(batch) : len(others)]
    spatial, taps = x.shape[len(others) :], kernel.shape[len(others) :]
    if x.shape != (spread := (*samples, *groups, *spatial)):
        x = xp.broadcast_to(x, spread)
    arrays = x.reshape(*samples, prod(groups), *spatial), kernel.reshape(prod(groups), 1, *taps)
    options: Any = {"padding": crops, "groups": prod(groups), "precision": precision}

    def restored(result: Any) -> Any:
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return result.reshape(*samples, *groups, *outputs).transpose(*inverse)

    if planning.explaining():
        plan = explain(conv_transpose, *arrays, **options)
        planning.stop(plan, restored(np.empty(plan.shape, dtype)))
    return xp.ascontiguousarray(restored(conv_transpose(*arrays, **options)))
