"""The loop over the blocks of a forward convolution, whatever computes their sums."""

from collections.abc import Callable, Hashable
from functools import partial
from math import isfinite, isnan
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuconv._core.constants import derived
from gpuconv._core.dtypes import Array
from gpuconv._core.partition import Block, Region, restrict
from gpuconv._core.problem import Operands, Prepare, Problem, Run, Shape
from gpuconv._cpu.results import all_finite, finish
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, run_blocks

Sink = Callable[[Operands[Any], Block, Array, Scratch], None]
"""Takes a block's sums in place of `y`."""

_KEPT_WEIGHT_BYTES = 48 << 20


class Worker(Protocol):
    """Computes one block ``(N, G, K, *out)`` of `y`."""

    block: Block
    index: tuple[slice, ...]
    form: Hashable
    """All that `weights` depends on, besides the weight."""

    def weights(self, weight: Array) -> Any:
        """The block's weights, in a form that all blocks with its groups and filters can share."""

    def sums(self, x: Array, weights: Any, y: Array | None, scratch: Scratch) -> Array | None:
        """The sums, which may be left in `y`. None if a NaN or an Inf may have left its window."""


class Blocks(NamedTuple):
    """How an algorithm cuts `y`, and what that takes."""

    worker: Callable[[Block], Worker]
    shape: Shape
    threads: int
    scratch_bytes: int
    """For each thread."""
    weight_bytes: int
    """For each block."""
    uses_blas: bool = True


def finite(array: Array) -> bool:
    """Whether there is no NaN and no Inf. It is quickest if the last axis is the innermost."""
    squares = np.add.reduce(np.vecdot(array, array), axis=None)
    return isfinite(squares) or (not isnan(squares) and all_finite(array))


def convolution(problem: Problem, blocks: Blocks, exact: Prepare, sink: Sink | None = None) -> Run:
    """Run every block, and then redo with `exact` those whose worker gave no sums."""
    spatial = range(3, 3 + problem.rank)
    most_kept = _KEPT_WEIGHT_BYTES // blocks.weight_bytes
    # Neighbouring blocks share their weights, unless they had better share cache lines.
    lines = problem.channels_last and problem.groups <= most_kept * blocks.shape[1] > 1
    order = (2, 0, *spatial, 1) if lines else (1, 2, 0, *spatial)
    grid = Grid(problem.shapes.y, blocks.shape, blocks.worker, order)
    dtype, relu = problem.dtype, problem.relu

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        kept: dict[Any, Any] = {}
        to_redo: list[Block] = []

        def work(worker: Worker, scratch: Scratch) -> None:
            groups, filters = worker.block[1:3]
            key = (groups, filters) if weight.strides[0] else (len(groups), filters)
            weights = kept.get(key)
            if weights is None:
                if len(kept) >= most_kept:
                    kept.clear()
                some = weight[worker.index[1:3]]
                some = some if weight.strides[0] else some[:1]
                weights = kept[key] = derived(some, worker.form, partial(worker.weights, some))
            target = None if sink else y[worker.index]
            sums = worker.sums(x, weights, target if y.dtype == dtype else None, scratch)
            if sums is None:
                to_redo.append(worker.block)
            elif target is not None:
                finish(sums, None if bias is None else bias[worker.index[1:3]], relu, target, dtype)
            elif sink:
                sink(operands, worker.block, sums, scratch)

        run_blocks(work, grid, blocks.threads, blocks.scratch_bytes, blocks.uses_blas)
        kept.clear()
        for block in to_redo:
            part, views = restrict(problem, operands, Region.of_y(block))
            exact(part)(views)

    return run
