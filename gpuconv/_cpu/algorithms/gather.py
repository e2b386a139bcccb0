"""Tiny problems, where NumPy's overhead is all that counts: one table look-up and one reduction."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import charge
from gpuconv._core.dtypes import Array, is_half, is_whole
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import needs_runs
from gpuconv._cpu.results import write
from gpuconv._cpu.sums import adding_dtype

from .columns import windows
from .pooling.windows import divisors, real_axes, worst

Compute = Callable[..., Array]
"""Returns a new result, from `x` and any weight and bias. Only their cells' order matters to it."""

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


def _gatherer(problem: Problem, table: Array) -> Callable[[Array], Array]:
    """What looks a table up in `x`, in the dtype of the result."""
    table, dtype = np.ascontiguousarray(table), problem.dtype
    charge(table.nbytes)
    if (table >= 0).all():
        return lambda x: x.take(table).astype(dtype, copy=False)
    blank = np.array([worst(problem) if problem.kind == "max_pool" else 0], dtype)
    return lambda x: np.concatenate((x.ravel(), blank), dtype=dtype, casting="unsafe").take(table)


def _convolution(problem: Problem, shape: Shape) -> Compute:
    dtype, relu, filters = problem.dtype, problem.relu, problem.filters
    terms = problem.channels * problem.taps
    # `dot` starts sooner. With one term it would scale instead, and a zero would then hide a NaN.
    lone = problem.batch == problem.groups == 1 < terms
    multiply = np.ndarray.dot if lone else np.matmul
    planes, groups = ((), ()) if lone else ((problem.batch, problem.groups), (-1,))
    columns = _gatherer(problem, _table(problem).reshape(*planes, terms, -1))
    matrix, column = (*groups, filters, terms), (*groups, filters, 1)

    @np.errstate(all="ignore")
    def convolve(x: Array, weight: Array, bias: Array | None = None) -> Array:
        sums: Array = multiply(weight.astype(dtype, copy=False).reshape(matrix), columns(x))
        if bias is not None:
            sums += bias.astype(dtype, copy=False).reshape(column)
        if relu:
            np.maximum(sums, 0, out=sums)
        return sums.reshape(shape)

    return convolve


def _by_tap(problem: Problem, shape: Shape) -> Array:
    """The table as ``(taps, *shape)``."""
    table = _table(problem).reshape(problem.batch * problem.groups, -1, problem.windows)
    return table.swapaxes(0, 1).reshape(-1, *shape)


def _averages(problem: Problem, shape: Shape) -> Compute:
    cells = _gatherer(problem, table := _by_tap(problem, shape))
    divisor = divisors(problem, [range(axis.out) for axis in problem.axes])()
    dtype, wide = problem.dtype, adding_dtype(len(table), problem.dtype)

    @np.errstate(all="ignore")
    def average(x: Array) -> Array:
        means: Array = np.add.reduce(cells(x), dtype=wide) / divisor
        return means.astype(dtype, copy=False)

    return average


def _extremes(problem: Problem, shape: Shape) -> Compute:
    cells = _gatherer(problem, table := np.moveaxis(_by_tap(problem, shape), 0, -1))
    starts = np.arange(0, table.size, table.shape[-1]).reshape(shape)
    # `argmax` gives the first largest cell, or the first NaN.
    first_best = np.ndarray.argmin if problem.minimum else np.ndarray.argmax

    def pool(x: Array) -> Array:
        values = cells(x)
        return np.asarray(values.take(first_best(values, -1) + starts))

    return pool


def computer(problem: Problem, shape: Shape) -> Compute:
    """The result comes in this shape, which ends in the spatial axes."""
    kinds = {"conv": _convolution, "avg_pool": _averages, "max_pool": _extremes}
    return kinds[problem.kind](problem, shape)


def prepare(problem: Problem) -> Run:
    compute = computer(problem, problem.shapes.y)

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        write(compute(x) if weight is None else compute(x, weight, bias), y, problem.dtype)

    return run
