"""Pooling in the reproducible order, for windows of any shape: each is copied out and reduced."""

from collections.abc import Iterator
from functools import partial
from math import isnan, prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array
from gpuconv._core.partition import Block, Region, block_shape, restricted_axes, slices
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import needs_runs
from gpuconv._cpu import costs
from gpuconv._cpu.algorithms.columns import Columns, order_of
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, shared_evenly, worthwhile
from gpuconv._cpu.sums import accurate_sum, adding_dtype, start_sums

from . import gradients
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

_CELLS = 1 << 19
"""In a block's matrix of windows."""
_MIN_WINDOWS, _MAX_WINDOWS = 1 << 10, 1 << 17
_SHORT_ROW, _LARGE_WINDOW = 64, 1 << 13
"""Fewer windows make rows too short for a ufunc, so large ones are then taken one at a time."""


def _work(problem: Problem) -> float:
    """One core's time (fitted on Zen 5)."""
    windows = prod(problem.shapes.y)
    cells = windows * prod(axis.taps for axis in real_axes(problem))
    search = cells * 0.2e-9 + windows * 3e-9 if problem.kind.startswith("max") else 0
    return cells * 0.3e-9 + search + costs.memory(problem.nbytes)


def seconds(problem: Problem) -> float:
    return 25e-6 + costs.call(_work(problem), worthwhile(_work(problem)), 1)


def _block_shape(problem: Problem, extents: Shape) -> Shape:
    taps = prod(axis.taps for axis in real_axes(problem))
    if prod(extents) < _SHORT_ROW and taps >= _LARGE_WINDOW:
        return (1,) * len(extents)
    return block_shape(extents, limit=min(max(_MIN_WINDOWS, _CELLS // taps), _MAX_WINDOWS))


def _first_best(matrix: Array, minimum: bool, bits: bool) -> tuple[Array, Array]:
    """`max` and `argmax` along the first axis, at the speed of elementwise operations."""
    windows = np.arange(matrix.shape[1])
    if matrix.strides[0] == matrix.itemsize:
        row = matrix.argmin(axis=0) if minimum else matrix.argmax(axis=0)
        return matrix[row, windows], row
    best = matrix.min(axis=0) if minimum else matrix.max(axis=0)
    hits = matrix == best
    if isnan(best.max()):
        hits |= np.isnan(matrix)
    ranks = np.arange(len(matrix), 0, -1, dtype=np.min_scalar_type(len(matrix)))
    row = len(matrix) - (hits.view(np.uint8) * ranks[:, None]).max(axis=0)
    return matrix.take(row.astype(np.intp) * len(best) + windows) if bits else best, row


class _Windows:
    """The windows of a block of `y`, as matrices ``(taps, windows)`` of a bounded size."""

    def __init__(self, problem: Problem, block: Block) -> None:
        self._problem, self._shape = problem, tuple(map(len, block))
        self._dtype, self._axes, self._outputs = (
            compared_dtype(problem),
            real_axes(problem),
            block[3:],
        )
        taps = [axis.taps for axis in self._axes]
        in_order = problem.kind == "avg_pool" and problem.precision == "reproducible"
        self._taps_inner = taps[-1] >= _SHORT_ROW and not in_order and not problem.channels_last
        self._numbers = np.min_scalar_type(prod(taps)) if prod(taps) < 2**16 else np.dtype(np.intp)
        chunk = block_shape(taps, limit=_CELLS // prod(self._shape))
        self._chunks = Grid(taps, chunk, self._columns)

    def _columns(self, taps: Block) -> Columns:
        axes = restricted_axes(self._axes, Region(outputs=self._outputs, taps=taps))
        order = order_of(len(taps), "N G C out taps" if self._taps_inner else "taps N G C out")
        return Columns(self._shape[:3], axes, order, self._dtype, self._problem.channels_last)

    def _matrices(self, x: Array, blank: Any, scratch: Scratch) -> Iterator[Array]:
        for columns in self._chunks:
            cells, windows = columns.gather(x, scratch, blank), prod(self._shape)
            yield cells.reshape(windows, -1).T if self._taps_inner else cells.reshape(-1, windows)

    def sums(self, x: Array, scratch: Scratch) -> Array:
        total = np.zeros(prod(self._shape), adding_dtype(len(self._chunks), self._dtype))
        for matrix in self._matrices(x, 0, scratch):
            total += accurate_sum(matrix, axis=0)
        return total.reshape(self._shape)

    def sums_in_order(self, x: Array, scratch: Scratch) -> Array:
        long = needs_runs(self._problem)
        sums = start_sums(scratch.array("sums", (prod(self._shape),), self._dtype), long)
        for columns in self._chunks:
            absent = columns.padding(scratch).reshape(-1, prod(self._shape)) if long else None
            sums.add(columns.gather(x, scratch).reshape(-1, prod(self._shape)), absent)
        return sums.finish().reshape(self._shape)

    def search(self, x: Array, scratch: Scratch, bits: bool) -> tuple[Array, Array]:
        minimum, found, done = self._problem.minimum, None, 0
        for matrix in self._matrices(x, worst(self._problem), scratch):
            best, row = _first_best(matrix, minimum, bits)
            tap = row.astype(self._numbers) + done
            if found is not None:
                better = best < found[0] if minimum else best > found[0]
                better |= (best != best) & (found[0] == found[0])
                best, tap = np.where(better, best, found[0]), np.where(better, tap, found[1])
            found, done = (best, tap), done + len(matrix)
        return best.reshape(self._shape), tap.reshape(self._shape)


def _winners(problem: Problem, block: Block) -> Winners:
    return Winners(problem, block, _Windows(problem, block).search)


def _extremes(problem: Problem, block: Block) -> Work:
    return partial(_winners(problem, block).write, problem.dtype)


def _averages(problem: Problem, block: Block) -> Work:
    windows, divisor, index = _Windows(problem, block), divisors(problem, block[3:]), slices(block)
    add = windows.sums_in_order if problem.precision == "reproducible" else windows.sums

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        sums = add(operands.x[index[:2]], scratch)
        write(np.divide(sums, divisor(), out=sums), operands.y[index], problem.dtype)

    return work


def prepare(problem: Problem) -> Run:
    extents, threads = problem.shapes.y, worthwhile(_work(problem))
    if problem.transposed:
        searcher = gradients.Searcher(
            lambda block: _winners(problem, block).indices,
            partial(_block_shape, problem),
            SCRATCH_BYTES,
        )
        return gradients.prepare(problem, threads, searcher)
    plan = _extremes if problem.kind == "max_pool" else _averages
    shape = shared_evenly(extents, _block_shape(problem, extents), threads, range(len(extents)))
    scratch_bytes = 16 * prod(shape) + SCRATCH_BYTES
    return run_on_grid(extents, shape, partial(plan, problem), threads, scratch_bytes)
