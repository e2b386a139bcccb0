"""Winograd's F(4, 3) along every axis: 6 products in place of 12, for each axis.

Channels are innermost throughout, so that each axis's transform is a matrix product too.
"""

from collections.abc import Callable, Hashable
from functools import cache, partial, reduce
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, block_shape, box, slices, trailing
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Problem, Run, Shape
from gpuconv._cpu import costs
from gpuconv._cpu.runtime import blas
from gpuconv._cpu.runtime.scratch import Scratch, arranged
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile

from . import forward, gemm
from .columns import load

_TAPS, _OUT, _IN = 3, 4, 6
_POINTS = (0, 1, -1, 0.5, -2)
"""With infinity. Reciprocal pairs keep the transforms' entries, and so the error, small."""
_BLOCK_BYTES = 2 << 20
_MAX_BYTES = 24 << 20
_SMALL = 96 * 96
"""Channels times filters. So few weights stay in cache, in whichever order they are read."""


@cache
def _transforms(dtype: DType) -> tuple[Array, Array, Array]:
    """For the input, the weight and the output: the transpose of Toom-Cook multiplication."""

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluate(_IN)).T, evaluate(_TAPS), evaluate(_OUT).T
    first, second, third = (np.ascontiguousarray(matrix, dtype) for matrix in matrices)
    return first, second, third


@cache
def _for_weights(dtype: DType, rank: int) -> Array:
    return reduce(np.kron, [_transforms(dtype)[1]] * rank)


def _along(cells: Array, tiles: int, width: int) -> Array:
    """The tiles of ``(outer, length, inner)``, as ``(outer, tiles, width, inner)``."""
    (outer, _, inner), (first, second, third) = cells.shape, cells.strides
    return as_strided(cells, (outer, tiles, width, inner), (first, _OUT * second, second, third))


_Products = list[tuple[Array, Array]]
_Views = tuple[Array, Array, _Products, Array, Array, _Products, Array]


@cached
def _binder(counts: Shape, tiles: Shape, dtype: DType) -> Callable[[Scratch], _Views]:
    samples, groups, channels, filters = counts
    rank = len(tiles)
    order, points = (1, 0, *range(3, 3 + rank), 2), _IN**rank
    size = points * groups * samples * prod(tiles) * max(channels, filters)

    def bind(scratch: Scratch) -> _Views:
        here, there = (scratch.array(name, (size,), dtype) for name in ("patch", "columns"))

        def steps(lengths: list[int], depth: int, width: int, axes: range) -> _Products:
            """For each axis, a view of its tiles and one of their points, from buffer to buffer."""
            nonlocal here, there
            pairs = []
            for axis in axes:
                outer = _IN**axis * groups * samples * prod(tiles[:axis])
                inner = prod(lengths[axis + 1 :]) * depth
                cells, spread = (here, there) if width == _IN else (there, here)
                cells = arranged(cells, (outer, lengths[axis], inner), (0, 1, 2))
                spread = arranged(spread, (outer, tiles[axis], _IN, inner), (2, 0, 1, 3))
                pairs.append((_along(cells, tiles[axis], width), spread))
                here, there = there, here
            return pairs

        lengths = [_OUT * count + _TAPS - 1 for count in tiles]
        shape = (samples, groups, channels, *lengths)
        cells, patch = here[: prod(shape)], arranged(here, shape, order)
        before = steps(lengths, channels, _IN, range(rank))
        matrix = (points, groups, samples * prod(tiles))
        inputs = arranged(here, (*matrix, channels), (0, 1, 2, 3))
        products = arranged(there, (*matrix, filters), (0, 1, 2, 3))
        here, there = there, here
        lengths = [_OUT * count for count in tiles]
        after = steps(lengths, filters, _OUT, range(rank)[::-1])
        sums = arranged(here, (samples, groups, filters, *lengths), order)
        return cells, patch, before, inputs, products, after, sums

    return bind


