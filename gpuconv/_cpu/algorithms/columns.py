"""Copying a block's windows into a dense array (im2col), with its axes in any order."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, round_up
from gpuconv._core.partition import box, trailing
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Shape
from gpuconv._cpu.runtime.copies import copy, every_nth, paired
from gpuconv._cpu.runtime.scratch import Scratch, arranged

_LONG_ROW = 256
"""Under this many cells, blanking a whole patch is cheaper than blanking its borders."""

_Views = tuple[Array, Array, list[tuple[Array, Array]], Array]


def windows(patch: Array, axes: Sequence[Axis]) -> Array:
    """The view ``(N, G, C, *taps, *out)`` of a patch ``(N, G, C, *cells)``."""
    pairs = list(zip(axes, patch.strides[3:], strict=True))
    shape = (*patch.shape[:3], *[axis.taps for axis in axes], *[axis.out for axis in axes])
    taps, outs = [a.dilation * s for a, s in pairs], [a.stride * s for a, s in pairs]
    return as_strided(patch, shape, (*patch.strides[:3], *taps, *outs))


def order_of(rank: int, names: str) -> Shape:
    """A permutation of ``(N, G, C, *taps, *out)``, written as in ``"G C taps N out"``."""
    taps, out = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    axes = {"N": [0], "G": [1], "C": [2], "taps": taps, "out": out}
    return tuple(axis for name in names.split() for axis in axes[name])


@cached
def _binder(
    counts: Shape, axes: tuple[Axis, ...], order: Shape, dtype: DType, channels_last: bool
) -> Callable[[Scratch], _Views]:
    """What makes a block's views: its patch, flat and shaped; the copies from it; their result."""
    rank, last = len(axes), axes[-1]
    shape = (*counts, *(axis.taps for axis in axes), *(axis.out for axis in axes))
    planes_inner = order[-1] < 3
    leading = [axis for axis in order if axis < 3]
    spatial = range(3, 3 + rank)
    outer = [axis for axis in order[: order.index(3 + rank)] if axis < 3]
    inner = [axis for axis in leading if axis not in outer] if planes_inner else []
    patch_order = (*(axis for axis in leading if axis not in inner), *spatial, *inner)
    if channels_last and not inner:
        # Then the copy from `x` uses up each cache line while it has it.
        patch_order = (0, *spatial[:-1], 1, 2, spatial[-1])
    # Rows with a stride are dealt into `step` dense phases first: each cell is then picked out
    # once, and not once for each tap.
    step = last.stride if order[-1] == len(order) - 1 and last.stride <= last.taps else 1
    held = (*counts, *(axis.size for axis in axes[:-1]), round_up(last.size, step))

    def bind(scratch: Scratch) -> _Views:
        cells = scratch.array("patch", (prod(held) + step,), dtype)
        patch = arranged(cells, held, patch_order)[..., : last.size]
        source = windows(patch, axes)
        if source.transpose(order).flags.c_contiguous:
            return cells, patch, [], source.transpose(order)
        target = scratch.array("columns", shape, dtype, order)
        if step == 1:
            return cells, patch, [paired(target, source)], target.transpose(order)
        copies, phase = [], scratch.array("phase", (prod(held) // step,), dtype)
        rows = arranged(phase, (*held[:-1], held[-1] // step), patch_order)
        for tap in range(step):
            shift, remainder = divmod(tap * last.dilation, step)
            some = target[trailing([range(tap, last.taps, step), *box(shape[-rank:])])]
            along = last._replace(taps=some.shape[2 + rank], stride=1)
            copies.append(every_nth(phase, cells[remainder:], step))
            copies.append(paired(some, windows(rows[..., shift:], (*axes[:-1], along))))
        return cells, patch, copies, target.transpose(order)

    return bind


def load(patch: Patch, x: Array, target: Array, cells: Array, blank: Any) -> None:
    """Fill `target`, which is a view of the flat array `cells`."""
    if patch.blanks and patch.shape[-1] < _LONG_ROW and blank == 0:
        cells.view(np.uint8).fill(0)
        patch.fill(x, target, blank, copy, blanked=True)
    else:
        patch.fill(x, target, blank, copy)


class Columns:
    """The windows of one block, whose `x` has these `counts` of samples, groups and channels."""

    def __init__(
        self,
        counts: Shape,
        axes: Sequence[Axis],
        order: Shape,
        dtype: DType,
        channels_last: bool = False,
    ) -> None:
        self.patch = Patch(axes)
        self._block, self._channels_last = (counts, self.patch.axes, order), channels_last
        self._sizes = [axis.size for axis in axes]
        self.bind = _binder(*self._block, dtype, channels_last)

    def gather(self, x: Array, scratch: Scratch, blank: Any = 0) -> Array:
        """The windows, transposed to `order` and C-contiguous."""
        return self._copy(self.bind, x, scratch, blank)

    def _copy(
        self, bind: Callable[[Scratch], _Views], x: Array, scratch: Scratch, blank: Any
    ) -> Array:
        scratch.checkpoint()
        cells, patch, copies, result = scratch.bound(bind)
        load(self.patch, x, patch, cells, blank)
        for target, source in copies:
            target[...] = source
        return result

    def padding(self, scratch: Scratch) -> Array:
        """Where `gather` puts its blank. It uses the same scratch, so call this first."""
        bind = _binder(*self._block, np.dtype(bool), self._channels_last)
        nothing = np.broadcast_to(False, (*self._block[0], *self._sizes))
        return self._copy(bind, nothing, scratch, True).copy()
