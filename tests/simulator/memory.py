"""Device memory: host pages, with a flag for each byte that says whether it was written."""

import copy
import gc
import mmap
import threading
import weakref

import numpy as np

_GRANULE = 512  # CuPy's pool rounds every size up to this.
_ALIGNMENT = 256  # All that cudaMalloc promises, so no allocation here is aligned any better.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


class OutOfMemoryError(MemoryError):
    def __init__(self, size: int, total: int, limit: int = 0) -> None:
        super().__init__(size, total, limit)

    def __str__(self) -> str:
        return "Out of memory allocating {:,} bytes (allocated so far: {:,} bytes).".format(
            *self.args
        )


def lazy_zeros(size: int) -> np.ndarray:
    """Bytes that cost nothing until they are touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, max(size, 1), flags), np.uint8)


class Allocation:
    """`size` bytes at `ptr`, between margins so wide that an overrun reaches no neighbour."""

    def __init__(self, size: int, device_id: int) -> None:
        margin = -(-max(size, 1 << 24) // mmap.PAGESIZE) * mmap.PAGESIZE + _ALIGNMENT
        pages = lazy_zeros(2 * margin + 2 * size)
        self.size, self.device_id, self.margin = size, device_id, margin
        self.bytes = pages[margin:][:size]
        # No kernel gets this far without a fault, so the flags can lie in the margin.
        self.written = pages[margin + size :][:size]
        self.ptr = pages.ctypes.data + margin

    def owned_by(self, owner: object) -> "Allocation":
        """Another library's handle on the same bytes, as a DLPack import has."""
        alias = copy.copy(self)
        alias.owners = self, owner
        return alias

    def is_near(self, address: int) -> bool:
        """Whether a pointer derives from this one. Only an access through it must be inside."""
        return -self.margin <= address - self.ptr < self.size + self.margin


class Heap:
    """The memory of one device. An allocation is freed with the last array that views it."""

    def __init__(self, device_id: int, capacity: int) -> None:
        self.device_id, self.capacity = device_id, capacity
        self.peak = 0
        """The most bytes that were ever in use."""
        self._live: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def used(self) -> int:
        with self._lock:
            return sum(_rounded(allocation.size) for allocation in self._live)

    def allocate(self, size: int) -> Allocation:
        with self._lock:
            if self.used + _rounded(size) > self.capacity:
                gc.collect()  # As CuPy does before it gives up.
            needed = self.used + _rounded(size)
            if needed > self.capacity:
                raise OutOfMemoryError(size, self.used)
            allocation = Allocation(size, self.device_id)
            self._live.add(allocation)
            self.peak = max(self.peak, needed)
            return allocation

    def find(self, address: int) -> Allocation | None:
        with self._lock:
            return next((each for each in self._live if each.is_near(address)), None)


def _rounded(size: int) -> int:
    return -(-size // _GRANULE) * _GRANULE
