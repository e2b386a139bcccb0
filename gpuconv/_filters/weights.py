"""What a kernel's values allow: narrow sums, exact ones, and fewer taps."""

from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core import caches
from gpuconv._core.dtypes import FLOAT64, Array, DType, is_whole
from gpuconv._core.problem import Pairs, Shape

from .devices import on_host
from .sliding import real_parts

FLOAT32_TAPS = 256
"""Equal terms round the same way each time. More than these could drift by over 4e-6."""

_KEPT_BYTES = 1 << 16


def cast(kernel: Any, dtype: DType) -> Any:
    """To a real `dtype`, or to its complex form if the kernel is complex."""
    wide = np.result_type(dtype, np.complex64) if kernel.dtype.kind == "c" else dtype
    return kernel.astype(wide, copy=False)


def in_float32_range(sizes: Any) -> bool:
    """Whether magnitudes keep 24 digits in float32."""
    return bool(np.all((sizes == 0) | ((sizes >= 2.0**-126) & (sizes < 2.0**127))))


class Compact(NamedTuple):
    """A kernel without the zeros around it, and without those between evenly spaced weights."""

    weights: "Weights"
    dilation: Shape
    margins: Pairs
    """The taps left out before and after, along each axis."""


class Weights:
    """A kernel on the host, which nobody changes. Each fact is worked out when first needed."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._casts: dict[DType, Array] = {}

    def cast(self, dtype: DType) -> Array:
        if dtype not in self._casts:
            self._casts[dtype] = cast(self.values, dtype)
        return self._casts[dtype]

    @cached_property
    def taps(self) -> int:
        """How many are not zero."""
        return int(np.count_nonzero(self.values))

    @cached_property
    def has_zeros(self) -> bool:
        """Real and imaginary parts count separately."""
        return not all(part.all() for part in real_parts(self.values))

    @cached_property
    def totals(self) -> tuple[float, float]:
        """The sums of the negative and of the positive real weights."""
        values = self.cast(FLOAT64)
        return float(np.minimum(values, 0).sum()), float(np.maximum(values, 0).sum())

    @cached_property
    def finite(self) -> bool:
        return bool(np.isfinite(self.cast(FLOAT64)).all())

    @cached_property
    def whole(self) -> bool:
        """Whether they are all integers of 64 bits."""
        if is_whole(self.values.dtype) or self.values.dtype.kind == "c":
            return is_whole(self.values.dtype)
        return bool(((self.values == np.trunc(self.values)) & (abs(self.values) < 2.0**63)).all())

    @cached_property
    def suit_float32(self) -> bool:
        """Whether float32 sums stay within a few roundings of the filtered absolute values.

        Mixed signs are there to cancel, which would leave little but those roundings.
        """
        if self.values.dtype.kind == "c" or self.taps > FLOAT32_TAPS:
            return False
        return 0 in self.totals and in_float32_range(abs(self.cast(FLOAT64)))

    @cached_property
    def compact(self) -> Compact | None:
        """None if no tap can be left out."""
        if self.taps in (0, self.values.size):
            return None
        used, axes, index, margins = self.values != 0, range(self.values.ndim), [], []
        for axis in axes:
            at = np.flatnonzero(used.any(axis=tuple(other for other in axes if other != axis)))
            first, last = int(at[0]), int(at[-1])
            index.append(slice(first, last + 1, int(np.gcd.reduce(at - first)) or 1))
            margins.append((first, used.shape[axis] - 1 - last))
        kept = self.values[tuple(index)]
        if kept.shape == self.values.shape:
            return None
        return Compact(Weights(kept), tuple(some.step for some in index), tuple(margins))


def weights_of(kernel: Any) -> Weights:
    """Small kernels are remembered by value, since their facts cost more than a small filter."""
    values = on_host(kernel)
    if values.nbytes > _KEPT_BYTES or values.dtype.hasobject:
        return Weights(values.copy())
    return _remembered(values.tobytes(), values.dtype, values.shape)


@caches.cached
def _remembered(cells: bytes, dtype: DType, shape: Shape) -> Weights:
    caches.charge(len(cells) + 12 * prod(shape))  # With its casts.
    return Weights(np.frombuffer(cells, dtype).reshape(shape))
