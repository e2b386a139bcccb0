"""Empty results for the PyTorch operators.

Under `torch.compile` any size, padding or stride may be a symbol, and turning one into a number
would cost a compilation for each value. The core's geometry needs numbers, so symbols go through
the branch-free forms here. The core checks them, and the result's shape, when the operator runs.
"""

# mypy: allow-untyped-calls

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from gpuconv._api.arguments import fit_axes, one_of, shape_of, transposed_axes
from gpuconv._core import caches
from gpuconv._core.geometry import Axis, PaddingName
from gpuconv._core.problem import Shape

Keywords = Mapping[str, Any]
Size = Any
"""An int or a `torch.SymInt`."""

_fit = caches.cached(fit_axes)
_transposed = caches.cached(transposed_axes)


def like(x: Tensor, shape: Sequence[int], rank: int) -> Tensor:
    """An empty tensor that is channels-last in memory if `x` is."""
    channel = x.ndim - rank - 1
    if channel < 0 or x.is_contiguous() or x.stride(channel) != 1:
        return x.new_empty(shape)
    order = (*range(channel), *range(channel + 1, x.ndim), channel)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _symbolic(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_symbolic, value))
    return isinstance(value, torch.SymInt)


def _checked(output_size: Sequence[Size]) -> Sequence[Size]:
    return output_size if _symbolic(output_size) else shape_of("output_size", output_size)


def _padded_axes(sizes: Any, taps: Any, stride: Any, padding: Any, dilation: Any) -> Iterator[Any]:
    """Each axis with its padding, which is None for "same"."""
    for number, fields in enumerate(zip(sizes, taps, stride, dilation, strict=True)):
        axis = Axis(*fields)
        if not isinstance(padding, str):
            yield axis, padding[number]
            continue
        name: Any = one_of("padding", padding, get_args(PaddingName))
        yield axis, None if name == "same" else axis.named_padding(name)


def _count_windows(axis: Axis, pair: tuple[Size, Size] | None, ceil_mode: bool) -> Size:
    """`Axis.fit` for symbols."""

    def starts_within(cells: Size) -> Size:
        return (cells + axis.stride - 1) // axis.stride

    if pair is None:
        return starts_within(axis.size)
    before, after = pair
    travel = axis.size + before + after - axis.span
    if not ceil_mode:
        return travel // axis.stride + 1
    before_far_padding = starts_within(before + axis.size + torch.sym_min(after, 0))
    return torch.sym_min(starts_within(travel) + 1, before_far_padding)


def _windows(x: Tensor, taps: Shape, given: Keywords) -> list[Size]:
    """How many windows fit along each spatial axis."""
    steps = given["stride"], given["padding"], given["dilation"]
    geometry, ceil_mode = (x.shape[-len(taps) :], taps, *steps), given.get("ceil_mode", False)
    if _symbolic(geometry):
        return [_count_windows(axis, pair, ceil_mode) for axis, pair in _padded_axes(*geometry)]
    return [axis.out for axis in _fit(*geometry, ceil_mode)[0]]


def _covered(x: Tensor, taps: Shape, given: Keywords) -> list[Size]:
    """How many cells the windows cover along each spatial axis, if `x` has a cell for each."""
    steps = given["stride"], given["padding"], given["dilation"]
    geometry, extras = (x.shape[-len(taps) :], taps, *steps), given["output_padding"]
    if not _symbolic((geometry, extras)):
        return [axis.size for axis in _transposed(*geometry, extras)[0]]
    return [
        axis.size * axis.stride
        if pair is None
        else (axis.size - 1) * axis.stride + axis.span - sum(pair) + extra
        for (axis, pair), extra in zip(_padded_axes(*geometry), extras, strict=True)
    ]


def conv(x: Tensor, weight: Tensor, _: Tensor | None, given: Keywords) -> Tensor:
    rank = weight.ndim - 2
    shape = (*x.shape[: -rank - 1], weight.shape[0], *_windows(x, weight.shape[2:], given))
    return like(x, shape, rank)


def conv_transpose(x: Tensor, weight: Tensor, _: Tensor | None, given: Keywords) -> Tensor:
    rank = weight.ndim - 2
    channels = weight.shape[1] * abs(given["groups"])  # The core refuses a negative count.
    return like(x, (*x.shape[: -rank - 1], channels, *_covered(x, weight.shape[2:], given)), rank)


def planes(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """As many planes as `x` has, of these sizes."""
    return like(x, (*x.shape[: -len(sizes)], *sizes), len(sizes))


def pool(x: Tensor, given: Keywords) -> Tensor:
    return planes(x, _windows(x, given["kernel_size"], given))


def adaptive_pool(x: Tensor, given: Keywords) -> Tensor:
    return planes(x, _checked(given["output_size"]))


def unpool(x: Tensor, _: Tensor, given: Keywords) -> Tensor:
    taps = given["kernel_size"]
    tight = {**given, "dilation": (1,) * len(taps), "output_padding": (0,) * len(taps)}
    return planes(x, _checked(given["output_size"]) or _covered(x, taps, tight))


def with_indices(maxima: Tensor) -> tuple[Tensor, Tensor]:
    return maxima, torch.empty_like(maxima, dtype=torch.int64)
