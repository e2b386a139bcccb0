"""`cupy.cuda`: devices, streams and graphs. Work is done as it is issued, unless it is captured."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from ..faults import SimulatorFault
from ..machine import machine
from ..memory import Allocation, OutOfMemoryError
from .pointers import MemoryPointer

_BUS_BITS = 1024  # Any width serves: the memory clock is chosen to give the card's bandwidth.


class CUDARuntimeError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Device:
    def __init__(self, device: "int | Device | None" = None) -> None:
        self.id = machine().current.device if device is None else int(device)
        self._previous: list[int] = []

    def __int__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"<CUDA Device {self.id}>"

    def use(self) -> Self:
        if not 0 <= self.id < len(machine().heaps):
            raise CUDARuntimeError(101)  # cudaErrorInvalidDevice
        machine().current.device = self.id
        machine().start_context()  # As cudaSetDevice does since CUDA 12.
        return self

    def __enter__(self) -> Self:
        previous = machine().current.device
        if previous != self.id:
            self.use()
        self._previous.append(previous)
        return self

    def __exit__(self, *_: object) -> None:
        Device(self._previous.pop()).use()

    def synchronize(self) -> None:
        machine().note_synchronisation("Device.synchronize", everything=True)

    @property
    def compute_capability(self) -> str:
        return str(machine().cards[self.id].arch)

    @property
    def attributes(self) -> dict[str, int]:
        card = machine().cards[self.id]
        return {
            "MultiProcessorCount": card.multiprocessors,
            "MaxThreadsPerMultiProcessor": card.threads_per_multiprocessor,
            "MaxSharedMemoryPerBlockOptin": card.shared_per_block,
            "MaxSharedMemoryPerMultiprocessor": card.shared_per_multiprocessor,
            "ClockRate": round(card.clock / 1e3),
            "MemoryClockRate": round(card.bandwidth / 2e3 / (_BUS_BITS / 8)),
            "GlobalMemoryBusWidth": _BUS_BITS,
        }


class Graph:
    def __init__(self, work: list[Callable[[], object]]) -> None:
        self._work = work

    def launch(self, stream: "Stream | None" = None) -> None:
        outer = get_current_stream()
        (stream or outer).use()
        for work in self._work:
            machine().enqueue(work)
        outer.use()


class Stream:
    null: "Stream"
    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, null: bool = False, non_blocking: bool = False) -> None:
        self.ptr = 0 if null else next(self._handles)

    @classmethod
    def from_external(cls, stream: Any) -> Self:
        if not hasattr(stream, "__cuda_stream__"):
            raise TypeError(f"{type(stream).__name__} does not implement __cuda_stream__")
        wrapper = cls()
        _, wrapper.ptr = stream.__cuda_stream__()
        return wrapper

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self) -> int:
        return self.ptr

    def __repr__(self) -> str:
        return f"<Stream {self.ptr}>"

    def use(self) -> Self:
        current = machine().current
        current.streams[current.device] = self
        return self

    def __enter__(self) -> Self:
        current = machine().current
        current.entered.setdefault(current.device, []).append(self)
        return self.use()

    def __exit__(self, *_: object) -> None:
        """As before CuPy 14.3: the enclosing block's stream comes back, not one set by `use`."""
        current = machine().current
        entered = current.entered[current.device]
        entered.pop()
        (entered[-1] if entered else Stream.null).use()

    def synchronize(self) -> None:
        machine().note_synchronisation("Stream.synchronize", self)

    def is_capturing(self) -> bool:
        return self.ptr in machine().captures

    def begin_capture(self, mode: int | None = None) -> None:
        if self.ptr == 0 or self.is_capturing():
            raise SimulatorFault("capture", "this stream is the default one, or already capturing")
        machine().captures[self.ptr] = []

    def end_capture(self) -> Graph:
        if not self.is_capturing():
            raise SimulatorFault("capture", "this stream is not capturing")
        return Graph(machine().captures.pop(self.ptr))


Stream.null = Stream(null=True)


def get_current_stream(device_id: int = -1) -> Stream:
    current = machine().current
    return current.streams.get(current.device if device_id < 0 else device_id, Stream.null)


class Event:
    """The simulator has no time, so its clock counts launches."""

    def record(self, stream: Stream | None = None) -> None:
        self.stream, self.ticks = stream or get_current_stream(), len(machine().launches)

    def synchronize(self) -> None:
        machine().note_synchronisation("Event.synchronize", self.stream)


def get_elapsed_time(start: Event, stop: Event) -> float:
    """Long enough that nothing is timed twice."""
    return 20.0 + stop.ticks - start.ticks


def alloc_pinned_memory(size: int) -> np.ndarray:
    block = np.empty(size, np.uint8)
    machine().pinned[id(block)] = block
    return block


def UnownedMemory(ptr: int, size: int, owner: object, device_id: int = -1) -> Allocation:
    """The simulator can wrap only the start of one of its own allocations."""
    allocation = machine().find(ptr)
    assert allocation is not None and allocation.ptr == ptr and size <= allocation.size
    return allocation.owned_by(owner)


@contextmanager
def using_allocator(allocator: Callable[[int], MemoryPointer] | None = None) -> Iterator[None]:
    current = machine().current
    outer, current.allocator = current.allocator, allocator
    try:
        yield
    finally:
        current.allocator = outer


def is_available() -> bool:
    return True


def _device_properties(device: int) -> dict[str, Any]:
    card = machine().cards[device]
    return {
        "name": f"simulated {card.name}".encode(),
        "major": card.arch // 10,
        "minor": card.arch % 10,
        "multiProcessorCount": card.multiprocessors,
        "totalGlobalMem": machine().heaps[device].capacity,
    }


def _memory_info() -> tuple[int, int]:
    if not machine().start_context():
        raise CUDARuntimeError(46)  # cudaErrorDevicesUnavailable
    heap = machine().heap
    return heap.capacity - heap.used, heap.capacity


runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    deviceSynchronize=lambda: Device().synchronize(),
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
    getDevice=lambda: machine().current.device,
    setDevice=lambda device: Device(device).use(),
    getDeviceCount=lambda: len(machine().heaps),
    getDeviceProperties=_device_properties,
    memGetInfo=_memory_info,
)
memory = SimpleNamespace(MemoryPointer=MemoryPointer, OutOfMemoryError=OutOfMemoryError)
