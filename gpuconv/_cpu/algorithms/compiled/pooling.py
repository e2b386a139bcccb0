"""The blocks of pooling and of its gradients."""

from functools import partial
from typing import Any

import numpy as np

from gpuconv._core.dtypes import INT64, Array
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, box, dense_steps, held_cells, rebased, slices
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._cpu.algorithms.pooling import gradients
from gpuconv._cpu.algorithms.pooling.windows import divisors, worst
from gpuconv._cpu.runtime.scratch import Scratch

from . import jit
from .blocks import Source, TiledBlock, TiledGrid
from .convolution import convolving, packed
from .jit import Loop
from .plans import TilePlan
from .staging import Operand, all_in_place


def _divisors(problem: Problem, axes: tuple[Axis, ...]) -> Array:
    return divisors(problem.but(axes=axes), box(axis.out for axis in axes))()


def _pooled(problem: Problem, plan: TilePlan) -> Run:
    walk, averaging = plan.walk, problem.kind == "avg_pool"
    loop = plan.loop("pool", averaging, problem.minimum)
    blank, per_window = (0.0, partial(_divisors, problem)) if averaging else (worst(problem), None)
    blocks = TiledGrid(plan, partial(TiledBlock, plan, divisors=per_window))

    def run(operands: Operands[Any]) -> None:
        x, y = Operand.of(operands.x, walk.source, walk), Operand.result(operands.y, problem, walk)

        def work(block: TiledBlock, scratch: Scratch) -> None:
            pooled, flat = block.target(y, scratch)
            block.run(loop, block.source(x, blank, scratch), flat, scratch, blank)
            block.deliver(pooled, y, problem.dtype)

        blocks.run(work, all_in_place(x, y))

    return run


def _searching(problem: Problem, plan: TilePlan) -> Loop:
    return plan.loop("search", problem.minimum, plan.walk.doubling, plan.walk.finds == "gradient")


def _index_steps(problem: Problem) -> Shape:
    return (0, 0, 0, *dense_steps(problem.shapes.x[3:], range(problem.rank)))


def _with_indices(problem: Problem, plan: TilePlan) -> Run:
    walk, loop, blank = plan.walk, _searching(problem, plan), worst(problem)
    blocks, order = TiledGrid(plan, partial(TiledBlock, plan)), walk.order(problem.rank)
    cells, no_gradient = _index_steps(problem), np.empty(0, walk.dtype)

    def run(operands: Operands[Any]) -> None:
        x, y = Operand.of(operands.x, walk.source, walk), Operand.result(operands.y, problem, walk)
        indices = Operand.of(operands.indices, INT64, walk)
        # One table of offsets serves both results.
        if walk.turned or not (y.flat and indices.flat and y.flat.steps == indices.flat.steps):
            y, indices = y._replace(flat=None), indices._replace(flat=None)

        def work(block: TiledBlock, scratch: Scratch) -> None:
            best, flat = block.target(y, scratch, order=order)
            found, numbers = block.target(indices, scratch, "winners", INT64, order)
            source = block.source(x, blank, scratch)
            block.run(loop, source, flat, scratch, blank, numbers.cells, no_gradient, cells=cells)
            block.deliver(best, y, problem.dtype)
            block.deliver(found, indices, INT64)

        blocks.run(work, all_in_place(x, y, indices))

    return run


def _maximum_gradient(problem: Problem, plan: TilePlan) -> Run:
    walk, loop, blank = plan.walk, _searching(problem, plan), worst(problem)
    blocks, no_indices = TiledGrid(plan, partial(TiledBlock, plan)), np.empty(0, INT64)
    gaps = any(
        a.span < a.stride or a.before < 0 or min(a.reach.stop, a.size) < size
        for (a, *_), size in zip(plan.axes, problem.shapes.x[3:], strict=True)
    )

    def run(operands: Operands[Any]) -> None:
        values = Operand.of(operands.values, walk.source, walk)
        x, y = Operand.result(operands.x, problem, walk), Operand.of(operands.y, walk.dtype, walk)

        def work(block: TiledBlock, scratch: Scratch) -> None:
            sums, (cells, steps) = block.target(x, scratch)
            if gaps:
                sums.fill(0)
            if all(block.shape):
                source, given = block.source(values, blank, scratch), block.given(y, scratch)
                block.run(loop, source, given, scratch, blank, no_indices, cells, cells=steps)
            block.deliver(sums, x, problem.dtype)

        blocks.run(work, all_in_place(values, x, y))

    return run


def _wide_gradient(problem: Problem, plan: TilePlan) -> Run:
    """Search first, and then scatter: tiles of `x` would search most windows several times."""
    walk, loop, blank = plan.walk, _searching(problem, plan), worst(problem)
    cells, order = _index_steps(problem), walk.order(problem.rank)
    no_gradient = np.empty(0, walk.dtype)

    def find(block: TiledBlock, values: Array, scratch: Scratch) -> Array:
        _, best = block.room("sums", block.shape, scratch, order=order)
        found, numbers = block.room("winners", block.shape, scratch, INT64, order)
        source = block.source(Operand.of(values, walk.source, walk), blank, scratch)
        block.run(loop, source, best, scratch, blank, numbers.cells, no_gradient, cells=cells)
        return found

    searcher = gradients.Searcher(
        lambda block: partial(find, TiledBlock(plan, block)),
        lambda extents: tuple(map(min, extents, plan.copied.block)),
        plan.copied.scratch_bytes,
        jit.loop("scatter", gradients.adding_in(problem), problem.sum_dtype, False),
    )
    return gradients.prepare(problem, plan.threads, searcher)


class _Shares(TiledBlock):
    """A block of an average's gradient, which reads only the shares of the windows over it."""

    def __init__(self, problem: Problem, plan: TilePlan, block: Block) -> None:
        super().__init__(plan, block)
        windows = [held_cells(along.axis) for along in self.tiling.axes]
        pairs = zip(self.tiling.axes, windows, strict=True)
        axes = tuple(along._replace(axis=rebased(along.axis, some)) for along, some in pairs)
        self.tiling = self.tiling._replace(axes=axes)
        self.windows, self.divisor = slices((*block[:3], *windows)), divisors(problem, windows)
        self.ones = packed(self, np.ones((len(block[1]), 1, 1, problem.taps)))


def _average_gradient(problem: Problem, plan: TilePlan) -> Run:
    """The transposed convolution of the shares with ones."""
    walk, loop = plan.walk, convolving(problem, plan)
    blocks, no_bias = TiledGrid(plan, partial(_Shares, problem, plan)), np.empty(0, walk.dtype)

    def run(operands: Operands[Any]) -> None:
        x = Operand.result(operands.x, problem, walk)

        def work(block: _Shares, scratch: Scratch) -> None:
            y, (sums, flat) = operands.y[block.windows], block.target(x, scratch)
            shares, source = block.room("patch", y.shape, scratch)
            np.divide(y, block.divisor(), out=shares, dtype=walk.dtype.type)
            block.run(loop, Source(source), flat, scratch, block.ones, problem.taps, no_bias, False)
            block.deliver(sums, x, problem.dtype)

        blocks.run(work, in_place=False)

    return run


def prepare(problem: Problem, plan: TilePlan) -> Run:
    if problem.kind == "avg_pool_grad":
        return _average_gradient(problem, plan)
    if problem.kind == "max_pool_grad":
        return (_wide_gradient if plan.walk.doubling else _maximum_gradient)(problem, plan)
    return (_with_indices if plan.walk.finds else _pooled)(problem, plan)
