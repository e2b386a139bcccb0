"""A core function as a PyTorch operator: torch allocates the result and the core fills it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from gpuconv._cuda import runtime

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


@dataclass(frozen=True)
class _Constants:
    """The arguments that are not tensors, in a box that `torch.func` does not open."""

    values: tuple[Any, ...]


def operator(
    name: str,
    operands: str,
    options: str,
    function: Callable[..., Any],
    allocate: Callable[..., Any],
    backward: Callable[..., Gradients],
    tangent: Callable[..., Any],
    *,
    saved: int,
    returns: str = "Tensor",
) -> Callable[..., Any]:
    """Register ``torch.ops.gpuconv.<name>``, and return a function that calls it.

    Parameters
    ----------
    operands, options
        Schemas of the arguments that `function` takes by position, tensors first, and by keyword.
    allocate
        Makes the result from the operands and the keywords.
    backward
        Takes autograd's context, the result's gradient, and the first `saved` tensors.
    tangent
        Takes the context, this operator as a function of tensors alone, and their tangents.
    """
    count, tensors = len(operands.split(",")), operands.count("Tensor")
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

    definition = torch.library.custom_op(
        f"gpuconv::{name}",
        run,
        mutates_args=(),
        device_types=("cpu", "cuda"),
        schema=f"({operands}, {options}) -> {returns}",
        # Scratch comes from CuPy's pool, which a replayed CUDA graph would not own.
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    definition.register_fake(lambda *args: allocate(*args[:count], keywords(args)))
    definition.register_autograd(differentiate, setup_context=remember)
    registered = getattr(torch.ops.gpuconv, name).default

    # A registered gradient serves neither `torch.func` nor forward mode, which would silently give
    # zeros. A `Function` with a `jvp` serves both.
    class Differentiable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            return registered(*args[:-1], *args[-1].values)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.constants = inputs[-1].values
            ctx.save_for_forward(*inputs[:saved])
            remember(ctx, (*inputs[:-1], *ctx.constants), output)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Gradients:
            return differentiate(ctx, *grads)[: tensors + 1]

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            return tangent(ctx, lambda *given: call(*given, *ctx.constants), *tangents[:-1])

    Differentiable.__name__ = Differentiable.__qualname__ = f"gpuconv_{name}"
    vars(Differentiable.forward)["__signature__"] = inspect.signature(
        Differentiable.forward
    )  # Read on every call.

    def call(*args: Any) -> Any:
        return Differentiable.apply(*args[:tensors], _Constants(args[tensors:]))  # type: ignore[no-untyped-call]

    call.__name__ = call.__qualname__ = name
    # The compiler's front end cannot trace a `jvp`. Its back end traces through to the operator.
    torch.compiler.allow_in_graph(call)  # type: ignore[no-untyped-call]
    return call
