"""The same problem on other axes. No rewrite here moves a cell or changes the order of a sum."""

from typing import Any

from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.runtime.tensor import Tensor

Viewed = tuple[Problem, Operands[Any]]

THIN = 16
"""Cells along a last axis that are too few for a warp to run along it."""
_COLOURS = 4


def still(size: int) -> Axis:
    """An axis that the window does not slide along."""
    return Axis(size, 1, out=size)


def is_still(axis: Axis) -> bool:
    return axis.taps == axis.stride == 1 and axis.before == 0 and axis.out == axis.size


def _spatial(operands: Operands[Any], view: Any) -> Operands[Any]:
    return operands._replace(bias=None).map(view)._replace(bias=operands.bias)


def _joined(tensor: Tensor, axis: int) -> Tensor | None:
    """With a spatial axis and the next as one."""
    shape, at = tensor.shape, 3 + axis
    return tensor.reshaped((*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :]))


def _without_idle_axes(problem: Problem, operands: Operands[Any]) -> Viewed:
    """Drop still axes of one cell, and join neighbouring still axes where the strides allow."""
    for axis in reversed(range(problem.rank - 1)):
        pair = problem.axes[axis : axis + 2]
        kept = [one for one in pair if not (is_still(one) and one.size == 1)]
        if len(kept) == 2 and not all(map(is_still, pair)):
            continue
        joined = _spatial(operands, lambda tensor, axis=axis: _joined(tensor, axis))
        if joined.count(None) == operands.count(None):
            one = kept[0] if len(kept) == 1 else still(pair[0].size * pair[1].size)
            axes = (*problem.axes[:axis], one, *problem.axes[axis + 2 :])
            problem, operands = problem.but(axes=axes), joined
    return problem, operands


def _colours_as_groups(problem: Problem, operands: Operands[Any]) -> Viewed:
    """A filter of a colour image is a channels-last depthwise layer with shared weights."""
    colours = problem.axes[-1].size
    order = 0, problem.rank + 2, *range(2, problem.rank + 2), 1
    moved = _spatial(operands, lambda tensor: tensor.transpose(*order)[..., 0])
    problem = problem.but(axes=problem.axes[:-1], groups=colours, channels_last=True)
    weight, bias = (
        tensor and tensor.broadcast_to(shape)
        for tensor, shape in zip(moved[2:4], problem.shapes[2:4], strict=True)
    )
    return problem, moved._replace(weight=weight, bias=bias)


def simplified(problem: Problem, operands: Operands[Any]) -> Viewed:
    """With as few axes as will do, so that the last two are those that the window slides along."""
    problem, operands = _without_idle_axes(problem, operands)
    last, one_plane = problem.axes[-1], problem.groups == problem.channels == problem.filters == 1
    coloured = problem.rank > 1 and is_still(last) and last.size <= _COLOURS and one_plane
    if coloured and problem.kind != "grad_weight" and not operands.indices:
        return _colours_as_groups(problem, operands)
    return problem, operands


def with_one_row(problem: Problem, operands: Operands[Any]) -> Viewed:
    """With an axis of one cell before the last."""
    axes = (*problem.axes[:-1], still(1), problem.axes[-1])
    return problem.but(axes=axes), _spatial(operands, lambda tensor: tensor[..., None, :])


def with_two_axes(problem: Problem, operands: Operands[Any]) -> Viewed:
    """`simplified`, but a signal becomes an image with one row."""
    problem, operands = simplified(problem, operands)
    return with_one_row(problem, operands) if problem.rank == 1 else (problem, operands)


def samples_as_rows(problem: Problem, operands: Operands[Any]) -> Viewed:
    """Images of one row as a single image. Flat indices would change."""
    turned = _spatial(operands, lambda tensor: tensor.swapaxes(0, 3))
    axes = (still(problem.batch), problem.axes[-1])
    return problem.but(axes=axes, batch=1), turned._replace(weight=operands.weight)


def with_last_axis_first(problem: Problem, operands: Operands[Any]) -> Viewed:
    """The last axis must have one tap. Flat indices would change."""
    order = 0, 1, 2, problem.rank + 2, *range(3, problem.rank + 2)
    axes = (problem.axes[-1], *problem.axes[:-1])
    return problem.but(axes=axes), _spatial(operands, lambda tensor: tensor.transpose(*order))
