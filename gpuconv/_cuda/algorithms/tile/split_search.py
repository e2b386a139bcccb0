"""The shape of ``split.cu``'s swaths, blocks and slices: each is tried against the cost model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, ceil_div, round_up
from gpuconv._core.problem import Problem
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cuda.algorithms.slide import Slide, powers_of_two, slide
from gpuconv._cuda.algorithms.views import still
from gpuconv._cuda.model import L2_BYTES_PER_CLOCK, Card, filling_slices, overlapped

from .staging import Access, Box, Staged, Typical, stage, thread_grids, typical_sizes

# Limits that keep a thread in its registers and a compilation under a second.
_SUM_WORDS = 72
_SWATH_CELLS = 64
_WINDOW_CELLS = 256
_UNROLLED = 1600
_REGISTERS = 232


class Swath(NamedTuple):
    """What one thread does with each tile."""

    y: Slide
    x: Slide
    filters: int
    whole: bool
    """Whether each swath is wholly inside the output or wholly outside it."""
    registers: int
    terms: int
    instructions: float
    shared_words: float


class Tiling(NamedTuple):
    seconds: float
    swath: Swath
    source: Staged
    gradient: Staged
    threads: int
    resident: int
    shared_bytes: int
    boxes: tuple[int, ...]
    """Blocks along filters, channels, groups and each axis of taps."""
    tiles: tuple[int, ...]
    slices: int

    @property
    def label(self) -> str:
        swath, (planes, channels, _, _) = self.swath, self.source.layout.extent
        return (
            f"thread={swath.filters}x{swath.y.outputs}x{swath.x.outputs},"
            f"block={planes}x{channels}x{self.gradient.layout.extent.channel}x"
            f"{swath.y.tile}x{swath.x.tile}"
        )


@dataclass(frozen=True)
class Search:
    """All that the choice depends on."""

    problem: Problem
    source: Access
    gradient: Access
    card: Card
    may_be_whole: bool = True
    """Whether a kernel may count on swaths that lie wholly inside the output or wholly outside."""

    @cached_property
    def sums(self) -> DType:
        return self.problem.sum_dtype

    @cached_property
    def outs(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.problem.axes)

    @cached_property
    def nbytes(self) -> int:
        return self.problem.nbytes

    def menu(self) -> list[Tiling]:
        """For large planes and for small ones. The first has a twin for arrays that suit it."""
        problem = self.problem
        one_plane = problem.groups == problem.channels == problem.filters == 1
        large, *others = typical_sizes(one_plane, problem.axes[-2] == still(1))
        small = min(others, key=lambda size: prod(size.extents))
        source, gradient = (one._replace(along_x=1) for one in (self.source, self.gradient))
        any_size = replace(self, source=source, gradient=gradient, may_be_whole=False)
        twin = self._like_the_best_for(large) if self.gradient.along_x > 1 else None
        found = [twin or any_size._like_the_best_for(large), any_size._like_the_best_for(small)]
        return [tiling for tiling in found if tiling]

    def _like_the_best_for(self, typical: Typical) -> Tiling | None:
        outs = (1,) * (self.problem.rank - 2) + typical.extents
        axes = tuple(
            Axis(
                (out - 1) * a.stride + a.span,
                a.taps,
                a.stride,
                a.dilation,
                a.before % self.source.along_x,
                out,
            )
            for a, out in zip(self.problem.axes, outs, strict=True)
        )
        similar = self.problem.but(axes=axes, batch=typical.samples)
        if (found := _search(replace(self, problem=similar))) is None:
            return None
        swath, (planes, channels, _, _) = found.swath, found.source.layout.extent
        if swath.whole and not self._whole(swath.y.outputs, swath.x.outputs):
            return None
        groups = found.gradient.layout.extent.channel // swath.filters
        return self._tiling(swath, planes, channels, groups)

    def _whole(self, rows: int, columns: int) -> bool:
        return self.may_be_whole and not (self.outs[-2] % rows or self.outs[-1] % columns)

    def _swaths(self, planes: int) -> Iterator[Swath]:
        y_axis, x_axis = self.problem.axes[-2:]
        words = self.sums.itemsize // 4
        counts = (y_axis.out, 8), (x_axis.out, 8), (self.problem.filters, 8)
        for ry, rx, filters in product(*(powers_of_two(*count) for count in counts)):
            word, copy = self.source.widths(planes, rx * x_axis.stride)
            cells = filters * ry * rx
            room = min(_SUM_WORDS // words // filters, _UNROLLED // cells)
            # Later blocks of taps must start as the first does, relative to aligned copies.
            wide = min(room, 32, max(1, _WINDOW_CELLS // 2 // x_axis.dilation))
            taps_x = x_axis.taps if x_axis.taps <= wide else wide // copy.x * copy.x
            if not taps_x or cells > _SWATH_CELLS:
                continue
            tall = min(room // taps_x, max(1, 32 // y_axis.dilation))
            taps_y = ceil_div(y_axis.taps, ceil_div(y_axis.taps, tall))
            y, _ = slide(y_axis._replace(taps=taps_y), False, ry)
            x, _ = slide(x_axis._replace(taps=taps_x), False, rx, copy.x)
            if max(y.window(), x.window()) > _WINDOW_CELLS:
                continue
            terms, whole = cells * taps_y * taps_x, self._whole(ry, rx)
            used, lines = min(x.window(), taps_x * rx), min(y.window(), taps_y * ry)
            loads = lines * min(used, ceil_div(x.window(), word))
            gradient_word = self.gradient.widths(planes, rx)[0]
            conversions = (lines * used + cells) * (self.source.itemsize != self.sums.itemsize)
            masking = 0 if whole else ry * rx * taps_y
            yield Swath(
                y,
                x,
                filters,
                whole,
                registers=48 + (filters * taps_y * taps_x + cells + used) * words,
                terms=terms,
                instructions=terms + masking + loads + cells / gradient_word + conversions,
                shared_words=loads * max(1, word * self.source.itemsize / 4)
                + cells * max(1 / gradient_word, self.gradient.itemsize / 4),
            )

    def tilings(self) -> Iterator[Tiling]:
        problem = self.problem
        for planes in powers_of_two(problem.groups, 32):
            swaths = [swath for swath in self._swaths(planes) if swath.registers <= _REGISTERS]
            # The frugal swaths and a sample of the rest keep the search to milliseconds.
            swaths.sort(key=lambda swath: (swath.instructions + 80) / swath.terms)
            for swath in swaths[:6] + swaths[6::4]:
                readers = (self.source, swath.x.step), (self.gradient, swath.x.outputs)
                least = ceil_div(
                    max(access.lanes(planes, step) for access, step in readers), planes
                )
                most, wanted = 256 // planes // least, ceil_div(problem.filters, swath.filters)
                for channels in powers_of_two(problem.channels, most)[-3:]:
                    for groups in powers_of_two(wanted, most // channels)[-3:]:
                        teams = planes * channels * groups
                        for y, x in thread_grids(swath.y, swath.x, self.outs[-2:], teams, least):
                            placed = swath._replace(y=y, x=x)
                            if tiling := self._tiling(placed, planes, channels, groups):
                                yield tiling

    def _tiling(self, swath: Swath, planes: int, channels: int, groups: int) -> Tiling | None:
        card, problem, size, y, x = self.card, self.problem, self.sums.itemsize, swath.y, swath.x
        team, filters = y.threads * x.threads, groups * swath.filters
        threads, sums = planes * team * channels * groups, swath.filters * y.taps * x.taps
        source = stage(self.source, Box(planes, channels, y.staged, x.staged), x.step, threads)
        gradient = stage(self.gradient, Box(planes, filters, y.tile, x.tile), x.outputs, threads)
        staged = source.nbytes + gradient.nbytes
        shared = round_up(max(staged, (team > 1) * sums * threads // 2 * size), 16)
        if shared > card.shared_per_block:
            return None

        ones = (1,) * (problem.rank - 2)
        weight = problem.filters, problem.channels, problem.groups, *(a.taps for a in problem.axes)
        boxes = tuple(map(ceil_div, weight, (filters, channels, planes, *ones, y.taps, x.taps)))
        tiles = tuple(map(ceil_div, self.outs, (*ones, y.tile, x.tile)))
        resident = card.resident_blocks(threads, swath.registers, shared)
        wave, work = card.multiprocessors * resident, problem.batch * prod(tiles)
        slices = filling_slices(prod(boxes), wave)
        rounds = min(ceil_div(work, slices), LONGEST_RUN // 2 // (y.outputs * x.outputs))
        slices = ceil_div(work, rounds)

        each_round = 60 + source.instructions + gradient.instructions + swath.instructions
        merging = sums * (4 + 8 / team) + 10 * team.bit_length()
        issue = threads * (100 + merging + rounds * each_round) / card.issue_rate
        seconds = card.seconds(
            blocks=prod(boxes) * slices,
            threads=threads,
            resident=resident,
            clocks=overlapped(
                max(issue, threads * rounds * swath.terms / card.fma_rate(self.sums)),
                rounds * (threads * swath.shared_words / 32 + staged / 64),
                rounds * (source.traffic + gradient.traffic) / L2_BYTES_PER_CLOCK,
            ),
            waits=1 + rounds * max(source.waits, gradient.waits),
            nbytes=self.nbytes + 2 * slices * prod(weight) * size,
        )
        return Tiling(
            seconds, swath, source, gradient, threads, resident, shared, boxes, tiles, slices
        )


@cached
def _search(search: Search) -> Tiling | None:
    return min(search.tilings(), key=lambda tiling: tiling.seconds, default=None)
