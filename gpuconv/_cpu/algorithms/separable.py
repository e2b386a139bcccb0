"""Pooling one axis at a time.

A ufunc is four times as fast on flat arrays as on short rows. So a pass slides its window over the
whole flattened block, wasting the cells where it wraps, and a copy then picks out the outputs.
"""

from functools import partial
from math import isnan, prod
from typing import Any

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.dtypes import Array, is_whole
from gpuconv._core.geometry import Axis, as_slice, round_up
from gpuconv._core.partition import Block, block_shape, covering, rebased, slices, trailing
from gpuconv._core.patches import Patch, compact
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu import costs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.copies import copy, every_nth
from gpuconv._cpu.runtime.scratch import Scratch, arranged
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile

from . import pooling
from .columns import load
from .pooling import Work

_BLOCK_BYTES = 3 << 20
_MAX_WINDOW = 1 << 18
_LONG_ROW = 1024
"""From this length on, a ufunc on rows is as fast as on flat arrays (measured on Zen 5)."""


def _other(buffers: list[Array], *used: Array) -> Array:
    return next(buffer for buffer in buffers if all(buffer is not cells for cells in used))


def _slide(
    combine: np.ufunc, cells: Array, size: int, taps: int, gap: int, buffers: list[Array]
) -> Array:
    """Combine each cell with the next ``taps - 1``, `gap` apart, by doubling the width."""
    wide, width = cells, 1
    for bit in bin(taps)[3:]:
        target, count = _other(buffers, cells, wide), size - (2 * width - 1) * gap
        combine(wide[:count], wide[width * gap :][:count], out=target[:count])
        wide, width = target, 2 * width
        if bit == "1":
            count -= gap
            combine(wide[:count], cells[width * gap :][:count], out=wide[:count])
            width += 1
    return wide


