"""The tiles and the blocks of a problem, and their modelled time."""

import os
from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeVar

from gpuconv._core.algorithm import require
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import FLOAT32, FLOAT64, sum_dtype
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.partition import Block, block_shape
from gpuconv._core.problem import Problem, Shape
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cpu import costs
from gpuconv._cpu.runtime.threads import Grid, shared_evenly, worthwhile
from gpuconv._cpu.sums import FEW_TERMS

from . import jit
from .walk import BANK, SLOTS, PhasedAxis, Walk, phased_axes

T = TypeVar("T")
_TILE_BYTES = int(os.environ.get("TB", 24)) << 10
"""For the level-1 cache. A tile that must be larger to outweigh its halo is for level 2."""
_LARGE_TILE_BYTES = int(os.environ.get("LB", 384)) << 10
_BLOCK_BYTES = int(os.environ.get("BB", 4)) << 20
_ROW = int(os.environ.get("ROW", 1024))
_MAX_BLOCK_BYTES = 12 << 20
_SLOT_BYTES = 64
_MAX_STEP = 2
_MAX_PHASES = 64
_MAX_PAIRS = 512
"""Of a channel and a filter. Denser layers belong to BLAS, unless their order is fixed."""
_MAX_TILE_WEIGHTS = 1 << 15

# One core's seconds (fitted on Zen 5).
_LOAD, _PRODUCT, _COMPARISON, _STORE = 0.16e-9, 0.10e-9, 0.3e-9, 0.8e-9
_COPIED_SLOT, _TURNED_PIECE, _WINNER = 0.6e-9, 14e-9, 0.5e-9


class Plan(NamedTuple):
    walk: Walk
    axes: tuple[PhasedAxis, ...]
    extents: Shape
    """``(N, G, K, *outputs)``, or `x` for the gradient of a maximum. Blocks and tiles cut this."""
    tile: Shape
    block: Shape
    order: Shape
    """In which to cut the axes, so that parts are as nearly consecutive in memory as can be."""
    threads: int
    scratch_bytes: int
    seconds: float

    @property
    def lanes(self) -> int:
        """On this processor. Shapes and times are planned for the widest."""
        return jit.lanes(self.walk.dtype)

    def loop(self, name: str, *constants: bool) -> jit.Loop:
        walk = self.walk
        return jit.loop(
            name, walk.dtype, walk.source, walk.turned, walk.step, walk.across, *constants
        )

    def grid(self, plan_block: Callable[[Block], T]) -> Grid[T]:
        return Grid(self.extents, self.block, plan_block, self.order)


def _check(problem: Problem, walk: Walk, axes: tuple[PhasedAxis, ...]) -> None:
    """Raises `Unsupported` for what the loops cannot do."""
    dtype, values = walk.dtype, problem.dtypes.values
    require(dtype in (FLOAT32, FLOAT64) and (values is None or sum_dtype(values) == dtype))
    require(walk.step <= _MAX_STEP and (not walk.woven or len(axes[-1].phases) == 2))
    require(problem.channels * problem.filters <= _MAX_PAIRS or problem.precision == "reproducible")
    require(walk.channels * problem.taps <= LONGEST_RUN)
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


