"""The pooling operators of `torch.ops.gpuconv`, and their derivatives.

An average and its gradient are each other's transpose. So are picking the cells at some indices,
which is what max pooling does to a tangent, and the gradient of max pooling.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tag, Tensor

import gpuconv
from gpuconv._api import indexed

from . import _results as results
from ._arguments import GEOMETRY
from ._operator import Gradients, Options, linear, operator
from ._vmap import into_batch

_WINDOW = f"{GEOMETRY}, SymInt[] kernel_size, bool ceil_mode"
_DIVISOR = "bool count_include_pad, SymInt? divisor_override"
_ADAPTIVE = "SymInt[] output_size, str precision"
_UNPOOL = "SymInt[] stride, str named, SymInt[] padding, str precision, SymInt[] kernel_size"

_pooling = partial(operator, vmap=into_batch)


def _rank(options: Options) -> int:
    return len(options[0])  # A stride or an output size.


def _like_input(grad: Tensor, *operands: Any) -> Tensor:
    """The result of a gradient, whose last operand is the input's shape."""
    *_, shape, given = operands
    return results.like(grad, shape, len(given.get("kernel_size") or given["output_size"]))


def _pick(values: Tensor, indices: Tensor, options: Options) -> Tensor:
    """The cells of each plane of `values` at these flat indices."""

    def flat(tensor: Tensor) -> Tensor:  # The `vmap` behind `vectorize=True` has no `flatten`.
        first = -_rank(options)
        return tensor.reshape(*tensor.shape[:first], prod(tensor.shape[first:]))

    return flat(values).gather(-1, flat(indices)).reshape(indices.shape)


def _average(name: str, options: str, allocate: Callable[..., Any]) -> Any:
    """Register an average and its gradient, and return the first."""
    forward: Any = _pooling(
        name,
        "Tensor x",
        options,
        getattr(gpuconv, name),
        allocate=allocate,
        save=lambda *_: (),
        backward=lambda ctx, grad: (gradient(grad, ctx.shape, *ctx.options),),
        tangent=linear,
    )
    gradient: Any = _pooling(
        f"{name}_grad",
        "Tensor grad_output, SymInt[] input_shape",
        options,
        getattr(gpuconv, f"{name}_grad"),
        allocate=_like_input,
        save=lambda *_: (),
        backward=lambda ctx, grad: (forward(grad, *ctx.options),),
        tangent=linear,
    )
    return forward


def _maximum(
    name: str, options: str, allocate: Callable[..., Any], from_indices: Callable[..., Any]
) -> tuple[Any, Any]:
    """Register a maximum without and with its indices, and its gradient. Return the first two."""

    def backward(ctx: Any, grad: Tensor, indices: Tensor) -> Gradients:
        return (gradient(grad, indices, ctx.shape, *ctx.options),)

    def tangent(ctx: Any, _: Any, tangents: Sequence[Any], indices: Tensor) -> Any:
        return _pick(tangents[0], indices, ctx.options), None

    def locate(ctx: Any, x: Tensor) -> Any:
        return with_indices(x.detach(), *ctx.options)[1]

    with_indices: Any = _pooling(
        f"{name}_with_indices",
        "Tensor x",
        options,
        partial(getattr(gpuconv, name), return_indices=True),
        allocate=lambda *args: results.with_indices(allocate(*args)),
        save=lambda _, result: result[1:],
        backward=backward,
        tangent=tangent,
        returns="(Tensor, Tensor)",
    )
    # For calls that expect no derivative. If one is asked for after all, it finds the indices then.
    plain = _pooling(
        name,
        "Tensor x",
        options,
        getattr(gpuconv, name),
        allocate=allocate,
        save=lambda tensors, _: tensors,
        backward=lambda ctx, grad, x: backward(ctx, grad, locate(ctx, x)),
        tangent=lambda ctx, _, tangents, x: _pick(tangents[0], locate(ctx, x), ctx.options),
    )
    gradient: Any = _pooling(
        f"{name}_grad",
        "Tensor grad_output, Tensor indices, SymInt[] input_shape",
        options,
        from_indices,
        allocate=_like_input,
        save=lambda tensors, _: tensors[1:],
        backward=lambda ctx, grad, indices: (_pick(grad, indices, ctx.options),),
        tangent=linear,
    )
    return plain, with_indices


avg_pool = _average("avg_pool", f"{_WINDOW}, {_DIVISOR}", results.pool)
adaptive_avg_pool = _average("adaptive_avg_pool", _ADAPTIVE, results.adaptive_pool)
max_pool, max_pool_with_indices = _maximum(
    "max_pool", _WINDOW, results.pool, indexed.max_pool_grad_from_indices
)
adaptive_max_pool, adaptive_max_pool_with_indices = _maximum(
    "adaptive_max_pool",
    _ADAPTIVE,
    results.adaptive_pool,
    indexed.adaptive_max_pool_grad_from_indices,
)


def _unpool(x: Any, indices: Any, output_size: Sequence[int], **options: Any) -> Any:
    return gpuconv.max_unpool(x, indices, output_size=output_size or None, **options)


def _unpool_backward(ctx: Any, grad: Tensor, indices: Tensor) -> Gradients:
    *window, _output_size = ctx.options
    return (max_unpool_grad(grad, indices, *window),)


def _unpool_grad_backward(ctx: Any, grad: Tensor, indices: Tensor) -> Gradients:
    return (max_unpool(grad, indices, *ctx.options, ctx.shape[-_rank(ctx.options) :]),)


_unpooling = partial(_pooling, save=lambda tensors, _: tensors[1:], tangent=linear)
max_unpool = _unpooling(
    "max_unpool",
    "Tensor x, Tensor indices",
    f"{_UNPOOL}, SymInt[] output_size",
    _unpool,
    allocate=results.unpool,
    backward=_unpool_backward,
    tags=[Tag.cudagraph_unsafe],  # A graph could not wait for the check of the indices.
)
max_unpool_grad = _unpooling(
    "max_unpool_grad",
    "Tensor grad_output, Tensor indices",
    _UNPOOL,
    indexed.max_unpool_grad_unchecked,  # The forward pass has checked.
    allocate=lambda y, indices, given: results.like(y, indices.shape, len(given["kernel_size"])),
    backward=_unpool_grad_backward,
)
