"""Working memory that is kept between blocks and calls, and so stays in cache and paged in."""

from collections.abc import Callable
from math import prod
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from gpuconv._core.dtypes import Array, DType
from gpuconv._core.problem import Shape

T = TypeVar("T")

_ALIGNMENT = 64
_KEPT_BYTES = 64 << 20
"""The most that idle scratch holds on to, over all threads."""
_BOOKKEEPING_BYTES = 1 << 18
_KEPT_VIEWS = 256


def arranged(cells: Array, shape: Shape, order: Shape) -> Array:
    """A flat array's first cells as an array whose axes lie in `order`, outermost first."""
    stored = cells[: prod(shape)].reshape([shape[axis] for axis in order])
    return stored.transpose([order.index(axis) for axis in range(len(order))])


class Cancelled(Exception):
    """Another thread of this call has failed or was interrupted."""


class Scratch:
    """Named buffers for one thread. Asking for a name again gives the same memory."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.failures: list[BaseException] = []
        """Of the call that this thread works for."""
        self._buffers: dict[str, Array] = {}
        self._views: dict[Any, Any] = {}

    def array(self, name: str, shape: Shape, dtype: DType, order: Shape | None = None) -> Array:
        """An uninitialised array, C-contiguous or `arranged`."""
        view: Array | None = self._views.get(key := (name, shape, dtype, order))
        if view is None:
            cells = self._bytes(name, prod(shape) * dtype.itemsize).view(dtype)
            view = cells.reshape(shape) if order is None else arranged(cells, shape, order)
            self._keep(key, view)
        return view

    def bound(self, bind: Callable[["Scratch"], T]) -> T:
        """``bind(self)``, remembered: making views costs as much as a small block's arithmetic."""
        views: T | None = self._views.get(bind)
        if views is None:
            self._keep(bind, views := bind(self))
        return views

    def checkpoint(self) -> None:
        """Call this in long loops: only the main thread sees Ctrl-C, and it waits for the rest."""
        if self.failures:
            raise Cancelled

    def _keep(self, key: Any, views: Any) -> None:
        if len(self._views) >= _KEPT_VIEWS:
            self._views.clear()
        self._views[key] = views

    def _bytes(self, name: str, count: int) -> Array:
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._views.clear()
            self.nbytes += count - len(self._buffers.pop(name, ()))
            raw = np.empty(count + _ALIGNMENT, np.uint8)
            self._buffers[name] = raw[-raw.ctypes.data % _ALIGNMENT :][:count]
        return self._buffers[name][:count]


_idle: dict[int, Scratch] = {}
"""By the thread that last used it, in whose core's cache it may still be."""


def borrow() -> Scratch:
    return _idle.pop(get_ident(), None) or Scratch()


def give_back(scratch: Scratch) -> None:
    """Keep it, at the expense of the threads that have been idle for longest."""
    _idle[get_ident()] = scratch
    total = 0
    for thread, kept in reversed(_idle.copy().items()):
        total += kept.nbytes + _BOOKKEEPING_BYTES
        if total > _KEPT_BYTES:
            _idle.pop(thread, None)
