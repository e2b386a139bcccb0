"""The compile-time shape of ``wgrad.cu`` for a layer."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gpuconv._core.dtypes import DType, is_half
from gpuconv._core.geometry import ceil_div, power_of_two
from gpuconv._core.problem import Problem
from gpuconv._cuda.algorithms.gemm.cores import Core
from gpuconv._cuda.algorithms.gemm.layers import Slide
from gpuconv._cuda.model import Card

_OTHER_REGISTERS = 16
"""Besides the sums, and either the fragments or the loads in flight."""
_ADDRESS_REGISTERS = 14
"""More, while multiplying."""
_PART_REGISTERS = 24
"""To split cells into TF32 parts, or for the runs of their products."""
_TURING_REGISTERS = 8
"""More on sm_75, where each product takes two instructions."""
_PIECE_REGISTERS = 1
"""Besides the cells of each piece in flight."""
_BATCH_REGISTERS = 72
_MOST_PIECES = 8
_MOST_TILES = 40
"""Of a warp's sums. More would spill."""
_REPAIRED_TILES = 16
"""Of columns, that a thread can mark for the repair of TF32 parts."""
_MOST_POSITIONS = 640
"""Of a box of terms."""
_OFFSET_BYTES = 8
"""For each position in the table of offsets, with 64-bit indices."""
_USUAL_BOX, _USUAL_SIGNAL = (8, 48), (1, 256)
"""Boxes whose proportions decide how shared memory is divided."""


class Source(NamedTuple):
    """The input, or the gradient of the output."""

    channels: int
    itemsize: int
    vectors: bool
    """Whether it has whole chunks of adjacent channels."""
    copied: bool
    """Whether those need not pass through registers."""


class Layer(NamedTuple):
    """All that the choice of a tiling may depend on."""

    core: Core
    slides: tuple[Slide, ...]
    groups: int
    channels_last: bool
    input: Source
    gradient: Source

    @property
    def parts(self) -> int:
        return 1 + self.core.tf32x3

    @property
    def depth(self) -> int:
        """The terms of one instruction."""
        return 2 * self.core.chunk


def describe(problem: Problem, core: Core) -> Layer:
    """For a problem of two axes or more."""

    def source(channels: int, dtype: DType) -> Source:
        vectors = problem.channels_last and channels % core.chunk == 0
        verbatim = dtype == core.factor and is_half(dtype)
        return Source(channels, dtype.itemsize, vectors, vectors and verbatim)

    return Layer(
        core,
        tuple(Slide(axis.taps, axis.stride, axis.dilation) for axis in problem.axes),
        problem.groups,
        problem.channels_last,
        source(problem.channels, problem.dtypes.x),
        source(problem.filters, problem.dtypes.y),
    )


class Taps(NamedTuple):
    """Those that a block owns along one axis, as ``types.cuh`` has them."""

    count: int  # type: ignore[assignment]
    phases: int
    shift: int

    @property
    def reach(self) -> int:
        """In places, beyond that of the first tap."""
        return (self.count - 1) // self.phases * self.shift

    @property
    def fresh(self) -> int:
        """The taps that read a new position at each step along the axis."""
        return self.phases if self.shift == 1 else self.count


class Staging(NamedTuple):
    """Of one source, as ``types.cuh`` has it."""

    channels: int
    positions: int
    pieces: int
    piece_planes: int
    vectors: bool
    ragged: bool


class Occupancy(NamedTuple):
    warps: int
    resident: int
    registers: int


_OCCUPANCIES = Occupancy(4, 2, 255), Occupancy(4, 3, 168), Occupancy(6, 2, 168)
"""Those that fill a multiprocessor's registers, and load its four schedulers evenly."""


class Shape(NamedTuple):
    """Of a block's sums, and a warp's."""

    filters: int
    channels: int
    y: Taps
    x: Taps
    m: int
    """A warp's tiles of 16 filters."""
    n: int
    """Its strands."""

    @property
    def sums(self) -> int:
        return self.filters * self.channels * self.y.count * self.x.count


class Tiling(NamedTuple):
    shape: Shape
    occupancy: Occupancy
    input: Staging
    gradient: Staging
    shared_bytes: int

    @property
    def label(self) -> str:
        filters, channels, y, x, m, n = self.shape
        block = f"{filters}x{channels},taps={y.count}x{x.count}"
        return f"halo,{block},warp={m}x{n},resident={self.occupancy.resident}"


