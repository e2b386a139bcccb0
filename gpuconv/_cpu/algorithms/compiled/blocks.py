"""One thread's share of a call, on the caller's arrays where they suit the loops, or on copies."""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, covering, dense_steps, slices
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Shape
from gpuconv._cpu.algorithms.columns import load
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch, arranged
from gpuconv._cpu.runtime.threads import Grid, run_blocks

from . import schedules
from .forms import Divisors, Strides
from .jit import Loop
from .plans import TilePlan
from .schedules import Schedule, Tiling
from .staging import Flat, Operand
from .walk import PhasedAxis

T = TypeVar("T")


class Source(NamedTuple):
    """A block's planes of the array that windows slide over."""

    flat: Flat
    padded: bool = False
    """Whether it holds just what the block's windows span, padding included."""


def _spanned(axis: Axis) -> Axis:
    """One window for each position that these span. Ceil mode may span cells that are cropped."""
    size = max(0, axis.real_end) if axis.mode == "zeros" else axis.size
    return axis._replace(size=size, taps=1, stride=1, dilation=1, out=len(axis.reach))


class TiledBlock:
    def __init__(self, plan: TilePlan, block: Block, divisors: Divisors | None = None) -> None:
        of_cells = plan.walk.finds == "gradient"
        self.walk, self.lanes = plan.walk._replace(filters=len(block[2])), plan.lanes
        cells, windows = block[3:] if of_cells else (), (along.axis for along in plan.axes)
        outputs = tuple(map(covering, windows, cells)) if of_cells else block[3:]
        axes = tuple(map(PhasedAxis.part, plan.axes, outputs))
        counts = tuple(map(len, block[:3]))
        self.tiling = Tiling(self.walk, self.lanes, plan.tile, counts, axes, cells, divisors)

        self._in_y = (*block[:3], *map(PhasedAxis.result, plan.axes, outputs))
        self.shape = tuple(map(len, self._in_y))
        self._in_result = block if of_cells else self._in_y
        self.index = slices(self._in_result)
        self._starts = tuple(some.start for some in self._in_result)
        self._schedules: dict[Hashable, Schedule] = {}

    def room(
        self,
        name: str,
        shape: Shape,
        scratch: Scratch,
        dtype: DType | None = None,
        order: Shape | None = None,
    ) -> tuple[Array, Flat]:
        """Scratch in place of an array that the loops cannot use."""
        order = order or self.walk.array_order(len(shape) - 3)
        cells = scratch.array(name, (prod(shape),), dtype or self.walk.dtype)
        return arranged(cells, shape, order), Flat(cells, dense_steps(shape, order))

    def source(self, x: Operand, blank: float, scratch: Scratch) -> Source:
        if x.flat is not None:
            return Source(x.flat.at(self._starts[:2]))
        patch = Patch([_spanned(along.axis) for along in self.tiling.axes])
        planes = x.array[self.index[:2]]
        shape = (*planes.shape[:3], *patch.shape)
        array, flat = self.room("patch", shape, scratch, self.walk.source)
        load(patch, planes, array, flat.cells, blank)
        return Source(flat, padded=True)

    def given(self, y: Operand, scratch: Scratch) -> Flat:
        """The block of a `y` that is read."""
        if y.flat is not None:
            return y.flat.at(tuple(some.start for some in self._in_y))
        array, flat = self.room("given", self.shape, scratch)
        copy(array, y.array[slices(self._in_y)])
        return flat

    def target(
        self,
        result: Operand,
        scratch: Scratch,
        name: str = "sums",
        dtype: DType | None = None,
        order: Shape | None = None,
    ) -> tuple[Array, Flat]:
        """Where to write the block of the result, which `deliver` then completes."""
        if result.flat is not None:
            return result.array[self.index], result.flat.at(self._starts)
        return self.room(name, tuple(map(len, self._in_result)), scratch, dtype, order)

    def deliver(self, written: Array, result: Operand, dtype: DType) -> None:
        if result.flat is None:
            write(written, result.array[self.index], dtype)

    def run(
        self,
        loop: Loop,
        source: Source,
        y: Flat,
        scratch: Scratch,
        *arguments: Any,
        cells: Shape = (),
    ) -> None:
        """`arguments` are the loop's own, and `cells` is as in `Strides`."""
        x, walk = source.flat, self.walk
        key = Strides(x.steps, y.steps, cells, source.padded), len(x.cells)
        if (schedule := self._schedules.get(key)) is None:
            schedule = self._schedules[key] = schedules.schedule(self.tiling, *key)
        tile = scratch.array("tile", (schedule.scratch_cells,), walk.dtype)
        in_place = x.cells if walk.source == walk.dtype else tile
        loop(schedule.tiles, x.cells, in_place, y.cells, tile, *arguments)


class TiledGrid(Generic[T]):
    """All the blocks of a problem."""

    def __init__(self, plan: TilePlan, plan_block: Callable[[Block], T]) -> None:
        self._threads = plan.threads
        self._copied, self._in_place = (
            (Grid(plan.extents, share.block, plan_block, plan.order), share.scratch_bytes)
            for share in (plan.copied, plan.in_place)
        )

    def run(self, work: Callable[[T, Scratch], None], in_place: bool) -> None:
        blocks, scratch_bytes = self._in_place if in_place else self._copied
        run_blocks(work, blocks, self._threads, scratch_bytes, uses_blas=False)
