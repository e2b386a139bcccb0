"""`einsum`: depthwise layers whose channels are adjacent in memory, without turning them for BLAS."""

from functools import partial
from math import prod

import numpy as np

from ..dtypes import Array, is_whole
from ..geometry import ceil_div
from ..host import Run
from ..patches import Block, Patch, block_shape, slices
from ..problem import Problem
from . import costs, forward, gemm
from .columns import load, windows
from .scratch import Scratch, arranged
from .threads import shared_evenly, worthwhile

_MAX_TAPS = 64
_BLOCK_CELLS = 1 << 18
_ROW_CELLS = 1 << 11
"""Weights are repeated along the last axis up to this length, to lengthen `einsum`'s inner loop."""


class _Rows:
    def __init__(self, problem: Problem, repeats: int, block: Block) -> None:
        self.block, self.index = block, slices(block)
        self._dtype, self._repeats, rank = problem.sum_dtype, repeats, problem.rank
        axes = [axis.part(some) for axis, some in zip(problem.axes, block[3:], strict=True)]
        self._patch = Patch(axes, problem.padding_mode)
        self._order = (0, *range(3, 3 + rank), 1, 2)

    def weights(self, weight: Array) -> Array:
        """``(*taps, repeats, G)``."""
        taps = np.moveaxis(weight[:, 0, 0], 0, -1)[..., None, :]
        shape = (*taps.shape[:-2], self._repeats, len(self.block[1]))
        return np.ascontiguousarray(np.broadcast_to(taps, shape), self._dtype)

    def sums(self, x: Array, weights: Array, y: Array | None, scratch: Scratch) -> Array | None:
        x, rank = x[self.index[:2]], len(self.block) - 3
        shape = (*x.shape[:3], *self._patch.shape)
        cells = scratch.array("patch", (prod(shape),), self._dtype)
        load(self._patch, x, patch := arranged(cells, shape, self._order), cells, 0)
        if y is None or y.dtype != self._dtype or not y.transpose(self._order).flags.c_contiguous:
            y = scratch.array("sums", tuple(map(len, self.block)), self._dtype, self._order)
        # (N, *out but the last, *taps, last out, G): with its taps next to innermost, a row of sums stays in L1.
        taps, out = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
        source = windows(patch, self._patch.axes).transpose(2, 0, *out[:-1], *taps, out[-1], 1)[0]
        target = y.transpose(self._order)[..., 0]
        terms = "abcdef"[:rank]
        np.einsum(
            f"...{terms}og,{terms}og->...og",
            source,
            weights[..., : target.shape[-2], :],
            out=target,
            order="C",
        )
        return y


def _blocks(problem: Problem) -> tuple[forward.Blocks, float]:
    dtype, extents, last = problem.sum_dtype, problem.shapes.y, problem.axes[-1]
    spread = prod(min(axis.stride, axis.taps) for axis in problem.axes)
    order = (0, *range(3, len(extents)), 1)
    shape = block_shape(extents, limit=_BLOCK_CELLS // spread, order=order)
    shape = block_shape(shape, lambda s: s[1] * s[-1], limit=1 << 14, order=(len(shape) - 1, 1))
    repeats = shape[-1] if last.stride == 1 else 1
    work = problem.products * (0.03e-9 * dtype.itemsize + 6e-9 / (repeats * shape[1]))
    work += costs.copy(prod(problem.shapes.x), 1024, dtype) + costs.memory(problem.nbytes)
    threads = worthwhile(work)
    shape = shared_evenly(extents, shape, threads, order[:-2])
    sizes = 4 * _BLOCK_CELLS * dtype.itemsize, problem.taps * repeats * shape[1] * dtype.itemsize
    blocks = forward.Blocks(partial(_Rows, problem, repeats), shape, threads, *sizes)
    return blocks, costs.call(work, threads, 2 * prod(map(ceil_div, extents, shape)))


def seconds(problem: Problem) -> float | None:
    rounded = problem.precision != "reproducible" and not is_whole(problem.dtype)
    depthwise = problem.channels == problem.filters == 1 and problem.channels_last
    fits = problem.kind == "conv" and problem.taps <= _MAX_TAPS
    return _blocks(problem)[1] if rounded and depthwise and fits else None


def prepare(problem: Problem) -> Run:
    return forward.convolution(problem, _blocks(problem)[0], gemm.exact)
