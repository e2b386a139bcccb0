"""`enabled` and `disabled`: which library runs the convolution and pooling calls of a model."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gpuconv._api.arguments import one_of
from gpuconv._core.problem import Precision

from . import _convolution, _pooling

Function = Callable[..., Any]

_CURE = (
    "To leave a layer to PyTorch, call it under `with gpuconv.torch.disabled():`, or write "
    "`layer.forward = gpuconv.torch.disabled()(layer.forward)`"
)
_WORDS = ("conv1d", "conv2d", "conv3d", "conv_", "convolution", "pool")
"""A function with one of these in its name is never left to PyTorch unasked."""


def _convolution_of_any_kind(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *_cudnn_flags: bool,
    precision: Precision,
) -> Tensor:
    shared = input, weight, bias, stride, padding
    if transposed:
        return _convolution.conv_transpose(
            *shared, output_padding, groups, dilation, precision=precision
        )
    return _convolution.conv(*shared, dilation, groups, precision=precision)


def _with_indices(ours: Function, before_flag: int, *args: Any, **kwargs: Any) -> Any:
    """For PyTorch's forms that give indices whatever their `return_indices` says."""
    return ours(*args[:before_flag], **{**kwargs, "return_indices": True})


def _replacements() -> dict[Any, tuple[Function, int | None]]:
    """Our function, and its rank, for each of PyTorch's. Exported programs call `aten`."""
    table: dict[Any, tuple[Function, int | None]] = {}
    aten = torch.ops.aten

    def add(name: str, ours: Function, rank: int | None, *spaces: Any) -> None:
        for space in spaces or (functional, torch, aten):
            if hasattr(space, name):
                table[getattr(space, name)] = ours, rank

    for rank in (1, 2, 3):
        for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
            add(name, getattr(_convolution, name), rank)
        for kind in ("avg_pool", "max_pool", "adaptive_avg_pool"):
            add(f"{kind}{rank}d", getattr(_pooling, f"{kind}{rank}d"), rank)
        average, maxima, adaptive, unpool = (
            getattr(_pooling, f"{kind}{rank}d")
            for kind in ("adaptive_avg_pool", "max_pool", "adaptive_max_pool", "max_unpool")
        )
        add(f"_adaptive_avg_pool{rank}d", average, rank)
        add(f"max_pool{rank}d_with_indices", partial(_with_indices, maxima, 6), rank)
        add(f"adaptive_max_pool{rank}d_with_indices", partial(_with_indices, adaptive, 2), rank)
        # Below `functional`, this always gives indices, and unpooling is not told its windows.
        add(f"adaptive_max_pool{rank}d", partial(_with_indices, adaptive, 2), rank, torch, aten)
        add(f"adaptive_max_pool{rank}d", adaptive, rank, functional)
        add(f"max_unpool{rank}d", unpool, rank, functional)
    for name in ("convolution", "_convolution"):
        add(name, _convolution_of_any_kind, None)
    return table


def _body(function: Any) -> Function:
    """A function of PyTorch's without its first step, which hands the whole call to a mode.

    A mode is off while it handles a call, so it would miss the calls that the function makes.
    `torch.overrides.redispatch_function` does the same, but is newer than PyTorch 2.11.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**function.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    body = FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


_REPLACEMENTS = _replacements()
_POOL_INSIDE = {
    function: _body(function)
    for function in (
        functional.interpolate,
        functional.local_response_norm,
        functional.lp_pool1d,
        functional.lp_pool2d,
        functional.lp_pool3d,
    )
}
_BACKWARD_PASSES = {
    function: _body(function)
    for function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}
"""These run checkpointed layers again."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_named(function: Any, *words: str) -> bool:
    """Whether a function that is not one of our operators has one of these words in its name."""
    ours = getattr(function, "namespace", None) == "gpuconv"
    return not ours and any(word in getattr(function, "__name__", "") for word in words)


