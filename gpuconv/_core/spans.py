"""Irregular pooling's index map: along an axis, each cell meets a run of cells on the other side.

Adaptive window ``o`` holds the cells from ``floor(o*size/out)`` up to ``ceil((o + 1)*size/out)``.
Both the cells and the windows then divide one interval evenly, and meet where they overlap. So the
windows over a cell follow the same formula, with `size` and `out` exchanged.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from .geometry import Axis, ceil_div
from .problem import Problem


class Spans(NamedTuple):
    """Cell ``i`` meets ``(i*scale + low) // divisor`` up to ``(i*scale + high) // divisor``."""

    scale: int
    low: int
    high: int
    divisor: int
    limit: int
    """The number of cells on the other side, to which every span is clipped."""

    @property
    def widest(self) -> int:
        """No span is longer."""
        return min(self.limit, ceil_div(self.high - self.low, self.divisor))

    def of(self, cells: range) -> tuple[Any, Any]:
        """Where the span of each of these cells starts, and where it stops."""
        scaled = np.arange(cells.start, cells.stop, dtype=np.int64) * self.scale
        starts, stops = ((scaled + end) // self.divisor for end in (self.low, self.high))
        return starts.clip(0, self.limit), stops.clip(0, self.limit)

    def hull(self, cells: range) -> range:
        """From the start of the first cell's span to the end of the last one's."""
        if not cells:
            return range(0)
        start = (cells[0] * self.scale + self.low) // self.divisor
        stop = (cells[-1] * self.scale + self.high) // self.divisor
        return range(self.limit)[max(0, start) : max(0, stop)]


def _overlaps(own: int, other: int) -> Spans:
    """Which of `other` equal parts of an interval each of its `own` equal parts overlaps."""
    return Spans(other, 0, other + own - 1, max(1, own), other)


def cells_in_windows(problem: Problem) -> list[Spans]:
    """For each axis, from `y` to `x`. The gaps of a dilated window are in its span."""
    if problem.adaptive:
        return [_overlaps(axis.out, axis.size) for axis in problem.axes]
    return [Spans(a.stride, -a.before, a.span - a.before, 1, a.size) for a in problem.axes]


def windows_over_cells(problem: Problem) -> list[Spans]:
    """For each axis, from `x` to `y`."""
    if problem.adaptive:
        return [_overlaps(axis.size, axis.out) for axis in problem.axes]
    return [
        Spans(1, a.before + a.stride - a.span, a.before + a.stride, a.stride, a.out)
        for a in problem.axes
    ]


def most_met(spans: list[Spans]) -> int:
    """No cell meets more than so many, over all axes."""
    return prod(along.widest for along in spans)


def is_regular(size: int, out: int) -> bool:
    """Whether adaptive windows are all as wide, and evenly spaced, as in 8 to 4 or 7 to 3."""
    return 0 < out <= size and size % out <= 1


def adaptive_axis(size: int, out: int) -> Axis:
    """Adaptive windows as an `Axis`: exact if `is_regular`, and otherwise only for costing."""
    if is_regular(size, out):
        return Axis(size, size // out + size % out, size // out if out > 1 else 1, out=out)
    return Axis(size, _overlaps(out, size).widest or 1, max(1, size // max(1, out)), out=out)
