"""`fft` on the CPU: many small tiles, or a few large transforms that the cores share."""

from collections.abc import Hashable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core import fft
from gpuconv._core.caches import cached
from gpuconv._core.constants import derived
from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array, is_whole
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, box, slices
from gpuconv._core.problem import Operands, Problem, Run, swap_operands
from gpuconv._cpu import costs
from gpuconv._cpu.results import all_finite, fill_with_bias, finish
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile

from . import forward, gemm, nonfinite
from .forward import Prepare
from .slabs import Slabs

_TILE_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 23)
"""Small tiles stay in cache, and large ones overlap less."""
_SPANS = 12
"""Longer tiles save under a tenth of the cells, and NumPy vectorises only across transforms."""


class _Tiles:
    def __init__(self, plan: fft.OverlapSave, clean: fft.Clean, block: Block) -> None:
        self.block, self.index, self._plan, self._clean = block, slices(block), plan, clean
        self.form: Hashable = plan.form

    def weights(self, weight: Array) -> tuple[Array, Any]:
        return weight, self._plan.spectra(np, weight)

    def sums(self, x: Array, weights: Any, y: Array | None, scratch: Scratch) -> Array | None:
        weight, spectra = weights
        x = x[self.index[:2]]
        sums: Array = self._plan.sums(np, x, weight, spectra, self.block[3:], self._clean)
        return sums if all_finite(sums) else None


@cached
def _blocks(
    problem: Problem, clean: fft.Clean = None
) -> tuple[float, forward.Blocks, fft.OverlapSave]:
    """The best tiling of a forward convolution, and its modelled time (fitted on Zen 5)."""
    itemsize, options = problem.sum_dtype.itemsize, []
    for size in _TILE_BYTES:
        plan = fft.OverlapSave(problem, size // itemsize, _SPANS)
        per_line = 10e-9 * problem.rank / 2 ** (plan.depth / problem.rank)
        per_cell = (
            (0.11e-9 * plan.depth + 0.5e-9 + per_line) * (1 + size / 2**24) * (0.5 + itemsize / 8)
        )
        per_cell *= 0.7 if problem.rank == 1 else 1  # A signal's transforms need no strided pass.
        work = plan.transformed * per_cell + plan.multiplied * 0.25e-9 * itemsize
        threads = min(worthwhile(work), prod(map(ceil_div, problem.shapes.y, plan.shape)))
        blocks = forward.Blocks(
            partial(_Tiles, plan, clean), plan.shape, threads, 5 * size, 2 * size
        )
        options.append((costs.call(work, threads, 6 * plan.steps + 8), blocks, plan))
    return min(options, key=lambda option: option[0])


@cached
def _slabs(problem: Problem) -> Slabs | None:
    """The plan with large transforms, if that is modelled to be the quicker."""
    slabs = Slabs.of(problem)
    return slabs if slabs and slabs.seconds < _blocks(problem)[0] else None


def seconds(problem: Problem) -> float | None:
    if not fft.accepts(problem):
        return None
    slabs = _slabs(oriented := fft.as_convolution(problem))
    return slabs.seconds if slabs else _blocks(oriented)[0]


def _exact(problem: Problem) -> Run:
    return gemm.prepare(problem, banded=True)


def _otherwise(clean: fft.Clean, problem: Problem) -> Run:
    """For what a transform spoilt: a weight that is not finite, or sums that overflowed in it."""

    def run(operands: Operands[Any]) -> None:
        weight = operands.weight
        peaks = weight.max(axis=tuple(range(2, weight.ndim)))
        if np.isnan(peaks).all():  # Every filter has a NaN, and so every sum is one.
            fill_with_bias(problem, operands.y, peaks)
        elif problem.sum_dtype == FLOAT32 and _is_finite(weight):
            _by_transforms(problem.but(y=FLOAT64), clean)(operands)
        else:
            _exact(problem)(operands)

    return run


def _in_one_step(problem: Problem, plan: fft.OverlapSave, clean: fft.Clean, redo: Prepare) -> Run:
    """One tile would leave all cores but one idle, so its two factors are transformed together."""
    terms, outputs = box(problem.shapes.weight[2:]), box(problem.shapes.y[3:])

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        factors: list[Any] = [
            partial(plan.tiles, np, x, terms, outputs, clean),
            partial(derived, weight, ("one step", plan.form), partial(plan.spectra, np, weight)),
        ]

        def transform(number: int, _: Scratch) -> None:
            factors[number] = factors[number]()

        run_blocks(transform, range(2), 2, plan.scratch_bytes / 2, uses_blas=False)
        sums = plan.inverse(np, fft.mixed(factors[0], factors[1][0]), outputs)
        if all_finite(sums):
            finish(sums, bias, problem.relu, y, problem.dtype)
        else:
            redo(problem)(operands)

    return run


def _by_transforms(problem: Problem, clean: fft.Clean) -> Run:
    slabs, otherwise = _slabs(problem), partial(_otherwise, clean)
    if slabs:
        return lambda views: None if slabs.run(views, clean) else otherwise(problem)(views)
    seconds, blocks, plan = _blocks(problem, clean)
    if plan.steps == 1 and worthwhile(seconds / 2) > 1:
        return _in_one_step(problem, plan, clean, otherwise)
    return forward.convolution(problem, blocks, otherwise)


def _is_finite(array: Array) -> bool:
    return is_whole(array.dtype) or all_finite(array)


def _convolution(problem: Problem) -> Run:
    by_transforms = cache(partial(_by_transforms, problem))

    def run(operands: Operands[Any]) -> None:
        if _is_finite(operands.x):
            by_transforms(None)(operands)
        elif _is_finite(operands.weight):
            by_transforms(nonfinite.zeroed)(operands)
            nonfinite.mark(problem, operands, _convolution)
        else:
            _otherwise(None, problem)(operands)

    return run


def prepare(problem: Problem) -> Run:
    run = _convolution(fft.as_convolution(problem))
    return run if problem.kind == "conv" else lambda operands: run(swap_operands(operands))
