"""The blocks of pooling and of its gradients."""

from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array
from gpuconv._core.partition import Block, covering, slices, trailing
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.algorithms.pooling.windows import (
    Winners,
    Work,
    divisors,
    real_axes,
    run_on_grid,
    worst,
)
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch

from . import jit
from .tables import Flat, Loop, Tables, Walk, Windows


def _windows(problem: Problem, walk: Walk, block: Block) -> Windows:
    return Windows(problem, real_axes(problem), walk, jit.lanes(walk.dtype), block)


def _pooled(problem: Problem, walk: Walk, pool: Loop, block: Block) -> Work:
    windows, averaging = _windows(problem, walk, block), problem.kind == "avg_pool"
    blank, divisor = (0, divisors(problem, block[3:])) if averaging else (worst(problem), None)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        target = operands.y[windows.index]
        x = windows.padded(operands.x, blank, scratch)
        y = windows.outputs("sums", scratch, target if target.dtype == problem.dtype else None)
        pool(*windows.tables(x, y), x.cells, x.cells, y.cells, y.cells)
        if divisor:
            np.divide(y.array, divisor(), out=y.array)
        if y.array is not target:
            write(y.array, target, problem.dtype)

    return work


def _search(windows: Windows, pool: Loop, x: Flat, scratch: Scratch) -> tuple[Flat, Flat, Tables]:
    """The winning cells, and the numbers of their taps."""
    best, taps = windows.outputs("sums", scratch), windows.outputs("taps", scratch)
    tables = windows.tables(x, best)
    pool(*tables, x.cells, x.cells, best.cells, taps.cells)
    return best, taps, tables


def _with_indices(problem: Problem, walk: Walk, pool: Loop, block: Block) -> Work:
    own = (*(range(len(some)) for some in block[:2]), *block[2:])  # A search gets only its planes.
    windows = _windows(problem, walk, own)

    def search(x: Array, scratch: Scratch, _: bool) -> tuple[Array, Array]:
        best, taps, _tables = _search(
            windows, pool, windows.padded(x, worst(problem), scratch), scratch
        )
        return best.array, taps.array.astype(np.int32)

    return partial(Winners(problem, block, search).write, problem.dtype)


def _first_real_taps(windows: Windows) -> Array:
    """Empty padding can come first only where every cell ties with it. Then these win."""
    firsts = [
        np.maximum(0, -((np.arange(a.out) * a.stride - a.before) // a.dilation))
        for a in windows.axes
    ]
    counts = [axis.taps for axis in windows.axes]
    return reduce(np.add.outer, (first * prod(counts[n:]) for n, first in enumerate(firsts, 1)))


def _gradient(problem: Problem, walk: Walk, pool: Loop | None, add: Loop, block: Block) -> Work:
    """A block of `x`, cut out of the gradient of all that the windows over it span."""
    axes, index = real_axes(problem), slices(block)
    outputs = tuple(map(covering, axes, block[3:]))
    if not all(outputs):
        return lambda operands, _: operands.x[index].fill(0)
    windows = _windows(problem, walk, (*block[:3], *outputs))
    reached = [
        range(
            first := max(some.start, a.reach.start),
            max(first, min(some.stop, a.reach.stop, a.size)),
        )
        for a, some in zip(windows.axes, block[3:], strict=True)
    ]
    pairs = zip(reached, windows.axes, strict=True)
    in_box = trailing(range(some.start + a.before, some.stop + a.before) for some, a in pairs)
    gaps, padded = tuple(reached) != block[3:], any(axis.before > 0 for axis in windows.axes)
    exact = tuple(axis.reach for axis in windows.axes) == block[3:] and not gaps
    divisor, blank = divisors(problem, outputs), worst(problem) if pool else 0

    def add_to_winners(operands: Operands[Any], pool: Loop, sums: Flat, scratch: Scratch) -> None:
        y, taps, _ = _search(
            windows, pool, windows.padded(operands.values, blank, scratch), scratch
        )
        if padded and not y.cells.min() > blank:
            np.copyto(taps.array, _first_real_taps(windows), where=y.array == blank)
        given = windows.read(operands.y, scratch)
        if given.steps != taps.steps:  # One table serves both.
            copy(y.array, given.array)
        y = given if given.steps == taps.steps else y
        add(*windows.tables(sums, y), y.cells, taps.cells, sums.cells, sums.cells)

    def add_shares(operands: Operands[Any], sums: Flat, scratch: Scratch) -> None:
        y = windows.outputs("sums", scratch)
        np.divide(operands.y[windows.index], divisor(), out=y.array, dtype=walk.dtype.type)
        add(*windows.tables(sums, y), y.cells, y.cells, sums.cells, sums.cells)

    def work(operands: Operands[Any], scratch: Scratch) -> None:
        target = operands.x[index]
        # Winners are added one by one, so they need no room past the last cell.
        if pool and exact and target.dtype == problem.dtype and windows.usable(target):
            target.fill(0)
            return add_to_winners(operands, pool, windows.flat(target), scratch)
        sums = windows.box("gradient", scratch)
        sums.cells.view(np.uint8).fill(0)
        if pool:
            add_to_winners(operands, pool, sums, scratch)
        else:
            add_shares(operands, sums, scratch)
        if gaps:
            target[...] = 0
        write(sums.array[in_box], operands.x[(*index[:3], *slices(reached))], problem.dtype)

    return work


def prepare(problem: Problem, walk: Walk, shape: Shape, threads: int, scratch_bytes: int) -> Run:
    dtype, step, across = walk.dtype, walk.step, walk.across
    if problem.kind == "avg_pool_grad":
        plan = partial(_gradient, problem, walk, None, jit.loop("add_to_windows", dtype, step))
    else:
        numbered = problem.transposed or problem.dtypes.indices is not None
        pool = jit.loop(
            "pool", dtype, step, across, problem.kind == "avg_pool", problem.minimum, numbered
        )
        if problem.transposed:
            plan = partial(
                _gradient, problem, walk, pool, jit.loop("add_to_winners", dtype, step, across)
            )
        else:
            plan = partial(_with_indices if numbered else _pooled, problem, walk, pool)
    return run_on_grid(getattr(problem.shapes, problem.result), shape, plan, threads, scratch_bytes)
