"""All that a loop needs to know of a tile, wherever it lies: its tables, and its copies."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, round_up
from gpuconv._core.problem import Shape

from . import staging
from .staging import Access, Map
from .tables import Layout, Table, Tables, dense_steps, reach
from .walk import PhasedAxis, Walk

PerWindow = Callable[[tuple[Axis, ...]], Array]
"""Gives a value for each window of a plane."""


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
    gradient: Shape
    """Empty but for the gradient of a maximum."""
    padded: bool
    """Whether `x` holds the padding as real cells."""


class Recipe(NamedTuple):
    directory: Table
    """The address and length of each of `held`, through which a loop finds them."""
    held: list[Array]
    """The `Tables`, a value for each window, and an `Access` each for `x`, `y` and a gradient."""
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
    if walk.source != walk.dtype or strides.gradient:  # A gradient is laid out as the box is.
        return False
    box, inside = _box(walk, form), all(is_inside(along.axis) for along in form.axes)
    usable = staging.suits(walk, box, strides.x) and _nested(box[2:], strides.x[2:])
    return usable and (inside or strides.padded)


@cached
def _tables(
    walk: Walk, lanes: int, counts: Shape, axes: tuple[PhasedAxis, ...], x: Shape, y: Shape
) -> Tables:
    tables = Layout(walk, lanes, counts, axes).tables(x, y)
    charge(sum(table.nbytes for table in tables))
    return tables


@cached
def recipe(
    walk: Walk,
    lanes: int,
    form: Form,
    strides: Strides,
    in_place: bool,
    per_window: PerWindow | None,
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
    tables = _tables(walk, lanes, form.counts, unplaced, box_steps, sum_steps)
    loaded = reach(tables, lanes * walk.step)
    by_slot = np.empty(0, walk.dtype)
    if per_window:
        by_slot = Layout(walk, lanes, form.counts, unplaced).by_slot(per_window(windows))

    box_cells = 0 if in_place else round_up(max(loaded, prod(stored)), lanes)
    sum_cells = 0 if y_in_place else round_up(prod(results), lanes)
    in_scratch = range(box_cells), range(box_cells, box_cells + sum_cells)
    after = range(in_scratch[1].stop, in_scratch[1].stop + box_cells * bool(strides.gradient))

    def access(
        maps: Sequence[Map], steps: tuple[Shape, Shape], room: range, blanks: bool, itemsize: int
    ) -> Access:
        return staging.access(walk, lanes, maps, steps, room, blanks, itemsize)

    planes, size = list(map(staging.whole, box[:3])), walk.dtype.itemsize
    spanned = list(map(staging.whole, box[3:]) if strides.padded else map(staging.padded, windows))
    blanks = any(len(cells) < count for (cells, _), count in zip(spanned, box[3:], strict=True))
    x = access(
        [*planes, *spanned], (strides.x, box_steps), in_scratch[0], blanks, walk.source.itemsize
    )
    y = access(
        list(map(staging.whole, results)), (strides.y, sum_steps), in_scratch[1], False, size
    )
    held = [*tables, by_slot, *x, *y]
    if strides.gradient:
        owned = [(np.arange(len(some)), np.asarray(some)) for some in form.owned]
        held += access([*planes, *owned], (strides.gradient, box_steps), after, True, size)

    charge(sum(array.nbytes for array in held[len(tables) :]))
    directory = np.array([(array.ctypes.data, len(array)) for array in held], np.int64).ravel()
    return Recipe(directory, held, loaded, after.stop)
