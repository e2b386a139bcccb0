"""Windows laid out as a matrix (im2col), a block at a time, and the loops over those blocks.

The rows of a group's matrix are its *terms*, one for each channel and tap, and the columns are its
*windows*, one for each sample and output. `direct` and `im2col` differ in how they multiply it.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..dtypes import Array, DType
from ..geometry import Axis, PaddingMode
from ..patches import Patch, some_taps
from .scratch import Scratch


def windows(patch: Array, axes: Sequence[Axis]) -> Array:
    """The view ``(N, G, C, *taps, *out)`` of a patch ``(N, G, C, *cells)``."""
    pairs = list(zip(axes, patch.strides[3:], strict=True))
    shape = (*patch.shape[:3], *[axis.taps for axis in axes], *[axis.out for axis in axes])
    taps, outs = [a.dilation * s for a, s in pairs], [a.stride * s for a, s in pairs]
    return as_strided(patch, shape, (*patch.strides[:3], *taps, *outs))


class Columns:
    """The matrix of some taps and some outputs."""

    def __init__(
        self,
        axes: Sequence[Axis],
        taps: Sequence[range],
        outputs: Sequence[range],
        mode: PaddingMode = "zeros",
        channels_inner: bool = False,
        taps_outer: bool = False,
    ) -> None:
        triples = zip(axes, taps, outputs, strict=True)
        self.axes = [some_taps(axis.part(out), some) for axis, some, out in triples]
        self._patch = Patch(self.axes, mode)
        self._channels_inner = channels_inner
        rank = len(axes)
        first, second = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        if taps_outer:
            self._patch_order, self._order = (0, 1, 2, *first), (*first, 0, 1, 2, *second)
        elif channels_inner:
            self._patch_order, self._order = (1, 0, *first, 2), (1, 0, *second, *first, 2)
        else:
            self._patch_order, self._order = (1, 2, 0, *first), (1, 2, *first, 0, *second)
        self._taps, self._outputs = prod(map(len, taps)), prod(map(len, outputs))

    def gather(self, x: Array, dtype: DType, scratch: Scratch, blank: Any = 0) -> Array:
        """``(G, terms, windows)``. Terms run channel by channel, or tap by tap if those are inner."""
        samples, groups, channels = x.shape[:3]
        shape = (samples, groups, channels, *self._patch.shape)
        patch = scratch.array("patch", shape, dtype, self._patch_order)
        self._patch.fill(x, patch, blank)
        stored = windows(patch, self._patch.axes).transpose(self._order)
        if not stored.flags.c_contiguous:
            source, stored = stored, scratch.array("columns", stored.shape, dtype)
            np.copyto(stored, source)
        if self._channels_inner:
            return stored.reshape(groups, samples * self._outputs, -1).mT
        return stored.reshape(groups, channels * self._taps, -1)
