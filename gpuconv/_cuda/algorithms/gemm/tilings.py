"""The compile-time shape of ``halo.cu`` for a layer."""

from collections.abc import Iterator
from itertools import product
from math import lcm
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cuda.model import Card

from .boxes import best_box
from .layers import Layer

THREADS = 128
STAGES = 3
_MOST_COLUMNS = 128
_SUM_REGISTERS = 128
_PART_REGISTERS = 32
"""That three TF32 products take away from the sums."""
_STAGE_VECTORS = 768
"""Of 16 bytes, in one stage of weights."""
_BATCH_REGISTERS = 64
"""That hold loads in flight."""
_SLACKS = 1.25, 1.12, 1
"""Room in the halo for boxes that suit an odd size better than the ideal one does."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    planes: int
    """Chunks of each position in a slab."""
    steps: int
    """Pairs of chunks in a stage of weights."""
    rounds: int
    """Stages in a slab."""
    positions: int
    """The most in a halo."""
    passes: int
    """Over THREADS positions, whose loads are in flight together."""
    shared_bytes: int
    split_shared_bytes: int
    """When it writes partial sums, which may be wider than results."""
    registers: int

    @property
    def chunks(self) -> int:
        """In a slab, filler included."""
        return 2 * self.steps * self.rounds

    @property
    def label(self) -> str:
        return f"halo,{self.rows}x{self.columns},planes={self.planes}"


def _widths(layer: Layer) -> set[int]:
    """Columns of a block that waste the fewest."""
    unit = lcm(64 if layer.core.name == "wgmma" else 8, layer.interleave or 1)
    counts = (ceil_div(layer.columns, max(unit, most // unit * unit)) for most in (32, 64, 128))
    return {round_up(ceil_div(layer.columns, count), unit) for count in counts}


def _depths(layer: Layer) -> set[int]:
    """Planes of a slab that waste the fewest."""
    return {ceil_div(layer.planes, ceil_div(layer.planes, most)) for most in (1, 2, 4, 8)}


def _stage(layer: Layer, rows: int, columns: int, planes: int) -> tuple[int, int]:
    """The steps and rounds with the least filler. A barrier costs about a third of a step."""
    needed = ceil_div(planes * layer.taps, 2)
    most = min(9, max(1, _STAGE_VECTORS // (2 * layer.parts * columns)))
    if layer.core.name == "wgmma":  # It holds all of a stage's rows in registers.
        most = min(most, _BATCH_REGISTERS * 16 // rows)
    steps = min(range(1, most + 1), key=lambda steps: ceil_div(needed, steps) * (steps + 0.35))
    return steps, ceil_div(needed, steps)


def _tiling(layer: Layer, rows: int, columns: int, planes: int, positions: int) -> Tiling:
    steps, rounds = _stage(layer, rows, columns, planes)
    loaded = planes * layer.chunk * ceil_div(layer.source_bytes, 4)
    passes = max(1, min(_BATCH_REGISTERS // loaded, ceil_div(positions, THREADS)))
    # Neighbouring threads write the planes of one position, which must start in different banks.
    positions = round_up(positions, 8) + layer.channels_last * (planes > 1) * max(1, 8 // planes)
    tables = 20 * rows + 24 * columns + 8 * positions * layer.fold + 8 * steps * rounds + 32
    factors = 16 * layer.parts * (planes * positions + STAGES * 2 * steps * columns)
    cells = (rows + 16) * columns if layer.interleave else rows * (columns | 8)
    whole, split = (
        tables + max(factors, cells * n) for n in (layer.result_bytes, layer.sums.itemsize)
    )
    sums = rows * columns * layer.sums.itemsize // 4 // THREADS
    registers = min(
        255,
        sums + max(passes * loaded, 32 * layer.parts) + 40 + _PART_REGISTERS * layer.core.tf32x3,
    )
    return Tiling(rows, columns, planes, steps, rounds, positions, passes, whole, split, registers)


def _is_feasible(layer: Layer, rows: int, columns: int, planes: int) -> bool:
    """Whether registers hold the sums and a pass of loads, and a slab is no long sum by itself."""
    sums = (
        rows * columns * layer.sums.itemsize // 4 // THREADS + _PART_REGISTERS * layer.core.tf32x3
    )
    loaded = planes * layer.chunk * layer.source_bytes // 4
    short = planes * layer.chunk * layer.taps <= LONGEST_RUN
    return (
        short and columns <= _MOST_COLUMNS and sums <= _SUM_REGISTERS and loaded <= _BATCH_REGISTERS
    )


def _tilings(layer: Layer, card: Card) -> Iterator[Tiling]:
    plenty = (1, *[1 << 12] * len(layer.slides))
    half = card.shared_per_multiprocessor // 2 - 1024
    for rows, columns, planes in product((256, 192, 128, 64), _widths(layer), _depths(layer)):
        if not _is_feasible(layer, rows, columns, planes):
            continue
        ideal = best_box(layer.slides, plenty, rows, 1 << 30, 0.25).positions
        for slack in _SLACKS:
            tiling = _tiling(
                layer, rows, columns, planes, min(int(ideal * slack), rows * layer.taps)
            )
            if tiling.shared_bytes <= half:
                break
        if tiling.split_shared_bytes <= card.shared_per_block:
            yield tiling


@caches.cached
def tilings(layer: Layer, card: Card) -> list[Tiling]:
    """All that fit the card."""
    return sorted(_tilings(layer, card), reverse=True)
