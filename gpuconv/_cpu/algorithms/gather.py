"""Tiny problems, where NumPy's overhead is all that counts: one table look-up and one reduction."""

from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.dtypes import Array, is_half, is_whole
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._core.summation import needs_runs
from gpuconv._cpu.results import finish, write
from gpuconv._cpu.sums import adding_dtype

from .columns import windows
from .pooling.windows import divisors, real_axes, worst

_MAX_CELLS = 1 << 14
_MAX_PRODUCTS = 1 << 18
"""OpenBLAS runs products up to this size on one thread, so there is no need to limit it."""


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if the problem is not a tiny, forward one."""
    cells = problem.products // problem.filters
    if max(cells, prod(problem.shapes.x)) > _MAX_CELLS or problem.products > _MAX_PRODUCTS:
        return None
    if problem.kind == "max_pool":
        accepted = problem.dtypes.indices is None
    else:
        rounded = problem.precision != "reproducible" and not is_whole(problem.dtype)
        accepted = problem.kind in ("conv", "avg_pool") and rounded and not needs_runs(problem)
    products = problem.batch * problem.groups * 50e-9 + problem.products * 0.02e-9
    return 2e-6 + cells * 0.5e-9 + products if accepted and not is_half(problem.dtype) else None


def _table(problem: Problem) -> Array:
    """``(N, G, C, *taps, *out)``: where each cell is in the flattened `x`, or -1 for padding."""
    axes = real_axes(problem) if problem.pooling else problem.axes
    patch, shape = Patch(axes), problem.shapes.x
    held = np.empty((*shape[:3], *patch.shape), np.intp)
    patch.fill(np.arange(prod(shape)).reshape(shape), held, -1)
    return windows(held, patch.axes)


def prepare(problem: Problem) -> Run:
    table, dtype, shape = _table(problem), problem.dtype, problem.shapes.y
    charge(table.nbytes)
    padded = bool((table < 0).any())
    blank = np.array([worst(problem) if problem.kind == "max_pool" else 0], dtype)
    if problem.pooling:
        table = np.moveaxis(table.reshape(*shape[:3], -1, *shape[3:]), 3, 0).copy()
    else:
        table = table.reshape(*shape[:2], -1, prod(shape[3:])).copy()

    def cells(x: Array) -> Array:
        if padded:
            x = np.concatenate((x.ravel(), blank), dtype=dtype, casting="unsafe")
        return x.astype(dtype, copy=False).take(table)

    if problem.kind == "conv":
        matrix, relu = (*shape[1:3], -1), problem.relu

        def convolve(operands: Operands[Any]) -> None:
            weights = operands.weight.astype(dtype, copy=False).reshape(matrix)
            sums = np.matmul(weights, cells(operands.x)).reshape(shape)
            finish(sums, operands.bias, relu, operands.y, dtype)

        return convolve

    if problem.kind == "avg_pool":
        divisor = divisors(problem, [range(axis.out) for axis in problem.axes])()
        wide = adding_dtype(len(table), dtype)

        def average(operands: Operands[Any]) -> None:
            write(np.add.reduce(cells(operands.x), dtype=wide) / divisor, operands.y, dtype)

        return average

    # `argmax` gives the first largest cell, or the first NaN.
    first_best = np.ndarray.argmin if problem.minimum else np.ndarray.argmax
    table = np.ascontiguousarray(np.moveaxis(table, 0, -1))
    starts = np.arange(0, table.size, table.shape[-1]).reshape(shape)

    def pool(operands: Operands[Any]) -> None:
        values = cells(operands.x)
        write(values.take(first_best(values, -1) + starts), operands.y, dtype)

    return pool
