"""The tiles and the blocks of a problem, and their modelled time."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from gpuconv._core.algorithm import require
from gpuconv._core.caches import cached
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import block_shape
from gpuconv._core.problem import Problem, Shape
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cpu import costs
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile
from gpuconv._cpu.sums import FEW_TERMS

from . import jit
from .model import Model
from .walk import BANK, SLOTS, PhasedAxis, Walk, phased_axes

# Measured on two Zen 5 cores. Half or twice as much changes little.
_TILE_BYTES = 64 << 10
_LARGE_TILE_BYTES = 384 << 10
"""For a tile that must be larger to outweigh its halo. It still fits the level-2 cache."""
_HALO_GROWTH = 1.3
"""If halving such a tile would copy this many times as much, it leaves that cache instead."""
_SPANS, _ROW_CELLS, _PIXEL_SLOTS = 3, 512, 16
"""The least of a tile: in windows along each axis, along a row, and of each pixel's channels."""
_BLOCK_BYTES = 4 << 20
_IN_PLACE_SECONDS = 500e-6
"""A block that needs no copies grows to this, since Python then resumes with cold caches."""

_MAX_BLOCK_BYTES = 12 << 20
_MAX_TABLE_BYTES = 32 << 20
_MAX_TILE_WEIGHTS = 1 << 15
_MAX_STEP = 4
_MAX_PAIRS = 512
"""Of a channel and a filter. Denser layers belong to BLAS, unless their order is fixed."""


class Share(NamedTuple):
    """What a thread takes at a time."""

    block: Shape
    scratch_bytes: int


class TilePlan(NamedTuple):
    walk: Walk
    axes: tuple[PhasedAxis, ...]
    extents: Shape
    """``(N, G, K, *outputs)``, or `x` for the gradient of a maximum. Blocks and tiles cut this."""
    tile: Shape
    copied: Share
    in_place: Share
    """If the loops can use every operand where it is."""
    order: Shape
    """In which to cut the axes, so that parts are as nearly consecutive in memory as can be."""
    threads: int
    seconds: float

    @property
    def lanes(self) -> int:
        return jit.lanes(self.walk.dtype)

    def loop(self, name: str, *constants: bool) -> jit.Loop:
        walk = self.walk
        common = walk.turned, walk.step, walk.across
        return jit.loop(name, walk.dtype, walk.source, *common, *constants)


def _check(problem: Problem, walk: Walk, axes: tuple[PhasedAxis, ...]) -> None:
    """Raises `Unsupported` for what the loops cannot do."""
    require(walk.step <= _MAX_STEP and (not walk.woven or len(axes[-1].phases) == 2))
    require(problem.channels * problem.filters <= _MAX_PAIRS or problem.precision == "reproducible")
    require(walk.doubling or walk.channels * problem.taps <= LONGEST_RUN)
    # Wide gaps would be copied with the cells.
    windows = [along.axis for along in axes]
    taps = problem.taps if problem.transposed else prod(axis.taps for axis in windows)
    require(prod(len(a.reach) for a in windows) <= 16 * taps * prod(a.out for a in windows))
    if problem.precision == "reproducible":
        require(problem.kind != "grad_weight")
    elif problem.kind.startswith("avg"):
        require(problem.taps <= FEW_TERMS)
    if problem.kind == "avg_pool_grad":  # Its phases know of no cropped cells.
        require(all(not axis.overhang or axis.end >= axis.size for axis in problem.axes))


def _units(model: Model) -> Shape:
    """A tile is a multiple of these, so that it has whole slots and banks."""
    walk, units = model.walk, [1, 1, BANK, *[1] * len(model.axes)]
    units[3 + walk.row_axis] = walk.rows
    if walk.across:
        units[1] = model.lanes
    else:
        units[3 + walk.lane_axis] *= model.lanes
        units[4 + walk.lane_axis :] = model.extents[4 + walk.lane_axis :]
    return tuple(units)


def _least(model: Model) -> Shape:
    """A tile should have enough slots, use up its cache lines, and outweigh its halo."""
    problem, walk = model.problem, model.walk
    slots = SLOTS * (8 if problem.kind == "grad_weight" else 1)
    samples = ceil_div(slots, model.slots((1, 1, 1, *model.extents[3:])))
    groups = ceil_div(_PIXEL_SLOTS * model.lanes, min(walk.channels, walk.filters))
    windows = (along.axis for along in model.axes)
    spatial = [ceil_div(_SPANS * a.span, 1 if model.of_cells else a.stride) for a in windows]
    if not walk.across:
        spatial[walk.lane_axis] = max(spatial[walk.lane_axis], _ROW_CELLS)
    return samples, groups if problem.channels_last else 1, walk.filters, *spatial


