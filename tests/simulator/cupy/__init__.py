"""Stands in for `cupy`. A name that is not defined here is NumPy's, run on device memory."""

import functools
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ..machine import machine
from . import cuda
from .arrays import DLPACK_CUDA, Capsule, allocate_like, forward, ndarray
from .kernels import RawKernel, RawModule

__all__ = ["RawKernel", "RawModule", "cuda", "ndarray"]
__version__ = "14.0.0+simulated"


def empty(shape: Any, dtype: Any = float, order: str = "C") -> ndarray:
    return ndarray(shape, dtype, order=order)


def empty_like(a: ndarray, dtype: Any = None, order: str = "K", shape: Any = None) -> ndarray:
    if shape is not None:
        return empty(shape, a.dtype if dtype is None else dtype)
    return allocate_like(a._cells, dtype, order)


def zeros(shape: Any, dtype: Any = float, order: str = "C") -> ndarray:
    array = empty(shape, dtype, order)
    array.fill(0)
    return array


def asarray(a: Any, dtype: Any = None, order: str | None = None) -> ndarray:
    if isinstance(a, ndarray):
        elsewhere = a.device != cuda.Device()
        return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=elsewhere)
    if isinstance(a, list | tuple) and any(isinstance(item, ndarray) for item in a):
        return asarray(forward(np.stack, a), dtype, order)
    host = np.asarray(a, dtype)
    order = order or ("F" if np.isfortran(host) else "C")
    native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder()
    array = empty(host.shape, native, order)
    array.set(host.astype(native, copy=False))
    return array


def array(a: Any, dtype: Any = None, copy: bool | None = True, order: str | None = None) -> ndarray:
    result = asarray(a, dtype, order)
    return result.copy("K") if copy and result is a else result


def ascontiguousarray(a: ndarray, dtype: Any = None) -> ndarray:
    return a.astype(a.dtype if dtype is None else dtype, "C", copy=False)


def asnumpy(a: Any, stream: Any = None, order: str = "C", out: Any = None) -> np.ndarray:
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def copyto(dst: ndarray, src: Any, casting: str = "same_kind") -> None:
    if not isinstance(dst, ndarray) or isinstance(src, np.ndarray):
        raise TypeError(f"Unsupported type {np.ndarray}")
    if isinstance(src, ndarray) and not np.can_cast(src.dtype, dst.dtype, casting):
        raise TypeError(f"Cannot cast {src.dtype} to {dst.dtype} in {casting} casting mode")
    dst[...] = src


def from_dlpack(x: Any) -> ndarray:
    """Opens any object that passes on a stand-in array's `__dlpack__`, or the bare capsule."""
    if isinstance(x, Capsule):
        return x.open()
    if x.__dlpack_device__()[0] != DLPACK_CUDA:
        raise BufferError("from_dlpack needs an array on a CUDA device")
    capsule = x.__dlpack__(stream=cuda.get_current_stream().ptr or 1)  # 1: the default stream.
    if not isinstance(capsule, Capsule):
        raise BufferError("the simulator can import only its own arrays")
    return capsule.open()


def may_share_memory(a: ndarray, b: ndarray, max_work: Any = None) -> bool:
    """As CuPy's, it misses an overlap between two imports of the same memory."""
    return a.data.mem is b.data.mem and np.may_share_memory(a._cells, b._cells)


def get_array_module(*arrays: Any) -> ModuleType:
    from .. import cupy

    return cupy if any(isinstance(each, ndarray) for each in arrays) else np


def get_default_memory_pool() -> Any:
    """A pool that keeps nothing: freed bytes go straight back to the device."""
    return SimpleNamespace(
        free_bytes=lambda: 0,
        used_bytes=lambda: machine().heap.used,
        total_bytes=lambda: machine().heap.used,
        free_all_blocks=lambda: None,
    )


# Forwarded, these would write behind the back of the flags.
_IN_PLACE = {"put", "put_along_axis", "putmask", "place", "fill_diagonal", "shuffle"}
# The likeliest of the names that NumPy has and CuPy lacks.
_NUMPY_ONLY = {
    *("block", "errstate", "geomspace", "insert", "longdouble", "ma", "matvec", "memmap"),
    *("nanpercentile", "nanquantile", "nditer", "seterr", "spacing", "unstack", "vecdot"),
}


def _forwarded(source: Any, name: str) -> Any:
    if name.startswith("_") or name in _IN_PLACE | _NUMPY_ONLY:
        raise AttributeError(f"the simulator's cupy has no attribute {name!r}")
    value = getattr(source, name)
    if isinstance(value, ModuleType):
        return _Forwarding(value)
    if name == "default_rng":
        return lambda seed=None: _Forwarding(value(seed))
    if callable(value) and not isinstance(value, type):
        return functools.partial(forward, value)
    return value


class _Forwarding:
    """One of NumPy's submodules, or a random generator."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return _forwarded(self._source, name)


def __getattr__(name: str) -> Any:
    return _forwarded(np, name)
