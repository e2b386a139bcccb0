"""Running blocks on every core, with BLAS held to one thread meanwhile.

NumPy releases the GIL in copies, ufuncs and products, so whole blocks overlap, where BLAS's own
threads would share only the products. We use as many threads as BLAS was allowed, which is how
``OMP_NUM_THREADS`` and `threadpoolctl` limit this package too.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod, sqrt
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, box
from gpuconv._core.problem import Shape

from . import blas
from .scratch import Scratch, borrow, give_back

T = TypeVar("T")

CORES = os.cpu_count() or 1
"""Plans count every core, even those that the process may not use: the blocks decide the bits."""
_SCRATCH_BYTES = 128 << 20
"""For all threads of a call together."""
_SECONDS_PER_THREAD = 100e-6
"""The least work that repays waking a thread (measured on two Zen 5 cores)."""
_KEPT_PLANS = 1024
_PLAN_BYTES = 4 << 10
_UFUNC_BUFFER = 1024
"""NumPy copies rows shorter than its buffer, which doubles the time of long ones."""


def worthwhile(seconds: float) -> int:
    """How many threads this much single-threaded work can keep busy.

    They take turns for Python's share of each block, so more threads need longer blocks too.
    """
    return max(1, min(CORES, int(sqrt(2 * seconds / _SECONDS_PER_THREAD))))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else CORES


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
                charge(_PLAN_BYTES)
                self._kept[index] = plan
        return plan


class _Team:
    """The helper threads, which belong to the whole process."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()
        self._helpers = 0

    def hire(self, count: int) -> None:
        with self._lock:
            while self._helpers < count:
                threading.Thread(target=self._serve, name="gpuconv", daemon=True).start()
                self._helpers += 1

    def _serve(self) -> None:
        np.seterr(all="ignore")
        _thread.in_team = True
        with ExitStack() as stack:
            blas.lower(stack, per_thread=True)
            while True:
                self.jobs.get()()


class _Thread(threading.local):
    in_team = False


_team, _thread = _Team(), _Thread()


def _after_fork() -> None:
    """The child has none of the threads."""
    global _team
    _team = _Team()
    blas.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@np.errstate(all="ignore")  # This restores the buffer size too.
def run_blocks(
    work: Callable[[T, Scratch], None],
    blocks: Sequence[T],
    threads: int,
    scratch_bytes: float,
    uses_blas: bool = True,
) -> None:
    """Call `work` for each block, on at most `threads` threads that each need so much scratch.

    `work` multiplies matrices with `blas.matmul`.
    """
    if _thread.in_team:  # The helpers are busy with the call that this one is part of.
        return _share(work, blocks, _team, 0)
    threads = min(threads, len(blocks), int(_SCRATCH_BYTES / scratch_bytes))
    if threads > 1:
        threads = min(threads, *blas.allowed_threads() or [_usable_cores()])
    with blas.on_one_thread(at_once=uses_blas):
        _share(work, blocks, _team, threads - 1)


def _share(
    work: Callable[[T, Scratch], None], blocks: Sequence[T], team: _Team, helpers: int
) -> None:
    todo = deque(range(len(blocks)))
    failures: list[BaseException] = []

    def drain(take: Callable[[], int]) -> None:
        scratch = borrow()
        scratch.failures = failures
        np.setbufsize(_UFUNC_BUFFER)
        while True:
            try:
                index = take()
            except IndexError:
                break
            scratch.checkpoint()
            work(blocks[index], scratch)
        scratch.failures = []
        give_back(scratch)

    if helpers < 1:
        return drain(todo.popleft)

    # A helper holds its seat while it works. So the caller waits for the helpers that came, and not
    # for those that are busy with other calls, which will find nothing left to do.
    seats = [threading.Lock() for _ in range(helpers)]

    def assist(seat: threading.Lock) -> None:
        with seat:
            try:
                with blas.on_one_thread(at_once=False):
                    drain(todo.pop)  # From the far end, so that repeated calls find warm caches.
            except BaseException as failure:
                failures.append(failure)

    def wait() -> None:
        for seat in seats:
            with seat:
                pass

    team.hire(helpers)
    try:
        _thread.in_team = True
        for seat in seats:
            team.jobs.put(partial(assist, seat))
        drain(todo.popleft)
        wait()
    except BaseException as failure:
        failures.append(failure)
        wait()
    finally:
        _thread.in_team = False
    if failures:
        raise failures[0]
