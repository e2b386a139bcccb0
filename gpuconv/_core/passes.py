"""A filter without its data: chains of passes over one array, and how their results combine.

These are plain hashable values, which `gpuconv.ndimage` makes and either device runs. Every pass
keeps the array's shape. Along an axis, cell ``i`` reads the positions ``i - before + tap``, and
each pass extends *its own* input by its mode. Everything here is real.
"""

from collections.abc import Callable, Iterable
from math import sqrt
from typing import Any, Literal, NamedTuple

from .dtypes import FLOAT64, DType
from .geometry import PaddingMode
from .problem import Precision, Shape


class Pass(NamedTuple):
    """A window that slides along one axis."""

    op: Literal["sum", "mean", "max", "min"]
    """A mean adds its cells and then divides by `taps`, so that it is exact on whole numbers."""
    axis: int
    taps: int
    before: int
    mode: PaddingMode
    cval: float
    """What stands in for the zeros of ``"zeros"``. It need not fit any dtype."""
    dtype: DType
    """What the result is rounded to, never float16. An integer or bool dtype means truncation (see
    `slack`) and no limit on the range, which is checked only at the end of the filter."""
    weights: tuple[float, ...] = ()
    """Of a sum, one for each tap. A weight of zero spreads a NaN."""

    @property
    def padding(self) -> dict[int, tuple[int, int]]:
        """The cells read before and after each cell, by axis."""
        return {self.axis: (self.before, self.taps - 1 - self.before)}


class FootprintRun(NamedTuple):
    """Consecutive cells of a footprint, along the footprint's `axis`."""

    start: Shape
    """The first cell's index in the footprint."""
    length: int
    height: float = 0.0
    """Added to the cells before they are compared. An erosion's is already negated."""


class Footprint(NamedTuple):
    """The extreme over a window of any shape, which need not hold the cell itself."""

    op: Literal["max", "min"]
    axis: int
    shape: Shape
    """With an entry for every axis of the array, as `before` has."""
    before: Shape
    mode: PaddingMode
    cval: float
    dtype: DType
    """These three are as in `Pass`."""
    runs: tuple[FootprintRun, ...]

    @property
    def padding(self) -> dict[int, tuple[int, int]]:
        sides = enumerate(zip(self.shape, self.before, strict=True))
        return {axis: (before, taps - 1 - before) for axis, (taps, before) in sides if taps > 1}

    @property
    def flat(self) -> bool:
        return not any(run.height for run in self.runs)

    @property
    def holds_centre(self) -> bool:
        """Whether each cell is in its own window."""
        axis, centre = self.axis, self.before
        return any(
            start[:axis] == centre[:axis]
            and start[axis + 1 :] == centre[axis + 1 :]
            and 0 <= centre[axis] - start[axis] < length
            for start, length, _ in self.runs
        )


Chain = tuple[Pass | Footprint, ...]
"""Each pass reads the result of the one before. An empty chain gives the input itself.

An axis may come twice, as in an opening, but always with the same mode.
"""


class Filter(NamedTuple):
    """Chains that all start from the input, and the cell-by-cell combination of their results.

    ============================  ============================================  ===============
    Filter                        `branches`                                    `signs`
    ============================  ============================================  ===============
    Gaussian, box, Sobel, minima  one                                           ``(1,)``
    Laplacian                     one for each axis                             all 1
    Gradient magnitude            one for each axis, with `magnitude`           all 1
    White top-hat                 the input, and its opening                    ``(1, -1)``
    Morphological Laplacian       dilation, erosion, the input, and it again    ``(1, 1, -1, -1)``
    ============================  ============================================  ===============
    """

    branches: tuple[Chain, ...]
    dtype: DType
    """The result's. Into integers it is truncated, and must fit; into bool it is ``!= 0``."""
    signs: tuple[int, ...] = (1,)
    """The branches are added in order with these signs, of which the first is 1: exactly if they
    are whole numbers, and otherwise in the widest of their dtypes and the result's."""
    magnitude: bool = False
    """Take the root of the sum of the branches' squares instead, in `sums`."""
    sums: DType = FLOAT64
    """The float in which sums and means are taken. A narrower one may serve where it is exact.
    Sums of whole numbers with whole weights, and their means, are exact at any size."""
    omit_nan: bool = False
    """Whether NaN, in `cval` too, is a missing cell. Extremes then skip it. Sums and means, whose
    weights add up to one, take the values (0 where missing) and the validity (1 or 0) through the
    whole chain without rounding to any `dtype`, and divide once. No valid cell gives NaN."""
    precision: Precision = "full"
    """Under ``"reproducible"`` a sum takes its taps in order, and rounds every product."""
    ordered: bool = False
    """Whether this is a difference whose first branch is never less than its second. On unsigned
    integers it then needs no check."""


FilterStep = Callable[[Any, Any, bool], None]
"""Runs a filter, given the input, the output, and whether that is new. If not, it may overlap the
input, and a result that does not fit must leave it as it was."""


class Halo(NamedTuple):
    """Along one axis of an array that is filtered in parts."""

    cells: int
    """No result depends on a cell further away than this, on either side."""
    modes: frozenset[PaddingMode]

    def around(self, kept: range, size: int) -> range:
        """The positions that these cells need. They pass an end only where the axis wraps."""
        wraps = "circular" in self.modes
        start, stop = kept.start - self.cells, kept.stop + self.cells
        if stop - start >= size or (wraps and len(self.modes) > 1):
            return range(size)
        return range(start, stop) if wraps else range(max(start, 0), min(stop, size))


def halos(branches: Iterable[Iterable[Pass | Footprint]], rank: int) -> list[Halo]:
    """Each axis's. It is symmetric: a reflection brings one side's reach over to the other."""
    found = [Halo(0, frozenset())] * rank
    for chain in branches:
        reach = [0] * rank
        for window in chain:
            for axis, sides in window.padding.items():
                if any(sides):
                    reach[axis] += max(sides)
                    cells, modes = found[axis]
                    found[axis] = Halo(max(cells, reach[axis]), modes | {window.mode})
    return found


class Slack(NamedTuple):
    """How near a float64 sum must come to the next whole number to count as that number.

    A sum ``s`` of products with fractional weights becomes
    ``trunc(s + copysign(clip(abs(s) * relative, least, most), s))``. So a flat image keeps its
    level.
    """

    relative: float
    least: float = 2.0**-30
    most: float = 0.5

    def is_least(self, largest: float) -> bool:
        """Whether all sums up to this magnitude get `least`, as those of 16-bit data do."""
        return largest * self.relative <= self.least


RATIO_TAPS = 1 << 12
"""A ratio of two sums gets the slack of a sum this long."""


def slack(taps: int) -> Slack:
    return Slack((4 + min(sqrt(taps), 60)) * 2.0**-52)
