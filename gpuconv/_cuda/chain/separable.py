"""Passes along up to three axes in one launch: ``chain.cu``."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuconv._core import passes
from gpuconv._core.algorithm import require
from gpuconv._core.chain.arithmetic import Branch, TypedFilter, TypedPass
from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType
from gpuconv._core.geometry import PaddingMode, power_of_two
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.tensor import Tensor

from . import fixed_point, strips, vocabulary
from .strips import Axes, Extent, Sweep, Tiling
from .vocabulary import Halo, Pass

_X_FIRST, _X_LAST = 0, 2
_ROWS = 32, 16, 8, 4
_THREADS = 96, 128, 256
_MAX_NUMBER_BYTES = 3 << 10
"""Of the 4 KiB that a launch's arguments may take."""
_ISSUE_RATE, _INTEGER_RATE, _ACCESS_RATE, _CONVERSION_RATE = 128, 64, 32, 16
"""Threads a clock on one multiprocessor. Comparisons run at the rate of integers."""

# These are estimates, from what NVRTC 13 makes of the kernel.
_MAX_REGISTERS = 255
_MAX_COLUMN_WORDS = 148
"""A column and its strip. Longer ones spill."""
_MAX_UNROLLED = 3000
"""Arithmetic instructions in one kernel. So many compile in about a second."""
_START_INSTRUCTIONS = 100
"""For a thread to find its strip."""


class _Work(NamedTuple):
    """What a launch computes, however it is tiled."""

    branches: list[vocabulary.Branch]
    halos: tuple[Halo, Halo, Halo]
    x_turn: int
    """How many passes come before that along x, or `_X_LAST`."""
    channels: int
    source: DType
    sums: DType
    result: DType

    @property
    def words(self) -> int:
        """Registers for one sum."""
        return self.sums.itemsize // 4

    @property
    def instructions(self) -> int:
        """Instructions for one multiply-add: three in fixed point."""
        return 3 if self.words == 2 and self.sums != FLOAT64 else 1

    def tall(self, rows: int) -> int:
        """The cells that a strip is computed from."""
        return rows + sum(self.halos[1])

    def exchanged(self, rows: int) -> int:
        """The cells of a strip that go through shared memory."""
        if not any(self.halos[2]):
            return 0
        return self.tall(rows) if self.x_turn == _X_FIRST else rows


def sweep(
    card: Card, filter: TypedFilter, branches: Sequence[Branch], x: Tensor, out: Tensor
) -> Sweep:
    """The launch that runs these branches, which read one array. It may raise `Unsupported`."""
    steps = [step for branch in branches for step in branch.passes]
    windows = [step.window for step in steps if isinstance(step.window, passes.Pass)]
    require(len(windows) == len(steps))
    modes = {window.axis: window.mode for window in windows}
    require(all(window.mode == modes[window.axis] for window in windows))
    order = list(modes)
    for branch in branches:
        own = [step.window.axis for step in branch.passes]
        require(own == [axis for axis in order if axis in own])

    axes = strips.name_axes(order, x, out)
    named = axes.z, axes.y, axes.x
    z_halo, y_halo, x_halo = (_halo(windows, extent) for extent in named)
    untouched = [branch.source.dtype for branch in branches if not branch.passes]
    fixed = None if filter.reproducible or untouched else fixed_point.dtype_for(card, steps)
    sums = fixed or strips.register_dtype([*map(strips.arithmetic_dtype, steps), *untouched])
    numbers: list[float] = [0]
    described = [_branch(branch, axes, filter, fixed, numbers) for branch in branches]
    require(len(numbers) * sums.itemsize <= _MAX_NUMBER_BYTES)
    work = _Work(
        described,
        (z_halo, y_halo, x_halo),
        order.index(axes.x.axis) if axes.x.axis in order[:-1] else _X_LAST,
        axes.channel.size,
        branches[0].source.dtype,
        sums,
        branches[0].result.dtype,
    )
    options = [(_clocks(card, work, each), each) for each in _tilings(card, work, axes.thin)]
    require(options)
    clocks, tiling = min(options)

    if not any(z_halo) and axes.z.axis is not None:  # A pass of one tap needs no neighbours.
        axes = axes._replace(z=Extent(), batch=(*axes.batch, axes.z))
    unused: PaddingMode = "replicate"
    with np.errstate(over="ignore"):
        packed = np.array(numbers, sums)
    return Sweep(
        "chain",
        {"BRANCHES": vocabulary.listed("Branch", described), "X_TURN": work.x_turn},
        packed,
        axes,
        work.halos,
        tuple(unused if each.axis is None else modes.get(each.axis, unused) for each in named),
        tiling,
        clocks,
    )


def _halo(windows: Sequence[passes.Pass], extent: Extent) -> Halo:
    sides = [window.padding[window.axis] for window in windows if window.axis == extent.axis]
    return Halo(*map(max, zip((0, 0), *sides, strict=True)))


