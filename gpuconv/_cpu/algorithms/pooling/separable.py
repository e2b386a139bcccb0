"""Pooling one axis at a time, so that a window costs the logarithm of its sides."""

from collections.abc import Callable
from functools import partial
from math import isnan, prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.geometry import Axis, round_up
from gpuconv._core.partition import (
    Block,
    block_shape,
    covering,
    cube_shape,
    rebased,
    slices,
    trailing,
)
from gpuconv._core.patches import Patch, compact
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu import costs
from gpuconv._cpu.algorithms.columns import load, windows
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch, arranged
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile
from gpuconv._cpu.sums import FEW_TERMS, accurate_sum

from . import gradients, sliding
from .windows import (
    SCRATCH_BYTES,
    Winners,
    Work,
    compared_dtype,
    divisors,
    real_axes,
    run_on_grid,
    worst,
)

_BLOCK_BYTES = 3 << 20

_SEARCH_BYTES = 4 << 20
"""A search makes more calls for each block, and threads take turns for them."""
_MAX_WINDOW = 1 << 18
_SMALL_PLANE = 64
_BOOL = np.dtype(bool)


class _Slider:
    """Some windows on some planes, pooled in three flat buffers."""

    def __init__(self, problem: Problem, planes: Block, axes: list[Axis]) -> None:
        self._problem, self._patch = problem, Patch(axes)
        self._dtype = compared_dtype(problem) if "max" in problem.kind else problem.sum_dtype
        *sizes, last = self._patch.shape
        self._order = problem.memory_order
        # Rows of whole strides let the last axis be picked from the flat array.
        last = last if problem.channels_last else round_up(last, self._patch.axes[-1].stride)
        self._shape = (*map(len, planes), *sizes, last)
        self._crop = trailing(range(axis.out) for axis in axes)

    def _buffers(self, scratch: Scratch, dtype: DType, *names: str) -> list[Array]:
        return [scratch.array(name, (prod(self._shape),), dtype) for name in names]

    def load(self, x: Array, blank: Any, scratch: Scratch) -> tuple[Array, list[Array]]:
        """The padded input as a flat array, which is `x` itself if possible, and the buffers."""
        buffers = self._buffers(scratch, self._dtype, "patch", "columns", "sums")
        if self._patch.view is not None and x.dtype == self._dtype and x.flags.aligned:
            view = x[self._patch.view]
            if view.shape == self._shape and view.transpose(self._order).flags.c_contiguous:
                return view.transpose(self._order).ravel(), buffers
        held, width = arranged(buffers[0], self._shape, self._order), self._patch.shape[-1]
        load(self._patch, x, held[..., :width], buffers[0], blank)
        held[..., width:] = blank  # No output reads these, but the search for -0 does.
        return buffers[0], buffers

    def _rows(self, shape: list[int], number: int) -> Shape:
        """``(outer, length, inner)`` around one axis."""
        stored, at = [shape[i] for i in self._order], self._order.index(number)
        return prod(stored[:at]), stored[at], prod(stored[at + 1 :])

    def _outputs(self, cells: Array, shape: list[int]) -> Array:
        return np.asarray(arranged(cells, tuple(shape), self._order)[self._crop])

    def pool(self, combine: np.ufunc, cells: Array, buffers: list[Array]) -> Array:
        shape = list(self._shape)
        for number, axis in enumerate(self._patch.axes, 3):
            rows = self._rows(shape, number)
            cells, shape[number] = sliding.pool(combine, cells, rows, axis, buffers)
        return self._outputs(cells, shape)

    def search(self, x: Array, scratch: Scratch, bits: bool) -> tuple[Array, Array]:
        cells, buffers = self.load(x, worst(self._problem), scratch)
        original = (
            cells.copy() if bits and (_has_negative_zero(cells) or isnan(cells.min())) else None
        )
        numbers = np.min_scalar_type(prod(axis.taps for axis in self._patch.axes))
        taps = self._buffers(scratch, numbers, "taps", "later taps")
        (flags,) = self._buffers(scratch, _BOOL, "flags")
        contest = sliding.Contest(cells, buffers, taps, flags, self._problem.minimum)
        shape = list(self._shape)
        for number, axis in reversed(list(enumerate(self._patch.axes, 3))):
            shape[number] = contest.pool(self._rows(shape, number), axis)
        winners = self._outputs(contest.taps, shape)
        if original is None:
            return self._outputs(contest.cells, shape), winners
        every = windows(arranged(original, self._shape, self._order), self._patch.axes)
        index = np.indices(winners.shape, sparse=True)
        taps_of = np.unravel_index(winners.ravel(), every.shape[3 : winners.ndim])
        return every[*index[:3], *(t.reshape(winners.shape) for t in taps_of), *index[3:]], winners


