"""Overlapping transfers with work: pinned buffers, and threads that each have a stream."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from gpuconv._core.dtypes import Array

from .device import Runtime, memory_order

T = TypeVar("T")
R = TypeVar("R")

LANES = 4
"""One thread copies host memory at a fraction of the bus's rate, so several take turns on it."""
_LARGEST_PINNED = 64 << 20
"""Pinned memory cannot be swapped and stays in CuPy's pool, so larger arrays go the plain way."""

_lanes: WeakKeyDictionary[Runtime, dict[int, ThreadPoolExecutor]] = WeakKeyDictionary()
"""They last, because CuPy's pool keeps freed memory by stream."""


def _enter_lane(cuda: Any, device: int) -> None:
    cuda.Device(device).use()  # Leaving a `with` block would make a context on device 0.
    cuda.Stream(non_blocking=True).use()
    np.seterr(all="ignore")


def in_lanes(gpu: Runtime, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, several at a time on the current device. None is still running when it ends."""
    device, pools = gpu.current_device(), _lanes.setdefault(gpu, {})
    if device not in pools:
        pools[device] = ThreadPoolExecutor(LANES, "gpuconv", _enter_lane, (gpu.cupy.cuda, device))
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pools[device].submit(work, item))
            if len(running) > LANES:
                yield running[0].result()
                running.popleft()
        while running:
            yield running[0].result()
            running.popleft()
    finally:
        wait([future for future in running if not future.cancel()])


class Staging:
    """Transfers on the current stream that do not wait. Leaving the block completes them all."""

    def __init__(self, gpu: Runtime) -> None:
        self._gpu = gpu
        self._buffers: list[Array] = []
        self._deliveries: list[tuple[Array, Array]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._gpu.synchronise()
        for target, buffer in () if failure else self._deliveries:
            target[...] = buffer

    def _pinned(self, like: Any) -> Array:
        memory = self._gpu.cupy.cuda.alloc_pinned_memory(like.nbytes)
        self._buffers.append(np.frombuffer(memory, np.uint8, like.nbytes).view(like.dtype))
        return self._buffers[-1].reshape(like.shape)

    def upload(self, array: Array) -> Any:
        if not 0 < array.nbytes <= _LARGEST_PINNED:
            return self._gpu.upload(array)
        copy, order = self._gpu.empty_like(array), memory_order(array)
        dense = copy.transpose(*order)
        buffer = self._pinned(dense)
        buffer[...] = array.transpose(order)
        dense.set(buffer)
        return copy

    def download(self, array: Any, out: Array) -> None:
        """`array` is dense, in the order in which `out` lies in memory."""
        if not 0 < array.nbytes <= _LARGEST_PINNED:
            self._gpu.download(array, out)
            return
        order = memory_order(out)
        dense = array.transpose(*order)
        dense.get(out=(buffer := self._pinned(dense)), blocking=False)
        self._deliveries.append((out.transpose(order), buffer))
