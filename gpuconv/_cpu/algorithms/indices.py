"""The indices of max pooling's winners: checking them, and finding their cells in a block.

Blocks are flattened first, and so are the tables that they meet. NumPy would otherwise start a loop
for each row, and rows may be very short.
"""

from math import prod

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import INT64, Array, DType
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, block_shape, box, cut, dense_steps, lattice, slices
from gpuconv._core.problem import Problem, Shape
from gpuconv._cpu.runtime.scratch import arranged
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile

from .adaptive import CELL_SECONDS

_CHECKED_CELLS = 1 << 15


@cached
def _offsets(shape: Shape, steps: Shape, order: Shape, dtype: DType) -> Array:
    """Each cell's coordinates times these steps, flattened in `order`."""
    return lattice([range(shape[a]) for a in order], [steps[a] for a in order]).astype(dtype)


def _coordinates(flat: Array, sizes: Shape) -> list[Array]:
    """Like `np.unravel_index`, but a stray index gives a first coordinate that is out of range."""
    found = []
    for size in sizes[:0:-1]:
        rest = flat // size
        found.append(flat - rest * size)
        flat = rest
    return [flat, *found[::-1]]


def _below(values: Array, limit: int) -> Array:
    """``0 <= values < limit`` in one comparison: a negative number wraps to a large one."""
    return np.asarray(values.view(f"u{values.itemsize}") < limit)


def _is_moot(axis: Axis) -> bool:
    """Whether it has one cell, which is in every window."""
    return axis.size == 1 and (axis.out - 1) * axis.stride <= axis.before < axis.span


def first_stray(problem: Problem, winners: Array) -> tuple[int, ...] | None:
    """The place of an index that is outside its own window, if there is one."""
    order, plane = problem.memory_order, prod(axis.size for axis in problem.axes)
    axes = {number: axis for number, axis in enumerate(problem.axes, 3) if not _is_moot(axis)}
    sizes, strays = tuple(axis.size for axis in axes.values()), []
    reach = max(plane, *(len(axis.reach) + abs(axis.before) + axis.stride for axis in problem.axes))
    dtype = np.dtype(np.int32) if reach < 2**30 else INT64

    def check(block: Block, _: object) -> None:
        shape = tuple(map(len, block))
        flat = winners[slices(block)].transpose(order).astype(INT64, copy=False).ravel()
        inside = _below(flat, plane)
        coordinates = _coordinates(flat.astype(dtype), sizes)
        for (number, axis), at in zip(axes.items(), coordinates, strict=False):
            steps = tuple(axis.stride * (n == number) for n in range(len(shape)))
            at -= _offsets(shape, steps, order, dtype)
            at -= block[number].start * axis.stride - axis.before
            inside &= _below(at, axis.span)
        if not inside.all():
            offsets = np.argwhere(~arranged(inside, shape, order))[0]
            strays.append(tuple(some[n] for some, n in zip(block, offsets, strict=True)))

    shape = block_shape(winners.shape, limit=_CHECKED_CELLS, order=order)
    blocks = list(cut(box(winners.shape), shape))
    run_blocks(check, blocks, worthwhile(winners.size * CELL_SECONDS), 64 * _CHECKED_CELLS)
    return min(strays, default=None)


def places(problem: Problem, winners: Array, cells: Block) -> tuple[Array, Array | None]:
    """Where a block's winners are among some `cells`, and which are elsewhere, if any are.

    Both the winners and the cells are flattened in `Problem.memory_order`.
    """
    order, sizes = problem.memory_order, tuple(axis.size for axis in problem.axes)
    flat, shape = winners.transpose(order).astype(INT64, copy=False).ravel(), tuple(map(len, cells))
    steps = dense_steps(shape, order)
    if shape[4:] == sizes[1:]:  # Whole rows are consecutive.
        found = flat - cells[3].start * prod(sizes[1:])
        inside = _below(found, prod(shape[3:]))
    else:
        found, inside = np.zeros_like(flat), np.ones_like(flat, bool)
        for at, held in zip(_coordinates(flat, sizes), cells[3:], strict=True):
            found = found * len(held) + (at - held.start)
            inside &= _below(at - held.start, len(held))
    if steps[-1] > 1:
        found *= steps[-1]
    if prod(shape[:3]) > 1:
        found += _offsets(winners.shape, (*steps[:3], *[0] * len(sizes)), order, INT64)
    return found, None if inside.all() else ~inside
