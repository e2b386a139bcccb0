"""The tile, the pipeline and the slices of a GEMM, with what each choice is modelled to cost."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._cuda.algorithms.slices import LONGEST_RUN
from gpuconv._cuda.model import L2_BYTES_PER_CLOCK, LATENCY_CLOCKS, Card
from gpuconv._cuda.runtime.tensor import Tensor

from .cores import Shape
from .forms import Gemm

_LINE = 128
"""Bytes."""
_GATHER_REUSE = 64
"""Products for each gathered cell, below which copying takes over a fifth of the main loop."""
_WAVES = 0, 0.5, 1, 2
"""Of blocks, to be reached by slicing the terms."""


class Plan(NamedTuple):
    seconds: float
    sum_seconds: float
    """Of the second pass, if there are several slices."""
    shape: Shape
    stages: int
    shared_bytes: int
    resident: int
    grid: tuple[int, ...]
    """Column blocks, phases along each axis, row blocks and groups."""
    slices: int
    slice_tiles: int
    waves: float
    """Of blocks, that the slices are meant to make."""

    @property
    def label(self) -> str:
        return f"{self.shape.rows}x{self.shape.columns},stages={self.stages},waves={self.waves}"


def plans(gemm: Gemm, result: Tensor, bounded: bool, card: Card) -> Iterator[Plan]:
    """Everything worth trying. If `bounded`, no slice is longer than LONGEST_RUN."""
    core, problem, phases = gemm.core, gemm.problem, gemm.phases()
    samples, _, channels = gemm.source.tensor.shape[:3]
    leads = (samples, gemm.adjacent) if gemm.terms_adjacent else (gemm.adjacent, channels)
    rows = leads[0] * prod(len(axis[0].cells) for axis in phases)
    taps = [[len(phase.taps) for phase in axis] for axis in phases]
    tiles = max(1, ceil_div(leads[1] * prod(map(max, taps)), core.depth))
    evenness = prod(sum(counts) / len(counts) / max(1, *counts) for counts in taps)
    least = ceil_div(tiles * core.depth, LONGEST_RUN) if bounded else 1
    factor_cells = (gemm.source.tensor.size + gemm.weight.tensor.size) * (1 + core.split)
    sums = problem.sum_dtype.itemsize
    # `wgmma` returns at once, so with one tile ahead it would wait for its copies at once too.
    aheads = (2,) if core.name == "wgmma" else (1, 2) if card.arch >= 80 else (1,)

    for shape, ahead in product(core.shapes, aheads):
        if not gemm.terms_adjacent and shape.columns * core.factor.itemsize < _LINE:
            continue
        gathered = gemm.source.gather * shape.rows + gemm.weight.gather * shape.columns
        if gathered * _GATHER_REUSE > shape.rows * shape.columns:
            continue
        threads, stages = core.threads(shape), ahead + 1 + (core.name == "wgmma")
        ring = stages * (shape.rows + shape.columns) * _LINE
        blocks = ceil_div(gemm.columns, shape.columns), ceil_div(rows, shape.rows)
        grid = blocks[0], *map(len, phases), blocks[1], problem.groups
        clocks = _clocks_per_tile(gemm, shape, card)
        ending = (8 * shape.rows * shape.columns + 300 * threads) / card.issue_rate
        exposed = max(0, 1.3 / ahead - clocks / LATENCY_CLOCKS)
        wave = card.multiprocessors * card.resident_blocks(threads, shape.registers, ring)
        slicings: dict[int, float] = {}
        for waves in _WAVES:
            count = max(least, min(int(waves * wave) // prod(grid), tiles // 2))
            slicings.setdefault(ceil_div(tiles, count), waves)
        for slice_tiles, waves in slicings.items():
            slices = ceil_div(tiles, slice_tiles)
            cell = sums if slices > 1 else result.dtype.itemsize
            results = max(shape[:2]) * (min(shape[:2]) * cell + 16) + 9 * shape.rows
            shared = round_up(max(ring, results), 1024)
            if shared > card.shared_per_block:
                continue
            resident = card.resident_blocks(threads, shape.registers, shared)
            written = slices * result.size * cell
            seconds = card.seconds(
                blocks=prod(grid) * slices,
                threads=threads,
                resident=resident,
                clocks=slice_tiles * evenness * clocks + ending,
                waits=2 + slice_tiles * evenness * exposed,
                nbytes=factor_cells * core.factor.itemsize + written,
            )
            summing = (slices > 1) * card.simple_seconds(result.size, 50 + 4 * slices, 1, written)
            yield Plan(
                seconds, summing, shape, stages, shared, resident, grid, slices, slice_tiles, waves
            )


def _clocks_per_tile(gemm: Gemm, shape: Shape, card: Card) -> float:
    """The core, shared memory, the instructions that copy, and L2 each set a limit."""
    core, threads = gemm.core, gemm.core.threads(shape)
    lines = (shape.rows, gemm.source), (shape.columns, gemm.weight)
    copies = sum(8 * count * (9 + 2 * core.chunk if f.gather else 9) for count, f in lines)
    issue = (copies + 50 * threads) / card.issue_rate
    multiply = shape.rows * shape.columns * core.depth / core.rate
    # A warp reads each of its lines once. FMA lanes each read their own rows, and a warpgroup's
    # four warps share theirs.
    reads = threads / 32 * (shape.warp_rows + shape.warp_columns)
    reads *= {"fma": 4, "mma": 1, "wgmma": 0.25}[core.name]
    staged = shape.rows + shape.columns
    fetch = staged * _LINE * (1 + 0.3 * gemm.source.gather) / L2_BYTES_PER_CLOCK / 2
    limits = multiply + issue * (core.name == "fma"), reads + staged, issue, fetch
    return max(limits) + 0.2 * (reads + issue)
