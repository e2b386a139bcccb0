"""The tile, the ring and the splits of ``gemm.cu``, what each costs, and the menu of "auto"."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._cuda.algorithms import split_k
from gpuconv._cuda.model import LATENCY_CLOCKS, Card

from .cores import Core, Tile
from .costs import Work, launch_seconds

_LINE = 128
"""Bytes."""
_GATHER_REUSE = 64
"""Products for each gathered cell, below which copying takes over a fifth of the main loop."""
_WAVES = 0, 0.5, 1, 2
"""Of blocks, to be reached by splitting the terms."""
_SMALL, _LARGE = 1 << 10, 1 << 17
"""The rows, or the terms of a weight gradient, for which the menu's tiles are chosen."""


class Dimensions(NamedTuple):
    """Of the GEMM of each group and stride phase."""

    core: Core
    terms_adjacent: bool
    rows: int
    columns: int
    terms: int
    """Of the phase with the most."""
    evenness: float
    """The average phase's terms, as a share of those."""
    repeats: int
    """Groups times phases."""
    sums: DType
    result_bytes: int
    factor_bytes: int = 0
    gathered: tuple[bool, bool] = (False, False)
    """The source, and the weight."""


class Ring(NamedTuple):
    tile: Tile
    stages: int

    def can_gather(self, gathered: tuple[bool, bool]) -> bool:
        rows, columns = self.tile[:2]
        return (gathered[0] * rows + gathered[1] * columns) * _GATHER_REUSE <= rows * columns


class Launch(NamedTuple):
    seconds: float
    sum_seconds: float
    """Of the second pass, if there are several splits."""
    ring: Ring
    shared_bytes: int
    resident: int
    splits: int
    split_tiles: int
    waves: float
    """Of blocks, that the splits are meant to make."""

    @property
    def label(self) -> str:
        tile, stages = self.ring
        return f"{tile.rows}x{tile.columns},stages={stages},waves={self.waves}"


def rings(size: Dimensions, card: Card) -> Iterator[Ring]:
    core = size.core
    # `wgmma` returns at once, so with one tile ahead it would wait for its copies at once too.
    depths = (4,) if core.name == "wgmma" else (2, 3) if card.arch >= 80 else (2,)
    for tile, stages in product(core.tiles, depths):
        whole_lines = size.terms_adjacent or tile.columns * core.factor.itemsize >= _LINE
        if (
            whole_lines
            and _shared_bytes(Ring(tile, stages), size.sums.itemsize) <= card.shared_per_block
        ):
            yield Ring(tile, stages)


def _shared_bytes(ring: Ring, result_bytes: int) -> int:
    rows, columns = ring.tile[:2]
    results = max(rows, columns) * (min(rows, columns) * result_bytes + 16) + 9 * rows
    return round_up(max(ring.stages * (rows + columns) * _LINE, results), 1024)


def launches(size: Dimensions, ring: Ring, card: Card, may_split: bool) -> Iterator[Launch]:
    """Long sums are split even without `may_split`."""
    core, tile = size.core, ring.tile
    threads, tiles = core.threads(tile), max(1, ceil_div(size.terms, core.depth))
    blocks = ceil_div(size.rows, tile.rows) * ceil_div(size.columns, tile.columns) * size.repeats
    cells = size.rows * size.columns * size.repeats
    wave = card.multiprocessors * card.resident_blocks(
        threads, tile.registers, _shared_bytes(ring, 1)
    )
    fewest = split_k.fewest_splits(size.sums, tiles, core.depth)
    lengths: dict[int, float] = {}
    for waves in _WAVES if may_split else _WAVES[:1]:
        count = min(int(waves * wave) // blocks, tiles // 2)
        if count < fewest > 1 and waves:  # Fill the last wave.
            count = min(round_up(fewest * blocks, int(waves * wave) or 1) // blocks, tiles)
        lengths.setdefault(ceil_div(tiles, max(fewest, count)), waves)
    for length, waves in lengths.items():
        splits = ceil_div(tiles, length)
        cell = size.sums.itemsize if splits > 1 else size.result_bytes
        shared = _shared_bytes(ring, cell)
        resident = card.resident_blocks(threads, tile.registers, shared)
        seconds = launch_seconds(
            card,
            _work(size, ring, length * size.evenness, cell),
            blocks=blocks * splits,
            resident=resident,
            nbytes=size.factor_bytes + splits * cells * cell,
        )
        summing = split_k.sum_seconds(card, cells, splits, size.sums, False) if splits > 1 else 0
        yield Launch(seconds, summing, ring, shared, resident, splits, length, waves)


def _work(size: Dimensions, ring: Ring, tiles: float, result_bytes: int) -> Work:
    """A block's, with the instruction counts of the compiled kernel."""
    core, tile = size.core, ring.tile
    warps, cells, lines = core.threads(tile) // 32, tile.rows * tile.columns, sum(tile[:2])
    gathered = size.gathered[0] * tile.rows + size.gathered[1] * tile.columns
    copies = (9 * lines + 2 * core.chunk * gathered) / 4
    # A warp reads each of its lines once. FMA lanes each read their own rows, and a warpgroup's
    # four warps share theirs.
    reads = (
        warps
        * (tile.warp_rows + tile.warp_columns)
        * {"fma": 3, "mma": 1, "wgmma": 0.25}[core.name]
    )
    if core.name == "fma":
        arithmetic = cells * core.depth / 32 + reads / 2
    else:
        rounding = core.factor.itemsize == 4 and core.transform == "convert"
        arithmetic = cells / 32 * (3.5 if core.tf32x3 else 1) + reads * (0.25 + rounding)
    multiplying = cells * core.depth / core.rate
    # With one stage ahead, only this tile's arithmetic hides the next one's latency.
    exposed = max(0, 1.3 / (ring.stages - 1) - multiplying / LATENCY_CLOCKS)
    return Work(
        threads=32 * warps,
        multiplying=core.clocks(tiles * cells * core.depth),
        looping=tiles * (arithmetic * (core.name != "wgmma") + copies + 50 * warps),
        other=cells / 32 * 16 + 300 * warps,
        wavefronts=tiles * (reads + 2 * lines + gathered) + cells / 8,
        read=tiles * (lines + 0.3 * gathered) * _LINE,
        written=cells * result_bytes,
        waits=2 + tiles * exposed,
        barriers=tiles,
    )


def menu(size: Dimensions, gradient: bool, card: Card) -> dict[Ring, bool]:
    """The rings for a layer at any size, and whether each may split its sums."""
    layer = size._replace(factor_bytes=0, gathered=(False, False))
    if gradient:  # Its rows and columns are those of the weight.
        return {_best_ring(layer._replace(terms=_LARGE), card): True}
    large, small = (_best_ring(layer._replace(rows=rows), card) for rows in (_LARGE, _SMALL))
    return {large: False, small: True}


@caches.cached
def _best_ring(size: Dimensions, card: Card) -> Ring:
    every = (one for ring in rings(size, card) for one in launches(size, ring, card, True))
    return min(every, key=lambda one: one.seconds + one.sum_seconds).ring
