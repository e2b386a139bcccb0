"""Working memory that is kept between blocks and calls, and so stays in cache and paged in."""

from math import prod
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..problem import Shape

_ALIGNMENT = 64
_KEPT_BYTES = 32 << 20
"""The most that idle scratch holds on to, over all threads."""
_KEPT_VIEWS = 256


class Scratch:
    """Named buffers for one thread. Asking for a name again gives the same memory."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._buffers: dict[str, Array] = {}
        self._views: dict[Any, Array] = {}

    def array(self, name: str, shape: Shape, dtype: DType, order: Shape | None = None) -> Array:
        """An uninitialised array, whose axes lie in memory in `order`, outermost first."""
        view = self._views.get(key := (name, shape, dtype, order))
        if view is None:
            view = self._bytes(name, prod(shape) * dtype.itemsize).view(dtype)
            if order is None:
                view = view.reshape(shape)
            else:
                view = view.reshape([shape[axis] for axis in order])
                view = view.transpose([order.index(axis) for axis in range(len(order))])
            if len(self._views) >= _KEPT_VIEWS:
                self._views.clear()
            self._views[key] = view
        return view

    def _bytes(self, name: str, count: int) -> Array:
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._views.clear()
            self.nbytes += count - len(self._buffers.pop(name, ()))
            raw = np.empty(count + _ALIGNMENT, np.uint8)
            self._buffers[name] = raw[-raw.ctypes.data % _ALIGNMENT :][:count]
        return self._buffers[name][:count]


_idle: list[Scratch] = []


def borrow() -> Scratch:
    try:
        return _idle.pop()
    except IndexError:
        return Scratch()


def give_back(scratch: Scratch) -> None:
    if scratch.nbytes + sum([other.nbytes for other in _idle]) <= _KEPT_BYTES:
        _idle.append(scratch)
