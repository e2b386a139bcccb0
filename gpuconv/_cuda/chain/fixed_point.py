"""Sums of 8- and 16-bit integers with fractional weights, for cards on which float64 is slow.

Such sums are truncated, so float32 would often be off by one. Integers of 64 bits keep 47 or more
after the point, which is as many as matter in float64, at eight times its rate on those cards.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import ceil, isclose, log2

import numpy as np

from gpuconv._core.chain.arithmetic import TypedPass
from gpuconv._core.dtypes import INT64, DType
from gpuconv._core.passes import Pass, slack
from gpuconv._cuda.model import Card

UINT64 = np.dtype(np.uint64)

_SLOW_FLOAT64 = 8
"""Multiply-adds a clock. Fixed point does about 21: each takes three of the 64 in 32 bits."""
_SPARE_BITS = 32
"""A weight's last place times the largest cell must be below ``2**-this``, within the slack."""
_SMALL_DENOMINATOR = 1 << 20


def dtype_for(card: Card, steps: Sequence[TypedPass]) -> DType | None:
    """The dtype in which all these passes can run in fixed point, if they can and should."""
    windows = [step.window for step in steps if isinstance(step.window, Pass)]
    truncated = all(step.rounding == "slack" and step.source.whole for step in steps)
    sums = all(window.op == "sum" and float(window.cval).is_integer() for window in windows)
    if card.rates.float64 >= _SLOW_FLOAT64 or not (steps and truncated and sums):
        return None
    numbers = [number for window in windows for number in (window.cval, *window.weights)]
    dtype = UINT64 if min(*numbers, *(step.source.low for step in steps)) >= 0 else INT64
    exact = all(
        step.result.whole and fraction_bits(step, dtype) - log2(_largest(step)) >= _SPARE_BITS
        for step in steps
    )
    return dtype if exact and not any(_may_miss_whole_sums(s, dtype) for s in steps) else None


def _may_miss_whole_sums(step: TypedPass, dtype: DType) -> bool:
    """Over rough cells, the errors of many weights may add up to more than the slack.

    That matters only if their sums are often whole: as with hundredths, and not with a Gaussian.
    """
    assert isinstance(step.window, Pass)
    taps, weights = step.window.taps, step.window.weights
    worst_error = taps * _largest(step) / 2 ** fraction_bits(step, dtype)
    return worst_error > slack(taps).least and all(
        isclose(weight, Fraction(weight).limit_denominator(_SMALL_DENOMINATOR), rel_tol=2**-50)
        for weight in weights
    )


def fraction_bits(step: TypedPass, dtype: DType) -> int:
    """As many as leave room for the largest sum and its slack."""
    assert isinstance(step.window, Pass)
    bound = sum(map(abs, step.window.weights)) * _largest(step) + slack(step.window.taps).most
    return 64 - (dtype == INT64) - max(ceil(log2(bound)), 8)


def scaled(weights: Sequence[float], bits: int) -> list[int]:
    """Their running sums are rounded, so that errors cancel where neighbouring cells are alike."""
    totals = accumulate(map(Fraction, weights), initial=Fraction(0))
    return [after - before for before, after in pairwise(round(t * 2**bits) for t in totals)]


def _largest(step: TypedPass) -> float:
    return max(-step.source.low, step.source.high, abs(step.window.cval), 1)