class _Model:
    """The size and the time of a part of the problem, by its shape."""

    def __init__(self, problem: Problem) -> None:
        phased = problem.kind in ("grad_input", "avg_pool_grad")
        require(not phased or prod(axis.stride for axis in problem.axes) <= _MAX_PHASES)
        self._problem, self.axes = problem, phased_axes(problem)
        self.walk = walk = Walk.of(problem, self.axes)
        _check(problem, walk, self.axes)
        self.lanes = _SLOT_BYTES // walk.dtype.itemsize
        self._of_cells = problem.kind == "max_pool_grad"
        self._phases = prod(len(along.phases) for along in self.axes)
        spatial = problem.shapes.x[3:] if self._of_cells else [a.axis.out for a in self.axes]
        self.extents = (problem.batch, problem.groups, walk.filters, *spatial)

    def units(self) -> Shape:
        """A tile is a multiple of these, so that it has whole slots and banks."""
        walk, units = self.walk, [1, 1, BANK, *[1] * len(self.axes)]
        units[3 + walk.row_axis] = walk.rows
        if walk.across:
            units[1] = self.lanes
        else:
            units[3 + walk.lane_axis] *= self.lanes
            units[4 + walk.lane_axis :] = self.extents[4 + walk.lane_axis :]
        return tuple(units)

    def least(self) -> Shape:
        """A tile should have enough slots, use up its cache lines, and outweigh its halo."""
        problem, walk = self._problem, self.walk
        slots = SLOTS * (8 if problem.kind == "grad_weight" else 1)
        samples = ceil_div(slots, self._slots((1, 1, 1, *self.extents[3:])))
        groups = ceil_div(16 * self.lanes, min(walk.channels, walk.filters))
        spatial = [3 * along.axis.span for along in self.axes]
        if not self._of_cells:
            spatial = [ceil_div(n, a.axis.stride) for n, a in zip(spatial, self.axes, strict=True)]
        if not walk.across:
            spatial[walk.lane_axis] = max(spatial[walk.lane_axis], _ROW)
        return samples, groups if problem.channels_last else 1, walk.filters, *spatial

    def _outputs(self, shape: Shape) -> Shape:
        if not self._of_cells:
            return shape[3:]
        pairs = zip((along.axis for along in self.axes), shape[3:], strict=True)
        return tuple(min(a.out, ceil_div(n + a.span - 1, a.stride)) for a, n in pairs)

    def _reach(self, shape: Shape) -> Shape:
        pairs = zip(self.axes, self._outputs(shape), strict=True)
        return tuple((count - 1) * a.axis.stride + a.axis.span for a, count in pairs)

    def _planes(self, shape: Shape) -> int:
        return ceil_div(shape[1], self.lanes) if self.walk.across else shape[1]

    def _slots(self, shape: Shape) -> int:
        """Of one member of one plane."""
        walk, counts = self.walk, list(self._outputs(shape))
        if not walk.across:
            counts[walk.lane_axis :] = [ceil_div(prod(counts[walk.lane_axis :]), self.lanes)]
        counts[walk.row_axis] = ceil_div(counts[walk.row_axis], walk.rows)
        return shape[0] * prod(counts)

    def _held(self, shape: Shape) -> int:
        groups = round_up(shape[1], self.lanes) if self.walk.across else shape[1]
        return shape[0] * groups * self.walk.channels * prod(self._reach(shape))

    def _members(self, shape: Shape) -> int:
        return shape[2] * self._phases * self.walk.rows

    def tile_bytes(self, shape: Shape) -> int:
        """Results that are not staged count for their tables."""
        results = self._slots(shape) * self._members(shape) * self.lanes
        results = results * shape[1] if self.walk.turned else results // 8
        return (self._held(shape) * (1 + self._of_cells) + results) * self.walk.dtype.itemsize

    def block_bytes(self, shape: Shape) -> int:
        """Of the largest array that it may need."""
        weights = round_up(shape[1], self.lanes if self.walk.across else 1)
        weights *= shape[2] * self.walk.channels * self._problem.taps
        weights *= self.lanes if self._problem.kind == "grad_weight" else 1
        results = prod(shape) * self._phases
        return max(self._held(shape), results, weights) * self.walk.dtype.itemsize

    def run_length(self, shape: Shape) -> int:
        """The most terms that a lane of a weight gradient sums, if slots are half as wide."""
        return 2 * self._slots(shape) * self.walk.rows

    def seconds(self, tile: Shape) -> float:
        problem, walk = self._problem, self.walk
        slots, members = (
            self._planes(tile) * round_up(self._slots(tile), SLOTS),
            self._members(tile),
        )
        window = walk.channels * prod(along.axis.taps for along in self.axes)
        rows = self.axes[walk.row_axis].axis
        overlapping = walk.row_axis != walk.lane_axis and rows.dilation == 1
        shared = min(1, rows.stride / rows.taps) if overlapping else 1
        loads = window * (1 + (walk.rows - 1) * shared) * ceil_div(members, BANK)
        products = walk.channels * problem.taps * members / self._phases
        per_term = _COMPARISON if "max" in problem.kind else _PRODUCT
        if problem.kind == "grad_weight":
            products = 1.3 * BANK * loads
        seconds = slots * (loads * walk.step * _LOAD + products * per_term + members * _STORE)

        reach, results = (
            self._reach(tile),
            prod(tile[:3]) * prod(self._outputs(tile)) * self._phases,
        )
        held = self._held(tile) * (1 + self._of_cells)
        if walk.turned:
            pieces = held / min(self.lanes, tile[1] * walk.channels)
            pieces += results / min(self.lanes, tile[1] * tile[2])
            seconds += pieces / min(self.lanes, reach[-1]) * _TURNED_PIECE
        else:
            run = self.lanes if walk.across else min(self.lanes, prod(reach[walk.lane_axis :]))
            seconds += held / run * _COPIED_SLOT
        if self._of_cells or problem.dtypes.indices is not None:
            seconds += results * _WINNER * (1 if self._of_cells else 4)
        return seconds


