"""The box of outputs that a block of ``halo.cu`` owns. Its shape is a run-time argument."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from gpuconv._core import caches
from gpuconv._core.geometry import ceil_div, round_up
from gpuconv._core.problem import Shape
from gpuconv._cuda.model import GEMM

from .layers import Slide


class Box(NamedTuple):
    shape: Shape
    """``(samples, *outputs)``."""
    count: int  # type: ignore[assignment]
    positions: int
    """In its halo."""


def _even(extent: int, most: int) -> int:
    """The smallest side that covers an extent in as few pieces as `most` does."""
    return ceil_div(extent, ceil_div(extent, most))


def _sides(extent: int, room: int, fine: bool) -> set[int]:
    """Those worth trying along one axis."""
    if not fine:
        return {
            _even(extent, min(room, most))
            for most in (4, 8, ceil_div(room, 3), ceil_div(room, 2), room)
        }
    sides = {_even(extent, min(room, most)) for most in (8, 16, 24, 32, 64, room)}
    return sides | {round_up(side, 8) for side in sides if round_up(side, 8) <= min(room, extent)}


def _boxes(
    slides: tuple[Slide, ...], extents: Shape, rows: int, capacity: int, depth: int = 0
) -> Iterator[Box]:
    """Chooses from the last axis outwards. Beyond two choices, each axis takes what is left."""
    *outer, slide = slides
    side = _even(extents[-1], rows)
    spare = capacity // prod(other.taps for other in outer)
    while side > 1 and prod(slide.runs(side)) > spare:
        side = _even(extents[-1], side * 7 // 8)
    sides = _sides(extents[-1], side, depth == 0) if outer and depth < 2 else {side}
    for side in sorted(sides):
        count, positions = ceil_div(extents[-1], side), prod(slide.runs(side))
        if not outer:
            yield Box((side,), count, positions)
            continue
        for box in _boxes(
            tuple(outer), extents[:-1], rows // side, capacity // positions, depth + 1
        ):
            yield Box((*box.shape, side), box.count * count, box.positions * positions)


@caches.cached
def best_box(
    slides: tuple[Slide, ...], extents: Shape, rows: int, capacity: int, position_cost: float
) -> Box:
    """For `extents` of ``(samples, *outputs)``. The capacity must hold one window.

    `position_cost` is that of staging a position, as a share of multiplying a row.
    """

    def cost(box: Box) -> float:
        runs = prod(box.shape[:-1]) * (1 if box.shape[-1] % 8 == 0 else 1.5)
        return box.count * (rows + position_cost * (box.positions + GEMM.run_positions * runs))

    return min(_boxes((Slide(1, 1, 1), *slides), extents, rows, capacity), key=cost)
