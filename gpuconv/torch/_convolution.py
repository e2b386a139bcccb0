"""Convolution and transposed convolution of tensors."""

import torch
from torch import Tensor

from gpuconv._api.arguments import Padding, PaddingModes, PerAxis
from gpuconv._api.ranks import ranked
from gpuconv._core.problem import Precision

from . import _convolution_ops as ops
from ._arguments import check, each, fx_leaf, geometry


def _autocast(tensor: Tensor) -> Tensor:
    """PyTorch's rule for convolutions. `register_autocast` would fix the dtype once and for all."""
    kind = tensor.device.type
    eligible = kind != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _rank_of(weight: Tensor) -> int:
    check("weight", weight, 3)
    return weight.ndim - 2


def _operands(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    check("input", input, rank + 1)
    x = _autocast(input)

    def matching(name: str, tensor: Tensor) -> Tensor:
        check(name, tensor, 0)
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


@fx_leaf
def _conv(
    rank: int | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingModes = "zeros",
    precision: Precision = "full",
) -> Tensor:
    """Cross-correlate `input` with a bank of filters.

    Parameters
    ----------
    input : Tensor
        ``(*batch, C, *spatial)``. The result is channels-last in memory if this is.
    weight, bias : Tensor
        ``(K, C / groups, *taps)`` and ``(K,)``, with the dtype and device of `input`.
        Without ``1d``, ``2d`` or ``3d``, `weight` sets the number of spatial axes, 1 to 6.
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
    rank = rank or _rank_of(weight)
    steps = geometry(rank, stride, padding, dilation, precision)
    modes = padding_mode if isinstance(padding_mode, str) else ",".join(padding_mode)
    y: Tensor = ops.conv(*_operands(rank, input, weight, bias), *steps, groups, modes)
    return y


@fx_leaf
def _conv_transpose(
    rank: int | None,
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
        Without ``1d``, ``2d`` or ``3d``, `weight` sets the number of spatial axes, 1 to 6.
    stride, padding, output_padding, groups, dilation, precision
        As in `gpuconv.conv_transpose`.

    Examples
    --------
    >>> conv_transpose1d(torch.tensor([[1.0, 2]]), torch.tensor([[[1.0, 10]]]), stride=2)
    tensor([[ 1., 10.,  2., 20.]])
    """
    rank = rank or _rank_of(weight)
    steps = geometry(rank, stride, padding, dilation, precision)
    extras = each("output_padding", output_padding, rank)
    y: Tensor = ops.conv_transpose(*_operands(rank, input, weight, bias), *steps, groups, extras)
    return y


conv, conv1d, conv2d, conv3d = ranked(_conv, None, 1, 2, 3)
conv_transpose, conv_transpose1d, conv_transpose2d, conv_transpose3d = ranked(
    _conv_transpose, None, 1, 2, 3
)
