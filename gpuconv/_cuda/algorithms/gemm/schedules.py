"""How a tiling of ``halo.cu`` covers one size, what that costs, and the menu of "auto"."""

from collections.abc import Callable
from heapq import nsmallest
from itertools import combinations_with_replacement
from math import prod
from operator import attrgetter
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Shape
from gpuconv._cuda.algorithms import split_k
from gpuconv._cuda.model import Card

from .boxes import Box, boxes
from .costs import launch_seconds
from .halo_work import block_work
from .layers import Layer
from .tilings import THREADS, Tiling, ideal_box, tilings

UNSPLIT, SPLIT, EITHER = range(1), range(1, 4), range(4)
"""The waves of blocks that splits are meant to make. A long sum is split even for none."""
_SMALL = (700, 50), (1450, 1450), (3100, 800)
_LARGE = (1 << 18, 700), (1 << 18, 1850), (1 << 20, 3100), (1 << 20, 21000)
"""The outputs for which the menu's tilings are chosen, in all and of a sample. They suit no tile,
so that a tiling with little slack pays for it."""
_SHORTLIST = 5
"""Tilings whose boxes are searched for the menu."""

_FindBoxes = Callable[[Layer, Tiling, Shape], list[Box]]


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


def _stacked(extents: Shape, stack: int) -> Shape:
    return (*extents[:-2], ceil_div(extents[-2], stack), extents[-1])


def likely_boxes(layer: Layer, tiling: Tiling, extents: Shape) -> list[Box]:
    """For `extents` of ``(samples, *outputs)``."""
    rows, stack = tiling.tile.rows, tiling.tile.stack
    slides, stacks = layer.stacked(stack), _stacked(extents, stack)
    return boxes(slides, layer.fold, stacks, tiling.room, layer.site_cost(rows))


def _rough_boxes(layer: Layer, tiling: Tiling, extents: Shape) -> list[Box]:
    """The ideal one, as if it left no edges."""
    box = ideal_box(layer, tiling.tile.rows, tiling.tile.stack)
    return [box._replace(count=ceil_div(prod(_stacked(extents, tiling.tile.stack)), box.stretch))]


class Sized(NamedTuple):
    """A layer at one size, on one card."""

    layer: Layer
    extents: Shape
    """``(samples, *outputs)``."""
    bundles: int
    card: Card


def _schedule(sized: Sized, tiling: Tiling, box: Box, waves: int) -> Schedule:
    (layer, extents, bundles, card), tile = sized, tiling.tile
    blocks = box.count * bundles * ceil_div(layer.columns, tile.columns)
    slabs = ceil_div(layer.planes, tile.planes)
    fewest = split_k.fewest_splits(layer.sums, slabs, tile.planes * layer.chunk * layer.taps)
    length = ceil_div(slabs, max(fewest, waves * card.multiprocessors // blocks))
    splits = ceil_div(slabs, length)

    outputs = prod(extents) * bundles
    cells = outputs * layer.columns
    read = outputs * layer.channels * prod(min(s.stride, s.taps * layer.fold) for s in layer.slides)
    written = splits * layer.sums.itemsize if splits > 1 else layer.result_bytes
    shared = tiling.split_shared_bytes if splits > 1 else tiling.shared_bytes
    seconds = launch_seconds(
        card,
        block_work(layer, tiling, box, length, extents[-1]),
        blocks=blocks * splits,
        resident=card.resident_blocks(THREADS, tiling.registers, shared),
        nbytes=read * layer.source_bytes + cells * written,
    )
    summing = split_k.sum_seconds(card, cells, splits, layer.sums, False) if splits > 1 else 0
    return Schedule(seconds, summing, tiling, box, splits, length, waves)


def schedules(
    sized: Sized, tiling: Tiling, fills: range, find_boxes: _FindBoxes = likely_boxes
) -> list[Schedule]:
    """The best for each different split that `fills` asks for."""
    found, by_splits = find_boxes(sized.layer, tiling, sized.extents), dict[int, Schedule]()
    for waves in fills:
        best = min((_schedule(sized, tiling, box, waves) for box in found), key=attrgetter("total"))
        if waves > 0 and best.splits == 1:
            continue
        by_splits.setdefault(best.splits, best)
    return list(by_splits.values())


def _extents(rank: int, outputs: int, area: int) -> Shape:
    """The volumes of a large batch hold more outputs than its images do."""
    cells = 8 * area if rank > 2 and outputs > 8 * area else area
    image = (round(cells ** (1 / rank)),) * rank
    return max(1, outputs // prod(image)), *image


@caches.cached
def menu(layer: Layer, bundles: int, card: Card) -> dict[Tiling, range]:
    """Two tilings for large sizes, one for small sizes, and one that is split, with their `fills`.

    With the kernels that pack the weight and add the splits, that makes six.
    """

    def best(count: int, samples: tuple[tuple[int, int], ...], fills: range) -> tuple[Tiling, ...]:
        """Those that serve the samples best together."""
        sizes = [Sized(layer, _extents(len(layer.slides), *one), bundles, card) for one in samples]

        def seconds(tiling: Tiling, find_boxes: _FindBoxes) -> list[float]:
            found = (schedules(sized, tiling, fills, find_boxes) for sized in sizes)
            return [min(schedule.total for schedule in some) for some in found]

        every = tilings(layer, card)
        likely = nsmallest(_SHORTLIST * count, every, lambda one: prod(seconds(one, _rough_boxes)))
        times = {tiling: seconds(tiling, likely_boxes) for tiling in likely}
        return min(
            combinations_with_replacement(likely, count),
            key=lambda some: prod(map(min, zip(*map(times.__getitem__, some), strict=True))),
        )

    unsplit, (split,) = best(2, _LARGE, UNSPLIT) + best(1, _SMALL, UNSPLIT), best(1, _SMALL, EITHER)
    return dict.fromkeys(unsplit, UNSPLIT) | {split: EITHER if split in unsplit else SPLIT}
