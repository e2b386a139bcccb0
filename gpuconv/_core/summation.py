"""The order of long sums. Those in float32 are cut into runs, so that rounding cannot build up.

Under ``"reproducible"`` every device adds a cell's terms, in their documented order, like this::

    total, run, count = float64(0), float32(0), 0
    for term in terms:
        run, count = run + term, count + 1
        if count == LONGEST_RUN:
            total, run, count = total + float64(run), float32(0), 0
    return float32(total + float64(run))

So a sum of up to `LONGEST_RUN` terms is the plain one. The bias or the division comes afterwards.
Sums in float64 and int64 are one run at any length.

Only what is really added counts as a term, which is why a cell's runs are the same in any batch,
layout or chunk:

=====================  =========================================================================
Convolution            Every tap of every channel. Zero padding is real zeros, and counts
Input gradient         The taps that land on a cell of the output gradient
Weight gradient        Each slice is such a sum. Zero padding counts
Average                The cells of the window. Zero padding does not count; a padding mode's does
Pooling gradients      The windows that hold the cell, or for a maximum those that it wins
Folding padding        Along each axis, the positions for the cell whose gradient is not zero
=====================  =========================================================================

The other precisions may cut a sum anywhere, into runs that are no longer.
"""

from math import gcd, prod

from .dtypes import FLOAT32, DType
from .geometry import Axis, ceil_div
from .problem import Problem

LONGEST_RUN = 1 << 13
"""A float32 sum of so many terms of one sign is right to 2e-4. It is part of the results' bits."""

# Under "reproducible", a weight gradient deals its terms round-robin to slices, each summed in
# order. The slices are dealt round-robin to SUM_ROWS rows in the same way, and the rows are added
# in order. These three numbers are part of the results' bits: changing one is a breaking change.
SUM_ROWS = 32
_SLICED_CELLS = 1 << 18
_TERMS_PER_SLICE = 16


def reproducible_slices(problem: Problem) -> int:
    """The number of slices of a weight gradient's reproducible sum, from its shape alone."""
    cells, terms = prod(problem.shapes.weight), problem.batch * problem.windows
    return max(1, min(_SLICED_CELLS // max(cells, 1), terms // _TERMS_PER_SLICE))


def _windows_over_a_cell(axis: Axis) -> int:
    return min(axis.out, ceil_div(axis.taps, axis.stride // gcd(axis.stride, axis.dilation)))


def most_terms(problem: Problem) -> int:
    """No cell of the result sums more terms than this, before any padding is folded."""
    if problem.kind == "grad_weight":
        return problem.batch * problem.windows
    if problem.transposed:
        return problem.filters * prod(map(_windows_over_a_cell, problem.axes))
    return problem.channels * problem.taps


def is_long(terms: int, dtype: DType) -> bool:
    """Whether so many terms, summed in this dtype, need more than one run."""
    return terms > LONGEST_RUN and dtype == FLOAT32


def needs_runs(problem: Problem) -> bool:
    """Whether some sum of a real problem, taken in the reproducible order, may be long."""
    if problem.kind == "max_pool":
        return False
    slices = reproducible_slices(problem) if problem.kind == "grad_weight" else 1
    return is_long(ceil_div(most_terms(problem), slices), problem.sum_dtype)


def folding_needs_runs(axis: Axis, dtype: DType) -> bool:
    """Whether the positions that stand for one cell may make a long sum."""
    padding = max(0, axis.before) + max(0, axis.reach.stop - axis.size)
    return axis.mode != "zeros" and is_long(padding + 1, dtype)
