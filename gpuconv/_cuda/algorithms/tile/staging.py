"""The shapes of shared-memory tiles, as ``staging.cuh`` reads them, and what staging costs."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from math import gcd, prod
from typing import NamedTuple

from gpuconv._core.geometry import ceil_div, power_of_two, round_up
from gpuconv._core.problem import Shape
from gpuconv._cuda.algorithms import params
from gpuconv._cuda.algorithms.slide import Slide, powers_of_two
from gpuconv._cuda.runtime.tensor import Tensor

_WIDEST_COPY = 4
"""Cells along x. Wider copies of narrow cells would gain little, and suit fewer widths."""
_LONG_ROW = 1024


class Box(NamedTuple):
    plane: int
    channel: int
    y: int
    x: int


class Access(NamedTuple):
    """How an ``(N, G, C, *spatial)`` array lies in global memory."""

    itemsize: int
    by_cell: bool = False
    along_planes: int = 1
    """The cells that one aligned access can take."""
    along_x: int = 1
    groups: int = 1
    channels: int = 1
    converts: bool = False
    """Whether cells pass through registers on their way in, to become `itemsize` bytes wide."""

    @classmethod
    def ideal(cls, tensor: Tensor) -> "Access":
        """As it would be if the array were aligned. Kernels know only that and `by_cells`."""
        size, (_, groups, channels, *_) = tensor.dtype.itemsize, tensor.shape
        last = params.stored_last(tensor)
        planes = gcd(groups, 16 // size) if last and channels == 1 else 1
        x = 1 if last else min(_WIDEST_COPY, 16 // size)
        return cls(size, last, planes, x, groups, channels)

    def by_cells(self) -> "Access":
        return self._replace(along_planes=1, along_x=1)

    def holds_for(self, tensor: Tensor) -> bool:
        most = 16 // tensor.dtype.itemsize
        planes, x = (min(cells, most) for cells in (self.along_planes, self.along_x))
        return tensor.vector(1) >= planes and tensor.vector(-1) >= x

    def converted(self, itemsize: int) -> "Access":
        planes, x = (min(cells, 16 // itemsize) for cells in (self.along_planes, self.along_x))
        return self._replace(itemsize=itemsize, along_planes=planes, along_x=x, converts=True)

    def adjacent_planes(self, box: Box) -> int:
        """How many of a box's planes lie side by side in one cell."""
        return min(box.plane, self.groups) if self.by_cell and box.channel >= self.channels else 1

    def widths(self, planes: int, step: int) -> tuple[int, Box]:
        """The word, and the cells in one copy, for threads that are `step` cells apart."""
        if min(planes, self.along_planes) > 1:
            return 1, Box(min(planes, self.along_planes), 1, 1, 1)
        word = gcd(step, 16 // self.itemsize)
        return word, Box(1, 1, 1, gcd(word, self.along_x))

    def lanes(self, planes: int, step: int) -> int:
        """How many neighbouring threads must read neighbouring words to avoid bank conflicts."""
        return min(32, 128 // (self.widths(planes, step)[0] * self.itemsize))


class Layout(NamedTuple):
    """A tile in shared memory; see ``types.cuh``."""

    extent: Box
    spread: Box
    copy: Box
    channels_adjacent: bool
    planes_adjacent: bool
    word: int
    phases: int
    plane_pitch: int
    channel_pitch: int
    phase_pitch: int
    row_pitch: int
    word_pitch: int
    cells: int


class Staged(NamedTuple):
    """A layout, and the cost of filling or emptying it once."""

    layout: Layout
    nbytes: int
    instructions: float
    """For one thread."""
    waits: float
    traffic: float
    """Bytes in the sectors touched."""
    waste: float
    """Those that are not the box's, for each that is."""


@lru_cache(maxsize=1 << 12)
def stage(access: Access, extent: Box, step: int, threads: int, wide: bool = True) -> Staged:
    """Lay out a box whose readers are `step` cells apart along x.

    Unless `wide`, the same layout is copied one cell at a time.
    """
    size = access.itemsize
    word, copy = access.widths(extent.plane, step)
    extent = extent._replace(x=round_up(extent.x, word))
    phases = step // word
    pitches = _pitches(extent, word, phases, copy.plane > 1, access)
    copy = copy if wide else Box(1, 1, 1, 1)

    counts = [ceil_div(cells, width) for cells, width in zip(extent, copy, strict=True)]
    width = prod(copy) * size
    adjacent = access.adjacent_planes(extent)
    # Axes from the fastest in memory, and those of them that a cache line runs along.
    order = (1, 0, 3, 2) if adjacent > 1 else (1, 3, 2, 0) if access.by_cell else (3, 2, 1, 0)
    line = order[: 3 if adjacent > 1 else 2]
    spread = _spread(counts, order, line, 128 // width, threads)
    trips = [ceil_div(count, along) for count, along in zip(counts, spread, strict=True)]
    # A run of adjacent bytes drags in the rest of its sectors, unless its neighbours come too.
    run, sectors = extent.x * size, extent.x * size + 32 - width
    if access.by_cell:
        run = adjacent * min(extent.channel, access.channels) * size
        sectors = max(run, min(64, access.groups * access.channels * size))
    return Staged(
        Layout(extent, spread, copy, access.by_cell, adjacent > 1, word, phases, *pitches),
        nbytes=round_up(pitches[-1] * size, 16),
        instructions=10 + 9 * prod(trips) + 6 * trips[2] + 12 * prod(trips) / trips[2],
        waits=1
        if width >= 4 and not access.converts
        else ceil_div(prod(trips) * ceil_div(width, 4), 32),
        traffic=prod(extent) * size * sectors / run,
        waste=sectors / run - 1,
    )


def _pitches(
    extent: Box, word: int, phases: int, by_plane: bool, access: Access
) -> tuple[int, ...]:
    """The pitches and the size of a `Layout`, padded so that no access has a bank conflict."""
    unit = extent.plane if by_plane else word  # What one thread after another takes along x.
    banks = max(1, min(32, 128 // (unit * access.itemsize)))

    def padded(units: int, ways: int) -> int:
        return units + min((pitch - units) % banks for pitch in _staggers(ways, banks))

    row = ceil_div(extent.x, word * phases)
    phase = padded(extent.y * row, phases)
    plane = 0 if by_plane else padded(phases * phase, min(extent.plane, banks))
    channel = plane * extent.plane or phases * phase
    if extent.channel > 1:  # Copies go from channel to channel either at once or after the rows.
        between = 1 if access.adjacent_planes(extent) > 1 else max(1, banks // extent.channel)
        channel += ((between if access.by_cell else extent.y * row) - channel) % banks
    return plane * unit or 1, *(
        n * unit for n in (channel, phase, row, 1, channel * extent.channel)
    )


@cache
def _staggers(ways: int, banks: int) -> list[int]:
    """The best pitches, modulo the banks, for lanes that take turns among some runs of units."""

    def used(pitch: int) -> int:
        return len({(lane % ways * pitch + lane // ways) % banks for lane in range(banks)})

    most = max(map(used, range(banks)))
    return [pitch for pitch in range(banks) if used(pitch) == most]


def _spread(counts: list[int], order: Shape, line: Shape, run: int, threads: int) -> Box:
    """Place threads along the axes: first a cache line's worth, then for the fewest trips."""
    spread = [1, 1, 1, 1]
    for axis in line:
        spread[axis] = min(power_of_two(counts[axis]), max(1, min(run, 32) // prod(spread)))

    def gain(axis: int) -> float:
        return ceil_div(counts[axis], spread[axis]) / ceil_div(counts[axis], 2 * spread[axis])

    while 2 * prod(spread) <= threads:
        spread[max(order, key=gain)] *= 2
    return Box(*spread)


class Typical(NamedTuple):
    """A size of result that one entry of a menu is the best for."""

    samples: int
    extents: Shape

    def by_rows(self) -> "Typical":
        """As many cells, for tiles of one row. Those of a large image are better long."""
        *_, height, width = self.extents
        length = _LONG_ROW if height > _LONG_ROW else width
        return self._replace(extents=(height * width // length, 1, length))


def typical_sizes(one_plane: bool, one_row: bool, one_group: bool = False) -> list[Typical]:
    """Three, the largest first: for a filter of one plane, or for a layer of many."""
    if one_row:
        sizes = (
            ((1, 1 << 22), (1024, 512), (1, 1 << 15))
            if one_plane
            else ((32, 1536), (32, 192), (64, 48))
        )
        return [Typical(samples, (1, length)) for samples, length in sizes]
    if one_plane:  # Narrow, so that the rows of a volume fill the first's tiles too.
        return [Typical(1, (4096, 640)), Typical(1, (768, 640)), Typical(1024, (32, 32))]
    # One group may come with one sample. Neither width suits a tile that is wider than 64.
    large = Typical(1, (4096, 160)) if one_group else Typical(16, (192, 192))
    return [large, Typical(32, (28, 28)), Typical(64, (14, 14))]


def thread_grids(
    y: Slide, x: Slide, sizes: Sequence[int], teams: int, least: int, whole: bool = False
) -> Iterator[tuple[Slide, Slide]]:
    """Ways for each of a block's teams to place its threads, with `least` or more along x.

    They come in powers of two or, with `whole`, also as just enough to cover a small plane.
    """
    rows, columns = ceil_div(sizes[0], y.outputs), ceil_div(sizes[1], x.outputs)
    grids = set()
    for threads in (128 // teams, 256 // teams):
        widest = min(threads, max(least, power_of_two(columns), threads // power_of_two(rows)))
        for across in powers_of_two(widest, threads):
            if across >= least and (threads // across <= power_of_two(rows) or across == widest):
                grids.add((threads // across, across))
    if whole and 96 <= teams * rows * round_up(columns, least) <= 512:
        grids.add((rows, round_up(columns, least)))
    return (
        (y._replace(threads=down), x._replace(threads=across)) for down, across in sorted(grids)
    )