def _cut_order(problem: Problem) -> Shape:
    spatial = range(3, 3 + problem.rank)
    if problem.channels_last:
        return 0, *spatial[:-1], 1, spatial[-1], 2
    return 0, 1, *spatial, 2


def _scaled(shape: Shape, units: Shape, extents: Shape) -> Shape:
    return tuple(map(min, map(int.__mul__, shape, units), extents))


def _tile(problem: Problem, model: _Model) -> Shape:
    units, extents = model.units(), model.extents
    filters = _MAX_TILE_WEIGHTS // (model.walk.channels * problem.taps)
    extents = (*extents[:2], min(extents[2], max(BANK, filters - filters % BANK)), *extents[3:])

    def nbytes(shape: Shape) -> int:
        return model.tile_bytes(_scaled(shape, units, extents))

    whole, least = (tuple(map(ceil_div, some, units)) for some in (extents, model.least()))
    shape = block_shape(whole, nbytes, limit=_TILE_BYTES, order=_cut_order(problem), least=least)
    # Halve what is longest in cells, until the halo is most of what is left.
    while nbytes(shape) > _LARGE_TILE_BYTES:
        cells = _scaled(shape, units, extents)
        gains = {}
        for axis in (axis for axis, count in enumerate(shape) if count > 1 and axis != 2):
            half = (*shape[:axis], ceil_div(shape[axis], 2), *shape[axis + 1 :])
            gains[half] = (
                nbytes(half)
                / prod(_scaled(half, units, extents))
                * (1 + 64 / cells[axis] * (axis == 1))
            )
        best = min(gains, key=gains.__getitem__, default=None)
        if best is None or (
            nbytes(best) > 0.8 * nbytes(shape) and nbytes(shape) <= _MAX_BLOCK_BYTES
        ):
            break
        shape = best
    return _scaled(shape, units, extents)


@cached
def plan(problem: Problem) -> Plan:
    """Raises `Unsupported` for what the loops cannot do."""
    model, order = _Model(problem), _cut_order(problem)
    extents, tile = model.extents, _tile(problem, model)
    require(max(model.block_bytes(tile), model.tile_bytes(tile)) <= _MAX_BLOCK_BYTES)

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
    tiles = shared_evenly(counts, tiles, threads, order)
    blocks = prod(map(ceil_div, counts, tiles))
    seconds = costs.call(work, min(threads, blocks), blocks)
    scratch_bytes = 3 * nbytes(tiles) + 2 * model.tile_bytes(tile)
    shapes = extents, tile, _scaled(tiles, tile, extents), order
    return Plan(model.walk, model.axes, *shapes, threads, scratch_bytes, seconds)
