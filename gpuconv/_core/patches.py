"""Copying out the padded input that one block reads."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import Array
from .geometry import Axis, PaddingMode, as_slice, evenly_spaced, sources
from .partition import Block, inside, slices

_MAX_RUNS = 5
"""Along one axis. With more, one gather is cheaper than a copy for each combination of runs."""


def compact(axis: Axis) -> tuple[Axis, list[range]]:
    """An unpadded axis with the same windows, and the positions that its cells hold.

    It leaves out wide gaps, so its size is in proportion to the work, whatever the dilation.
    """
    stride, dilation = axis.stride * (axis.out > 1), axis.dilation * (axis.taps > 1)
    step = gcd(stride, dilation) or 1
    held = axis.reach[::step]
    cells = axis.taps * axis.out
    if len(held) <= 2 * cells:
        steps = stride // step or 1, dilation // step or 1
        return Axis(len(held), axis.taps, *steps, 0, axis.out), [held]
    if axis.taps <= axis.out:
        by_tap = [axis.positions(tap) for tap in range(axis.taps)]
        return Axis(cells, axis.taps, 1, axis.out, 0, axis.out), by_tap
    by_output = [axis.swapped().positions(output) for output in range(axis.out)]
    return Axis(cells, axis.taps, axis.taps, 1, 0, axis.out), by_output


def padding_runs(positions: range, size: int, mode: PaddingMode) -> Iterator[tuple[range, range]]:
    """Runs of ascending positions, each with the evenly spaced cells that it stands for.

    Zero padding is in no run. One cell for many positions is repeated.

    >>> list(padding_runs(range(-2, 5), 4, "reflect"))
    [(range(-2, 0), range(2, 0, -1)), (range(0, 4), range(0, 4)), (range(4, 5), range(2, 3))]
    """
    real = inside(positions, size)
    for side in (range(real.start), real, range(real.stop, len(positions))):
        some = positions[as_slice(side)]
        if some and side is real:
            yield some, some
        elif some and mode != "zeros":
            for at, cells in evenly_spaced(sources(some, size, mode)):
                yield some[at], cells


def _runs(positions: range, size: int, mode: PaddingMode) -> list[tuple[slice, slice]] | None:
    """Pairs of a slice of the positions and the cells that it holds. None if there are many."""
    runs = list(islice(padding_runs(positions, size, mode), _MAX_RUNS + 1))
    if len(runs) > _MAX_RUNS:
        return None
    return [
        (slice(positions.index(some[0]), positions.index(some[-1]) + 1), as_slice(cells))
        for some, cells in runs
    ]


def _table(held: list[range], axis: Axis) -> NDArray[np.intp]:
    return np.concatenate([sources(positions, axis.size, axis.mode) for positions in held])


def _overhang(held: list[range], axis: Axis) -> Any:
    """The index of the positions past the padding, which no mode fills."""
    if len(held) == 1:
        return slice(bisect_left(held[0], axis.end), None)
    return np.flatnonzero(np.concatenate(held) >= axis.end)


def _assign(target: Any, source: Any) -> None:
    target[...] = source


class Patch:
    """How to copy the cells that some windows read, padding included, into a dense array.

    It works on the trailing axes of NumPy and CuPy arrays alike.
    """

    def __init__(self, axes: Sequence[Axis]) -> None:
        compacted = [compact(axis) for axis in axes]
        self.axes = tuple(axis for axis, _ in compacted)
        """The windows, as they lie in the copy."""
        self.shape = tuple(axis.size for axis in self.axes)
        self.copies: list[tuple[Any, Any]] = []
        """Pairs of an index of the copy and one of the source."""
        self.blanks: list[Any] = []
        """Indices of the copy that stand for no cell."""
        self._gathered: list[tuple[list[range], Axis]] = []
        """Each axis with the positions that it holds, if one gather replaces the copies."""
        pieces = [(held, axis) for axis, (_, held) in zip(axes, compacted, strict=True)]
        runs = [_runs(held[0], a.size, a.mode) if len(held) == 1 else None for held, a in pieces]
        few_runs = [along for along in runs if along is not None]
        if [] in few_runs or any(axis.size == 0 for axis in axes):
            self.blanks.append(...)
        elif len(few_runs) < len(axes):
            self._gathered = pieces
        else:
            self._copy_by_runs(axes, few_runs)
        self._overhangs = [
            (..., _overhang(held, axis), *[slice(None)] * later)
            for later, (held, axis) in enumerate(reversed(pieces))
            if axis.overhang and axis.mode != "zeros"
        ]
        self.view = None if any(a.padded for a in axes) or not self.copies else self.copies[0][1]
        """The index that gives the patch without a copy, if there is one."""

    def _copy_by_runs(self, axes: Sequence[Axis], runs: list[list[tuple[slice, slice]]]) -> None:
        """A copy for each combination of runs, and a blank for each side of zero padding."""
        for combination in product(*runs):
            to, source = zip(*combination, strict=True)
            self.copies.append(((..., *to), (..., *source)))
        for number, axis in enumerate(axes):
            if axis.mode == "zeros":
                [(real, _)] = runs[number]
                later_axes = [slice(None)] * (len(axes) - 1 - number)
                sides = range(real.start), range(real.stop, self.shape[number])
                self.blanks += [(..., as_slice(side), *later_axes) for side in sides if side]

    def fill(
        self,
        source: Any,
        target: Any,
        blank: Any = 0,
        copy: Callable[[Any, Any], None] = _assign,
        blanked: bool = False,
    ) -> None:
        """Copy and cast. Padding that stands for no cell gets `blank`, unless it has already."""
        for index in () if blanked else self.blanks:
            target[index] = blank
        for to, cells in self.copies:
            copy(target[to], source[cells])
        if self._gathered:
            tables = [_table(held, axis) for held, axis in self._gathered]
            target[...] = source[(..., *np.ix_(*tables))]
            for later, table in enumerate(reversed(tables)):
                target[(..., np.flatnonzero(table < 0), *[slice(None)] * later)] = blank
        for index in self._overhangs:
            target[index] = blank


def wrapped(x: Array, positions: Block) -> Array:
    """The cells at these positions of an array that repeats: a view, unless they pass an end."""
    pairs = list(zip(positions, x.shape, strict=True))
    if all(some.start >= 0 and some.stop <= size for some, size in pairs):
        return x[slices(positions)]
    patch = Patch([Axis(size, 1, mode="circular").cells_at(some) for some, size in pairs])
    patch.fill(x, copy := np.empty_like(x, shape=patch.shape))
    return copy
