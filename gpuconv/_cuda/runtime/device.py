"""The only module that imports CuPy: finding a GPU, loading kernels, moving arrays."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, native
from gpuconv._cuda.model import REFERENCE_CARDS, Card

from . import compiler

INSTALL = "install the `cuda13` extra of gpuconv, or `cuda12` with a driver older than 580"
_PREFIX = "no usable GPU: "
_UPDATE = f"update the NVIDIA driver, or {INSTALL}"
_ANOTHER = "or select another with cupy.cuda.Device"
_SMALL_BYTES = 1 << 20
"""Up to this size, one more copy on the host is cheaper than waiting for the GPU (an estimate)."""
_NO_DEVICE = 100  # cudaErrorNoDevice
_BUSY = 2, 46  # cudaErrorMemoryAllocation, cudaErrorDevicesUnavailable
_OLDEST = 70  # The first with __grid_constant__.


class NoGpuError(RuntimeError):
    """There is no GPU that gpuconv can use."""

    def __init__(self, reason: str, broken: bool = False) -> None:
        super().__init__(reason)
        self.broken = broken
        """Whether something is wrong, rather than absent."""


def _unusable(reason: str) -> NoGpuError:
    return NoGpuError(f"{_PREFIX}{reason}", broken=True)


def _check_supported(card: Card) -> None:
    if card.arch < _OLDEST:
        raise _unusable(f"the {card.name} is older than sm_{_OLDEST}; use the CPU, {_ANOTHER}")
    if card.arch not in compiler.architectures():
        raise _unusable(
            f"NVRTC {compiler.version()} cannot compile for the {card.name} (sm_{card.arch}); "
            "sm_70 needs the `cuda12` extra, and new cards the latest `cuda13`"
        )


class Runtime:
    """A working CuPy with at least one device. Methods act on the current device and stream."""

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.current_device = cupy.cuda.runtime.getDevice
        self.on_device = cupy.cuda.Device
        self.verdicts: dict[Any, bool] = {}
        """The outcomes of the tensor-core checks."""
        self._captured: list[Any] = []
        self._borrowing = threading.local()
        self._cards: dict[int, Card] = {}
        self._started: set[int] = set()
        self._functions: dict[tuple[compiler.Kernel, int], Any] = {}

    def card(self) -> Card:
        """Makes no context. Raises `NoGpuError` for a card that kernels cannot be compiled for."""
        index = self.current_device()
        if index not in self._cards:
            name = self.cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            device = self.on_device(index)
            facts = device.attributes
            card = Card(
                name,
                arch=int(device.compute_capability),
                multiprocessors=facts["MultiProcessorCount"],
                threads_per_multiprocessor=facts["MaxThreadsPerMultiProcessor"],
                shared_per_block=facts["MaxSharedMemoryPerBlockOptin"],
                shared_per_multiprocessor=facts["MaxSharedMemoryPerMultiprocessor"],
                clock=facts["ClockRate"] * 1e3,
                # Two transfers a clock. Integrated GPUs report no memory clock.
                bandwidth=facts["MemoryClockRate"] * 2e3 * facts["GlobalMemoryBusWidth"] / 8
                or REFERENCE_CARDS["sm_75"].bandwidth,
            )
            _check_supported(card)
            self._cards[index] = card
        return self._cards[index]

    def start(self) -> None:
        """Make the device's context, or raise `NoGpuError`. A busy one is tried again next time."""
        if (index := self.current_device()) in self._started:
            return
        self.card()
        try:
            self.cupy.cuda.runtime.memGetInfo()
        except self.cupy.cuda.runtime.CUDARuntimeError as error:
            cure = f"free GPU {index}, {_ANOTHER}" if error.status in _BUSY else _UPDATE
            raise _unusable(f"CUDA did not start ({error}); {cure}") from error
        self._started.add(index)

    def function(self, kernel: compiler.Kernel) -> Any:
        """A kernel as a `cupy.RawKernel`, with its shared memory enabled on this device."""
        key = kernel, self.current_device()
        if key not in self._functions:
            module = self.cupy.RawModule(path=str(compiler.build(kernel)))
            function = module.get_function(kernel.entry)
            function.max_dynamic_shared_size_bytes = kernel["SHARED_BYTES"]
            self._functions[key] = function
        return self._functions[key]

    def capturing(self) -> bool:
        return bool(self.cupy.cuda.get_current_stream().is_capturing())

    def synchronise(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def scratch(self, nbytes: int) -> Any:
        """Memory from CuPy's pool, which may reuse it on this stream once it is dropped."""
        memory = self.cupy.empty(nbytes, np.uint8).data
        if self.capturing() and not getattr(self._borrowing, "active", False):
            self._captured.append(memory)  # The graph will write here whenever it is launched.
        return memory

    @contextmanager
    def borrowing(self, allocate: Callable[[int], tuple[int, object]]) -> Iterator[None]:
        """Take this thread's memory from another library, which then looks after graphs too.

        `allocate` takes a number of bytes, and returns an address and what keeps it alive.
        """
        cuda, outer = self.cupy.cuda, getattr(self._borrowing, "active", False)

        def pointer(nbytes: int) -> Any:
            address, owner = allocate(nbytes)
            return cuda.MemoryPointer(
                cuda.UnownedMemory(address, nbytes, owner, self.current_device()), 0
            )

        self._borrowing.active = True
        try:
            with cuda.using_allocator(pointer):
                yield
        finally:
            self._borrowing.active = outer

    @contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """As ``with stream:``, which before CuPy 14.3 loses a stream that was set by `use`."""
        outer = self.cupy.cuda.get_current_stream()
        stream.use()
        try:
            yield
        finally:
            outer.use()

    def free_bytes(self) -> int:
        pooled = self.cupy.get_default_memory_pool().free_bytes()
        return int(self.cupy.cuda.runtime.memGetInfo()[0] + pooled)

    def driver_version(self) -> int:
        return int(self.cupy.cuda.runtime.driverGetVersion())

    def empty_like(self, array: Any) -> Any:
        """A dense device array with the same order in memory, in native byte order."""
        order = memory_order(array)
        dense = self.cupy.empty([array.shape[axis] for axis in order], native(array.dtype))
        return dense.transpose(*np.argsort(order).tolist())

    def upload(self, array: Array) -> Any:
        """A device copy. The host array may be changed as soon as this returns."""
        copy, order = self.empty_like(array), memory_order(array)
        # The driver reads pinned memory later, and anything else at once.
        small = array.nbytes <= _SMALL_BYTES
        dense = np.array(array.transpose(order), copy.dtype, order="C", copy=small or None)
        copy.transpose(*order).set(dense)
        if not small:
            self.synchronise()
        return copy

    def download(self, array: Any, out: Array | None = None) -> Array:
        """A host copy: `out`, or a new array with the same order in memory."""
        order = memory_order(array if out is None else out)
        source = array.transpose(*order)
        if not source.flags.c_contiguous:  # `get` would do this in a block that loses the stream.
            with self.on_device(array.device.id):
                source = source.copy()
        if out is None:
            return np.transpose(source.get(), np.argsort(order))
        target = out.transpose(order)
        if target.flags.c_contiguous and target.dtype == source.dtype:
            source.get(out=target)
        else:
            target[...] = source.get()
        return out

    def clone(self, array: Any, extent: range) -> Any:
        """A copy with the same strides and alignment. `extent` is the array's, in bytes."""
        skew = (array.data.ptr + extent.start) % 16
        memory = self.scratch(skew + len(extent)) + skew
        memory.copy_from_device_async(array.data + extent.start, len(extent))
        return self.cupy.ndarray(array.shape, array.dtype, memory + -extent.start, array.strides)


def memory_order(array: Any) -> list[int]:
    """An array's axes from the slowest to the fastest."""
    return sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))


