"""Windows much longer than their axis, as short ones with the same result.

Beyond its ends an axis is constant or periodic. So far taps read what nearer ones read: an extreme
can drop them, and a sum can add their weights to those of the nearer ones.
"""

from math import fsum, log2

from ..dtypes import FLOAT64, DType, is_whole
from ..geometry import period
from ..passes import Filter, Footprint, Pass
from ..problem import Shape

_LEAST_TAPS = 64
_LEAST_RATIO = 4
"""A window is folded if it is this many times as long as its axis. Folded, it is at most twice."""
_MAX_LEVEL, _MAX_MEAN_TAPS = 2**16, 2**28
"""Within these, `slack` exceeds a mean's rounding, and not its distance to a whole number."""


def folded(filter: Filter, shape: Shape, source: DType) -> Filter:
    """The same filter for arrays of this shape and dtype."""
    sums = any(window.op in ("sum", "mean") for chain in filter.branches for window in chain)
    if sums and filter.precision == "reproducible":  # Its bits must not depend on the shape.
        return filter
    branches = tuple(
        tuple(_folded(window, shape[window.axis], source) for window in chain)
        for chain in filter.branches
    )
    if branches == filter.branches:
        return filter
    return filter._replace(branches=branches, sums=FLOAT64)


def _folded(window: Pass | Footprint, size: int, source: DType) -> Pass | Footprint:
    if isinstance(window, Footprint) or window.taps < max(_LEAST_TAPS, _LEAST_RATIO * size):
        return window
    if window.op == "mean" and not _mean_may_be_weighted(window, size, source):
        return window
    before, taps = _short_window(window, size)
    short = window._replace(taps=taps, before=before)
    alike = (_alike(window, short, size, tap) for tap in range(taps))
    if window.op == "mean":
        counts = (len(range(window.taps)[some]) for some in alike)
        return short._replace(op="sum", weights=tuple(count / window.taps for count in counts))
    if window.op == "sum":
        return short._replace(weights=tuple(fsum(window.weights[some]) for some in alike))
    return short


def _mean_may_be_weighted(window: Pass, size: int, source: DType) -> bool:
    """Whether a long mean is better done as a short weighted sum, and then gives the same result.

    The mean takes ``log2(taps)`` operations on each padded cell, and the sum ``2 * size / 3`` on
    each real one.
    """
    quicker = 2 * size * size / 3 < window.taps * log2(window.taps)
    narrow = is_whole(source) and source.itemsize <= 2 and abs(window.cval) <= _MAX_LEVEL
    return quicker and (not is_whole(window.dtype) or (narrow and window.taps <= _MAX_MEAN_TAPS))


def _short_window(window: Pass, size: int) -> tuple[int, int]:
    """The folded window's `before` and taps: one period, or up to a tap always beyond each end."""
    if length := period(size, window.mode):
        return length // 2, length
    before, after = (min(side, size) for side in window.padding[window.axis])
    return before, before + 1 + after


def _alike(window: Pass, short: Pass, size: int, tap: int) -> slice:
    """The taps of the long window that read the same cells as this tap of the short one."""
    same = window.before - short.before + tap
    if length := period(size, window.mode):
        return slice(same % length, None, length)
    is_first, is_last = tap == 0, tap == short.taps - 1  # These stand for all that lie further out.
    return slice(None if is_first else same, None if is_last else same + 1)
