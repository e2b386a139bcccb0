"""Every operation as a plain loop over its taps. It imports nothing from the package.

Arrays are ``(N, C, *spatial)``. Sums are in int64, float64 or complex128, and are not rounded to
the result's dtype. Padding comes from `np.pad`, which the padding modes are defined by.
"""

from typing import NamedTuple

import numpy as np

NUMPY_MODES = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}
SELECTING = ("max_pool", "min_pool", "adaptive_max_pool")
"""The functions that pick a cell, and so never round."""
ZERO = -1
"""In a table of sources, a cell of zero padding."""


class Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    out: int

    def sources(self, mode):
        """The real cell behind each cell of the padded input."""
        widths = max(self.before, 0), max(self.after, 0)
        if mode == "zeros":
            table = np.pad(np.arange(self.size), widths, constant_values=ZERO)
        else:
            table = np.pad(np.arange(self.size), widths, NUMPY_MODES[mode])
        return table[: self.after if self.after < 0 else None][max(-self.before, 0) :]

    def under(self, tap):
        """The cells of the padded input under one tap. Ceil mode's last may be missing."""
        first = tap * self.dilation
        return slice(first, first + (self.out - 1) * self.stride + 1, self.stride)


def each(value, rank):
    """One entry for each axis."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    return entries * rank if len(entries) == 1 else entries


def _sides(padding, size, span, stride):
    if padding == "same":
        total = max(0, (-(-size // stride) - 1) * stride + span - size)
        return total // 2, total - total // 2
    if isinstance(padding, str):
        return {"valid": (0, 0), "full": (span - 1, span - 1), "causal": (span - 1, 0)}[padding]
    return tuple(each(padding, 2))


def axes_of(sizes, taps, stride=1, padding=0, dilation=1, ceil_mode=False):
    axes = []
    steps = (each(value, len(taps)) for value in (stride, dilation, padding))
    for size, count, s, d, form in zip(sizes, taps, *steps, strict=True):
        span = (count - 1) * d + 1
        before, after = _sides(form, size, span, s)
        # Ceil mode lets a window overhang by less than one stride.
        starts = range(0, size + before + after - span + (s if ceil_mode else 1), s)
        if ceil_mode and starts and starts[-1] >= before + size + min(after, 0):
            starts = starts[:-1]
        axes.append(Axis(size, count, s, d, before, after, len(starts)))
    return axes


def _taps(axes):
    """Each tap in row-major order, as an index into the weight and one into the padded input."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        yield (..., *tap), (..., *(axis.under(t) for axis, t in zip(axes, tap, strict=True)))


def _outs(axes):
    return tuple(axis.out for axis in axes)


def _wide(*arrays):
    kinds = {array.dtype.kind for array in arrays if array is not None}
    dtype = np.int64 if kinds <= set("biu") else np.complex128 if "c" in kinds else np.float64
    return [None if array is None else array.astype(dtype) for array in arrays]


def _grouped(array, axis, groups):
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def _ungrouped(array):
    return array.reshape(len(array), array.shape[1] * array.shape[2], *array.shape[3:])


def _sources(axes, mode):
    """An index of the cell behind each cell of the padded input, given one mode or several."""
    pairs = zip(axes, each(mode, len(axes)), strict=True)
    return (..., *np.ix_(*(axis.sources(name) for axis, name in pairs)))


def _pad(x, axes, mode="zeros"):
    with_zero = np.pad(x, [(0, 0)] * (x.ndim - len(axes)) + [(0, 1)] * len(axes))
    return with_zero[_sources(axes, mode)]


def _fold(padded, axes, mode="zeros"):
    """The adjoint of `_pad`."""
    x = np.zeros((*padded.shape[: -len(axes)], *(axis.size + 1 for axis in axes)), padded.dtype)
    np.add.at(x, _sources(axes, mode), padded)
    return x[..., *(slice(axis.size) for axis in axes)]


def _finish(y, bias, activation):
    if bias is not None:
        y = y + bias.reshape(-1, *[1] * (y.ndim - 2))
    return np.where(y < 0, 0, y) if activation == "relu" else y


