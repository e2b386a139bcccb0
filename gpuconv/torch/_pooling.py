"""Pooling and unpooling of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuconv._api.arguments import OutputSize, Padding, PerAxis, is_sequence
from gpuconv._api.ranks import ranked
from gpuconv._core.problem import Precision

from . import _pooling_ops as ops
from ._arguments import check, each, fx_leaf, geometry


def _rank_of(name: str, sizes: Any) -> int:
    if not is_sequence(sizes) or len(sizes) == 0:
        raise TypeError(
            f"{name}={sizes!r} does not say how many axes to pool; give one entry for each, "
            "or use the 1d, 2d or 3d form"
        )
    return len(sizes)


def _maxima(plain: Any, with_indices: Any, x: Tensor, return_indices: bool, *options: Any) -> Any:
    """Run whichever of a maximum's two operators suits the call."""
    if return_indices:
        return with_indices(x, *options)
    if torch.is_grad_enabled() and x.requires_grad:  # The gradient then needs no second search.
        return with_indices(x, *options)[0]
    return plain(x, *options)


def _window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, precision: Precision
) -> tuple[Any, ...]:
    taps = each("kernel_size", kernel_size, rank)
    default = stride is None or (is_sequence(stride) and len(stride) == 0)
    return *geometry(rank, taps if default else stride, padding, dilation, precision), taps


@fx_leaf
def _max_pool(
    rank: int | None,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    precision: Precision = "full",
) -> Any:
    """Keep the largest cell of each window.

    Parameters
    ----------
    input : Tensor
        ``(*batch, *spatial)``, of any real dtype.
    kernel_size, stride, padding, dilation, ceil_mode, return_indices, precision
        As in `gpuconv.max_pool`. The indices are PyTorch's.

    Examples
    --------
    >>> max_pool1d(torch.tensor([[1.0, 5, 4, 2]]), 2, return_indices=True)
    (tensor([[5., 4.]]), tensor([[1, 2]]))
    """
    rank = rank or _rank_of("kernel_size", kernel_size)
    check("input", input, rank, fractional=False)
    window = _window(rank, kernel_size, stride, padding, dilation, precision)
    return _maxima(
        ops.max_pool, ops.max_pool_with_indices, input, return_indices, *window, ceil_mode
    )


@fx_leaf
def _avg_pool(
    rank: int | None,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
    precision: Precision = "full",
) -> Tensor:
    """Average each window.

    Parameters
    ----------
    input : Tensor
        ``(*batch, *spatial)``, float or complex.
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        As in `gpuconv.avg_pool`.
    dilation, precision
        Likewise.

    Examples
    --------
    >>> avg_pool1d(torch.tensor([[2.0, 4, 6]]), 2, padding="same", count_include_pad=False)
    tensor([[3., 6.]])
    """
    rank = rank or _rank_of("kernel_size", kernel_size)
    check("input", input, rank)
    window = _window(rank, kernel_size, stride, padding, dilation, precision)
    y: Tensor = ops.avg_pool(input, *window, ceil_mode, count_include_pad, divisor_override)
    return y


def _adaptive_sizes(rank: int | None, input: Tensor, output_size: Any, fractional: bool) -> Any:
    rank = rank or _rank_of("output_size", output_size)
    check("input", input, rank, fractional)
    pairs = zip(each("output_size", output_size, rank), input.shape[-rank:], strict=True)
    return [size if wanted is None else wanted for wanted, size in pairs]


@fx_leaf
def _adaptive_avg_pool(
    rank: int | None, input: Tensor, output_size: OutputSize, *, precision: Precision = "full"
) -> Tensor:
    """Average over as many windows as `output_size` asks for.

    Parameters
    ----------
    input : Tensor
        ``(*batch, *spatial)``, float or complex.
    output_size, precision
        As in `gpuconv.adaptive_avg_pool`. An entry of None keeps that axis.

    Examples
    --------
    >>> adaptive_avg_pool1d(torch.tensor([[1.0, 2, 3, 4, 5]]), 2)
    tensor([[2., 4.]])
    """
    sizes = _adaptive_sizes(rank, input, output_size, fractional=True)
    y: Tensor = ops.adaptive_avg_pool(input, sizes, precision)
    return y


@fx_leaf
def _adaptive_max_pool(
    rank: int | None,
    input: Tensor,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    precision: Precision = "full",
) -> Any:
    """Keep the largest cell of as many windows as `output_size` asks for.

    Parameters
    ----------
    input : Tensor
        ``(*batch, *spatial)``, of any real dtype.
    output_size, return_indices, precision
        As in `gpuconv.adaptive_max_pool`. An entry of None keeps that axis.

    Examples
    --------
    >>> adaptive_max_pool1d(torch.tensor([[1.0, 2, 9, 4, 5]]), 2, return_indices=True)
    (tensor([[9., 9.]]), tensor([[2, 2]]))
    """
    sizes = _adaptive_sizes(rank, input, output_size, fractional=False)
    operators = ops.adaptive_max_pool, ops.adaptive_max_pool_with_indices
    return _maxima(*operators, input, return_indices, sizes, precision)


@fx_leaf
def _max_unpool(
    rank: int | None,
    input: Tensor,
    indices: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: Sequence[int] | None = None,
    *,
    precision: Precision = "full",
) -> Tensor:
    """Put maxima back where max pooling found them, among zeros.

    Parameters
    ----------
    input, indices : Tensor
        What `max_pool` returned, or other values for those places.
    kernel_size, stride, padding, precision
        As in `gpuconv.max_unpool`. An index outside its own window is a `ValueError`.
    output_size : sequence of int, optional
        The shape that was pooled, or its spatial part. By default, what the windows cover.

    Examples
    --------
    >>> max_unpool1d(*max_pool1d(torch.tensor([[1.0, 5, 4, 2]]), 2, return_indices=True), 2)
    tensor([[0., 5., 4., 0.]])
    """
    rank = rank or _rank_of("kernel_size", kernel_size)
    check("input", input, rank, fractional=False)
    check("indices", indices, rank, fractional=False)
    if indices.device != input.device:
        raise TypeError(f"indices is on {indices.device}; write indices.to(input.device)")
    if output_size is not None and not (is_sequence(output_size) and len(output_size) >= rank):
        raise ValueError(f"output_size={output_size!r} must end in {rank} spatial sizes")
    sizes = [] if output_size is None else list(output_size[-rank:])
    strides, named, flat, _, _, taps = _window(rank, kernel_size, stride, padding, 1, precision)
    y: Tensor = ops.max_unpool(input, indices, strides, named, flat, precision, taps, sizes)
    return y


max_pool, max_pool1d, max_pool2d, max_pool3d = ranked(_max_pool, None, 1, 2, 3)
avg_pool, avg_pool1d, avg_pool2d, avg_pool3d = ranked(_avg_pool, None, 1, 2, 3)
adaptive_avg_pool, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = ranked(
    _adaptive_avg_pool, None, 1, 2, 3
)
adaptive_max_pool, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = ranked(
    _adaptive_max_pool, None, 1, 2, 3
)
max_unpool, max_unpool1d, max_unpool2d, max_unpool3d = ranked(_max_unpool, None, 1, 2, 3)
