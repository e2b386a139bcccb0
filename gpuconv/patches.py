"""Cutting work into blocks, and copying out the padded input that one block reads."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .geometry import Axis, PaddingMode, Phase, as_slice, ceil_div, sources
from .problem import Problem, Shape

Block = tuple[range, ...]

_MAX_RUNS = 5
"""Along one axis. With more, one gather is cheaper than a copy for each combination of runs."""


def block_shape(
    extents: Sequence[int],
    cost: Callable[[Shape], float] = prod,
    *,
    limit: float,
    order: Iterable[int] | None = None,
    least: Shape | None = None,
) -> Shape:
    """The shape of even blocks that cost at most `limit`, cutting the axes in `order`.

    By default the outermost axis goes first, so that a block is consecutive in row-major order.
    No axis is cut much shorter than `least`, even if the blocks then cost more.

    >>> block_shape((3, 10, 4), limit=30)
    (1, 5, 4)
    """
    shape = [max(1, extent) for extent in extents]
    for axis in range(len(shape)) if order is None else order:
        if cost(tuple(shape)) <= limit:
            break

        def exceeds(size: int, axis: int = axis) -> bool:
            return cost((*shape[:axis], size, *shape[axis + 1 :])) > limit

        largest = max(1, bisect_left(range(1, shape[axis]), True, key=exceeds))
        largest = max(largest, least[axis]) if least else largest
        shape[axis] = ceil_div(shape[axis], ceil_div(shape[axis], largest))
    return tuple(shape)


def cube_shape(shape: Shape, cost: Callable[[Shape], float], limit: float, first: int) -> Shape:
    """Halve the longest axis from `first` on until the cost fits. Cubes have the least halo."""
    while cost(shape) > limit and max(shape[first:]) > 1:
        at = shape.index(max(shape[first:]), first)
        shape = (*shape[:at], ceil_div(shape[at], 2), *shape[at + 1 :])
    return shape


def cut(whole: Sequence[range], shape: Shape) -> Iterator[Block]:
    """The blocks of a box, in row-major order."""
    pairs = zip(whole, shape, strict=True)
    return product(*([r[at : at + n] for at in range(0, len(r), n)] for r, n in pairs))


def box(extents: Iterable[int]) -> Block:
    return tuple(map(range, extents))


def slices(block: Iterable[range]) -> tuple[slice, ...]:
    return tuple(map(as_slice, block))


def trailing(block: Iterable[range]) -> Any:
    """The index of these ranges along an array's last axes."""
    return (..., *slices(block))


def inside(positions: range, size: int) -> range:
    """Which of these ascending positions are in ``range(size)``."""
    return range(bisect_left(positions, 0), bisect_left(positions, size))


def some_taps(axis: Axis, taps: range) -> Axis:
    """The same windows with only some consecutive taps."""
    return axis.swapped().part(taps).swapped()._replace(overhang=0)


def covering(axis: Axis, cells: range) -> range:
    """The outputs whose windows span any of these consecutive cells."""
    starts = axis.positions(0)
    return range(bisect_left(starts, cells.start - axis.span + 1), bisect_left(starts, cells.stop))


def rebased(axis: Axis, cells: range) -> Axis:
    """The same windows on an input that holds only these consecutive cells."""
    return axis._replace(size=len(cells), before=axis.before + cells.start)


def phase_problem(problem: Problem, phases: Sequence[Phase]) -> Problem:
    """The convolution that computes one phase of an input gradient."""
    return problem.but(
        kind="conv",
        axes=tuple(phase.axis for phase in phases),
        channels=problem.filters,
        filters=problem.channels,
        x=problem.dtypes.y,
        y=problem.dtypes.x,
        padding_mode="zeros",
    )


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


def _runs(positions: range, size: int, mode: PaddingMode) -> list[tuple[slice, slice]] | None:
    """Pairs of a slice of the positions and the cells that it holds. None if there are many."""
    real = inside(positions, size)
    runs = [(as_slice(real), as_slice(positions[as_slice(real)]))] if real else []
    for side in (range(real.start), range(real.stop, len(positions))) if mode != "zeros" else ():
        if not side:
            continue
        cells = sources(positions[as_slice(side)], size, mode)
        steps = np.diff(cells)
        turns = np.flatnonzero(steps[1:] != steps[:-1]) + 2
        if len(runs) + len(turns) >= _MAX_RUNS:
            return None
        for start, stop in pairwise([0, *turns.tolist(), len(side)]):
            first, last = int(cells[start]), int(cells[stop - 1])
            step = (last - first) // max(1, stop - start - 1) or 1  # A repeated cell broadcasts.
            runs.append((as_slice(side[start:stop]), as_slice(range(first, last + step, step))))
    return runs


def _assign(target: Any, source: Any) -> None:
    target[...] = source


class Patch:
    """How to copy the cells that some windows read, padding included, into a dense array.

    It works on the trailing axes of NumPy and CuPy arrays alike.
    """

    def __init__(self, axes: Sequence[Axis], mode: PaddingMode = "zeros") -> None:
        compacted = [compact(axis) for axis in axes]
        self.axes = tuple(axis for axis, _ in compacted)
        """The windows, as they lie in the copy."""
        self.shape = tuple(axis.size for axis in self.axes)
        self.copies: list[tuple[Any, Any]] = []
        self.blanks: list[Any] = []
        self._gathered: list[tuple[list[range], int]] = []
        self._mode = mode
        pieces = [(held, axis.size) for axis, (_, held) in zip(axes, compacted, strict=True)]
        runs = [_runs(held[0], size, mode) if len(held) == 1 else None for held, size in pieces]
        found = [run for run in runs if run is not None]
        if [] in found or any(axis.size == 0 for axis in axes):
            self.blanks.append(...)
        elif len(found) < len(axes):
            self._gathered = pieces
        else:
            for combination in product(*found):
                to, source = zip(*combination, strict=True)
                self.copies.append(((..., *to), (..., *source)))
            for number, run in enumerate(found if mode == "zeros" else ()):
                real, rest = run[0][0], [slice(None)] * (len(axes) - 1 - number)
                sides = range(real.start), range(real.stop, self.shape[number])
                self.blanks += [(..., as_slice(side), *rest) for side in sides if side]
        self.view = None if any(a.padded for a in axes) or not self.copies else self.copies[0][1]
        """The index that gives the patch without a copy, if there is one."""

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
            tables = [self._table(held, size) for held, size in self._gathered]
            target[...] = source[(..., *np.ix_(*tables))]
            for later, table in enumerate(reversed(tables) if self._mode == "zeros" else ()):
                target[(..., np.flatnonzero(table < 0), *[slice(None)] * later)] = blank

    def _table(self, held: list[range], size: int) -> NDArray[np.intp]:
        return np.concatenate([sources(positions, size, self._mode) for positions in held])
