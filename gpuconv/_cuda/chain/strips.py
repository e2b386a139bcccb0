"""What ``chain_strips.cuh`` needs: which axis is which, how a result is stored, and the launch."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._core.algorithm import require
from gpuconv._core.call import merged_stride
from gpuconv._core.chain.arithmetic import TypedFilter, TypedPass
from gpuconv._core.dtypes import FLOAT32, Array, DType, is_whole, sum_dtype
from gpuconv._core.geometry import PaddingMode, ceil_div
from gpuconv._core.passes import Pass
from gpuconv._cuda.model import LAUNCH_SECONDS, Card, overlapped
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._cuda.runtime.program import INT32, Divisor, Program
from gpuconv._cuda.runtime.tensor import Tensor

from .vocabulary import Halo, Rounding, listed

_MAX_CHANNELS = 4
"""Up to so many unfiltered cells, as of colours, may lie between two places along x."""
_THIN = 2
"""Along an axis this short, strips have one row."""

# These are estimates.
_MEMORY_EFFICIENCY = 0.88
_SATURATING_WARPS = 16
_BLOCK_START_PLANES = 2
"""What it costs a block to find its place and wait for its first loads."""


class Extent(NamedTuple):
    """An axis of the array, with any unfiltered ones that continue it in memory."""

    axis: int | None = None
    size: int = 1


class Axes(NamedTuple):
    z: Extent
    y: Extent
    x: Extent
    channel: Extent
    batch: tuple[Extent, ...]

    @property
    def thin(self) -> bool:
        return self.y.size <= _THIN


class Tiling(NamedTuple):
    rows: int
    """Of a thread's strip."""
    threads: int
    useful: int
    """The threads of a block that store results. The others only load its halo."""
    registers: int
    """An estimate."""
    shared_bytes: int

    def resident(self, card: Card) -> int:
        return card.resident_blocks(self.threads, self.registers, self.shared_bytes)


class Sweep(NamedTuple):
    """One launch, but for its arrays and what it does with its results."""

    kernel: str
    constants: Mapping[str, Any]
    """Besides those of ``chain_strips.cuh``."""
    numbers: Array
    """The weights and `cval`, in the dtype of the arithmetic."""
    axes: Axes
    halos: tuple[Halo, Halo, Halo]
    modes: tuple[PaddingMode, ...]
    """These two are for z, y and x."""
    tiling: Tiling
    clocks: float
    """Of one multiprocessor for each cell, memory included. An estimate."""


class Ending(NamedTuple):
    """How a launch joins its terms. By default it stores its one term as it is."""

    signs: tuple[int, ...] = (1,)
    join: str = "sum"
    total: DType | None = None
    """The dtype in which it joins them, if not that of its arithmetic."""
    prior: Tensor | None = None
    prior_sign: int = 0
    rounding: Rounding = Rounding()
    misfit: Tensor | None = None
    """The flag of a result that must be checked."""


def name_axes(filtered: Sequence[int], x: Tensor, out: Tensor) -> Axes:
    """The fastest axis of `out` is x. The other filtered axes are y and z, in their given order."""
    extents = _extents(filtered, x, out)
    channel = Extent()
    fastest, following = [*extents, Extent()][:2]
    is_colour = fastest.axis not in filtered and fastest.size <= _MAX_CHANNELS
    if is_colour and following.axis in filtered:
        channel = extents.pop(0)
    along_x, *others = extents
    named = [extent for axis in filtered for extent in others if extent.axis == axis]
    require(len(named) <= 2)
    if not named and others:
        named = [max(others, key=lambda extent: extent.size)]
    along_y, along_z, *_ = *named, Extent(), Extent()
    batch = tuple(extent for extent in others if extent not in named)
    return Axes(along_z, along_y, along_x, channel, batch)


def _extents(filtered: Collection[int], x: Tensor, out: Tensor) -> list[Extent]:
    """The fastest first. Axes of one cell come last, and only if they are filtered."""
    runs: list[list[int]] = []
    for axis in reversed(memory_order(out)):
        if out.shape[axis] == 1:
            continue
        longer = [axis, *runs[-1]] if runs else []
        sizes = tuple(out.shape[each] for each in longer)
        strides = (tuple(array.strides[each] for each in longer) for array in (x, out))
        unfiltered = longer and not any(each in filtered for each in longer)
        if unfiltered and all(merged_stride(sizes, each) is not None for each in strides):
            runs[-1] = longer
        else:
            runs.append([axis])
    runs += [[axis] for axis in filtered if out.shape[axis] == 1]
    return [Extent(run[-1], prod(out.shape[axis] for axis in run)) for run in runs] or [Extent()]


def register_dtype(dtypes: Collection[DType]) -> DType:
    """One dtype of 32 or 64 bits that holds all of these."""
    dtype = np.result_type(*map(sum_dtype, dtypes))
    require(is_whole(dtype) or not any(is_whole(each) and each.itemsize == 8 for each in dtypes))
    return INT32 if is_whole(dtype) and dtype.itemsize < 4 else dtype


