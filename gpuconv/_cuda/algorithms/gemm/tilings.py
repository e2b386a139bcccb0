"""The compile-time shape of ``halo.cu`` for a layer."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import product
from math import ceil, lcm
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cuda.model import GEMM, Card

from .boxes import BANKS, Box, Room, box, shapes, site_terms
from .layers import Layer

THREADS = 128
WARPS = THREADS // 32
_ROWS = 512, 384, 256, 192, 160, 128, 96, 64
_WIDTHS = 32, 48, 64, 96, 128
_MOST_STEPS = 12
"""In one stage of weights."""
_STAGE_VECTORS = 768
"""Of 16 bytes, in one stage of weights. It may have more if the halo leaves room."""
_LONGEST_BATCH = 16
_MOST_RUN_STEPS = 3
"""Of three TF32 products, that the tensor cores add up by themselves."""
_SLACKS = [n / 20 for n in range(40, 19, -1)]
"""Room in the halo for gaps, and for what suits an odd size better than the ideal box does. A
tiling takes the most that costs it no resident block."""
_LEAST_SLACK = 1.4
"""For this much, a tiling gives up a third resident block."""

# In registers. Beyond these limits, ptxas spills in the main loop or waits for loads in turn.
_MOST_REGISTERS = 255
_USABLE = 224
_SCALARS = 40
_LOADS = 64
_LINES = 56
_SUMS = 128
_TF32X3_SUMS = 96
_MMA_SUMS = 160
"""With one product, in a tile of up to _MMA_ROWS rows."""
_MMA_ROWS = 256
_PLAIN_MMA_SUMS = 192
"""If its stacks are short too, its tiles of columns come in pairs, and it has no repair."""
_PREFETCHING_SUMS = 64
_RUN_SUMS_AND_LINES = 176
"""Where several steps of three products make one run."""


class Tile(NamedTuple):
    """What a block multiplies at a time."""

    rows: int
    columns: int
    warps_across: int
    stack: int
    """Outputs along the second-last axis whose rows one lane owns."""
    planes: int
    """Chunks of each site in a slab."""

    @property
    def warp_tiles(self) -> tuple[int, int]:
        """Of 16 rows, and of 8 columns."""
        return self.rows * self.warps_across // WARPS // 16, self.columns // self.warps_across // 8


class Ring(NamedTuple):
    """How the weights stream through shared memory."""

    steps: int
    """Pairs of chunks in a stage."""
    rounds: int
    """Stages in a slab."""
    stages: int
    """In the ring."""
    run_steps: int
    """Steps that the tensor cores add up in one run, if there are three products."""

    @property
    def chunks(self) -> int:
        """In a slab, filler included."""
        return 2 * self.steps * self.rounds


class Tiling(NamedTuple):
    tile: Tile
    ring: Ring
    room: Room
    batch: int
    """Pieces of a slab whose loads a thread has in flight together."""
    prefetch: bool
    registers: int
    shared_bytes: int
    split_shared_bytes: int
    """When it writes partial sums, which may be wider than results."""

    @property
    def label(self) -> str:
        rows, columns, _, stack, planes = self.tile
        return f"halo,{rows}x{columns},stack={stack},planes={planes}"


def _widths(layer: Layer) -> set[int]:
    """Columns of a block that waste the fewest."""
    unit = lcm(64 if layer.core.name == "wgmma" else 8, layer.interleave or 1)
    counts = (ceil_div(layer.columns, max(unit, most // unit * unit)) for most in _WIDTHS)
    return {round_up(ceil_div(layer.columns, count), unit) for count in counts}


def _depths(layer: Layer) -> set[int]:
    """Planes of a slab that waste the fewest."""
    return {ceil_div(layer.planes, ceil_div(layer.planes, most)) for most in (1, 2, 4, 8)}


def _stacks(layer: Layer) -> tuple[int, ...]:
    if layer.core.name != "mma" or len(layer.slides) < 2:
        return (1,)
    taps, stride, dilation = layer.slides[-2]
    return (1, 2, 3, 4) if taps > stride and dilation == 1 else (1,)


def step_loads(layer: Layer, tile: Tile) -> tuple[float, int]:
    """The `ldmatrix` instructions of a warp for each part of a step: of rows, and of columns."""
    down, across = tile.warp_tiles
    taps, lines = layer.stack_window(tile.stack)
    return down // tile.stack * lines / taps, ceil_div(across, 2)


def _sum_registers(layer: Layer, tile: Tile) -> int:
    sums = tile.rows * tile.columns * layer.sums.itemsize // 4 // THREADS
    return 2 * sums if layer.core.name == "wgmma" and layer.core.tf32x3 else sums


def _most_sums(layer: Layer, tile: Tile) -> int:
    if layer.core.name == "mma" and layer.core.tf32x3:
        return _TF32X3_SUMS
    if layer.core.name != "mma" or layer.parts > 1 or tile.rows > _MMA_ROWS:
        return _SUMS
    repaired = layer.transposed or layer.fold * layer.bundled > 1 or tile.planes % 2
    lone_tile = tile.warp_tiles[1] % 2
    return _MMA_SUMS if repaired or lone_tile or tile.stack > 2 else _PLAIN_MMA_SUMS


def _spare_registers(layer: Layer, tile: Tile) -> int:
    """For loads in flight, or else for lines of the halo."""
    return min(_LOADS, _USABLE - _sum_registers(layer, tile))


def _line_registers(layer: Layer, tile: Tile, steps: int = 1) -> int:
    """That hold the lines of so many steps at once, and their addresses."""
    lines = steps + ((tile.stack - 1) * layer.slides[-2].stride if tile.stack > 1 else 0)
    level_tiles = tile.warp_tiles[0] // tile.stack
    return lines * level_tiles * 4 * layer.parts + level_tiles - 1


def _fragment_registers(layer: Layer, tile: Tile, run_steps: int) -> int:
    """All that the main loop needs beside the sums."""
    if run_steps > 1:
        taps, _ = layer.stack_window(tile.stack)
        return _line_registers(layer, tile, max(run_steps, taps)) + 6 * run_steps
    lines = _line_registers(layer, tile)
    if layer.core.name == "fma":  # It has two chunks in flight.
        return max(32 * layer.parts, lines + 16) + 24
    return max(32 * layer.parts, lines + 16) + 32 * layer.core.tf32x3


def _is_feasible(layer: Layer, tile: Tile) -> bool:
    """Whether warps share it evenly, registers hold it, and a slab is no long sum by itself."""
    rows, columns, across, stack, planes = tile
    even = rows % (WARPS // across * 16 * stack) == 0 and columns % (8 * across) == 0
    spare = _spare_registers(layer, tile)
    return (
        even
        and (across == 1 or layer.core.name != "wgmma")
        and columns <= max(_WIDTHS)
        and _sum_registers(layer, tile) <= _most_sums(layer, tile)
        and _line_registers(layer, tile) <= min(spare, _LINES)
        and layer.pieces(planes).registers <= spare
        and planes * layer.chunk * layer.taps <= LONGEST_RUN
    )


def _tiles(layer: Layer) -> Iterator[Tile]:
    """The warps lie whichever way takes the fewest loads."""
    sizes = product(_ROWS, _widths(layer), _stacks(layer), _depths(layer))
    for rows, columns, stack, planes in sizes:
        ways = (Tile(rows, columns, across, stack, planes) for across in (1, 2))
        if feasible := [tile for tile in ways if _is_feasible(layer, tile)]:
            yield min(feasible, key=lambda tile: sum(step_loads(layer, tile)))


def _run_steps(layer: Layer, tile: Tile, steps: int) -> int:
    """The longest run that registers allow. Without stacks, it must divide a stage's `steps`."""
    spare = _RUN_SUMS_AND_LINES - _sum_registers(layer, tile)
    taps, _ = layer.stack_window(tile.stack)
    for count in range(_MOST_RUN_STEPS if layer.core.tf32x3 else 1, 1, -1):
        suits = count <= taps if tile.stack > 1 else steps % count == 0
        if suits and _line_registers(layer, tile, max(count, taps)) <= spare:
            return count
    return 1


