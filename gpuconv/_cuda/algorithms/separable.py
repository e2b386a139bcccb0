"""Wide pooling windows as two passes: along the last axis, and along the others.

A maximum takes the last axis first, so that ties still go to the first cell in row order.
"""

from contextlib import suppress
from typing import Any

from gpuconv._core.algorithm import Unsupported, build_cheapest, require
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor
from gpuconv._cuda.runtime.tensor import Tensor

from . import params, pool
from .strip import strip
from .task import Task, one_way
from .tile import tile
from .views import simplified, still

_PIECE = 2048
"""Cells: enough to repay a team's merging, by estimate."""


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    require(problem.pooling and not problem.empty)
    problem, operands = simplified(problem, operands)
    *outer, last = problem.axes
    long = last.out == 1 and last.span == last.taps >= 4 * _PIECE and last.reach == range(last.size)
    require(long or 1 < last.taps < problem.taps)
    require(problem.kind == "max_pool" or problem.precision != "reproducible")

    rest = still(last.out)
    if long:  # One window over a long axis cannot fill the card, but its pieces can.
        last = Axis(last.size, _PIECE, _PIECE).fit(0, 0, ceil_mode=True)
        rest = Axis(last.out, last.out, out=1)
    along = problem.but(axes=(*(still(axis.size) for axis in outer), last))
    across = problem.but(axes=(*outer, rest))
    steps = {"max_pool": _maximum, "max_pool_grad": _maximum_gradient}.get(problem.kind, _average)
    steps(Task(program, problem, operands), along, across)


ALGORITHM = one_way(record)


def _between(task: Task, along: Problem, dtype: DType) -> Tensor:
    tensor: Tensor = empty_planes(task.program, along.shapes.y, dtype, along.channels_last)
    return tensor


def _pass(task: Task, problem: Problem, **tensors: Tensor | None) -> None:
    operands = Operands.of(**tensors)
    one = Task(task.program, problem.but(dtypes=operands.map(lambda t: t.dtype)), operands)
    if any(axis.taps > 1 and axis.out > 1 for axis in problem.axes):
        for algorithm in (strip.ALGORITHM, tile.ALGORITHM):
            with suppress(Unsupported):  # The same entry of the menu at any size: few kernels.
                for offer in algorithm.offers(one, False):
                    return algorithm.build(one, offer.variant)
    return build_cheapest([tile.ALGORITHM, pool.TEAMS, one_way(pool.record)], one)


def _average(task: Task, along: Problem, across: Problem) -> None:
    _, problem, operands = task
    require(divisor := params.fixed_divisor(problem))
    middle = _between(task, along, problem.sum_dtype)
    passes = [(along, operands.x, middle), (across, middle, operands.y)]
    # Dividing only once keeps whole numbers exact.
    for (part, x, y), by in zip(
        passes[:: -1 if problem.transposed else 1], (1, divisor), strict=True
    ):
        _pass(task, part.but(divisor=by), x=x, y=y)


def _maximum(task: Task, along: Problem, across: Problem) -> None:
    x, y, indices = task.operands.x, task.operands.y, task.operands.indices
    middle, first = _between(task, along, x.dtype), indices and _between(task, along, indices.dtype)
    _pass(task, along, x=x, y=middle, indices=first)
    _pass(task, across, x=middle, y=y, indices=indices)
    if indices:
        _gather(task.program, first, indices)


def _maximum_gradient(task: Task, along: Problem, across: Problem) -> None:
    """The chain rule, through the maxima of the first pass."""
    x, y, values = task.operands.x, task.operands.y, task.operands.values
    maxima, middle = (_between(task, along, d) for d in (values.dtype, task.problem.sum_dtype))
    _pass(task, along.but(kind="max_pool"), x=values, y=maxima)
    _pass(task, across, x=middle, y=y, values=maxima)
    _pass(task, along, x=x, y=middle, values=values)


def _gather(program: Program, first: Tensor, indices: Tensor) -> None:
    nbytes = 3 * indices.size * indices.dtype.itemsize
    program.launch(
        "gather",
        {"RANK": len(indices.shape) - 3},
        [first, indices],
        {
            "numbering": params.numbering(indices),
            "extents": [Divisor(size) for size in first.shape[3:]],
            "first_strides": first.steps,
            "index_strides": indices.steps,
        },
        blocks=ceil_div(indices.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(indices.size, 80, 2, nbytes),
    )
