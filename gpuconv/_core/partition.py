"""Cutting a problem into blocks, and making a block a problem of its own."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .geometry import Axis, Phase, as_slice, ceil_div
from .problem import Operands, Problem, Shape

Block = tuple[range, ...]

INDEX_BYTES = 512
"""What to charge a cache for a pair of `slices`."""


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


def relative(block: Block, outer: Block) -> Block:
    """A block's indices in an array that holds the positions `outer`."""
    pairs = zip(block, outer, strict=True)
    return tuple(range(some.start - held.start, some.stop - held.start) for some, held in pairs)


def lattice(
    along: Iterable[Sequence[int] | NDArray[np.integer]], steps: Iterable[int]
) -> NDArray[np.int64]:
    """The offset of every combination of these indices, in row-major order."""
    arrays = (np.arange(r.start, r.stop, r.step) if isinstance(r, range) else r for r in along)
    scaled = (np.asarray(some, np.int64) * step for some, step in zip(arrays, steps, strict=True))
    return reduce(np.add.outer, scaled).ravel()


def dense_steps(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides, in cells, of an array whose axes lie in `order`."""
    return tuple(prod(shape[n] for n in order[order.index(a) + 1 :]) for a in range(len(shape)))


def trailing(block: Iterable[range]) -> Any:
    """The index of these ranges along an array's last axes."""
    return (..., *slices(block))


def inside(positions: range, size: int) -> range:
    """Which of these ascending positions are in ``range(size)``."""
    return range(bisect_left(positions, 0), bisect_left(positions, size))


def some_taps(axis: Axis, taps: range) -> Axis:
    """The same windows with only some consecutive taps."""
    part = axis.swapped().part(taps).swapped()
    return part._replace(overhang=0) if axis.mode == "zeros" else part


def covering(axis: Axis, cells: range) -> range:
    """The outputs whose windows span any of these consecutive cells."""
    starts = axis.positions(0)
    return range(bisect_left(starts, cells.start - axis.span + 1), bisect_left(starts, cells.stop))


def rebased(axis: Axis, cells: range) -> Axis:
    """The same windows on an input that holds only these consecutive positions, as cells."""
    mode = axis.mode if cells == range(axis.size) else "zeros"
    return axis._replace(size=len(cells), before=axis.before + cells.start, mode=mode)


def held_cells(axis: Axis) -> range:
    """The real cells that the windows span."""
    start = min(max(0, axis.reach.start), axis.size)
    return range(start, max(start, axis.real_end))


def window_span(axis: Axis) -> range:
    """The positions that the windows span, but for padding that stands for no cell."""
    return held_cells(axis) if axis.mode == "zeros" else range(axis.reach.start, axis.end)


class Region(NamedTuple):
    """Consecutive indices along some of a problem's dimensions. None is the whole of one."""

    samples: range | None = None
    groups: range | None = None
    filters: range | None = None
    channels: range | None = None
    outputs: Block | None = None
    taps: Block | None = None
    cells: Block | None = None
    """Of `x`. The rest becomes padding, so a padding mode is kept only with all the cells."""

    @staticmethod
    def of_y(block: Block) -> "Region":
        """All that a block ``(N, G, K, *out)`` of `y` depends on."""
        return Region(block[0], block[1], filters=block[2], outputs=block[3:])

    @staticmethod
    def of_x(problem: Problem, block: Block) -> "Region":
        """A block ``(N, G, C, *cells)`` of `x`, and the outputs whose windows span it, if any."""
        outputs = tuple(map(covering, problem.axes, block[3:]))
        return Region(block[0], block[1], channels=block[2], outputs=outputs, cells=block[3:])


def restricted_axes(axes: Iterable[Axis], region: Region) -> tuple[Axis, ...]:
    if region.outputs is not None:
        axes = map(Axis.part, axes, region.outputs)
    if region.taps is not None:
        axes = map(some_taps, axes, region.taps)
    if region.cells is not None:
        axes = map(rebased, axes, region.cells)
    return tuple(axes)


def restrict(
    problem: Problem, operands: Operands[Any], region: Region
) -> tuple[Problem, Operands[Any]]:
    """The problem of one region, and its views of whichever operands are given.

    If the region cuts a dimension that is summed over, its result is a partial sum.
    """
    named = zip(("batch", "groups", "filters", "channels"), region[:4], strict=True)
    counts = {name: len(some) for name, some in named if some is not None}
    part = problem.but(axes=restricted_axes(problem.axes, region), **counts)

    n, g, k, c = (slice(None) if some is None else as_slice(some) for some in region[:4])
    outputs, taps, cells = (slices(ranges or ()) for ranges in region[4:])
    x, y = (n, g, c, *cells), (n, g, k, *outputs)
    weight, bias = (g, k, c, *taps), (g, c if problem.transposed else k)
    index_of = Operands(x, y, weight, bias, indices=y, values=x, winners=y)
    pairs = zip(operands, index_of, strict=True)
    return part, Operands(*(None if array is None else array[index] for array, index in pairs))


def from_y_to_x(problem: Problem, axes: Iterable[Axis]) -> Problem:
    """A convolution with these axes that reads an input gradient's `y` and writes its `x`."""
    return problem.but(
        kind="conv",
        axes=tuple(axes),
        channels=problem.filters,
        filters=problem.channels,
        x=problem.dtypes.y,
        y=problem.dtypes.x,
    )


def phase_problem(problem: Problem, phases: Sequence[Phase]) -> Problem:
    """The convolution that computes one phase of an input gradient."""
    return from_y_to_x(problem, (phase.axis for phase in phases))
