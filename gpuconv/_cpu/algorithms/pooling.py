"""Pooling and its gradients in the reproducible order, for windows of any shape."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import isnan, prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import INT64, Array, DType, is_whole, sum_dtype
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.partition import (
    Block,
    block_shape,
    covering,
    cut,
    inside,
    rebased,
    slices,
    some_taps,
)
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu import costs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, run_blocks, shared_evenly, worthwhile

from .columns import Columns, order_of, restricted
from .direct import add_in_order

Work = Callable[[Operands[Any], Scratch], None]
"""Computes one block of the result."""

_CELLS = 1 << 19
"""In a block's matrix of windows."""
_MIN_WINDOWS, _MAX_WINDOWS = 1 << 10, 1 << 17
_PLANE_CELLS = 1 << 21
"""The largest block of a gradient. Windows that straddle blocks are searched once for each."""
SCRATCH_BYTES = 16 << 20


def _work(problem: Problem) -> float:
    """One core's time (fitted on Zen 5)."""
    windows = prod(problem.shapes.y)
    cells = windows * prod(axis.taps for axis in real_axes(problem))
    search = cells * 0.2e-9 + windows * 3e-9 if problem.kind.startswith("max") else 0
    return cells * 0.3e-9 + search + costs.memory(problem.nbytes)


def seconds(problem: Problem) -> float:
    return 25e-6 + costs.call(_work(problem), worthwhile(_work(problem)), 1)


def real_axes(problem: Problem) -> list[Axis]:
    """The axes without cropped cells, and without the taps that never leave the padding."""
    cropped = (axis._replace(size=axis.real_end) for axis in problem.axes)
    return [some_taps(axis, covering(axis.swapped(), range(axis.size))) for axis in cropped]


def lowest(dtype: DType) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if is_whole(dtype) else -np.inf


def divisors(problem: Problem, outputs: Sequence[range]) -> Array:
    """What these windows' sums are divided by, in the sum dtype."""
    if problem.divisor is not None:
        return np.array(problem.divisor, INT64).astype(problem.sum_dtype)
    pairs = zip(problem.axes, outputs, strict=True)
    counts = [axis.counts(problem.count_include_pad, some) for axis, some in pairs]
    counts = [count[:1] if (count == count[0]).all() else count for count in counts]
    table = np.asarray(reduce(np.multiply.outer, counts)).astype(problem.sum_dtype)
    charge(table.nbytes)
    return table


