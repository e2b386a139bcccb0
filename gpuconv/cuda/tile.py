"""Shared-memory tiles with a halo: ``tile.cu``, and the search for its shape."""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

from ..geometry import ceil_div
from ..problem import Operands, Problem
from . import params
from .card import L2_BYTES_PER_CLOCK, Card
from .combine import Pass, record_passes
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

# Limits that keep a thread in its registers and a compilation under a second.
_STATE_WORDS = 64
_WINDOW_CELLS = 80
_UNROLLED_TERMS = 1100
_INSTRUCTIONS = {"convolve": 1, "mean": 1, "spread": 1, "route": 2, "max": 3, "argmax": 4}
"""For each term."""


class _Patch(NamedTuple):
    """What one thread does."""

    y: Slide
    x: Slide
    leads: tuple[int, int]
    filters: int
    chunk: int
    """Taps along x that are unrolled together."""
    unrolled: bool
    registers: int
    terms: float
    """For each channel, as are the next two."""
    instructions: float
    shared_words: float


class _Tiling(NamedTuple):
    seconds: float
    patch: _Patch
    y: Slide
    x: Slide
    source: Staged
    weights: Staged
    result: Staged
    threads: int
    resident: int
    shared_bytes: int
    grid: tuple[int, ...]
    """Filter blocks, near plane blocks, tiles along each axis, and far plane blocks."""


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    require(problem.kind != "grad_weight" and not problem.empty)
    require(all(params.real_size(a) == a.size for a in problem.axes) or not problem.transposed)
    record_passes(program, *with_two_axes(problem, operands), _launch)


