"""Empty results for the PyTorch operators, whose sizes are symbols under `torch.compile`.

`gpuconv.geometry` needs numbers, and turning a symbol into one would cost a compilation for each
size. But one output is worth one stride of input at any size, so a symbolic size is extrapolated
from what the geometry says far out.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gpuconv._api.arguments import fit_axes, transposed_axes

_FAR = 2**31
"""Beyond every padding and stride that the core accepts."""

_fit = lru_cache(maxsize=1024)(fit_axes)
_transposed = lru_cache(maxsize=1024)(transposed_axes)

Keywords = Mapping[str, Any]


def like(x: Tensor, shape: Sequence[int], rank: int) -> Tensor:
    """An empty tensor that is channels-last in memory if `x` is."""
    channel = x.ndim - rank - 1
    if channel < 0 or x.is_contiguous() or x.stride(channel) != 1:
        return x.new_empty(shape)
    order = (*range(channel), *range(channel + 1, x.ndim), channel)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _symbolic(sizes: Sequence[int]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _windows(x: Tensor, taps: Sequence[int], given: Keywords) -> list[int]:
    """How many windows fit along each spatial axis."""
    rank = len(taps)
    sizes, taps = x.shape[-rank:], tuple(map(int, taps))
    rest = given["stride"], given["padding"], given["dilation"], given.get("ceil_mode", False)
    if not _symbolic(sizes):
        return [axis.out for axis in _fit(sizes, taps, *rest)[0]]

    def extrapolate(number: int, size: int) -> int:
        def axis(extra: int) -> Any:
            return _fit((4 * _FAR + extra,) * rank, taps, *rest)[0][number]

        far = axis(0)
        next_window = bisect_right(range(far.stride), far.out, key=lambda extra: axis(extra).out)
        return int(far.out + 1) + (size - int(far.size + next_window)) // int(far.stride)

    return [extrapolate(number, size) for number, size in enumerate(sizes)]


def conv(x: Tensor, weight: Tensor, _: Tensor | None, given: Keywords) -> Tensor:
    rank = weight.ndim - 2
    shape = (*x.shape[: -rank - 1], weight.shape[0], *_windows(x, weight.shape[2:], given))
    return like(x, shape, rank)


def conv_transpose(x: Tensor, weight: Tensor, _: Tensor | None, given: Keywords) -> Tensor:
    rank = weight.ndim - 2
    outs, taps = x.shape[-rank:], tuple(map(int, weight.shape[2:]))
    rest = (given[name] for name in ("stride", "padding", "dilation", "output_padding"))
    axes, _pairs = _transposed((_FAR,) * rank if _symbolic(outs) else outs, taps, *rest)
    sizes = (a.size + (out - a.out) * a.stride for a, out in zip(axes, outs, strict=True))
    channels = weight.shape[1] * max(1, given["groups"])  # The core refuses fewer groups.
    return like(x, (*x.shape[: -rank - 1], channels, *sizes), rank)


def pool(x: Tensor, given: Keywords) -> Tensor:
    rank = len(given["kernel_size"])
    return like(x, (*x.shape[:-rank], *_windows(x, given["kernel_size"], given)), rank)


def pool_with_indices(x: Tensor, given: Keywords) -> tuple[Tensor, Tensor]:
    maxima = pool(x, given)
    return maxima, torch.empty_like(maxima, dtype=torch.int64)
