"""The convolution and pooling functions of `torch.nn.functional`, computed by gpuconv.

They take CPU or CUDA tensors and are differentiable to any order. Beyond PyTorch's arguments they
take every form of `padding` that `gpuconv.conv` does, `padding_mode` and `precision`.
"""

from typing import Any

import torch
from torch import Tensor

from gpuconv._api.arguments import Padding, PerAxis, is_sequence
from gpuconv._api.ranks import ranked
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.problem import Precision

from . import _ops as ops

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

# `torch.compile` traces this module, so it only puts arguments into the form of the operators'
# schemas. The core checks their values when an operator runs.


def _each(name: str, value: Any, count: int) -> list[Any]:
    entries = list(value) if is_sequence(value) else [value]
    if len(entries) == 1:
        return entries * count
    if len(entries) != count:
        raise ValueError(f"{name}={value!r} has {len(entries)} entries; give one, or {count}")
    return entries


def _geometry(
    rank: int, stride: Any, padding: Any, dilation: Any, precision: Precision
) -> tuple[Any, ...]:
    named = padding if isinstance(padding, str) else ""
    pairs = [] if isinstance(padding, str) else _each("padding", padding, rank)
    flat = [side for pair in pairs for side in _each("a pair of padding", pair, 2)]
    return _each("stride", stride, rank), named, flat, _each("dilation", dilation, rank), precision


def _check(name: str, value: Any, least_axes: int, fractional: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; for arrays, use the functions of gpuconv itself")
    if fractional and not (value.is_floating_point() or value.is_complex()):
        raise TypeError(f"{name} is {value.dtype}; it must be float or complex, as {name}.float()")
    if value.ndim < least_axes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it needs {least_axes} axes")


def _autocast(tensor: Tensor) -> Tensor:
    """PyTorch's rule for convolutions. `register_autocast` would fix the dtype once and for all."""
    kind = tensor.device.type
    eligible = kind != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _operands(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    _check("input", input, rank + 1)
    x = _autocast(input)

    def matching(name: str, tensor: Tensor) -> Tensor:
        _check(name, tensor, 0)
        tensor = _autocast(tensor)
        if tensor.dtype != x.dtype or tensor.device != x.device:
            raise TypeError(
                f"{name} is {tensor.dtype} on {tensor.device} and input is {x.dtype} on "
                f"{x.device}; write {name}.to(input)"
            )
        return tensor

    weight = matching("weight", weight)
    if weight.ndim != rank + 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it needs {rank + 2} axes")
    return [x, weight, None if bias is None else matching("bias", bias)]


def _window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, precision: Precision
) -> tuple[Any, ...]:
    taps = _each("kernel_size", kernel_size, rank)
    default = stride is None or (is_sequence(stride) and len(stride) == 0)
    return *_geometry(rank, taps if default else stride, padding, dilation, precision), taps


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "full",
) -> Tensor:
    """Cross-correlate `input` with a bank of filters.

    Parameters
    ----------
    input : Tensor
        ``(*batch, C, *spatial)``. The result is channels-last in memory if this is.
    weight, bias : Tensor
        ``(K, C / groups, *taps)`` and ``(K,)``, with the dtype and device of `input`.
    stride, padding, dilation, groups, padding_mode, precision
        As in `gpuconv.conv`. `precision` holds for the gradients too.

    Examples
    --------
    >>> weight = torch.tensor([[[1.0, 10]]], requires_grad=True)
    >>> y = conv1d(torch.tensor([[1.0, 2, 3]]), weight, padding="causal")
    >>> y.sum().backward()
    >>> y.tolist(), weight.grad.tolist()
    ([[10.0, 21.0, 32.0]], [[[3.0, 6.0]]])
    """
    geometry = _geometry(rank, stride, padding, dilation, precision)
    y: Tensor = ops.conv(*_operands(rank, input, weight, bias), *geometry, groups, padding_mode)
    return y


def _conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    precision: Precision = "full",
) -> Tensor:
    """Apply the transpose of a convolution.

    Parameters
    ----------
    input : Tensor
        ``(*batch, C, *spatial)``. The result is channels-last in memory if this is.
    weight, bias : Tensor
        ``(C, K / groups, *taps)`` and ``(K,)``, with the dtype and device of `input`.
    stride, padding, output_padding, groups, dilation, precision
        As in `gpuconv.conv_transpose`.

    Examples
    --------
    >>> conv_transpose1d(torch.tensor([[1.0, 2]]), torch.tensor([[[1.0, 10]]]), stride=2)
    tensor([[ 1., 10.,  2., 20.]])
    """
    geometry = _geometry(rank, stride, padding, dilation, precision)
    extras = _each("output_padding", output_padding, rank)
    y: Tensor = ops.conv_transpose(*_operands(rank, input, weight, bias), *geometry, groups, extras)
    return y


def _max_pool(
    rank: int,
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
        As in `gpuconv.max_pool`. The indices suit `torch.nn.functional.max_unpool2d` and its kin.

    Examples
    --------
    >>> max_pool1d(torch.tensor([[1.0, 5, 4, 2]]), 2, return_indices=True)
    (tensor([[5., 4.]]), tensor([[1, 2]]))
    """
    _check("input", input, rank, fractional=False)
    operator = ops.max_pool_with_indices if return_indices else ops.max_pool
    window = _window(rank, kernel_size, stride, padding, dilation, precision)
    return operator(input, *window, ceil_mode)


def _avg_pool(
    rank: int,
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
    _check("input", input, rank)
    window = _window(rank, kernel_size, stride, padding, dilation, precision)
    y: Tensor = ops.avg_pool(input, *window, ceil_mode, count_include_pad, divisor_override)
    return y


conv1d, conv2d, conv3d = ranked(_conv, 1, 2, 3)
conv_transpose1d, conv_transpose2d, conv_transpose3d = ranked(_conv_transpose, 1, 2, 3)
max_pool1d, max_pool2d, max_pool3d = ranked(_max_pool, 1, 2, 3)
avg_pool1d, avg_pool2d, avg_pool3d = ranked(_avg_pool, 1, 2, 3)
