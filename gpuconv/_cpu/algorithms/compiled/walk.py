"""How the loops walk over a problem.

A *slot* is one register's worth of outputs. Its *lanes* are neighbours in a row, or `across`
channels that are adjacent in memory. A *bank* is up to four *members* that share their loads: the
filters of a group, the phases of an input gradient, or neighbouring rows, whose windows overlap.
"""

from collections.abc import Iterable
from math import prod
from typing import Literal, NamedTuple, Self

import numpy as np

from gpuconv._core.algorithm import require
from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType, is_half
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.problem import Problem, Shape
from gpuconv._cpu.algorithms.pooling.windows import real_axes

BANK = 4
SLOTS = 4
"""Tables hold a multiple of this many, which is the most that a loop sums at once."""
_LEAST_ACROSS = 8
_SHORT_ROW = 64
_MAX_PHASES = 64
_STEP_IN_TAPS = 4
"""What a step of doubling costs for each cell (measured on Zen 5)."""


class PhasedAxis(NamedTuple):
    """A forward window, each of whose outputs is a result cell for each phase.

    An input gradient has a phase for each remainder of its stride. Anything else has one.
    """

    axis: Axis
    phases: tuple[tuple[range, range], ...]
    """The positions in the window that each one reads, and the taps that multiply them."""
    taps: int
    """Of the weight."""
    cells: int
    """Of the result."""

    @classmethod
    def forward(cls, axis: Axis) -> Self:
        phase = range(0, axis.span, axis.dilation), range(axis.taps)
        return cls(axis, (phase,), axis.taps, axis.out)

    @classmethod
    def transposed(cls, axis: Axis) -> Self:
        found = [axis.phase(remainder) for remainder in range(axis.stride)]
        before = max(phase.axis.before for phase in found if phase.taps)
        phases = []
        for _, taps, window in found:
            first = before - window.before
            phases.append((range(first, first + window.span, window.dilation), taps))
        span = 1 + max(positions[-1] for positions, taps in phases if taps)
        merged = Axis(axis.out, span, before=before, out=ceil_div(axis.size, axis.stride))
        return cls(merged, tuple(phases), axis.taps, axis.size)

    def result(self, outputs: range) -> range:
        """The cells that some consecutive outputs are."""
        count = len(self.phases)
        return range(self.cells)[outputs.start * count : outputs.stop * count]

    def part(self, outputs: range) -> Self:
        return self._replace(axis=self.axis.part(outputs), cells=len(self.result(outputs)))


def phased_axes(problem: Problem) -> tuple[PhasedAxis, ...]:
    if problem.kind in ("grad_input", "avg_pool_grad"):
        require(prod(axis.stride for axis in problem.axes) <= _MAX_PHASES)
        return tuple(map(PhasedAxis.transposed, problem.axes))
    # An average's divisor counts taps that `real_axes` leaves out.
    axes = real_axes(problem) if "max" in problem.kind else problem.axes
    return tuple(map(PhasedAxis.forward, axes))


