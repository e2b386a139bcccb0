"""The compiled loops. They know no geometry: all of it is in the tables that they walk.

Each function here returns the loop for some constants. A loop takes a block's schedule of `tiles`,
the `source` that windows slide over, the same as `in_place` if it needs no conversion, the array
`outputs` with a cell for each window, and `scratch` for a tile.

Where the lanes are channels (`across`), the planes are the inner loop, because they are then
neighbours in memory.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints
from zlib import crc32

from numba import config, from_dtype, njit, types

from gpuconv._core.dtypes import Array, DType

from .jit import Loop
from .schedules import CELLS, FILTER, TILE, X, Y
from .sides import (
    Side,
    copy_in,
    copy_out,
    fetch_ahead,
    fill,
    pooling_of,
    side_of,
    tables_of,
)
from .tables import TERM, Table, Tables
from .vectors import (
    REGISTER_BYTES,
    add,
    add_product,
    add_slots,
    as_integers,
    cell_at,
    divide,
    filled,
    if_beats,
    if_below,
    load,
    load_some,
    put,
    store,
    take,
    take_every,
    weave,
)
from .walk import BANK, SLOTS

if config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and vectors exist only in compiled code")

_WIDTH = REGISTER_BYTES // 16
"""Slots for each member of a bank, whose sums then take half of the registers."""
_SOURCES = crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
"""Numba would notice a change to this file, but not to the layout of the tables that it reads."""


def compile_loop(
    make: Callable[..., Loop], dtype: DType, source: DType, turned: bool, *constants: Any
) -> Loop:
    loop = make(REGISTER_BYTES // dtype.itemsize, turned or None, *constants)
    # The name tells loops apart, both in Numba's cache and among the symbols that it links.
    parts = (make.__name__, dtype, source, turned, *constants, "checked" * bool(config.BOUNDSCHECK))
    loop.__qualname__ = "_".join(map(str, (*parts, _SOURCES)))

    def flat(item: Any) -> Any:
        return types.Array(item, 1, "C", readonly=True)

    known = {Table: flat(types.int64), Array: flat(from_dtype(dtype)), type(None): types.none}
    known |= {bool: types.boolean, int: types.int64, float: types.float64}
    typed = {name: known[hint] for name, hint in get_type_hints(loop).items()}
    typed["source"] = flat(from_dtype(source))
    signature = typed.pop("return")(*typed.values())
    options = {"nogil": True, "no_cfunc_wrapper": True}
    try:
        compiled: Loop = njit(signature, cache=True, **options)(loop)
    except Exception:  # No folder can be written, or a file in it is damaged in any way.
        compiled = njit(signature, **options)(loop)
    return compiled


def convolve(lanes: int, turned: Any, step: int, across: bool, woven: bool, fused: bool) -> Loop:
    """Each filter has so many `terms` among the `weights`. `biases` may be empty."""

    def loop(
        tiles: Table,
        source: Array,
        in_place: Array,
        outputs: Array,
        scratch: Array,
        weights: Array,
        terms: int,
        biases: Array,
        relu: bool,
    ) -> None:
        zeros = filled(weights, _WIDTH, 0)

        def factor(values: Array, number: int) -> Any:
            return load(values, number * lanes, (0,), 1) if across else cell_at(values, number)

        def bank_sums(
            t: Tables, x: Side, base: int, starts: Any, first: int, stop: int, w: int
        ) -> Any:
            a = b = c = d = zeros
            for term in range(first, stop, TERM):
                offset, for_a, for_b, for_c, for_d = take(t.terms, term, TERM)
                cells = load(x.cells, base + offset, starts, step)
                if for_a >= 0:
                    a = add_product(a, cells, factor(weights, w + for_a), fused)
                if for_b >= 0:
                    b = add_product(b, cells, factor(weights, w + for_b), fused)
                if for_c >= 0:
                    c = add_product(c, cells, factor(weights, w + for_c), fused)
                if for_d >= 0:
                    d = add_product(d, cells, factor(weights, w + for_d), fused)
            if woven:
                (a, b), (c, d) = weave(a, b), weave(c, d)
            return a, b, c, d

        def finish(t: Tables, y: Side, sums: Any, member: int, number: int, p: int, s: int) -> None:
            if len(biases):
                sums = add(sums, factor(biases, number + cell_at(t.member_filter, member)))
            if relu:
                sums = if_beats(zeros, sums, False, zeros, sums)
            to = y.start + cell_at(t.plane_y, p) + cell_at(t.member_y, member)
            counts = take(t.counts, member * len(t.slot_x) + s, _WIDTH)
            most = cell_at(t.plane_lanes, p) if across else lanes
            store(y.cells, to, take(t.slot_y, s, _WIDTH), counts, most, sums)

        for tile in range(0, len(tiles), TILE):
            t, done = tables_of(tiles, tile), 0
            planes, slots, members = len(t.plane_x), len(t.slot_x), len(t.member_y)
            steps = planes * (members // BANK) * (slots // _WIDTH)
            x = side_of(tiles, tile, X, source, in_place, scratch, steps)
            y = side_of(tiles, tile, Y, outputs, outputs, scratch, steps)
            copy_in(x, 0, turned, lanes)
            for outer in range(1 if across else planes):
                for m in range(0, members, BANK):
                    first, stop = take(t.bank_terms, m // BANK * 2, 2)
                    for s in range(0, slots, _WIDTH):
                        for p in range(planes) if across else range(outer, outer + 1):
                            fetch_ahead(x, done)
                            fetch_ahead(y, done)
                            done += 1
                            base, starts = x.start + t.plane_x[p], take(t.slot_x, s, _WIDTH)
                            number = tiles[tile + FILTER] + t.plane_filter[p]
                            a, b, c, d = bank_sums(t, x, base, starts, first, stop, number * terms)
                            finish(t, y, a, m, number, p, s)
                            finish(t, y, b, m + 1, number, p, s)
                            finish(t, y, c, m + 2, number, p, s)
                            finish(t, y, d, m + 3, number, p, s)
            copy_out(y, turned, lanes)

    return loop


def correlate(lanes: int, turned: Any, step: int, across: bool) -> Loop:
    """Add to a weight `gradient`, which has a slot of sums for each of a filter's `terms`."""

    def loop(
        tiles: Table,
        source: Array,
        in_place: Array,
        outputs: Array,
        scratch: Array,
        gradient: Array,
        terms: int,
    ) -> None:
        def added(t: Tables, y: Side, sums: Any, cells: Any, member: int, p: int, s: int) -> Any:
            count = take(t.counts, member * len(t.slot_x) + s, 1)[0]
            count = min(count, cell_at(t.plane_lanes, p)) if across else count
            at = cell_at(t.plane_y, p) + cell_at(t.member_y, member) + cell_at(t.slot_y, s)
            factor = load_some(y.cells, y.start + at, count)
            # The other lanes may hold anything, and zero times that may be NaN.
            return if_below(count, add_product(sums, cells, factor, True), sums)

        zeros = filled(gradient, _WIDTH, 0)
        for tile in range(0, len(tiles), TILE):
            t, done = tables_of(tiles, tile), 0
            planes, slots, members = len(t.plane_x), len(t.slot_x), len(t.member_y)
            steps = planes * (len(t.terms) // (_WIDTH * TERM)) * (slots // SLOTS)
            x = side_of(tiles, tile, X, source, in_place, scratch, steps)
            y = side_of(tiles, tile, Y, outputs, outputs, scratch, steps)
            copy_in(x, 0, turned, lanes)
            copy_in(y, 0, turned, lanes)
            for p in range(planes):
                base, w = (
                    x.start + t.plane_x[p],
                    (tiles[tile + FILTER] + t.plane_filter[p]) * terms,
                )
                for m in range(0, members, BANK):
                    first, stop = take(t.bank_terms, m // BANK * 2, 2)
                    for term in range(first, stop, _WIDTH * TERM):
                        starts = take_every(t.terms, term, _WIDTH, TERM)
                        a = b = c = d = zeros
                        for s in range(slots):
                            if s % SLOTS == 0:
                                fetch_ahead(x, done)
                                fetch_ahead(y, done)
                                done += 1
                            cells = load(x.cells, base + cell_at(t.slot_x, s), starts, step)
                            a, b = (
                                added(t, y, a, cells, m, p, s),
                                added(t, y, b, cells, m + 1, p, s),
                            )
                            c, d = (
                                added(t, y, c, cells, m + 2, p, s),
                                added(t, y, d, cells, m + 3, p, s),
                            )
                        add_slots(gradient, w, take_every(t.terms, term + 1, _WIDTH, TERM), a)
                        add_slots(gradient, w, take_every(t.terms, term + 2, _WIDTH, TERM), b)
                        add_slots(gradient, w, take_every(t.terms, term + 3, _WIDTH, TERM), c)
                        add_slots(gradient, w, take_every(t.terms, term + 4, _WIDTH, TERM), d)

    return loop


def pool(lanes: int, turned: Any, step: int, across: bool, summing: bool, minimum: bool) -> Loop:
    in_turn = tuple(range(0, SLOTS * lanes, lanes))

    def loop(
        tiles: Table, source: Array, in_place: Array, outputs: Array, scratch: Array, blank: float
    ) -> None:
        for tile in range(0, len(tiles), TILE):
            t, divisors = tables_of(tiles, tile), pooling_of(tiles, tile, outputs).by_slot
            planes, steps = len(t.plane_x), len(t.slot_x) // SLOTS
            x = side_of(tiles, tile, X, source, in_place, scratch, planes * steps)
            y = side_of(tiles, tile, Y, outputs, outputs, scratch, planes * steps)
            copy_in(x, blank, turned, lanes)
            for outer in range(steps if across else planes):
                for inner in range(planes if across else steps):
                    p, s = (inner, outer * SLOTS) if across else (outer, inner * SLOTS)
                    done = outer * (planes if across else steps) + inner
                    fetch_ahead(x, done)
                    fetch_ahead(y, done)
                    base, starts = x.start + t.plane_x[p], take(t.slot_x, s, SLOTS)
                    state = load(x.cells, base, starts, step)
                    if summing:  # A sum starts at +0.
                        state = add(filled(outputs, SLOTS, 0), state)
                    for term in range(TERM, t.bank_terms[1], TERM):
                        cells = load(x.cells, base + cell_at(t.terms, term), starts, step)
                        if summing:
                            state = add(state, cells)
                        else:
                            state = if_beats(cells, state, minimum, cells, state)
                    if summing:
                        state = divide(state, load(divisors, s * lanes, in_turn, 1))
                    targets, counts = take(t.slot_y, s, SLOTS), take(t.counts, s, SLOTS)
                    store(y.cells, y.start + t.plane_y[p], targets, counts, t.plane_lanes[p], state)
            copy_out(y, turned, lanes)

    return loop


def search(
    lanes: int, turned: Any, step: int, across: bool, minimum: bool, doubling: bool, backward: bool
) -> Loop:
    """Find each window's winner, as its offset from the window's first cell.

    Forward, `outputs` gets the winning cells, and `indices`, which is laid out alike, their places.
    `backward`, `outputs` are added to those cells of `gradient`.
    """
    in_turn, whole = tuple(range(0, SLOTS * lanes, lanes)), (lanes,) * SLOTS

    def loop(
        tiles: Table,
        source: Array,
        in_place: Array,
        outputs: Array,
        scratch: Array,
        blank: float,
        indices: Table,
        gradient: Array,
    ) -> None:
        def widen(cells: Array, offsets: Array, distance: int) -> None:
            """Each cell stands for a window that starts there. Join it with a later one."""
            apart = filled(cells, SLOTS, distance)
            for at in range(0, len(cells) - distance - SLOTS * lanes, SLOTS * lanes):
                early, late = load(cells, at, in_turn, 1), load(cells, at + distance, in_turn, 1)
                moved = add(load(offsets, at + distance, in_turn, 1), apart)
                winners = if_beats(late, early, minimum, moved, load(offsets, at, in_turn, 1))
                store(offsets, at, in_turn, whole, lanes, winners)
                store(cells, at, in_turn, whole, lanes, if_beats(late, early, minimum, late, early))

        def contest(t: Tables, x: Side, offsets: Array, base: int, s: int, winners: Any) -> Any:
            best, starts = filled(offsets, SLOTS, blank), take(t.slot_x, s, SLOTS)
            for term in range(0, t.bank_terms[1], TERM):
                offset = cell_at(t.terms, term)
                cells = load(x.cells, base + offset, starts, step)
                own = (
                    load(offsets, base, starts, step)
                    if doubling
                    else filled(x.cells, SLOTS, offset)
                )
                winners = if_beats(cells, best, minimum, own, winners)
                best = if_beats(cells, best, minimum, cells, best)
            return best, winners

        for tile in range(0, len(tiles), TILE):
            t, pooling = tables_of(tiles, tile), pooling_of(tiles, tile, outputs)
            planes, steps, origin = len(t.plane_x), len(t.slot_x) // SLOTS, tiles[tile + CELLS]
            x = side_of(tiles, tile, X, source, in_place, scratch, planes * steps)
            y = sums = side_of(tiles, tile, Y, outputs, outputs, scratch, planes * steps)
            offsets = scratch[len(scratch) - len(x.cells) :]
            if doubling:
                fill(x.cells, blank, lanes)
                fill(offsets, 0, lanes)
            copy_in(x, blank, turned, lanes)
            if doubling:
                for distance in pooling.distances:
                    widen(x.cells, offsets, distance)
            if backward:
                sums = side_of(tiles, tile, CELLS, gradient, gradient, scratch, planes * steps)
                copy_in(y, 0, turned, lanes)
                fill(sums.cells, 0, lanes)
            for outer in range(steps if across else planes):
                for inner in range(planes if across else steps):
                    p, s = (inner, outer * SLOTS) if across else (outer, inner * SLOTS)
                    done = outer * (planes if across else steps) + inner
                    fetch_ahead(x, done)
                    fetch_ahead(sums, done)
                    base, to, most = t.plane_x[p], y.start + t.plane_y[p], t.plane_lanes[p]
                    firsts = load(pooling.by_slot, s * lanes, in_turn, 1)
                    best, winners = contest(t, x, offsets, base, s, firsts)
                    targets, counts = take(t.slot_y, s, SLOTS), take(t.counts, s, SLOTS)
                    if backward:
                        fetch_ahead(y, done)
                    else:
                        store(y.cells, to, targets, counts, most, best)
                    numbers = as_integers(winners)
                    for n in range(SLOTS):
                        first, window = base + cell_at(t.slot_x, s + n), to + targets[n]
                        for lane in range(min(counts[n], most)):
                            cell = first + lane * step + cell_at(numbers, n * lanes + lane)
                            if backward:
                                share = cell_at(y.cells, window + lane)
                                put(sums.cells, cell, cell_at(sums.cells, cell) + share)
                            else:
                                put(indices, window + lane, origin + cell_at(pooling.indices, cell))
            if backward:
                copy_out(sums, turned, lanes)

    return loop


def scatter(_lanes: int, _turned: Any) -> Loop:
    """Add each term in turn to the cell at its index, unless that is out of range."""

    def loop(cells: Array, indices: Table, source: Array) -> None:
        # Neighbouring wide windows mostly share their winner, whose sum then stays in a register.
        current, total = 0, cells[0]
        for number in range(len(indices)):
            index = cell_at(indices, number)
            if index != current:
                if not 0 <= index < len(cells):
                    continue
                put(cells, current, total)
                current, total = index, cell_at(cells, index)
            total += cell_at(source, number)
        put(cells, current, total)

    return loop
