"""Matrix products with BLAS held to one thread, and the user's limit given back afterwards.

The limit belongs to the whole process in most builds of OpenBLAS. threadpoolctl then lets only one
thread at a time change it, in a ``with`` block that this thread must also leave. So the thread that
lowered the limit lifts it when its own work ends, and if another call is still running, that call's
next product lowers it again. No product overlaps the change, which could alter its bits.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuconv._core.dtypes import FLOAT64, Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.summation import LONGEST_RUN, is_long


@cache
def controller(*, per_thread: bool) -> Any:
    """Of the loaded BLAS libraries whose limit belongs to a thread, or to the whole process."""
    from threadpoolctl import ThreadpoolController  # Only now: it takes milliseconds.

    loaded = ThreadpoolController().select(user_api="blas")
    paths = [
        info["filepath"]
        for info in loaded.info()
        if per_thread == (info["internal_api"] == "mkl" or info.get("threading_layer") == "openmp")
    ]
    return loaded.select(filepath=paths)


def limits(*, per_thread: bool) -> list[int]:
    libraries = controller(per_thread=per_thread).lib_controllers
    return [library.get_num_threads() or 1 for library in libraries]


def lower(stack: ExitStack, *, per_thread: bool) -> Any:
    """Hold BLAS to one thread until `stack` closes. Returns the limiter, if there was a change."""
    if max(limits(per_thread=per_thread), default=1) == 1:
        return None
    # This notes the limits without changing them, so Ctrl-C cannot lose them.
    limiter = stack.enter_context(controller(per_thread=per_thread).limit())
    for library in controller(per_thread=per_thread).lib_controllers:
        library.set_num_threads(1)
    if max(limits(per_thread=per_thread)) > 1:  # Another thread is in charge of the limit.
        stack.close()
        return None
    return limiter


class _ProcessLimit:
    def __init__(self) -> None:
        self.holder: threading.Thread | None = None
        self.limiter: Any = None
        self._users_limits: list[int] = []
        self._stack = ExitStack()
        self._lock = threading.RLock()
        self._seats: WeakKeyDictionary[threading.Thread, threading.RLock] = WeakKeyDictionary()
        """A thread holds its seat while it multiplies."""

    def users_limits(self) -> list[int]:
        with self._lock:
            return self._users_limits if self.limiter else limits(per_thread=False)

    def hold(self) -> None:
        with self._lock:
            self._seats.setdefault(threading.current_thread(), threading.RLock())
            if self.holder is None:
                self.holder = threading.current_thread()
                self._users_limits = limits(per_thread=False)
                self.limiter = lower(self._stack, per_thread=False)

    def release(self) -> None:
        """Lift the limit, if this thread is the one that holds it."""
        if self.holder is not threading.current_thread():
            return
        with self._lock, self._stack:
            limiter, self.holder, self.limiter = self.limiter, None, None
            for seat in list(self._seats.values()) if limiter else ():
                with seat:
                    pass

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        while True:
            if seat := self._seats.get(threading.current_thread()):
                with seat:
                    if self.holder is not None:
                        np.matmul(a, b, out=out)
                        return
            self.hold()


_limit = _ProcessLimit()


def after_fork() -> None:
    """The child has none of the other threads, so nobody in it would lift their limit."""
    global _limit
    inherited, _limit = _limit, _ProcessLimit()
    if inherited.limiter:
        inherited.limiter.restore_original_limits()


def allowed_threads() -> list[int]:
    """The limit that the user has left each library with."""
    return [*_limit.users_limits(), *limits(per_thread=True)]


@contextmanager
def on_one_thread(at_once: bool) -> Iterator[None]:
    """The block in which a thread may call `matmul`.

    A caller lowers the limit `at_once`: inside its user's ``threadpool_limits``, no helper could.
    """
    limit = _limit
    with ExitStack() as stack:
        try:
            if at_once:
                lower(stack, per_thread=True)
                limit.hold()
            yield
        finally:
            limit.release()


def matmul(a: Array, b: Array, out: Array) -> None:
    """``out[...] = a @ b``. Long sums are cut into runs here, as BLAS makes no promise to."""
    terms = a.shape[-1]
    if not is_long(terms, out.dtype):
        _limit.matmul(a, b, out)
        return
    step, total = ceil_div(terms, ceil_div(terms, LONGEST_RUN)), np.zeros_like(out, FLOAT64)
    for at in range(0, terms, step):
        _limit.matmul(a[..., at : at + step], b[..., at : at + step, :], out)
        total += out
    out[...] = total