def _pool_axis(
    combine: np.ufunc, cells: Array, shape: Shape, axis: Axis, buffers: list[Array]
) -> tuple[Array, int]:
    """Pool the middle axis of ``(outer, length, inner)``. Its new length may exceed `axis.out`."""
    outer, length, inner = shape
    size, pooled = outer * length * inner, (outer, axis.out, inner)
    if axis.stride > 1 and inner >= _LONG_ROW and 1 < axis.taps <= 2 * axis.stride:
        rows, target = cells[:size].reshape(shape), _other(buffers, cells)
        first, *others = (rows[:, as_slice(axis.positions(tap))] for tap in range(axis.taps))
        for other in others:
            first = combine(first, other, out=target[: prod(pooled)].reshape(pooled))
        return target, axis.out
    cells = _slide(combine, cells, size, axis.taps, axis.dilation * inner, buffers)
    if axis.stride == 1 and length < 1.3 * axis.out:
        return cells, length
    target = _other(buffers, cells)
    if inner == 1 and axis.stride > 1 and length % axis.stride == 0:
        np.copyto(*every_nth(target[: size // axis.stride], cells, axis.stride), casting="unsafe")
        return target, length // axis.stride
    rows = cells[:size].reshape(shape)[:, as_slice(axis.positions(0))]
    copy(target[: rows.size].reshape(pooled), rows)
    return target, axis.out


class _Planes:
    """Some windows on some planes, pooled in three flat buffers."""

    def __init__(self, problem: Problem, planes: Block, axes: list[Axis]) -> None:
        self._patch, self._dtype = Patch(axes), problem.sum_dtype
        *sizes, last = self._patch.shape
        spatial = range(3, 3 + problem.rank)
        self._order = (0, *spatial, 1, 2) if problem.channels_last else (0, 1, 2, *spatial)
        # Rows of whole strides let the last axis be picked from the flat array.
        last = last if problem.channels_last else round_up(last, self._patch.axes[-1].stride)
        self._shape = (*map(len, planes), *sizes, last)
        self._crop = trailing(range(axis.out) for axis in axes)

    def _buffers(self, scratch: Scratch) -> list[Array]:
        shape = (prod(self._shape),)
        return [scratch.array(name, shape, self._dtype) for name in ("patch", "columns", "sums")]

    def load(self, x: Array, blank: Any, scratch: Scratch) -> tuple[Array, list[Array]]:
        """The padded input as a flat array, which is `x` itself if possible, and the buffers."""
        buffers = scratch.bound(self._buffers)
        if self._patch.view is not None and x.dtype == self._dtype and x.flags.aligned:
            view = x[self._patch.view]
            if view.shape == self._shape and view.transpose(self._order).flags.c_contiguous:
                return view.transpose(self._order).ravel(), buffers
        held, width = arranged(buffers[0], self._shape, self._order), self._patch.shape[-1]
        load(self._patch, x, held[..., :width], buffers[0], blank)
        held[..., width:] = blank  # No output reads these, but the search for -0 does.
        return buffers[0], buffers

    def pool(self, combine: np.ufunc, cells: Array, buffers: list[Array]) -> Array:
        shape = list(self._shape)
        for number, axis in enumerate(self._patch.axes, 3):
            stored, at = [shape[i] for i in self._order], self._order.index(number)
            rows = prod(stored[:at]), stored[at], prod(stored[at + 1 :])
            cells, shape[number] = _pool_axis(combine, cells, rows, axis, buffers)
        return np.asarray(arranged(cells, tuple(shape), self._order)[self._crop])


def _windows(problem: Problem, block: Block) -> _Planes:
    pairs = zip(pooling.real_axes(problem), block[3:], strict=True)
    return _Planes(problem, block[:3], [axis.part(some) for axis, some in pairs])


def _maxima(problem: Problem, block: Block) -> Work:
    index, planes, dtype = slices(block), _windows(problem, block), problem.dtype
    floats, bits = not is_whole(dtype), np.dtype(f"i{problem.sum_dtype.itemsize}")
    blank, negative_zero = pooling.lowest(dtype), np.iinfo(bits).min

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        cells, buffers = planes.load(operands.x[index[:2]], blank, scratch)
        # Which of two zeros or two NaNs `np.maximum` returns is up to the processor.
        if not floats or cells.view(bits).min() != negative_zero:
            maxima, target = planes.pool(np.maximum, cells, buffers), operands.y[index]
            write(maxima, target, dtype)
            if not floats or not isnan((target if target.dtype == maxima.dtype else maxima).min()):
                return
        pooling.maxima_in_order(problem, block, operands, scratch)

    return work


def _averages(problem: Problem, block: Block) -> Work:
    index, planes, dtype = slices(block), _windows(problem, block), problem.dtype
    divisor = pooling.divisors(problem, block[3:])

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = planes.pool(np.add, *planes.load(operands.x[index[:2]], 0, scratch))
        target = operands.y[index]
        if not target.dtype == sums.dtype == dtype:
            write(sums / divisor, target, dtype)
        elif sums.flags.c_contiguous or problem.channels_last:
            np.divide(sums, divisor, out=target)
        else:
            copy(target, sums)
            target /= divisor

    return work


def _plane_averages(problem: Problem, block: Block) -> Work:
    """With one window in a plane, its sum is a product with ones."""
    index, dtype, divisor = slices(block), problem.sum_dtype, pooling.divisors(problem, block[3:])
    cells = Patch(axes := pooling.real_axes(problem)).view
    ones = np.ones(prod(axis.taps for axis in axes), dtype)
    charge(ones.nbytes)

    def work(operands: Operands[Any], _: Scratch) -> None:
        x, target = operands.x[index[:2]][cells], operands.y[index]
        rows = x.astype(dtype, copy=False).reshape(*x.shape[:2], -1)
        write((rows @ ones).reshape(target.shape) / divisor, target, problem.dtype)

    return work


def _shares(problem: Problem, block: Block) -> Work:
    """At stride 1, the gradient of an average is a sum over one phase's windows."""
    axes, index = pooling.real_axes(problem), slices(block)
    outputs = list(map(covering, axes, block[3:]))
    pairs = zip(axes, outputs, block[3:], strict=True)
    phases = [rebased(axis.part(some), cells).phase(0).axis for axis, some, cells in pairs]
    planes, divisor = _Planes(problem, block[:3], phases), pooling.divisors(problem, outputs)
    source, dtype = (*index[:3], *slices(outputs)), problem.sum_dtype

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        shares = operands.y[source].astype(dtype, copy=False) / divisor
        sums = planes.pool(np.add, *planes.load(shares, 0, scratch))
        write(sums, operands.x[index], problem.dtype)

    return work


def _held(axes: list[Axis], outputs: Shape) -> int:
    return prod(compact(a._replace(out=n))[0].size for a, n in zip(axes, outputs, strict=True))


def _work(problem: Problem) -> float:
    """One core's time."""
    axes, passes, share = pooling.real_axes(problem), 1.0, 1.0
    cells = problem.batch * problem.groups * _held(axes, problem.shapes.y[3:])
    for axis in axes if problem.windows > 1 or problem.kind == "max_pool" else ():
        passes += share * (axis.taps.bit_length() + axis.taps.bit_count() - 1.5)
        share *= min(1, axis.out / len(axis.reach))
    return costs.copy(cells * passes, cells, problem.sum_dtype) + costs.memory(problem.nbytes)


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if the problem needs a fixed order or has a huge window."""
    if problem.kind == "max_pool":
        accepted = problem.dtypes.indices is None
    elif problem.kind == "avg_pool_grad":
        whole = all(
            a.before >= 0 and a.end >= a.size and a.span <= _MAX_WINDOW for a in problem.axes
        )
        dense = all(axis.stride == 1 for axis in problem.axes)
        accepted = whole and dense and problem.precision != "reproducible"
    else:
        accepted = problem.kind == "avg_pool" and problem.precision != "reproducible"
    axes = pooling.real_axes(problem)
    if not accepted or prod(a.span if problem.transposed else a.taps for a in axes) > _MAX_WINDOW:
        return None
    return 10e-6 + costs.call(_work(problem), worthwhile(_work(problem)), 1)


def prepare(problem: Problem) -> Run:
    axes, extents = pooling.real_axes(problem), getattr(problem.shapes, problem.result)
    plan = {"max_pool": _maxima, "avg_pool": _averages, "avg_pool_grad": _shares}[problem.kind]
    limit = _BLOCK_BYTES // problem.sum_dtype.itemsize
    if plan is _averages and problem.windows == 1:
        plan = _plane_averages

    def cost(shape: Shape) -> int:
        return shape[0] * shape[1] * _held(axes, shape[3:])

    # Rows that blocks share are pooled twice, so a block is at least a few windows high.
    spatial = range(3, len(extents))
    least = [
        min(n, 1 + 3 * (a.span - 1) // a.stride) for a, n in zip(axes, extents[3:], strict=True)
    ]
    order = (0, *spatial, 1) if problem.channels_last else (0, 1, *spatial)
    shape = block_shape(extents, cost, limit=limit, order=order, least=(1, 1, 1, *least))
    shape = block_shape(shape, cost, limit=4 * max(limit, _MAX_WINDOW), order=spatial)
    threads = worthwhile(_work(problem))
    shape = shared_evenly(extents, shape, threads, order)
    scratch_bytes = 5 * problem.sum_dtype.itemsize * cost(shape) + pooling.SCRATCH_BYTES
    return pooling.run_on_grid(extents, shape, partial(plan, problem), threads, scratch_bytes)
