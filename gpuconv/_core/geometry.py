"""One spatial axis: the size formula, the padding map, and the rewrites behind the gradients.

Output ``o`` reads, for each tap ``t``, the *position* ``o*stride + t*dilation - before``.
Positions in ``range(size)`` are real cells; the others are padding.
"""

from collections.abc import Iterator
from itertools import chain, pairwise
from math import gcd
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PaddingMode = Literal["zeros", "reflect", "symmetric", "replicate", "circular"]
PaddingName = Literal["valid", "same", "full", "causal"]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def as_slice(cells: range) -> slice:
    """The slice that selects a range of non-negative indices, descending and empty ones too."""
    if not cells:
        return slice(0, 0)
    return slice(cells.start, cells.stop if cells.stop >= 0 else None, cells.step)


class Axis(NamedTuple):
    """A window sliding along one axis.

    It holds `out` instead of the trailing padding, which settles named padding, ceil mode and
    output padding once, at construction.
    """

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    out: int = 0
    overhang: int = 0
    """Positions by which ceil mode's last window passes the end of the padded input."""
    mode: PaddingMode = "zeros"
    """What the padding holds. Pooling takes all but ``"zeros"`` as cells like any other."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> range:
        """The positions from the first window's first tap to the last window's last."""
        return range(-self.before, (self.out - 1) * self.stride + self.span - self.before)

    @property
    def padded(self) -> bool:
        """Whether any window leaves the real cells."""
        return self.before > 0 or self.reach.stop > self.size

    @property
    def end(self) -> int:
        """The position at which the padded input stops, as far as any window can tell."""
        return self.reach.stop - self.overhang

    @property
    def real_end(self) -> int:
        """The position at which the real cells stop: negative padding crops them."""
        return min(self.size, self.end)

    def named_padding(self, name: PaddingName) -> tuple[int, int]:
        halo = self.span - 1
        if name == "same":
            covering = self._replace(before=0, out=ceil_div(self.size, self.stride))
            total = max(0, len(covering.reach) - self.size) if self.size else halo
            return total // 2, total - total // 2
        return {"valid": (0, 0), "full": (halo, halo), "causal": (halo, 0)}[name]

    def fit(self, before: int, after: int, ceil_mode: bool = False) -> Self:
        """Pad the input and count the windows. This is the only size formula."""
        travel = self.size + before + after - self.span
        out = (ceil_div(travel, self.stride) if ceil_mode else travel // self.stride) + 1
        if ceil_mode and (out - 1) * self.stride - before >= self.size + min(after, 0):
            out -= 1  # That window would start in the padding.
        axis = self._replace(before=before, out=out)
        return axis._replace(overhang=max(0, axis.reach.stop - self.size - after))

    def with_mode(self, mode: PaddingMode) -> Self:
        """An axis with no padding keeps ``"zeros"``, which spares it the padding map."""
        return self._replace(mode=mode if self.before > 0 or self.end > self.size else "zeros")

    def positions(self, tap: int) -> range:
        """Where one tap lands, for each output."""
        first = tap * self.dilation - self.before
        return range(first, first + self.out * self.stride, self.stride)

    def part(self, outputs: range) -> Self:
        """The same input with only some consecutive outputs."""
        axis = self._replace(before=self.before - outputs.start * self.stride, out=len(outputs))
        return axis._replace(overhang=max(0, axis.reach.stop - self.end))

    def cells_at(self, positions: range) -> "Axis":
        """The same padded input, with a one-tap window at each of some consecutive positions."""
        return Axis(self.size, 1, before=-positions.start, out=len(positions), mode=self.mode)

    def unfolded(self) -> Self:
        """The same windows on an input that holds `reach`, padding included, as real cells."""
        return self._replace(size=len(self.reach), before=0, mode="zeros")

    def swapped(self) -> Self:
        """The weight gradient's axis.

        ``dw[t] = sum over o of dy[o] * x[o*stride + t*dilation - before]`` is the forward sum with
        outputs and taps exchanged, and so stride and dilation too.
        """
        return self._replace(
            taps=self.out, stride=self.dilation, dilation=self.stride, out=self.taps
        )

    def phase(self, remainder: int) -> "Phase":
        """The input gradient of every `stride`-th cell, as a stride-1 convolution.

        Cell ``i = remainder + q*stride`` receives ``dy[o] * w[t]`` wherever
        ``o*stride + t*dilation - before == i``, that is, at
        ``o = q + (remainder + before - t*dilation) / stride``. The division is exact for an evenly
        spaced subset of the taps, whatever `q` is. Taken last to first they move `o` upwards in
        equal steps, as the taps of a dilated window do.
        """
        cells = range(remainder, self.size, self.stride)
        common = gcd(self.stride, self.dilation)
        step, dilation = self.stride // common, self.dilation // common
        shift, misses = divmod(remainder + self.before, common)
        first = self.taps if misses else shift * pow(dilation, -1, step) % step
        taps = range(first, self.taps, step)[::-1]
        before = (taps[0] * self.dilation - remainder - self.before) // self.stride if taps else 0
        return Phase(cells, taps, Axis(self.out, len(taps), 1, dilation, before, len(cells)))

    def phases(self) -> list["Phase"]:
        """The phases that have cells and taps. Cells in none of them receive nothing."""
        distinct = min(self.taps, self.stride // gcd(self.stride, self.dilation))
        remainders = sorted(self.positions(tap).start % self.stride for tap in range(distinct))
        return [self.phase(remainder) for remainder in remainders if remainder < self.size]

    def counted(self, include_padding: bool) -> range:
        """The positions that count in an average. Padding that stands for real cells does."""
        if include_padding or self.mode != "zeros":
            return range(-self.before, self.end)
        return range(self.real_end)

    def counts(self, include_padding: bool, outputs: range | None = None) -> NDArray[np.int64]:
        """How many taps of each window land on `counted` positions."""
        counted = self.counted(include_padding)
        outputs = range(self.out) if outputs is None else outputs
        start = np.arange(outputs.start, outputs.stop, outputs.step) * self.stride - self.before
        first, stop = (
            np.clip(-((start - position) // self.dilation), 0, self.taps)
            for position in (counted.start, counted.stop)
        )
        return np.asarray(np.maximum(stop - first, 0))


class Phase(NamedTuple):
    """The input cells with one remainder modulo the stride, and the taps that reach them.

    `axis` slides `taps` over the output gradient. What looks like padding there is absent: it
    contributes nothing, even under an infinite weight.
    """

    cells: range
    taps: range
    axis: Axis


def period(size: int, mode: PaddingMode) -> int | None:
    """After how many positions a padded axis repeats itself, if it does."""
    return {"circular": size, "symmetric": 2 * size, "reflect": max(1, 2 * size - 2)}.get(mode)


def sources(positions: range | NDArray[np.intp], size: int, mode: PaddingMode) -> NDArray[np.intp]:
    """The real cell that each position stands for, or -1 for a zero."""
    at = positions
    if isinstance(at, range):
        at = np.arange(at.start, at.stop, at.step)
    if mode == "zeros":
        return np.where((at >= 0) & (at < size), at, -1)
    if (length := period(size, mode)) is None:
        return np.clip(at, 0, size - 1)
    at = at % length
    if mode == "circular":
        return at
    mirrored = length - at - int(mode == "symmetric")
    return np.where(at < size, at, mirrored)


def evenly_spaced(cells: NDArray[np.intp]) -> Iterator[tuple[slice, range]]:
    """Cut indices into runs: where each lies, and what it holds. A repeated index is given once.

    >>> list(evenly_spaced(np.array([2, 1, 0, 0, 0])))
    [(slice(0, 3, None), range(2, -1, -1)), (slice(3, 5, None), range(0, 1))]
    """
    steps = np.diff(cells)
    turns = np.flatnonzero(steps[1:] != steps[:-1]) + 2
    for start, stop in pairwise(chain([0], map(int, turns), [len(cells)])):
        first, last = int(cells[start]), int(cells[stop - 1])
        step = (last - first) // max(1, stop - start - 1) or 1
        yield slice(start, stop), range(first, last + step, step)
