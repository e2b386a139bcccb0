"""A window along one axis of a thread's cells, and the sizes that menus are drawn up for."""

from typing import NamedTuple

from gpuconv._core.geometry import Axis, power_of_two


class Slide(NamedTuple):
    """See ``types.cuh``."""

    taps: int
    stride: int
    dilation: int
    up: int
    shift: int
    outputs: int
    threads: int = 1

    @property
    def step(self) -> int:
        """Source cells between neighbouring threads."""
        return self.outputs * self.stride // self.up

    @property
    def tile(self) -> int:
        return self.outputs * self.threads

    def window(self, taps: int | None = None) -> int:
        """Source cells from the first that one thread reads to the last."""
        last = (self.outputs - 1) * self.stride + ((taps or self.taps) - 1) * self.dilation
        return (last + self.shift) // self.up + 1

    @property
    def staged(self) -> int:
        """Source cells that the block reads."""
        return (self.threads - 1) * self.step + self.window()


def slide(axis: Axis, transposed: bool, outputs: int, align: int = 1) -> tuple[Slide, int]:
    """A slide whose tiles start on multiples of `align` cells, and how early the first starts."""
    stride, up = (1, axis.stride) if transposed else (axis.stride, 1)
    before = axis.span - 1 - axis.before if transposed else axis.before
    shift = -before % (up * align)
    return Slide(axis.taps, stride, axis.dilation, up, shift, outputs), (before + shift) // up


def powers_of_two(up_to: int, most: int) -> list[int]:
    """1, 2, 4... as far as the first that covers `up_to`, and no further than `most`."""
    return [1 << n for n in range(min(power_of_two(up_to), most).bit_length())]
