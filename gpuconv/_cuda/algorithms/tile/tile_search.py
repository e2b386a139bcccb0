"""The shape of ``tile.cu``'s swaths, blocks and staging: each is tried against the cost model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import DType, is_whole
from gpuconv._core.geometry import Axis, ceil_div, round_up
from gpuconv._cuda.algorithms import params
from gpuconv._cuda.algorithms.combine import Pass
from gpuconv._cuda.algorithms.slide import Slide, powers_of_two, slide
from gpuconv._cuda.model import (
    L2_BYTES_PER_CLOCK,
    MENU_TRAFFIC,
    PARTIAL_SECTOR_COST,
    Card,
    overlapped,
)

from .staging import Access, Box, Staged, Typical, stage, thread_grids

# Limits that keep a thread in its registers and a compilation under a second.
_STATE_WORDS = 64
_WINDOW_WORDS = 80
_UNROLLED = 1500  # And its main loop in an instruction cache of 32 KiB.
_REGISTERS = 232
_MANY_USES = 64
"""Products for each source cell, from which arithmetic outweighs staging, by estimate."""

_INSTRUCTIONS = {"convolve": 1, "mean": 1, "spread": 1, "route": 3, "max": 3, "argmax": 5}
"""Issue slots for each term. Comparisons and selections run at half rate."""


class Swath(NamedTuple):
    """What one thread does."""

    y: Slide
    x: Slide
    filters: int
    chunk: int
    """Taps along x that are unrolled together."""
    unrolled: bool
    """Whether the rows are too."""
    registers: int
    terms: float
    """For each channel, as are the next two."""
    instructions: float
    shared_words: float


class Tiling(NamedTuple):
    seconds: float
    swath: Swath
    source: Staged
    weights: Staged
    result: Staged
    result_by_cell: Staged
    """For a result that is not aligned."""
    threads: int
    resident: int
    shared_bytes: int
    grid: tuple[int, ...]
    """Filter blocks, near plane blocks, tiles along each axis, and far plane blocks."""

    @property
    def label(self) -> str:
        swath, (planes, channels, _, _) = self.swath, self.source.layout.extent
        return (
            f"thread={swath.filters}x{swath.y.outputs}x{swath.x.outputs},"
            f"block={planes}x{channels}x{self.result.layout.extent.channel}x"
            f"{swath.y.tile}x{swath.x.tile}"
        )


@dataclass(frozen=True)
class Search:
    """All that the choice depends on."""

    card: Card
    op: str
    sums: DType
    transposed: bool
    axes: tuple[Axis, ...]
    """The last two, without their sizes."""
    rounds: int
    """Of staging, for each channel."""
    ordered: bool
    """Whether staging several channels at once would break the reproducible order."""
    run: int
    """Terms in each run of a long sum, or 0."""
    groups: int
    channels: int
    filters: int
    source: Access
    result: Access
    result_size: int
    wide_stores: bool
    planes: int
    extents: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, step: Pass, taps: int, card: Card) -> "Search":
        """`taps` along x are staged at a time."""
        problem, source = step.problem, Access.ideal(step.source)
        if step.op in ("route", "spread"):  # These are worked on as they are staged.
            size = step.sums.itemsize * (2 if step.op == "route" else 1)
            source = source.converted(size).by_cells()
        elif not source.holds_for(step.source) or (
            problem.axes[-1].overhang and source.along_x > 1
        ):
            source = source.by_cells()
        if _widens(step, source):
            source = source.converted(step.sums.itemsize)
        written = [t for t in (step.result, step.winners if step.op == "argmax" else None) if t]
        result = Access.ideal(written[0])
        y, x = (axis._replace(size=0, out=0, overhang=0) for axis in problem.axes[-2:])
        rounds = prod(params.visits(problem)[:-2]) * ceil_div(x.taps, taps)
        if taps < x.taps:  # Each block of taps must start as the first does.
            moved = taps * x.dilation // (x.stride if problem.transposed else 1)
            source = source._replace(along_x=gcd(source.along_x, moved))
            x = x._replace(
                taps=taps, before=x.before - problem.transposed * (x.taps - taps) * x.dilation
            )
        return cls(
            card,
            step.op,
            step.sums,
            problem.transposed,
            (y, x),
            rounds,
            ordered=problem.precision == "reproducible" and rounds > 1,
            run=params.run_length(problem),
            groups=problem.groups,
            channels=step.source.shape[2],
            filters=step.target.shape[2],
            source=source,
            result=result,
            result_size=max(problem.dtype.itemsize, *(t.dtype.itemsize for t in written)),
            wide_stores=all(map(result.holds_for, written)),
            planes=prod(step.source.shape[:2]),
            extents=step.target.shape[3:],
            nbytes=step.nbytes,
        )

    @property
    def weighted(self) -> bool:
        return self.op == "convolve"

    def best_for(self, typical: Typical) -> Tiling | None:
        """The best tiling for a size that is not this one's. Its search serves every size."""
        y, x = self.axes
        up_y, up_x = (axis.stride if self.transposed else 1 for axis in self.axes)
        cells = self.channels * (1 / (up_y * up_x) if self.transposed else y.stride * x.stride)
        planes, area = typical.samples * self.groups, prod(typical.extents)
        phases = (y, up_y), (x, up_x * self.source.along_x)
        nbytes = planes * area * (cells * self.source.itemsize + self.filters * self.result_size)
        similar = replace(
            self,
            axes=tuple(axis._replace(before=axis.before % n, mode="zeros") for axis, n in phases),
            wide_stores=True,
            planes=planes,
            extents=typical.extents,
            nbytes=round(nbytes * MENU_TRAFFIC),
        )
        return _search(similar)

    def like(self, other: Tiling) -> Tiling | None:
        """The same kernel, at this size."""
        planes, channels, _, _ = other.source.layout.extent
        groups = other.result.layout.extent.channel // other.swath.filters
        return self._tiling(other.swath, planes, channels, groups)

    def leads(self, tiling: Tiling) -> list[int]:
        """How far the first tile's halo starts before the source does, along y and x."""
        pairs = zip(self.axes, (1, tiling.source.layout.copy.x), strict=True)
        return [slide(axis, self.transposed, 1, align)[1] for axis, align in pairs]

    def _swaths(self, planes: int) -> Iterator[Swath]:
        y_axis, x_axis = self.axes
        transposed, sums = self.transposed, self.sums.itemsize
        up_y, up_x = (axis.stride if transposed else 1 for axis in (y_axis, x_axis))
        widest = 32 if self.extents[-2] == 1 else 16
        rows = powers_of_two(ceil_div(self.extents[-2], up_y), max(1, 4 // up_y))
        columns = powers_of_two(ceil_div(self.extents[-1], up_x), max(4, widest // up_x))
        for ry, rx, filters in product(rows, columns, powers_of_two(self.filters, 8)):
            state = (
                filters
                * ry
                * up_y
                * rx
                * up_x
                * sums
                // 4
                * (1 + (self.op == "argmax" or self.run > 0))
            )
            if state > _STATE_WORDS:
                continue
            word, copy = self.source.widths(planes, rx * x_axis.stride // up_x)
            y, _ = slide(y_axis, transposed, ry * up_y)
            x, _ = slide(x_axis, transposed, rx * up_x, copy.x)
            each_tap = filters * ry * rx * _INSTRUCTIONS[self.op]
            if not (chunk := _chunk(x, each_tap, sums, 2 * self.run or x.taps)):
                continue
            combining = each_tap * x.taps * y.taps
            unrolled = combining <= _UNROLLED and y.window() <= _WINDOW_WORDS
            lines = (y.taps if y.outputs == 1 else y.window()) * ceil_div(x.taps, chunk)
            cells = min(x.window(chunk), chunk * x.outputs)
            loads = lines * min(ceil_div(x.window(chunk), word), cells)
            weight_loads = self.weighted * filters * y.taps * ceil_div(x.taps * sums, 16)
            weight_loads *= 1 if unrolled else ry
            conversions = 1.5 * lines * cells * (self.source.itemsize < sums)
            looping = 0 if unrolled else lines * (4 + 5 * y.outputs * (y.outputs > 1))
            kept = self.weighted * min(64, chunk * (filters * y.taps if unrolled and ry > 1 else 2))
            yield Swath(
                y,
                x,
                filters,
                chunk,
                unrolled,
                registers=32 + state + (cells * max(sums, self.source.itemsize) + kept * sums) // 4,
                terms=filters * ry * rx * x.taps * y.taps,
                instructions=combining + loads + weight_loads + conversions + looping,
                shared_words=loads * max(1, word * self.source.itemsize / 4)
                + weight_loads * (2 if planes < 8 else 4),
            )

    def tilings(self) -> Iterator[Tiling]:
        stagings = [n for n in range(1 if self.ordered else 8, 0, -1) if self.channels % n == 0]
        for planes in powers_of_two(self.planes, 32):
            swaths = [swath for swath in self._swaths(planes) if swath.registers <= _REGISTERS]
            # The frugal swaths and a sample of the rest keep the search to milliseconds.
            swaths.sort(key=lambda swath: (swath.instructions + 40) / swath.terms)
            for swath in swaths[:10] + swaths[10::3]:
                for groups, (y, x) in self._blocks(swath, planes):
                    for channels in stagings:
                        placed = swath._replace(y=y, x=x)
                        if tiling := self._tiling(placed, planes, channels, groups):
                            yield tiling
                            if tiling.resident > 2:
                                break

    def _blocks(self, swath: Swath, planes: int) -> Iterator[tuple[int, tuple[Slide, Slide]]]:
        """Groups of threads along filters, and the threads of each along y and x."""
        least = ceil_div(self.source.lanes(planes, swath.x.step), planes)
        wanted = ceil_div(self.filters, swath.filters)
        for groups in powers_of_two(wanted, 256 // planes // least)[-3:]:
            sizes = self.extents[-2:]
            for grid in thread_grids(swath.y, swath.x, sizes, planes * groups, least, whole=True):
                yield groups, grid

    def _tiling(self, swath: Swath, planes: int, channels: int, groups: int) -> Tiling | None:
        card, sums, y, x = self.card, self.sums, swath.y, swath.x
        filters = groups * swath.filters
        threads = round_up(planes * y.threads * x.threads * groups, 32)
        source = stage(self.source, Box(planes, channels, y.staged, x.staged), x.step, threads)
        word = gcd(16 // sums.itemsize, 0 if swath.chunk == x.taps else swath.chunk)
        box = Box(planes, filters * channels, y.taps, x.taps) if self.weighted else Box(1, 1, 1, 1)
        weights = stage(Access(sums.itemsize), box, word, threads)
        result = stage(self.result, Box(planes, filters, y.tile, x.tile), x.outputs, threads)
        shared = max(source.nbytes + weights.nbytes, result.layout.cells * self.result_size + 16)
        resident = card.resident_blocks(threads, swath.registers, shared)
        if shared > card.shared_per_block or not resident:
            return None

        near = ceil_div(self.groups, planes) if self.source.by_cell else 1
        tiles = *self.extents[:-2], *map(ceil_div, self.extents[-2:], (y.tile, x.tile))
        grid = ceil_div(self.filters, filters), near, *tiles, ceil_div(self.planes, planes * near)
        outputs = swath.filters * y.outputs * x.outputs
        by_cell = stage(self.result, result.layout.extent, x.outputs, threads, wide=False)
        sent = result if self.wide_stores else by_cell
        storing, written = sent.instructions, sent.traffic

        rounds = self.channels // channels * self.rounds
        staging = source.instructions * (2 if self.op in ("route", "spread") else 1)
        each_round = staging + self.weighted * weights.instructions + channels * swath.instructions
        words = rounds * channels * swath.shared_words + outputs * self.result_size / 2
        traffic = rounds * (source.traffic + self.weighted * weights.traffic) + written
        issue = threads * (120 + rounds * each_round + 3 * outputs + storing) / card.issue_rate
        seconds = card.seconds(
            blocks=prod(grid),
            threads=threads,
            resident=resident,
            clocks=overlapped(
                max(issue, threads * rounds * channels * swath.terms / card.fma_rate(sums)),
                threads * words / 32 + rounds * source.nbytes / 64,
                traffic / L2_BYTES_PER_CLOCK,
            ),
            waits=0.5 + rounds * source.waits,
            nbytes=self.nbytes * (1 + PARTIAL_SECTOR_COST * sent.waste),
        )
        staged = source, weights, result, by_cell
        return Tiling(seconds, swath, *staged, threads, resident, shared, grid)


@cached
def _search(search: Search) -> Tiling | None:
    return min(search.tilings(), key=lambda tiling: tiling.seconds, default=None)


def _widens(step: Pass, source: Access) -> bool:
    """Whether to convert narrow cells once, as they are staged, rather than at every read."""
    effort = 3 if is_whole(step.source.dtype) else 1  # Instructions for one conversion.
    problem = step.problem
    apart = 1 if problem.transposed else prod(axis.stride for axis in problem.axes)
    uses = step.target.shape[2] * problem.taps / apart * effort
    return step.op == "convolve" and source.itemsize < step.sums.itemsize and uses >= _MANY_USES


def _chunk(x: Slide, each_tap: float, itemsize: int, most: int) -> int:
    """The most taps to unroll along x, or 0. A chunk must move the window by whole threads."""
    unit = x.outputs * x.stride // gcd(x.outputs * x.stride, x.dilation)
    for taps in (x.taps, *range(min(x.taps, max(32, unit)) // unit * unit, 0, -unit)):
        used = min(x.window(taps), taps * x.outputs) * itemsize // 4
        fits = max(used, x.window(taps) / 4) <= _WINDOW_WORDS and taps * each_tap <= _UNROLLED
        if fits and taps <= most:
            return taps
    return 0
