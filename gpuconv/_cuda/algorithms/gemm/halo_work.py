"""What one block of ``halo.cu`` does, with the instruction counts of the compiled kernel."""

from math import ceil
from typing import NamedTuple

from gpuconv._core.geometry import ceil_div
from gpuconv._cuda.model import GEMM

from .boxes import BANKS, Box
from .costs import Work
from .layers import Layer
from .tilings import THREADS, WARPS, Tile, Tiling, step_loads


class _Counts(NamedTuple):
    """Of a whole block."""

    instructions: float
    wavefronts: float
    nbytes: float
    """To or from L2."""


def _step(layer: Layer, tiling: Tiling, box: Box) -> _Counts:
    """Copying the weights of one, and multiplying."""
    core, (m, n) = layer.core, tiling.tile.warp_tiles
    of_rows, of_columns = (loads * layer.parts for loads in step_loads(layer, tiling.tile))
    reading_rows = 4 * of_rows * (1 + box.conflicts) + 1 / layer.stack_window(tiling.tile.stack)[0]
    each = 3 + 5 / tiling.ring.run_steps if core.tf32x3 else 5 if layer.parts > 1 else 1
    if core.name == "fma":
        loads = 4 * (m + n) * layer.parts
        instructions, wavefronts = 8.0 * m * n * layer.chunk + loads + 8 * m, 2.0 * loads
    elif core.name == "wgmma":  # One instruction does eight tiles, and reads their columns itself.
        instructions = m * (each * n / 8 + 2)
        wavefronts = reading_rows + (3 if core.tf32x3 else 1) * m * n / 2
    else:
        instructions = each * m * n + 2 * of_rows + of_columns + 2
        wavefronts = reading_rows + 4 * of_columns
    weights = 32 * layer.parts * tiling.tile.columns
    return _Counts(WARPS * instructions, WARPS * wavefronts + weights / 64, weights)


def _loads(layer: Layer, planes: int, box: Box, width: int) -> tuple[float, float]:
    """The wavefronts in which a warp loads a plane of its pieces, and the bytes of a slab."""
    last, size = layer.slides[-1], layer.source_bytes
    channels = min(layer.channels, layer.plane_channels)
    distinct = min(layer.fold, last.stride)  # Other folded taps read the cells of the next sites.
    nbytes = box.sites * distinct * planes * channels * size
    if layer.vectors:
        return layer.chunk * size / 4, nbytes

    # In cells of the source: those that are adjacent, and those that one load of a warp spans.
    whole_lines = box.shape[-1:] in ((), (width,))
    adjacent = (box.sites if whole_lines else last.sites(box.shape[-1])) * distinct
    spanned = 32 * distinct / layer.fold * max(1, last.stride // (last.taps * layer.fold))
    if layer.channels_last:
        whole_sites = planes * channels >= layer.channels
        adjacent = adjacent * layer.channels if whole_sites else planes * channels
        spanned *= layer.channels / layer.pieces(planes).of_site
    wavefronts = min(8, spanned * size / 128)
    conflicts = min(1, wavefronts * 32 / adjacent)
    return channels * (max(1, wavefronts) + conflicts), nbytes * (1 + 30 / (adjacent * size))


def _slab(layer: Layer, tiling: Tiling, box: Box, width: int) -> _Counts:
    """Staging one."""
    planes, batch = tiling.tile.planes, tiling.batch
    of_site = layer.pieces(planes).of_site
    passes = _passes(layer, tiling, box)
    repeats = max(0, batch - passes) if tiling.prefetch else (batch - 1) / 6
    pieces = WARPS * (passes + repeats) + 0.5  # A warp's at a time.
    slots = pieces * planes / of_site

    loading, nbytes = _loads(layer, planes, box, width)
    loads = 1 if layer.vectors else min(layer.channels, layer.plane_channels)
    rounded = layer.core.name != "fma" and layer.core.factor.itemsize == 4
    converting = layer.plane_channels * (12 if layer.core.tf32x3 else 6 if rounded else 1.5)
    cut = min(1, 7 / box.axes[-1].length) if box.gaps and of_site < BANKS else 0
    storing = max(1, 4 / layer.fold) * layer.parts * (1 + cut)
    return _Counts(
        18 * pieces + slots * (2 + 3 * loads + converting),
        (1.5 if layer.vectors else 3) * pieces + slots * (loading + storing) + nbytes / 128,
        nbytes,
    )


def _passes(layer: Layer, tiling: Tiling, box: Box) -> float:
    """Of the block over the pieces of a slab."""
    return box.sites * layer.fold * layer.pieces(tiling.tile.planes).of_site / THREADS


def _slab_waits(layer: Layer, tiling: Tiling, box: Box, slab_clocks: float) -> float:
    """Beyond its whole batches, about half of the slabs have a tail."""
    passes = ceil(_passes(layer, tiling, box))
    if tiling.prefetch:
        return max(0, passes - tiling.batch) + max(0, 1 - slab_clocks / GEMM.wait_clocks)
    return 1 if layer.vectors and layer.parts == 1 else ceil_div(passes, tiling.batch) + 0.5


def _results(layer: Layer, tile: Tile, box: Box, width: int) -> _Counts:
    """Storing them all."""
    cells, size = tile.rows * tile.columns, layer.result_bytes
    if layer.stores_directly(size):
        return _Counts(cells / 32 * 6, cells / 32 * 0.65 * size, cells * (size + 3.5))
    if layer.channels_last:
        return _Counts(cells / 32 * 5, cells / 32 * 0.8 * size, cells * (size + 8 / tile.columns))
    whole_lines = box.shape[-1:] in ((), (width,)) and tile.stack == 1
    adjacent = (box.stretch if whole_lines else box.shape[-1]) * layer.interleave or tile.columns
    wavefronts = 3.5 + min(4, 20 / adjacent)
    return _Counts(cells / 32 * 9, cells / 32 * wavefronts, cells * (size + 24 / adjacent))


def block_work(layer: Layer, tiling: Tiling, box: Box, slabs: int, width: int) -> Work:
    """Over so many slabs, in images of `width` outputs."""
    tile, ring = tiling.tile, tiling.ring
    rounds = slabs * ring.rounds
    steps = rounds * ring.steps
    products = steps * tile.rows * tile.columns * 2 * layer.chunk
    step, slab = _step(layer, tiling, box), _slab(layer, tiling, box, width)
    results = _results(layer, tile, box, width)
    setting_up = 150 * WARPS + (tile.rows + 2 * THREADS) / 32 * (20 + 15 * len(layer.slides))
    # The first addition of each run of three products waits for it.
    stalled = steps * tile.rows * tile.columns / 128 / ring.run_steps * layer.core.tf32x3
    return Work(
        threads=THREADS,
        multiplying=layer.core.clocks(products),
        looping=steps * step.instructions + rounds * 40 * WARPS - stalled,
        other=setting_up + slabs * slab.instructions + results.instructions + stalled,
        wavefronts=steps * step.wavefronts + slabs * slab.wavefronts + results.wavefronts,
        read=steps * step.nbytes + slabs * slab.nbytes,
        written=results.nbytes,
        waits=1 + slabs * _slab_waits(layer, tiling, box, products / slabs / layer.core.rate),
        barriers=rounds,
    )
