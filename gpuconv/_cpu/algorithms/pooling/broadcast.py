"""The gradient of averages whose windows tile the input, as global pooling's do: only a copy."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, block_shape, slices
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu import costs
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile

from .windows import SCRATCH_BYTES, Work, divisors, run_on_grid

_CELLS = 1 << 19
_SHORT_RUN = 8
"""Fewer copies of a cell in a row are quicker written one tap at a time."""


def _tiles(axis: Axis) -> bool:
    adjacent = axis.span == axis.taps and (axis.stride == axis.taps or axis.out == 1)
    return adjacent and axis.before == axis.overhang == 0 and axis.taps * axis.out == axis.size


def _work(problem: Problem) -> float:
    return costs.memory(3 * problem.nbytes) + prod(problem.shapes.y) * 0.5e-9


def seconds(problem: Problem) -> float | None:
    if problem.kind != "avg_pool_grad" or not all(map(_tiles, problem.axes)):
        return None
    return costs.call(_work(problem), worthwhile(_work(problem)), 1)


def _spread(problem: Problem, block: Block) -> Work:
    """From a block of `y`."""
    index, divisor = slices(block), divisors(problem, block[3:])
    pairs = list(zip(problem.axes, block[3:], strict=True))
    cells = slices(range(some.start * axis.taps, some.stop * axis.taps) for axis, some in pairs)
    split = [count for axis, some in pairs for count in (len(some), axis.taps)]
    by_tap = problem.axes[-1].taps < _SHORT_RUN <= len(block[-1]) and not problem.channels_last

    def work(operands: Operands[Any], _: Scratch) -> None:
        shares = operands.y[index].astype(problem.sum_dtype, copy=False) / divisor()
        shares += 0  # As a sum that starts at +0 does, this turns -0 into +0.
        target = operands.x[(*index[:3], *cells)]
        write(shares, cast := np.empty_like(shares, target.dtype), problem.dtype)
        if by_tap:
            rows = np.empty((*cast.shape[:-1], target.shape[-1]), cast.dtype)
            for tap in range(split[-1]):
                rows[..., tap :: split[-1]] = cast
            cast = rows
        lengths = [n for count in split[::2] for n in (count, 1)]
        windows = target.reshape(*target.shape[:3], *split)
        windows[...] = cast.reshape(*cast.shape[:3], *lengths[:-1], -1)

    return work


def prepare(problem: Problem) -> Run:
    extents, threads = problem.shapes.y, worthwhile(_work(problem))
    order = (0, *range(3, len(extents)), 1) if problem.channels_last else range(len(extents))
    shape = block_shape(extents, limit=_CELLS / problem.taps, order=order)
    shape = shared_evenly(extents, shape, threads, order)
    return run_on_grid(extents, shape, partial(_spread, problem), threads, SCRATCH_BYTES)
