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
    echoes: list[tuple[slice, slice | Array]]
    """Cells of the copy, and those that they repeat, counted from the start of the first load."""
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
        cells = sources(side, size, mode)
        runs = _runs(cells)
        if real.start <= cells.min() and cells.max() < real.stop:
            _, first = next(runs)
            echoed = _within(first, real) if next(runs, None) is None else cells - real.start
            plan.echoes.append((_within(side, positions), echoed))
        else:
            plan.loads.extend(
                (_within(side[at], positions), _within(run, held)) for at, run in runs
            )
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
        real = lines[(*along, plan.loads[0][0])]
        for side, echoed in plan.echoes:
            if isinstance(echoed, slice):
                tape.copy(lines[(*along, side)], real[(*along, echoed)])
            else:
                tape.take(lines[(*along, side)], real, echoed, axis)
        for side in plan.blanks:
            tape.copy(lines[(*along, side)], cvals[axis])


def _hull(parts: Sequence[slice]) -> slice:
    return slice(min(part.start for part in parts), max(part.stop for part in parts))
