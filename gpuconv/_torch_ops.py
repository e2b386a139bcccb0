"""The `torch.ops.gpuconv` operators: results that torch allocates and the core fills.

Each gradient is an operator too, and their gradients are again among these, so derivatives of every
order exist. An operator's trailing arguments are its *options*, which its gradients share.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from . import _torch_results as results
from . import convolution, gradients, pooling
from .cuda import runtime

# A schema has no unions: `padding` holds flat (before, after) pairs, unless `named` is not empty.
_GEOMETRY = "int[] stride, str named, int[] padding, int[] dilation, str precision"
_CONV = f"{_GEOMETRY}, int groups, str padding_mode"
_TRANSPOSE = f"{_GEOMETRY}, int groups, int[] output_padding"
_POOL = f"{_GEOMETRY}, int[] kernel_size, bool ceil_mode"
_AVERAGE = f"{_POOL}, bool count_include_pad, int? divisor_override"

Gradients = tuple[Tensor | None, ...]


def _array(value: Any) -> Any:
    """A tensor as a NumPy or CuPy view of its memory. Other values pass through."""
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach().resolve_conj().resolve_neg()
    if tensor.is_cuda:
        # A bare capsule orders no streams, and need not: `_fill` has put CuPy on torch's.
        return runtime.require().cupy.from_dlpack(to_dlpack(tensor))
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes  # NumPy has no bfloat16 of its own.

        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _fill(function: Callable[..., Any], operands: Sequence[Any], result: Any) -> None:
    """Run a core function into one tensor, or into a pair of maxima and indices."""
    out, indices = result if isinstance(result, tuple) else (result, None)

    def run() -> None:
        found = function(*map(_array, operands), out=_array(out), device=out.device.type)
        if indices is not None:
            _array(indices)[...] = found[1]

    if not out.is_cuda:
        return run()
    gpu, stream = runtime.require(), torch.cuda.current_stream(out.device)
    with gpu.on_device(out.device.index), gpu.cupy.cuda.Stream.from_external(stream):
        return run()


def _operator(
    name: str,
    operands: str,
    options: str,
    function: Callable[..., Any],
    allocate: Callable[..., Any],
    backward: Callable[..., Gradients],
    *,
    saved: int,
    returns: str = "Tensor",
) -> Any:
    """Register a function of the core.

    `allocate` takes the operands and the function's keywords. `backward` takes autograd's context,
    the result's gradient, and the first `saved` operands.
    """
    count = len(operands.split(","))
    names = [option.split()[-1] for option in options.split(",")]

    def keywords(args: Sequence[Any]) -> dict[str, Any]:
        values = (tuple(value) if isinstance(value, list) else value for value in args[count:])
        given = dict(zip(names, values, strict=True))
        flat = given["padding"]
        given["padding"] = given.pop("named") or tuple(zip(flat[::2], flat[1::2], strict=True))
        return given

    def run(*args: Any) -> Any:
        given = keywords(args)
        result = allocate(*args[:count], given)
        _fill(partial(function, **given), args[:count], result)
        return result

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:saved])
        ctx.shape, ctx.options = inputs[0].shape, inputs[count:]

    def differentiate(ctx: Any, grad: Tensor, *_: Any) -> Gradients:
        found = backward(ctx, grad, *ctx.saved_tensors)
        return (*found, *[None] * (count + len(names) - len(found)))

    operator = torch.library.custom_op(
        f"gpuconv::{name}",
        run,
        mutates_args=(),
        device_types=("cpu", "cuda"),
        schema=f"({operands}, {options}) -> {returns}",
        # Scratch comes from CuPy's pool, which a replayed CUDA graph would not own.
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    operator.register_fake(lambda *args: allocate(*args[:count], keywords(args)))
    operator.register_autograd(differentiate, setup_context=remember)
    return getattr(torch.ops.gpuconv, name).default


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


def _max_grad_backward(ctx: Any, grad: Tensor, _: Tensor, x: Tensor) -> Gradients:
    """The maxima stay where they are under a small change of `x`, so it gets no gradient."""
    *_, kernel_size, _ = ctx.options
    indices, first = max_pool_with_indices(x, *ctx.options)[1], -len(kernel_size)
    return (grad.flatten(first).gather(-1, indices.flatten(first)).reshape(indices.shape),)


def _average_backward(ctx: Any, grad: Tensor) -> Gradients:
    return (avg_pool_grad(grad, ctx.shape, *ctx.options),)


def _average_grad_backward(ctx: Any, grad: Tensor) -> Gradients:
    return (avg_pool(grad, *ctx.options),)


conv = _operator(
    "conv",
    "Tensor x, Tensor weight, Tensor? bias",
    _CONV,
    convolution.conv,
    results.conv,
    _conv_backward,
    saved=2,
)
conv_grad_input = _operator(
    "conv_grad_input",
    "Tensor grad_output, Tensor weight, SymInt[] input_shape",
    _CONV,
    gradients.conv_grad_input,
    lambda y, weight, shape, _: results.like(y, shape, weight.ndim - 2),
    _grad_input_backward,
    saved=2,
)
conv_grad_weight = _operator(
    "conv_grad_weight",
    "Tensor grad_output, Tensor x, SymInt[] weight_shape",
    _CONV,
    gradients.conv_grad_weight,
    lambda y, x, shape, _: x.new_empty(shape),
    _grad_weight_backward,
    saved=2,
)
conv_transpose = _operator(
    "conv_transpose",
    "Tensor x, Tensor weight, Tensor? bias",
    _TRANSPOSE,
    convolution.conv_transpose,
    results.conv_transpose,
    _transpose_backward,
    saved=2,
)
max_pool = _operator(
    "max_pool", "Tensor x", _POOL, pooling.max_pool, results.pool, _max_backward, saved=1
)
max_pool_with_indices = _operator(
    "max_pool_with_indices",
    "Tensor x",
    _POOL,
    partial(pooling.max_pool, return_indices=True),
    results.pool_with_indices,
    _max_backward,
    saved=1,
    returns="(Tensor, Tensor)",
)
max_pool_grad = _operator(
    "max_pool_grad",
    "Tensor grad_output, Tensor x",
    _POOL,
    gradients.max_pool_grad,
    lambda y, x, given: results.like(x, x.shape, len(given["kernel_size"])),
    _max_grad_backward,
    saved=2,
)
avg_pool = _operator(
    "avg_pool",
    "Tensor x",
    _AVERAGE,
    pooling.avg_pool,
    results.pool,
    _average_backward,
    saved=0,
)
avg_pool_grad = _operator(
    "avg_pool_grad",
    "Tensor grad_output, SymInt[] input_shape",
    _AVERAGE,
    gradients.avg_pool_grad,
    lambda y, shape, given: results.like(y, shape, len(given["kernel_size"])),
    _average_grad_backward,
    saved=0,
)