def arithmetic_dtype(step: TypedPass) -> DType:
    """Where float32 is exact on whole numbers so is int32, which needs no conversions."""
    weights = step.window.weights if isinstance(step.window, Pass) else ()
    whole = step.source.whole and step.result.whole and all(weight % 1 == 0 for weight in weights)
    return INT32 if whole and step.dtype == FLOAT32 else step.dtype


def clocks(card: Card, tiling: Tiling, nbytes: int, *pipes: float) -> float:
    """A multiprocessor's clocks for one cell, from its bytes and a thread's clocks in each pipe."""
    warps = tiling.resident(card) * tiling.threads / 32
    busy = overlapped(*pipes) * tiling.threads / tiling.useful
    rate = card.bandwidth * _MEMORY_EFFICIENCY / card.clock / card.multiprocessors
    return overlapped(busy / min(1, warps / _SATURATING_WARPS) ** 0.5, nbytes / rate)


def launch(
    program: Program,
    filter: TypedFilter,
    sweep: Sweep,
    source: Tensor,
    result: Tensor,
    ending: Ending,
) -> None:
    card, axes, tiling = program.card, sweep.axes, sweep.tiling
    z_halo, y_halo, x_halo = sweep.halos
    batch, channels = axes.batch or (Extent(),), axes.channel.size
    width, strips = (axes.x.size + sum(x_halo)) * channels, ceil_div(axes.y.size, tiling.rows)
    length = width * strips * prod(extent.size for extent in batch)
    blocks = ceil_div(length - sum(x_halo) * channels, tiling.useful)
    segment = _segment(card, tiling, blocks, axes.z.size, sum(z_halo)) if any(z_halo) else 1

    def steps(tensor: Tensor) -> dict[str, Any]:
        def step(extent: Extent) -> int:
            return 0 if extent.axis is None else tensor.steps[extent.axis]

        along = [step(axes.z), step(axes.y), step(axes.x)]
        return {"along": along, "channel": step(axes.channel), "batch": [*map(step, batch)]}

    line = {
        "sizes": [axes.z.size, axes.y.size, axes.x.size],
        "length": length,
        "blocks": Divisor(blocks),
        "width": Divisor(width),
        "strips": Divisor(strips),
        "batch": [Divisor(extent.size) for extent in batch],
        "source": steps(source),
        "prior": steps(ending.prior or result),
        "result": steps(result),
        "segment": segment,
    }
    modes = [get_args(PaddingMode).index(mode) for mode in sweep.modes]
    reproducible = filter.reproducible
    program.launch(
        sweep.kernel,
        {
            "RANK": 3,
            "MODES": sum(mode << 3 * axis for axis, mode in enumerate(modes)),
            "TRANSPOSED": False,
            "ROWS": tiling.rows,
            "USEFUL": tiling.useful,
            "BLOCKS": card.promised_blocks(tiling.threads, tiling.registers, tiling.resident(card)),
            "CHANNELS": channels,
            "BATCH_AXES": len(batch),
            "Z_HALO": z_halo,
            "Y_HALO": y_halo,
            "X_HALO": x_halo,
            "Source": source.dtype,
            "Sum": sweep.numbers.dtype,
            "Prior": (ending.prior or result).dtype,
            "Total": ending.total or sweep.numbers.dtype,
            "Result": result.dtype,
            "OMIT_NAN": filter.omit_nan,
            "REPRODUCIBLE": reproducible,
            "JOIN": f"Join::{ending.join}",
            "SIGNS": listed("int", ending.signs),
            "PRIOR_SIGN": ending.prior_sign,
            "TOTAL_ROUNDING": ending.rounding,
            "CHECKED": ending.misfit is not None,
            "NUMBERS": sweep.numbers.size,
            **sweep.constants,
        },
        [source, ending.prior, result, ending.misfit],
        {"numbers": sweep.numbers, "line": line},
        blocks=blocks * ceil_div(axes.z.size, segment),
        threads=tiling.threads,
        shared_bytes=tiling.shared_bytes,
        seconds=LAUNCH_SECONDS + sweep.clocks * result.size / card.multiprocessors / card.clock,
        contract=not reproducible,
    )


def _segment(card: Card, tiling: Tiling, blocks: int, planes: int, halo: int) -> int:
    """Planes for one block. Short segments fill the card evenly, but each loads its own halo."""
    resident, warps = tiling.resident(card), tiling.threads / 32

    def wave(together: int) -> float:
        return float(together / min(1, together * warps / _SATURATING_WARPS) ** 0.5)

    def cost(segment: int) -> float:
        share = ceil_div(blocks * ceil_div(planes, segment), card.multiprocessors)
        full, rest = divmod(share, resident)
        waves = full * wave(resident) + (wave(rest) if rest else 0)
        return waves * (segment + halo + _BLOCK_START_PLANES)

    counts = range(1, min(planes, resident * card.multiprocessors) + 1)
    return min(dict.fromkeys(ceil_div(planes, count) for count in counts), key=cost)
