"""The convolution operators of `torch.ops.gpuconv`, and their derivatives.

Each gradient is an operator too, and their gradients are again among these, so derivatives of every
order exist.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

import gpuconv

from . import _results as results
from ._arguments import GEOMETRY
from ._operator import Gradients, operator
from ._vmap import into_batch_or_channels

_CONV = f"{GEOMETRY}, SymInt groups, str padding_mode"
_TRANSPOSE = f"{GEOMETRY}, SymInt groups, SymInt[] output_padding"


def _needed(ctx: Any, *makers: Callable[[], Tensor]) -> Gradients:
    """Compute the gradients of those operands that need one."""
    pairs = zip(makers, ctx.needs_input_grad, strict=False)
    return tuple(make() if needed else None for make, needed in pairs)


def _bias_gradient(ctx: Any, grad: Tensor) -> Tensor:
    rank = len(ctx.options.stride)
    channel = grad.ndim - rank - 1
    if ctx.options.precision != "reproducible":
        return grad.sum([axis for axis in range(grad.ndim) if axis != channel])
    # PyTorch's order of summation depends on the device. A bias is a weight on a plane of ones.
    ones = grad.new_ones(()).expand(*grad.shape[:channel], 1, *grad.shape[channel + 1 :])
    unit = [1] * rank
    options = unit, "", [0, 0] * rank, unit, "reproducible", 1, "zeros"
    summed: Tensor = conv_grad_weight(grad, ones, [grad.shape[channel], 1, *unit], *options)
    return summed.flatten()


def _conv_backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    return _needed(
        ctx,
        lambda: conv_grad_input(grad, weight, x.shape, *ctx.options),
        lambda: conv_grad_weight(grad, x, weight.shape, *ctx.options),
        lambda: _bias_gradient(ctx, grad),
    )


def _grad_input_backward(ctx: Any, grad: Tensor, y: Tensor, weight: Tensor) -> Gradients:
    return _needed(
        ctx,
        lambda: conv(grad, weight, None, *ctx.options),
        lambda: conv_grad_weight(y, grad, weight.shape, *ctx.options),
    )


def _grad_weight_backward(ctx: Any, grad: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return _needed(
        ctx,
        lambda: conv(x, grad, None, *ctx.options),
        lambda: conv_grad_input(y, grad, x.shape, *ctx.options),
    )


def _transpose_backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    stride, named, flat, dilation, precision, groups, extras = ctx.options
    if not named:  # Output padding takes back some of the cells that the far padding removes.
        flat = list(flat)
        flat[1::2] = [after - extra for after, extra in zip(flat[1::2], extras, strict=True)]
    options = stride, named, flat, dilation, precision, groups, "zeros"
    return _needed(
        ctx,
        lambda: conv(grad, weight.conj(), None, *options),
        lambda: conv_grad_weight(x, grad, weight.shape, *options).conj_physical(),
        lambda: _bias_gradient(ctx, grad),
    )


def _product_rule(ctx: Any, apply: Any, tangents: Sequence[Any], a: Tensor, b: Tensor) -> Any:
    """The tangent of ``apply(a, b)``, which is linear in each, plus that of any bias."""
    of_a, of_b, *of_bias = tangents
    no_bias = [None] * len(of_bias)
    if of_a is None and of_b is None:  # Zeros for both: zero times an infinite cell would be NaN.
        return apply(a.new_zeros(a.shape), b.new_zeros(b.shape), *of_bias)
    if of_a is None:
        return apply(a, of_b, *of_bias)
    if of_b is None:
        return apply(of_a, b, *of_bias)
    return apply(of_a, b, *of_bias) + apply(a, of_b, *no_bias)


_product = partial(operator, save=lambda tensors, _: tensors[:2], tangent=_product_rule)

conv = _product(
    "conv",
    "Tensor x, Tensor weight, Tensor? bias",
    _CONV,
    gpuconv.conv,
    allocate=results.conv,
    backward=_conv_backward,
    vmap=partial(into_batch_or_channels, x_at=0),
)
conv_grad_input = _product(
    "conv_grad_input",
    "Tensor grad_output, Tensor weight, SymInt[] input_shape",
    _CONV,
    gpuconv.conv_grad_input,
    allocate=lambda y, weight, shape, _: results.like(y, shape, weight.ndim - 2),
    backward=_grad_input_backward,
    vmap=into_batch_or_channels,
)
conv_grad_weight = _product(
    "conv_grad_weight",
    "Tensor grad_output, Tensor x, SymInt[] weight_shape",
    _CONV,
    gpuconv.conv_grad_weight,
    allocate=lambda y, x, shape, _: x.new_empty(shape),
    backward=_grad_weight_backward,
    vmap=partial(into_batch_or_channels, second="planes", x_at=1),
)
conv_transpose = _product(
    "conv_transpose",
    "Tensor x, Tensor weight, Tensor? bias",
    _TRANSPOSE,
    gpuconv.conv_transpose,
    allocate=results.conv_transpose,
    backward=_transpose_backward,
    vmap=into_batch_or_channels,
)