def _shares(slide: Slide, limits: tuple[int, ...], outputs: int) -> Iterator[Taps]:
    """Even shares of an axis's taps, for a box of so many outputs."""
    for count in sorted({ceil_div(slide.taps, ceil_div(slide.taps, most)) for most in limits}):
        phases, _ = slide._replace(taps=count).halo(outputs)
        yield Taps(count, phases, slide.shift)


def _shapes(layer: Layer, warps: int) -> Iterator[Shape]:
    """Those that are not much larger than the weight."""
    down = _shares(layer.slides[-2], (4, 7), _USUAL_BOX[0])
    across = _shares(layer.slides[-1], (1, 4, 8), _USUAL_BOX[1])
    divisors = [count for count in range(1, warps + 1) if warps % count == 0]
    for y, x, m, n, filter_warps in product(down, across, range(1, 5), range(1, 10), divisors):
        planes, left_over = divmod(warps // filter_warps * n, x.count)
        filters, channels = 16 * m * filter_warps, 8 * planes
        idle_filters = m > 1 and filters >= layer.gradient.channels + 16 * filter_warps
        idle_channels = n > x.count and channels >= 2 * layer.input.channels
        if not (left_over or idle_filters or idle_channels):
            yield Shape(filters, channels, y, x, m, n)


def _staging(layer: Layer, source: Source, channels: int, room: int, registers: int) -> Staging:
    """With as many positions, up to `room`, as leave neighbouring planes in different banks."""
    chunk = layer.core.chunk
    planes = channels // chunk
    stagger = max(1, 8 // power_of_two(planes)) if chunk == 8 else 1
    positions = room - (room - stagger) % min(8, 2 * stagger)

    # Many chunks in flight, but each piece has its own offset and branch.
    each = chunk * max(source.itemsize, 1 if source.vectors else 4) // 4
    registers = max(each + _PIECE_REGISTERS, min(registers, _BATCH_REGISTERS))
    groups = [n for n in range(1, 2 if layer.channels_last else planes + 1) if planes % n == 0]
    batches = ((min(_MOST_PIECES, registers // (n * each + _PIECE_REGISTERS)), n) for n in groups)
    batch = max(batches, key=lambda batch: batch[0] ** 0.5 * batch[1])
    return Staging(channels, positions, *batch, source.vectors, source.channels % channels > 0)


def _tiling(layer: Layer, shape: Shape, occupancy: Occupancy, card: Card) -> Tiling | None:
    filters, channels, y, x, m, n = shape
    tiles, split = n * y.count, layer.core.tf32x3
    spare = occupancy.registers - 4 * m * tiles - _OTHER_REGISTERS
    spare -= _PART_REGISTERS * split + _TURING_REGISTERS * (card.arch < 80)
    multiplying = layer.parts * (2 * tiles + 8) + _ADDRESS_REGISTERS
    if spare < multiplying or m * tiles > _MOST_TILES or (split and tiles > _REPAIRED_TILES):
        return None

    height, width = _USUAL_BOX if y.count > 1 else _USUAL_SIGNAL
    spread = y.phases * (1 + y.reach / height) * x.phases * (1 + 2 * x.reach / width)
    cell_bytes = layer.core.factor.itemsize * layer.parts
    input_bytes, gradient_bytes = (c * cell_bytes + _OFFSET_BYTES for c in (channels, filters))
    share = card.shared_per_multiprocessor // occupancy.resident - 1024
    room = min(share, card.shared_per_block) - 32  # Less the padding of two structs.
    terms = min(_MOST_POSITIONS, int(room / (gradient_bytes + spread * input_bytes)))
    if terms < 2 * layer.depth:
        return None
    positions = min((room - terms * gradient_bytes) // input_bytes, int(1.5 * spread * terms))
    return Tiling(
        shape,
        occupancy,
        _staging(layer, layer.input, channels, positions, spare),
        _staging(layer, layer.gradient, filters, terms, spare),
        positions * input_bytes + terms * gradient_bytes + 32,
    )


def tilings(layer: Layer, card: Card) -> Iterator[Tiling]:
    """All that fit the card."""
    for occupancy in _OCCUPANCIES:
        for shape in _shapes(layer, occupancy.warps):
            if tiling := _tiling(layer, shape, occupancy, card):
                yield tiling
