"""Windows much longer than their axis, as short ones with the same result.

Beyond its ends an axis is constant or periodic. So far taps read what nearer ones read: an extreme
can drop them, and a sum can add their weights to those of the nearer ones.
"""

from math import fsum, log2

from ..dtypes import FLOAT64, DType, is_whole
from ..passes import Filter, Footprint, Pass
from ..problem import Shape

_LEAST_TAPS = 64
_LEAST_RATIO = 4
"""Of taps to cells. A folded window is up to twice as long as its axis."""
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
    """A box takes the logarithm of its taps for each padded cell, and a sum a third of its own."""
    quicker = 2 * size * size / 3 < window.taps * log2(window.taps)
    narrow = is_whole(source) and source.itemsize <= 2 and abs(window.cval) <= _MAX_LEVEL
    return quicker and (not is_whole(window.dtype) or (narrow and window.taps <= _MAX_MEAN_TAPS))


def _period(window: Pass, size: int) -> int | None:
    return {"circular": size, "symmetric": 2 * size, "reflect": max(1, 2 * size - 2)}.get(
        window.mode
    )


def _short_window(window: Pass, size: int) -> tuple[int, int]:
    """Its `before` and its taps: one period, or as far as a tap that is always beyond the end."""
    if period := _period(window, size):
        return period // 2, period
    before, after = (min(side, size) for side in window.padding[window.axis])
    return before, before + 1 + after


def _alike(window: Pass, short: Pass, size: int, tap: int) -> slice:
    """The taps of the long window that read the same cells as this tap of the short one."""
    same = window.before - short.before + tap
    if period := _period(window, size):
        return slice(same % period, None, period)
    return slice(same if tap else None, same + 1 if tap < short.taps - 1 else None)
