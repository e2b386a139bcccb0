"""Sums in the reproducible order, for many cells at once. `_core.summation` defines their runs."""

from collections.abc import Callable

import numpy as np

from gpuconv._core.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from gpuconv._core.summation import LONGEST_RUN

FEW_TERMS = 32
"""So many, added one after another, lose about as much as NumPy's pairwise sum does."""


def adding_dtype(terms: int, dtype: DType) -> DType:
    """In which to add so many partial sums, or an average's cells, when the order is free."""
    return FLOAT64 if dtype == FLOAT32 and terms > FEW_TERMS else dtype


def accurate_sum(terms: Array, axis: int) -> Array:
    """As accurate as NumPy's pairwise sum, which it uses only along the innermost axis."""
    terms = np.moveaxis(terms, axis, 0)
    wide = adding_dtype(len(terms), terms.dtype)
    steps = zip(terms.shape, terms.strides, strict=True)
    innermost = [size > 1 and abs(stride) <= terms.itemsize for size, stride in steps]
    if wide == terms.dtype or (innermost[0] and not any(innermost[1:]) and terms.flags.aligned):
        return np.asarray(terms.sum(axis=0))
    in_rounds = len(terms) - len(terms) % FEW_TERMS
    few = terms[:in_rounds].reshape(FEW_TERMS, -1, *terms.shape[1:]).sum(axis=0)
    return np.asarray(few.sum(axis=0, dtype=wide) + terms[in_rounds:].sum(axis=0), terms.dtype)


def add_in_order(sums: Array, terms: Array) -> None:
    """Add ``terms[0]``, ``terms[1]`` and so on to `sums`. It overwrites `terms`, a dense array."""
    if len(terms) == 1:
        sums += terms[0]
        return
    terms[0] += sums
    if sums.size > 1:
        np.add.reduce(terms, axis=0, out=sums)  # NumPy sums pairwise along the innermost axis only.
    else:
        sums[...] = np.add.accumulate(terms, axis=0, out=terms)[-1]


class Sums:
    """Sums of one run each, in an array that they first fill with +0."""

    def __init__(self, array: Array) -> None:
        array.fill(0)
        self.array = array

    def add(self, terms: Array, absent: Array | None = None) -> None:
        """As `add_in_order`. Entries that are `absent` hold zero, and are no terms."""
        add_in_order(self.array, terms)

    def add_to(self, view: Callable[[Array], Array], terms: Array) -> None:
        """Add one term to each of the distinct cells that `view` selects."""
        target = view(self.array)
        target += terms

    def scatter(self, cells: Array, terms: Array) -> None:
        """Add each term in turn to a cell, which is given by its index in the dense array."""
        np.add.at(self.array.reshape(-1), cells, terms)

    def finish(self) -> Array:
        """The array, with the complete sums in it."""
        return self.array


class LongSums(Sums):
    """Each cell counts its own terms, and closes a run when it is full."""

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        self._totals = np.zeros_like(array, FLOAT64)
        self._counts = np.zeros_like(array, INT64)

    def _close(self, full: Array, view: Callable[[Array], Array] = np.asarray) -> None:
        run = view(self.array)
        view(self._totals)[full] += run[full]
        view(self._counts)[full] -= LONGEST_RUN
        run[full] = 0

    def add(self, terms: Array, absent: Array | None = None) -> None:
        if absent is not None and not absent.any():
            absent = None
        start = 0
        while start < len(terms):
            # Even counts fill their runs together, so it is enough to stop there.
            room = LONGEST_RUN - int(self._counts.max())
            even = absent is None and self._counts.min() == LONGEST_RUN - room
            some = slice(start, start + (room if even else LONGEST_RUN))
            self._add_some(terms[some], None if absent is None else absent[some], room)
            start = some.stop

    def _add_some(self, terms: Array, absent: Array | None, room: int) -> None:
        """No cell gets more than one run's terms, and each has `room` for some in its open run."""
        overflow = None
        if len(terms) > room:
            all_present = np.ones((len(terms), *[1] * self.array.ndim), bool)
            present = all_present if absent is None else ~absent
            late = np.cumsum(present, axis=0, dtype=np.int16) > LONGEST_RUN - self._counts
            overflow = np.where(late, terms, 0)
            np.copyto(terms, 0, where=late)
        add_in_order(self.array, terms)
        self._counts += len(terms) - (0 if absent is None else absent.sum(axis=0))
        self._close(self._counts >= LONGEST_RUN)
        if overflow is not None:
            add_in_order(self.array, overflow)

    def add_to(self, view: Callable[[Array], Array], terms: Array) -> None:
        super().add_to(view, terms)
        counts = view(self._counts)
        counts += 1
        if counts.max() == LONGEST_RUN:
            self._close(counts == LONGEST_RUN, view)

    def scatter(self, cells: Array, terms: Array) -> None:
        counts = self._counts.reshape(-1)
        before = counts[cells]
        np.add.at(counts, cells, 1)
        filling = counts[cells] >= LONGEST_RUN
        super().scatter(cells[~filling], terms[~filling])
        # A stable sort brings each remaining cell's terms together, and so numbers them.
        order = np.flatnonzero(filling)[np.argsort(cells[filling], kind="stable")]
        cells, terms = cells[order], terms[order]
        numbers = np.arange(len(cells)) - np.searchsorted(cells, cells)
        runs = (before[order] + numbers) // LONGEST_RUN
        for run in range(runs.max(initial=-1) + 1):
            ours = runs == run
            super().scatter(cells[ours], terms[ours])
            self._close(self._counts >= LONGEST_RUN)

    def finish(self) -> Array:
        self.array[...] = self._totals + self.array
        return self.array


def start_sums(array: Array, long: bool) -> Sums:
    return LongSums(array) if long else Sums(array)
