"""Pooling and its gradients in the reproducible order, for windows of any shape."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ..dtypes import INT64, Array, DType, is_whole, sum_dtype
from ..geometry import Axis, as_slice
from ..host import Run
from ..patches import Block, block_shape, box, covering, cut, inside, rebased, slices, some_taps
from ..problem import Operands, Problem, Shape
from .columns import Columns, order_of, restricted
from .direct import add_in_order
from .results import write
from .scratch import Scratch
from .threads import Grid, run_blocks, worthwhile

_CELLS = 1 << 17
"""In a block's matrix of windows, which should fit a 1 MiB L2 cache."""
SCRATCH_BYTES = 96 * _CELLS
_MIN_WINDOWS = 1 << 10
_PLANE_CELLS = 1 << 21
"""The largest block of a gradient. Windows that straddle blocks are searched once for each."""


def seconds(problem: Problem) -> float:
    return 30e-6 + problem.products * 0.6e-9 + prod(problem.shapes.y) * 2e-9


def real_axes(problem: Problem) -> list[Axis]:
    """The axes without cropped cells, and without the taps that never leave the padding."""
    axes = []
    for axis in problem.axes:
        axis = axis._replace(size=min(axis.size, axis.end))
        axes.append(some_taps(axis, covering(axis.swapped(), range(axis.size))))
    return axes


def lowest(dtype: DType) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if is_whole(dtype) else -np.inf


def divisors(problem: Problem, outputs: Sequence[range]) -> Array:
    """What these windows' sums are divided by, in the sum dtype."""
    if problem.divisor is not None:
        return np.array(problem.divisor, INT64).astype(problem.sum_dtype)
    pairs = zip(problem.axes, outputs, strict=True)
    counts = [axis.counts(problem.count_include_pad, some) for axis, some in pairs]
    counts = [count[:1] if (count == count[0]).all() else count for count in counts]
    return np.asarray(reduce(np.multiply.outer, counts)).astype(problem.sum_dtype)


