"""Arrays as the flat ones that the loops index, and tables for copying a tile in and out."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, sources
from gpuconv._core.partition import dense_steps, lattice
from gpuconv._core.problem import Problem, Shape

from .tables import Table
from .walk import Walk

_LINE_BYTES = 64
PIECE = 4
"""Entries for each piece of a copy."""

Map = tuple[Table, Table]
"""Along one axis: indices in the array, and those in the tile of the same cells."""


@cached
def _dense_span(shape: Shape, steps: Shape) -> tuple[bool, int]:
    """Whether an array is contiguous in some order of its axes, and how many cells it spans."""
    order = sorted(range(len(shape)), key=steps.__getitem__, reverse=True)
    pairs = zip(shape, steps, dense_steps(shape, order), strict=True)
    dense = all(size == 1 or step == expected for size, step, expected in pairs)
    return dense, 1 + sum(map(int.__mul__, shape, steps)) - sum(steps)


class Flat(NamedTuple):
    """The memory of an array ``(N, G, C, *spatial)`` from its first cell on, and its strides."""

    cells: Array
    steps: Shape

    @classmethod
    def of(cls, array: Array) -> Self:
        steps = tuple([stride // array.itemsize for stride in array.strides])
        dense, span = _dense_span(array.shape, steps)
        cells = array.ravel("K") if dense else as_strided(array, (span,), (array.itemsize,))
        return cls(cells, steps)

    def at(self, starts: Shape) -> Self:
        """From the cell with these leading indices on."""
        return type(self)(self.cells[sum(map(int.__mul__, starts, self.steps)) :], self.steps)


def suits(walk: Walk, shape: Shape, steps: Shape) -> bool:
    """Whether the lanes of a slot are adjacent."""
    expected = 1
    for axis in (1,) if walk.across else reversed(range(3 + walk.lane_axis, len(shape))):
        if shape[axis] > 1 and steps[axis] != expected:
            return False
        expected *= shape[axis]
    return True


class Operand(NamedTuple):
    array: Array
    flat: Flat | None
    """None unless the loops can reach it where it is, with whole vectors."""

    @classmethod
    def of(cls, array: Array, dtype: DType, walk: Walk) -> Self:
        if array.dtype != dtype or not array.flags.aligned or min(array.strides) < 0:
            return cls(array, None)
        flat = Flat.of(array)
        turned = walk.turned and flat.steps[2 if array.shape[2] > 1 else 1] == 1
        return cls(array, flat if turned or suits(walk, array.shape, flat.steps) else None)

    @classmethod
    def result(cls, array: Array, problem: Problem, walk: Walk) -> Self:
        """Sums of half precision are rounded to it first, whatever they are then cast into."""
        return cls.of(array, walk.dtype, walk) if problem.dtype == walk.dtype else cls(array, None)


def all_in_place(*operands: Operand) -> bool:
    return None not in [operand.flat for operand in operands]


class Access(NamedTuple):
    """How a loop reaches one operand of a tile."""

    room: Table
    """Its start and stop in scratch, whether some of that is blank, and the two pitches.

    With no room, the operand is used in place. If the tile is turned, the pitches are between the
    cells of a run in the array, and between planes in scratch.
    """
    pieces: Table
    """Of the copy: an offset in the array, one in scratch, a run of cells, and one of planes."""
    lines: Table
    """A cell in each of its cache lines in the array, to ask for ahead of time."""


def whole(count: int) -> Map:
    return np.arange(count), np.arange(count)


def padded(axis: Axis) -> Map:
    """The positions that the windows span, but for those that stand for no cell."""
    cells = sources(range(axis.reach.start, axis.end), axis.size, axis.mode)
    (real,) = np.nonzero(cells >= 0)
    return cells[real], real


def _offsets(maps: Sequence[Map], axes: Sequence[int], steps: tuple[Shape, Shape]) -> Table:
    """``(cells, 2)``: in the array and in the tile."""
    sides = [lattice([maps[a][n] for a in axes], [steps[n][a] for a in axes]) for n in (0, 1)]
    return np.stack(sides, axis=1)


def _runs(
    offsets: Table, counts: Table | int, steps: Sequence[int], longest: int | None = None
) -> tuple[Table, Table]:
    """Join the runs that follow on from each other on both sides, up to a length."""
    counts = np.broadcast_to(counts, len(offsets))
    starts = np.ones(len(offsets), bool)
    starts[1:] = (offsets[1:] != offsets[:-1] + np.outer(counts[:-1], steps)).any(axis=1)
    if longest:
        numbers = np.arange(len(offsets))
        starts = (numbers - np.maximum.accumulate(numbers * starts)) % longest == 0
    return offsets[starts], np.add.reduceat(counts, np.flatnonzero(starts))


def _plain_pieces(maps: Sequence[Map], order: Shape, steps: tuple[Shape, Shape]) -> Table:
    starts, cells = _runs(_offsets(maps, order[-1:], steps), 1, (1, 1))
    rows = _offsets(maps, order[:-1], steps)
    starts = (rows[:, None] + starts).reshape(-1, 2)
    starts, cells = _runs(starts, np.tile(cells, len(rows)), (1, 1))
    return np.column_stack((starts, cells, np.ones_like(cells))).ravel()


def _turned_pieces(maps: Sequence[Map], lanes: int, steps: tuple[Shape, Shape]) -> Table:
    """Matrices of at most a slot of cells by a slot of planes."""
    starts, cells = _runs(_offsets(maps, [-1], steps), 1, (steps[0][-1], 1), lanes)
    firsts, planes = _runs(_offsets(maps, [1, 2], steps), 1, (1, steps[1][2]), lanes)
    rows = _offsets(maps, [0, *range(3, len(maps) - 1)], steps)
    table = np.empty((len(rows), len(starts), len(firsts), PIECE), np.int64)
    table[..., :2] = rows[:, None, None] + starts[:, None] + firsts
    table[..., 2], table[..., 3] = cells[:, None], planes
    return table.ravel()


def _lines(maps: Sequence[Map], steps: Shape, per_line: int) -> Table:
    order = sorted(range(len(maps)), key=lambda axis: (len(maps[axis][0]) > 1, -steps[axis]))
    along = [np.unique(maps[axis][0]) for axis in order]
    apart = max(1, per_line // max(1, steps[order[-1]]))
    along[-1] = np.append(along[-1][::apart], along[-1][-1])
    cells = lattice(along, [steps[axis] for axis in order])
    # A tile starts anywhere in a line, so the last cell before a gap may have one of its own.
    wanted = np.diff(cells // per_line, prepend=-1) != 0
    wanted[:-1] |= np.diff(cells) > per_line
    return np.asarray(cells[wanted])


def access(
    walk: Walk,
    lanes: int,
    maps: Sequence[Map],
    shape: Shape,
    steps: tuple[Shape, Shape],
    room: range,
    itemsize: int,
) -> Access:
    """For a tile of some `shape`. `steps` are the strides of the array, then its own."""
    pieces = lines = np.empty(0, np.int64)
    if all(len(cells) for cells, _ in maps):
        lines = _lines(maps, steps[0], _LINE_BYTES // itemsize)
        if room and walk.turned:
            pieces = _turned_pieces(maps, lanes, steps)
        elif room:
            pieces = _plain_pieces(maps, walk.order(len(maps) - 3), steps)
    blanks = any(len(cells) < size for (cells, _), size in zip(maps, shape, strict=True))
    facts = room.start, room.stop, blanks, steps[0][-1], steps[1][2]
    return Access(np.array(facts, np.int64), pieces, lines)
