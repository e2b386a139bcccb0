"""Whatever the caller passed, as plain NumPy and CuPy arrays."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuconv._core import dtypes
from gpuconv._cuda import runtime

_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.
_WEIGHTS = "weight", "bias"
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__array_struct__", "__dlpack__"
_SCALARS = {bool, int, float, complex, *np.sctypeDict.values()}
_MAX_DEPTH = 64
"""NumPy's limit on axes. A list that holds itself would go on for ever."""


def _is_lazy(value: Any) -> bool:
    return hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None


def _has_masked_cells(value: Any) -> bool:
    """The `mask` of a pandas Series is a method, and that of a netCDF variable a setting."""
    mask = getattr(value, "mask", None)
    is_array = isinstance(mask, np.ndarray | np.bool_) or runtime.is_device_array(mask)
    return is_array and bool(value.mask.any())


def _refuse_lossy(name: str, value: Any) -> None:
    """Refuse the arrays that would quietly be loaded, unmasked or cut from their graph."""
    if _is_lazy(value):
        kind, lazily = (
            "a Dask array",
            "gpuconv.dask has conv and pooling, and gpuconv.dask.ndimage the filters",
        )
        if hasattr(value, "dims"):
            kind = "an xarray object backed by Dask"
            lazily = (
                f"pass {name}.data to gpuconv.dask (conv and pooling) "
                "or gpuconv.dask.ndimage (filters)"
            )
        raise TypeError(
            f"{name} is {kind}; pass {name}.compute() to load it whole. To stay lazy, {lazily}"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; "
            f"pass {name}.filled(0), or {name}.filled(np.nan) to mark the windows that it touches"
        )
    _refuse_masked_cells(name, value)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return
    if hasattr(value, "get_mask"):
        raise TypeError(
            f"{name} is a masked tensor, whose mask would be ignored; pass {name}.to_tensor(0)"
        )
    if value.requires_grad or torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        what = "requires gradients" if value.requires_grad else "carries a tangent"
        raise TypeError(f"{name} is a tensor that {what}; use gpuconv.torch, or {name}.detach()")


def _refuse_masked_cells(name: str, value: Any) -> None:
    if _has_masked_cells(value):
        raise TypeError(
            f"{name} has masked cells, whose mask would be ignored; fill them first, "
            "with 0, or with NaN to mark the windows that they touch"
        )


def _foreign_gpu(value: Any) -> int | None:
    """The GPU of another library's array."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return index if kind in _DLPACK_CUDA and not runtime.is_device_array(value) else None


def _is_container(value: Any) -> bool:
    """Whether NumPy would read it item by item, and drop the items' masks."""
    if isinstance(value, list | tuple):
        return True
    if isinstance(value, str | Mapping) or any(hasattr(value, name) for name in _ARRAY_PROTOCOLS):
        return False
    try:
        memoryview(value).release()
    except TypeError:
        return hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return False


def _convertible(name: str, value: Any, depth: int = 0) -> Any:
    """Nested lists of numbers and plain arrays. A lazy reader is read once, here."""
    if type(value) is np.ndarray or type(value) in _SCALARS:
        return value
    if depth and isinstance(value, np.ma.MaskedArray):
        _refuse_masked_cells(name, value)
        return value.data
    _refuse_lossy(name, value)
    if depth < _MAX_DEPTH and _is_container(value):
        items = value if isinstance(value, list | tuple) else list(value)
        if _SCALARS.issuperset(map(type, items)):
            return items
        return [_convertible(name, item, depth + 1) for item in items]
    if hasattr(value, "resolve_neg"):  # PyTorch negates and conjugates lazily.
        value = value.resolve_conj().resolve_neg()
    if (index := _foreign_gpu(value)) is not None:
        gpu = runtime.require()
        with gpu.on_device(index):
            return gpu.cupy.from_dlpack(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    _refuse_masked_cells(name, array := np.asanyarray(value))
    return array


def _plain(name: str, value: Any) -> Any:
    if value is None or type(value) is np.ndarray or runtime.is_device_array(value):
        return value
    try:
        found = _convertible(name, value)
        return found if runtime.is_device_array(found) else np.asarray(found)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def adopt(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """The operands as arrays. A list of weights takes on the float precision of the others."""
    arrays = [_plain(name, value) for name, value in zip(names, values, strict=True)]
    lists = [
        i for i, v in enumerate(values) if names[i] in _WEIGHTS and isinstance(v, list | tuple)
    ]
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
        with np.errstate(under="ignore", over="warn"):
            arrays[i] = arrays[i].astype(precision)
    return arrays


def as_array(name: str, value: Any) -> Any:
    """One operand as a NumPy or CuPy array."""
    if type(value) is np.ndarray or runtime.is_device_array(value):
        return value
    if value is None:
        raise TypeError(f"{name} is None; it must be an array")
    return adopt((name,), (value,))[0]


def adopt_out(out: Any) -> Any:
    """`out` as an array that shares its memory."""
    if runtime.is_device_array(out):
        return out
    if _is_lazy(out):
        raise TypeError("out is lazy, so it cannot be written; pass a NumPy or CuPy array")
    _refuse_lossy("out", out)
    negated = hasattr(out, "is_neg") and (out.is_neg() or out.is_conj())
    if negated or not hasattr(out, "__dlpack__"):
        cure = "; pass out.data" if hasattr(out, "dims") else ""
        raise TypeError(
            f"out must be a writable NumPy or CuPy array, not a {type(out).__name__}{cure}"
        )
    if _foreign_gpu(out) is not None:
        return _plain("out", out)
    # `__array__` may hand over a copy.
    array = np.asarray(out) if isinstance(out, np.ndarray) else np.from_dlpack(out)
    if not array.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    return array


def hand_back(*values: Any) -> None:
    """Wait for our work on other libraries' GPU arrays: DLPack orders none of theirs after it."""
    for index in {_foreign_gpu(value) for value in values} - {None}:
        gpu = runtime.require()
        with gpu.on_device(index):
            if not gpu.capturing():
                gpu.synchronise()
