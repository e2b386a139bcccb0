"""The rewrites that bring any problem down to one that the algorithms of both devices accept."""

from typing import Any, Literal

from .geometry import Axis
from .lowering import real_problem
from .missing import paired
from .partition import from_y_to_x
from .problem import Operands, Problem

Rung = Literal["missing", "complex", "circular", "folded", "plain"]


def _wraps_around(axis: Axis) -> bool:
    keeps_size = axis.stride == 1 and axis.out == axis.size
    return keeps_size and (axis.mode == "circular" or (axis.taps == 1 and not axis.padded))


def rung(problem: Problem) -> Rung:
    """Which rewrite comes next."""
    if problem.omit_nan:
        return "missing"
    if problem.dtype.kind == "c":
        return "complex"
    if not (problem.transposed and problem.maps_padding):
        return "plain"
    any_order = problem.kind == "grad_input" and problem.precision != "reproducible"
    return "circular" if any_order and all(map(_wraps_around, problem.axes)) else "folded"


def as_circular_convolution(
    problem: Problem, operands: Operands[Any]
) -> tuple[Problem, Operands[Any]]:
    """The adjoint of a circular convolution is another, with the weight flipped."""
    axes = (a._replace(before=a.span - 1 - a.before).with_mode(a.mode) for a in problem.axes)
    convolution = from_y_to_x(problem, axes)
    weight = operands.weight
    if weight is not None:
        weight = weight.transpose(0, 2, 1, *range(3, 3 + problem.rank))
        weight = weight[(..., *[slice(None, None, -1)] * problem.rank)]
    return convolution, operands._replace(x=operands.y, y=operands.x, weight=weight)


def plain_problem(problem: Problem) -> Problem:
    """The one at the foot of the ladder, for costing."""
    match rung(problem):
        case "missing":
            return paired(problem)
        case "complex":
            return plain_problem(real_problem(problem))
        case "circular":
            return as_circular_convolution(problem, Operands.of())[0]
        case "folded":
            return problem.unfolded()
    return problem
