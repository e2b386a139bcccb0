"""A pass at a time, on regions of the array that are small enough for their temporaries.

Each pass computes only the cells that the later ones read for the region. So no halo is computed
twice along an axis that only the first pass slides along, and a Gaussian goes slab by slab.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

import numpy as np

from gpuconv._core.chain.arithmetic import Branch, TypedFilter
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, box, cut, relative, slices
from gpuconv._core.passes import Halo, halos
from gpuconv._core.patches import wrapped
from gpuconv._core.problem import Shape

from .sweeps import MEMORY_SECONDS_PER_BYTE, Strategy, halved, middle_block, sweep


class _Cut(NamedTuple):
    """What it takes to cut an array into regions of these extents."""

    extents: Shape
    nbytes: int
    """Of the temporaries that are alive at once."""
    cells: int
    """Read or written by all passes over all regions."""


def by_regions(filter: TypedFilter, shape: Shape, order: Shape, room: int) -> Strategy:
    """A strategy whose temporaries fit in `room` bytes, unless a window alone is too large."""
    chosen = _best_cut(filter, shape, order, room)
    combination = filter._replace(branches=tuple(Branch(b.result, ()) for b in filter.branches))

    def combine(region: Block) -> Strategy:
        extents = _extents(region)
        return sweep(combination, extents, order, box(extents))

    def run(sources: Sequence[Array], out: Array) -> None:
        for region in cut(box(shape), chosen.extents):
            result_of = partial(_result, filter, order, region)
            combine(region).run(list(map(result_of, filter.branches, sources)), out[slices(region)])

    middle = middle_block(shape, chosen.extents)
    steps = [combine(middle)]
    for branch in filter.branches:
        steps += _sweeps(filter, branch, _blocks(branch, middle, shape), order)
    fresh_pages = chosen.nbytes * MEMORY_SECONDS_PER_BYTE
    regions = prod(map(ceil_div, shape, chosen.extents))
    seconds = regions * (fresh_pages + sum(step.seconds for step in steps))
    return Strategy(seconds, run, len(steps), chosen.nbytes + max(step.nbytes for step in steps))


def _result(filter: TypedFilter, order: Shape, region: Block, branch: Branch, x: Array) -> Array:
    """One branch's cells in a region."""
    blocks = _blocks(branch, region, x.shape)
    cells = wrapped(x, blocks[0])
    sweeps = _sweeps(filter, branch, blocks, order)
    for step, block, its_sweep in zip(branch.passes, blocks[1:], sweeps, strict=True):
        result = np.empty_like(cells, step.result.dtype, shape=_extents(block))
        its_sweep.run([cells], result)
        cells = result
    return cells


def _sweeps(
    filter: TypedFilter, branch: Branch, blocks: list[Block], order: Shape
) -> list[Strategy]:
    """One for each pass. It takes its block for a whole array, and fills the next block."""
    found = []
    for read, written in pairwise(blocks):
        first, branch = branch.split(1)
        found.append(sweep(filter.only(first), _extents(read), order, relative(written, read)))
    return found


def _blocks(branch: Branch, region: Block, shape: Shape) -> list[Block]:
    """The positions that each pass reads, and then the region itself."""
    windows = [step.window for step in branch.passes]
    return [
        tuple(map(_with_halo, region, halos([windows[first:]], len(shape)), shape))
        for first in range(len(windows) + 1)
    ]


def _with_halo(cells: range, halo: Halo, size: int) -> range:
    """It passes the ends only where part of an axis wraps."""
    start, stop = cells.start - halo.cells, cells.stop + halo.cells
    if "circular" in halo.modes and len(cells) < size:
        return range(start, stop)
    return range(max(start, 0), min(stop, size))


def _extents(block: Block) -> Shape:
    return tuple(map(len, block))


def _cut_into(filter: TypedFilter, shape: Shape, extents: Shape) -> _Cut:
    """From a region in the middle, whose halo is the largest."""
    finished = peak = cells = 0
    for branch in filter.branches:
        counts = [prod(_extents(b)) for b in _blocks(branch, middle_block(shape, extents), shape)]
        wraps = any(step.window.mode == "circular" for step in branch.passes)
        source = counts[0] * branch.source.dtype.itemsize if wraps else 0  # Or else it is a view.
        for step, count in zip(branch.passes, counts[1:], strict=True):
            result = count * step.result.dtype.itemsize
            peak, source = max(peak, finished + source + result), result
        finished += source
        cells += sum(counts)
    return _Cut(extents, peak, cells * prod(map(ceil_div, shape, extents)))


def _best_cut(filter: TypedFilter, shape: Shape, order: Shape, room: int) -> _Cut:
    """Halve the axis that saves bytes for the fewest extra cells, until the temporaries fit."""
    cut_into = partial(_cut_into, filter, shape)
    chosen = cut_into(shape)
    # Regions much smaller than their halo would save little, and take long.
    limit = max(room, 3 * cut_into((1,) * len(shape)).nbytes)

    def price(smaller: _Cut) -> float:
        saved = chosen.nbytes - smaller.nbytes
        return (smaller.cells - chosen.cells) / saved if saved > 0 else inf

    while chosen.nbytes > limit:
        cuttable = (axis for axis in order if chosen.extents[axis] > 1)
        chosen = min((cut_into(halved(chosen.extents, axis)) for axis in cuttable), key=price)
    return chosen
