"""The shapes that a strip may have for a layer, what each costs, and the menu among them."""

from itertools import product
from math import prod
from typing import NamedTuple

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Shape
from gpuconv._cuda.algorithms.slide import Slide, powers_of_two
from gpuconv._cuda.model import L2_BYTES_PER_CLOCK, MENU_TRAFFIC, STRIP, Card, overlapped

THREADS = 128

# Limits that keep a thread in its registers and a compilation under a second.
_STATE_WORDS = 64
_WEIGHT_WORDS = 54
_INSTRUCTIONS = 3000
_WINDOW_CELLS = 40
_WINDOW_ROWS = 96
_CROWDED = {False: 250, True: 170}
"""Live words, without and with a padding mode, from which ptxas spills at three blocks."""


class Layer(NamedTuple):
    """All that a strip's shape depends on. Nothing here changes with the size of the array."""

    card: Card
    op: str
    """As in ``combine.cuh``."""
    slides: tuple[Slide, Slide, Slide]
    """Along z, y and x, with one output for each stride phase."""
    mapped: bool
    """Whether padding stands for real cells."""
    sums: DType
    source_size: int
    result_size: int
    adjacent_groups: int
    """How many groups lie side by side in memory."""
    widest: int
    """The most of them that one aligned access can take."""


class Strip(NamedTuple):
    """What one thread does."""

    slides: tuple[Slide, ...]
    groups: int
    registers: int
    resident: int
    """The blocks that the launch bound promises a multiprocessor."""
    instructions: float
    waits: float
    cache_clocks: float
    """Of L1, for a warp."""
    traffic: float
    """Bytes to and from L2."""

    @property
    def label(self) -> str:
        return f"thread={self.groups}x{'x'.join(str(slide.outputs) for slide in self.slides)}"

    def counts(self, extents: Shape) -> list[int]:
        """Strips along each axis."""
        slides = self.slides[-len(extents) :]
        return [ceil_div(n, slide.outputs) for n, slide in zip(extents, slides, strict=True)]

    def seconds(self, card: Card, blocks: int, nbytes: float) -> float:
        issue = THREADS * self.instructions / card.issue_rate
        cache, traffic = THREADS / 32 * self.cache_clocks, THREADS * self.traffic
        return card.seconds(
            blocks=blocks,
            threads=THREADS,
            resident=max(self.resident, card.resident_blocks(THREADS, self.registers, 0)),
            clocks=overlapped(issue, cache, traffic / L2_BYTES_PER_CLOCK),
            waits=self.waits,
            nbytes=nbytes,
        )


def _cells_read(slide: Slide) -> int:
    places = (
        output * slide.stride + tap * slide.dilation
        for output in range(slide.outputs)
        for tap in range(slide.taps)
    )
    return len({place for place in places if place % slide.up == 0})


def _strip(layer: Layer, slides: tuple[Slide, ...], groups: int) -> Strip | None:
    op, (z, y, x), words = layer.op, slides, max(1, layer.sums.itemsize // 4)
    outputs, taps = prod(s.outputs for s in slides), prod(s.taps for s in slides)
    states = outputs * groups * words * (2 if op == "argmax" else 1)
    weights = taps * groups * words if op == "convolve" else 0
    if states > _STATE_WORDS or weights > _WEIGHT_WORDS:
        return None
    if x.window() > _WINDOW_CELLS or z.window() * y.window() > _WINDOW_ROWS:
        return None

    depth, height, width = map(_cells_read, slides)
    rows, lane_words = depth * height, ceil_div(groups * layer.source_size, 4)
    loads, terms = rows * width * (2 if op == "route" else 1), outputs * taps / (z.up * y.up * x.up)
    if op in ("max", "argmax", "mean"):  # Rows first.
        terms = rows * x.outputs * (x.taps - 1) + outputs * z.taps * y.taps
    converting = groups * (layer.source_size < layer.sums.itemsize)
    instructions = (
        STRIP.setup
        + rows * (STRIP.row + STRIP.mapping * layer.mapped)
        + loads * (STRIP.load + converting + STRIP.share * groups * (op == "spread"))
        + terms * groups * max(STRIP.terms[op], 128 / layer.card.fma_rate(layer.sums))
        + outputs * (STRIP.store + groups * STRIP.result)
        + (taps + weights if op == "convolve" else 0)
    )
    pending = loads * lane_words
    registers = 32 + states + weights + pending  # ptxas issues as many loads at once as it can.
    if instructions > _INSTRUCTIONS:
        return None

    # Lanes are a strip apart, unless groups run between them. A store then fills part of a sector.
    def spread(size: int, step: int) -> tuple[float, float]:
        """For one access of a warp, L1's clocks and the sectors' bytes for each that is used."""
        run = layer.adjacent_groups * size
        waste = min(step, max(1, 32 / run))
        return max(1, groups * size * (step if run < 32 else 1) / 4), waste

    reading, _ = spread(layer.source_size, x.step)
    writing, waste = spread(layer.result_size, x.outputs)
    columns = x.step if layer.adjacent_groups == 1 else (x.step + width) / 2
    read, written = rows * columns * layer.source_size, outputs * layer.result_size * waste
    return Strip(
        slides,
        groups,
        registers,
        resident=3 if registers <= _CROWDED[layer.mapped] else 2,
        instructions=instructions,
        waits=1 + max(1, pending / STRIP.loads_in_flight),
        cache_clocks=loads * reading + outputs * writing + weights + groups * read / 4,
        traffic=groups * (read + written),
    )


@cached
def strips(layer: Layer) -> tuple[Strip, ...]:
    """Every shape that fits."""
    z, y, x = layer.slides
    counts = (
        powers_of_two(16, 16 if z.taps > 1 else 1),
        (1, 2, 4, 7, 8, 12, 16),
        powers_of_two(16, 16 if layer.adjacent_groups > 1 else 4),
    )
    found = (
        _strip(
            layer,
            (
                z._replace(outputs=nz * z.up),
                y._replace(outputs=ny * y.up),
                x._replace(outputs=nx * x.up),
            ),
            groups,
        )
        for nz, ny, nx, groups in product(*counts, powers_of_two(layer.widest, 8))
    )
    return tuple(filter(None, found))


@cached
def menu(layer: Layer, typical: tuple[Shape, ...]) -> tuple[Strip, ...]:
    """The best shape for many planes of each typical extent."""

    def seconds(strip: Strip, extents: Shape) -> float:
        planes = (1 << 26) // prod(extents)
        blocks = planes * prod(strip.counts(extents)) // strip.groups // THREADS
        ups = prod(slide.stride / slide.up for slide in layer.slides)
        nbytes = planes * prod(extents) * (layer.source_size * ups + layer.result_size)
        return strip.seconds(layer.card, blocks, nbytes * MENU_TRAFFIC)

    fitting = strips(layer)
    best = (
        min(fitting, key=lambda strip: seconds(strip, extents)) for extents in typical if fitting
    )
    return tuple(dict.fromkeys(best))