def _has_negative_zero(cells: Array) -> bool:
    """Which of two zeros, or of two NaNs, `np.maximum` returns is up to the processor."""
    bits = np.dtype(f"i{cells.itemsize}")
    return not is_whole(cells.dtype) and cells.view(bits).min() == np.iinfo(bits).min


def _windows(problem: Problem, block: Block) -> _Slider:
    pairs = zip(real_axes(problem), block[3:], strict=True)
    return _Slider(problem, block[:3], [axis.part(some) for axis, some in pairs])


def _winners(problem: Problem, block: Block) -> Winners:
    return Winners(problem, block, _windows(problem, block).search)


def _with_indices(problem: Problem, block: Block) -> Work:
    return partial(_winners(problem, block).write, problem.dtype)


def _extremes(problem: Problem, block: Block) -> Work:
    index, planes, dtype = slices(block), _windows(problem, block), problem.dtype
    blank, combine = worst(problem), np.minimum if problem.minimum else np.maximum

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        x, target = operands.x[index[:2]], operands.y[index]
        cells, buffers = planes.load(x, blank, scratch)
        if not _has_negative_zero(cells):
            extremes = planes.pool(combine, cells, buffers)
            write(extremes, target, dtype)
            written = target if target.dtype == extremes.dtype else extremes
            if is_whole(dtype) or not isnan(written.min()):
                return
            if _nans_are_alike(planes.load(x, blank, scratch)[0]):
                return
        write(planes.search(x, scratch, bits=True)[0], target, dtype)

    return work


def _nans_are_alike(cells: Array) -> bool:
    bits = cells.view(f"i{cells.itemsize}")[np.isnan(cells)]
    return bool(bits.min() == bits.max())


def _averages(problem: Problem, block: Block) -> Work:
    index, planes, dtype = slices(block), _windows(problem, block), problem.dtype
    divisor = divisors(problem, block[3:])

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = planes.pool(np.add, *planes.load(operands.x[index[:2]], 0, scratch))
        target = operands.y[index]
        if not target.dtype == sums.dtype == dtype:
            write(sums / divisor(), target, dtype)
        elif sums.flags.c_contiguous or problem.channels_last:
            np.divide(sums, divisor(), out=target)
        else:
            copy(target, sums)
            target /= divisor()

    return work


def _plane_averages(problem: Problem, block: Block) -> Work:
    """With one window in a plane, and no padding mode."""
    index, dtype, divisor = slices(block), problem.sum_dtype, divisors(problem, block[3:])
    cells = Patch(real_axes(problem)).view

    def work(operands: Operands[Any], _: Scratch) -> None:
        x, target = operands.x[index[:2]][cells], operands.y[index]
        rows = x.astype(dtype, copy=False).reshape(*x.shape[:2], -1)
        # A reduction is slow to start on each short row, where `einsum` is not.
        small = rows.shape[2] <= _SMALL_PLANE
        sums = np.einsum("ngc->ng", rows) if small else accurate_sum(rows, axis=2)
        write(sums.reshape(target.shape) / divisor(), target, problem.dtype)

    return work


def _shares(problem: Problem, block: Block) -> Work:
    """At stride 1, the gradient of an average is a sum over one phase's windows."""
    axes, index = real_axes(problem), slices(block)
    outputs = list(map(covering, axes, block[3:]))
    pairs = zip(axes, outputs, block[3:], strict=True)
    phases = [rebased(axis.part(some), cells).phase(0).axis for axis, some, cells in pairs]
    planes, divisor = _Slider(problem, block[:3], phases), divisors(problem, outputs)
    source, dtype = (*index[:3], *slices(outputs)), problem.sum_dtype

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        shares = operands.y[source].astype(dtype, copy=False) / divisor()
        sums = planes.pool(np.add, *planes.load(shares, 0, scratch))
        write(sums, operands.x[index], problem.dtype)

    return work


