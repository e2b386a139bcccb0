"""The input gradient as col2im: each output's products with the whole weight are added to `x`.

Phases are better when they are few and every tap finds cells to land on. This is for the rest:
large strides, as in an inverse STFT, and few outputs under a large window.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.partition import (
    INDEX_BYTES,
    Block,
    Region,
    block_shape,
    box,
    cube_shape,
    cut,
    restrict,
    trailing,
)
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import needs_runs
from gpuconv._cpu import costs
from gpuconv._cpu.results import finish
from gpuconv._cpu.runtime import blas
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, run_blocks, shared_evenly, worthwhile

from .columns import order_of, windows

_CELLS = 1 << 20
"""In a block's products, and in each of its other arrays, unless the window needs more."""
_MAX_CELLS = 1 << 22
_MAX_STEPS = 1 << 10
_STEP_SECONDS = 3e-6


def _group_sizes(axis: Axis) -> tuple[int, int]:
    """How many outputs and taps to add at once: as many as land on distinct cells."""
    common = gcd(axis.stride, axis.dilation)
    some_taps = axis.out, min(axis.taps, axis.stride // common)
    some_outputs = min(axis.out, axis.dilation // common), axis.taps
    return max(some_outputs, some_taps, key=prod)


@cached
def _steps(axes: tuple[Axis, ...]) -> list[Any]:
    """Indices into ``(..., *taps, *out)``, in an order in which each cell's outputs ascend."""
    per_axis = []
    for axis in axes:
        outputs, taps = _group_sizes(axis)
        groups = list(cut(box((axis.out, axis.taps)), (outputs, taps)))
        per_axis.append(groups if taps == axis.taps else groups[::-1])
    pairs = (zip(*step, strict=True) for step in product(*per_axis))
    steps = [trailing((*taps, *outputs)) for outputs, taps in pairs]
    charge(len(steps) * INDEX_BYTES)
    return steps


def _in_order(problem: Problem) -> bool:
    """Whether to go filter by filter with ufuncs, where BLAS would sum over the filters first."""
    return problem.precision == "reproducible" or is_whole(problem.dtype)


def _matrices(array: Array, dtype: DType) -> Array:
    """``(G, K, ...)`` as matrices that BLAS can use: in place, if possible."""
    matrices = array.reshape(*array.shape[:2], -1)
    usable = min(matrices.strides[1:]) == dtype.itemsize and matrices.flags.aligned
    return matrices if usable and array.dtype == dtype else np.ascontiguousarray(matrices, dtype)


def _run_block(problem: Problem, operands: Operands[Any], block: Block, scratch: Scratch) -> None:
    region, dtype, rank = Region.of_x(problem, block), problem.sum_dtype, problem.rank
    part, views = restrict(problem, operands, region)
    # The sums hold the block's cells, and all else that its windows reach.
    axes = [axis if axis.out else Axis(axis.size, 1) for axis in part.axes]
    starts = [max(0, axis.before) for axis in axes]
    lengths = [at + max(a.size, a.reach.stop) for a, at in zip(axes, starts, strict=True)]
    sums = scratch.array("sums", (*part.shapes.x[:3], *lengths), dtype)
    sums.fill(0)
    if part.products:
        first: Any = (..., *[slice(max(0, -axis.before), None) for axis in axes])
        cells = windows(sums[first], axes)
        terms = scratch.array("columns", cells.shape, dtype, order_of(rank, "G N out C taps"))
        steps = [(cells[step], terms[step]) for step in _steps(_shapes_only(part.axes))]
        for _ in (_each_filter if _in_order(problem) else _all_filters)(views, terms):
            scratch.checkpoint()
            for target, source in steps:
                target += source
    own = trailing(range(at, at + axis.size) for axis, at in zip(axes, starts, strict=True))
    finish(sums[own], views.bias, problem.relu, views.x, problem.dtype)


def _shapes_only(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis._replace(size=0, before=0) for axis in axes)


def _all_filters(views: Operands[Any], terms: Array) -> Iterator[None]:
    """Fill `terms` once, with the sums over the filters."""
    y, weight = (_matrices(a, terms.dtype) for a in (np.moveaxis(views.y, 0, 2), views.weight))
    stored = terms.transpose(order_of(views.y.ndim - 3, "G N out C taps"))
    blas.matmul(y.mT, weight, stored.reshape(len(y), y.shape[2], weight.shape[2]))
    yield


def _each_filter(views: Operands[Any], terms: Array) -> Iterator[None]:
    """Fill `terms` with each filter's products in turn."""
    rank = views.y.ndim - 3
    y = np.expand_dims(views.y.astype(terms.dtype), tuple(range(3, 4 + rank)))
    weight = views.weight.astype(terms.dtype)[(..., *[None] * rank)]
    for number in range(weight.shape[1]):
        np.multiply(y[:, :, number], weight[:, number], out=terms)
        yield


def _block_axes(problem: Problem, shape: Shape) -> list[Axis]:
    """The axes, with only as many outputs as can reach a block of `x`."""
    pairs = zip(problem.axes, shape[3:], strict=True)
    return [a._replace(out=min(a.out, ceil_div(n + a.span - 1, a.stride))) for a, n in pairs]


def _cells(problem: Problem, shape: Shape) -> int:
    """The cells in the largest of a block's arrays."""
    (samples, groups, channels), axes = shape[:3], _block_axes(problem, shape)
    outputs, weights = samples * prod(axis.out for axis in axes), channels * problem.taps
    sums = samples * channels * prod(n + 2 * a.span for a, n in zip(axes, shape[3:], strict=True))
    sums = min(sums, samples * channels * prod(len(a.reach) + a.size for a in axes))
    return groups * max(outputs * weights, problem.filters * max(outputs, weights), sums // 2)


class _Cut(NamedTuple):
    shape: Shape
    """Of a block of `x`."""
    threads: int
    seconds: float


@cached
def _best_cut(problem: Problem) -> _Cut | None:
    """None if even the smallest block would take too many cells or steps."""
    extents, cost, dtype = problem.shapes.x, partial(_cells, problem), problem.sum_dtype
    # Outputs that blocks share are multiplied twice, so a block is several windows long.
    least = (1, 1, 1, *(min(axis.size, 8 * axis.span) for axis in problem.axes))
    limit = min(max(_CELLS, cost(least)), _MAX_CELLS)
    # Samples are the rows of the products, and some are kept together to reuse the weight.
    shape = block_shape(extents, cost, limit=limit, order=(1, 0, 2, 0), least=(32, 1, 1))
    shape = cube_shape(block_shape(shape, cost, limit=limit, order=(0,)), cost, limit, 3)
    threads = worthwhile(costs.roughly(problem, dtype))
    shape = shared_evenly(extents, shape, threads, (1, 2, 0, 3))
    axes = _block_axes(problem, shape)
    sizes = list(map(_group_sizes, axes))
    steps = prod(
        ceil_div(a.out, o) * ceil_div(a.taps, t) for a, (o, t) in zip(axes, sizes, strict=True)
    )
    if cost(shape) > _MAX_CELLS or steps > _MAX_STEPS:
        return None
    samples, groups, channels = shape[:3]
    outputs, weights = samples * prod(axis.out for axis in axes), channels * problem.taps
    run = sizes[-1][1] if axes[-1].dilation == 1 else 1
    block = groups * outputs * weights * (0.25e-9 + min(1.5e-9, 8e-9 / run)) + steps * _STEP_SECONDS
    if _in_order(problem):
        block = problem.filters * (1.5 * block + _STEP_SECONDS)
    else:
        block += groups * costs.product(outputs, problem.filters, weights, dtype)
    blocks = prod(map(ceil_div, extents, shape))
    work = blocks * block + costs.memory(4 * problem.nbytes)
    return _Cut(shape, threads, costs.call(work, min(threads, blocks), 8 * blocks))


def seconds(problem: Problem) -> float | None:
    """The modelled time, or None if this is no input gradient, or too much of it overlaps."""
    counted = problem.precision == "reproducible" and needs_runs(problem)
    found = _best_cut(problem) if problem.kind == "grad_input" and not counted else None
    return found.seconds if found else None


def prepare(problem: Problem) -> Run:
    found = _best_cut(problem)
    assert found is not None
    shape, threads, _ = found
    grid: Grid[Block] = Grid(problem.shapes.x, shape, lambda block: block)
    scratch_bytes = 6 * _cells(problem, shape) * problem.sum_dtype.itemsize
    return lambda views: run_blocks(
        partial(_run_block, problem, views), grid, threads, scratch_bytes
    )
