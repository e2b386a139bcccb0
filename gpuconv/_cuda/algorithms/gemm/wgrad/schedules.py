"""How a tiling of ``wgrad.cu`` covers one size, what that costs, and the menu of "auto"."""

from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.dtypes import FLOAT32
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._cuda.algorithms import split_k
from gpuconv._cuda.algorithms.gemm.costs import Work, launch_seconds
from gpuconv._cuda.model import Card, overlapped

from .tilings import Layer, Shape, Source, Staging, Tiling, tilings

_SMALL, _LARGE = (1 << 14, 200), (1 << 19, 5000)
"""The terms for which the menu's tilings are chosen, in all and of a sample."""
_CANDIDATES = 16
"""Tilings that are worth a schedule."""
_TIMED = 4
"""Tilings that are worth timing, for each of those sizes."""


class Image(NamedTuple):
    """The terms as one wide image, whose lines lie end to end."""

    height: int
    lines: int
    line: int

    @classmethod
    def of(cls, samples: int, outputs: tuple[int, ...]) -> "Image":
        return cls(outputs[-2], samples * prod(outputs[:-2]), outputs[-1])

    @property
    def width(self) -> int:
        return self.lines * self.line


class Box(NamedTuple):
    height: int
    width: int
    places: int
    """Across its halo."""
    count: int  # type: ignore[assignment]


class Schedule(NamedTuple):
    seconds: float
    sum_seconds: float
    tiling: Tiling
    box: Box
    splits: int

    @property
    def total(self) -> float:
        return self.seconds + self.sum_seconds