def _cut_order(problem: Problem) -> Shape:
    spatial = range(3, 3 + problem.rank)
    if problem.channels_last:
        return 0, *spatial[:-1], 1, spatial[-1], 2
    return 0, 1, *spatial, 2


def _scaled(shape: Shape, units: Shape, extents: Shape) -> Shape:
    return tuple(map(min, map(int.__mul__, shape, units), extents))


def _tile(model: Model) -> Shape:
    problem = model.problem
    units, extents = _units(model), model.extents
    filters = _MAX_TILE_WEIGHTS // (model.walk.channels * problem.taps)
    extents = (*extents[:2], min(extents[2], max(BANK, filters - filters % BANK)), *extents[3:])

    def nbytes(shape: Shape) -> int:
        return model.tile_bytes(_scaled(shape, units, extents))

    whole, least = (tuple(map(ceil_div, some, units)) for some in (extents, _least(model)))
    limit = _TILE_BYTES * (3 if model.of_cells else 1)  # Windows on an edge are searched twice.
    shape = block_shape(whole, nbytes, limit=limit, order=_cut_order(problem), least=least)

    def waste(shape: Shape) -> float:
        """Bytes for each result, with a charge for using only some channels of each pixel."""
        cells = _scaled(shape, units, extents)
        pixels = 1 + 4 * model.lanes / cells[1] if problem.channels_last else 1
        return nbytes(shape) / prod(cells) * pixels

    while nbytes(shape) > _LARGE_TILE_BYTES:
        halves = [
            (*shape[:axis], ceil_div(count, 2), *shape[axis + 1 :])
            for axis, count in enumerate(shape)
            if count > 1 and axis != 2
        ]
        half = min(halves, key=waste, default=shape)
        costly = waste(half) > _HALO_GROWTH * waste(shape) and nbytes(shape) <= _MAX_BLOCK_BYTES / 2
        if costly or half == shape:
            break
        shape = half
    return _scaled(shape, units, extents)


@cached
def plan(problem: Problem) -> TilePlan:
    """Raises `Unsupported` for what the loops cannot do."""
    axes = phased_axes(problem)
    walk = Walk.of(problem, axes)
    _check(problem, walk, axes)
    model, order = Model(problem, walk, axes), _cut_order(problem)
    extents, tile = model.extents, _tile(model)
    require(max(model.block_bytes(tile), model.tile_bytes(tile)) <= _MAX_BLOCK_BYTES)
    require(model.table_bytes(tile) <= _MAX_TABLE_BYTES)

    def nbytes(tiles: Shape) -> int:
        return model.block_bytes(_scaled(tiles, tile, extents))

    counts = tuple(map(ceil_div, extents, tile))
    tiles = block_shape(counts, nbytes, limit=_BLOCK_BYTES, order=order)
    if problem.kind == "grad_weight":
        require(model.run_length(tile) <= LONGEST_RUN)
        tiles = block_shape(
            tiles,
            lambda tiles: prod((tiles[0], *tiles[3:])) * model.run_length(tile),
            limit=LONGEST_RUN,
            order=(0, *range(3, len(tile))),
        )

    work = model.seconds(tile) * prod(extents) / prod(tile) + costs.memory(problem.nbytes)
    threads = worthwhile(work)
    most = max(prod(tiles), prod(counts) * _IN_PLACE_SECONDS / work)

    def share(tiles: Shape, held: Callable[[Shape], int]) -> Share:
        block = _scaled(shared_evenly(counts, tiles, threads, order), tile, extents)
        return Share(block, held(block) + 2 * model.tile_bytes(tile))

    copied = share(tiles, lambda block: 3 * model.block_bytes(block))
    in_place = share(block_shape(counts, limit=most, order=order), model.weight_bytes)
    blocks = prod(map(ceil_div, extents, in_place.block))
    seconds = costs.call(work, min(threads, blocks), blocks)
    return TilePlan(walk, axes, extents, tile, copied, in_place, order, threads, seconds)
