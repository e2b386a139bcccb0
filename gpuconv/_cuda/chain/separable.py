"""Passes along up to three axes in one launch: ``chain.cu``."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuconv._core import passes
from gpuconv._core.algorithm import require
from gpuconv._core.chain.arithmetic import Branch, TypedFilter, TypedPass
from gpuconv._core.dtypes import FLOAT64, DType
from gpuconv._core.geometry import PaddingMode, power_of_two
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.tensor import Tensor

from . import strips, vocabulary
from .strips import Axes, Extent, Sweep, Tiling
from .vocabulary import Halo, Pass

_X_FIRST, _X_LAST = 0, 2
_ROWS = 32, 16, 8, 4
_THREADS = 96, 128, 256
_MAX_NUMBER_BYTES = 3 << 10
"""Of the 4 KiB that a launch's arguments may take."""

# These are estimates, from what NVRTC 13 makes of the kernel.
_BASE_REGISTERS = 28
_MAX_REGISTERS = 224
_MAX_UNROLLED = 3000
"""Arithmetic instructions in one kernel. So many compile in about a second."""
_START_INSTRUCTIONS = 100
"""For a thread to find its strip."""


class _Work(NamedTuple):
    """What a launch computes, however it is tiled."""

    branches: list[vocabulary.Branch]
    halos: tuple[Halo, Halo, Halo]
    x_turn: int
    channels: int
    source: DType
    sums: DType
    result: DType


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
    sums = strips.register_dtype([*map(strips.arithmetic_dtype, steps), *untouched])
    numbers: list[float] = [0]
    described = [_branch(branch, axes, filter, numbers) for branch in branches]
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
    branch: Branch, axes: Axes, filter: TypedFilter, numbers: list[float]
) -> vocabulary.Branch:
    """It appends what its passes need to `numbers`."""

    def described(step: TypedPass) -> Pass:
        window, first = step.window, len(numbers)
        assert isinstance(window, passes.Pass)
        numbers.extend([window.cval, *window.weights])
        may_overflow = window.op == "mean" and not (step.source.whole or filter.reproducible)
        scale = 1 / power_of_two(window.taps) if may_overflow else 1.0
        reduce, rounding = f"Reduce::{window.op}", vocabulary.rounding(step)
        return Pass(reduce, window.taps, window.before, first, scale, rounding)

    by_axis: dict[int | None, Pass] = {step.window.axis: described(step) for step in branch.passes}
    along = (by_axis.get(extent.axis, Pass()) for extent in (axes.z, axes.y, axes.x))
    return vocabulary.Branch(f"Reads::{branch.reads}", *along)


def _tilings(card: Card, work: _Work, thin: bool) -> Iterator[Tiling]:
    z_halo, y_halo, x_halo = work.halos
    reach, words = sum(x_halo) * work.channels, work.sums.itemsize // 4
    for rows in (1,) if thin else _ROWS:
        tall = rows + sum(y_halo)
        exchanged = tall if work.x_turn == _X_FIRST else rows
        # While a thread slides along z, it keeps its rows' offsets, the next plane, and the queue.
        loaded = tall * (max(1, work.source.itemsize // 4) + any(z_halo))
        live = len(work.branches) * rows * (1 + sum(z_halo)) + (exchanged if reach else 0)
        registers = _BASE_REGISTERS + loaded + live * words
        if registers > _MAX_REGISTERS or _operations(work, rows) > _MAX_UNROLLED:
            continue
        for threads in _THREADS:
            team = exchanged * work.channels if reach else 1
            useful = min(threads - reach, threads // team * team)
            cells = exchanged * (threads + work.channels) + reach if reach else 0
            tiling = Tiling(rows, threads, useful, registers, cells * work.sums.itemsize)
            if (
                useful > 0
                and tiling.shared_bytes <= card.shared_per_block
                and tiling.resident(card)
            ):
                yield tiling


def _operations(work: _Work, rows: int) -> float:
    """The arithmetic of one strip in one plane."""

    def sliding(window: Pass, cells: int) -> float:
        if window.reduce == "Reduce::sum":
            return window.taps * cells
        group = min(window.taps, cells)
        return max(0, window.taps + 2 * group - 4) * cells / group

    exchanged = rows + sum(work.halos[1]) if work.x_turn == _X_FIRST else rows
    return sum(
        (branch.z.taps - (branch.z == Pass())) * rows
        + sliding(branch.y, rows)
        + sliding(branch.x, exchanged)
        for branch in work.branches
    )


def _clocks(card: Card, work: _Work, tiling: Tiling) -> float:
    z_halo, y_halo, _ = work.halos
    rows, words = tiling.rows, work.sums.itemsize // 4
    tall = rows + sum(y_halo)
    exchanged = tall if work.x_turn == _X_FIRST else rows
    widths = [branch.x.taps for branch in work.branches if branch.x.taps > 1]
    shared = sum(4 * exchanged + taps - 1 for taps in widths)
    operations = _operations(work, rows)
    start = 0 if any(z_halo) else _START_INSTRUCTIONS + tall
    issued = start + 2 * (tall + rows) + shared + operations
    compares = work.branches[0].y.reduce in ("Reduce::max", "Reduce::min")
    if work.sums == FLOAT64:
        rate, conversions = card.rates.float64, tall + 4 * rows
    else:
        rate, conversions = 64 if compares or work.sums.kind != "f" else card.rates.float32, 0
    pipes = issued / 128, (1.5 * tall + rows + shared * words) / 32, operations / rate
    nbytes = work.source.itemsize + work.result.itemsize
    each_row = [clocks / rows for clocks in (*pipes, conversions / min(16, rate))]
    return strips.clocks(card, tiling, nbytes, *each_row)
