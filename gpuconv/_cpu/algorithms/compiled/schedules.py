"""The tiles of a block, in the order of memory. One call of a loop does them all."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.partition import Block, covering, cut, dense_steps, lattice
from gpuconv._core.problem import Shape

from . import forms
from .forms import Divisors, Form, Recipe, Strides
from .tables import Table
from .walk import PhasedAxis, Walk

# A schedule's entries for a tile: its first cell by each of the `Strides`, the number of its first
# filter, and the address of its `Recipe.directory`.
X, Y, CELLS, FILTER, RECIPE = range(5)
TILE = RECIPE + 1


class Tiling(NamedTuple):
    """A block, wherever its planes lie, and the shape of its tiles."""

    walk: Walk
    lanes: int
    tile: Shape
    counts: Shape
    """Of samples, groups and filters."""
    axes: tuple[PhasedAxis, ...]
    cells: Block
    """Of `x`, if they are what is cut, for the gradient of a maximum. Otherwise empty."""
    divisors: Divisors | None


class Schedule(NamedTuple):
    tiles: Table
    recipes: list[Recipe]
    """Which its addresses rely on."""
    scratch_cells: int
    reach: int
    """How many cells of `x` the tiles that are read in place may load."""


class _Cut(NamedTuple):
    """A tile along one axis."""

    form: Any
    """What its `Form` holds for this axis."""
    in_x: int
    in_y: int
    in_cells: int
    """For a search: in the gradient, or among the indices."""


def _parts(whole: range, size: int) -> Iterator[range]:
    return (some for (some,) in cut([whole], (size,)))


def _window_cut(along: PhasedAxis, outputs: range, padded: bool) -> _Cut:
    part, first = along.part(outputs), 0
    if forms.is_inside(part.axis):  # Then it is the same anywhere.
        first, part = part.axis.reach.start, part._replace(axis=part.axis.unfolded())
    in_x = outputs.start * part.axis.stride if padded else first
    return _Cut((part, range(0)), in_x, along.result(outputs).start, first)


def _cell_cuts(along: PhasedAxis, cells: range, size: int, padded: bool) -> Iterator[_Cut]:
    """Cells that no window spans are in no tile."""
    for some in _parts(cells, size):
        outputs = covering(along.axis, some)
        reach = along.axis.part(outputs).reach
        first, stop = max(some.start, reach.start), min(some.stop, reach.stop, along.axis.size)
        if outputs and first < stop:
            (part, _), in_x, in_y, _ = _window_cut(along, outputs, padded)
            owned = range(first - reach.start, stop - reach.start)
            yield _Cut((part, owned), in_x, in_y, first - cells.start)


def _cuts(tiling: Tiling, padded: bool) -> list[list[_Cut]]:
    """Along each axis."""
    cuts = []
    for count, size, in_x in zip(tiling.counts, tiling.tile, (1, 1, 0), strict=False):
        parts = _parts(range(count), size)
        cuts.append([_Cut(len(some), some.start * in_x, some.start, some.start) for some in parts])
    for number, (along, size) in enumerate(zip(tiling.axes, tiling.tile[3:], strict=True)):
        if tiling.cells:
            cuts.append(list(_cell_cuts(along, tiling.cells[number], size, padded)))
        else:
            parts = _parts(range(along.axis.out), size)
            cuts.append([_window_cut(along, some, padded) for some in parts])
    return cuts


@cached
def _schedule(tiling: Tiling, strides: Strides, x_cells: float) -> Schedule:
    walk, lanes, cuts = tiling.walk, tiling.lanes, _cuts(tiling, strides.padded)
    order = walk.array_order(len(tiling.axes))

    def offsets(start: Callable[[int, _Cut], int], steps: Shape) -> Table:
        along = ([start(axis, one) for one in cuts[axis]] for axis in order)
        return lattice(along, [steps[axis] for axis in order])

    kinds = [list(dict.fromkeys(one.form for one in along)) for along in cuts]
    numbering = dense_steps(tuple(map(len, kinds)), range(len(kinds)))
    form_numbers = offsets(lambda axis, one: kinds[axis].index(one.form), numbering)

    tiles = np.zeros((len(form_numbers), TILE), np.int64)
    tiles[:, X] = offsets(lambda _, one: one.in_x, strides.x)
    tiles[:, Y] = offsets(lambda _, one: one.in_y, strides.y)
    if strides.cells:
        tiles[:, CELLS] = offsets(lambda _, one: one.in_cells, strides.cells)
    filters = offsets(lambda _, one: one.in_y, (0, walk.filters, 1, *[0] * len(tiling.axes)))
    tiles[:, FILTER] = filters // lanes if walk.across else filters

    recipes, reach = [], 0
    for number, kind in enumerate(product(*kinds)):
        form, staged = Form(kind[:3], *zip(*kind[3:], strict=True)), form_numbers == number
        if forms.readable_in_place(walk, form, strides):
            recipes.append(forms.recipe(walk, lanes, form, strides, True, tiling.divisors))
            stops = tiles[:, X] + recipes[-1].reach
            in_place = staged & (stops <= x_cells)
            tiles[in_place, RECIPE] = recipes[-1].directory.ctypes.data
            reach, staged = stops.max(where=in_place, initial=reach), staged & ~in_place
        if staged.any():
            recipes.append(forms.recipe(walk, lanes, form, strides, False, tiling.divisors))
            tiles[staged, RECIPE] = recipes[-1].directory.ctypes.data
    charge(tiles.nbytes)
    scratch_cells = max((recipe.scratch_cells for recipe in recipes), default=0)
    return Schedule(tiles.ravel(), recipes, scratch_cells, reach)


def schedule(tiling: Tiling, strides: Strides, x_cells: int) -> Schedule:
    """At the end of an array, tiles whose last slots would load past it are staged."""
    anywhere = _schedule(tiling, strides, np.inf)
    return anywhere if anywhere.reach <= x_cells else _schedule(tiling, strides, x_cells)