def conv(
    x,
    weight,
    bias=None,
    *,
    groups=1,
    padding_mode="zeros",
    activation=None,
    nan_policy="propagate",
    **geometry,
):
    x, weight, bias = _wide(x, weight, bias)
    if nan_policy == "omit":
        options = {"groups": groups, "padding_mode": padding_mode, **geometry}
        return _finish(_rescaled(x, weight, **options), bias, activation)
    axes = axes_of(x.shape[2:], weight.shape[2:], **geometry)
    padded, weight = _grouped(_pad(x, axes, padding_mode), 1, groups), _grouped(weight, 0, groups)
    y = np.zeros((len(x), *weight.shape[:2], *_outs(axes)), x.dtype)
    for tap, cells in _taps(axes):
        y += np.einsum("ngc...,gkc->ngk...", padded[cells], weight[tap])
    return _finish(_ungrouped(y), bias, activation)


def _rescaled(x, weight, *, groups, padding_mode, **geometry):
    """A convolution of one channel a group, over the cells that are not NaN."""
    axes, spread = axes_of(x.shape[2:], weight.shape[2:], **geometry), [1] * (x.ndim - 2)
    padded = np.repeat(_pad(x, axes, padding_mode), len(weight) // groups, axis=1)
    total = valid = whole = 0
    for tap, cells in _taps(axes):
        value, factor = padded[cells], weight[tap].real.reshape(-1, *spread)
        total = total + np.where(np.isnan(value), 0, value) * factor
        valid, whole = valid + ~np.isnan(value) * factor, whole + factor
    return total * whole / valid


def _scatter(y, weight, axes, groups, padding_mode):
    y, weight = _grouped(y, 1, groups), _grouped(weight, 0, groups)
    lengths = (axis.before + axis.size + axis.after for axis in axes)
    padded = np.zeros((len(y), groups, weight.shape[2], *lengths), y.dtype)
    for tap, cells in _taps(axes):
        padded[cells] += np.einsum("ngk...,gkc->ngc...", y, weight[tap])
    return _fold(_ungrouped(padded), axes, padding_mode)


def conv_grad_input(
    grad_output, weight, input_shape, *, groups=1, padding_mode="zeros", **geometry
):
    grad_output, weight = _wide(grad_output, weight)
    axes = axes_of(input_shape[2:], weight.shape[2:], **geometry)
    return _scatter(grad_output, weight.conj(), axes, groups, padding_mode)


def conv_grad_weight(grad_output, x, weight_shape, *, groups=1, padding_mode="zeros", **geometry):
    grad_output, x = _wide(grad_output, x)
    axes = axes_of(x.shape[2:], weight_shape[2:], **geometry)
    padded = _grouped(_pad(x.conj(), axes, padding_mode), 1, groups)
    gradient = _grouped(np.zeros(weight_shape, x.dtype), 0, groups)
    y, spatial = _grouped(grad_output, 1, groups), "uvwxyz"[: len(axes)]
    for tap, cells in _taps(axes):
        gradient[tap] = np.einsum(f"ngk{spatial},ngc{spatial}->gkc", y, padded[cells])
    return gradient.reshape(weight_shape)


def transposed_axes(outs, taps, stride=1, padding=0, output_padding=0, dilation=1):
    """The axes of the convolution that `conv_transpose` transposes."""
    axes = []
    steps = (each(value, len(taps)) for value in (stride, dilation, padding, output_padding))
    for out, count, s, d, form, extra in zip(outs, taps, *steps, strict=True):
        span = (count - 1) * d + 1
        before, after = _sides(form, out * s, span, s)
        size = out * s if form == "same" else (out - 1) * s + span - before - after + extra
        axes.append(Axis(size, count, s, d, before, after, out))
    return axes


def conv_transpose(x, weight, bias=None, *, groups=1, activation=None, **geometry):
    x, weight, bias = _wide(x, weight, bias)
    axes = transposed_axes(x.shape[2:], weight.shape[2:], **geometry)
    return _finish(_scatter(x, weight, axes, groups, "zeros"), bias, activation)


def pooling_axes(sizes, kernel_size, stride=None, **geometry):
    return axes_of(sizes, kernel_size, stride or kernel_size, **geometry)


def _windows(axes, mode):
    """For each tap, the flat index of the cell under it, and whether that is in the padded input.

    Both have the shape of one output plane. The index is `ZERO` over zeros and overhang.
    """
    sizes = [axis.size for axis in axes]
    flat = _pad(np.arange(np.prod(sizes, dtype=int)).reshape(sizes) + 1, axes, mode) - 1
    for _, cells in _taps(axes):
        index, inside = np.full(_outs(axes), ZERO), np.zeros(_outs(axes), bool)
        present = tuple(map(slice, flat[cells].shape))
        index[present], inside[present] = flat[cells], True
        yield index, inside


def _planes(x):
    return x.reshape(*x.shape[:2], np.prod(x.shape[2:], dtype=int))


def real_cells(axes, mode="zeros"):
    """How many real cells, or copies of them, each window holds."""
    return sum((index != ZERO).astype(int) for index, _ in _windows(axes, mode))


def _extreme(
    beats,
    x,
    kernel_size,
    *,
    return_indices=False,
    padding_mode="zeros",
    nan_policy="propagate",
    **geometry,
):
    axes, planes = pooling_axes(x.shape[2:], kernel_size, **geometry), _planes(x)
    best = np.zeros((*x.shape[:2], *_outs(axes)), x.dtype)
    where = np.full(best.shape, ZERO, np.int64)
    for index, _ in _windows(axes, padding_mode):
        value = planes[..., index]
        nan, number = (best, value) if nan_policy == "omit" else (value, best)
        better = beats(value, best) | (np.isnan(nan) & ~np.isnan(number))
        wins = (index != ZERO) & ((where == ZERO) | better)
        best, where = np.where(wins, value, best), np.where(wins, index, where)
    return (best, where) if return_indices else best


def max_pool(x, kernel_size, **options):
    return _extreme(np.greater, x, kernel_size, **options)


def min_pool(x, kernel_size, **options):
    return _extreme(np.less, x, kernel_size, **options)


def max_pool_grad(grad_output, x, kernel_size, **geometry):
    _, where = max_pool(x, kernel_size, return_indices=True, **geometry)
    return _routed(grad_output, x, where)


def _routed(grad_output, x, where):
    grad_output, _ = _wide(grad_output, x)
    gradient = _planes(np.zeros(x.shape, grad_output.dtype))
    for plane in np.ndindex(*x.shape[:2]):
        np.add.at(gradient[plane], where[plane], grad_output[plane])
    return gradient.reshape(x.shape)


def _averaging(
    sizes,
    kernel_size,
    count_include_pad=True,
    divisor_override=None,
    padding_mode="zeros",
    **geometry,
):
    """The flat index under each tap, and each window's divisor."""
    axes = pooling_axes(sizes, kernel_size, **geometry)
    indices, inside = zip(*_windows(axes, padding_mode), strict=True)
    counted = inside if count_include_pad else [index != ZERO for index in indices]
    return indices, divisor_override or np.sum(counted, axis=0)


def avg_pool(x, kernel_size, *, nan_policy="propagate", **options):
    indices, divisor = _averaging(x.shape[2:], kernel_size, **options)
    planes = _planes(x.astype(np.complex128 if x.dtype.kind == "c" else np.float64))
    taps = np.array([np.where(index != ZERO, planes[..., index], 0) for index in indices])
    if nan_policy != "omit":
        return taps.sum(axis=0) / divisor
    counted = _averaging(x.shape[2:], kernel_size, **{**options, "divisor_override": None})[1]
    valid = counted - np.isnan(taps).sum(axis=0)
    means = np.nansum(taps, axis=0) / (options.get("divisor_override") or valid)
    return np.where(valid, means, np.nan * means)


def avg_pool_grad(grad_output, input_shape, kernel_size, **options):
    indices, divisor = _averaging(input_shape[2:], kernel_size, **options)
    share = _wide(grad_output)[0] / divisor
    gradient = _planes(np.zeros(input_shape, share.dtype))
    for index in indices:
        np.add.at(gradient, (..., index[index != ZERO]), share[..., index != ZERO])
    return gradient.reshape(input_shape)


def _adaptive_windows(sizes, outs):
    """Each output in row-major order, and its cells, as indices into ``(N, C, *spatial)``."""
    for at in np.ndindex(*outs):
        triples = zip(at, sizes, outs, strict=True)
        yield (..., *at), (..., *(slice(o * n // m, -(-(o + 1) * n // m)) for o, n, m in triples))


def adaptive_avg_pool(x, output_size):
    x = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
    y = np.zeros((*x.shape[:2], *output_size), x.dtype)
    for at, cells in _adaptive_windows(x.shape[2:], output_size):
        y[at] = _planes(x[cells]).mean(axis=2)
    return y


def adaptive_avg_pool_grad(grad_output, input_shape, output_size):
    shares = _wide(grad_output)[0] / 1
    gradient = np.zeros(input_shape, shares.dtype)
    for at, cells in _adaptive_windows(input_shape[2:], output_size):
        share = shares[at] / np.prod(gradient[cells].shape[2:])
        gradient[cells] += share.reshape(*share.shape, *[1] * len(output_size))
    return gradient


def adaptive_max_pool(x, output_size, *, return_indices=False):
    flat = np.arange(np.prod(x.shape[2:])).reshape(x.shape[2:])
    where = np.zeros((*x.shape[:2], *output_size), np.int64)
    comparable = x.astype(sum_dtype(x.dtype))
    for at, cells in _adaptive_windows(x.shape[2:], output_size):
        where[at] = flat[cells].ravel()[_planes(comparable[cells]).argmax(axis=2)]
    best = np.take_along_axis(_planes(x), _planes(where), axis=2).reshape(where.shape)
    return (best, where) if return_indices else best


def adaptive_max_pool_grad(grad_output, x, output_size):
    return _routed(grad_output, x, adaptive_max_pool(x, output_size, return_indices=True)[1])


def max_unpool(x, indices, sizes):
    result = _planes(np.zeros((*x.shape[:2], *sizes), x.dtype))
    for at in np.ndindex(*x.shape):
        result[*at[:2], indices[at]] = x[at]
    return result.reshape(*x.shape[:2], *sizes)


def max_unpool_grad(grad_output, indices):
    numbers = np.arange(indices.size).reshape(indices.shape)
    owners = _planes(max_unpool(numbers, indices, grad_output.shape[2:]))
    gradient = np.zeros(indices.shape, grad_output.dtype)
    for at in np.ndindex(*indices.shape):
        if owners[*at[:2], indices[at]] == numbers[at]:
            gradient[at] = _planes(grad_output)[*at[:2], indices[at]]
    return gradient


def is_half(dtype):
    return dtype.name in ("float16", "bfloat16")


def sum_dtype(dtype):
    return np.dtype(np.float32) if is_half(dtype) else dtype


def result_dtype(function, *dtypes):
    """The table of result dtypes."""
    if function in SELECTING:
        return dtypes[0]
    if all(dtype.kind in "biu" for dtype in dtypes) and "avg_pool" not in function:
        return np.dtype(np.int64)
    if len(set(dtypes)) == 1 and is_half(dtypes[0]):
        return dtypes[0]
    return np.result_type(np.float32, *map(sum_dtype, dtypes))


def cast(values, dtype):
    """As into `out`: into integers, ties round to even, values saturate and NaN becomes 0."""
    if dtype.kind not in "biu" or values.dtype == dtype:
        return values.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    numbers = (values if values.dtype.kind in "biu" else values.astype(float)).ravel().tolist()
    cells = [0 if v != v else round(min(max(v, low), high)) for v in numbers]
    return np.array(cells, dtype).reshape(values.shape)
