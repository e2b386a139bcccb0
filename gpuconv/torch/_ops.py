"""The `torch.ops.gpuconv` operators and their derivatives.

Each gradient is an operator too, and their gradients are again among these, so derivatives of every
order exist. An operator's trailing arguments are its *options*, which its gradients share.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from gpuconv._api import convolution, gradients, pooling

from . import _results as results
from ._bridge import Gradients, operator

# A schema has no unions: `padding` holds flat (before, after) pairs, unless `named` is not empty.
_GEOMETRY = "int[] stride, str named, int[] padding, int[] dilation, str precision"
_CONV = f"{_GEOMETRY}, int groups, str padding_mode"
_TRANSPOSE = f"{_GEOMETRY}, int groups, int[] output_padding"
_POOL = f"{_GEOMETRY}, int[] kernel_size, bool ceil_mode"
_AVERAGE = f"{_POOL}, bool count_include_pad, int? divisor_override"


def _needed(ctx: Any, *makers: Callable[[], Tensor]) -> Gradients:
    """Compute the gradients of those operands that need one."""
    pairs = zip(makers, ctx.needs_input_grad, strict=False)
    return tuple(make() if needed else None for make, needed in pairs)


def _bias_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    channel = grad.ndim - weight.ndim + 1
    return grad.sum([axis for axis in range(grad.ndim) if axis != channel])


def _conv_backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    return _needed(
        ctx,
        lambda: conv_grad_input(grad, weight, x.shape, *ctx.options),
        lambda: conv_grad_weight(grad, x, weight.shape, *ctx.options),
        lambda: _bias_gradient(grad, weight),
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
        lambda: _bias_gradient(grad, weight),
    )


def _max_backward(ctx: Any, grad: Tensor, x: Tensor) -> Gradients:
    return (max_pool_grad(grad, x, *ctx.options),)


def _at_maxima(values: Tensor, x: Tensor, options: Any) -> Tensor:
    """The cells of `values` that lie where max pooling finds those of `x`."""
    *_, kernel_size, _ = options
    indices, first = max_pool_with_indices(x.detach(), *options)[1], -len(kernel_size)
    return values.flatten(first).gather(-1, indices.flatten(first)).reshape(indices.shape)


def _max_grad_backward(ctx: Any, grad: Tensor, _: Tensor, x: Tensor) -> Gradients:
    """The maxima stay where they are under a small change of `x`, so it gets no gradient."""
    return (_at_maxima(grad, x, ctx.options),)


def _average_backward(ctx: Any, grad: Tensor) -> Gradients:
    return (avg_pool_grad(grad, ctx.shape, *ctx.options),)


def _average_grad_backward(ctx: Any, grad: Tensor) -> Gradients:
    return (avg_pool(grad, *ctx.options),)


def _product_tangent(ctx: Any, apply: Any, first: Tensor, second: Tensor, *bias: Any) -> Any:
    a, b = ctx.saved_tensors
    return apply(first, b, *bias) + apply(a, second, *[None for _ in bias])


def _linear_tangent(ctx: Any, apply: Any, first: Tensor, *_: Any) -> Any:
    return apply(first, *ctx.saved_tensors[1:])


def _max_tangent(ctx: Any, _: Any, x: Tensor) -> Tensor:
    return _at_maxima(x, ctx.saved_tensors[0], ctx.options)


conv = operator(
    "conv",
    "Tensor x, Tensor weight, Tensor? bias",
    _CONV,
    convolution.conv,
    results.conv,
    _conv_backward,
    _product_tangent,
    saved=2,
)
conv_grad_input = operator(
    "conv_grad_input",
    "Tensor grad_output, Tensor weight, SymInt[] input_shape",
    _CONV,
    gradients.conv_grad_input,
    lambda y, weight, shape, _: results.like(y, shape, weight.ndim - 2),
    _grad_input_backward,
    _product_tangent,
    saved=2,
)
conv_grad_weight = operator(
    "conv_grad_weight",
    "Tensor grad_output, Tensor x, SymInt[] weight_shape",
    _CONV,
    gradients.conv_grad_weight,
    lambda y, x, shape, _: x.new_empty(shape),
    _grad_weight_backward,
    _product_tangent,
    saved=2,
)
conv_transpose = operator(
    "conv_transpose",
    "Tensor x, Tensor weight, Tensor? bias",
    _TRANSPOSE,
    convolution.conv_transpose,
    results.conv_transpose,
    _transpose_backward,
    _product_tangent,
    saved=2,
)
max_pool = operator(
    "max_pool",
    "Tensor x",
    _POOL,
    pooling.max_pool,
    results.pool,
    _max_backward,
    _max_tangent,
    saved=1,
)
max_pool_with_indices = operator(
    "max_pool_with_indices",
    "Tensor x",
    _POOL,
    partial(pooling.max_pool, return_indices=True),
    results.pool_with_indices,
    _max_backward,
    lambda *args: (_max_tangent(*args), None),
    saved=1,
    returns="(Tensor, Tensor)",
)
max_pool_grad = operator(
    "max_pool_grad",
    "Tensor grad_output, Tensor x",
    _POOL,
    gradients.max_pool_grad,
    lambda y, x, given: results.like(x, x.shape, len(given["kernel_size"])),
    _max_grad_backward,
    _linear_tangent,
    saved=2,
)
avg_pool = operator(
    "avg_pool",
    "Tensor x",
    _AVERAGE,
    pooling.avg_pool,
    results.pool,
    _average_backward,
    _linear_tangent,
    saved=0,
)
avg_pool_grad = operator(
    "avg_pool_grad",
    "Tensor grad_output, SymInt[] input_shape",
    _AVERAGE,
    gradients.avg_pool_grad,
    lambda y, shape, given: results.like(y, shape, len(given["kernel_size"])),
    _average_grad_backward,
    _linear_tangent,
    saved=0,
)
