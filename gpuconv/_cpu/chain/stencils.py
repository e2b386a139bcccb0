"""A small kernel on a small array, as one product of its weights with shifted copies of the array.

Such a call is over before the general path has looked at its weights. So this takes them as they
come, and gives up on whatever is unusual in the result.
"""

from collections.abc import Callable
from functools import partial
from math import inf, isfinite, prod

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.chain.borders import fill, filling
from gpuconv._core.dtypes import FLOAT64, Array, DType, is_whole, limits
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.passes import slack
from gpuconv._core.problem import Pairs, Shape

from ..runtime.scratch import Scratch
from .bands import largest
from .program import Recording, on_calling_thread

_MAX_PRODUCTS = 1_500_000
"""With more, the general path is as quick (measured on two Zen 5 cores)."""
_CACHED_PRODUCTS = 50_000


def suits(shape: Shape, taps: Shape) -> bool:
    """Whether the work is small, and not mostly on padding."""
    padded = prod(size + reach - 1 for size, reach in zip(shape, taps, strict=True))
    return bool(shape) and 0 < padded <= 4 * prod(shape) and padded * prod(taps) <= _MAX_PRODUCTS


@cached
def prepare(
    shape: Shape, padding: Pairs, mode: PaddingMode, cval: float, dtype: DType
) -> Callable[[Array, Array, Array], bool]:
    """A function of real `x`, flat weights and `out`, which sums in float64.

    It returns False, and leaves `out` alone, if a cell is not finite; or if `dtype` is whole, and a
    sum does not fit it or a cell is beyond 32 bits.
    """
    taps = [sum(sides) + 1 for sides in padding]
    padded = prod(size + sum(sides) for size, sides in zip(shape, padding, strict=True))
    bind = partial(_Stencil, shape, padding, mode, cval, dtype)
    return on_calling_thread(bind, (prod(taps) + 2) * padded * FLOAT64.itemsize)


class _Stencil:
    """As in `windows`, sums run through a flat padded copy, gaps between rows included."""

    def __init__(
        self,
        shape: Shape,
        padding: Pairs,
        mode: PaddingMode,
        cval: float,
        dtype: DType,
        scratch: Scratch,
    ) -> None:
        tape = Recording(tuple(range(len(shape))), 0, scratch)
        along = [(range(-a, n + b), range(n), n) for n, (a, b) in zip(shape, padding, strict=True)]
        extents = tuple(len(positions) for positions, _, _ in along)
        taps, steps = tuple(sum(sides) + 1 for sides in padding), tape.steps(extents)
        length = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))

        padded = tape.spare(prod(extents), FLOAT64)
        fillings = [filling(*sizes, mode) for sizes in along]
        cvals = dict.fromkeys(range(len(shape)), cval)
        cells = tape.view(padded, extents, steps)
        fill(tape, cells, fillings, cvals, lambda target, index: tape.load(target, 0, index))
        sums = tape.spare(length, FLOAT64, padded)
        width = min(length, max(1, _CACHED_PRODUCTS // prod(taps)))
        shifted = tape.spare(prod(taps) * width, FLOAT64, padded, sums)
        windows = tape.view(padded, (*taps, length), (*steps, 1))
        self._pieces = []
        for start in range(0, length, width):
            source = windows[..., start : start + width]
            copy = shifted[: source.size].reshape(source.shape)
            self._pieces.append((source, copy, copy.reshape(prod(taps), -1), sums[start:][:width]))

        self._replay, self._padded = tape.replay, padded
        self._result = tape.view(sums, shape, steps)
        self._limits = limits(dtype) if dtype.kind in "iu" else (-inf, inf)
        self._whole, self._bool = is_whole(dtype), dtype.kind == "b"
        self._dense = padded[: prod(shape)]  # The copy's memory is free once the sums are done.
        self._dense_result = self._dense.reshape(shape)
        self._slack = slack(prod(taps))
        self._least_slack = np.array(self._slack.least)

    def run(self, x: Array, weights: Array, out: Array) -> bool:
        self._replay((x,))
        if not self._whole and not isfinite(largest(self._padded)):
            return False
        if self._whole and x.itemsize == 8 and largest(self._padded) > 2**32:
            return False
        for source, copy, shifted, sums in self._pieces:
            copy[...] = source
            weights.dot(shifted, sums)
        if not self._whole:
            out[...] = self._result
            return True

        dense, (low, high) = self._dense, self._limits
        self._dense_result[...] = self._result  # The sums between the rows need not fit.
        least, most = dense.item(dense.argmin()), dense.item(dense.argmax())
        if not low - 0.5 < least <= most < high + 0.5:
            return False
        allowance = self._least_slack
        if not self._slack.is_least(max(-least, most)):
            allowance = np.clip(abs(dense) * self._slack.relative, allowance, self._slack.most)
        dense += allowance if least >= 0 else np.copysign(allowance, dense)
        if self._bool:
            np.trunc(dense, out=dense)
        out[...] = self._dense_result
        return True
