"""Who runs a row: gpuconv, and each peer in the fastest form that its users would write."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

OURS = "gpuconv"
TUNED = "gpuconv, tuned"
_RECIPE_CELLS = 1 << 27
"""`tensordot` copies every window, so it is left out where they would not fit in memory."""


class Contender(NamedTuple):
    name: str
    bind: Callable
    """Takes the operands, and returns the function of no arguments that is timed."""
    tensors: bool = False
    """Whether it takes PyTorch's tensors."""


def scipy_of(device):
    return "cupyx.scipy" if device == "cuda" else "scipy"


def contenders(row, device):
    """gpuconv, then its peers."""
    scipy = scipy_of(device)
    if row.function:
        return _ADAPTERS[row.family](row, scipy)
    found = [Contender(OURS, partial(row.call, device=device))]

    def add(name, bind, *arguments, tensors=False):
        found.append(Contender(name, partial(bind, *arguments, row), tensors))

    if row.family == "long-sum":
        add(f"{scipy}.signal", _few_lags, scipy)
        return found
    if row.family == "filter":
        add(f"{scipy}.ndimage", _ndimage, scipy)
        if row.reflected or row.axis is not None:
            return found
    if row.family == "large-fast":
        for function in ("fftconvolve", "oaconvolve"):
            add(f"{scipy}.signal.{function}", _fourier, scipy, function)
    if row.family != "large-fast" or row.channels > 1:
        add("torch", _torch_gradient if row.gradient else _torch_forward, tensors=True)
    if device == "cuda" or row.operation != "conv" or row.groups > 1 or row.gradient:
        return found
    if row.channels == row.filters == 1 and row.rank <= 2:
        add("opencv", _opencv)
    if row.products // row.filters <= _RECIPE_CELLS:
        add("tensordot", _recipe)
    return found


def _torch_forward(row, arrays):
    import torch

    functional = torch.nn.functional
    x, weight, _ = arrays
    function = getattr(functional, f"{row.operation}{row.rank}d")
    if row.operation == "avg_pool" and row.window == row.size:
        return partial(getattr(functional, f"adaptive_avg_pool{row.rank}d"), x, 1)
    if row.pooling:
        return partial(function, x, row.taps, row.stride, row.padding)
    if row.padding == "causal":  # Padding both ends and slicing avoids a copy.
        length = row.size[0]
        return lambda: function(x, weight, padding=row.taps - 1, groups=row.groups)[..., :length]
    options = {"stride": row.stride, "padding": row.padding, "groups": row.groups}
    if x.dtype != weight.dtype:
        return lambda: function(x.to(weight.dtype), weight, **options)
    return partial(function, x, weight, **options)


def _torch_gradient(row, arrays):
    """The operator that autograd calls, without autograd's overhead."""
    import torch

    aten, (x, weight, dy) = torch.ops.aten, arrays
    taps, stride, padding, ones, zeros = (
        [value] * row.rank for value in (row.taps, row.stride, row.padding, 1, 0)
    )
    if row.operation == "avg_pool":
        backward = getattr(aten, f"avg_pool{row.rank}d_backward").default
        return partial(backward, dy, x, taps, stride, padding, False, True, None)
    if row.operation == "max_pool":  # PyTorch is given the indices; gpuconv finds them again.
        name = f"max_pool{row.rank}d_with_indices"
        _, indices = getattr(aten, name)(x, taps, stride, padding)
        backward = getattr(aten, f"{name}_backward").default
        return partial(backward, dy, x, taps, stride, padding, ones, False, indices)
    wanted = [row.gradient == "dx", row.gradient == "dw", False]
    options = None, stride, padding, ones, False, zeros, row.groups, wanted
    backward, index = aten.convolution_backward.default, wanted.index(True)
    return lambda: backward(dy, x, weight, *options)[index]