def _block_shape(problem: Problem, extents: Shape) -> Shape:
    taps = prod(axis.taps for axis in real_axes(problem))
    return block_shape(extents, limit=max(_MIN_WINDOWS, _CELLS // taps))


class _Windows:
    """The windows of some outputs, as matrices of a bounded number of taps."""

    def __init__(self, problem: Problem, block: Block) -> None:
        self.index = slices(block)
        self._dtype = sum_dtype(problem.dtypes.values if problem.transposed else problem.dtype)
        self._axes, self._outputs = real_axes(problem), block[3:]
        self._shape = tuple(map(len, block))
        self._taps = [axis.taps for axis in self._axes]
        self._chunk = block_shape(self._taps, limit=2 * _CELLS // prod(self._shape))
        self._chunks = Grid(self._taps, self._chunk, self._columns)

    def _columns(self, taps: Block) -> Columns:
        axes, order = (
            restricted(self._axes, taps, self._outputs),
            order_of(len(taps), "taps N G C out"),
        )
        return Columns(self._shape[:3], axes, "zeros", order, self._dtype)

    def _matrices(self, x: Array, blank: Any, scratch: Scratch) -> Iterator[Array]:
        x = x[self.index[:2]]
        for columns in self._chunks:
            yield columns.gather(x, scratch, blank).reshape(-1, prod(self._shape))

    def sums(self, x: Array, scratch: Scratch) -> Array:
        sums = scratch.array("sums", self._shape, self._dtype)
        sums.fill(0)
        for matrix in self._matrices(x, 0, scratch):
            add_in_order(sums.reshape(-1), matrix)
        return sums

    def winners(self, x: Array, scratch: Scratch) -> list[Array]:
        """The coordinates of each window's first largest cell, or of its first NaN."""
        done = 0
        for matrix in self._matrices(x, lowest(self._dtype), scratch):
            top, tap = _first_largest(matrix)
            if not done:
                best, winner = top, tap.astype(INT64)
            else:
                better = (top > best) | ((top != top) & (best == best))
                best, winner = (
                    np.where(better, top, best),
                    np.where(better, tap + np.int64(done), winner),
                )
            done += len(matrix)
        coordinates = []
        taps = np.unravel_index(winner, self._taps)
        for number, (axis, some) in enumerate(zip(self._axes, self._outputs, strict=True)):
            starts = np.arange(some.start, some.stop) * axis.stride - axis.before
            starts = starts.reshape(-1, *[1] * (len(self._axes) - 1 - number))
            at = taps[number].reshape(self._shape) * axis.dilation + starts
            # Padding comes first only where every cell ties with it. Then the first real one wins.
            coordinates.append(np.maximum(at, starts % axis.dilation) if axis.before > 0 else at)
        return coordinates


def _first_largest(matrix: Array) -> tuple[Array, Array]:
    """`max` and `argmax` along the first axis, at the speed of elementwise operations."""
    top = matrix.max(axis=0)
    hits = matrix == top
    if not is_whole(top.dtype) and np.isnan(top.max()):
        hits |= np.isnan(matrix)
    ranks = np.arange(len(matrix), 0, -1, dtype=np.min_scalar_type(len(matrix)))
    return top, len(matrix) - (hits.view(np.uint8) * ranks[:, None]).max(axis=0)


def _flat(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    flat = coordinates[0]
    for at, size in zip(coordinates[1:], shape[1:], strict=True):
        flat = flat * size + at
    return flat


def _max_block(problem: Problem, block: Block) -> Callable[[Operands[Any], Scratch], None]:
    windows = _Windows(problem, block)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        found, x = windows.winners(operands.x, scratch), operands.x[windows.index[:2]]
        planes = np.indices((*x.shape[:3], *[1] * problem.rank), sparse=True)[:3]
        write(x[(*planes, *found)], operands.y[windows.index], problem.dtype)
        if operands.indices is not None:
            operands.indices[windows.index] = _flat(found, x.shape[3:])

    return work


def in_order(problem: Problem, block: Block) -> Callable[[Operands[Any], Scratch], None]:
    """Max pooling of a block of any size."""

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        for some in cut(block, _block_shape(problem, tuple(map(len, block)))):
            _max_block(problem, some)(operands, scratch)

    return work


def _avg_block(problem: Problem, block: Block) -> Callable[[Operands[Any], Scratch], None]:
    windows, divisor = _Windows(problem, block), divisors(problem, block[3:])

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = windows.sums(operands.x, scratch)
        write(np.divide(sums, divisor, out=sums), operands.y[windows.index], problem.dtype)

    return work


def spread(axis: Axis) -> list[tuple[slice, slice, slice]]:
    """Triples of cells, the outputs that read them and the taps that do, by ascending output.

    Each has one tap or one output, whichever makes fewer, and no cell twice.
    """
    by_tap = axis.taps <= axis.out
    along = axis if by_tap else axis.swapped()
    steps = []
    for one in covering(along.swapped(), range(axis.size))[:: -1 if by_tap else 1]:
        positions = along.positions(one)
        if many := inside(positions, axis.size):
            pair = as_slice(many), slice(one, one + 1)
            steps.append((as_slice(positions[pair[0]]), *(pair if by_tap else pair[::-1])))
    return steps


def _gradient_block(problem: Problem, block: Block) -> Callable[[Operands[Any], Scratch], None]:
    dtype, axes, index = problem.sum_dtype, real_axes(problem), slices(block)
    shape = tuple(map(len, block))
    cells = [range(c.start, min(c.stop, a.size)) for a, c in zip(axes, block[3:], strict=True)]
    reached = (*block[:3], *map(covering, axes, cells)) if all(cells) else (range(0),) * len(block)
    chunk = _block_shape(problem, tuple(map(len, reached)))

    def add_shares(operands: Operands[Any], some: Block, sums: Array, _: Scratch) -> None:
        shares = operands.y[slices(some)].astype(dtype) / divisors(problem, some[3:])
        parts = (rebased(a.part(out), c) for a, out, c in zip(axes, some[3:], cells, strict=True))
        for steps in product(*map(spread, parts)):
            to, outputs, _taps = zip(*steps, strict=True)
            sums[(..., *to)] += shares[(..., *outputs)]

    def add_to_winners(operands: Operands[Any], some: Block, sums: Array, scratch: Scratch) -> None:
        found = _Windows(problem, some).winners(operands.values, scratch)
        found = [at - c.start for at, c in zip(found, cells, strict=True)]
        planes = np.indices((*sums.shape[:3], *[1] * problem.rank), sparse=True)[:3]
        flat, y = _flat([*planes, *found], sums.shape), operands.y[slices(some)].astype(dtype)
        if shape[3:] != problem.shapes.x[3:]:
            pairs = zip(found, shape[3:], strict=True)
            ours = reduce(np.logical_and, ((at >= 0) & (at < size) for at, size in pairs))
            flat, y = flat[ours], y[ours]
        np.add.at(sums.reshape(-1), flat.ravel(), y.ravel())

    add = add_shares if problem.kind == "avg_pool_grad" else add_to_winners

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = scratch.array("gradient", shape, dtype)
        sums.fill(0)
        for some in cut(reached, chunk):
            n, g = (
                slice(a.start - b.start, a.stop - b.start)
                for a, b in zip(some[:2], block, strict=False)
            )
            add(operands, some, sums[n, g], scratch)
        write(sums, operands.x[index], problem.dtype)

    return work


def prepare(problem: Problem) -> Run:
    extents, threads = getattr(problem.shapes, problem.result), worthwhile(seconds(problem))
    if problem.transposed:
        shape = block_shape(extents, limit=min(max(_CELLS, prod(extents[3:])), _PLANE_CELLS))
        plan = _gradient_block
    else:
        shape = _block_shape(problem, extents)
        plan = _max_block if problem.kind == "max_pool" else _avg_block
    grid = Grid(extents, shape, partial(plan, problem))
    scratch_bytes = 8 * prod(shape) + SCRATCH_BYTES
    return lambda operands: run_blocks(
        lambda work, scratch: work(operands, scratch), grid, threads, scratch_bytes
    )
