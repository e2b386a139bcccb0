"""How a tiling of ``halo.cu`` covers one size, what that costs, and the menu of "auto"."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Shape
from gpuconv._cuda.algorithms import split_k
from gpuconv._cuda.model import Card

from .boxes import Box, best_box
from .costs import Work, launch_seconds
from .layers import Layer
from .tilings import THREADS, Tiling, tilings

_SMALL, _LARGE = (1600, (50, 1300)), (1 << 20, (1300, 21000))
"""The outputs for which the menu's tilings are chosen, in all and of a sample. They fit no box
well, so that a tiling with little slack pays for it."""


class Schedule(NamedTuple):
    seconds: float
    sum_seconds: float
    """Of the second pass, if there are several splits."""
    tiling: Tiling
    box: Box
    splits: int
    split_slabs: int
    waves: int
    """Of blocks, that the splits are meant to make."""

    @property
    def total(self) -> float:
        return self.seconds + self.sum_seconds


def schedules(
    layer: Layer, tiling: Tiling, extents: Shape, bundles: int, card: Card, may_split: bool
) -> Iterator[Schedule]:
    """For `extents` of ``(samples, *outputs)``. Long sums are split even without `may_split`."""
    box = best_box(
        layer.slides, extents, tiling.rows, tiling.positions, layer.position_cost(tiling.columns)
    )
    blocks = box.count * bundles * ceil_div(layer.columns, tiling.columns)
    slabs = ceil_div(layer.planes, tiling.planes)
    fewest = split_k.fewest_splits(layer.sums, slabs, tiling.planes * layer.chunk * layer.taps)
    lengths: dict[int, int] = {}
    for waves in range(4 if may_split else 1):
        count = max(fewest, waves * card.multiprocessors // blocks)
        lengths.setdefault(ceil_div(slabs, count), waves)
    outputs = prod(extents) * bundles
    cells = outputs * layer.columns
    read = outputs * layer.channels * prod(min(s.stride, s.taps * layer.fold) for s in layer.slides)
    for length, waves in lengths.items():
        splits = ceil_div(slabs, length)
        written = splits * layer.sums.itemsize if splits > 1 else layer.result_bytes
        shared = tiling.split_shared_bytes if splits > 1 else tiling.shared_bytes
        seconds = launch_seconds(
            card,
            _work(layer, tiling, box, length, card),
            blocks=blocks * splits,
            resident=card.resident_blocks(THREADS, tiling.registers, shared),
            nbytes=read * layer.source_bytes + cells * written,
        )
        summing = split_k.sum_seconds(card, cells, splits, layer.sums, False) if splits > 1 else 0
        yield Schedule(seconds, summing, tiling, box, splits, length, waves)


def _work(layer: Layer, tiling: Tiling, box: Box, slabs: int, card: Card) -> Work:
    """A block's, with the instruction counts of the compiled kernel."""
    warps, core, width = THREADS // 32, layer.core, box.shape[-1]
    m, n = tiling.rows // warps // 16, tiling.columns // 8
    rounds = slabs * tiling.rounds
    steps, products = rounds * tiling.steps, tiling.rows * tiling.columns * 2 * layer.chunk

    # One step of all warps.
    wavefronts: float
    if core.name == "fma":
        loads = 4 * (m + n) * layer.parts
        issued, wavefronts = products / 32 + warps * (loads + 8 * m), 2 * warps * loads
    else:
        loads = (m + ceil_div(n, 2)) * layer.parts
        each = 7 if core.tf32x3 else 4 if layer.parts > 1 else 1
        straddling = (width % 8 > 0) * min(1, 7 / width) * m * layer.parts
        issued, wavefronts = (
            warps * (each * m * n + loads + m + 2),
            4 * warps * (loads + straddling),
        )
    if core.name == "wgmma":  # One instruction does eight tiles, and reads their columns itself.
        issued, wavefronts = warps * m * (n / 8 + 2), 4 * warps * (m + straddling) + 2 * m * n
    weights = 32 * layer.parts * tiling.columns

    # One slab.
    chunks, stride = box.positions * tiling.planes, layer.slides[-1].stride
    loads = 1 if layer.vectors else layer.chunk
    run = tiling.planes * layer.chunk if layer.channels_last else width * stride
    read = chunks * layer.chunk * layer.source_bytes * (1 + 24 / (run * layer.source_bytes))
    staging = chunks / 32 * (12 + 4 * loads + layer.chunk * (15 if core.tf32x3 else 2))
    gathering = chunks / 32 * (4 * layer.parts + 1 + loads * min(stride, 4)) + read / 128
    batches = ceil_div(box.positions, tiling.passes * THREADS)

    cells = tiling.rows * tiling.columns
    run = width * layer.interleave or tiling.columns
    written = cells * layer.result_bytes * (1 + 24 / (run * layer.result_bytes))
    tables = (tiling.positions + tiling.rows) / 32 * (15 + 15 * len(layer.slides))
    ending = cells / 32 * (6 if layer.channels_last else 10)
    return Work(
        threads=THREADS,
        multiplying=core.clocks(steps * products),
        looping=steps * issued + rounds * warps * 30,
        other=tables + slabs * staging + ending + 100 * warps,
        wavefronts=steps * (wavefronts + weights / 64)
        + slabs * gathering
        + cells / 32 * (3.5 if layer.channels_last else 4.3),
        read=steps * weights + slabs * read,
        written=written,
        waits=1 + slabs * batches,
        barriers=rounds,
    )


@caches.cached
def menu(layer: Layer, bundles: int, card: Card) -> tuple[Tiling, Tiling]:
    """The tiling for large sizes, and the one for small sizes, which alone may be split."""

    def best(outputs: int, areas: tuple[int, int], may_split: bool) -> Tiling:
        rank = len(layer.slides)
        planes = {(round(area ** (1 / rank)),) * rank for area in areas}
        sizes = [(max(1, outputs // prod(plane)), *plane) for plane in planes]

        def seconds(tiling: Tiling) -> float:
            found = (schedules(layer, tiling, size, bundles, card, may_split) for size in sizes)
            return sum(min(schedule.total for schedule in some) for some in found)

        return min(tilings(layer, card), key=seconds)

    return best(*_LARGE, False), best(*_SMALL, True)
