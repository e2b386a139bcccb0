"""The blocks of a convolution, or of its weight gradient."""

from collections.abc import Hashable
from functools import partial
from math import prod

import numpy as np

from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block
from gpuconv._core.problem import Problem, Run, Shape
from gpuconv._cpu.algorithms import forward, gemm, weight_gradient
from gpuconv._cpu.runtime.scratch import Scratch

from . import jit
from .tables import Loop, Walk, Windows


class _Block(Windows):
    def __init__(self, problem: Problem, walk: Walk, loop: Loop, block: Block) -> None:
        super().__init__(problem, problem.axes, walk, jit.lanes(walk.dtype), block)
        self.form: Hashable = "compiled", walk
        self._loop = loop

    def weights(self, weight: Array) -> tuple[Array, bool]:
        """Flat, and whether all groups share them. Across channels, each term has a slot."""
        shared, dtype = len(weight) == 1, self.walk.dtype
        if not self.walk.across:
            return np.array(weight, dtype, order="C").reshape(-1), shared
        rows = np.zeros((ceil_div(len(weight), self.lanes) * self.lanes, self.walk.terms), dtype)
        rows[: None if shared else len(weight)] = weight.reshape(len(weight), -1)
        return rows.reshape(-1, self.lanes, self.walk.terms).mT.ravel(), shared

    def sums(
        self, x: Array, weights: tuple[Array, bool], y: Array | None, scratch: Scratch
    ) -> Array:
        padded, sums = self.padded(x, 0, scratch), self.outputs("sums", scratch, y)
        tables = self.tables(padded, sums, shared=weights[1])
        self._loop(*tables, padded.cells, weights[0], sums.cells, sums.cells)
        return sums.array

    def add_gradient(self, x: Array, y: Array, target: Array, scratch: Scratch) -> None:
        padded, factors, (groups, filters) = (
            self.padded(x, 0, scratch),
            self.read(y, scratch),
            target.shape[:2],
        )
        planes = ceil_div(groups, self.lanes) if self.walk.across else groups * filters
        sums = scratch.array("product", (planes, self.walk.terms, self.lanes), self.walk.dtype)
        sums.fill(0)
        flat = sums.reshape(-1)
        self._loop(*self.tables(padded, factors), padded.cells, factors.cells, flat, flat)
        sums = sums[:, : prod(target.shape[2:])]
        if self.walk.across:
            target += sums.mT.reshape(planes * self.lanes, -1)[:groups].reshape(target.shape)
        else:
            target += np.einsum("ptl->pt", sums).reshape(target.shape)


def prepare(problem: Problem, walk: Walk, shape: Shape, threads: int, scratch_bytes: int) -> Run:
    dtype, lanes = walk.dtype, jit.lanes(walk.dtype)
    if problem.kind == "grad_weight":
        block = partial(_Block, problem, walk, jit.loop("correlate", dtype, walk.step, lanes))
        cuts = weight_gradient.Blocks(lambda some: [block(some)], shape, threads, scratch_bytes)
        return weight_gradient.summed(problem, cuts, dtype)
    if walk.filters > 1:
        loop = jit.loop("convolve_filters", dtype, walk.step)
    else:
        loop = jit.loop("convolve", dtype, walk.step, walk.across, lanes)
    weight_bytes = (shape[1] + lanes) * shape[2] * walk.terms * dtype.itemsize
    worker = partial(_Block, problem, walk, loop)
    blocks = forward.Blocks(worker, shape, threads, scratch_bytes, weight_bytes, uses_blas=False)
    return forward.convolution(problem, blocks, gemm.exact)
