"""What every loop does around its arithmetic: finding a tile's tables, and moving its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.extending import register_jitable

from gpuconv._core.dtypes import Array

from .forms import Pooling
from .schedules import RECIPE, TILE
from .staging import PIECE, Access
from .tables import Table, Tables
from .vectors import array_at, cell_at, filled, move, prefetch, store, take, turn

inlined: Callable[[Callable[..., Any]], Any] = register_jitable(forceinline=True)

_TABLES, _POOLING, _ACCESS = (len(kind._fields) for kind in (Tables, Pooling, Access))


class Side(NamedTuple):
    """One operand of one tile. The arithmetic finds it in `cells`, from `start` on."""

    cells: Array
    start: int
    array: Array
    origin: int
    pieces: Table
    pitches: tuple[int, int]
    blanks: bool
    next_origin: int
    next_lines: Table
    lines_a_step: int


@inlined
def _held(tiles: Table, tile: int, number: int, like: Array) -> Any:
    """One of a tile's `Recipe.held`."""
    directory = array_at(cell_at(tiles, tile + RECIPE), 2 * number + 2, tiles)
    address, length = take(directory, 2 * number, 2)
    return array_at(address, length, like)


@inlined
def tables_of(tiles: Table, tile: int) -> Tables:
    def held(number: int) -> Any:
        return _held(tiles, tile, number, tiles)

    planes, slots = (held(0), held(1), held(2), held(3)), (held(4), held(5))
    return Tables(*planes, *slots, held(6), held(7), held(8), held(9), held(10))


@inlined
def pooling_of(tiles: Table, tile: int, like: Array) -> Pooling:
    def held(number: int, like: Array) -> Any:
        return _held(tiles, tile, _TABLES + number, like)

    return Pooling(held(0, like), held(1, tiles), held(2, tiles))


@inlined
def side_of(
    tiles: Table, tile: int, which: int, array: Array, in_place: Array, scratch: Array, steps: int
) -> Side:
    """`in_place` is `array` in the dtype of the sums. The arithmetic takes so many `steps`."""
    first = _TABLES + _POOLING + which * _ACCESS
    start, stop, blanks, run_pitch, plane_pitch = take(_held(tiles, tile, first, tiles), 0, 5)
    origin, later = tiles[tile + which], min(tile + TILE, len(tiles) - TILE)
    lines = _held(tiles, later, first + 2, tiles)
    # Copies never write empty padding, so it stays as it is while the recipe does.
    changed = tile == 0 or tiles[tile - TILE + RECIPE] != tiles[tile + RECIPE]
    return Side(
        scratch[start:stop] if stop > start else in_place,
        0 if stop > start else origin,
        array,
        origin,
        _held(tiles, tile, first + 1, tiles),
        (run_pitch, plane_pitch),
        blanks > 0 and changed,
        tiles[later + which],
        lines,
        -(-len(lines) // max(1, steps)) if later > tile else 0,
    )


@inlined
def fetch_ahead(side: Side, step: int) -> None:
    """Ask for a share of the next tile, so that memory and arithmetic overlap."""
    first = step * side.lines_a_step
    for line in range(first, min(first + side.lines_a_step, len(side.next_lines))):
        prefetch(side.array, side.next_origin + cell_at(side.next_lines, line))


@inlined
def fill(cells: Array, value: float, lanes: int) -> None:
    for at in range(0, len(cells), lanes):
        store(cells, at, (0,), (lanes,), lanes, filled(cells, 1, value))


@inlined
def _copy_run(target: Array, to: int, source: Array, start: int, count: int, lanes: int) -> None:
    whole = count & -lanes
    for at in range(0, whole, lanes):
        move(target, to + at, source, start + at, None)
    if whole < count:
        move(target, to + whole, source, start + whole, count - whole)


@inlined
def copy_in(side: Side, blank: float, turned: bool | None, lanes: int) -> None:
    """None for False spares compiling the transposition."""
    if side.blanks:
        fill(side.cells, blank, lanes)
    for number in range(0, len(side.pieces), PIECE):
        there, here, count, planes = take(side.pieces, number, PIECE)
        there += side.origin
        if turned is None:
            _copy_run(side.cells, here, side.array, there, count, lanes)
        else:
            run_pitch, plane_pitch = side.pitches
            turn(side.cells, (here, plane_pitch, planes), side.array, (there, run_pitch, count))


@inlined
def copy_out(side: Side, turned: bool | None, lanes: int) -> None:
    for number in range(0, len(side.pieces), PIECE):
        there, here, count, planes = take(side.pieces, number, PIECE)
        there += side.origin
        if turned is None:
            _copy_run(side.array, there, side.cells, here, count, lanes)
        else:
            run_pitch, plane_pitch = side.pitches
            turn(side.array, (there, run_pitch, count), side.cells, (here, plane_pitch, planes))
