"""The blocks of a convolution and of its gradients."""

from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.constants import derived
from gpuconv._core.dtypes import Array, is_whole
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu.algorithms import direct, phases, weight_gradient
from gpuconv._cpu.results import all_finite
from gpuconv._cpu.runtime.scratch import Scratch

from .blocks import TiledBlock, TiledGrid
from .jit import Loop
from .plans import TilePlan
from .staging import Operand, all_in_place


def convolving(problem: Problem, plan: TilePlan) -> Loop:
    walk, fused = plan.walk, problem.precision != "reproducible"
    return plan.loop("convolve", walk.woven, fused)


def packed(block: TiledBlock, values: Array) -> Array:
    """Weights ``(G, K, C, *taps)`` or biases, flat. Across channels, each one is a slot."""
    if not block.walk.across:
        return np.require(values, block.walk.dtype, ["C", "A"]).reshape(-1)
    groups, lanes = len(values), block.lanes
    rows = np.zeros((ceil_div(groups, lanes), lanes, values[0].size), block.walk.dtype)
    rows.reshape(-1, *values.shape[1:])[:groups] = values
    return rows.mT.ravel()


def _convolution(problem: Problem, plan: TilePlan) -> Run:
    """Or an input gradient, whose operands come as those of a convolution."""
    loop, walk, relu = convolving(problem, plan), plan.walk, problem.relu
    terms = walk.channels * problem.taps
    form, no_bias = ("compiled", walk.across, walk.dtype), np.empty(0, walk.dtype)

    def run(operands: Operands[Any]) -> None:
        x, y = Operand.of(operands.x, walk.source, walk), Operand.result(operands.y, problem, walk)
        weight, bias = operands[2:4]

        def work(block: TiledBlock, scratch: Scratch) -> None:
            ours = weight[block.index[1:3]]
            weights = derived(ours, form, partial(packed, block, ours))
            biases = no_bias if bias is None else packed(block, bias[block.index[1:3]])
            sums, flat = block.target(y, scratch)
            block.run(
                loop, block.source(x, 0, scratch), flat, scratch, weights, terms, biases, relu
            )
            block.deliver(sums, y, problem.dtype)

        blocks.run(work, all_in_place(x, y))

    blocks = TiledGrid(plan, partial(TiledBlock, plan))
    return run


def _input_gradient(problem: Problem, plan: TilePlan) -> Run:
    convolve, whole = _convolution(problem, plan), is_whole(problem.dtypes.weight)
    exactly = cache(lambda: phases.input_gradient(problem, direct.convolution))

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        # Zeros can stand in for absent cells under any weight but NaN and Inf.
        if whole or all_finite(weight):
            convolve(Operands(y, x, weight.swapaxes(1, 2), bias, None, None))
        else:
            exactly()(operands)

    return run


class _GradientBlock(TiledBlock):
    def __init__(self, plan: TilePlan, loop: Loop, block: Block) -> None:
        super().__init__(plan, block)
        self._loop = loop

    def add_gradient(self, x: Array, y: Array, target: Array, scratch: Scratch) -> None:
        walk, lanes, (groups, filters) = self.walk, self.lanes, target.shape[:2]
        planes = ceil_div(groups, lanes) if walk.across else groups * filters
        sums = scratch.array("product", (planes, prod(target.shape[2:]), lanes), walk.dtype)
        sums.fill(0)
        source = self.source(Operand.of(x, walk.source, walk), 0, scratch)
        factors = self.given(Operand.of(y, walk.dtype, walk), scratch)
        self.run(self._loop, source, factors, scratch, sums.reshape(-1), sums.shape[1])
        if walk.across:
            target += sums.mT.reshape(planes * lanes, -1)[:groups].reshape(target.shape)
        else:
            target += np.einsum("ptl->pt", sums).reshape(target.shape)


def _weight_gradient(problem: Problem, plan: TilePlan) -> Run:
    block = partial(_GradientBlock, plan, plan.loop("correlate"))
    blocks = weight_gradient.Blocks(
        lambda some: [block(some)], plan.copied.block, plan.threads, plan.copied.scratch_bytes
    )
    return weight_gradient.summed(problem, blocks, plan.walk.dtype)


def prepare(problem: Problem, plan: TilePlan) -> Run:
    kinds = {"conv": _convolution, "grad_input": _input_gradient, "grad_weight": _weight_gradient}
    return kinds[problem.kind](problem, plan)
