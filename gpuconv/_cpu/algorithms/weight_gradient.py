"""The loop over the blocks of a weight gradient, when the order of its terms is free.

A tile of the weight is summed in a fixed number of lanes, each over its own share of the windows,
so the bits do not depend on which thread gets where first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuconv._core.caches import ENTRY_BYTES, charge
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, block_shape, box, cut, slices
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.results import finish
from gpuconv._cpu.runtime.scratch import Scratch, arranged
from gpuconv._cpu.runtime.threads import Grid, run_blocks
from gpuconv._cpu.sums import adding_dtype

from .layouts import MatrixLayout
from .matrices import Matrices

_SUM_BYTES = 32 << 20

_Turn = tuple[Array, range]
"""A lane's sums for one tile, and the numbers of the blocks to add to them."""


class Worker(Protocol):
    def add_gradient(self, x: Array, y: Array, target: Array, scratch: Scratch) -> None:
        """Add some windows' terms to their groups' and filters' weight gradient."""


class Blocks(NamedTuple):
    """How an algorithm cuts `y`, and what that takes."""

    workers: Callable[[Block], Sequence[Worker]]
    shape: Shape
    threads: int
    scratch_bytes: int
    taps_major: bool = False


def summed(problem: Problem, blocks: Blocks, dtype: DType) -> Run:
    """Sum in `dtype`. A swapped convolution may bring its bias and ReLU along."""
    extents, tile = problem.shapes.y, blocks.shape[1:3]
    counts = list(map(ceil_div, extents, blocks.shape))
    tiles, per_tile = counts[1] * counts[2], counts[0] * prod(counts[3:])
    totals = adding_dtype(per_tile, dtype)
    tile_bytes = prod(tile) * prod(problem.shapes.weight[2:]) * totals.itemsize
    enough = tiles % blocks.threads == 0 or tiles > 6 * blocks.threads
    lanes = 1 if enough else max(1, min(blocks.threads, per_tile, _SUM_BYTES // tile_bytes))
    at_once = block_shape(counts[1:3], limit=_SUM_BYTES // (lanes * tile_bytes))
    channels, taps = [3], range(4, 4 + problem.rank)
    order = (0, 1, 2, *taps, *channels) if blocks.taps_major else (0, 1, 2, *channels, *taps)

    grid = Grid(extents, blocks.shape, blocks.workers, order=(1, 2, 0, *range(3, len(extents))))

    def work(operands: Operands[Any], turn: _Turn, scratch: Scratch) -> None:
        for number in turn[1]:
            for worker in grid[number]:
                scratch.checkpoint()
                worker.add_gradient(operands.x, operands.y, turn[0], scratch)

    def sum_tiles(operands: Operands[Any], groups: range, filters: range) -> Array:
        shape = (lanes, len(groups), len(filters), *problem.shapes.weight[2:])
        sums = arranged(np.zeros(prod(shape), totals), shape, order)
        turns: list[_Turn] = []
        for g, k in cut(box(shape[1:3]), tile):
            first = (groups[g[0]] // tile[0] * counts[2] + filters[k[0]] // tile[1]) * per_tile
            numbers = range(first, first + per_tile)
            turns += [(sums[i][slices((g, k))], numbers[i::lanes]) for i in range(lanes)]
        run_blocks(partial(work, operands), turns, blocks.threads, blocks.scratch_bytes)
        for lane in sums[1:]:
            sums[0] += lane
        return np.asarray(sums[0])

    def run(operands: Operands[Any]) -> None:
        for some in cut(box(extents[1:3]), (at_once[0] * tile[0], at_once[1] * tile[1])):
            sums, target = sum_tiles(operands, *some), operands.weight[slices(some)]
            bias = None if operands.bias is None else operands.bias[slices(some)]
            sums, target = np.moveaxis(sums, 2, 0), np.moveaxis(target, 2, 0)
            finish(sums, bias, problem.relu, target, problem.dtype)

    return run


def prepare(problem: Problem, layout: MatrixLayout, dtype: DType) -> Run:
    """On BLAS: the forward matrices, multiplied the other way round."""

    def plan(block: Block) -> list[Matrices]:
        at = 3 + layout.axis % problem.rank
        in_bands = len(block[at]) - len(block[at]) % max(1, layout.band)
        banded = (*block[:at], block[at][:in_bands], *block[at + 1 :])
        rest = (*block[:at], block[at][in_bands:], *block[at + 1 :])
        parts = [Matrices(problem, layout, dtype, banded)] if in_bands else []
        if rest[at]:
            # A band that overhangs would multiply zeros by cells that may be NaN. The outputs
            # left over go without, in no more windows at a time than the block has bands.
            shape = list(layout.shape)
            shape[at] //= 1 if layout.kind == "rows" else layout.band
            single = layout._replace(band=1)
            parts += [Matrices(problem, single, dtype, some) for some in cut(rest, tuple(shape))]
            charge(len(parts) * ENTRY_BYTES)
        return parts

    blocks = Blocks(plan, layout.shape, layout.threads, layout.scratch_bytes, layout.taps_major)
    return summed(problem, blocks, dtype)
