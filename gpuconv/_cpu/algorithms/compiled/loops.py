"""The compiled loops. They know no geometry: all of it is in the tables that they walk.

A term's cell, for a slot of a plane, is at the sum of the three's offsets in `x`. Terms come in the
reproducible order. Each function here returns the loop for some constants. Where the lanes are
channels (`across`), the planes are the inner loop, because they are then neighbours in memory.
"""

from collections.abc import Callable
from typing import Any

from numba import config, from_dtype, njit, types

from gpuconv._core.dtypes import Array, DType

from .tables import FILTERS, SLOTS, Loop
from .vectors import (
    REGISTER_BYTES,
    add,
    add_to,
    filled,
    first_lanes,
    if_beats,
    load,
    load_some,
    multiply,
    store,
    take,
)

if config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and vectors exist only in compiled code")

_SLOTS_BY_FILTERS = REGISTER_BYTES // 16
"""Their sums take half of the registers."""


def compile_loop(make: Callable[..., Loop], dtype: DType, *constants: Any) -> Loop:
    loop, cell = make(*constants), from_dtype(dtype)
    # The name tells loops apart, both in Numba's cache and among the symbols that it links.
    parts = (make.__name__, dtype, *constants, "checked" * bool(config.BOUNDSCHECK))
    loop.__qualname__ = "_".join(map(str, parts))
    table, source = (types.Array(item, 1, "C", readonly=True) for item in (types.int64, cell))
    tables = types.UniTuple(table, 4), types.UniTuple(table, 3), table
    signature = types.none(*tables, source, source, cell[::1], cell[::1])
    try:
        compiled: Loop = njit(signature, nogil=True, cache=True)(loop)
    except Exception:  # No folder can be written, or a file in it is damaged in any way.
        compiled = njit(signature, nogil=True)(loop)
    return compiled


