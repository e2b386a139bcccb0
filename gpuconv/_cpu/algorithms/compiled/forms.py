"""All that a loop needs to know of a tile, wherever it lies: its tables, and its copies."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, round_up, sources
from gpuconv._core.partition import dense_steps, lattice
from gpuconv._core.problem import Shape
from gpuconv._cpu.algorithms.pooling.sliding import widenings

from . import staging
from .tables import Banks, Table, Tables, reach
from .walk import SLOTS, PhasedAxis, Walk

Divisors = Callable[[tuple[Axis, ...]], Array]
"""Gives an average's, for each window of a plane."""


class Form(NamedTuple):
    counts: Shape
    """Of samples, groups and filters."""
    axes: tuple[PhasedAxis, ...]
    owned: tuple[range, ...]
    """For the gradient of a maximum: which of the positions that the windows span it writes."""


class Strides(NamedTuple):
    """Of the arrays, in cells."""

    x: Shape
    y: Shape
    cells: Shape
    """For a search: of the gradient, or as indices count the cells. Otherwise empty."""
    padded: bool
    """Whether `x` holds the padding as real cells."""


class Pooling(NamedTuple):
    """More tables, each empty unless it applies."""

    by_slot: Array
    """For each window: an average's divisor, or the offset of a search's first real tap."""
    distances: Table
    """Between the two halves of the window at each step of doubling."""
    indices: Table
    """Of each cell of the box in its plane, counted from the tile's."""


class Recipe(NamedTuple):
    directory: Table
    """The address and length of each of `held`, through which a loop finds them."""
    held: list[Array]
    """The `Tables`, the `Pooling`, and an `Access` each for `x`, `y` and any gradient."""
    reach: int
    """How many cells of `x` a loop may load, from the tile's first."""
    scratch_cells: int


def is_inside(axis: Axis) -> bool:
    return not axis.padded and not axis.overhang


def _nested(shape: Shape, steps: Shape) -> bool:
    """Whether offsets ascend in row-major order."""
    pairs = [(size, step) for size, step in zip(shape, steps, strict=True) if size > 1]
    inner = [*(size * step for size, step in pairs[1:]), 1]
    return all(step >= least for (_, step), least in zip(pairs, inner, strict=False))


def _box(walk: Walk, form: Form) -> Shape:
    """The shape of all that the windows span."""
    return (*form.counts[:2], walk.channels, *(len(along.axis.reach) for along in form.axes))


def readable_in_place(walk: Walk, form: Form, strides: Strides) -> bool:
    if walk.source != walk.dtype or walk.finds:  # A winner is known by its offset in the box.
        return False
    box, inside = _box(walk, form), all(is_inside(along.axis) for along in form.axes)
    usable = staging.suits(walk, box, strides.x) and _nested(box[2:], strides.x[2:])
    return usable and (inside or strides.padded)


@cached
def _tables(
    walk: Walk, lanes: int, counts: Shape, axes: tuple[PhasedAxis, ...], x: Shape, y: Shape
) -> Tables:
    tables = Banks(walk, lanes, counts, axes).tables(x, y)
    charge(sum(table.nbytes for table in tables))
    return tables


def _first_real_taps(windows: Sequence[Axis], steps: Shape) -> Array:
    """Empty padding beats no cell. So where no cell beats it either, these win."""
    along = []
    for axis in windows:
        skipped = -((np.arange(axis.out) * axis.stride - axis.before) // axis.dilation)
        along.append(np.maximum(0, skipped) * axis.dilation * (axis.mode == "zeros"))
    return lattice(along, steps).reshape([axis.out for axis in windows])


def _pooling(
    walk: Walk,
    banks: Callable[[], Banks],
    windows: tuple[Axis, ...],
    stored: Shape,
    strides: Strides,
    divisors: Divisors | None,
) -> Pooling:
    order, by_slot = walk.order(len(windows)), np.empty(0, walk.dtype)
    steps, distances, indices = dense_steps(stored, order)[3:], [], np.empty(0, np.int64)
    if divisors:
        by_slot = banks().by_slot(divisors(windows))
    if walk.finds:
        by_slot = banks().by_slot(_first_real_taps(windows, steps))
    if walk.doubling:  # From the last axis to the first, so that ties go to the first cell.
        for axis, step in zip(windows[::-1], steps[::-1], strict=True):
            distances += [shift * axis.dilation * step for shift, _ in widenings(axis.taps)]
    if walk.finds == "indices":
        along = [*map(np.arange, stored[:3]), *(sources(a.reach, a.size, a.mode) for a in windows)]
        indices = lattice([along[axis] for axis in order], [strides.cells[a] for a in order])
    return Pooling(by_slot, np.array(distances, np.int64), indices)


@cached
def recipe(
    walk: Walk, lanes: int, form: Form, strides: Strides, in_place: bool, divisors: Divisors | None
) -> Recipe:
    box, order = _box(walk, form), walk.order(len(form.axes))
    # Whole slots of channels keep every load within one cache line.
    stored = (box[0], round_up(box[1], lanes if walk.across else 1), *box[2:])
    box_steps = strides.x if in_place else dense_steps(stored, order)
    results = (*form.counts, *(along.cells for along in form.axes))
    y_in_place = staging.suits(walk, results, strides.y)
    sum_steps = strides.y if y_in_place else dense_steps(results, order)

    windows = tuple(along.axis for along in form.axes)
    unplaced = tuple(along._replace(axis=along.axis.unfolded()) for along in form.axes)
    if walk.doubling:  # It leaves each window's winner at its first tap.
        unplaced = tuple(PhasedAxis.forward(along.axis._replace(taps=1)) for along in unplaced)
    tables = _tables(walk, lanes, form.counts, unplaced, box_steps, sum_steps)
    banks = partial(Banks, walk, lanes, form.counts, unplaced)
    pooling = _pooling(walk, banks, windows, stored, strides, divisors)

    # Scratch holds the box, the sums, a gradient and the winners so far, or those that are needed.
    loaded = max(reach(tables, lanes * walk.step), (prod(stored) + SLOTS * lanes) * walk.doubling)
    box_cells = 0 if in_place else round_up(max(loaded, prod(stored)), lanes)
    sum_cells = 0 if y_in_place else round_up(prod(results), lanes)
    sizes = box_cells, sum_cells, box_cells * (walk.finds == "gradient"), box_cells * walk.doubling
    rooms = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    access, size = partial(staging.access, walk, lanes), walk.dtype.itemsize
    planes, every = (list(map(staging.whole, shape)) for shape in (box[:3], results))
    spanned = list(map(staging.whole, box[3:]) if strides.padded else map(staging.padded, windows))
    sides = [
        access([*planes, *spanned], box, (strides.x, box_steps), rooms[0], walk.source.itemsize),
        access(every, results, (strides.y, sum_steps), rooms[1], size),
    ]
    if walk.finds == "gradient":
        owned = [(np.arange(len(some)), np.asarray(some)) for some in form.owned]
        sides.append(access([*planes, *owned], box, (strides.cells, box_steps), rooms[2], size))

    held = [*tables, *pooling, *chain(*sides)]
    charge(sum(array.nbytes for array in held[len(tables) :]))
    directory = np.array([(array.ctypes.data, len(array)) for array in held], np.int64).ravel()
    return Recipe(directory, held, loaded, rooms[-1].stop)