def _in_pytorchs_layout(result: Any, x: Tensor, rank: int) -> Any:
    """A model may `view` the result, and PyTorch keeps channels last only in 4-D and 5-D."""
    if isinstance(result, tuple):
        return tuple(_in_pytorchs_layout(tensor, x, rank) for tensor in result)
    if rank > 1 and x.ndim == rank + 2:
        strides = [x.stride(axis) for axis in (0, *range(2, x.ndim), 1)]
        if all(outer >= inner for outer, inner in pairwise(strides)):
            return result
    return result.contiguous()


class _Passing(threading.local):
    to_pytorch = False
    """Whether `disabled` is handing a call outwards, through the modes that enclose it."""


_passing = _Passing()


# In a compiled graph the call would come to the enclosing mode again, with no sign of `disabled`.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave_to_pytorch(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    _passing.to_pytorch = True
    try:
        return func(*args, **kwargs)
    finally:
        _passing.to_pytorch = False


class _Redirection(TorchFunctionMode, ContextDecorator):
    def __init__(self, precision: Precision | None, in_backward_pass: bool = False) -> None:
        super().__init__()
        self._precision = precision
        """None leaves the calls to PyTorch."""
        self._in_backward_pass = in_backward_pass

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _POOL_INSIDE and not isinstance(args[0], torch.fx.Proxy):
            with self:
                return _POOL_INSIDE[func](*args, **kwargs)
        if func in _BACKWARD_PASSES:
            with _Redirection(self._precision, in_backward_pass=True):
                return _BACKWARD_PASSES[func](*args, **kwargs)
        if not _is_named(func, *_WORDS) or _passing.to_pytorch:
            return func(*args, **kwargs)
        of_layer_left_out = self._in_backward_pass and _is_named(func, "backward")
        if self._precision is not None and not of_layer_left_out:
            return self._replace(func, args, kwargs)
        return _leave_to_pytorch(func, args, kwargs)

    def _replace(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key = getattr(func, "overloadpacket", func)
        if key not in _REPLACEMENTS:
            raise NotImplementedError(f"gpuconv has no {func.__name__}. {_CURE}")
        ours, rank = _REPLACEMENTS[key]
        try:
            result = ours(*args, **kwargs, precision=self._precision)
        except (TypeError, ValueError, NotImplementedError) as error:
            message = f"gpuconv cannot take this call of {func.__name__}: {error}. {_CURE}"
            raise type(error)(message) from error
        x = args[0] if args else kwargs["input"]
        if not isinstance(x, Tensor):  # A proxy of `torch.fx`.
            return result
        return _in_pytorchs_layout(result, x, rank or x.ndim - 2)


def enabled(precision: Precision = "full") -> _Redirection:
    """Send this thread's convolution and pooling to gpuconv, in a `with` block or as a decorator.

    Their gradients are then gpuconv's too, wherever they are asked for. A call that gpuconv cannot
    take raises; nothing falls back to PyTorch. Blocks nest, and the innermost holds.

    Parameters
    ----------
    precision : {"full", "reproducible", "fast"}
        As in `gpuconv.conv`, for the results and the gradients.

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.AvgPool2d(2))
    >>> with enabled(precision="reproducible"):
    ...     y = model(torch.ones(1, 3, 10, 10))
    >>> y.grad_fn.name()
    'gpuconv_avg_poolBackward'
    """
    return _Redirection(one_of("precision", precision, get_args(Precision)))


def disabled() -> _Redirection:
    """Leave convolution and pooling to PyTorch again, in a `with` block or as a decorator.

    Examples
    --------
    >>> layer = torch.nn.FractionalMaxPool2d(2, output_size=3)
    >>> layer.forward = disabled()(layer.forward)
    >>> with enabled():
    ...     layer(torch.ones(1, 1, 5, 5)).shape
    torch.Size([1, 1, 3, 3])
    """
    return _Redirection(None)