def _branch(
    branch: Branch, axes: Axes, filter: TypedFilter, fixed: DType | None, numbers: list[float]
) -> vocabulary.Branch:
    """A branch as the kernel takes it. Its `cval` and weights are appended to `numbers`."""

    def described(step: TypedPass) -> Pass:
        window, first = step.window, len(numbers)
        assert isinstance(window, passes.Pass)
        rounding = vocabulary.rounding(step)
        if fixed:
            rounding = rounding._replace(fraction=fixed_point.fraction_bits(step, fixed))
            weights = fixed_point.scaled(window.weights, rounding.fraction)
            numbers.extend([int(window.cval), *weights])
        else:
            numbers.extend([window.cval, *window.weights])
        may_overflow = window.op == "mean" and not (step.source.whole or filter.reproducible)
        scale = 1 / power_of_two(window.taps) if may_overflow else 1.0
        return Pass(f"Reduce::{window.op}", window.taps, window.before, first, scale, rounding)

    by_axis: dict[int | None, Pass] = {step.window.axis: described(step) for step in branch.passes}
    along = (by_axis.get(extent.axis, Pass()) for extent in (axes.z, axes.y, axes.x))
    return vocabulary.Branch(f"Reads::{branch.reads}", *along)


def _tilings(card: Card, work: _Work, thin: bool) -> Iterator[Tiling]:
    reach = sum(work.halos[2]) * work.channels
    for rows in (1,) if thin else _ROWS:
        registers, exchanged = _registers(work, rows), work.exchanged(rows)
        unrolled = _operations(work, rows) * work.instructions
        if registers > _MAX_REGISTERS or unrolled > _MAX_UNROLLED:
            continue
        for threads in _THREADS:
            team = exchanged * work.channels or 1
            useful = min(threads - reach, threads // team * team)
            shared_bytes = (exchanged * (threads + work.channels) + reach) * work.sums.itemsize
            tiling = Tiling(rows, threads, useful, registers, shared_bytes)
            if useful > 0 and shared_bytes <= card.shared_per_block and tiling.resident(card):
                yield tiling


def _registers(work: _Work, rows: int) -> int:
    """A fit to what NVRTC 13 uses. Beyond `_MAX_REGISTERS` it would spill."""
    planes, tall = 1 + sum(work.halos[0]), work.tall(rows)
    loaded = tall * max(1, work.source.itemsize // 4)
    sums = (len(work.branches) * rows * planes + work.exchanged(rows)) * work.words
    if planes > 1:  # The rows' offsets, the next plane and the queue all stay.
        return 56 + tall + loaded + sums
    if loaded + rows * work.words * work.instructions > _MAX_COLUMN_WORDS:
        return _MAX_REGISTERS + 1
    # Addresses are worked out ahead of their loads, as far as there is room.
    return max(min(24 + loaded + 2 * tall // 3, _MAX_REGISTERS), 32 + loaded // 2 + 3 * sums // 4)


def _operations(work: _Work, rows: int) -> float:
    """The arithmetic of one strip in one plane."""

    def sliding(window: Pass, cells: int) -> float:
        if window.reduce == "Reduce::sum" or not cells:
            return window.taps * cells
        group = min(window.taps, cells)
        return max(0, window.taps + 2 * group - 4) * cells / group

    return sum(
        (0 if branch.z == Pass() else branch.z.taps * rows)
        + sliding(branch.y, rows)
        + sliding(branch.x, work.exchanged(rows))
        for branch in work.branches
    )


def _clocks(card: Card, work: _Work, tiling: Tiling) -> float:
    rows, tall = tiling.rows, work.tall(tiling.rows)
    widths = [branch.x.taps for branch in work.branches if branch.x.taps > 1]
    shared = sum(4 * work.exchanged(rows) + taps - 1 for taps in widths)
    arithmetic = _operations(work, rows) * work.instructions
    start = 0 if any(work.halos[0]) else _START_INSTRUCTIONS + tall
    first = work.branches[0]
    adds = any(each.reduce in ("Reduce::sum", "Reduce::mean") for each in (first.y, first.x))
    on_float_pipe = work.sums == FLOAT64 or (work.sums == FLOAT32 and adds)
    rate = card.fma_rate(work.sums) if on_float_pipe else _INTEGER_RATE
    conversions = tall + 4 * rows if work.sums == FLOAT64 else 0
    pipes = (
        (start + 3 * (tall + rows) + shared + arithmetic) / _ISSUE_RATE,
        (1.5 * tall + rows + shared * work.words) / _ACCESS_RATE,
        arithmetic / rate,
        conversions / min(_CONVERSION_RATE, rate),
    )
    nbytes = work.source.itemsize + work.result.itemsize
    return strips.clocks(card, tiling, nbytes, *(clocks / rows for clocks in pipes))
