"""`cupy.cuda.MemoryPointer`."""

from typing import Any

from ..faults import SimulatorFault
from ..machine import machine
from ..memory import Allocation


class MemoryPointer:
    def __init__(self, mem: Allocation, offset: int) -> None:
        self.mem, self.offset = mem, offset
        self.ptr = mem.ptr + offset if mem.size else 0
        self.device_id = mem.device_id

    def __int__(self) -> int:
        return self.ptr

    def __add__(self, offset: int) -> "MemoryPointer":
        return MemoryPointer(self.mem, self.offset + int(offset))

    __radd__ = __add__

    def __sub__(self, offset: int) -> "MemoryPointer":
        return self + -offset

    def _span(self, size: int) -> slice:
        if not 0 <= self.offset <= self.offset + size <= self.mem.size:
            raise SimulatorFault(
                "out of bounds",
                f"copies {size} bytes at offset {self.offset} of {self.mem.size} allocated",
            )
        return slice(self.offset, self.offset + size)

    def copy_from_device_async(self, src: "MemoryPointer", size: int, stream: Any = None) -> None:
        if not size:
            return
        target, source = self._span(size), src._span(size)

        def copy() -> None:
            self.mem.bytes[target] = src.mem.bytes[source]
            self.mem.written[target] = src.mem.written[source]

        machine().enqueue(copy)