def _block_shape(problem: Problem, extents: Shape) -> Shape:
    taps = prod(axis.taps for axis in real_axes(problem))
    return block_shape(extents, limit=min(max(_MIN_WINDOWS, _CELLS // taps), _MAX_WINDOWS))


def _first_largest(matrix: Array) -> tuple[Array, Array]:
    """`max` and `argmax` along the first axis, at the speed of elementwise operations."""
    top = matrix.max(axis=0)
    hits = matrix == top
    if isnan(top.max()):
        hits |= np.isnan(matrix)
    ranks = np.arange(len(matrix), 0, -1, dtype=np.min_scalar_type(len(matrix)))
    return top, len(matrix) - (hits.view(np.uint8) * ranks[:, None]).max(axis=0)


def _flat(positions: Sequence[Array], sizes: Shape) -> Array:
    """The row-major index of every combination of these positions."""
    return reduce(np.add.outer, (at * prod(sizes[n:]) for n, at in enumerate(positions, 1)))


class _Windows:
    """The windows of a block of `y`, as matrices ``(taps, windows)`` of a bounded size."""

    def __init__(self, problem: Problem, block: Block) -> None:
        self.index, self.shape = slices(block), tuple(map(len, block))
        self._dtype = sum_dtype(problem.dtypes.values if problem.transposed else problem.dtype)
        self._axes, self._outputs = real_axes(problem), block[3:]
        self._sizes, self._channels_last = problem.shapes.x[3:], problem.channels_last
        taps = [axis.taps for axis in self._axes]
        chunk = block_shape(taps, limit=_CELLS // prod(self.shape))
        self._chunks = Grid(taps, chunk, self._columns)

    def _columns(self, taps: Block) -> tuple[Block, Columns]:
        axes, order = (
            restricted(self._axes, taps, self._outputs),
            order_of(len(taps), "taps N G C out"),
        )
        return taps, Columns(self.shape[:3], axes, order, self._dtype, self._channels_last)

    def _matrices(self, x: Array, blank: Any, scratch: Scratch) -> Iterator[tuple[Block, Array]]:
        x = x[self.index[:2]]
        for taps, columns in self._chunks:
            yield taps, columns.gather(x, scratch, blank).reshape(-1, prod(self.shape))

    def sums(self, x: Array, in_order: bool, scratch: Scratch) -> Array:
        sums = scratch.array("sums", self.shape, self._dtype)
        sums.fill(0)
        for _, matrix in self._matrices(x, 0, scratch):
            # Summing each chunk apart keeps the error of a huge window small.
            add_in_order(sums.reshape(-1), matrix if in_order else matrix.sum(0, keepdims=True))
        return sums

    def winners(self, x: Array, scratch: Scratch, bits: bool) -> tuple[Array, Array]:
        """Each window's first largest cell or first NaN, and its flat index in the plane.

        Without `bits`, the cell may be the wrong one of two zeros or two NaNs.
        """
        blank, found = lowest(self._dtype), None
        for taps, matrix in self._matrices(x, blank, scratch):
            top, tap = _first_largest(matrix)
            tap = tap.astype(np.intp)
            top = matrix.take(tap * len(top) + np.arange(len(top))) if bits else top
            steps = (np.array(t) * a.dilation for a, t in zip(self._axes, taps, strict=True))
            offsets = _flat(list(steps), self._sizes).take(tap)
            if found is not None:
                better = (top > found[0]) | ((top != top) & (found[0] == found[0]))
                top, offsets = np.where(better, top, found[0]), np.where(better, offsets, found[1])
            found = top, offsets
        pairs = list(zip(self._axes, self._outputs, strict=True))
        starts = [np.arange(some.start, some.stop) * a.stride - a.before for a, some in pairs]
        top, flat = top.reshape(self.shape), offsets.reshape(self.shape)
        flat += _flat(starts, self._sizes)
        # Padding can come first only where every cell ties with it. Then the first real one wins.
        if any(axis.before > 0 for axis in self._axes) and (ties := top == blank).any():
            real = [
                np.maximum(at, at % a.dilation) for a, at in zip(self._axes, starts, strict=True)
            ]
            np.copyto(flat, _flat(real, self._sizes), where=ties)
        return top, flat


def _maxima(problem: Problem, block: Block) -> Work:
    windows = _Windows(problem, block)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        values, indices = windows.winners(operands.x, scratch, bits=True)
        write(values, operands.y[windows.index], problem.dtype)
        if operands.indices is not None:
            operands.indices[windows.index] = indices

    return work


def maxima_in_order(
    problem: Problem, block: Block, operands: Operands[Any], scratch: Scratch
) -> None:
    """Max pooling of a block of any size."""
    for some in cut(block, _block_shape(problem, tuple(map(len, block)))):
        _maxima(problem, some)(operands, scratch)


def _averages(problem: Problem, block: Block) -> Work:
    windows, divisor = _Windows(problem, block), divisors(problem, block[3:])

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = windows.sums(operands.x, problem.precision == "reproducible", scratch)
        write(np.divide(sums, divisor, out=sums), operands.y[windows.index], problem.dtype)

    return work


_Add = Callable[[Operands[Any], Array, Scratch], None]
"""Adds what a block of `y` sends to some cells of the same planes."""


@cached
def _spread(axis: Axis) -> list[tuple[slice, slice]]:
    """Pairs of cells and of outputs that read them, such that each cell's outputs ascend.

    A pair has one tap or one output, whichever makes fewer pairs.
    """
    by_tap = axis.taps <= axis.out
    along = axis if by_tap else axis.swapped()
    steps = []
    for one in covering(along.swapped(), range(axis.size))[:: -1 if by_tap else 1]:
        positions = along.positions(one)
        if many := inside(positions, axis.size):
            outputs = as_slice(many) if by_tap else slice(one, one + 1)
            steps.append((as_slice(positions[as_slice(many)]), outputs))
    return steps


def _add_shares(problem: Problem, cells: Block, block: Block) -> _Add:
    triples = zip(real_axes(problem), block[3:], cells, strict=True)
    axes = [rebased(axis.part(some), held) for axis, some, held in triples]
    index, divisor = slices(block), divisors(problem, block[3:])
    overlapping = any(axis.span > axis.stride for axis in problem.axes)

    def add(operands: Operands[Any], sums: Array, _: Scratch) -> None:
        shares = operands.y[index].astype(sums.dtype, copy=False) / divisor
        shares += 0  # As a sum that starts at +0 does, this turns -0 into +0.
        for steps in product(*map(_spread, axes)):
            to, outputs = zip(*steps, strict=True)
            target, source = sums[(..., *to)], shares[(..., *outputs)]
            np.add(target, source, out=target) if overlapping else np.copyto(target, source)

    return add


def _add_to_winners(problem: Problem, cells: Block, block: Block) -> _Add:
    windows, sizes = _Windows(problem, block), problem.shapes.x[3:]

    def add(operands: Operands[Any], sums: Array, scratch: Scratch) -> None:
        flat = windows.winners(operands.values, scratch, bits=False)[1]
        y, plane = operands.y[windows.index].astype(sums.dtype, copy=False), sums.shape[3:]
        planes = np.arange(0, sums.size, prod(plane)).reshape(*sums.shape[:3], *[1] * len(plane))
        if plane == sizes:
            flat += planes
        else:
            found = [
                at.reshape(y.shape) - held.start
                for at, held in zip(np.unravel_index(flat.ravel(), sizes), cells, strict=True)
            ]
            ours = reduce(
                np.logical_and, ((at >= 0) & (at < n) for at, n in zip(found, plane, strict=True))
            )
            flat, y = (np.ravel_multi_index(found, plane, mode="clip") + planes)[ours], y[ours]
        np.add.at(sums.reshape(-1), flat.ravel(), y.ravel())

    return add


def _gradient(problem: Problem, block: Block) -> Work:
    """A block of `x`, from the blocks of `y` that reach it, in row-major order."""
    axes, index, shape = real_axes(problem), slices(block), tuple(map(len, block))
    cells = tuple(range(c.start, min(c.stop, a.size)) for a, c in zip(axes, block[3:], strict=True))
    reached = (*block[:3], *(covering(a, c) if c else c for a, c in zip(axes, cells, strict=True)))
    extents, averaging = tuple(map(len, reached)), problem.kind == "avg_pool_grad"
    plan = partial(_add_shares if averaging else _add_to_winners, problem, cells)
    last = averaging and problem.channels_last
    order = (0, *range(3, len(shape)), 1, 2) if last else None

    def plan_part(part: Block) -> tuple[tuple[slice, ...], _Add]:
        pairs = zip(reached, slices(part), strict=True)
        return slices(part[:2]), plan(tuple(whole[some] for whole, some in pairs))

    chunk = block_shape(extents, limit=_CELLS) if averaging else _block_shape(problem, extents)
    parts = Grid(extents, chunk, plan_part)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = target = operands.x[index]
        stored = target if order is None else target.transpose(order)
        if not (target.dtype == problem.dtype == problem.sum_dtype and stored.flags.c_contiguous):
            sums = scratch.array("gradient", shape, problem.sum_dtype, order)
        sums.fill(0)
        for planes, add in parts:
            add(operands, sums[planes], scratch)
        if sums is not target:
            write(sums, target, problem.dtype)

    return work


def run_on_grid(
    extents: Shape, shape: Shape, plan: Callable[[Block], Work], threads: int, scratch_bytes: int
) -> Run:
    grid = Grid(extents, shape, plan)
    return lambda operands: run_blocks(
        lambda work, scratch: work(operands, scratch), grid, threads, scratch_bytes
    )


def prepare(problem: Problem) -> Run:
    extents, threads = getattr(problem.shapes, problem.result), worthwhile(_work(problem))
    if problem.transposed:
        limit = min(max(_CELLS // 2, prod(extents[3:])), _PLANE_CELLS)
        plan, shape = _gradient, block_shape(extents, limit=limit)
    else:
        plan = _maxima if problem.kind == "max_pool" else _averages
        shape = _block_shape(problem, extents)
    shape = shared_evenly(extents, shape, threads, range(len(extents)))
    scratch_bytes = 16 * prod(shape) + SCRATCH_BYTES
    return run_on_grid(extents, shape, partial(plan, problem), threads, scratch_bytes)