class Walk(NamedTuple):
    """What is the same for every tile of a problem."""

    dtype: DType
    source: DType
    """Of the array that tiles are staged from."""
    channels: int
    """That each output sums over."""
    filters: int
    """Results in a group."""
    across: bool
    turned: bool
    """Whether the arrays are channels-last, and the tiles channels-first."""
    lane_axis: int
    """The spatial axis that the lanes lie along, joined with any after it. The rank if `across`."""
    step: int
    """Between the cells that neighbouring lanes read."""
    woven: bool
    """Whether two phases alternate along the lanes."""
    row_axis: int
    rows: int
    """Members of a bank that differ only in their place along `row_axis`."""
    finds: Literal["indices", "gradient"] | None
    """What the winners of max pooling are searched for."""
    doubling: bool
    """Whether that search widens all windows step by step, rather than trying every tap."""

    @classmethod
    def of(cls, problem: Problem, axes: tuple[PhasedAxis, ...]) -> Self:
        channels, filters = problem.channels, problem.filters
        if problem.transposed:
            channels, filters = filters, channels
        last = problem.channels_last
        across = last and channels == filters == 1 and problem.groups >= _LEAST_ACROSS
        turned = last and not across and problem.groups * max(channels, filters) > 1

        lane_axis, step, woven = len(axes), 1, False
        if not across:
            lane_axis = _lane_axis(axes, joining=not turned)
            axis, phases = axes[lane_axis][:2]
            step, woven = axis.stride if axis.out > 1 else 1, len(phases) > 1

        # Rows share the most where windows overlap the most.
        tall = [n for n, along in enumerate(axes[:lane_axis]) if along.axis.out > 1]
        overlaps = {n: (axes[n].axis.taps / axes[n].axis.stride, n) for n in tall}
        row_axis = max(tall, key=overlaps.__getitem__, default=min(lane_axis, len(axes) - 1))
        members = filters * prod(len(along.phases) for along in axes)
        rows = 1 if problem.kind in ("max_pool", "max_pool_grad", "avg_pool") else BANK // members
        finds, doubling = _search(problem, axes)
        dtype, source = _dtypes(problem, finds)
        slots = across, turned, lane_axis, step, woven
        return cls(
            dtype, source, channels, filters, *slots, row_axis, max(1, rows), finds, doubling
        )

    def order(self, rank: int) -> Shape:
        """Of a tile's axes ``(N, G, C, *spatial)`` in memory."""
        return (0, *range(3, 3 + rank), 2, 1) if self.across else tuple(range(3 + rank))

    def array_order(self, rank: int) -> Shape:
        """The same for the arrays."""
        return (0, *range(3, 3 + rank), 1, 2) if self.turned else self.order(rank)


def doubling_steps(axes: Iterable[Axis]) -> int:
    return sum((axis.taps - 1).bit_length() for axis in axes)


def _search(
    problem: Problem, axes: tuple[PhasedAxis, ...]
) -> tuple[Literal["indices", "gradient"] | None, bool]:
    if problem.kind != "max_pool_grad" and problem.dtypes.indices is None:
        return None, False
    windows = [along.axis for along in axes]
    by_tap = prod(axis.taps / min(axis.stride, axis.span) for axis in windows)
    doubling = _STEP_IN_TAPS * max(1, doubling_steps(windows)) < by_tap
    return "gradient" if problem.transposed and not doubling else "indices", doubling


def _dtypes(problem: Problem, finds: str | None) -> tuple[DType, DType]:
    """`Walk.dtype` and `Walk.source`."""
    dtype, given = problem.sum_dtype, problem.dtypes
    sources = {"grad_input": given.y, "max_pool_grad": given.values, "avg_pool_grad": dtype}
    source = sources.get(problem.kind, given.x)
    if "max" in problem.kind:  # Cells are compared as floats that hold them exactly.
        require(source.kind == "f" or is_half(source) or source.itemsize <= 4)
        compared = FLOAT32 if is_half(source) else np.promote_types(source, FLOAT32)
        dtype = dtype if finds == "gradient" else compared
        require(compared.itemsize <= dtype.itemsize)
    require(dtype in (FLOAT32, FLOAT64))
    require(problem.kind == "max_pool" or problem.sum_dtype.kind == "f")
    return dtype, source if source.kind in "iuf" and not is_half(source) else dtype


def _lane_axis(axes: tuple[PhasedAxis, ...], joining: bool) -> int:
    """Short rows that no window slides along, such as the colours of pixels, are joined."""
    number, length = len(axes) - 1, axes[-1].cells
    while joining and number and length < _SHORT_ROW:
        inner, outer = axes[number], axes[number - 1]
        plain = all(along.axis.stride == len(along.phases) == 1 for along in (inner, outer))
        if not (plain and inner.axis.taps == 1 and not inner.axis.padded):
            break
        number, length = number - 1, length * outer.cells
    return number
