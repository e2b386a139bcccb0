"""The extreme over a footprint of any shape: ``footprint.cu``."""

from collections.abc import Mapping
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from gpuconv._core.algorithm import require
from gpuconv._core.chain.arithmetic import Branch
from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.geometry import PaddingMode, ceil_div
from gpuconv._core.passes import Footprint
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.tensor import Tensor

from . import strips
from .strips import Axes, Sweep, Tiling
from .vocabulary import Halo, Piece, Run, listed, rounding

_ROWS = 16
_PIECE_ROWS = 33
"""A piece this tall needs a column of 48 registers, with the rows of the strip."""
_BASE_REGISTERS = 32
"""An estimate."""
_TABLE_BYTES = 60 << 10
"""Of the 64 KiB of constant memory."""


class _Run(NamedTuple):
    """Cells of one height that follow one another along y. It starts at (y, x) of its piece."""

    length: int
    y: int
    x: int
    height: float


def sweep(card: Card, branch: Branch, x: Tensor, out: Tensor) -> Sweep:
    """The launch that runs a branch's one pass. It may raise `Unsupported`."""
    (step,) = branch.passes
    window = step.window
    assert isinstance(window, Footprint)
    require(all(np.isfinite(run.height) for run in window.runs))
    longest_first = sorted(window.padding, key=lambda axis: -window.shape[axis])
    axes = strips.name_axes(longest_first, x, out)
    sums, channels = strips.register_dtype([step.dtype]), axes.channel.size
    heights, before = _dense(window, axes)

    # Up to a quarter of a block's strips are halo.
    threads = 256 if heights.shape[2] * channels > 24 and sums.itemsize == 4 else 128
    tall = _even_part(heights.shape[1], _PIECE_ROWS)
    wide = _even_part(heights.shape[2], threads // 4 // channels + 1)
    corners = product(*map(range, (0, 0, 0), heights.shape, (1, tall, wide)))
    pieces = {
        (z - before[0], y - before[1], x - before[2]): runs
        for z, y, x in corners
        if (runs := _runs(heights[z, y : y + tall, x : x + wide]))
    }
    constants = {
        "REDUCE": f"Reduce::{window.op}",
        "ROUNDING": rounding(step),
        "FLAT": window.flat,
        **_tables(pieces, threads, channels, sums),
    }

    rows = 1 if axes.thin else _ROWS
    column, words = rows + tall - 1, sums.itemsize // 4
    registers = _BASE_REGISTERS + (column + 2 * rows) * words
    useful = threads - (wide - 1) * channels
    tiling = Tiling(rows, threads, useful, registers, column * threads * sums.itemsize)
    # A piece is loaded once, shared once for each length, and looked up once for each run.
    accesses = sum(
        (1.5 + len({run.length for run in runs}) * words) * column / rows + len(runs) * words
        for runs in pieces.values()
    )
    nbytes = branch.source.dtype.itemsize + step.result.dtype.itemsize
    clocks = strips.clocks(card, tiling, nbytes, accesses / 32)

    unused: PaddingMode = "replicate"
    modes = tuple(window.mode if taps > 1 else unused for taps in heights.shape)
    with np.errstate(over="ignore"):
        cval = np.array([window.cval], sums)
    halos = Halo(), Halo(0, tall - 1), Halo(0, wide - 1)
    return Sweep("footprint", constants, cval, axes, halos, modes, tiling, clocks)


def _even_part(cells: int, most: int) -> int:
    return ceil_div(cells, ceil_div(cells, most))


def _tables(
    pieces: Mapping[tuple[int, int, int], list[_Run]], pitch: int, channels: int, sums: DType
) -> dict[str, str]:
    """The kernel's lists, from the runs of the piece at each offset."""
    every = [run for runs in pieces.values() for run in runs]
    lengths = _lengths({run.length for run in every})
    counts = [sum(run.length == n for run in runs) for runs in pieces.values() for n in lengths]
    heights = {height: n for n, height in enumerate(sorted({run.height for run in every}))}
    nbytes = 16 * len(pieces) + 4 * (len(counts) + len(every)) + sums.itemsize * len(heights)
    require(every and nbytes <= _TABLE_BYTES)
    require(not is_whole(sums) or max(map(abs, heights)) < 2**53)
    placed = (Piece(*at, lengths.index(runs[-1].length) + 1) for at, runs in pieces.items())
    found = (Run(run.y * pitch + run.x * channels, heights[run.height]) for run in every)
    return {
        "LENGTHS": listed("int", lengths),
        "PIECES": listed("Piece", placed),
        "FIRSTS": listed("int", accumulate(counts, initial=0)),
        "RUNS": listed("Run", found),
        "HEIGHTS": listed("double", heights),
    }


def _dense(window: Footprint, axes: Axes) -> tuple[Array, list[int]]:
    """The heights along z, y and x, with NaN outside the footprint; and the index of its centre."""
    heights = np.full(window.shape, np.nan)
    for start, length, height in window.runs:
        index: list[int | slice] = [*start]
        index[window.axis] = slice(start[window.axis], start[window.axis] + length)
        heights[tuple(index)] = height
    named = [extent.axis for extent in (axes.z, axes.y, axes.x)]
    present = [axis for axis in named if axis is not None]
    shape = [1 if axis is None else window.shape[axis] for axis in named]
    before = [0 if axis is None else window.before[axis] for axis in named]
    return np.moveaxis(heights, present, range(len(present))).reshape(shape), before


def _runs(heights: Array) -> list[_Run]:
    """The runs along y of a piece's heights, the shortest first."""
    columns = np.pad(heights.T, [(0, 0), (1, 1)], constant_values=np.nan)
    cells = columns[:, 1:-1]
    real = ~np.isnan(cells)
    xs, firsts = np.nonzero(real & (cells != columns[:, :-2]))
    _, lasts = np.nonzero(real & (cells != columns[:, 2:]))
    fields = lasts - firsts + 1, firsts, xs, cells[xs, firsts]
    return sorted(map(_Run, *(field.tolist() for field in fields)))


def _lengths(wanted: set[int]) -> list[int]:
    """These lengths in order from 1, with others between where one would more than double."""
    lengths = [1]
    for length in sorted(wanted):
        while lengths[-1] < length:
            lengths.append(min(length, 2 * lengths[-1]))
    return lengths