def _most_steps(layer: Layer, tile: Tile, card: Card) -> int:
    """In a stage. Longer ones take fewer barriers."""
    step_vectors = 2 * layer.parts * tile.columns
    most = _STAGE_VECTORS // step_vectors
    if layer.core.name == "wgmma":  # It holds all of a stage's rows, and adds them up as one run.
        most = min(most, _LOADS * 16 // tile.rows // layer.parts)
        return min(most, _MOST_RUN_STEPS if layer.core.tf32x3 else _MOST_STEPS)
    if layer.core.name == "mma" and layer.parts == 1:
        # Each of two resident blocks has the largest halo, and three stages.
        halo = _SLACKS[0] * tile.planes * ideal_box(layer, tile.rows, tile.stack).axes[0].positions
        spare_vectors = int(card.shared_per_multiprocessor / 2 / 16 - halo)
        most = max(most, spare_vectors // 3 // step_vectors)
    return min(most, _MOST_STEPS)


def _ring(layer: Layer, tile: Tile, card: Card) -> Ring:
    """The one with the least filler. A barrier costs about a third of a step, and a run a tenth."""
    taps, _ = layer.stack_window(tile.stack)
    needed = ceil_div(tile.planes * layer.taps // taps, 2) * taps
    most = _most_steps(layer, tile, card)

    def cost(steps: int) -> float:
        return ceil_div(needed, steps) * (
            steps + 0.35 + 0.1 * steps / _run_steps(layer, tile, steps)
        )

    steps = min(range(taps, max(taps, most) + 1, taps), key=cost)
    clocks = steps * tile.rows * tile.columns * 2 * layer.chunk / layer.core.rate
    stages = 2 if clocks > GEMM.hiding_clocks else 3
    return Ring(steps, ceil_div(needed, steps), stages, _run_steps(layer, tile, steps))


def _shared_bytes(layer: Layer, tile: Tile, ring: Ring, room: Room, result_bytes: int) -> int:
    """At least the size of `Shared`, with indices of 64 bits."""
    rows, columns, _, _, planes = tile
    tables = 16 * (rows + room.site_terms) + 24 * columns + 4 * (room.stacks + ring.chunks) + 32
    factors = 16 * layer.parts * (planes * room.positions + ring.stages * 2 * ring.steps * columns)
    cells = (rows + 16) * columns if layer.interleave else rows * (columns | 8)
    if layer.stores_directly(result_bytes):
        return tables + factors
    return tables + max(factors, cells * result_bytes)


@caches.cached
def ideal_box(layer: Layer, rows: int, stack: int) -> Box:
    """In a large image."""
    slides, stacks = layer.stacked(stack), rows // stack
    plenty = (1, *[1 << 12] * len(slides))
    shape = shapes(slides, plenty, stacks, 0.25 / rows)[0]
    return box(slides, plenty, shape, stacks, False)


def _batch(layer: Layer, tile: Tile, ring: Ring, sites: float) -> tuple[int, bool, int]:
    """The pieces in a batch, whether it is prefetched, and about the registers of a thread."""
    pieces = layer.pieces(tile.planes)
    passes = sites * layer.fold * pieces.of_site / THREADS
    busy, each = _sum_registers(layer, tile) + _SCALARS, pieces.registers + 1 + (layer.fold > 1)
    fragments = _fragment_registers(layer, tile, ring.run_steps)
    if layer.core.name == "wgmma":  # It holds all of a stage's rows.
        fragments = max(fragments, ring.steps * tile.rows // 16 * layer.parts)
    together = busy + fragments + ceil(passes) * each
    small = _sum_registers(layer, tile) <= _PREFETCHING_SUMS and together <= _USABLE
    if small and layer.planes > tile.planes and not layer.vectors:
        stacks_of_parts = layer.core.tf32x3 and tile.stack > 1  # They spill without more room.
        return ceil(passes), True, together + 16 * stacks_of_parts
    batches = ceil(
        passes / max(1, min(_LONGEST_BATCH, _spare_registers(layer, tile) // pieces.registers))
    )
    batch = ceil(passes / batches)
    return batch, False, busy + max(batch * each, fragments)


def _tiling(layer: Layer, tile: Tile, card: Card) -> Tiling:
    ring, ideal = _ring(layer, tile, card), ideal_box(layer, tile.rows, tile.stack)
    batch, prefetch, registers = _batch(layer, tile, ring, ideal.sites)
    registers = min(registers, _MOST_REGISTERS)
    terms = site_terms(layer.stacked(tile.stack), layer.fold, ideal)
    # Neighbouring threads may write the planes of one site, which must start in different banks.
    stagger = ceil_div(BANKS, layer.pieces(tile.planes).of_site) % BANKS

    def room(slack: float) -> Room:
        positions = min(tile.rows * layer.taps, int(ideal.axes[0].positions * slack))
        most_terms = max(int(terms * slack), tile.rows)
        return Room(ideal.stretch, round_up(positions, BANKS) + stagger, most_terms)

    def shared_bytes(slack: float, result_bytes: int = layer.result_bytes) -> int:
        return _shared_bytes(layer, tile, ring, room(slack), result_bytes)

    def resident(slack: float) -> int:
        return card.resident_blocks(THREADS, registers, shared_bytes(slack))

    wanted = max(min(2, resident(1)), resident(_LEAST_SLACK), 1)
    slack = _SLACKS[bisect_left(_SLACKS[:-1], True, key=lambda slack: resident(slack) >= wanted)]
    sizes = shared_bytes(slack), shared_bytes(slack, layer.sums.itemsize)
    return Tiling(tile, ring, room(slack), batch, prefetch, registers, *sizes)


@caches.cached
def tilings(layer: Layer, card: Card) -> list[Tiling]:
    """All that fit the card."""
    every = (_tiling(layer, tile, card) for tile in _tiles(layer))
    return sorted(
        (tiling for tiling in every if tiling.split_shared_bytes <= card.shared_per_block),
        reverse=True,
    )
