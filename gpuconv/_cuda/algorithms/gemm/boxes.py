"""The outputs that a block of ``halo.cu`` owns. They are a run-time choice.

A slice is a box across all axes but the first. Slices follow one another along that axis and on
into the next sample, and a block takes a stretch of them. All sizes here count stacks as outputs.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from heapq import nsmallest
from math import gcd, isqrt, prod
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div
from gpuconv._core.problem import Shape
from gpuconv._cuda.model import GEMM

from .layers import Slide

BANKS = 8
"""Of 16 bytes. Shared memory serves that many rows together, if no two are in the same one."""
_BEAM, _FINALISTS = 32, 6
"""Slices that are carried from one axis to the next, and that are costed in full."""
_SURPLUS = 1.12
"""Of blocks, that a better halo may be worth."""


class Room(NamedTuple):
    """The most that a block holds."""

    stacks: int
    positions: int
    site_terms: int


class HaloAxis(NamedTuple):
    """A halo along one axis."""

    phases: int
    length: int
    pitch: int
    phase_pitch: int

    @property
    def positions(self) -> int:
        return (self.phases - 1) * self.phase_pitch + self.length * self.pitch


class Box(NamedTuple):
    shape: Shape
    """Of a slice."""
    length: int
    """Slices of a sample. Some more than it needs keep every block within one sample."""
    stretch: int
    """A block's stacks."""
    blocks: int
    """That cover all stacks once."""
    axes: tuple[HaloAxis, ...]
    """In the block with the largest halo."""
    overlap: int
    """That each sample adds to a phase of the first axis."""
    sites: float
    """Of an average block."""
    conflicts: float
    """The share of the reads of rows that take twice as long."""
    gaps: bool


def _sides(extent: int, most: int) -> set[int]:
    """Those that leave another axis room, each as short as its number of pieces allows."""
    small = range(1, isqrt(most) + 1)
    return {ceil_div(extent, ceil_div(extent, side)) for n in small for side in (n, most // n)}


def _mean_slices(slide: Slide, out: int, stretch: int, slice_stacks: int) -> float:
    """Of sites. A stretch may start inside a slice, and run on into other samples."""
    slices = (stretch + slice_stacks - gcd(stretch, slice_stacks)) / slice_stacks
    whole = round(slices)
    phases, length = slide.halo(whole)
    crossings = (slices - 1) / out if out * slice_stacks % stretch else 0
    return slide.sites(whole) + phases * (slices - whole + (length - whole) * crossings)


@caches.cached
def shapes(slides: tuple[Slide, ...], extents: Shape, stacks: int, site_cost: float) -> list[Shape]:
    """The likeliest slices. `site_cost` is that of staging a site, as a share of a block's time."""

    def cost(shape: Shape) -> float:
        inner, size = slice(len(slides) - len(shape), None), prod(shape)
        covered = prod(map(ceil_div, extents[inner], shape)) * size
        width, *heights = map(Slide.sites, slides[inner][::-1], shape[::-1])
        cut = GEMM.line_sites * (shape[-1] < extents[-1])
        sites = (width + cut) * prod(heights) * _mean_slices(slides[0], extents[1], stacks, size)
        return covered * (1 + site_cost * sites)

    found: list[Shape] = [()]
    for extent in extents[:1:-1]:
        grown = ((side, *one) for one in found for side in _sides(extent, stacks // prod(one)))
        found = nsmallest(_BEAM, sorted(grown), key=cost)
    return found[:_FINALISTS]


def _halo_axis(slide: Slide, side: int, pitch: int, gaps: bool) -> HaloAxis:
    phases, length = slide.halo(side)
    phase_pitch = pitch * length
    if gaps and pitch == 1 and phases > 1:  # Neighbouring threads write the phases in turn.
        phase_pitch += (ceil_div(BANKS, phases) - length) % BANKS
    return HaloAxis(phases, length, pitch, phase_pitch)


def box(slides: tuple[Slide, ...], extents: Shape, shape: Shape, stretch: int, gaps: bool) -> Box:
    """With `gaps`, each stack's position follows that of the one before it, modulo BANKS."""
    samples, out, *inner = extents
    size = prod(shape)
    slices = ceil_div(stretch + size - gcd(stretch, size), size)
    axes: list[HaloAxis] = []
    stacks, conflicts, gapped = 1, 0.0, False  # Of the axes so far, from the last.
    for slide, side in zip(slides[::-1], (*shape[::-1], slices), strict=True):
        pitch = axes[0].positions if axes else 1
        if side > 1 and stacks % BANKS and (gap := (stacks - pitch) % BANKS):
            if gaps:
                pitch, gapped = pitch + gap, True
            else:
                conflicts += (BANKS - 1) / stacks
        axes.insert(0, _halo_axis(slide, side, pitch, gaps))
        stacks *= side

    phases, length, pitch, phase_pitch = axes[0]
    overlap = length - slices
    crossings = min(samples - 1, ceil_div(slices - 1, out)) if out * size % stretch else 0
    more = overlap * crossings
    axes[0] = HaloAxis(phases, length + more, pitch, phase_pitch + more * pitch)
    blocks = prod(map(ceil_div, inner, shape)) * ceil_div(samples * out * size, stretch)
    sites = prod(map(Slide.sites, slides[1:], shape)) * _mean_slices(slides[0], out, stretch, size)
    return Box(shape, out, stretch, blocks, tuple(axes), overlap, sites, min(1, conflicts), gapped)


def site_terms(slides: tuple[Slide, ...], fold: int, box: Box) -> int:
    """At most, in a block's table."""
    slices = box.axes[0].phases * box.axes[0].length
    within = prod(map(Slide.sites, slides[1:], box.shape))
    return fold * within + slices if box.shape else fold * slices


def _stretches(
    slides: tuple[Slide, ...], fold: int, extents: Shape, shape: Shape, room: Room
) -> Iterator[Box | None]:
    """Of one slice: the longest, the longest of whole slices, and one that divides a sample."""
    samples, out, *inner = extents
    size = prod(shape)

    def fitting(stretch: int, length: int = out) -> Box | None:
        for gaps in (True, False):
            one = box(slides, (samples, length, *inner), shape, stretch, gaps)
            if one.axes[0].positions <= room.positions:
                return one if site_terms(slides, fold, one) <= room.site_terms else None
        return None

    def dividing(most: int) -> Box | None:
        pieces = ceil_div(out, most)
        slices = ceil_div(out, pieces)
        return fitting(slices * size, slices * pieces)

    def longest(of: Callable[[int], Box | None], most: int) -> Box | None:
        if whole := of(most):
            return whole
        fitted = bisect_left(range(1, most), True, key=lambda slices: not of(slices))
        return of(max(1, fitted))

    stacks = samples * out * size
    yield fitting(ceil_div(stacks, ceil_div(stacks, room.stacks)))
    yield longest(lambda slices: fitting(slices * size), min(stacks, room.stacks) // size)
    yield longest(dividing, min(out, room.stacks // size))


def boxes(
    slides: tuple[Slide, ...], fold: int, extents: Shape, room: Room, site_cost: float
) -> list[Box]:
    """The likeliest for `extents` of ``(samples, *outputs)``. The room must hold one window."""
    stacks = room.stacks
    while True:
        slices = shapes(slides, extents, stacks, site_cost)
        tried = (one for shape in slices for one in _stretches(slides, fold, extents, shape, room))
        if found := list(dict.fromkeys(filter(None, tried))):
            fewest = min(one.blocks for one in found)
            return [one for one in found if one.blocks <= _SURPLUS * fewest]
        stacks //= 2
