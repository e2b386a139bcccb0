"""``algorithm="tune"``: time the promising configurations, and remember the fastest right one."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import gcd

import numpy as np

from gpuconv._core import disk
from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import Array, is_half, is_whole
from gpuconv._core.geometry import power_of_two
from gpuconv._core.problem import Problem
from gpuconv._cuda.selfcheck import TENSOR_CORES

from .benches import Bench, Rig

MOST_TIMED = 12
_MAX_COST_RATIO = 5
"""A configuration is timed only if it is modelled to cost at most this many times the best."""
_AFFORDABLE_SECONDS = 1.0
"""The longest that `direct` may be modelled to take, to serve as the reference."""
_TRANSFORMS = "fft", "winograd"
_REPEATS, _ENOUGH_SECONDS = 5, 0.02
_COMPARED_CELLS = 1 << 20

_lock = threading.RLock()
"""Timings that overlap would spoil each other."""


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def sample(problem: Problem, limit_bytes: int) -> Problem:
    """The same layer on fewer samples, and then on fewer cells, until it is small enough."""
    while problem.nbytes > limit_bytes:
        longest = max(problem.axes, key=lambda axis: axis.out)
        fewer = min(longest.out // 2, longest.size // 2 // longest.stride)
        if problem.batch > 1:
            problem = problem.but(batch=problem.batch // 2)
        elif fewer:
            axes, size = list(problem.axes), longest.size - fewer * longest.stride
            axes[axes.index(longest)] = longest._replace(size=size, out=longest.out - fewer)
            problem = problem.but(axes=tuple(axes))
        else:
            break
    return problem


def _entry(bench: Bench) -> str:
    """The name of the file for this machine and for sizes within a factor of two."""
    problem = bench.problem
    axes = tuple(a._replace(size=power_of_two(a.size), out=0, overhang=0) for a in problem.axes)
    similar = problem.but(axes=axes, batch=power_of_two(problem.batch))
    alignment = gcd(problem.axes[-1].size, 8)
    return disk.digest(repr((bench.device, bench.machine(), similar, alignment)).encode())


def _sealed(entry: str, configuration: Configuration) -> bytes:
    """A file's text. Its checksum shows damage, and a file that was meant for another entry."""
    checksum = disk.digest(f"{entry} {configuration.name}".encode())
    return f"{configuration.name} {checksum}\n".encode()


def remembered(bench: Bench, listed: Sequence[Configuration]) -> Configuration | None:
    entry = _entry(bench)
    texts = {text for _, text in disk.read("tuned", entry)}
    return next((one for one in listed if texts and _sealed(entry, one) in texts), None)


def winner(
    bench: Bench, listed: Sequence[Configuration], trusted: Callable[[Configuration], bool]
) -> Configuration | None:
    """The fastest of these. None if that cannot be found out now, in a capture or on a full GPU."""
    with _lock:
        if (found := remembered(bench, listed)) or not bench.can_time():
            return found
        with suppress(MemoryError):
            found = _race(bench, list(filter(trusted, promising(listed))), _reference(listed))
            disk.write("tuned", entry := _entry(bench), _sealed(entry, found))
        return found


def promising(listed: Sequence[Configuration]) -> list[Configuration]:
    """Each algorithm's best, the rest of the menus, and a spread of what is on none."""
    limit = _MAX_COST_RATIO * min(one.seconds for one in listed)
    menus = [one for one in listed if one.on_menu and one.seconds <= limit]
    firsts = {one.algorithm: one for one in reversed(menus)}.values()
    menus = sorted(menus, key=lambda one: one not in firsts)[:MOST_TIMED]
    others = [one for one in listed if not one.on_menu and one.seconds <= limit / 2]
    room = min(MOST_TIMED - len(menus), len(others))
    # Ranks that grow as squares take more of the cheaper ones.
    places = {max(n, n * n * len(others) // room**2) for n in range(room)}
    return [*menus, *(others[place] for place in sorted(places))]


def _reference(listed: Sequence[Configuration]) -> Configuration:
    """`direct` if that is affordable, or else the cheapest that only multiplies and adds."""
    plain = [one for one in listed if one.algorithm not in (*TENSOR_CORES, *_TRANSFORMS)]
    direct = (one for one in plain if one.algorithm == "direct")
    return next((one for one in direct if one.seconds <= _AFFORDABLE_SECONDS), plain[0])


def measure(rig: Rig, configuration: Configuration, run: Callable[[], None]) -> float:
    """A configuration's seconds: the best of a few runs."""
    times = [rig.elapsed(run)]
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        times.append(rig.elapsed(run))
    return min(times)


def _race(bench: Bench, entrants: list[Configuration], reference: Configuration) -> Configuration:
    """The fastest entrant whose result is the reference's. Slower ones need no check."""
    rig, times = bench.rig(), {}
    run_reference, *runs = rig.build([reference, *entrants])
    wanted = rig.results(run_reference)
    for entrant, run in zip(entrants, runs, strict=True):
        with suppress(MemoryError):
            times[entrant] = measure(rig, entrant, run), run
    for entrant, (_, run) in sorted(times.items(), key=lambda item: item[1][0]):
        if _agree(bench.problem, rig.results(run), wanted):
            return entrant
        warnings.warn(
            f"gpuconv's {entrant.name!r} does not match {reference.algorithm!r} here, "
            "so tuning leaves it out; please report this, with the call's shapes",
            RuntimeWarning,
            stacklevel=2,
        )
    return reference


def _agree(problem: Problem, found: list[Array], wanted: list[Array]) -> bool:
    """Whole numbers sum exactly. Transforms and divisions round, by far less than a lost term."""
    (values, *indices), (right, *right_indices) = found, wanted
    if not all(map(np.array_equal, indices, right_indices)):
        return False
    fast = problem.precision == "fast"
    of_largest = 1e-3 if fast else 1e-5
    last_place = 2**-7 if is_half(values.dtype) and (fast or problem.pooling) else 0
    # Floats that are rounded into integers may fall on either side of a half.
    tie = 1 if is_whole(values.dtype) and not is_whole(problem.dtype) else 0
    for start in range(0, len(values), _COMPARED_CELLS):
        ours, theirs = (a[start : start + _COMPARED_CELLS].astype(complex) for a in (values, right))
        largest = np.nanmax(np.abs(theirs), initial=1)
        if not np.allclose(ours, theirs, last_place, of_largest * largest + tie, equal_nan=True):
            return False
    return True