def _start() -> Runtime:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise NoGpuError(f"CuPy is not installed; {INSTALL}") from None
        raise NoGpuError(f"`import cupy` raised {error!r}; {INSTALL}", broken=True) from error
    try:
        if cupy.cuda.runtime.driverGetVersion() == 0:
            raise NoGpuError("no NVIDIA driver is installed; install one, or use the CPU")
        cupy.cuda.runtime.getDeviceCount()
    except NoGpuError:
        raise
    except Exception as error:
        if getattr(error, "status", None) == _NO_DEVICE:
            raise NoGpuError("the driver sees no GPU; check CUDA_VISIBLE_DEVICES") from None
        raise NoGpuError(f"CUDA did not start ({error}); {_UPDATE}", broken=True) from error
    try:
        compiler.architectures()
    except Exception as error:
        raise NoGpuError(f"NVRTC did not load ({error!r}); {INSTALL}", broken=True) from error
    return Runtime(cupy)


_lock = threading.Lock()
_state: Runtime | NoGpuError | None = None
_warned = False


def _probe() -> Runtime | NoGpuError:
    global _state
    with _lock:
        if _state is None:
            try:
                _state = _start()
            except NoGpuError as error:
                _state = error
        return _state


def require() -> Runtime:
    """The runtime, or an error that names the cause and the cure. No device is touched."""
    state = _probe()
    if isinstance(state, NoGpuError):
        raise NoGpuError(f"{_PREFIX}{state}", state.broken) from state.__cause__
    return state


def optional() -> Runtime | None:
    """The runtime, if the current device can be used. One that is there but cannot warns once."""
    global _warned
    try:
        (gpu := require()).start()
    except NoGpuError as error:
        if error.broken and not _warned:
            _warned = True
            message = f"gpuconv is using the CPU: {str(error).removeprefix(_PREFIX)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return gpu


def hopeless() -> bool:
    """Whether no device of this process will ever be usable, as opposed to the current one now."""
    return isinstance(_probe(), NoGpuError)


def is_device_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(value, getattr(cupy, "ndarray", ()))


def reset() -> None:
    """Probe again on next use."""
    global _lock, _state, _warned
    _lock, _state, _warned = threading.Lock(), None, False


def _after_fork() -> None:
    global _state
    started = isinstance(_state, Runtime)
    reset()
    if started:
        reason = "this process was forked after CUDA started; use the 'spawn' start method"
        _state = NoGpuError(reason, broken=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
