"""Importing Numba, which may be absent or broken, and compiling with it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gpuconv._core.algorithm import Unsupported, require
from gpuconv._core.dtypes import DType

Loop = Callable[..., None]

_lock = threading.Lock()
_broken = False


# A fork waits for the compiler, so that the child inherits none of Numba's locks while it is held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def _installed() -> bool:
    return find_spec("numba") is not None


def available() -> bool:
    """As far as is known without importing it."""
    return not _broken and _installed()


@contextmanager
def _loops() -> Iterator[Any]:
    """Whatever goes wrong in Numba leaves the work to the other algorithms."""
    global _broken
    require(available())
    try:
        with _lock:
            yield import_module(".loops", __package__)
    except Exception as error:
        _broken = True
        logging.getLogger("gpuconv").warning("Numba failed, so NumPy takes over: %r", error)
        raise Unsupported from error


@cache
def lanes(dtype: DType) -> int:
    """In a slot."""
    with _loops() as loops:
        return int(loops.REGISTER_BYTES) // dtype.itemsize


@cache
def loop(name: str, dtype: DType, source: DType, *constants: int) -> Loop:
    """One of `loops`, compiled or read from Numba's cache on disk."""
    with _loops() as loops:
        compiled: Loop = loops.compile_loop(getattr(loops, name), dtype, source, *constants)
        return compiled
