"""Filling a padded copy: a few loads from the source, then copies within the copy itself."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ..caches import cached
from ..geometry import PaddingMode, as_slice, evenly_spaced, period, sources
from .tape import Tape


class Filling(NamedTuple):
    """How to fill one axis of a padded copy. Slices count from the start of each array."""

    loads: list[tuple[slice, slice]]
    """Cells of the copy, and of the source. A single cell is repeated."""
    echoes: list[tuple[slice, slice]]
    """Cells of the copy, and those of it that they repeat. They are copied in order."""
    blanks: list[slice]
    """Cells of the copy that get `cval`."""


@cached
def filling(positions: range, held: range, size: int, mode: PaddingMode) -> Filling:
    """Fill `positions` from a source that holds the cells `held` of an axis of this size."""
    real = range(max(positions.start, held.start), min(positions.stop, held.stop))
    loads = [(_within(real, positions), _within(real, held))]
    sides = range(positions.start, real.start), range(real.stop, positions.stop)
    if mode == "zeros":
        return Filling(loads, [], [_within(side, positions) for side in sides if side])
    echoes: list[tuple[slice, slice]] = []
    for side in filter(None, sides):
        filled = period(size, mode) or len(side)
        cells = sources(side[:filled], size, mode)
        in_copy = real.start <= cells.min() and cells.max() < real.stop
        copies, origin = (echoes, positions) if in_copy else (loads, held)
        for at, run in evenly_spaced(cells):
            copies.append((_within(side[at], positions), _within(run, origin)))
        while rest := side[filled : 2 * filled]:  # After one period, double what is there.
            echoes.append((_within(rest, positions), _within(side[: len(rest)], positions)))
            filled *= 2
    return Filling(loads, echoes, [])


def _within(cells: range, origin: range) -> slice:
    """The index of these cells in an array that holds `origin`."""
    return as_slice(range(cells.start - origin.start, cells.stop - origin.start, cells.step))


def fill(
    tape: Tape,
    cells: Any,
    fillings: Sequence[Filling],
    cvals: Mapping[int, float],
    load: Callable[[Any, tuple[slice, ...]], None],
) -> None:
    """Fill `cells`. `load` takes a part of them, and the index of its source."""
    for loads in product(*(along.loads for along in fillings)):
        target, index = zip(*loads, strict=True)
        load(cells[target], index)

    # Each axis extends all that the axes before it have filled, and so fills the corners.
    filled = [_hull([target for target, _ in along.loads]) for along in fillings]
    for axis, along in enumerate(fillings):
        filled[axis] = slice(None)
        lines, outer = cells[tuple(filled)], (slice(None),) * axis
        for side, echoed in along.echoes:
            tape.copy(lines[(*outer, side)], lines[(*outer, echoed)])
        for side in along.blanks:
            tape.copy(lines[(*outer, side)], cvals[axis])


def _hull(parts: Sequence[slice]) -> slice:
    return slice(min(part.start for part in parts), max(part.stop for part in parts))
