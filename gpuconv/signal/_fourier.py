"""`fftconvolve` and `oaconvolve`: convolution along some axes, with broadcasting along the rest."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpuconv._api.arguments import DeviceName, one_of
from gpuconv._api.convolution import conv_transpose
from gpuconv._api.operations import explain
from gpuconv._core import caches
from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType, is_whole, native, real_dtype
from gpuconv._core.problem import Pairs, Precision, Shape
from gpuconv._filters import planning
from gpuconv._filters.devices import beside, device_of, handing_back, module_of, on_gpu
from gpuconv._filters.weights import cast

from ._operands import (
    CURE,
    MODES,
    Mode,
    chosen_precision,
    convolve_tiny,
    geometry,
    is_tiny,
    largest,
    operands,
)


@planning.explainable
@handing_back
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
@handing_back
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
    chosen_precision(precision, "fast")  # Only to check it.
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


def _sliding_axes(first: Any, second: Any, axes: Any) -> Shape:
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
    return tuple(axis for axis in longer if axis in chosen)


def _product(first: Any, second: Any) -> Any:
    """With nothing to slide, SciPy multiplies, and keeps an integer dtype."""
    product = first * second
    if product.dtype.kind not in "iu":
        return product
    if largest(first) * largest(second) >= np.iinfo(product.dtype).max:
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


class _Transposed(NamedTuple):
    """The call of `conv_transpose` that does the work. It is the full convolution, cropped."""

    order: Shape
    """Of both operands' axes: those of the batch, the groups, the filters, and those that slide."""
    x_shape: Shape
    weight_shape: Shape
    crops: Pairs
    groups: int
    result_shape: Shape
    inverse: Shape
    """The permutation that undoes `order`."""


@caches.cached
def _as_transposed(x: Shape, kernel: Shape, sliding: Shape, crops: Pairs) -> _Transposed:
    others = [axis for axis in range(len(x)) if axis not in sliding]
    batch = [axis for axis in others if kernel[axis] == 1]
    groups = [axis for axis in others if kernel[axis] > 1 and x[axis] > 1]
    filters = [axis for axis in others if kernel[axis] > 1 and x[axis] == 1]
    order = (*batch, *groups, *filters, *sliding)
    count = prod(kernel[axis] for axis in groups)
    outputs = (x[i] + kernel[i] - 1 - sum(pair) for i, pair in zip(sliding, crops, strict=True))
    return _Transposed(
        order,
        (*(x[axis] for axis in batch), count, *(x[axis] for axis in sliding)),
        (count, prod(kernel[axis] for axis in filters), *(kernel[axis] for axis in sliding)),
        crops,
        count,
        (*(max(x[axis], kernel[axis]) for axis in order[: len(others)]), *outputs),
        tuple(map(order.index, range(len(order)))),
    )


@caches.cached
def _roles(first: Shape, second: Shape, sliding: Shape, mode: Mode) -> tuple[bool, _Transposed]:
    """Whether `first` is the kernel, as the smaller along the sliding axes; and the call."""
    shape, window = (tuple(sizes[axis] for axis in sliding) for sizes in (first, second))
    sides = zip(window, geometry(shape, window, mode)[0], strict=True)
    crops = tuple((taps - 1 - before, taps - 1 - after) for taps, (before, after) in sides)
    if prod(window) > prod(shape):
        return True, _as_transposed(second, first, sliding, crops)
    return False, _as_transposed(first, second, sliding, crops)


@caches.cached
def _bank_takes_fft(layer: _Transposed, dtype: DType, device: DeviceName) -> bool:
    arrays = (np.empty(shape, dtype) for shape in (layer.x_shape, layer.weight_shape))
    options: Any = {"padding": layer.crops, "groups": layer.groups, "device": device}
    return explain(conv_transpose, *arrays, **options, precision="fast").algorithm == "fft"


def _convolved(
    first: Any, second: Any, mode: Mode, sliding: Shape, precision: Precision | None
) -> Any:
    dtype = _float_dtype(first.dtype, second.dtype)
    if is_tiny(first, second, dtype, precision):
        return convolve_tiny(first, second, mode, dtype)
    exchanged, layer = _roles(first.shape, second.shape, sliding, mode)
    x, kernel = (beside(second, first), first) if exchanged else (first, second)
    x = x.transpose(layer.order).reshape(layer.x_shape)
    kernel = cast(kernel, real_dtype(dtype)).transpose(layer.order).reshape(layer.weight_shape)
    if precision is None and layer.weight_shape[1] > 1:
        # Short of the FFT, "fast" could run a bank of filters in TF32, which SciPy never does.
        takes_fft = _bank_takes_fft(layer, dtype, "cuda" if on_gpu(x) else "auto")
        precision = "fast" if takes_fft else "full"
    precision = precision or "fast"
    options: Any = {"padding": layer.crops, "groups": layer.groups, "precision": precision}
    if planning.explaining():
        out = np.empty(layer.result_shape, dtype).transpose(layer.inverse)
        planning.stop(explain(conv_transpose, x, kernel, **options), out)
    result = conv_transpose(x, kernel, **options).reshape(layer.result_shape)
    return module_of(x).ascontiguousarray(result.transpose(layer.inverse))
