"""Device arrays with an address but no data, so that a call's launches can be worked out once."""

from bisect import bisect
from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd, prod
from operator import mul
from typing import Any

from gpuconv._core.call import merged_stride
from gpuconv._core.dtypes import DType, real_dtype
from gpuconv._core.problem import Shape


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(accumulate(reversed(shape[1:]), mul, initial=itemsize))[::-1][: len(shape)]


@dataclass(frozen=True)
class Tensor:
    """A strided view, `offset` bytes from the pointer that a program is given in `slot`."""

    slot: int
    shape: Shape
    strides: Shape
    """In bytes."""
    dtype: DType
    offset: int = 0
    skew: int = 0
    """The slot's pointer, modulo 16."""

    @classmethod
    def dense(cls, slot: int, shape: Shape, dtype: DType, offset: int = 0) -> "Tensor":
        return cls(slot, shape, dense_strides(shape, dtype.itemsize), dtype, offset)

    @classmethod
    def like(cls, slot: int, array: Any) -> "Tensor":
        """The view that a CuPy array is of its own pointer."""
        return cls(slot, array.shape, array.strides, array.dtype, skew=array.data.ptr % 16)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def steps(self) -> Shape:
        """The strides in cells."""
        pairs = zip(self.shape, self.strides, strict=True)
        return tuple(stride // self.dtype.itemsize if size > 1 else 0 for size, stride in pairs)

    @property
    def extent(self) -> range:
        """The bytes from the lowest cell to the highest, relative to the slot's pointer."""
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)
        return range(self.offset + low, self.offset + high + self.dtype.itemsize)[
            : self.size and None
        ]

    def vector(self, axis: int, most: int = 16) -> int:
        """How many cells along an axis, up to `most`, one aligned access can always take."""
        steps, itemsize = list(self.steps), self.dtype.itemsize
        if steps.pop(axis) != 1:
            return 1
        start = (self.skew + self.offset) // itemsize
        return gcd(most, 16 // itemsize, self.shape[axis], start, *steps)

    @property
    def real(self) -> "Tensor":
        return replace(self, dtype=real_dtype(self.dtype))

    @property
    def imag(self) -> "Tensor":
        return replace(self.real, offset=self.offset + self.dtype.itemsize // 2)

    def parts_as_channels(self) -> "Tensor | None":
        """A complex ``(N, G, 1, *spatial)`` array as a real one of two channels, if it is such."""
        if self.shape[2] != 1:
            return None
        real, (shape, strides) = self.real, map(list, (self.shape, self.strides))
        shape[2], strides[2] = 2, real.dtype.itemsize
        return replace(real, shape=tuple(shape), strides=tuple(strides))

    def transpose(self, *order: int) -> "Tensor":
        shape, strides = (
            tuple(field[axis] for axis in order) for field in (self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=strides)

    def swapaxes(self, a: int, b: int) -> "Tensor":
        return self.transpose(*({a: b, b: a}.get(axis, axis) for axis in range(len(self.shape))))

    def broadcast_to(self, shape: Shape) -> "Tensor":
        view = self[(*[None] * (len(shape) - len(self.shape)), ...)]
        pairs = zip(view.shape, view.strides, strict=True)
        return replace(self, shape=shape, strides=tuple(0 if n == 1 else s for n, s in pairs))

    def __getitem__(self, index: Any) -> "Tensor":
        """NumPy's basic indexing."""
        items = list(index) if isinstance(index, tuple) else [index]
        at = items.index(...) if ... in items else len(items)
        named = sum(item is not None and item is not ... for item in items)
        items[at : at + 1] = [slice(None)] * (len(self.shape) - named)
        axes = iter(zip(self.shape, self.strides, strict=True))
        shape, strides, offset = [], [], self.offset
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            cells = range(size)[slice(None) if item is None else item]
            if isinstance(cells, int):
                offset += cells * stride
            else:
                offset += cells.start * stride if cells else 0
                shape.append(len(cells))
                strides.append(cells.step * stride)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Shape) -> "Tensor | None":
        """A view with another shape, or None if that would need a copy."""
        if self.size <= 1:
            return replace(self, shape=shape, strides=(0,) * len(shape))
        # Cut both shapes wherever their running products meet. Each old run must be one axis.
        old, new = (list(accumulate(sizes, mul)) for sizes in (self.shape, shape))
        strides: list[int] = []
        done = 0
        for meeting in sorted(set(old) & set(new)):
            stop = bisect(old, meeting)
            stride = merged_stride(self.shape[done:stop], self.strides[done:stop])
            if stride is None:
                return None
            strides += dense_strides(shape[len(strides) : bisect(new, meeting)], stride)
            done = stop
        return replace(self, shape=shape, strides=tuple(strides))
