"""``nan_policy="omit"`` as a plain problem on twice the samples, for either device.

The first half holds the *values*: `x`, with a `blank` for each NaN. The second holds the
*validity*: 0 for each NaN, and a `mark` for every other cell. A window's sum of validity is then
its valid weight. That is a sum of one sign, so it is accurate however little is left, and is zero
exactly when nothing is. The whole weight less the missing weight would be neither.
"""

from math import prod

import numpy as np

from .dtypes import DType, real_dtype
from .geometry import Axis
from .problem import Operands, Pairs, Problem

DOUBTFUL_SHARE = 2**-4
"""The error of a transform is relative to the whole weight. So under ``"fast"``, a window with less
than this share of it left is summed again, term by term."""


def blank(problem: Problem) -> float:
    """The value that changes no window's result."""
    if problem.kind != "max_pool":
        return 0
    return np.inf if problem.minimum else -np.inf


def mark(problem: Problem) -> float:
    """A valid cell's validity. It beats a missing cell's 0, so pooling finds the first such."""
    return -1 if problem.minimum else 1


def borders(problem: Problem) -> Pairs:
    """The zero padding that is stored with the planes, because its zeros are valid.

    If all of it would take much room, one cell on each side stands for the rest.
    """
    valid = problem.kind == "conv" or (problem.kind == "avg_pool" and problem.count_include_pad)
    padding = tuple(
        (max(0, a.before), max(0, a.end - a.size)) if valid and a.mode == "zeros" else (0, 0)
        for a in problem.axes
    )
    cells = prod(axis.size + sum(pair) for axis, pair in zip(problem.axes, padding, strict=True))
    if cells <= 2 * prod(axis.size for axis in problem.axes) + 4096:
        return padding
    return tuple((min(1, before), min(1, after)) for before, after in padding)


def _bordered(axis: Axis, before: int, after: int) -> Axis:
    if not before and not after:
        return axis
    wider = axis._replace(size=before + axis.size + after, before=axis.before - before)
    return wider.with_mode("replicate")


def plane_dtype(problem: Problem) -> DType:
    return problem.dtype if problem.kind == "max_pool" else real_dtype(problem.sum_dtype)


def paired(problem: Problem) -> Problem:
    """The problem on values and validity. It leaves the division, the bias and ReLU undone."""
    pairs = zip(problem.axes, borders(problem), strict=True)
    return problem.but(
        axes=tuple(_bordered(axis, *pair) for axis, pair in pairs),
        batch=2 * problem.batch,
        x=plane_dtype(problem),
        y=plane_dtype(problem),
        bias=None,
        relu=False,
        divisor=1 if problem.kind == "avg_pool" else None,
        omit_nan=False,
    )


def totals(problem: Problem) -> Problem:
    """The pooling that sums each filter. Its `x` is the weight, whose axes need no change."""
    return Problem(
        "avg_pool",
        tuple(Axis(axis.taps, axis.taps, out=1) for axis in problem.axes),
        batch=problem.groups,
        groups=problem.filters,
        channels=1,
        filters=1,
        dtypes=Operands.of(x=problem.dtypes.weight, y=plane_dtype(problem)),
        precision="reproducible" if problem.precision == "reproducible" else "full",
        divisor=1,
    )
