"""``nan_policy="omit"`` in parts of a bounded size. `_core.missing` has the method."""

from functools import partial
from typing import Any

import numpy as np

from gpuconv._core import constants, missing
from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.partition import box, cube_shape, cut, slices, trailing
from gpuconv._core.problem import Operands, Prepare, Problem, Run

from . import huge_windows
from .parts import forward_part, run_in_parts
from .results import finish, write

_PART_BYTES, _LARGEST_PART_BYTES = 4 << 20, 16 << 20
_HUGE_WINDOW = 1 << 21
"""Cells that a window of pooling may hold, and still be copied whole."""
_WINDOWS_IN_A_PART = 64
"""A part has room for so many, if it can, so that its halo is a small share of it."""
_REDONE_PRODUCTS = 1 << 25
"""In a block that may be summed again: enough to repay planning it."""


def prepare(problem: Problem, chosen: Prepare, best: Prepare) -> Run:
    """`chosen` prepares a plain problem with the call's algorithm, and `best` with any."""
    if problem.pooling and problem.taps > _HUGE_WINDOW:
        return partial(huge_windows.run, problem)
    wanted = _WINDOWS_IN_A_PART * problem.taps * problem.sum_dtype.itemsize
    limit = min(max(_PART_BYTES, wanted), _LARGEST_PART_BYTES)
    return lambda operands: run_in_parts(problem, operands, limit, partial(_run_part, chosen, best))


def _run_part(chosen: Prepare, best: Prepare, problem: Problem, operands: Operands[Any]) -> None:
    x, y, bias = operands.x, operands.y, operands.bias
    holes = np.isnan(x)
    if y.dtype.kind != "c":
        _run_real(problem, operands, holes, chosen, best)
        return
    for part in (np.real, np.imag):
        views = operands._replace(x=part(x), y=part(y), bias=None if bias is None else part(bias))
        _run_real(problem.but(y=views.y.dtype), views, holes, chosen, best)


def _planes(problem: Problem, plain: Problem, x: Array, holes: Array) -> Array:
    """The values and the validity."""
    planes = np.empty_like(x, plain.dtype, shape=plain.shapes.x)
    values, validity = planes[: len(x)], planes[len(x) :]
    borders = missing.borders(problem)
    for axis, (before, after) in enumerate(borders, 3):
        for side in (slice(before), slice(planes.shape[axis] - after, None)):
            values.swapaxes(0, axis)[side], validity.swapaxes(0, axis)[side] = 0, 1
    real = trailing(range(b, b + n) for (b, _), n in zip(borders, x.shape[3:], strict=True))
    values[real] = x
    np.copyto(values[real], missing.blank(problem), "unsafe", where=holes)
    validity[real] = holes.view(np.int8) - np.int8(1) if problem.minimum else ~holes
    return planes


def _run_real(
    problem: Problem, operands: Operands[Any], holes: Array, chosen: Prepare, best: Prepare
) -> None:
    plain, count = missing.paired(problem), problem.batch
    planes = _planes(problem, plain, operands.x, holes)
    both = np.empty_like(planes, shape=plain.shapes.y)
    indices = None if operands.indices is None else np.empty_like(both, INT64)
    views = Operands.of(x=planes, y=both, weight=operands.weight, indices=indices)
    chosen(plain)(views)
    values, valid = both[:count], both[count:]
    if indices is not None:  # A valid cell that is as low as a blank must still beat it.
        blanks = values == missing.blank(problem)
        operands.indices[...] = np.where(blanks, indices[count:], indices[:count])
    if problem.kind == "conv":
        totals = _totals(problem, operands.weight, best)
        if problem.precision == "fast":
            _sum_doubtful_again(plain, views, valid < missing.DOUBTFUL_SHARE * totals, best)
        _rescale(values, valid, totals)
        finish(values, operands.bias, problem.relu, operands.y, problem.dtype)
        return
    if problem.kind == "avg_pool":
        values /= valid if problem.divisor is None else np.array(problem.divisor).astype(both.dtype)
    values[valid == 0] = np.nan
    write(values, operands.y, problem.dtype)


def _totals(problem: Problem, weight: Array, best: Prepare) -> Array:
    """Each filter's sum, shaped to go with `y`."""
    summing = missing.totals(problem)

    def add_up() -> Array:
        totals = np.empty(summing.shapes.y, summing.dtype)
        best(summing)(Operands.of(x=weight, y=totals))
        return totals.swapaxes(1, 2).swapaxes(0, 1).copy()

    return constants.derived(weight, summing, add_up)


def _rescale(sums: Array, valid: Array, totals: Array) -> None:
    """A window that has all of its weight keeps its sum. A subnormal weight has too few digits."""
    scaled = sums / valid
    scaled *= totals
    scaled[valid < np.finfo(valid.dtype).tiny] = np.nan
    np.copyto(sums, scaled, where=valid != np.where(totals > 0, totals, np.nan))


def _sum_doubtful_again(
    plain: Problem, views: Operands[Any], doubtful: Array, best: Prepare
) -> None:
    """At full precision, within the smallest box around the doubtful windows of each block."""
    if not doubtful.any():
        return
    exact, anywhere = plain.but(precision="full"), np.asarray(doubtful.any(axis=(0, 1, 2)))
    planes = box(plain.shapes.y[:3])
    products = plain.products // plain.windows
    shape = cube_shape(anywhere.shape, np.prod, _REDONE_PRODUCTS / products, 0)
    for block in cut(box(anywhere.shape), shape):
        found = np.nonzero(anywhere[slices(block)])
        if len(found[0]):
            outputs = (some[at.min() : at.max() + 1] for some, at in zip(block, found, strict=True))
            part, some_views = forward_part(exact, views, (*planes, *outputs))
            best(part)(some_views)
