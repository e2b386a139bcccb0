"""Arrays on either device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuconv._api.arrays import adopt
from gpuconv._core.dtypes import Array
from gpuconv._cuda import runtime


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
