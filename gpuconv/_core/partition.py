"""Cutting a problem into blocks."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

from .geometry import Axis, Phase, as_slice, ceil_div
from .problem import Problem, Shape

Block = tuple[range, ...]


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
    )
