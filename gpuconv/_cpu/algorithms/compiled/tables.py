"""A block's geometry as tables of offsets, and its arrays as the flat ones that those index.

The *lanes* of a slot are neighbouring outputs of a row, and a *plane* is then one filter of one
sample. Or, `across` channels that are adjacent in memory, a plane is one slot's worth of them.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, ceil_div, round_up
from gpuconv._core.partition import Block, slices
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Problem, Shape
from gpuconv._cpu.algorithms.columns import load
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch, arranged

SLOTS = 4
"""That a loop sums at once, so that no addition waits for the one before it."""
FILTERS = 4
MAX_STEP = 2
_LEAST_ACROSS = 8

Loop = Callable[..., None]
"""Takes the three `Tables`, two flat arrays to read, and two to write."""


class Tables(NamedTuple):
    planes: tuple[Array, Array, Array, Array]
    """Offsets in `x` and `y`, the number of the first weight, and the most lanes that are used."""
    slots: tuple[Array, Array, Array]
    """Offsets in `x` and `y`, and the lanes that are used. Empty slots fill up the last `SLOTS`."""
    terms: Array
    """Offsets in `x`."""


class Walk(NamedTuple):
    """How the loops walk over any block of a problem."""

    across: bool
    step: int
    """Between the cells that neighbouring lanes read."""
    filters: int
    """That are summed at once."""
    terms: int
    """Of one output, and any that fill up the last `SLOTS` of a weight gradient."""
    dtype: DType

    @staticmethod
    def of(problem: Problem, axes: Sequence[Axis], dtype: DType) -> "Walk":
        lone = problem.channels == problem.filters == 1
        across = problem.channels_last and lone and problem.groups >= _LEAST_ACROSS
        step = 1 if across or axes[-1].out == 1 else axes[-1].stride
        filters = FILTERS if problem.kind == "conv" and problem.filters > 2 else 1
        terms = problem.channels * prod(axis.taps for axis in axes)
        terms = round_up(terms, SLOTS) if problem.kind == "grad_weight" else terms
        return Walk(across, step, filters, terms, dtype)

    def order(self, rank: int) -> Shape:
        """Of the axes in memory."""
        return (0, *range(3, 3 + rank), 1, 2) if self.across else tuple(range(3 + rank))


def _offsets(counts: Sequence[int], steps: Sequence[int]) -> Array:
    """Of every point of a lattice, in row-major order."""
    along = (
        np.arange(count, dtype=np.int64) * step for count, step in zip(counts, steps, strict=True)
    )
    return reduce(np.add.outer, along).ravel()


def _filled(table: Array, multiple: int) -> Array:
    return np.concatenate((table, np.zeros(-len(table) % multiple, table.dtype)))


def _planes(walk: Walk, lanes: int, counts: Shape, x: Shape, y: Shape, shared: bool) -> list[Array]:
    samples, groups, filters = counts[:3]
    per_group = 0 if shared else filters * walk.terms
    if walk.across:
        box: Shape = (samples, ceil_div(groups, lanes))
        offsets = [_offsets(box, s) for s in ((x[0], lanes), (y[0], lanes), (0, per_group))]
        return [*offsets, np.minimum(lanes, groups - _offsets(box, (0, lanes)))]
    box = (samples, groups, round_up(filters, walk.filters))
    real = (_offsets(box, (0, 0, 1)) < filters).astype(np.int64)
    weights = _offsets(box, (0, per_group, walk.terms))
    return [_offsets(box, (*x[:2], 0)), _offsets(box, y[:3]), weights * real, lanes * real]


def _slots(walk: Walk, lanes: int, axes: Sequence[Axis], x: Shape, y: Shape) -> list[Array]:
    """`x` and `y` are the spatial strides."""
    outs, x = [a.out for a in axes], tuple(a.stride * s for a, s in zip(axes, x, strict=True))
    if walk.across:
        return [_offsets(outs, x), _offsets(outs, y), np.full(prod(outs), lanes, np.int64)]
    # Rows that follow on from each other, as the colours of a row of pixels do, are one.
    length = outs.pop()
    while outs and (x[len(outs) - 1], y[len(outs) - 1]) == (length * walk.step, length):
        length *= outs.pop()
    box, x, y = (*outs, ceil_div(length, lanes)), x[: len(outs)], y[: len(outs)]
    used = np.minimum(lanes, length - _offsets(box, (*[0] * len(outs), lanes)))
    return [_offsets(box, (*x, lanes * walk.step)), _offsets(box, (*y, lanes)), used]


@cached
def _tables(
    walk: Walk, lanes: int, counts: Shape, axes: tuple[Axis, ...], x: Shape, y: Shape, shared: bool
) -> Tables:
    """`x` and `y` are strides in cells. With `shared`, all groups have the same weights."""
    planes: Any = tuple(_planes(walk, lanes, counts, x, y, shared))
    slots: Any = tuple(_filled(table, SLOTS) for table in _slots(walk, lanes, axes, x[3:], y[3:]))
    taps = [axis.dilation * step for axis, step in zip(axes, x[3:], strict=True)]
    terms = _filled(_offsets((counts[3], *(a.taps for a in axes)), (x[2], *taps)), walk.terms)
    charge(sum(table.nbytes for table in (*planes, *slots, terms)))
    return Tables(planes, slots, terms)


class Flat(NamedTuple):
    """An array ``(N, G, C, *spatial)``, the flat one that starts with it, and its strides there."""

    array: Array
    cells: Array
    steps: Shape


def _span(array: Array) -> int:
    pairs = zip(array.shape, array.strides, strict=True)
    return sum((size - 1) * stride for size, stride in pairs) // array.itemsize + 1


class Windows:
    """A block ``(N, G, K, *out)`` of `y`, and the box of padded input that its windows span."""

    def __init__(
        self, problem: Problem, axes: Sequence[Axis], walk: Walk, lanes: int, block: Block
    ) -> None:
        self.block, self.index, self.walk, self.lanes = block, slices(block), walk, lanes
        self.axes = tuple(map(Axis.part, axes, block[3:]))
        self._unfolded = tuple(axis.unfolded()._replace(overhang=0) for axis in self.axes)
        self._patch = Patch(
            [a._replace(taps=1, stride=1, dilation=1, out=len(a.reach)) for a in self.axes]
        )
        self.shape = tuple(map(len, block))
        self._counts = (*self.shape[:3], problem.channels)
        self._held = (*self.shape[:2], problem.channels, *self._patch.shape)
        self._order, self._slack = walk.order(problem.rank), lanes * walk.step

    def tables(self, x: Flat, y: Flat, shared: bool = False) -> Tables:
        return _tables(
            self.walk, self.lanes, self._counts, self._unfolded, x.steps, y.steps, shared
        )

    def usable(self, array: Array) -> bool:
        """Whether the loops can walk over it where it is."""
        along = 1 if self.walk.across else -1
        adjacent = array.strides[along] == array.itemsize or array.shape[along] == 1
        plain = array.dtype == self.walk.dtype and array.flags.aligned
        return plain and adjacent and min(array.strides) >= 0

    def flat(self, array: Array, cells: Array | None = None) -> Flat:
        if cells is None:
            stored = array.transpose(self._order)
            dense = stored.flags.c_contiguous
            cells = (
                stored.reshape(-1)
                if dense
                else as_strided(array, (_span(array),), (array.itemsize,))
            )
        return Flat(array, cells, tuple(stride // array.itemsize for stride in array.strides))

    def box(self, name: str, scratch: Scratch) -> Flat:
        """Scratch for the padded input. The unused lanes of its last slot have room too."""
        cells = scratch.array(name, (prod(self._held) + self._slack,), self.walk.dtype)
        return self.flat(arranged(cells, self._held, self._order), cells)

    def padded(self, x: Array, blank: Any, scratch: Scratch) -> Flat:
        """The padded input, from the whole of `x`."""
        scratch.checkpoint()
        planes = x[self.index[:2]]
        if self._patch.view is not None and self.usable(view := planes[self._patch.view]):
            starts = (*(some.start for some in self.block[:2]), 0, *(-a.before for a in self.axes))
            start = sum(map(int.__mul__, starts, x.strides)) // x.itemsize
            if start + _span(view) + self._slack <= _span(x):
                return self.flat(
                    view, as_strided(view, (_span(view) + self._slack,), (x.itemsize,))
                )
        box = self.box("patch", scratch)
        load(self._patch, planes, box.array, box.cells, blank)
        return box

    def outputs(self, name: str, scratch: Scratch, like: Array | None = None) -> Flat:
        """Room for the block: `like` itself, if that will do."""
        if like is not None and self.usable(like):
            return self.flat(like)
        return self.flat(scratch.array(name, self.shape, self.walk.dtype, self._order))

    def read(self, y: Array, scratch: Scratch) -> Flat:
        """The block, from the whole of `y`."""
        held = self.outputs("sums", scratch, block := y[self.index])
        if held.array is not block:
            copy(held.array, block)
        return held
