"""Ways to reduce the spans of one block, given all the cells that they meet.

`by_axes` is quick, and takes the terms in any order. `InOrder` has the bits and indices of plain
pooling, because it is that: along an axis, adaptive spans come in at most two widths, and those of
one width are copied side by side, where a window of that width and stride finds them.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block
from gpuconv._core.problem import Operands, Prepare, Problem, Shape
from gpuconv._core.spans import Spans
from gpuconv._cpu.sums import adding_dtype

_LAST = 2**31 - 1
"""The mask of a key's place, and the highest rank."""
_LONG_SPAN = 64
"""From this width on, NumPy reduces one span well even along the last axis (an estimate)."""
_SHORT_ROW = 16
"""To reduce rows of fewer cells one by one takes longer than to transpose them."""


def by_axes(
    ufunc: np.ufunc, x: Array, spans: Sequence[Spans], block: Block, channels_last: bool
) -> Array:
    """One axis at a time, with the last, which is the slowest, when the array is smallest."""
    shrinks, rank = prod(map(len, block)) < x.size, len(spans)
    x, first = (np.moveaxis(x, (1, 2), (-2, -1)), 1) if channels_last else (x, 3)
    for axis in range(rank)[:: 1 if shrinks else -1]:
        x = _along(ufunc, x, first + axis, *_ends(spans[axis], block[3 + axis]))
    return np.moveaxis(x, (-2, -1), (1, 2)) if channels_last else x


def first_largest(x: Array, spans: Sequence[Spans], block: Block, channels_last: bool) -> Array:
    """Where in its plane of `x` each span's maximum is, for float32 or any narrower dtype.

    A cell's rank and its place, counted backwards, fit in one int64, whose maximum has no ties.
    """
    ranks = x
    if x.dtype.kind == "f":
        ranks = (x + np.float32(0)).view(np.int32)  # Adding 0 makes the two zeros alike.
        ranks ^= ranks >> 31 & _LAST  # Negative floats' bits count the wrong way.
        if np.isnan(x.max()):
            ranks[np.isnan(x)] = _LAST
    keys = np.left_shift(ranks, 31, dtype=INT64)
    keys |= np.arange(_LAST, _LAST - prod(x.shape[3:]), -1).reshape(x.shape[3:])
    return np.asarray(~by_axes(np.maximum, keys, spans, block, channels_last) & _LAST)


@cached
def _ends(spans: Spans, outputs: range) -> Array:
    """Where each span starts and stops within their hull."""
    return np.asarray(np.subtract(spans.of(outputs), spans.hull(outputs).start))


def _along(ufunc: np.ufunc, x: Array, axis: int, starts: Array, stops: Array) -> Array:
    """A new array, from a loop over the spans or over their taps."""
    ahead: Any = (slice(None),) * axis
    widths = stops - starts
    narrowest, widest = int(widths.min()), int(widths.max())
    dtype = adding_dtype(widest, x.dtype) if ufunc is np.add else x.dtype
    if widest >= max(_LONG_SPAN, len(starts)):
        if 1 < prod(x.shape[axis + 1 :]) < _SHORT_ROW:
            x = np.moveaxis(np.moveaxis(x, axis, -1).copy(), -1, axis)
        spans = (x[(*ahead, slice(*ends))] for ends in zip(starts, stops, strict=True))
        return np.stack([ufunc.reduce(cells, axis, dtype) for cells in spans], axis)
    x = np.ascontiguousarray(x)  # Or else each `take` would make its own copy.
    result = x.take(starts, axis, mode="clip").astype(dtype, copy=False)
    for tap in range(1, narrowest):
        ufunc(result, x.take(starts + tap, axis, mode="clip"), out=result)
    for tap in range(narrowest, widest):
        some = np.flatnonzero(widths > tap)
        so_far, cells = result.take(some, axis), x.take(starts[some] + tap, axis)
        result[(*ahead, some)] = ufunc(so_far, cells, out=so_far)
    return result


class _Alike(NamedTuple):
    """The windows of one width along one axis of a block."""

    outputs: Array
    starts: Array
    axis: Axis
    cells: Array | None
    """What to copy side by side. None if they are evenly spaced, and so pooled where they are."""


