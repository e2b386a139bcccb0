"""Filling a padded copy: a few loads from the source, then copies within the copy itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ..caches import cached
from ..dtypes import Array
from ..geometry import PaddingMode, as_slice, sources
from .tape import Tape


class Border(NamedTuple):
    """How to fill one axis of a padded copy. Slices count from the start of each array."""

    loads: list[tuple[slice, slice]]
    """Cells of the copy, and of the source. A single cell is repeated."""
    echoes: list[tuple[slice, slice]]
    """Cells of the copy, and those of it that they repeat. They are copied in order."""
    blanks: list[slice]


@cached
def border(positions: range, held: range, size: int, mode: PaddingMode) -> Border:
    """Fill `positions` from a source that holds the cells `held` of an axis of this size."""
    real = range(max(positions.start, held.start), min(positions.stop, held.stop))
    plan = Border([(_within(real, positions), _within(real, held))], [], [])
    sides = range(positions.start, real.start), range(real.stop, positions.stop)
    for side in filter(None, sides):
        if mode == "zeros":
            plan.blanks.append(_within(side, positions))
            continue
        # Every other mode repeats itself, so a long side is filled by doubling its start.
        period = {"replicate": len(side), "circular": size, "symmetric": 2 * size}.get(
            mode, max(1, 2 * size - 2)
        )
        cells = sources(side[:period], size, mode)
        if real.start <= cells.min() and cells.max() < real.stop:
            copies, origin = plan.echoes, positions
        else:
            copies, origin = plan.loads, held
        copies += [(_within(side[at], positions), _within(run, origin)) for at, run in _runs(cells)]
        while rest := side[period : 2 * period]:
            plan.echoes.append((_within(rest, positions), _within(side[: len(rest)], positions)))
            period *= 2
    return plan


def _within(cells: range, origin: range) -> slice:
    return as_slice(range(cells.start - origin.start, cells.stop - origin.start, cells.step))


def _runs(cells: Array) -> Iterator[tuple[slice, range]]:
    """Cut indices into evenly spaced runs."""
    steps = np.diff(cells)
    turns = np.flatnonzero(steps[1:] != steps[:-1]) + 2
    for start, stop in pairwise([0, *turns.tolist(), len(cells)]):
        if start < stop:
            first, last = int(cells[start]), int(cells[stop - 1])
            step = (last - first) // max(1, stop - start - 1) or 1
            yield slice(start, stop), range(first, last + step, step)


def fill(
    tape: Tape,
    cells: Any,
    borders: Sequence[Border],
    cvals: Mapping[int, float],
    load: Callable[[Any, tuple[slice, ...]], None],
) -> None:
    """Fill `cells`. `load` takes a part of them, and the index of its source."""
    for loads in product(*(plan.loads for plan in borders)):
        target, index = zip(*loads, strict=True)
        load(cells[target], index)

    # Each axis extends all that the axes before it have filled, and so fills the corners.
    filled = [_hull([target for target, _ in plan.loads]) for plan in borders]
    for axis, plan in enumerate(borders):
        filled[axis] = slice(None)
        lines, along = cells[tuple(filled)], (slice(None),) * axis
        for side, echoed in plan.echoes:
            tape.copy(lines[(*along, side)], lines[(*along, echoed)])
        for side in plan.blanks:
            tape.copy(lines[(*along, side)], cvals[axis])


def _hull(parts: Sequence[slice]) -> slice:
    return slice(min(part.start for part in parts), max(part.stop for part in parts))