def convolve(step: int, across: bool, lanes: int) -> Loop:
    def loop(planes: Any, slots: Any, terms: Array, x: Array, w: Array, y: Array, _: Array) -> None:
        (plane_x, plane_y, plane_w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        steps = len(slot_x) // SLOTS
        for outer in range(steps if across else len(plane_x)):
            for inner in range(len(plane_x) if across else steps):
                p, s = (inner, outer * SLOTS) if across else (outer, inner * SLOTS)
                base, first, starts = plane_x[p], plane_w[p], take(slot_x, s, SLOTS)
                sums = filled(x, SLOTS, 0)
                for t in range(len(terms)):
                    cells = load(x, base + terms[t], starts, step)
                    if across:
                        products = multiply(cells, load(w, first * lanes, (t * lanes,), 1))
                    else:
                        products = multiply(cells, take(w, first + t, 1)[0])
                    sums = add(sums, products)
                targets, counts = take(slot_y, s, SLOTS), take(slot_lanes, s, SLOTS)
                store(y, plane_y[p], targets, counts, plane_lanes[p], sums)

    return loop


def convolve_filters(step: int) -> Loop:
    """`FILTERS` consecutive planes share their cells, and so their loads."""
    width = _SLOTS_BY_FILTERS

    def loop(planes: Any, slots: Any, terms: Array, x: Array, w: Array, y: Array, _: Array) -> None:
        (plane_x, plane_y, plane_w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        for p in range(0, len(plane_x), FILTERS):
            base, firsts = plane_x[p], take(plane_w, p, FILTERS)
            for s in range(0, len(slot_x), width):
                starts = take(slot_x, s, width)
                a = b = c = d = filled(x, width, 0)
                for t in range(len(terms)):
                    cells = load(x, base + terms[t], starts, step)
                    a = add(a, multiply(cells, take(w, firsts[0] + t, 1)[0]))
                    b = add(b, multiply(cells, take(w, firsts[1] + t, 1)[0]))
                    c = add(c, multiply(cells, take(w, firsts[2] + t, 1)[0]))
                    d = add(d, multiply(cells, take(w, firsts[3] + t, 1)[0]))
                targets, counts = take(slot_y, s, width), take(slot_lanes, s, width)
                store(y, plane_y[p], targets, counts, plane_lanes[p], a)
                store(y, plane_y[p + 1], targets, counts, plane_lanes[p + 1], b)
                store(y, plane_y[p + 2], targets, counts, plane_lanes[p + 2], c)
                store(y, plane_y[p + 3], targets, counts, plane_lanes[p + 3], d)

    return loop


def correlate(step: int, lanes: int) -> Loop:
    """Add to a weight gradient, which has a slot of sums for each term. Terms come in `SLOTS`."""

    def loop(planes: Any, slots: Any, terms: Array, x: Array, y: Array, w: Array, _: Array) -> None:
        (plane_x, plane_y, plane_w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        for p in range(len(plane_x)):
            for t in range(0, len(terms), SLOTS):
                starts, sums = take(terms, t, SLOTS), filled(x, SLOTS, 0)
                for s in range(len(slot_x)):
                    count = min(slot_lanes[s], plane_lanes[p])
                    cells = load(x, plane_x[p] + slot_x[s], starts, step)
                    products = multiply(cells, load_some(y, plane_y[p] + slot_y[s], count))
                    sums = add(sums, first_lanes(products, count))
                add_to(w, (plane_w[p] + t) * lanes, 1, sums)

    return loop


def pool(step: int, across: bool, summing: bool, minimum: bool, numbered: bool) -> Loop:
    """If `numbered`, `taps` gets the number of each window's winning term, laid out as `y` is."""

    def loop(
        planes: Any, slots: Any, terms: Array, x: Array, _: Array, y: Array, taps: Array
    ) -> None:
        (plane_x, plane_y, _w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        steps = len(slot_x) // SLOTS
        for outer in range(steps if across else len(plane_x)):
            for inner in range(len(plane_x) if across else steps):
                p, s = (inner, outer * SLOTS) if across else (outer, inner * SLOTS)
                base, starts, winners = plane_x[p], take(slot_x, s, SLOTS), filled(x, SLOTS, 0)
                state = load(x, base + terms[0], starts, step)
                if summing:  # A sum starts at +0.
                    state = add(winners, state)
                for t in range(1, len(terms)):
                    cells = load(x, base + terms[t], starts, step)
                    if numbered:
                        winners = if_beats(cells, state, minimum, filled(x, SLOTS, t), winners)
                    if summing:
                        state = add(state, cells)
                    else:
                        state = if_beats(cells, state, minimum, cells, state)
                targets, counts = take(slot_y, s, SLOTS), take(slot_lanes, s, SLOTS)
                store(y, plane_y[p], targets, counts, plane_lanes[p], state)
                if numbered:
                    store(taps, plane_y[p], targets, counts, plane_lanes[p], winners)

    return loop


def add_to_winners(step: int, across: bool) -> Loop:
    def loop(
        planes: Any, slots: Any, terms: Array, y: Array, taps: Array, x: Array, _: Array
    ) -> None:
        (plane_x, plane_y, _w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        for outer in range(len(slot_x) if across else len(plane_x)):
            for inner in range(len(plane_x) if across else len(slot_x)):
                p, s = (inner, outer) if across else (outer, inner)
                base, first = plane_x[p] + slot_x[s], plane_y[p] + slot_y[s]
                for lane in range(min(slot_lanes[s], plane_lanes[p])):
                    # Unsigned indices spare Numba the test for negative ones.
                    window = types.uint64(first + lane)
                    tap = types.uint64(types.int32(taps[window]))
                    x[types.uint64(base + lane * step + terms[tap])] += y[window]

    return loop


def add_to_windows(step: int) -> Loop:
    """With the terms from last to first, each cell meets its windows in row-major order."""

    def loop(
        planes: Any, slots: Any, terms: Array, y: Array, _y: Array, x: Array, _: Array
    ) -> None:
        (plane_x, plane_y, _w, plane_lanes), (slot_x, slot_y, slot_lanes) = planes, slots
        for p in range(len(plane_x)):
            for t in range(len(terms) - 1, -1, -1):
                for s in range(len(slot_x)):
                    count = min(slot_lanes[s], plane_lanes[p])
                    shares = load_some(y, plane_y[p] + slot_y[s], count)
                    add_to(x, plane_x[p] + slot_x[s] + terms[t], step, shares)

    return loop
