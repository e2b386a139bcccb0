"""The size and the time of a part of a problem, by its shape ``(N, G, K, *spatial)``."""

from math import prod

from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Problem, Shape

from .walk import BANK, SLOTS, PhasedAxis, Walk, doubling_steps

_SLOT_BYTES = 64
"""Plans are made for the widest registers, so that they need no Numba."""

# One core's seconds for a slot (fitted on Zen 5).
_LOAD, _PRODUCT, _COMPARISON, _STORE = 0.16e-9, 0.10e-9, 0.3e-9, 0.8e-9
_COPY, _WIDENING = 0.6e-9, 1.5e-9
_TURNED_PIECE = 14e-9
_WINNER = 0.8e-9
"""For each window: looking its winner up, or adding to it."""
_GRADIENT_COST = 2
"""Of a weight gradient's product, which is masked."""


class Model:
    """Spatial extents count outputs, or cells of `x` if the walk finds a gradient."""

    def __init__(self, problem: Problem, walk: Walk, axes: tuple[PhasedAxis, ...]) -> None:
        self.problem, self.walk, self.axes = problem, walk, axes
        self.lanes = _SLOT_BYTES // walk.dtype.itemsize
        self.of_cells = walk.finds == "gradient"
        self._windows = [along.axis for along in axes]
        self._phases = prod(len(along.phases) for along in axes)
        spatial = problem.shapes.x[3:] if self.of_cells else [axis.out for axis in self._windows]
        self.extents = (problem.batch, problem.groups, walk.filters, *spatial)

    def _outputs(self, shape: Shape) -> Shape:
        if not self.of_cells:
            return shape[3:]
        pairs = zip(self._windows, shape[3:], strict=True)
        return tuple(min(a.out, ceil_div(n + a.span - 1, a.stride)) for a, n in pairs)

    def _reach(self, shape: Shape) -> Shape:
        pairs = zip(self._windows, self._outputs(shape), strict=True)
        return tuple(len(axis._replace(out=count).reach) for axis, count in pairs)

    def _groups(self, shape: Shape) -> int:
        return round_up(shape[1], self.lanes) if self.walk.across else shape[1]

    def _box(self, shape: Shape) -> int:
        return shape[0] * self._groups(shape) * self.walk.channels * prod(self._reach(shape))

    def _members(self, shape: Shape) -> int:
        return shape[2] * self._phases * self.walk.rows

    def _results(self, shape: Shape) -> int:
        return prod(shape[:3]) * prod(self._outputs(shape)) * self._phases

    def slots(self, shape: Shape) -> int:
        """Of one member of one plane."""
        walk, counts = self.walk, list(self._outputs(shape))
        if not walk.across:
            counts[walk.lane_axis :] = [ceil_div(prod(counts[walk.lane_axis :]), self.lanes)]
        counts[walk.row_axis] = ceil_div(counts[walk.row_axis], walk.rows)
        return shape[0] * prod(counts)

    def tile_bytes(self, shape: Shape) -> int:
        """Results that are not staged count for their tables."""
        results = self.slots(shape) * self._members(shape) * self.lanes
        results = results * shape[1] if self.walk.turned else results // 8
        boxes = 1 + bool(self.walk.finds) + self.walk.doubling
        return (self._box(shape) * boxes + results) * self.walk.dtype.itemsize

    def table_bytes(self, tile: Shape) -> int:
        """Roughly, for all forms of tile: each one that meets padding has its own."""
        forms = 1
        for axis, extent, size in zip(self._windows, self.extents[3:], tile[3:], strict=True):
            advance = size if self.of_cells else size * axis.stride
            borders = (max(0, cells) for cells in (axis.before, axis.reach.stop - axis.size))
            forms *= min(ceil_div(extent, size), 2 + sum(ceil_div(n, advance) for n in borders))
        return forms * self.tile_bytes(tile) // (2 if self.walk.finds else 8)

    def weight_bytes(self, shape: Shape) -> int:
        weights = self._groups(shape) * shape[2] * self.walk.channels * self.problem.taps
        weights *= self.lanes if self.problem.kind == "grad_weight" else 1
        return 0 if "max" in self.problem.kind else weights * self.walk.dtype.itemsize

    def block_bytes(self, shape: Shape) -> int:
        """Of the largest array that it may need."""
        cells = max(self._box(shape), prod(shape) * self._phases)
        return max(cells * self.walk.dtype.itemsize, self.weight_bytes(shape))

    def run_length(self, shape: Shape) -> int:
        """The most terms that a lane of a weight gradient sums, if slots are half as wide."""
        return 2 * self.slots(shape) * self.walk.rows

    def _arithmetic(self, tile: Shape) -> float:
        problem, walk, members = self.problem, self.walk, self._members(tile)
        rows = self._windows[walk.row_axis]
        overlapping = walk.row_axis != walk.lane_axis and rows.dilation == 1
        unshared = min(1, rows.stride / rows.taps) if overlapping else 1
        window = walk.channels * prod(axis.taps for axis in self._windows)
        loads = window * (1 + (walk.rows - 1) * unshared) * ceil_div(members, BANK)
        terms = walk.channels * problem.taps * members / self._phases
        if problem.kind == "grad_weight":
            terms = _GRADIENT_COST * BANK * loads
        if walk.doubling:
            loads = terms = 1
        term = _COMPARISON if "max" in problem.kind else _PRODUCT
        planes = self._groups(tile) // (self.lanes if walk.across else 1)
        slots = planes * round_up(self.slots(tile), SLOTS)
        return slots * (loads * walk.step * _LOAD + terms * term + members * _STORE)

    def _staging(self, tile: Shape) -> float:
        walk, lanes, reach = self.walk, self.lanes, self._reach(tile)
        cells = self._box(tile) * (1 + self.of_cells)
        if walk.turned:
            runs = cells / min(lanes, tile[1] * walk.channels)
            runs += self._results(tile) / min(lanes, tile[1] * tile[2])
            return runs / min(lanes, reach[-1]) * _TURNED_PIECE
        return cells / (lanes if walk.across else min(lanes, prod(reach[walk.lane_axis :]))) * _COPY

    def seconds(self, tile: Shape) -> float:
        walk, seconds = self.walk, self._arithmetic(tile) + self._staging(tile)
        if walk.doubling:
            seconds += self._box(tile) / self.lanes * doubling_steps(self._windows) * _WIDENING
        visits = bool(walk.finds) + (walk.doubling and self.problem.transposed)
        return seconds + self._results(tile) * visits * _WINNER
