"""`fft` on the CPU: tiles on every core, and an exact algorithm for those that hold NaN or Inf."""

from collections.abc import Hashable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core import fft
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, slices
from gpuconv._core.problem import Problem, Run, swap_operands
from gpuconv._cpu import costs
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import worthwhile

from . import forward, gemm

_TILE_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 23)
"""Small tiles stay in cache, and large ones overlap less."""
_SPANS = 12
"""Longer tiles save under a tenth of the cells, and NumPy vectorises only across transforms."""


class _Tiles:
    def __init__(self, plan: fft.OverlapSave, block: Block) -> None:
        self.block, self.index, self._plan = block, slices(block), plan
        self.form: Hashable = plan.form

    def weights(self, weight: Array) -> tuple[Array, Any]:
        return weight, self._plan.spectra(np, weight)

    def sums(self, x: Array, weights: Any, y: Array | None, scratch: Scratch) -> Array | None:
        weight, spectra = weights
        sums: Array = self._plan.sums(np, x[self.index[:2]], weight, spectra, self.block[3:])
        return sums if forward.finite(sums) else None


@cached
def _blocks(problem: Problem) -> tuple[float, forward.Blocks]:
    """The best tiling of a forward convolution, and its modelled time (fitted on Zen 5)."""
    itemsize, options = problem.sum_dtype.itemsize, []
    for size in _TILE_BYTES:
        plan = fft.OverlapSave(problem, size // itemsize, _SPANS)
        per_line = 10e-9 * problem.rank / 2 ** (plan.depth / problem.rank)
        per_cell = (
            (0.11e-9 * plan.depth + 0.5e-9 + per_line) * (1 + size / 2**24) * (0.5 + itemsize / 8)
        )
        work = plan.transformed * per_cell + plan.multiplied * 0.25e-9 * itemsize
        threads = min(worthwhile(work), prod(map(ceil_div, problem.shapes.y, plan.shape)))
        blocks = forward.Blocks(partial(_Tiles, plan), plan.shape, threads, 5 * size, 2 * size)
        options.append((costs.call(work, threads, 6 * plan.steps + 8), blocks))
    return min(options, key=lambda option: option[0])


def seconds(problem: Problem) -> float | None:
    return _blocks(fft.as_convolution(problem))[0] if fft.accepts(problem) else None


def prepare(problem: Problem) -> Run:
    oriented = fft.as_convolution(problem)
    exact = partial(gemm.prepare, banded=True)
    run = forward.convolution(oriented, _blocks(oriented)[1], exact)
    return run if problem.kind == "conv" else lambda operands: run(swap_operands(operands))