def _boxes(layer: Layer, tiling: Tiling, image: Image) -> Iterator[Box]:
    """For each of some widths, the tallest that shared memory holds."""
    y, x = tiling.shape.y, tiling.shape.x
    most = min(tiling.gradient.positions // layer.depth, ceil_div(image.width, layer.depth))
    for steps in sorted({ceil_div(most, n) for n in range(1, most + 1)}):
        width = steps * layer.depth
        crossings = (image.line - gcd(width, image.line) + width - 1) // image.line
        # Each line reaches beyond its last term, and so do the zeros that stand for no term.
        places = width + (min(crossings + 1, image.lines) + 1) * x.reach
        tallest = tiling.input.positions // (places * x.phases * y.phases) - y.reach
        tallest = min(tallest, tiling.gradient.positions // width)
        if tallest > 0:
            down = ceil_div(image.height, tallest)
            count = down * ceil_div(image.width, width)
            yield Box(ceil_div(image.height, down), width, places, count)


def tap_blocks(layer: Layer, shape: Shape) -> list[int]:
    own = *[1] * (len(layer.slides) - 2), shape.y.count, shape.x.count
    return [ceil_div(slide.taps, count) for slide, count in zip(layer.slides, own, strict=True)]


def blocks_of_a_split(layer: Layer, shape: Shape) -> int:
    channels = ceil_div(layer.input.channels, shape.channels)
    filters = ceil_div(layer.gradient.channels, shape.filters)
    return layer.groups * channels * filters * prod(tap_blocks(layer, shape))


def schedule(layer: Layer, tiling: Tiling, image: Image, card: Card) -> Schedule | None:
    """The quickest, if any box fits. Its splits fill whole waves of blocks."""
    blocks, resident = blocks_of_a_split(layer, tiling.shape), tiling.occupancy.resident
    channels, filters = layer.input.channels, layer.gradient.channels
    cells = layer.groups * channels * filters * prod(slide.taps for slide in layer.slides)
    spread = prod(min(slide.stride, slide.taps) for slide in layer.slides)
    term_bytes = spread * channels * layer.input.itemsize + filters * layer.gradient.itemsize
    read = layer.groups * image.height * image.width * term_bytes
    wave = card.multiprocessors * resident

    def options(box: Box) -> Iterator[Schedule]:
        fewest = split_k.fewest_splits(FLOAT32, box.count, box.height * box.width)
        least, work = round_up(fewest * blocks, wave), _box_work(layer, tiling, image, box)
        totals = card.multiprocessors, least, least + wave
        for boxes in sorted({ceil_div(box.count, max(fewest, n // blocks)) for n in totals}):
            splits = ceil_div(box.count, boxes)
            seconds = launch_seconds(
                card,
                _block_work(work, boxes, tiling.shape.sums),
                blocks=blocks * splits,
                resident=resident,
                nbytes=read + FLOAT32.itemsize * cells * splits,
            )
            summing = split_k.sum_seconds(card, cells, splits, FLOAT32, False)
            yield Schedule(seconds, summing, tiling, box, splits)

    every = (one for box in _boxes(layer, tiling, image) for one in options(box))
    return min(every, key=lambda one: one.total, default=None)


class _StagingWork(NamedTuple):
    """What it takes to stage one source's halo."""

    instructions: float
    wavefronts: float
    read: float
    waits: float


def _staging_work(
    layer: Layer, source: Source, staging: Staging, positions: float, run: int, warps: int
) -> _StagingWork:
    """So many positions, of which a `run` are adjacent in a channels-first source."""
    chunk, channels = layer.core.chunk, min(staging.channels, source.channels)
    planes = staging.channels // chunk
    chunks, tabulating = positions * planes / 32, positions / 32 * 40
    # A run wastes a part of a sector.
    waste = (8 if source.vectors else 30) / (channels if layer.channels_last else run)
    read = positions * channels * (source.itemsize + waste)
    if source.copied:
        return _StagingWork(tabulating + 10 * chunks, 9 * chunks + read / 128, read, 0.5)
    loads = 1 if source.vectors else chunk
    converting = chunk * (15 if layer.core.tf32x3 else 1.5)
    instructions = tabulating + chunks * (3 * loads + converting + 12 / staging.piece_planes)
    # A warp's load that spans two runs meets itself in some banks.
    conflicts = 0.1 if layer.channels_last else min(1, 6 * source.itemsize / run)
    loading = 5 if source.vectors else chunk * (1 + conflicts)
    wavefronts = 4 * layer.parts + 1 / staging.piece_planes + loading
    batches = ceil_div(int(positions), 32 * staging.pieces) * planes // staging.piece_planes
    return _StagingWork(
        instructions, chunks * wavefronts + read / 128, read, ceil_div(batches, warps)
    )


def _box_work(layer: Layer, tiling: Tiling, image: Image, box: Box) -> Work:
    """With the instruction counts of the compiled kernel."""
    (_, _, y, x, m, n), warps, core = tiling.shape, tiling.occupancy.warps, layer.core
    height, run = image.height / ceil_div(image.height, box.height), min(box.width, image.line)
    positions = (height + y.reach) * y.phases * box.places * x.phases
    both = (
        _staging_work(layer, layer.input, tiling.input, positions, run * x.phases, warps),
        _staging_work(layer, layer.gradient, tiling.gradient, height * box.width, run, warps),
    )
    staged = _StagingWork(*map(sum, zip(*both, strict=True)))

    # One warp's walk down the box. Terms on both sides of a line's end meet in some banks.
    walks, crossing = box.width // layer.depth * warps, min(1, (core.chunk - 1) / image.line)
    strands = n * (height * y.fresh + y.count - y.fresh)
    reads = layer.parts * (4 * m * height + 2 * strands * (1 + crossing * (x.reach > 0)))
    products = height * m * n * y.count * (7 if core.tf32x3 else 1)
    return Work(
        threads=32 * warps,
        multiplying=core.clocks(height * box.width * tiling.shape.sums),
        looping=walks * (products + reads * (0.7 if core.chunk == 8 else 1.2) + 60),
        other=staged.instructions + 100 * warps,
        wavefronts=walks * reads + staged.wavefronts,
        read=staged.read,
        written=0,
        waits=staged.waits,
        barriers=2,
    )


def _block_work(box: Work, boxes: int, sums: int) -> Work:
    threads, *counts = box
    work = Work(threads, *(boxes * count for count in counts))
    return work._replace(
        other=work.other + sums / 8,
        wavefronts=work.wavefronts + sums / 16,
        written=sums * FLOAT32.itemsize,
    )


def _rough_clocks(layer: Layer, tiling: Tiling) -> float:
    """For each term: of the tensor cores, and of shared memory to stage and to read its cells."""
    filters, channels, y, _, m, n = shape = tiling.shape
    spread = tiling.input.positions / tiling.gradient.positions
    staging = (filters + spread * channels) * layer.parts / 12
    reading = tiling.occupancy.warps * layer.parts * (4 * m + 2 * n * y.fresh) / layer.depth
    clocks = overlapped(layer.core.clocks(shape.sums), staging + reading)
    return blocks_of_a_split(layer, shape) * clocks


@caches.cached
def ranked(layer: Layer, card: Card) -> list[list[Tiling]]:
    """The best tilings for large sizes, and those for small ones. The first of each is the menu."""
    candidates = sorted(tilings(layer, card), key=partial(_rough_clocks, layer))[:_CANDIDATES]
    rank, signal = len(layer.slides), layer.slides[-2].taps == 1 < layer.slides[-1].taps

    def best(terms: int, area: int) -> list[Tiling]:
        plane = (1, area) if signal else (round(area ** (1 / rank)),) * rank
        image = Image.of(terms // prod(plane), plane)
        found = filter(None, (schedule(layer, tiling, image, card) for tiling in candidates))
        return [one.tiling for one in sorted(found, key=lambda one: one.total)[:_TIMED]]

    return [best(*_LARGE), best(*_SMALL)]