class _Tiles:
    def __init__(self, problem: Problem, block: Block) -> None:
        self.block, self.index = block, slices(block)
        self._dtype, self._rank = problem.sum_dtype, problem.rank
        self.form: Hashable = "winograd", self._dtype
        tiles = tuple(ceil_div(len(some), _OUT) for some in block[3:])
        self._patch = Patch(
            [
                a._replace(before=a.before - some.start, out=_OUT * count)
                for a, some, count in zip(problem.axes, block[3:], tiles, strict=True)
            ]
        )
        counts = (len(block[0]), len(block[1]), problem.channels, len(block[2]))
        self._bind = _binder(counts, tiles, self._dtype)
        self._crop = trailing(box(map(len, block)))

    def weights(self, weight: Array) -> Array:
        """``(points, G, C, K)``. Points are numbered with the last axis outermost."""
        filters, channels = weight.shape[1:3]
        # The weight is read in the order in which it lies, in products too small to be packed.
        turned = abs(weight.strides[1]) > abs(weight.strides[2]) and channels * filters > _SMALL
        outer, inner = (1, 2) if turned else (2, 1)
        taps = weight.transpose(0, outer, *range(2 + self._rank, 2, -1), inner)
        taps = np.ascontiguousarray(taps, self._dtype).reshape(
            *taps.shape[:2], _TAPS**self._rank, -1
        )
        transform = _for_weights(self._dtype, self._rank)
        points = np.empty((len(transform), *taps.shape[:2], taps.shape[3]), self._dtype)
        blas.matmul(transform, taps, out=points.transpose(1, 2, 0, 3))
        return points.mT if turned else points

    def sums(self, x: Array, weights: Array, y: Array | None, scratch: Scratch) -> Array | None:
        cells, patch, before, inputs, products, after, sums = scratch.bound(self._bind)
        to_points, _, from_points = _transforms(self._dtype)
        load(self._patch, x[self.index[:2]], patch, cells, 0)
        for tiles, points in before:
            blas.matmul(to_points, tiles, out=points)
        blas.matmul(inputs, weights, out=products)
        for tiles, points in after:
            blas.matmul(from_points, points, out=tiles)
        return sums[self._crop] if forward.finite(sums.ravel("K")) else None


def _blocks(problem: Problem) -> tuple[forward.Blocks, float]:
    dtype, points = problem.sum_dtype, _IN**problem.rank
    channels, point_bytes = problem.channels, points * dtype.itemsize
    (filters,) = block_shape((problem.filters,), limit=_MAX_BYTES // (point_bytes * channels))
    per_tile = point_bytes * max(channels, filters)
    tiles = [ceil_div(axis.out, _OUT) for axis in problem.axes]
    extents = (problem.groups, problem.filters, problem.batch, *tiles)
    # Each block reads all its weights, so it needs about as many tiles as channels.
    limit = min(max(_BLOCK_BYTES // per_tile, min(channels, 256)), _MAX_BYTES // 2 // per_tile)
    most_groups = max(1, min(problem.groups, _MAX_BYTES // (point_bytes * channels * filters)))
    groups, *rest = block_shape((most_groups, *extents[2:]), limit=limit)
    threads = worthwhile(problem.products * 0.001e-9 * dtype.itemsize)
    order = range(len(extents)) if filters > prod(rest) else (0, *range(2, len(extents)))
    shape = shared_evenly(extents, (groups, filters, *rest), threads, order)
    groups, filters, samples, *tiles = shape

    count, blocks = samples * prod(tiles), prod(map(ceil_div, extents, shape))
    moved = points * count * (channels + filters) * (2 + 24 / min(channels, filters))
    turned = 0 if problem.channels_last else _OUT**problem.rank * count * (channels + filters)
    block = points * costs.product(count, channels, filters, dtype)
    block += moved * 0.025e-9 * dtype.itemsize + turned * 0.3e-9
    work = block * problem.groups * prod(extents[1:]) / prod(shape[1:])
    weights = problem.groups * problem.filters * channels * points * 0.4e-9
    weight_bytes = groups * filters * channels * point_bytes
    cutting = forward.Blocks(
        partial(_Tiles, problem),
        (samples, groups, filters, *(_OUT * n for n in tiles)),
        threads,
        3 * groups * count * per_tile + weight_bytes,
        weight_bytes,
    )
    return cutting, costs.call(work + weights * threads, min(threads, blocks), blocks + 1)


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if this is not a convolution that Winograd may run."""
    fits = all((a.taps, a.stride, a.dilation) == (_TAPS, 1, 1) for a in problem.axes)
    small = problem.rank <= 3 and problem.channels <= 4096
    allowed = problem.precision == "fast" and not is_whole(problem.dtype)
    return _blocks(problem)[1] if problem.kind == "conv" and fits and small and allowed else None


def prepare(problem: Problem) -> Run:
    return forward.convolution(problem, _blocks(problem)[0], gemm.exact)
