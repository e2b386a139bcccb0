"""What the adapters share: arrays on either device, and the ranked forms of a function."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from .arrays import adopt
from .cuda import runtime
from .dtypes import Array

P = ParamSpec("P")
R = TypeVar("R")


def as_array(name: str, value: Any) -> Any:
    """One operand as a NumPy or CuPy array, refusing what the core refuses."""
    if type(value) is np.ndarray:
        return value
    if value is None:
        raise TypeError(f"{name} is None; it must be an array")
    return adopt((name,), (value,))[0]


def module_of(array: Any) -> Any:
    """NumPy or CuPy, whichever an array belongs to."""
    return runtime.require().cupy if runtime.is_device_array(array) else np


def device_of(array: Any) -> AbstractContextManager[Any]:
    """A context in which new CuPy arrays are made on this array's GPU, if it has one."""
    on_gpu = runtime.is_device_array(array)
    return runtime.require().on_device(array.device.id) if on_gpu else nullcontext()


def on_host(array: Any) -> Array:
    host: Array = runtime.require().download(array) if runtime.is_device_array(array) else array
    return host


def beside(array: Any, other: Any) -> Any:
    """`array` on the host if `other` is, and otherwise on the current GPU."""
    if not runtime.is_device_array(other):
        return on_host(array)
    return array if runtime.is_device_array(array) else runtime.require().upload(array)


def ranked(function: Callable[Concatenate[Any, P], R], *ranks: int | None) -> list[Callable[P, R]]:
    """Public forms of a private function whose first parameter is the number of spatial axes."""
    signature = inspect.signature(function)
    rest = signature.replace(parameters=list(signature.parameters.values())[1:])

    def with_rank(rank: int | None) -> Callable[P, R]:
        def form(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(rank, *args, **kwargs)

        form.__name__ = form.__qualname__ = function.__name__[1:] + (f"{rank}d" if rank else "")
        # Its own code object, since `torch.compile` keeps only a few compilations for each.
        form.__code__ = form.__code__.replace(co_name=form.__name__)
        form.__module__, form.__doc__ = function.__module__, function.__doc__
        vars(form)["__signature__"] = rest
        return form

    return [with_rank(rank) for rank in ranks]
