"""A tile's geometry as tables of offsets, which are all that the loops know of it."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.partition import dense_steps, lattice
from gpuconv._core.problem import Shape

from .walk import BANK, SLOTS, PhasedAxis, Walk

Table = NDArray[np.int64]

TERM = 1 + BANK
"""Entries for each term."""


class Tables(NamedTuple):
    """A *plane* is a group, or a slot's worth of groups. Offsets that apply to a cell add up."""

    plane_x: Table
    plane_y: Table
    plane_filter: Table
    """The number of its first filter, which places its weights and biases."""
    plane_lanes: Table
    slot_x: Table
    slot_y: Table
    member_y: Table
    member_filter: Table
    counts: Table
    """For each member, for each slot: the lanes that are results."""
    bank_terms: Table
    """Where each bank's terms start and stop."""
    terms: Table
    """An offset in `x`, and for each member that of its weight, or -1 if the term is not its own.

    Offsets ascend, so every member meets its terms in the reproducible order.
    """


class _Member(NamedTuple):
    filter: int
    row: int
    phases: Shape


class Banks:
    """The slots and the members of a tile. Its *places* are samples, then spatial axes.

    Along the lane axis a place counts cells of the joined row, and no axis follows.
    """

    def __init__(self, walk: Walk, lanes: int, counts: Shape, axes: tuple[PhasedAxis, ...]) -> None:
        self._walk, self._lanes, self._axes = walk, lanes, axes
        samples, self._groups, filters = counts
        width = prod(along.cells for along in axes[walk.lane_axis + 1 :])
        self._walked = walked = axes[: walk.lane_axis + 1]
        self._on_lanes = np.arange(-1, len(walked)) == walk.lane_axis
        joined = np.where(self._on_lanes, width, 1)
        self._limits = joined * [samples, *(along.cells for along in walked)]
        self._upsampling = np.array([1, *(len(along.phases) for along in walked)])
        self._strides = np.array([1, *(along.axis.stride for along in walked)])
        self._pace = np.where(self._on_lanes, lanes, 1)
        self._row = self._pace * (np.arange(-1, len(walked)) == walk.row_axis)

        outputs = joined * [samples, *(along.axis.out for along in walked)]
        paces = self._pace + self._row * (walk.rows - 1)
        places = np.indices(-(-outputs // paces)).reshape(len(paces), -1).T * paces
        self._real_slots = len(places)
        self._places = np.resize(places, (round_up(len(places), SLOTS), len(paces)))

        phases = product(*(range(len(along.phases)) for along in axes))
        self._members = list(map(_Member._make, product(range(filters), range(walk.rows), phases)))

    def _per_place(self, steps: Shape) -> Table:
        spatial = steps[3:][: len(self._walked)]
        return np.where(self._on_lanes, 1, [steps[0], *spatial])

    def _terms(self, member: _Member, x: Shape) -> tuple[Table, Table]:
        """Its offsets in `x` and among the weights."""
        walk, channels = self._walk, range(self._walk.channels)
        chosen = [a.phases[phase] for a, phase in zip(self._axes, member.phases, strict=True)]
        positions, taps = zip(*chosen, strict=True)
        offsets = lattice((channels, *positions), x[2:])
        offsets += member.row * int((self._row * self._strides) @ self._per_place(x))
        shape = (member.filter + 1, walk.channels, *(along.taps for along in self._axes))
        numbers = lattice(([member.filter], channels, *taps), dense_steps(shape, range(len(shape))))
        return offsets, numbers

    def _bank(self, members: Sequence[_Member], x: Shape) -> tuple[Table, int]:
        """Its terms, filled up to whole `SLOTS` with some that are nobody's, and their number."""
        each = [self._terms(member, x) for member in members]
        offsets = np.unique(np.concatenate([some for some, _ in each]))
        terms = np.full((round_up(len(offsets), SLOTS), TERM), -1, np.int64)
        terms[:, 0] = np.resize(offsets, len(terms))
        for column, (some, numbers) in enumerate(each, 1):
            terms[np.searchsorted(offsets, some), column] = numbers
        return terms, len(offsets)

    def _planes(self, x: Shape, y: Shape) -> tuple[Table, Table, Table, Table]:
        groups = self._lanes if self._walk.across else 1
        numbers = np.arange(ceil_div(self._groups, groups))
        firsts = numbers * groups
        used = np.minimum(self._lanes, (self._groups - firsts) * (self._lanes // groups))
        return firsts * x[1], firsts * y[1], numbers * self._walk.filters, used

    def tables(self, x: Shape, y: Shape) -> Tables:
        """`x` and `y` are strides in cells."""
        members, banks = self._members, round_up(len(self._members), BANK)
        cells = self._places * self._upsampling
        # Woven, the second phase stands for the second half of the two phases' cells.
        shifts = np.zeros((banks, len(self._pace)), np.int64)
        filters = np.zeros(banks, np.int64)
        for number, (filters[number], row, phases) in enumerate(members):
            shifts[number] = row * self._row * self._upsampling
            shifts[number] += self._pace * np.array([0, *phases[: len(self._walked)]])
        room = self._limits - shifts[:, None] - cells
        counts = np.where(self._on_lanes, room, self._lanes * room).min(axis=2).clip(0, self._lanes)
        counts[len(members) :] = counts[:, self._real_slots :] = 0

        each = (self._bank(members[at : at + BANK], x) for at in range(0, banks, BANK))
        terms, lengths = zip(*each, strict=True)
        firsts = np.cumsum([0, *map(len, terms[:-1])])
        return Tables(
            *self._planes(x, y),
            (self._places * self._strides) @ self._per_place(x),
            cells @ self._per_place(y),
            shifts @ self._per_place(y) + filters * y[2],
            filters,
            counts.ravel(),
            np.column_stack((firsts, firsts + lengths)).ravel() * TERM,
            np.concatenate(terms).ravel(),
        )

    def by_slot(self, values: Array) -> Array:
        """A value for each window of a plane, as a vector for each slot."""
        shape = tuple(along.cells for along in self._axes)
        steps = (0, 0, 0, *dense_steps(shape, range(len(shape))))
        lanes = np.arange(self._lanes) * (not self._walk.across)
        numbers = np.add.outer(self._places @ self._per_place(steps), lanes)
        values = np.broadcast_to(values, shape).astype(self._walk.dtype, order="C")
        return values.take(numbers, mode="clip").ravel()


def reach(tables: Tables, load: int) -> int:
    """How many cells of `x` the loops may touch, from the tile's first, with loads so long."""
    last_term = tables.terms[::TERM].max(initial=0)
    return int(tables.plane_x.max() + tables.slot_x.max() + last_term) + load
