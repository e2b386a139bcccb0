"""Few results with long sums, cut so that they fill the card: ``split.cu``, or teams in ``pool.cu``."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ..geometry import ceil_div, round_up
from ..problem import Operands, Problem, swap, swap_operands
from . import params, pool, slices
from .card import L2_BYTES_PER_CLOCK, Card
from .program import Divisor, Program, require
from .staging import (
    Access,
    Box,
    Slide,
    Staged,
    powers_of_two,
    slide,
    stage,
    thread_grids,
    with_two_axes,
)
from .tensor import Tensor

# Limits that keep a thread in its registers and a compilation under a second.
_SUM_WORDS = 64
_UNROLLED_TERMS = 1100
_FEW_WINDOWS = 4096
"""The most outputs in a plane for which a convolution is treated as a weight gradient."""


class _Patch(NamedTuple):
    """What one thread does with each tile."""

    y: Slide
    x: Slide
    filters: int
    registers: int
    terms: int
    instructions: float
    shared_words: float


class _Tiling(NamedTuple):
    seconds: float
    patch: _Patch
    y: Slide
    x: Slide
    source: Staged
    gradient: Staged
    threads: int
    resident: int
    shared_bytes: int
    boxes: tuple[int, ...]
    """Blocks along filters, channels, groups and each axis of taps."""
    tiles: tuple[int, ...]
    slices: int


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    if problem.pooling:
        pool.record_teams(program, problem, operands)
        return
    require(problem.precision != "reproducible" and not problem.empty)
    problem, operands = with_two_axes(problem, operands)
    result = getattr(operands, problem.result)
    swapped = problem.kind != "grad_weight"
    if swapped:
        few = problem.windows <= min(_FEW_WINDOWS, problem.taps)
        require(problem.kind == "conv" and few and problem.taps >= 16)
    gradient, views = (swap(problem), swap_operands(operands)) if swapped else (problem, operands)
    tilings = _Search(gradient, views.x, views.y, program.card).tilings()
    best = min(tilings, key=lambda tiling: tiling.seconds, default=None)
    require(best)
    assert best
    partial = slices.partial_sums(program, result, best.slices, problem.sum_dtype, False)
    operands = operands._replace(**{problem.result: partial})
    _launch(program, gradient, swap_operands(operands) if swapped else operands, best)
    slices.record_sum(program, partial, best.slices, result, operands.bias, problem.relu)


class _Search:
    """Tries each shape of patch and block against the card's cost model."""

    def __init__(self, problem: Problem, x: Tensor, y: Tensor, card: Card) -> None:
        self.problem, self.card, self.sums = problem, card, problem.sum_dtype
        self.source, self.gradient = Access.of(x), Access.of(y)
        self.nbytes = problem.nbytes

    def patches(self, planes: int) -> Iterator[_Patch]:
        y_axis, x_axis = self.problem.axes[-2:]
        words = self.sums.itemsize // 4
        for ry, rx, filters in product(
            powers_of_two(y_axis.out, 4),
            powers_of_two(x_axis.out, 8),
            powers_of_two(self.problem.filters, 8),
        ):
            word, copy = self.source.widths(planes, rx * x_axis.stride)
            room = min(_SUM_WORDS // words, _UNROLLED_TERMS // (ry * rx)) // filters
            # Later blocks of taps must start as the first does, relative to aligned copies.
            wide = min(room, 32, max(1, 128 // x_axis.dilation))
            taps_x = x_axis.taps if x_axis.taps <= wide else wide // copy.x * copy.x
            if not taps_x or filters * ry * rx > 32:
                continue
            tall = min(room // taps_x, max(1, 32 // y_axis.dilation))
            taps_y = ceil_div(y_axis.taps, ceil_div(y_axis.taps, tall))
            y, _ = slide(y_axis._replace(taps=taps_y), False, ry)
            x, _ = slide(x_axis._replace(taps=taps_x), False, rx, copy.x)
            if max(y.window(), x.window()) > 256:
                continue
            cells, sums = filters * ry * rx, filters * taps_y * taps_x
            used, lines = min(x.window(), taps_x * rx), min(y.window(), taps_y * ry)
            loads = lines * min(used, ceil_div(x.window(), word))
            gradient_word = self.gradient.widths(planes, rx)[0]
            conversions = (lines * used + cells) * (self.source.itemsize != self.sums.itemsize)
            ragged = 1 if _whole_patches(self.problem, y, x) else 1 + 1 / (filters * taps_x)
            yield _Patch(
                y,
                x,
                filters,
                registers=48 + (sums + cells + used) * words,
                terms=sums * ry * rx,
                instructions=sums * ry * rx * ragged + loads + cells / gradient_word + conversions,
                shared_words=loads * max(1, word * self.source.itemsize / 4)
                + cells / gradient_word * max(1, gradient_word * self.gradient.itemsize / 4),
            )

    def tilings(self) -> Iterator[_Tiling]:
        problem = self.problem
        y_axis, x_axis = problem.axes[-2:]
        for planes in powers_of_two(problem.groups, 32):
            patches = [patch for patch in self.patches(planes) if patch.registers <= 232]
            patches.sort(key=lambda patch: (patch.instructions + 80) / patch.terms)
            for patch, threads in product(patches[:6] + patches[6::4], (128, 256)):
                lanes = (
                    self.source.lanes(planes, patch.x.step),
                    self.gradient.lanes(planes, patch.x.outputs),
                )
                least = ceil_div(max(lanes), planes)
                rows, columns = (
                    ceil_div(y_axis.out, patch.y.outputs),
                    ceil_div(x_axis.out, patch.x.outputs),
                )
                most = threads // planes // least
                for channels in powers_of_two(problem.channels, most)[-3:]:
                    wanted = ceil_div(problem.filters, patch.filters)
                    for groups in powers_of_two(wanted, most // channels)[-2:]:
                        team = threads // planes // channels // groups
                        for ty, tx in thread_grids(team, rows, columns, least):
                            y, x = patch.y._replace(threads=ty), patch.x._replace(threads=tx)
                            if tiling := self.tiling(patch, y, x, planes, channels, groups):
                                yield tiling

    def tiling(
        self, patch: _Patch, y: Slide, x: Slide, planes: int, channels: int, groups: int
    ) -> _Tiling | None:
        card, problem, size = self.card, self.problem, self.sums.itemsize
        team, filters = y.threads * x.threads, groups * patch.filters
        threads, sums = planes * team * channels * groups, patch.filters * y.taps * x.taps
        source = stage(self.source, Box(planes, channels, y.staged, x.staged), x.step, threads)
        gradient = stage(self.gradient, Box(planes, filters, y.tile, x.tile), x.outputs, threads)
        shared = max(source.nbytes + gradient.nbytes, (team > 1) * sums * threads // 2 * size)
        if shared > card.shared_per_block:
            return None

        ones = (1,) * (problem.rank - 2)
        taps, outs = zip(*((axis.taps, axis.out) for axis in problem.axes), strict=True)
        weight = problem.filters, problem.channels, problem.groups, *taps
        boxes = tuple(map(ceil_div, weight, (filters, channels, planes, *ones, y.taps, x.taps)))
        tiles = tuple(map(ceil_div, outs, (*ones, y.tile, x.tile)))
        resident = card.resident_blocks(threads, patch.registers, shared)
        work = problem.batch * prod(tiles)
        # One wave of blocks if that fills the card, or enough waves that the last hardly matters.
        wave = card.multiprocessors * resident
        count = wave // prod(boxes) if 4 * prod(boxes) <= wave else ceil_div(4 * wave, prod(boxes))
        count = max(count, ceil_div(work * y.outputs * x.outputs, slices.LONGEST_RUN))
        rounds = ceil_div(work, min(work, count))
        count = ceil_div(work, rounds)
        each_round = 60 + source.instructions + gradient.instructions + patch.instructions
        merging = sums * (4 + 8 / team) + 10 * team.bit_length()
        clocks = max(
            threads * (100 + merging + rounds * each_round) / card.issue_rate,
            threads * rounds * patch.terms / card.fma_rate(self.sums),
            rounds * (threads * patch.shared_words / 32 + (source.nbytes + gradient.nbytes) / 64),
            rounds * (source.traffic + gradient.traffic) / L2_BYTES_PER_CLOCK,
        )
        seconds = card.seconds(
            blocks=prod(boxes) * count,
            threads=threads,
            resident=resident,
            clocks=clocks,
            waits=1 + rounds * max(source.waits, gradient.waits),
            nbytes=self.nbytes + 2 * count * prod(weight) * size,
        )
        return _Tiling(
            seconds, patch, y, x, source, gradient, threads, resident, shared, boxes, tiles, count
        )


def _whole_patches(problem: Problem, y: Slide, x: Slide) -> bool:
    """Whether each patch is wholly inside the output or wholly outside it."""
    return not (problem.axes[-2].out % y.outputs or problem.axes[-1].out % x.outputs)


def _launch(program: Program, problem: Problem, operands: Operands[Any], best: _Tiling) -> None:
    x, y, partial = operands[:3]
    program.launch(
        "split",
        {
            **params.window_constants(problem),
            "Source": x.dtype,
            "Gradient": y.dtype,
            "Sum": partial.dtype,
            "Y": best.y,
            "X": best.x,
            "SOURCE": best.source.layout,
            "GRADIENT": best.gradient.layout,
            "THREAD_FILTERS": best.patch.filters,
            "WHOLE_PATCHES": _whole_patches(problem, best.y, best.x),
            "RESIDENT": program.card.promised_blocks(
                best.threads, best.patch.registers, best.resident
            ),
        },
        [x, y, partial],
        [
            [params.window(problem), x.steps, y.steps, partial.steps],
            [problem.groups, problem.filters, problem.channels],
            [Divisor(count) for count in (*best.boxes, *best.tiles)],
            [problem.batch * prod(best.tiles), best.slices, partial.size],
        ],
        blocks=prod(best.boxes) * best.slices,
        threads=best.threads,
        shared_bytes=round_up(best.shared_bytes, 16),
        seconds=best.seconds,
        extent=best.slices * partial.size,
    )
