"""The blocks of pooling and of its gradients."""

from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, box, held_cells, rebased, slices
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu.algorithms.pooling.windows import Winners, divisors, worst
from gpuconv._cpu.runtime.scratch import Scratch

from .blocks import Source, TiledBlock, run_tiled
from .convolution import convolving, packed
from .plans import Plan
from .staging import Operand
from .walk import SLOTS


def _first_real_taps(axes: tuple[Axis, ...]) -> Array:
    """Empty padding beats no cell. So where no cell beats it either, these win."""
    firsts = [
        np.maximum(0, -((np.arange(a.out) * a.stride - a.before) // a.dilation))
        * (a.mode == "zeros")
        for a in axes
    ]
    counts = [axis.taps for axis in axes]
    return reduce(np.add.outer, (first * prod(counts[n:]) for n, first in enumerate(firsts, 1)))


def _divisors(problem: Problem, axes: tuple[Axis, ...]) -> Array:
    return divisors(problem.but(axes=axes), box(axis.out for axis in axes))()


def _pooled(problem: Problem, plan: Plan) -> Run:
    walk, averaging = plan.walk, problem.kind == "avg_pool"
    loop, blank = (
        plan.loop("pool", averaging, problem.minimum),
        0.0 if averaging else worst(problem),
    )
    per_window = partial(_divisors, problem) if averaging else None
    blocks = plan.grid(partial(TiledBlock, plan, per_window=per_window))

    def run(operands: Operands[Any]) -> None:
        x, y = Operand.of(operands.x, walk.source, walk), Operand.result(operands.y, problem, walk)

        def work(block: TiledBlock, scratch: Scratch) -> None:
            pooled, flat = block.target(y, scratch)
            block.run(loop, block.source(x, blank, scratch), flat, scratch, blank)
            block.deliver(pooled, y, problem.dtype)

        run_tiled(work, blocks, plan)

    return run


def _with_indices(problem: Problem, plan: Plan) -> Run:
    walk, loop, blank = plan.walk, plan.loop("search", problem.minimum, False), worst(problem)

    def winners(block: Block) -> Winners:
        # A search is handed only its own planes.
        tiled = TiledBlock(plan, (*box(map(len, block[:2])), *block[2:]), _first_real_taps)

        def search(planes: Array, scratch: Scratch, _: bool) -> tuple[Array, Array]:
            order = walk.order(problem.rank)
            best, flat = tiled.room("sums", tiled.shape, scratch, order=order)
            taps, numbers = tiled.room("taps", tiled.shape, scratch, order=order)
            source = tiled.source(Operand.of(planes, walk.source, walk), blank, scratch)
            tiled.run(loop, source, flat, scratch, blank, numbers.cells, numbers.cells)
            return best, taps.astype(np.int32)

        return Winners(problem, block, search)

    blocks = plan.grid(winners)
    return lambda operands: run_tiled(
        lambda block, scratch: block.write(problem.dtype, operands, scratch), blocks, plan
    )


def _maximum_gradient(problem: Problem, plan: Plan) -> Run:
    walk, loop, blank = plan.walk, plan.loop("search", problem.minimum, True), worst(problem)
    blocks = plan.grid(partial(TiledBlock, plan, per_window=_first_real_taps, of_cells=True))
    windows = [along.axis for along in plan.axes]
    gaps = any(
        a.span < a.stride or a.before < 0 or min(a.reach.stop, a.size) < size
        for a, size in zip(windows, problem.shapes.x[3:], strict=True)
    )

    def run(operands: Operands[Any]) -> None:
        values, y = (
            Operand.of(operands.values, walk.source, walk),
            Operand.of(operands.y, walk.dtype, walk),
        )
        x = Operand.result(operands.x, problem, walk)

        def work(block: TiledBlock, scratch: Scratch) -> None:
            sums, flat = block.target(x, scratch)
            if gaps:
                sums.fill(0)
            if all(block.shape):
                source, given = block.source(values, blank, scratch), block.given(y, scratch)
                taps = scratch.array("taps", (SLOTS * plan.lanes,), walk.dtype)
                block.run(
                    loop, source, given, scratch, blank, taps, flat.cells, gradient=flat.steps
                )
            block.deliver(sums, x, problem.dtype)

        run_tiled(work, blocks, plan)

    return run


class _Shares(TiledBlock):
    """A block of an average's gradient, which reads only the shares of the windows over it."""

    def __init__(self, problem: Problem, plan: Plan, block: Block) -> None:
        super().__init__(plan, block)
        windows = [held_cells(along.axis) for along in self.tiling.axes]
        pairs = zip(self.tiling.axes, windows, strict=True)
        axes = tuple(along._replace(axis=rebased(along.axis, some)) for along, some in pairs)
        self.tiling = self.tiling._replace(axes=axes)
        self.windows, self.divisor = slices((*block[:3], *windows)), divisors(problem, windows)
        self.ones = packed(self, np.ones((len(block[1]), 1, 1, problem.taps)))


def _average_gradient(problem: Problem, plan: Plan) -> Run:
    """The transposed convolution of the shares with ones."""
    walk, loop = plan.walk, convolving(problem, plan)
    blocks, no_bias = plan.grid(partial(_Shares, problem, plan)), np.empty(0, walk.dtype)

    def run(operands: Operands[Any]) -> None:
        x = Operand.result(operands.x, problem, walk)

        def work(block: _Shares, scratch: Scratch) -> None:
            y, (sums, flat) = operands.y[block.windows], block.target(x, scratch)
            shares, source = block.room("patch", y.shape, scratch)
            np.divide(y, block.divisor(), out=shares, dtype=walk.dtype.type)
            block.run(loop, Source(source), flat, scratch, block.ones, problem.taps, no_bias, False)
            block.deliver(sums, x, problem.dtype)

        run_tiled(work, blocks, plan)

    return run


def prepare(problem: Problem, plan: Plan) -> Run:
    if problem.transposed:
        return (_maximum_gradient if "max" in problem.kind else _average_gradient)(problem, plan)
    return (_pooled if problem.dtypes.indices is None else _with_indices)(problem, plan)
