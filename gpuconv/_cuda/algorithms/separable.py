"""Wide pooling windows as two passes: along the last axis, and along the others."""

from typing import Any

from gpuconv._core.algorithm import build_cheapest, require
from gpuconv._core.geometry import Axis
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.runtime.program import Program

from . import params, pool
from .task import Task, one_way
from .tile import tile

_PIECE = 2048
"""Cells: enough to repay a team's merging, by estimate."""
_PASSES = tile.ALGORITHM, pool.TEAMS, one_way(pool.record)


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    """A maximum takes the last axis first, so that ties still go to the first cell in row order."""
    *outer, last = problem.axes
    long = last.out == 1 and last.span == last.taps >= 4 * _PIECE and last.reach == range(last.size)
    require(problem.pooling and not problem.empty and (long or 1 < last.taps < problem.taps))
    divisor = params.fixed_divisor(problem)
    if problem.kind == "max_pool":
        require(operands.indices is None)
        between = problem.dtype
    else:
        require(problem.kind != "max_pool_grad" and divisor and problem.precision != "reproducible")
        between = problem.sum_dtype

    def still(size: int) -> Axis:
        return Axis(size, 1, out=size)

    rest = still(last.out)
    if long:  # One window over a long axis cannot fill the card, but its pieces can.
        last = Axis(last.size, _PIECE, _PIECE).fit(0, 0, ceil_mode=True)
        rest = Axis(last.out, last.out, out=1)
    along = problem.but(axes=(*(still(axis.size) for axis in outer), last), y=between)
    across = problem.but(axes=(*outer, rest), x=between)
    middle = empty_planes(program, along.shapes.y, between, problem.channels_last)
    passes = [(along, operands._replace(y=middle)), (across, operands._replace(x=middle))]
    # Dividing only once keeps whole numbers exact.
    for (part, views), by in zip(
        passes[:: -1 if problem.transposed else 1], (1, divisor), strict=True
    ):
        build_cheapest(_PASSES, Task(program, part.but(divisor=by), views))


ALGORITHM = one_way(record)
