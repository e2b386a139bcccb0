"""Whatever the caller passed, as plain NumPy and CuPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuconv._core import dtypes
from gpuconv._cuda import runtime

_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


def _refuse_lossy(name: str, value: Any) -> None:
    """Refuse the arrays that would quietly be loaded, unmasked or cut from their graph."""
    if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(f"{name} is a Dask array; use gpuconv.dask, or call {name}.compute() first")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; "
            f"pass {name}.filled(0), or {name}.filled(np.nan) to mark the windows that it touches"
        )
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} is a tensor that requires gradients; use gpuconv.torch, or {name}.detach()"
        )


def _plain(name: str, value: Any) -> Any:
    if value is None or type(value) is np.ndarray:
        return value
    if runtime.is_device_array(value):
        return value
    _refuse_lossy(name, value)
    if hasattr(value, "resolve_neg"):  # PyTorch negates and conjugates lazily.
        value = value.resolve_conj().resolve_neg()
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA:
        gpu = runtime.require()
        with gpu.on_device(value.__dlpack_device__()[1]):
            return gpu.cupy.from_dlpack(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def adopt(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """The operands as arrays. Python lists take on the float precision of the others."""
    arrays = [_plain(name, value) for name, value in zip(names, values, strict=True)]
    lists = [i for i, value in enumerate(values) if isinstance(value, list | tuple)]
    floats = [
        dtypes.real_dtype(dtypes.checked(names[i], array.dtype))
        for i, array in enumerate(arrays)
        if i not in lists and array is not None and not dtypes.is_whole(array.dtype)
    ]
    for i in lists if floats else ():
        kind = dtypes.checked(names[i], arrays[i].dtype).kind
        precision = dtypes.result_dtype(*floats)
        if kind == "c":
            precision = dtypes.result_dtype(precision, np.dtype(np.complex64))
        arrays[i] = arrays[i].astype(precision)
    return arrays


def adopt_out(out: Any) -> Any:
    """`out` as an array that shares its memory."""
    exported = hasattr(out, "__dlpack_device__") or runtime.is_device_array(out)
    lazy = hasattr(out, "is_neg") and (out.is_neg() or out.is_conj())
    _refuse_lossy("out", out)
    if lazy or not (exported or isinstance(out, np.ndarray)):
        raise TypeError(f"out must be a writable NumPy or CuPy array, not a {type(out).__name__}")
    array = _plain("out", out)
    if not runtime.is_device_array(array) and not array.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    return array
