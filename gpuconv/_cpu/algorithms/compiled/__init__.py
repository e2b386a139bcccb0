"""Loops compiled by Numba, if installed: filters, narrow layers, pooling, and their gradients.

One pass sums each output in registers, where NumPy needs a pass over memory for each term. All but
the weight gradient keep the reproducible order.
"""

from math import prod
from typing import NamedTuple

from gpuconv._core.algorithm import Algorithm, Offer, require
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import FLOAT32, FLOAT64, sum_dtype
from gpuconv._core.geometry import Axis, ceil_div, round_up
from gpuconv._core.partition import block_shape, cube_shape
from gpuconv._core.problem import Problem, Run, Shape
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cpu import costs
from gpuconv._cpu.algorithms.pooling.windows import real_axes
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile
from gpuconv._cpu.sums import FEW_TERMS

from . import convolution, jit, pooling
from .tables import MAX_STEP, Walk

_BLOCK_BYTES = 3 << 20
"""Measured on two Zen 5 cores: smaller blocks fit L2, but lose more by waiting for the GIL."""
_MAX_BLOCK_BYTES = 12 << 20
_SMALL_BYTES = 1 << 20
_COMPILING_SECONDS = 1.0
"""Counted against calls whose operands are smaller, so that they never wait for the compiler."""

_MAX_PAIRS = 512
"""Of a channel and a filter. Denser layers belong to BLAS, unless their order is fixed."""
_CALIBRATION = 0.65
"""Measured beside these loops, the other algorithms take 1.5 to 3 times their modelled time."""
_SLOT_BYTES = 64
# One core's seconds for a term of a slot, and for the slot itself (fitted on Zen 5).
_TERM_SECONDS = {
    "conv": 0.35e-9,
    "grad_weight": 0.7e-9,
    "max_pool": 0.45e-9,
    "avg_pool": 0.35e-9,
    "max_pool_grad": 0.6e-9,
    "avg_pool_grad": 2.0e-9,
}
_SLOT_SECONDS = 1.2e-9
_WINNER_SECONDS = 0.8e-9


class _Plan(NamedTuple):
    walk: Walk
    shape: Shape
    threads: int
    scratch_bytes: int
    seconds: float


def _walk(problem: Problem, axes: list[Axis]) -> Walk:
    """Raises `Unsupported` for what the loops cannot do."""
    dtype, values = problem.sum_dtype, problem.dtypes.values
    walk = Walk.of(problem, axes, dtype)
    require(dtype in (FLOAT32, FLOAT64) and (values is None or sum_dtype(values) == dtype))
    require(walk.step <= MAX_STEP and walk.terms <= LONGEST_RUN)
    # Wide gaps would be copied with the cells.
    require(prod(len(axis.reach) for axis in axes) <= 16 * prod(a.taps * a.out for a in axes))
    if problem.precision == "reproducible":
        require(problem.kind != "grad_weight")
    else:
        require(problem.channels * problem.filters <= _MAX_PAIRS)
        require(walk.terms <= FEW_TERMS or not problem.kind.startswith("avg"))
    return walk


@cached
def _plan(problem: Problem) -> _Plan:
    axes = real_axes(problem) if problem.pooling else list(problem.axes)
    walk = _walk(problem, axes)
    dtype, lanes = walk.dtype, _SLOT_BYTES // walk.dtype.itemsize

    def outputs(shape: Shape) -> Shape:
        if not problem.transposed:
            return shape[3:]
        pairs = zip(axes, shape[3:], strict=True)
        return tuple(min(a.out, ceil_div(n + a.span - 1, a.stride)) for a, n in pairs)

    def held(shape: Shape) -> int:
        reaches = ((n - 1) * a.stride + a.span for a, n in zip(axes, outputs(shape), strict=True))
        return shape[0] * shape[1] * problem.channels * prod(reaches)

    def slots(shape: Shape) -> int:
        """Of one sample."""
        *rows, last = outputs(shape)
        if walk.across:
            return ceil_div(shape[1], lanes) * prod(rows) * last
        return shape[1] * round_up(shape[2], walk.filters) * prod(rows) * ceil_div(last, lanes)

    def nbytes(shape: Shape) -> int:
        weights = shape[1] * shape[2] * walk.terms * (lanes if problem.kind == "grad_weight" else 1)
        return max(held(shape), shape[0] * slots(shape) * lanes, weights) * dtype.itemsize

    extents = problem.shapes.x if problem.transposed else problem.shapes.y
    spatial = range(3, len(extents))
    order = (0, *spatial[:-1], 1, spatial[-1]) if problem.channels_last else (0, 1, *spatial, 2)
    # Cells that blocks share are copied twice, so a block is at least a few windows high.
    least = (1, 4 * lanes if problem.channels_last else 1, 4, *(3 * axis.span for axis in axes))
    shape = block_shape(extents, nbytes, limit=_BLOCK_BYTES, order=order, least=least)
    shape = cube_shape(shape, nbytes, _MAX_BLOCK_BYTES // 2, 3)
    require(nbytes(shape) <= _MAX_BLOCK_BYTES)
    if problem.kind == "grad_weight":  # Each lane sums one term of each slot. Slots may be halves.
        shape = block_shape(
            shape,
            lambda s: 2 * s[0] * slots((1, 1, 1, *s[3:])),
            limit=LONGEST_RUN,
            order=(0, *spatial),
        )

    term = (
        _TERM_SECONDS[problem.kind] * (1.5 if walk.step > 1 else 1) / (2 if walk.filters > 1 else 1)
    )
    block = shape[0] * slots(shape) * (walk.terms * term + _SLOT_SECONDS)
    turned = problem.channels_last and not walk.across and problem.groups * problem.channels > 1
    run = 1 if turned else shape[1] if walk.across else outputs(shape)[-1]
    block += costs.copy(held(shape) * (1 + problem.transposed), run, dtype)
    results = prod(shape[:3]) * prod(outputs(shape))
    if problem.channels_last and not walk.across and problem.groups * problem.filters > 1:
        block += costs.copy(results, 1, dtype)
    if problem.kind == "max_pool_grad" or problem.dtypes.indices is not None:
        block += results * _WINNER_SECONDS
    work = block * prod(extents) / prod(shape) + costs.memory(problem.nbytes)
    threads = worthwhile(work)
    shape = shared_evenly(extents, shape, threads, order)
    blocks = prod(map(ceil_div, extents, shape))
    return _Plan(
        walk, shape, threads, 5 * nbytes(shape), costs.call(work, min(threads, blocks), blocks)
    )


def _offers(problem: Problem, _: bool) -> list[Offer]:
    require(jit.available())
    seconds = _plan(problem).seconds * _CALIBRATION
    return [Offer(seconds + _COMPILING_SECONDS * (problem.nbytes < _SMALL_BYTES))]


def _build(problem: Problem, _: None) -> Run:
    prepare = pooling.prepare if problem.pooling else convolution.prepare
    return prepare(problem, *_plan(problem)[:-1])


ALGORITHM = Algorithm(_offers, _build)