class _Search:
    """Tries each shape of patch, block and staging against the card's cost model."""

    def __init__(self, step: Pass, card: Card) -> None:
        self.step, self.card, self.problem = step, card, step.problem
        problem, sums = step.problem, step.sums.itemsize
        self.planes, self.channels = prod(step.source.shape[:2]), step.source.shape[2]
        self.filters, self.extents = step.target.shape[2], step.target.shape[3:]
        self.outer_visits = prod(params.visits(problem)[:-2])
        tagged = 2 * max(sums, 4)
        self.state_words = (tagged if step.op == "argmax" else sums) // 4
        self.source = Access.of(step.source)
        if step.op in ("route", "spread"):  # These are worked on as they are staged.
            size = tagged if step.op == "route" else sums
            self.source = self.source._replace(itemsize=size, along_planes=1, along_x=1)
        elif params.real_size(problem.axes[-1]) % self.source.along_x and not problem.transposed:
            self.source = self.source._replace(along_x=1)
        written = [t for t in (step.result, step.winners if step.op == "argmax" else None) if t]
        self.result = Access.of(*written)
        self.result_size = max(problem.dtype.itemsize, *(t.dtype.itemsize for t in written))
        self.nbytes = step.nbytes

    def patches(self, planes: int) -> Iterator[_Patch]:
        y_axis, x_axis = self.problem.axes[-2:]
        transposed, weighted = self.problem.transposed, self.step.op == "convolve"
        up_y, up_x = (axis.stride if transposed else 1 for axis in (y_axis, x_axis))
        sums = self.step.sums.itemsize
        rows = powers_of_two(ceil_div(self.extents[-2], up_y), max(1, 4 // up_y))
        columns = powers_of_two(ceil_div(self.extents[-1], up_x), max(4, 16 // up_x))
        for ry, rx, filters in product(rows, columns, powers_of_two(self.filters, 8)):
            state = filters * ry * up_y * rx * up_x
            if state * self.state_words > _STATE_WORDS:
                continue
            word, copy = self.source.widths(planes, rx * x_axis.stride // up_x)
            y, lead_y = slide(y_axis, transposed, ry * up_y)
            x, lead_x = slide(x_axis, transposed, rx * up_x, copy.x)
            per_tap = state / up_x / up_y
            if not (chunk := _chunk(x, per_tap * _INSTRUCTIONS[self.step.op], sums)):
                continue
            terms = per_tap * x.taps * y.taps
            unrolled = terms * _INSTRUCTIONS[self.step.op] <= _UNROLLED_TERMS
            lines = (y.taps if y.outputs == 1 else y.window()) * ceil_div(x.taps, chunk)
            used = min(x.window(chunk), chunk * x.outputs)
            loads = lines * min(ceil_div(x.window(chunk), word), used)
            weight_loads = weighted * filters * y.taps * ceil_div(x.taps * sums, 16)
            weight_loads *= 1 if unrolled else ry
            conversions = lines * used * (self.source.itemsize != sums)
            loop = 0 if unrolled else lines * (4 + 5 * (y.outputs > 1) * y.outputs)
            live = used + weighted * min(64, chunk * (y.taps if unrolled and ry > 1 else 2))
            yield _Patch(
                y,
                x,
                (lead_y, lead_x),
                filters,
                chunk,
                unrolled,
                registers=32 + state * self.state_words + live * sums // 4,
                terms=terms,
                instructions=terms * _INSTRUCTIONS[self.step.op]
                + loads
                + weight_loads
                + conversions
                + loop,
                shared_words=loads * max(1, word * self.source.itemsize / 4)
                + weight_loads * (2 if planes < 8 else 4),
            )

    def tilings(self) -> Iterator[_Tiling]:
        ordered = self.problem.precision == "reproducible" and self.outer_visits > 1
        divisors = [n for n in range(1, 9) if self.channels % n == 0 and (n == 1 or not ordered)]
        for planes in powers_of_two(self.planes, 32):
            patches = [patch for patch in self.patches(planes) if patch.registers <= 232]
            # Only the more frugal patches can win, and this keeps the search to milliseconds.
            patches.sort(key=lambda patch: (patch.instructions + 40) / patch.terms)
            for patch, threads in product(patches[:10] + patches[10::3], (128, 256)):
                least = ceil_div(self.source.lanes(planes, patch.x.step), planes)
                rows = ceil_div(self.extents[-2], patch.y.outputs)
                columns = ceil_div(self.extents[-1], patch.x.outputs)
                most = threads // planes // least
                for groups in powers_of_two(ceil_div(self.filters, patch.filters), most)[-2:]:
                    for ty, tx in thread_grids(threads // planes // groups, rows, columns, least):
                        y, x = patch.y._replace(threads=ty), patch.x._replace(threads=tx)
                        for channels in reversed(divisors):
                            if tiling := self.tiling(patch, y, x, planes, channels, groups):
                                yield tiling
                                if tiling.resident > 1:
                                    break

    def tiling(
        self, patch: _Patch, y: Slide, x: Slide, planes: int, channels: int, groups: int
    ) -> _Tiling | None:
        card, sums, weighted = self.card, self.step.sums, self.step.op == "convolve"
        threads, filters = planes * y.threads * x.threads * groups, groups * patch.filters
        source = stage(self.source, Box(planes, channels, y.staged, x.staged), x.step, threads)
        word = (
            16 // sums.itemsize if patch.chunk == x.taps else gcd(16 // sums.itemsize, patch.chunk)
        )
        box = Box(planes, filters * channels, y.taps, x.taps) if weighted else Box(1, 1, 1, 1)
        weights = stage(Access(sums.itemsize), box, word, threads)
        result = stage(self.result, Box(planes, filters, y.tile, x.tile), x.outputs, threads)
        shared = max(source.nbytes + weights.nbytes, result.layout.cells * self.result_size + 16)
        if shared > card.shared_per_block:
            return None

        near = ceil_div(self.problem.groups, planes) if self.source.by_cell else 1
        tiles = (
            *self.extents[:-2],
            ceil_div(self.extents[-2], y.tile),
            ceil_div(self.extents[-1], x.tile),
        )
        grid = ceil_div(self.filters, filters), near, *tiles, ceil_div(self.planes, planes * near)
        rounds = self.channels // channels * self.outer_visits
        outputs = patch.filters * y.outputs * x.outputs
        staging = source.instructions * (2 if self.step.op in ("route", "spread") else 1)
        each_round = staging + weighted * weights.instructions + channels * patch.instructions
        instructions = 120 + rounds * each_round + 3 * outputs + result.instructions
        words = rounds * channels * patch.shared_words + outputs * self.result_size / 2
        clocks = max(
            threads * instructions / card.issue_rate,
            threads * rounds * channels * patch.terms / card.fma_rate(sums),
            threads * words / 32 + rounds * source.nbytes / 64,
            (rounds * (source.traffic + weighted * weights.traffic) + result.traffic)
            / L2_BYTES_PER_CLOCK,
        )
        resident = card.resident_blocks(threads, patch.registers, shared)
        seconds = card.seconds(
            blocks=prod(grid),
            threads=threads,
            resident=resident,
            clocks=clocks,
            waits=0.5 + rounds * source.waits,
            nbytes=self.nbytes,
        )
        return _Tiling(
            seconds, patch, y, x, source, weights, result, threads, resident, shared, grid
        )


def _chunk(x: Slide, cost_per_tap: float, itemsize: int) -> int:
    """The most taps to unroll along x, or 0. A chunk must move the window by whole threads."""
    unit = x.outputs * x.stride // gcd(x.outputs * x.stride, x.dilation)
    for taps in (x.taps, *range(min(x.taps, 32) // unit * unit, 0, -unit)):
        cells = min(x.window(taps), taps * x.outputs)
        fits = cells * itemsize <= _WINDOW_CELLS * 4 and x.window(taps) <= 4 * _WINDOW_CELLS
        if fits and taps * cost_per_tap <= _UNROLLED_TERMS:
            return taps
    return 0


def _launch(program: Program, step: Pass) -> None:
    search, problem = _Search(step, program.card), step.problem
    best = min(search.tilings(), key=lambda tiling: tiling.seconds, default=None)
    require(best)
    assert best
    program.launch(
        "tile",
        {
            **step.constants(),
            "Weight": step.weight.dtype if step.weight else step.sums,
            "Bias": step.bias.dtype if step.bias else problem.dtype,
            "Y": best.y,
            "X": best.x,
            "SOURCE": best.source.layout,
            "WEIGHTS": best.weights.layout,
            "RESULT": best.result.layout,
            "THREAD_FILTERS": best.patch.filters,
            "CHUNK": best.patch.chunk,
            "UNROLL_ROWS": best.patch.unrolled,
            "RESIDENT": program.card.promised_blocks(
                best.threads, best.patch.registers, best.resident
            ),
        },
        [step.source, step.weight, step.bias, step.result, step.winners],
        [
            params.convolution(problem, step.source, step.weight),
            params.pooling(problem, step.winners),
            params.epilogue(step.bias, problem.relu),
            params.strides(step.result, problem.rank),
            [search.planes, search.channels, search.filters],
            [Divisor(count) for count in (problem.groups, *best.grid[:-1])],
            [search.extents, search.outer_visits, best.patch.leads],
        ],
        blocks=prod(best.grid),
        threads=best.threads,
        shared_bytes=best.shared_bytes,
        seconds=best.seconds,
        contract=problem.precision != "reproducible",
    )