def _held(axes: list[Axis], outputs: Shape) -> int:
    return prod(compact(a._replace(out=n))[0].size for a, n in zip(axes, outputs, strict=True))


def _searches(problem: Problem) -> bool:
    return problem.kind == "max_pool_grad" or problem.dtypes.indices is not None


def _work(problem: Problem) -> float:
    """One core's time."""
    axes, passes, share = real_axes(problem), 1.0, 1.0
    cells = problem.batch * problem.groups * _held(axes, problem.shapes.y[3:])
    for axis in axes if problem.windows > 1 or "max" in problem.kind else ():
        doublings = axis.taps.bit_length() + axis.taps.bit_count() - 1.5
        at_once = axis.taps > FEW_TERMS and axis.stride >= axis.span and not _searches(problem)
        passes += share * (2 if at_once else doublings)
        share *= min(1, axis.out / len(axis.reach))
    work = costs.copy(cells * passes, cells, problem.sum_dtype)
    if _searches(problem):
        work = 3 * work + prod(problem.shapes.y) * 3e-9
    return work + costs.memory(problem.nbytes)


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if the problem needs a fixed order or has a huge window."""
    accepted, axes = (
        "max" in problem.kind or problem.precision != "reproducible",
        real_axes(problem),
    )
    window = prod(axis.taps for axis in axes)
    if problem.kind == "avg_pool_grad":
        whole = all(
            a.before >= 0 and a.end >= a.size and a.span <= _MAX_WINDOW for a in problem.axes
        )
        accepted = accepted and whole and all(axis.stride == 1 for axis in problem.axes)
        window = prod(axis.span for axis in axes)
    if not accepted or window > _MAX_WINDOW:
        return None
    overhead = 40e-6 if _searches(problem) else 10e-6
    return overhead + costs.call(_work(problem), worthwhile(_work(problem)), 1)


def _cells(problem: Problem) -> Callable[[Shape], int]:
    """What counts the input cells of a block of `y`."""
    axes = real_axes(problem)
    return lambda shape: shape[0] * shape[1] * _held(axes, shape[3:])


def _cuts(problem: Problem) -> Shape:
    """The axes in the order in which to cut them."""
    spatial = range(3, 3 + problem.rank)
    return (0, *spatial, 1) if problem.channels_last else (0, 1, *spatial)


def _block_shape(problem: Problem, extents: Shape) -> Shape:
    nbytes = _SEARCH_BYTES if _searches(problem) else _BLOCK_BYTES
    limit, cost = nbytes // problem.sum_dtype.itemsize, _cells(problem)
    # Rows that blocks share are pooled twice, so a block is at least a few windows high.
    least = [1 + 3 * (axis.span - 1) // axis.stride for axis in real_axes(problem)]
    most = max(4 * _BLOCK_BYTES // problem.sum_dtype.itemsize, 4 * _MAX_WINDOW)
    shape = block_shape(extents, cost, limit=limit, order=_cuts(problem), least=(1, 1, 1, *least))
    most //= 1 + _searches(problem)
    return cube_shape(block_shape(shape, cost, limit=most, order=(0, 1)), cost, most, 3)


def prepare(problem: Problem) -> Run:
    extents, threads = getattr(problem.shapes, problem.result), worthwhile(_work(problem))
    if problem.kind == "max_pool_grad":
        searcher = gradients.Searcher(
            lambda block: _winners(problem, block).indices,
            partial(_block_shape, problem),
            2 * SCRATCH_BYTES,
        )
        return gradients.prepare(problem, threads, searcher)
    plan = {"max_pool": _extremes, "avg_pool": _averages, "avg_pool_grad": _shares}[problem.kind]
    if _searches(problem):
        plan = _with_indices
    elif plan is _averages and problem.windows == 1 and not problem.maps_padding:
        plan = _plane_averages
    shape = shared_evenly(extents, _block_shape(problem, extents), threads, _cuts(problem))
    cell_bytes = 5 * problem.sum_dtype.itemsize + (32 if _searches(problem) else 0)
    scratch_bytes = cell_bytes * _cells(problem)(shape) + SCRATCH_BYTES
    return run_on_grid(extents, shape, partial(plan, problem), threads, scratch_bytes)
