"""Wide pooling windows as two passes: along the last axis, and along the others."""

from functools import partial
from typing import Any

from ..geometry import Axis
from ..lowering import empty_planes
from ..problem import Operands, Problem
from . import params, pool, tile
from .program import Program, require


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    """A maximum takes the last axis first, so that ties still go to the first cell in row order."""
    *outer, last = problem.axes
    require(problem.pooling and not problem.empty and 1 < last.taps < problem.taps)
    divisor = params.fixed_divisor(problem)
    if problem.kind == "max_pool":
        require(operands.indices is None)
        between = problem.dtype
    else:
        require(problem.kind != "max_pool_grad" and divisor and problem.precision != "reproducible")
        between = problem.sum_dtype

    def still(size: int) -> Axis:
        return Axis(size, 1, out=size)

    along = problem.but(axes=(*(still(axis.size) for axis in outer), last), y=between)
    across = problem.but(axes=(*outer, still(last.out)), x=between)
    middle = empty_planes(program, along.shapes.y, between, problem.channels_last)
    passes = [(along, operands._replace(y=middle)), (across, operands._replace(x=middle))]
    # Dividing only once keeps whole numbers exact.
    for (part, views), by in zip(
        passes[:: -1 if problem.transposed else 1], (1, divisor), strict=True
    ):
        program.cheapest(
            partial(record, problem=part.but(divisor=by), operands=views)
            for record in (tile.record, pool.record_teams, pool.record)
        )
