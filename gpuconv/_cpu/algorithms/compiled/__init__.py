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
from .tables import FILTERS, MAX_STEP, Walk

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


class _Model:
    """The size and the time of a block of the result, by its shape."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.axes = real_axes(problem) if problem.pooling else list(problem.axes)
        self.walk = _walk(problem, self.axes)
        self.lanes = _SLOT_BYTES // self.walk.dtype.itemsize

    def _outputs(self, shape: Shape) -> Shape:
        if not self._problem.transposed:
            return shape[3:]
        pairs = zip(self.axes, shape[3:], strict=True)
        return tuple(min(a.out, ceil_div(n + a.span - 1, a.stride)) for a, n in pairs)

    def _row(self, shape: Shape) -> int:
        """Outputs that lie in a row in the input too."""
        outputs = self._outputs(shape)
        joined = len(outputs) > 1 and self.axes[-1].taps == self.axes[-2].stride == 1
        return prod(outputs[-2:]) if joined and outputs[-1] == self.axes[-1].out else outputs[-1]

    def _held(self, shape: Shape) -> int:
        pairs = zip(self.axes, self._outputs(shape), strict=True)
        reaches = ((count - 1) * axis.stride + axis.span for axis, count in pairs)
        return shape[0] * shape[1] * self._problem.channels * prod(reaches)

    def _slots(self, shape: Shape) -> int:
        windows, row = shape[0] * prod(self._outputs(shape)), self._row(shape)
        if self.walk.across:
            return ceil_div(shape[1], self.lanes) * windows
        planes = shape[1] * round_up(shape[2], self.walk.filters)
        return planes * windows // row * ceil_div(row, self.lanes)

    def run_length(self, shape: Shape) -> int:
        """The most terms that a lane of a weight gradient sums, if slots are half as wide."""
        last = shape[-1] if self.walk.across else ceil_div(shape[-1], self.lanes // 2)
        return shape[0] * prod(shape[3:-1]) * last

    def nbytes(self, shape: Shape) -> int:
        """Of the largest array."""
        weights = shape[1] * shape[2] * self.walk.terms
        weights *= self.lanes if self._problem.kind == "grad_weight" else 1
        cells = max(self._held(shape), self._slots(shape) * self.lanes, weights)
        return cells * self.walk.dtype.itemsize

    def seconds(self, shape: Shape) -> float:
        problem, walk = self._problem, self.walk
        term = _TERM_SECONDS[problem.kind]
        term *= 1.5 if walk.step > 1 else 1
        term /= 2 if walk.filters > 1 else 1
        seconds = self._slots(shape) * (walk.terms * term + _SLOT_SECONDS)

        run = shape[1] if walk.across else self._row(shape)
        turned = problem.channels_last and not walk.across
        if turned and problem.groups * problem.channels > 1:
            run = 1
        seconds += costs.copy(self._held(shape) * (1 + problem.transposed), run, walk.dtype)
        results = prod(shape[:3]) * prod(self._outputs(shape))
        if turned and problem.groups * problem.filters > 1:
            seconds += costs.copy(results, 1, walk.dtype)
        if problem.kind == "max_pool_grad" or problem.dtypes.indices is not None:
            seconds += results * _WINNER_SECONDS
        return seconds


@cached
def _plan(problem: Problem) -> _Plan:
    model, extents = _Model(problem), problem.shapes.x if problem.transposed else problem.shapes.y
    spatial = range(3, len(extents))
    order = (0, *spatial[:-1], 1, spatial[-1]) if problem.channels_last else (0, 1, *spatial, 2)
    # Cells that blocks share are copied twice, so a block is at least a few windows high.
    groups = 4 * model.lanes if problem.channels_last else 1
    least = (1, groups, FILTERS, *(3 * axis.span for axis in model.axes))
    shape = block_shape(extents, model.nbytes, limit=_BLOCK_BYTES, order=order, least=least)
    shape = cube_shape(shape, model.nbytes, _MAX_BLOCK_BYTES // 2, 3)
    require(model.nbytes(shape) <= _MAX_BLOCK_BYTES)
    if problem.kind == "grad_weight":
        shape = block_shape(shape, model.run_length, limit=LONGEST_RUN, order=(0, *spatial))

    work = model.seconds(shape) * prod(extents) / prod(shape) + costs.memory(problem.nbytes)
    threads = worthwhile(work)
    shape = shared_evenly(extents, shape, threads, order)
    blocks = prod(map(ceil_div, extents, shape))
    seconds = costs.call(work, min(threads, blocks), blocks)
    return _Plan(model.walk, shape, threads, 5 * model.nbytes(shape), seconds)


def _offers(problem: Problem, _: bool) -> list[Offer]:
    require(jit.available())
    seconds = _plan(problem).seconds * _CALIBRATION
    return [Offer(seconds + _COMPILING_SECONDS * (problem.nbytes < _SMALL_BYTES))]


def _build(problem: Problem, _: None) -> Run:
    prepare = pooling.prepare if problem.pooling else convolution.prepare
    return prepare(problem, *_plan(problem)[:-1])


ALGORITHM = Algorithm(_offers, _build)
