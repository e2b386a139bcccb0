"""The exact adjoints of convolution and pooling. `geometry.Axis` derives their index maps."""

from collections.abc import Sequence
from typing import Any, Unpack

from . import describe
from .arguments import Common, Padding, PaddingModes, PerAxis
from .dispatch import Invocation
from .operations import operations


def _conv_grad_input(
    rank: int | None,
    grad_output: Any,
    weight: Any,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingModes = "zeros",
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `conv` with respect to `x`: its adjoint, which conjugates `weight`.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    input_shape : sequence of int
        All of ``x.shape``, which the result has.
    weight, stride, padding, dilation, groups, padding_mode
        As in the forward call. The ``1d``, ``2d`` and ``3d`` forms take one bare filter too.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> conv_grad_input([[1, 2, 3, 4]], [[[1, 10]]], (1, 4), padding="same")
    array([[ 1, 12, 23, 34]])
    """
    options = rank, input_shape, stride, padding, dilation, groups, padding_mode
    names, arrays = ("grad_output", "weight"), (grad_output, weight)
    return Invocation(describe.conv_grad_input, names, arrays, options, common)


def _conv_grad_weight(
    rank: int | None,
    grad_output: Any,
    x: Any,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingModes = "zeros",
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `conv` with respect to `weight`, summed over the batch. It conjugates `x`.

    The gradient of the bias is `grad_output` summed over every axis but its channels.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    weight_shape : sequence of int
        ``(K, C / groups, *taps)``, which the result has. The ``1d``, ``2d`` and ``3d`` forms
        also take ``taps``, for one bare filter, whose gradient is summed over every plane.
    x, stride, padding, dilation, groups, padding_mode
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> conv_grad_weight([[1, 10]], [[1, 2, 3]], (1, 1, 2))
    array([[[21, 32]]])
    """
    options = rank, weight_shape, stride, padding, dilation, groups, padding_mode
    names, arrays = ("grad_output", "x"), (grad_output, x)
    return Invocation(describe.conv_grad_weight, names, arrays, options, common)


def _max_pool_grad(
    rank: int | None,
    grad_output: Any,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    padding_mode: PaddingModes = "zeros",
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `max_pool`: each window's gradient goes to its first largest cell.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    x, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> max_pool_grad([1.0, 10, 100], [4.0, 4, 4, 1], (2,), stride=1)
    array([  1.,  10., 100.,   0.])
    """
    options = rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    names, arrays = ("grad_output", "x"), (grad_output, x)
    return Invocation(describe.max_pool_grad, names, arrays, options, common)


def _avg_pool_grad(
    rank: int | None,
    grad_output: Any,
    input_shape: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
    padding_mode: PaddingModes = "zeros",
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `avg_pool`: each window shares its gradient among its cells.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    input_shape : sequence of int
        All of ``x.shape``, which the result has.
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
        As in the forward call.
    padding_mode
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> avg_pool_grad([2.0, 4], (3,), (2,), stride=1)
    array([1., 3., 2.])
    """
    window = rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    options = input_shape, (count_include_pad, divisor_override), *window
    return Invocation(describe.avg_pool_grad, ("grad_output",), (grad_output,), options, common)


conv_grad_input, conv_grad_input1d, conv_grad_input2d, conv_grad_input3d = operations(
    _conv_grad_input, None, 1, 2, 3
)
conv_grad_weight, conv_grad_weight1d, conv_grad_weight2d, conv_grad_weight3d = operations(
    _conv_grad_weight, None, 1, 2, 3
)
max_pool_grad, max_pool_grad1d, max_pool_grad2d, max_pool_grad3d = operations(
    _max_pool_grad, None, 1, 2, 3
)
avg_pool_grad, avg_pool_grad1d, avg_pool_grad2d, avg_pool_grad3d = operations(
    _avg_pool_grad, None, 1, 2, 3
)
