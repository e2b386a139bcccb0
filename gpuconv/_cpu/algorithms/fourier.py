"""`fft` on the CPU: many small tiles, or a few large transforms that the cores share."""

from collections.abc import Hashable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core import fft
from gpuconv._core.caches import cached
from gpuconv._core.constants import derived
from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, box, slices
from gpuconv._core.problem import Operands, Prepare, Problem, Run, swap_operands
from gpuconv._cpu import costs
from gpuconv._cpu.results import all_finite, fill_with_bias, finish
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile

from . import direct, forward, gemm, nonfinite
from .slabs import Slabs

_TILE_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 23)
"""Small tiles stay in cache, and large ones overlap less."""
_SPANS = 12
"""Longer tiles save under a tenth of the cells, and NumPy vectorises only across transforms."""
_MAX_COPIED_BYTES = 32 << 20
"""Of a weight that is not finite. A larger one is summed term by term, which needs no copy."""


class _Tiles:
    def __init__(self, tiling: fft.OverlapSave, clean: fft.Clean, block: Block) -> None:
        self.block, self.index, self._tiling, self._clean = block, slices(block), tiling, clean
        self.form: Hashable = tiling.key

    def weights(self, weight: Array) -> tuple[Array, Any]:
        return weight, self._tiling.spectra(np, weight)

    def sums(self, x: Array, weights: Any, y: Array | None, scratch: Scratch) -> Array | None:
        weight, spectra = weights
        x = x[self.index[:2]]
        sums: Array = self._tiling.sums(np, x, weight, spectra, self.block[3:], self._clean)
        return sums if all_finite(sums) else None


@cached
def _blocks(
    problem: Problem, clean: fft.Clean = None
) -> tuple[float, forward.Blocks, fft.OverlapSave]:
    """The best tiling of a forward convolution, and its modelled time (fitted on Zen 5)."""
    itemsize, options = problem.sum_dtype.itemsize, []
    for size in _TILE_BYTES:
        tiling = fft.OverlapSave(problem, size // itemsize, _SPANS)
        per_line = 10e-9 * problem.rank / 2 ** (tiling.depth / problem.rank)
        per_cell = (
            (0.11e-9 * tiling.depth + 0.5e-9 + per_line) * (1 + size / 2**24) * (0.5 + itemsize / 8)
        )
        per_cell *= 0.7 if problem.rank == 1 else 1  # A signal's transforms need no strided pass.
        work = tiling.transformed * per_cell + tiling.multiplied * 0.25e-9 * itemsize
        threads = min(worthwhile(work), prod(map(ceil_div, problem.shapes.y, tiling.shape)))
        blocks = forward.Blocks(
            partial(_Tiles, tiling, clean), tiling.shape, threads, 5 * size, 2 * size
        )
        options.append((costs.call(work, threads, 6 * tiling.steps + 8), blocks, tiling))
    return min(options, key=lambda option: option[0])


@cached
def _slabs(problem: Problem) -> Slabs | None:
    """Large transforms, if they are modelled to be the quicker."""
    slabs = Slabs.of(problem)
    return slabs if slabs and slabs.seconds < _blocks(problem)[0] else None


def seconds(problem: Problem) -> float | None:
    if not fft.accepts(problem):
        return None
    slabs = _slabs(oriented := fft.as_convolution(problem))
    return slabs.seconds if slabs else _blocks(oriented)[0]


def _exact(problem: Problem) -> Run:
    return gemm.prepare(problem, banded=True)


def _after_overflow(clean: fft.Clean, problem: Problem) -> Run:
    """For sums that overflowed in a transform."""
    if problem.sum_dtype == FLOAT32:
        return _by_transforms(problem.but(y=FLOAT64), clean)
    return _exact(problem)


def _in_one_step(problem: Problem, tiling: fft.OverlapSave, clean: fft.Clean, redo: Prepare) -> Run:
    """One tile would leave all cores but one idle, so its two factors are transformed together."""
    terms, outputs = box(problem.shapes.weight[2:]), box(problem.shapes.y[3:])

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        factors: list[Any] = [
            partial(tiling.tiles, np, x, terms, outputs, clean),
            partial(derived, weight, ("one step", tiling.key), partial(tiling.spectra, np, weight)),
        ]

        def transform(number: int, _: Scratch) -> None:
            factors[number] = factors[number]()

        run_blocks(transform, range(2), 2, tiling.scratch_bytes / 2, uses_blas=False)
        sums = tiling.inverse(np, fft.mixed(factors[0], factors[1][0]), outputs)
        if all_finite(sums):
            finish(sums, bias, problem.relu, y, problem.dtype)
        else:
            redo(problem)(operands)

    return run


def _by_transforms(problem: Problem, clean: fft.Clean) -> Run:
    slabs, redo = _slabs(problem), partial(_after_overflow, clean)
    if slabs:
        return lambda views: None if slabs.run(views, clean) else redo(problem)(views)
    seconds, blocks, tiling = _blocks(problem, clean)
    if tiling.steps == 1 and worthwhile(seconds / 2) > 1:
        return _in_one_step(problem, tiling, clean, redo)
    return forward.convolution(problem, blocks, redo)


def convolution(problem: Problem, absent_padding: bool = False) -> Run:
    """NaN and Inf go through the transforms as zeros, and their outputs are marked afterwards.

    Absent padding differs from zeros only under such a weight, which then adds nothing.
    """
    by_transforms = cache(partial(_by_transforms, problem))

    def run(operands: Operands[Any]) -> None:
        x, y, weight = operands[:3]
        finite_weight = derived(weight, "is finite", partial(nonfinite.is_finite, weight))
        if finite_weight and nonfinite.is_finite(x):
            return by_transforms(None)(operands)
        finite = operands
        if not finite_weight:
            peaks = weight.max(axis=tuple(range(2, weight.ndim)))
            if np.isnan(peaks).all() and not absent_padding:  # Then every sum is NaN.
                return fill_with_bias(problem, y, peaks)
            if weight.nbytes > _MAX_COPIED_BYTES:
                exact = direct.convolution(problem, True) if absent_padding else _exact(problem)
                return exact(operands)
            finite = operands._replace(weight=nonfinite.zeroed(weight.copy()))
        by_transforms(nonfinite.zeroed)(finite)
        return nonfinite.mark(problem, operands, convolution, absent_padding)

    return run


def prepare(problem: Problem) -> Run:
    run = convolution(fft.as_convolution(problem))
    return run if problem.kind == "conv" else lambda operands: run(swap_operands(operands))
