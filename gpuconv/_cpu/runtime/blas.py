"""Holding BLAS to one thread while ours run, and giving the user's limit back afterwards."""

import threading
from functools import cache
from typing import Any

Held = list[tuple[Any, int]]
"""Libraries, and the limit that each had."""


@cache
def libraries(*, per_thread: bool) -> list[Any]:
    """The loaded BLAS libraries whose limit belongs to a thread, or to the whole process."""
    from threadpoolctl import ThreadpoolController  # Only now: it takes milliseconds.

    return [
        library
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
        if per_thread
        == (library.internal_api == "mkl" or library.info().get("threading_layer") == "openmp")
    ]


def _set(library: Any, count: int) -> None:
    # From 3.8 on, threadpoolctl ignores every thread but the first to set OpenBLAS's limit. The
    # last call to end may be in any thread, and the user's own limits must go on working.
    disown = getattr(library, "clear_controlling_thread", lambda force: None)
    disown(force=True)
    library.set_num_threads(count)
    disown(force=True)


def hold(held: Held, per_thread: bool) -> None:
    """Set one thread, noting each limit first, so that Ctrl-C cannot lose it."""
    for library in libraries(per_thread=per_thread):
        held.append((library, count := library.get_num_threads() or 1))
        if count > 1:
            _set(library, 1)


def restore(held: Held) -> None:
    for library, count in held:
        if count > 1:
            _set(library, count)
    held.clear()


class ProcessLimit:
    """The process-wide limit, held from the first of some overlapping calls to the last."""

    def __init__(self) -> None:
        self.held: Held = []
        self._lock = threading.RLock()
        self._calls: set[object] = set()

    def enter(self, call: object) -> None:
        with self._lock:
            self._calls.add(call)
            if not self.held:
                hold(self.held, per_thread=False)

    def leave(self, call: object) -> None:
        with self._lock:
            self._calls.discard(call)
            if not self._calls:
                restore(self.held)
