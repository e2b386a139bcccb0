"""`cupy.ndarray`, and the forwarding of operations on it to NumPy."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..faults import SimulatorFault
from ..machine import machine
from .cuda import CUDARuntimeError, Device, get_current_stream, using_allocator
from .pointers import MemoryPointer

DLPACK_CUDA = 2

# NumPy functions that look at no cell.
_SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "shape", "ndim", "size"),
    *("result_type", "can_cast", "iscomplexobj", "isrealobj", "may_share_memory", "shares_memory"),
}
# Those whose result has a shape or a Python value that the host must wait for.
_SYNCHRONISING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount"}
_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "clip", "conj", "conjugate", "cumsum"),
    *("diagonal", "dot", "flatten", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat"),
    *("reshape", "round", "squeeze", "std", "sum", "swapaxes", "take", "transpose", "var", "view"),
}


def _allocate(size: int) -> MemoryPointer:
    gpu = machine()
    if allocator := gpu.current.allocator:
        with using_allocator(None):
            return allocator(size)
    if not gpu.start_context():
        raise CUDARuntimeError(46)
    return MemoryPointer(gpu.heap.allocate(size), 0)


class ndarray(NDArrayOperatorsMixin):
    """A NumPy view of device memory, which the host can reach only by a transfer."""

    __array_priority__ = 100

    def __init__(
        self,
        shape: Any,
        dtype: Any = float,
        memptr: MemoryPointer | None = None,
        strides: tuple[int, ...] | None = None,
        order: str = "C",
    ) -> None:
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc" and dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {dtype}")
        if not dtype.isnative:
            raise ValueError(f"Unsupported byte order in {dtype}")
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if memptr is None:
            if strides is not None:
                raise ValueError("strides need a memptr")
            memptr = _allocate(math.prod(shape) * dtype.itemsize)
        self.data = memptr
        # NumPy refuses a view that leaves the allocation.
        buffer, offset = (memptr.mem.bytes, memptr.offset) if all(shape) else (None, 0)
        self._cells = np.ndarray(shape, dtype, buffer, offset, strides, order)

    shape = property(lambda self: self._cells.shape)
    strides = property(lambda self: self._cells.strides)
    dtype = property(lambda self: self._cells.dtype)
    size = property(lambda self: self._cells.size)
    ndim = property(lambda self: self._cells.ndim)
    nbytes = property(lambda self: self._cells.nbytes)
    itemsize = property(lambda self: self._cells.itemsize)
    flags = property(lambda self: self._cells.flags)
    device = property(lambda self: Device(self.data.device_id))
    T = property(lambda self: self.transpose())
    real = property(lambda self: forward(np.real, self), lambda self, x: self.real.fill(x))
    imag = property(lambda self: forward(np.imag, self), lambda self, x: self.imag.fill(x))

    # ---- Which cells are written.

    @property
    def _written(self) -> np.ndarray:
        """The flags of each cell's bytes, along one more axis."""
        buffer, offset = (self.data.mem.written, self.data.offset) if self.size else (None, 0)
        return np.ndarray((*self.shape, self.itemsize), bool, buffer, offset, (*self.strides, 1))

    def _mark(self, written: Any = True, key: Any = ...) -> None:
        if not machine().tracks_writes:
            return
        flags = self._written
        for byte in range(self.itemsize):
            flags[..., byte][key] = written

    def _check_written(self, kind: str, action: str) -> None:
        if machine().tracks_writes and not self._written.all():
            missing = np.argwhere(~self._written.all(axis=-1))
            raise SimulatorFault(
                kind,
                f"{action} an array of shape {self.shape} in which {len(missing)} cells were "
                f"never written, first {tuple(missing[0].tolist())}",
            )

    # ---- Transfers.

    def get(
        self, stream: Any = None, order: str = "C", out: Any = None, blocking: bool = True
    ) -> np.ndarray:
        if not self.flags.c_contiguous:
            with get_current_stream():  # CuPy makes a dense copy in such a block.
                pass
        late = not blocking and out is not None and machine().is_pinned(out)
        machine().note_download(blocking=not late)
        self._check_written("unwritten output", "downloads")
        if out is None:
            return self._cells.copy(order)
        self._check_transfer(out)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        cells = self._cells.copy()
        if late:
            out.view(np.uint8).fill(0xFF)
            machine().by_the_next_wait(lambda: np.copyto(out, cells))
        else:
            out[...] = cells
        return out

    def set(self, arr: np.ndarray, stream: Any = None) -> None:
        self._check_transfer(arr)
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        machine().note_upload()
        self._cells[...] = arr
        self._mark()
        if machine().is_pinned(arr):  # The real copy has only been queued.
            machine().by_the_next_wait(partial(_check_unchanged, arr, arr.tobytes()))

    def _check_transfer(self, host: Any) -> None:
        if not isinstance(host, np.ndarray):
            raise TypeError("Only numpy.ndarray can be transferred")
        if host.dtype != self.dtype:
            raise TypeError(f"{host.dtype} array does not match {self.dtype} array")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {host.shape} and {self.shape}")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.get(), spec)

    def __repr__(self) -> str:
        # pytest prints arrays when a test fails, which must not count as a download.
        return f"<simulated {self.dtype} array of shape {self.shape} on {self.device}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, **_: Any) -> "Capsule":
        return Capsule(self)

    # ---- Copies on the device. They pass on which cells are written, and object to none.

    def __setitem__(self, key: Any, value: Any) -> None:
        gpu = machine()
        key = _index(key)
        gpu.check_device(self.data.mem, "the destination")
        if isinstance(value, np.ndarray) and value.size > 1:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")

        def assign() -> None:
            if isinstance(value, ndarray):
                written = value._written.all(axis=-1) if gpu.tracks_writes else True
                with np.errstate(all="ignore"):
                    self._cells[key] = value._cells
                self._mark(written, key)
            else:
                self._cells[key] = value
                self._mark(True, key)

        gpu.enqueue(assign)

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "ndarray":
        in_order = order == "K" or self.flags[order]
        if not copy and in_order and np.dtype(dtype) == self.dtype:
            return self
        result = allocate_like(self._cells, dtype, order)
        result[...] = self
        return result

    def copy(self, order: str = "C") -> "ndarray":
        return self.astype(self.dtype, order)

    # ---- Everything else is NumPy's.

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator["ndarray"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "ndarray":
        key = _index(key)
        # With an ellipsis, NumPy gives a view even of a single cell.
        key = key if any(part is ... for part in key) else (*key, ...)
        return forward(lambda cells: cells[key], self)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"the simulator's cupy.ndarray has no attribute {name!r}")
        return lambda *args, **kwargs: forward(getattr(np.ndarray, name), self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at":
            return NotImplemented
        if any(isinstance(argument, list | tuple) for argument in args):
            raise TypeError("Unsupported type: a ufunc takes device arrays and scalars")
        return forward(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from .. import cupy

        # The module has its own version of each function that forwarding would get wrong.
        if function.__module__ == "numpy":
            return getattr(cupy, function.__name__)(*args, **kwargs)
        return forward(function, *args, **kwargs)


def _check_unchanged(host: np.ndarray, before: bytes) -> None:
    if host.tobytes() != before:
        raise SimulatorFault(
            "missing wait", "pinned memory was changed while it was being uploaded"
        )


class Capsule:
    """What `__dlpack__` returns. Only the stand-in `from_dlpack` can open it."""

    def __init__(self, array: ndarray) -> None:
        self.array = array

    def open(self) -> ndarray:
        """The same cells in what CuPy takes for another allocation."""
        array = self.array
        pointer = MemoryPointer(array.data.mem.owned_by(array), array.data.offset)
        return ndarray(array.shape, array.dtype, pointer, array.strides)


def allocate_like(cells: np.ndarray, dtype: Any = None, order: str = "K") -> ndarray:
    dtype = cells.dtype if dtype is None else dtype
    if order != "K" or cells.flags.c_contiguous:
        return ndarray(cells.shape, dtype, order="F" if order == "F" else "C")
    axes = sorted(range(cells.ndim), key=lambda axis: -abs(cells.strides[axis]))
    return ndarray([cells.shape[axis] for axis in axes], dtype).transpose(np.argsort(axes).tolist())


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the leaves of nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, value)
    return leaves


def _index(key: Any) -> tuple[Any, ...]:
    """An index for NumPy. CuPy uploads host indices, and waits to learn what a mask selects."""

    def convert(part: Any) -> Any:
        if isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
            machine().note_upload()
        if not isinstance(part, ndarray):
            return part
        if part.dtype == bool:
            machine().note_synchronisation("indexing by a mask")
        if machine().recording is None:
            part._check_written("unwritten read", "indexes with")
        return part._cells

    return tuple(map(convert, key if isinstance(key, tuple) else (key,)))


def _unwrap(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"Unsupported type {type(value)}")
    return value._cells if isinstance(value, ndarray) else value


def _as_view(result: Any, inputs: list[ndarray]) -> ndarray | None:
    """NumPy's result as a device array, if it lies in the memory of an input."""
    if not isinstance(result, np.ndarray):
        return None
    for source in inputs:
        memory = source.data.mem
        low, high = byte_bounds(result)
        if not result.size or memory.ptr <= low < high <= memory.ptr + memory.size:
            start = MemoryPointer(memory, result.ctypes.data - memory.ptr if result.size else 0)
            return ndarray(result.shape, result.dtype, start, result.strides)
    return None


def forward(function: Callable[..., Any], *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Call a NumPy function on device arrays, and put the arrays that it returns on the device."""
    gpu, name = machine(), getattr(function, "__name__", "")
    inputs = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, ndarray)]
    host_args, host_kwargs = _map(_unwrap, (args, kwargs))

    def compute() -> Any:
        with np.errstate(all="ignore"):  # A GPU raises no floating-point warnings.
            return function(*host_args, **host_kwargs)

    first = compute()
    views = _map(lambda leaf: _as_view(leaf, inputs), first)
    if out is None and all(view is not None for view in _leaves(views)):
        return views
    if name in _SYNCHRONISING:
        gpu.note_synchronisation(name)
    reads = [] if name in _SHAPE_ONLY else inputs
    for array in reads:
        gpu.check_device(array.data.mem, f"an operand of {name}")

    def place(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray | np.generic) or (reads and type(leaf) is bool)
        return allocate_like(np.asarray(leaf)) if is_array else leaf

    results = _map(place, first) if out is None else _checked_outputs(out, first, kwargs)
    replayed = gpu.recording is not None

    def store() -> None:
        for array in reads:
            array._check_written("unwritten read", f"{name} reads")
        values = _leaves(compute() if replayed else first)
        for result, value in zip(_leaves(results), values, strict=True):
            if isinstance(result, ndarray):
                with np.errstate(all="ignore"):
                    result._cells[...] = value
                result._mark()

    gpu.enqueue(store)
    return results


def _checked_outputs(out: Any, values: Any, options: dict[str, Any]) -> Any:
    if "where" in options:
        raise TypeError("CuPy's ufuncs take no `where`")
    outputs = _leaves(out)
    for output, value in zip(outputs, _leaves(values), strict=True):
        if not isinstance(output, ndarray):
            raise TypeError(f"Unsupported type {type(output)}")
        machine().check_device(output.data.mem, "`out`")
        if not np.can_cast(value.dtype, output.dtype, options.get("casting", "same_kind")):
            raise TypeError(f"Cannot cast the result from {value.dtype} to {output.dtype}")
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
