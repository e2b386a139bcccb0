"""A core function as a PyTorch operator: torch allocates the result and the core fills it.

The operator carries its own derivatives and `vmap` rule, so it behaves alike whether it is called
through `gpuconv.torch`, from an exported program, or by name.
"""

# mypy: allow-untyped-calls

import inspect
from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._bridge import fill

Gradients = tuple[Tensor | None, ...]
Options = Any
"""A named tuple of an operator's trailing arguments, which its gradients share."""

_LIBRARY = torch.library.Library("gpuconv", "DEF")


@dataclass(frozen=True)
class _NonTensors:
    """The arguments that are not tensors, in a box that `torch.func` does not open."""

    shapes: tuple[Any, ...]
    options: Options


def _keywords(options: Options) -> dict[str, Any]:
    """The options as the core takes them. A schema has no unions, so some are spelt otherwise."""
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in options._asdict().items()
    }
    if "padding" in given:
        flat = given["padding"]
        given["padding"] = given.pop("named") or tuple(zip(flat[::2], flat[1::2], strict=True))
    if "," in given.get("padding_mode", ""):
        given["padding_mode"] = tuple(given["padding_mode"].split(","))
    return given


def operator(
    name: str,
    operands: str,
    options: str,
    function: Callable[..., Any],
    *,
    allocate: Callable[..., Any],
    save: Callable[[Sequence[Any], Any], Sequence[Tensor]],
    backward: Callable[..., Gradients],
    tangent: Callable[..., Any],
    vmap: Callable[..., tuple[Any, Any]],
    returns: str = "Tensor",
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Register and return ``torch.ops.gpuconv.<name>``.

    Parameters
    ----------
    operands, options
        Schemas of the arguments that `function` takes by position, tensors first, and by keyword.
    allocate
        Makes the result from the operands and the keywords.
    save
        Picks, from the tensors and the result, those that the derivatives need.
    backward
        Takes autograd's context, the result's gradient, and the saved tensors. The context has the
        first operand's `shape`, and the `options`.
    tangent
        Takes the context, this operator as a function of tensors alone, the tensors' tangents
        (None where there is none), and the saved tensors.
    vmap
        A rule of `_vmap`.
    """
    count = len(operands.split(","))  # Of the arguments that come before the options.
    tensors = operands.count("Tensor")
    fields = [option.split()[-1] for option in options.split(",")]
    as_options: Any = namedtuple("Options", fields)  # type: ignore[misc]
    _LIBRARY.define(
        f"{name}({operands}, {options}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag, *tags)
    )
    registered = getattr(torch.ops.gpuconv, name).default

    def describe(*args: Any) -> Any:
        return allocate(*args[:count], _keywords(as_options(*args[count:])))

    def run(*args: Any) -> Any:
        given = _keywords(as_options(*args[count:]))
        result = allocate(*args[:count], given)
        fill(partial(function, **given), args[:count], result)
        return result

    def call(others: _NonTensors, *given: Tensor | None) -> Any:
        return registered(*given, *others.shapes, *others.options)

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return call(args[-1], *args[:-1])

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            saved = save(inputs[:-1], output)
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
            ctx.set_materialize_grads(False)  # Zeros would cost time, and turn Inf into NaN.
            ctx.shape, ctx.others, ctx.options = inputs[0].shape, inputs[-1], inputs[-1].options

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Gradients:
            found = () if grads[0] is None else backward(ctx, grads[0], *ctx.saved_tensors)
            return (*found, *[None] * (tensors + 1 - len(found)))

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            # PyTorch turns forward mode off in here, which would drop an outer `jvp`'s tangents.
            with forward_ad._set_fwd_grad_enabled(True):
                saved = [forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
                return tangent(ctx, partial(call, ctx.others), tangents[:-1], *saved)

        @staticmethod
        def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
            mapped = list(zip(args[:-1], in_dims[:-1], strict=True))
            return vmap(registered, info.batch_size, mapped, args[-1].shapes, args[-1].options)

    node: Any = type(f"gpuconv_{name}", (Differentiable,), {})  # The name that `grad_fn` shows.
    # `apply` reads the signature on every call.
    vars(Differentiable.forward)["__signature__"] = inspect.signature(Differentiable.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def differentiate(*args: Any) -> Any:
        others = _NonTensors(args[tensors:count], as_options(*args[count:]))
        return node.apply(*args[:tensors], others)

    torch.library.register_kernel(registered, ("cpu", "cuda"), run, lib=_LIBRARY)
    torch.library.register_fake(registered, describe, lib=_LIBRARY)
    # `register_autograd` knows neither `torch.func` nor forward mode, whose tangents it drops.
    # A `Function` knows both, if it is entered before the transforms of `torch.func` are.
    for key in ("FuncTorchDynamicLayerFrontMode", "Autograd"):
        _LIBRARY.impl(name, differentiate, key)
    return registered


def linear(ctx: Any, apply: Any, tangents: Sequence[Any], *saved: Tensor) -> Any:
    """The tangent of an operator that is linear in its first tensor, and saves the others."""
    return apply(tangents[0], *saved)