@cached
def _by_width(spans: Spans, outputs: range) -> list[_Alike]:
    starts, stops = spans.of(outputs)
    widths, held, groups = stops - starts, spans.hull(outputs), []
    for width in np.unique(widths).tolist():
        some = np.flatnonzero(widths == width)
        first = starts[some] - held.start
        stride = int(first[1] - first[0]) if len(some) > 1 else 1
        if stride and (np.diff(first) == stride).all():
            axis, cells = Axis(len(held), width, stride, 1, -int(first[0]), len(some)), None
        else:
            cells = np.add.outer(first, np.arange(width)).ravel()
            axis = Axis(len(cells), width, width, out=len(some))
        groups.append(_Alike(some, starts[some], axis, cells))
    charge(16 * len(outputs) + 8 * int(widths.sum()) * any(g.cells is not None for g in groups))
    return groups


def _take(array: Array, cells: Array, axis: int, channels_last: bool) -> Array:
    """`np.take` along a spatial axis, in the order of memory."""
    if not channels_last:
        return array.take(cells, 3 + axis, mode="clip")
    last = array.transpose(0, *range(3, array.ndim), 1, 2).take(cells, 1 + axis, mode="clip")
    return last.transpose(0, -2, -1, *range(1, array.ndim - 2))


class InOrder:
    """Reduces spans by plain poolings, which `plain` prepares.

    `like` gives their kind, their precision, and the dtypes of the source `x` and the result `y`.
    """

    def __init__(self, like: Problem, spans: Sequence[Spans], block: Block, plain: Prepare) -> None:
        self._like, self._shape = like, tuple(map(len, block))
        self._groups = list(map(_by_width, spans, block[3:]))
        planes = {"batch": len(block[0]), "groups": len(block[1]), "adaptive": False}
        self._runs = [
            plain(like.but(axes=tuple(group.axis for group in alike), **planes))
            for alike in product(*self._groups)
        ]

    def _sources(self, x: Array, axis: int = 0) -> Iterator[Array]:
        """The input of each plain pooling, in the order of `product`."""
        if axis == len(self._groups):
            yield x
            return
        for group in self._groups[axis]:
            cells, last = group.cells, self._like.channels_last
            yield from self._sources(x if cells is None else _take(x, cells, axis, last), axis + 1)

    def __call__(self, x: Array, sizes: Shape = ()) -> tuple[Array, Array | None]:
        """The values, and if `like` has indices, those too, in a plane of these sizes."""
        values = np.empty_like(x, self._like.dtype, shape=self._shape)
        indices = None if self._like.dtypes.indices is None else np.empty_like(values, INT64)
        for alike, source, run in zip(
            product(*self._groups), self._sources(x), self._runs, strict=True
        ):
            shape = (*self._shape[:3], *(len(group.outputs) for group in alike))
            y = values if shape == self._shape else np.empty_like(values, shape=shape)
            found = None if indices is None else np.empty_like(y, INT64)
            run(Operands.of(x=source, y=y, indices=found))
            place = _place(alike, self._shape[3:])
            if y is not values:
                values[place] = y
            if indices is not None and found is not None:
                indices[place] = _in_plane(found, alike, sizes)
        return values, indices


def _place(alike: Sequence[_Alike], outs: Shape) -> tuple[Any, ...]:
    """The index of some outputs. Axes that are whole at either end stay slices, which is faster."""
    partial_axes = [n for n, group in enumerate(alike) if len(group.outputs) < outs[n]] or [0]
    first, stop = partial_axes[0], partial_axes[-1] + 1
    return (*[slice(None)] * (3 + first), *np.ix_(*(group.outputs for group in alike[first:stop])))


def _in_plane(found: Array, alike: Sequence[_Alike], sizes: Shape) -> Array:
    """Flat indices into the input of a plain pooling, as indices into the whole plane."""
    flat = np.zeros_like(found)
    for number in reversed(range(len(alike))):
        group, rest = alike[number], found // alike[number].axis.size
        moved = group.starts - np.asarray(group.axis.positions(0))
        at = found - rest * group.axis.size + moved.reshape(-1, *[1] * (len(alike) - 1 - number))
        flat += at * prod(sizes[number + 1 :])
        found = rest
    return flat
