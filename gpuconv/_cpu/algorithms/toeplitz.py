"""Small planes: the whole convolution is one matrix, from a group's input to its output.

It needs no windows and no padding, so with enough samples it wins wherever planes are hardly larger
than the window.
"""

from collections.abc import Hashable
from functools import partial
from math import prod

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, is_whole
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.partition import Block, block_shape, slices
from gpuconv._core.problem import Problem, Run
from gpuconv._cpu import costs
from gpuconv._cpu.runtime import blas
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile

from . import forward, gemm

_MAX_CELLS = 1 << 16
"""In one group's matrix."""
_BLOCK_CELLS = 1 << 19


@cached
def _taps(axes: tuple[Axis, ...], channels: int, filters: int) -> Array:
    """``(C * cells, K * outputs)``: which weight joins the two. One past the last means none."""
    taps: Array = np.arange(filters * channels).reshape(filters, channels).T
    joined = np.True_
    for axis in axes:
        cell, output = np.ogrid[: axis.size, : axis.out]
        tap, between = np.divmod(cell + axis.before - output * axis.stride, axis.dilation)
        taps = np.add.outer(taps * axis.taps, tap)
        joined = np.logical_and.outer(joined, (tap >= 0) & (tap < axis.taps) & (between == 0))
    taps = np.where(joined, taps, filters * channels * prod(axis.taps for axis in axes))
    taps = taps.transpose(*range(0, taps.ndim, 2), *range(1, taps.ndim, 2))
    return taps.reshape(channels * prod(axis.size for axis in axes), -1).copy()


class _Groups:
    def __init__(self, problem: Problem, block: Block) -> None:
        self.block, self.index, self._dtype = block, slices(block), problem.sum_dtype
        self.form: Hashable = "toeplitz", self._dtype
        self._taps = _taps(problem.axes, problem.channels, problem.filters)

    def weights(self, weight: Array) -> Array:
        """Each group's weights in a row, and then a zero."""
        rows = np.zeros((len(weight), weight[0].size + 1), self._dtype)
        rows[:, :-1] = weight.reshape(len(weight), -1)
        return rows

    def sums(self, x: Array, weights: Array, y: Array | None, scratch: Scratch) -> Array | None:
        x, dtype = x[self.index[:2]], self._dtype
        if x.dtype != dtype or not x[0].flags.c_contiguous:
            copy(cells := scratch.array("patch", x.shape, dtype), x)
            x = cells
        if y is None or y.dtype != dtype or not y[0].flags.c_contiguous:
            y = scratch.array("sums", tuple(map(len, self.block)), dtype)
        matrices = scratch.array("columns", (len(weights), *self._taps.shape), dtype)
        weights.take(self._taps, axis=1, out=matrices, mode="wrap")
        inputs, outputs = (a.reshape(*x.shape[:2], -1).swapaxes(0, 1) for a in (x, y))
        blas.matmul(inputs, matrices, out=outputs)
        # The matrix's zeros spread a NaN or an Inf to every output, and it leaves out the padding.
        return y if forward.finite(outputs[..., 0]) and forward.finite(weights) else None


def _blocks(problem: Problem) -> tuple[forward.Blocks, float]:
    dtype, (samples, groups, *plane) = problem.sum_dtype, problem.shapes.y
    inputs, outputs = prod(problem.shapes.x[2:]), prod(plane)
    work = groups * costs.product(samples, inputs, outputs, dtype)
    work += costs.memory(2 * problem.nbytes)
    work += costs.copy(groups * inputs * outputs, 1, dtype)
    work += costs.copy(groups * samples * (inputs + outputs), 1, dtype) * problem.channels_last
    threads, weights = worthwhile(work), prod(problem.shapes.weight[1:])

    def cells(shape: tuple[int, ...]) -> int:
        return shape[0] * (inputs * outputs + weights + shape[1] * (inputs + outputs))

    shape = block_shape((groups, samples), cells, limit=_BLOCK_CELLS)
    shape = shared_evenly((groups, samples), shape, threads, (0, 1))
    sizes = 2 * cells(shape) * dtype.itemsize, shape[0] * weights * dtype.itemsize
    blocks = forward.Blocks(partial(_Groups, problem), (*shape[::-1], *plane), threads, *sizes)
    return blocks, costs.call(work, threads, prod(map(ceil_div, (groups, samples), shape)))


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if this is not a convolution of small planes with zero padding."""
    matrix = prod(problem.shapes.x[2:]) * prod(problem.shapes.y[2:])
    cells = max(matrix, prod(problem.shapes.weight[1:]))
    rounded = problem.precision != "reproducible" and not is_whole(problem.dtype)
    fits = problem.kind == "conv" and not problem.maps_padding and 0 < cells <= _MAX_CELLS
    return _blocks(problem)[1] if fits and rounded and not problem.empty else None


def prepare(problem: Problem) -> Run:
    return forward.convolution(problem, _blocks(problem)[0], gemm.exact)
