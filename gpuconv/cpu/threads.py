"""Running blocks on every core, with BLAS held to one thread meanwhile.

NumPy releases the GIL in copies, ufuncs and products, so whole blocks overlap, where BLAS's own
threads would share only the products. We use as many threads as BLAS was allowed, which is how
``OMP_NUM_THREADS`` and `threadpoolctl` limit this package too.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from ..geometry import ceil_div
from ..patches import Block, box
from ..problem import Shape
from .scratch import Scratch, borrow, give_back

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SCRATCH_BYTES = 96 << 20
"""For all threads of a call together."""
_SECONDS_PER_THREAD = 60e-6
"""The least work that repays waking a thread (measured on two Zen 5 cores)."""
_KEPT_PLANS = 1024


def worthwhile(seconds: float) -> int:
    """How many threads this much single-threaded work can keep busy."""
    return max(1, min(CORES, int(seconds / _SECONDS_PER_THREAD)))


def shared_evenly(
    extents: Sequence[int], shape: Shape, threads: int, order: Sequence[int]
) -> Shape:
    """Cut a few blocks further, along an axis in `order`, so that no thread is left idle."""
    counts = list(map(ceil_div, extents, shape))
    if prod(counts) % threads == 0 or prod(counts) >= 6 * threads:
        return shape
    options = []
    for axis in order:
        others = prod(counts) // counts[axis]
        for count in range(counts[axis], counts[axis] + threads):
            size = ceil_div(extents[axis], count)
            rounds = ceil_div(others * ceil_div(extents[axis], size), threads)
            options.append((rounds * size / shape[axis], axis, size))
    best = min(options)[0]
    _, axis, size = next(option for option in options if option[0] <= 1.1 * best)
    return (*shape[:axis], size, *shape[axis + 1 :])


class Grid(Sequence[T]):
    """A plan for each block of a box. The first thousand are kept.

    Blocks come in row-major order, or with the axes nested as `order` says.
    """

    def __init__(
        self,
        extents: Sequence[int],
        shape: Shape,
        plan: Callable[[Block], T],
        order: Sequence[int] | None = None,
    ) -> None:
        self._whole, self._shape, self._plan = box(extents), shape, plan
        self._counts = list(map(ceil_div, extents, shape))
        self._order = range(len(shape)) if order is None else order
        self._length = prod(self._counts)
        self._kept: dict[int, T] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        plan = self._kept.get(index)
        if plan is None:
            rest, block = range(self._length)[index], list(self._whole)
            for axis in reversed(self._order):
                rest, at = divmod(rest, self._counts[axis])
                block[axis] = block[axis][at * self._shape[axis] : (at + 1) * self._shape[axis]]
            plan = self._plan(tuple(block))
            if index < _KEPT_PLANS:
                self._kept[index] = plan
        return plan


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController  # Only now: it takes milliseconds.

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _Team:
    """The helper threads and the BLAS limit, both of which belong to the whole process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.helpers = 0
        self.calls: set[object] = set()
        self.allowed: list[int] = []
        """Each library's own limit, while ours is in force."""

    def enter(self, call: object) -> int:
        """Hold BLAS to one thread, and say how many it was allowed."""
        with self.lock:
            self.calls.add(call)
            if not self.allowed:
                self.allowed = [library.get_num_threads() or 1 for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            return min(self.allowed, default=CORES)

    def leave(self, call: object) -> None:
        with self.lock:
            self.calls.discard(call)
            if not self.calls:
                self.restore()

    def restore(self) -> None:
        for number, count in enumerate(self.allowed):
            _libraries()[number].set_num_threads(count)
        self.allowed = []

    def hire(self, count: int) -> None:
        with self.lock:
            while self.helpers < count:
                threading.Thread(target=self._serve, name="gpuconv", daemon=True).start()
                self.helpers += 1

    def _serve(self) -> None:
        np.seterr(all="ignore")
        while True:
            self.jobs.get()()


_team = _Team()


def _after_fork() -> None:
    """The child has none of the threads, and nobody in it will lift their limit."""
    global _team
    inherited, _team = _team, _Team()
    inherited.restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_blocks(
    work: Callable[[T, Scratch], None], blocks: Sequence[T], threads: int, scratch_bytes: float
) -> None:
    """Call `work` for each block, on at most `threads` threads that each need so much scratch."""
    team, call = _team, object()
    try:
        threads = min(threads, team.enter(call), len(blocks), int(_SCRATCH_BYTES / scratch_bytes))
        _share(work, blocks, team, threads - 1)
    finally:
        team.leave(call)


def _share(
    work: Callable[[T, Scratch], None], blocks: Sequence[T], team: _Team, helpers: int
) -> None:
    todo = iter(range(len(blocks)))
    errors: list[BaseException] = []

    def drain() -> None:
        scratch = borrow()
        try:
            for index in todo:
                work(blocks[index], scratch)
        finally:
            deque(todo, 0)  # After a failure or Ctrl-C, nobody starts another block.
        give_back(scratch)

    if helpers < 1:
        return drain()

    # A helper works only while it holds a seat. The caller takes every seat before it returns, so
    # it waits for the helpers that came, and not for those that are busy with other calls.
    seats = [threading.Lock() for _ in range(helpers)]
    free = list(seats)

    def assist() -> None:
        seat = free.pop()
        if seat.acquire(blocking=False):
            try:
                drain()
            except BaseException as error:
                errors.append(error)
            finally:
                seat.release()

    team.hire(helpers)
    try:
        for _ in seats:
            team.jobs.put(assist)
        drain()
    finally:
        deque(todo, 0)
        for seat in seats:
            seat.acquire()
    if errors:
        raise errors.pop()
