"""Pooling one axis at a time.

A ufunc is four times as fast on flat arrays as on short rows. So a pass slides its window over the
whole flattened block, wasting the cells where it wraps, and a copy then picks out the outputs.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from math import isnan, prod
from typing import Any

import numpy as np

from ..dtypes import Array, DType, is_whole
from ..geometry import Axis, as_slice, round_up
from ..host import Run
from ..patches import Block, Patch, block_shape, compact, slices
from ..problem import Operands, Problem, Shape
from . import pooling
from .columns import load
from .copies import copy, every_nth, paired
from .results import write
from .scratch import Scratch, arranged
from .threads import Grid, run_blocks, shared_evenly, worthwhile

_BLOCK_BYTES = 1 << 19
_MAX_WINDOW = 1 << 18
_LONG_ROW = 512

Step = Callable[[], Any]
_Views = tuple[Array, Array, list[Step], Array]


class _Passes:
    """Records the NumPy calls that pool a block, on views of three flat buffers."""

    def __init__(self, buffers: list[Array], shape: list[int], combine: np.ufunc) -> None:
        self.steps: list[Step] = []
        self.cells, *self._free = buffers
        self.shape, self._combine = shape, combine

    def _emit(self, first: Array, second: Array, out: Array) -> None:
        self.steps.append(partial(self._combine, first, second, out=out))

    def _replace(self, cells: Array) -> None:
        self._free.append(self.cells)
        self.cells = cells

    def _other(self, *used: Array | None) -> Array:
        return next(b for b in (*self._free, self.cells) if all(b is not u for u in used))

    def slide(self, taps: int, gap: int) -> None:
        """Combine each cell with the next `taps - 1`, `gap` apart, by doubling the width."""
        if taps == 1:
            return
        size, cells = prod(self.shape), self.cells
        wide, width = cells, 1
        for bit in bin(taps)[3:]:
            target = self._other(cells, wide)
            count = size - (2 * width - 1) * gap
            self._emit(wide[:count], wide[width * gap :][:count], target[:count])
            wide, width = target, 2 * width
            if bit == "1":
                count -= gap
                self._emit(wide[:count], cells[width * gap :][:count], wide[:count])
                width += 1
        self._free = [buffer for buffer in self._free if buffer is not wide]
        self._replace(wide)

    def along(self, number: int, axis: Axis) -> None:
        outer, inner = prod(self.shape[:number]), prod(self.shape[number + 1 :])
        length = self.shape[number]
        rows = self.cells[: outer * length * inner].reshape(outer, length, inner)
        if axis.stride > 1 and inner >= _LONG_ROW and 1 < axis.taps <= 2 * axis.stride:
            target = self._free.pop()
            out = target[: outer * axis.out * inner].reshape(outer, axis.out, inner)
            first, *others = (rows[:, as_slice(axis.positions(tap))] for tap in range(axis.taps))
            for other in others:
                self._emit(first, other, out)
                first = out
            self.shape[number] = axis.out
        else:
            self.slide(axis.taps, axis.dilation * inner)
            if axis.stride == 1 and length < 1.2 * axis.out:
                return
            target = self._free.pop()
            if inner == 1 and length % axis.stride == 0 and axis.stride > 1:
                self.shape[number] //= axis.stride
                pair = every_nth(target[: prod(self.shape)], self.cells, axis.stride)
            else:
                self.shape[number] = axis.out
                rows = self.cells[: rows.size].reshape(rows.shape)[:, as_slice(axis.positions(0))]
                pair = paired(target[: rows.size].reshape(rows.shape), rows)
            self.steps.append(partial(pair[0].__setitem__, ..., pair[1]))
        self._replace(target)


@lru_cache(256)
def _binder(
    counts: Shape, axes: tuple[Axis, ...], channels_last: bool, dtype: DType, combine: np.ufunc
) -> Callable[[Scratch], _Views]:
    spatial = range(3, 3 + len(axes))
    order = (0, *spatial, 1, 2) if channels_last else (0, 1, 2, *spatial)
    held = (*counts, *(axis.size for axis in axes))
    if not channels_last:
        held = (*held[:-1], round_up(held[-1], axes[-1].stride))

    def bind(scratch: Scratch) -> _Views:
        buffers = [
            scratch.array(name, (prod(held),), dtype) for name in ("patch", "columns", "sums")
        ]
        patch = arranged(buffers[0], held, order)[..., : axes[-1].size]
        passes = _Passes(buffers, [held[axis] for axis in order], combine)
        for number, axis in zip(spatial, axes, strict=True):
            passes.along(order.index(number), axis)
        shape = tuple(passes.shape[order.index(axis)] for axis in range(len(order)))
        result = arranged(passes.cells, shape, order)[(..., *(slice(a.out) for a in axes))]
        return buffers[0], patch, passes.steps, result

    return bind


_Work = Callable[[Operands[Any], Scratch], None]


def _prepared(problem: Problem, block: Block, combine: np.ufunc) -> tuple[Patch, Any]:
    pairs = zip(pooling.real_axes(problem), block[3:], strict=True)
    patch, counts = Patch([axis.part(some) for axis, some in pairs]), tuple(map(len, block[:3]))
    return patch, _binder(counts, patch.axes, problem.channels_last, problem.sum_dtype, combine)


def _maxima(problem: Problem, block: Block) -> _Work:
    index, dtype, blank = slices(block), problem.dtype, pooling.lowest(problem.dtype)
    patch, bind = _prepared(problem, block, np.maximum)
    floats, bits = not is_whole(dtype), np.dtype(f"i{problem.sum_dtype.itemsize}")
    negative_zero = np.iinfo(bits).min

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        cells, held, steps, result = scratch.bound(bind)
        load(patch, operands.x[index[:2]], held, cells, blank, everything=held.size < cells.size)
        # Which of two zeros or two NaNs `np.maximum` returns is up to the processor.
        if not floats or cells.view(bits).min() != negative_zero:
            for step in steps:
                step()
            write(result, target := operands.y[index], dtype)
            if not floats or not isnan((target if target.dtype == result.dtype else result).min()):
                return
        pooling.in_order(problem, block)(operands, scratch)

    return work


def _averages(problem: Problem, block: Block) -> _Work:
    index, divisor = slices(block), pooling.divisors(problem, block[3:])
    patch, bind = _prepared(problem, block, np.add)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        cells, held, steps, result = scratch.bound(bind)
        load(patch, operands.x[index[:2]], held, cells, 0)
        for step in steps:
            step()
        target = operands.y[index]
        if target.dtype == result.dtype == problem.dtype and not result.flags.c_contiguous:
            copy(target, result)
            target /= divisor
        else:
            write(np.divide(result, divisor, out=result), target, problem.dtype)

    return work


def _plane_averages(problem: Problem, block: Block) -> _Work:
    """With one window in a plane, its sum is a product with ones."""
    index, dtype, divisor = slices(block), problem.sum_dtype, pooling.divisors(problem, block[3:])
    cells = Patch(axes := pooling.real_axes(problem)).view
    ones = np.ones(prod(axis.taps for axis in axes), dtype)

    def work(operands: Operands[Any], _: Scratch) -> None:
        x, target = operands.x[index[:2]][cells], operands.y[index]
        sums = np.matmul(x.astype(dtype, copy=False).reshape(*x.shape[:2], -1), ones)
        write(sums.reshape(target.shape) / divisor, target, problem.dtype)

    return work


def _held(axes: list[Axis], outputs: Shape) -> int:
    return prod(compact(a._replace(out=n))[0].size for a, n in zip(axes, outputs, strict=True))


def _work(problem: Problem) -> float:
    """One core's time (fitted on Zen 5)."""
    axes = pooling.real_axes(problem)
    cells = problem.batch * problem.groups * _held(axes, problem.shapes.y[3:])
    passes, share = 2.0, 1.0
    for axis in axes:
        passes += share * (axis.taps.bit_length() + axis.taps.bit_count() - 1.5)
        share *= min(1, axis.out / len(axis.reach))
    return cells * passes * 0.016e-9 * problem.sum_dtype.itemsize


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if the problem needs a fixed order or has a huge window."""
    if problem.transposed or problem.dtypes.indices is not None:
        return None
    if problem.kind == "avg_pool" and problem.precision == "reproducible":
        return None
    if prod(axis.taps for axis in pooling.real_axes(problem)) > _MAX_WINDOW:
        return None
    return 15e-6 + _work(problem) / worthwhile(_work(problem))


def prepare(problem: Problem) -> Run:
    axes, extents = pooling.real_axes(problem), problem.shapes.y
    plan = _maxima if problem.kind == "max_pool" else _averages
    limit = _BLOCK_BYTES // problem.sum_dtype.itemsize
    if plan is _averages and problem.windows == 1:
        plan, limit = _plane_averages, 4 * limit

    def cost(shape: Shape) -> int:
        return shape[0] * shape[1] * _held(axes, shape[3:])

    # Rows that blocks share are pooled twice, so a block is at least a few windows high.
    spatial = range(3, len(extents))
    least = [min(a.out, 1 + 3 * (a.span - 1) // a.stride) for a in axes]
    limit = max(limit, min(cost((1, 1, 1, *least)), 4 * _MAX_WINDOW))
    order = (0, *spatial, 1) if problem.channels_last else (0, 1, *spatial)
    floor = (1, min(problem.groups, 64) if problem.channels_last else 1, 1, *least)
    shape = block_shape(extents, cost, limit=limit, order=order, least=floor)
    shape = block_shape(
        shape, cost, limit=max(4 * limit, cost((1,) * len(shape))), order=(1, *spatial)
    )
    threads = worthwhile(_work(problem))
    grid = Grid(extents, shared_evenly(extents, shape, threads, order), partial(plan, problem))
    scratch_bytes = 32 * cost(shape) + pooling.SCRATCH_BYTES
    return lambda operands: run_blocks(
        lambda work, scratch: work(operands, scratch), grid, threads, scratch_bytes
    )