def _ndimage(scipy, row, arrays):
    image, taps = arrays.x[0, 0], arrays.weight[0, 0]
    correlate = import_module(f"{scipy}.ndimage").correlate
    mode = "reflect" if row.reflected else "constant"
    return partial(correlate, image, taps, output=taps.dtype, mode=mode)


def _few_lags(scipy, row, arrays):
    correlate = import_module(f"{scipy}.signal").correlate
    return partial(correlate, arrays.x[0, 0], arrays.weight[0, 0], "valid")


def _fourier(scipy, function, row, arrays):
    flipped = arrays.weight[(..., *[slice(None, None, -1)] * row.rank)].swapaxes(0, 1).copy()
    convolve = getattr(import_module(f"{scipy}.signal"), function)
    return partial(convolve, arrays.x, flipped, "same", axes=tuple(range(2, 2 + row.rank)))


def _opencv(row, arrays):
    import cv2

    image, taps = np.atleast_2d(arrays.x[0, 0], arrays.weight[0, 0])
    depth = cv2.CV_64F if row.dtype == "f64" else cv2.CV_32F
    return partial(cv2.filter2D, image, depth, taps, borderType=cv2.BORDER_CONSTANT)


def _recipe(row, arrays):
    """What NumPy users write for themselves."""
    spatial = tuple(range(2, 2 + row.rank))
    strided = (slice(None), slice(None), *[slice(None, None, row.stride)] * row.rank)
    summed = (1, *(axis + row.rank for axis in spatial)), (1, *spatial)

    def run():
        padded = np.pad(arrays.x, [(0, 0)] * 2 + [(row.padding, row.padding)] * row.rank)
        windows = sliding_window_view(padded, row.window, spatial)[strided]
        return np.moveaxis(np.tensordot(windows, arrays.weight, summed), -1, 1)

    return run


def _scipy_adapter(row, scipy):
    module, function = row.family.removeprefix("adapter-"), row.function

    def bind(package, arrays):
        image, taps = arrays.x[0, 0], arrays.weight[0, 0]
        return partial(getattr(import_module(f"{package}.{module}"), function), image, taps)

    return [
        Contender(OURS, partial(bind, "gpuconv")),
        Contender(f"{scipy}.{module}", partial(bind, scipy)),
    ]


def _torch_adapter(row, scipy):
    """A training step: the forward pass, and every gradient through autograd."""

    def bind(module, arrays):
        import torch

        function = getattr(import_module(module), row.function)
        leaves = [array.requires_grad_() for array in arrays if array is not None]
        options = {"kernel_size": row.taps} if row.pooling else {"groups": row.groups}

        def step():
            y = function(*leaves, stride=row.stride, padding=row.padding, **options)
            return torch.autograd.grad(y, leaves, y.detach())[0]

        return step

    return [
        Contender(OURS, partial(bind, "gpuconv.torch"), tensors=True),
        Contender("torch", partial(bind, "torch.nn.functional"), tensors=True),
    ]


def _dask_adapter(row, scipy):
    def chunked(array):
        import dask.array

        return dask.array.from_array(array, chunks=128)

    def ours(arrays):
        conv = import_module("gpuconv.dask").conv
        return conv(chunked(arrays.x), arrays.weight, padding=row.padding).compute

    def overlapped(arrays):
        correlate = import_module("scipy.ndimage").correlate
        block = partial(correlate, weights=arrays.weight[0, 0], mode="constant")
        volume = chunked(arrays.x[0, 0])
        return volume.map_overlap(block, depth=row.padding, boundary=0, dtype=volume.dtype).compute

    return [
        Contender(OURS, ours),
        Contender("dask.map_overlap", overlapped),
        Contender("in memory", partial(row.call, device="cpu")),
    ]


_ADAPTERS = {
    "adapter-ndimage": _scipy_adapter,
    "adapter-signal": _scipy_adapter,
    "adapter-torch": _torch_adapter,
    "adapter-dask": _dask_adapter,
}
