"""Weights that never change, so that what depends on them alone is worked out once.

An algorithm wraps each such step in `derived`. For an ordinary weight that just runs the step. For
any view of an array that a `Constants` holds, as a prepared operator's does, the result is kept.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

T = TypeVar("T")


class Constants:
    """Some NumPy or CuPy arrays that nobody writes to, and all that was derived from them."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}
        self._arrays: list[Any] = []

    def hold(self, array: T) -> T:
        self._arrays.append(array)  # Which also keeps its identity from being reused.
        _holders[id(_memory(array))] = self
        return array


_holders: WeakValueDictionary[int, Constants] = WeakValueDictionary()


def _memory(array: Any) -> object:
    """The owner of an array's memory, which all its views share."""
    if isinstance(array, np.ndarray):
        return array.base if isinstance(array.base, np.ndarray) else array
    return getattr(array, "data", array).mem  # A CuPy array, or a bare pointer.


def is_constant(array: Any) -> bool:
    return id(_memory(array)) in _holders


def _key(array: Any, step: Hashable) -> Hashable:
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return step, address, array.shape, array.strides, array.dtype


def already_derived(array: Any, step: Hashable) -> Any:
    """What `derived` has kept for a constant array, or None."""
    return _holders[id(_memory(array))].results.get(_key(array, step))


def derived(array: Any, step: Hashable, make: Callable[[], T]) -> T:
    """``make()``, which must depend on nothing but `array` and `step`, and is never written to.

    If it is an array, then what is derived from it in turn is kept too.
    """
    holder = _holders.get(id(_memory(array)))
    if holder is None:
        return make()
    if (key := _key(array, step)) not in holder.results:
        made = make()
        is_memory = hasattr(made, "strides") or hasattr(made, "mem")
        holder.results[key] = holder.hold(made) if is_memory else made
    result: T = holder.results[key]
    return result
