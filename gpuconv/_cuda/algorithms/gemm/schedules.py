"""How a tiling of ``halo.cu`` covers one size, what that costs, and the menu of "auto"."""

from collections.abc import Callable
from functools import partial
from heapq import nsmallest
from itertools import chain
from math import ceil, prod
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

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

_SAMPLE_CELLS = [2 ** (17 + n / 4) for n in range(48)]
"""The sizes of the results for which a menu is chosen. The last wave of blocks makes a tiling's
time jump from one size to the next, so it takes many."""
_FAMILY = 4
"""Neighbouring samples that share one search for a box."""
_FAMILY_BATCHES = 1, 2, 1, 12, 1, 32, 64, 8, 32, 96, 16, 4
_LEAST_AREA = 50
_SHORTLIST = 5
"""Of the tilings that are likeliest for every other family, so many have their boxes searched."""

Entry = tuple[Tiling, range]
"""One kernel of a menu: a tiling, and its `fills`."""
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
    return [box._replace(blocks=ceil_div(prod(_stacked(extents, tiling.tile.stack)), box.stretch))]


class Sized(NamedTuple):
    """A layer at one size, on one card."""

    layer: Layer
    extents: Shape
    """``(samples, *outputs)``."""
    bundles: int
    card: Card


def _blocks(sized: Sized, tiling: Tiling, box: Box) -> int:
    """Of one split."""
    return box.blocks * sized.bundles * ceil_div(sized.layer.columns, tiling.tile.columns)


def _schedule(sized: Sized, tiling: Tiling, box: Box, waves: int) -> Schedule | None:
    """None if so many `waves` call for no split."""
    (layer, extents, bundles, card), tile = sized, tiling.tile
    blocks, slabs = _blocks(sized, tiling, box), ceil_div(layer.planes, tile.planes)
    fewest = split_k.fewest_splits(layer.sums, slabs, tile.planes * layer.chunk * layer.taps)
    length = ceil_div(slabs, max(fewest, waves * card.multiprocessors // blocks))
    splits = ceil_div(slabs, length)
    if waves > 0 and splits == 1:
        return None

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
        options = filter(None, (_schedule(sized, tiling, box, waves) for box in found))
        if best := min(options, key=attrgetter("total"), default=None):
            by_splits.setdefault(best.splits, best)
    return list(by_splits.values())


def _families(layer: Layer, bundles: int, card: Card) -> list[list[Sized]]:
    """The samples. The more filters a layer has, the smaller its images usually are."""
    rank, families = len(layer.slides), []
    for n, batch in enumerate(_FAMILY_BATCHES):
        outputs = [cells / (bundles * layer.columns) for cells in _SAMPLE_CELLS[n * _FAMILY :]]
        side = round(max(_LEAST_AREA, outputs[0] / batch) ** (1 / rank))
        batch = ceil(outputs[0] / side**rank)
        lengths = (round(side * count / outputs[0]) for count in outputs[:_FAMILY])
        extents = ((batch, length, *[side] * (rank - 1)) for length in lengths)
        families.append([Sized(layer, one, bundles, card) for one in extents])
    return families


def _shortlist(samples: list[Sized]) -> list[Tiling]:
    def rough_seconds(sized: Sized, tiling: Tiling) -> float:
        return min(one.total for one in schedules(sized, tiling, EITHER, _rough_boxes))

    every = tilings(samples[0].layer, samples[0].card)
    likely = (nsmallest(_SHORTLIST, every, partial(rough_seconds, one)) for one in samples)
    return list(dict.fromkeys(chain(*likely)))


def _family_schedules(family: list[Sized], tiling: Tiling) -> list[list[Schedule]]:
    """For each sample, with the box that is best for the first."""
    box = schedules(family[0], tiling, UNSPLIT)[0].box

    def scaled(_: Layer, __: Tiling, extents: Shape) -> list[Box]:
        return [box._replace(blocks=ceil_div(box.blocks * prod(extents), prod(family[0].extents)))]

    return [schedules(sized, tiling, EITHER, scaled) for sized in family]


def _best_together(seconds: dict[Entry, list[float]], count: int) -> tuple[float, list[Entry]]:
    """So many entries whose least times have the least product, after the logarithm of that.

    Each in turn is chosen again, as the best company for the others.
    """
    entries, logs = list(seconds), np.log(list(seconds.values()))
    chosen: list[int] = []
    for _ in range(3 * count):
        others = chosen[1:] if len(chosen) == count else chosen
        scores = np.minimum(logs, logs[others].min(axis=0, initial=np.inf)).sum(axis=1)
        chosen = [*others, int(scores.argmin())]
    return scores.min(), [entries[n] for n in sorted(set(chosen))]


@caches.cached
def menu(layer: Layer, bundles: int, card: Card, kernels: int) -> list[Entry]:
    """Those that serve all sizes best together. The sum of any splits is one of the `kernels`."""
    families, seconds = _families(layer, bundles, card), {}
    must_split = False
    for tiling in _shortlist([family[-1] for family in families[::2]]):
        found = [some for family in families for some in _family_schedules(family, tiling)]
        must_split |= found[0][0].splits > 1
        for fills in [EITHER] if layer.writes_sums else [UNSPLIT, SPLIT]:
            totals = ([one.total for one in some if one.waves in fills] for some in found)
            seconds[tiling, fills] = [min(some, default=np.inf) for some in totals]

    menus = [_best_together(seconds, kernels - 1)]
    if not (layer.writes_sums or must_split):
        unsplit = {entry: times for entry, times in seconds.items() if entry[1] == UNSPLIT}
        menus.append(_best_together(unsplit, kernels))
    return min(menus, key=itemgetter(0))[1]
