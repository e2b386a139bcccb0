"""From the arguments of the public functions to those of the operators.

`torch.compile` traces all this, so it looks at no number that may be a symbol. The core checks the
values when an operator runs.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch.fx import Proxy

from gpuconv._api.arguments import is_sequence
from gpuconv._core.problem import Precision

P = ParamSpec("P")
R = TypeVar("R")

GEOMETRY = "SymInt[] stride, str named, SymInt[] padding, SymInt[] dilation, str precision"
"""The schema of `geometry`. `padding` holds flat (before, after) pairs, unless it is `named`."""


def each(name: str, value: Any, count: int) -> list[Any]:
    entries = list(value) if is_sequence(value) else [value]
    if len(entries) == 1:
        return entries * count
    if len(entries) != count:
        raise ValueError(f"{name}={value!r} has {len(entries)} entries; give one, or {count}")
    return entries


def geometry(
    rank: int, stride: Any, padding: Any, dilation: Any, precision: Precision
) -> tuple[Any, ...]:
    named = padding if isinstance(padding, str) else ""
    pairs = [] if isinstance(padding, str) else each("padding", padding, rank)
    flat = [side for pair in pairs for side in each("a pair of padding", pair, 2)]
    return each("stride", stride, rank), named, flat, each("dilation", dilation, rank), precision


def check(name: str, value: Any, least_axes: int, fractional: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; for arrays, use the functions of gpuconv itself")
    if fractional and not (value.is_floating_point() or value.is_complex()):
        raise TypeError(f"{name} is {value.dtype}; it must be float or complex, as {name}.float()")
    if value.ndim < least_axes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it needs {least_axes} axes")


def fx_leaf(function: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Have `torch.fx` record a call as one node, since its proxies have no shape to check."""

    @wraps(function)
    def call(rank: int | None, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Proxy):
                name = function.__name__[1:] + (f"{rank}d" if rank else "")
                public = getattr(import_module(function.__module__), name)
                return value.tracer.create_proxy("call_function", public, args, kwargs)
        return function(rank, *args, **kwargs)

    return call
