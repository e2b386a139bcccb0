"""Cutting a problem into smaller ones, to bound scratch or to stream arrays through a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.partition import (
    Block,
    block_shape,
    box,
    covering,
    cube_shape,
    cut,
    rebased,
    slices,
    trailing,
)
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Shape

from .folding import RunPart, fold_in_parts
from .results import write


def run_in_parts(problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart) -> None:
    """Run a problem as sub-problems whose operands take at most about `limit_bytes`.

    Each result that `run` gets is not empty and has exactly its sub-problem's dtype. Under
    ``"reproducible"`` the bits are those of the whole, except for a weight gradient. A limit
    that the operands of a single output already exceed is raised to twice their size.
    """
    with np.errstate(all="ignore"):
        if problem.nbytes <= limit_bytes:
            _run_into(problem, operands, run)
        elif problem.kind == "grad_weight":
            _sum_parts(problem, operands, limit_bytes, run)
        elif problem.transposed and problem.maps_padding:
            fold_in_parts(problem, operands, limit_bytes, run)
        else:
            run_part = _run_transposed if problem.transposed else _run_forward
            extents = getattr(problem.shapes, problem.result)
            for block in cut(box(extents), _part_shape(problem, extents, limit_bytes)):
                run_part(problem, operands, block, run)


def _run_into(problem: Problem, operands: Operands[Any], run: RunPart) -> None:
    target = getattr(operands, problem.result)
    if target.dtype == problem.dtype:
        run(problem, operands)
    else:
        result = np.empty_like(target, problem.dtype)
        run(problem, operands._replace(**{problem.result: result}))
        write(result, target, problem.dtype)


def _part_bytes(problem: Problem, shape: Shape) -> int:
    """An upper bound on the operands of a block of `y`, or of `x` if that is the result."""
    axes = []
    for axis, length in zip(problem.axes, shape[3:], strict=True):
        if problem.transposed:
            axis = axis._replace(out=min(axis.out, ceil_div(length + axis.span - 1, axis.stride)))
            halo = 2 * axis.span if problem.kind == "max_pool_grad" else 0
            axes.append(axis._replace(size=min(axis.size, length + halo)))
        else:
            axis = axis._replace(out=length)
            held = (
                len(axis.reach) if problem.pooling else min(len(axis.reach), 2 * axis.taps * length)
            )
            axes.append(axis._replace(size=min(axis.size, held) if problem.pooling else held))
    counts = {"batch": shape[0], "groups": shape[1]}
    counts["channels" if problem.transposed else "filters"] = shape[2]
    return problem.but(axes=tuple(axes), **counts).nbytes


def _part_shape(problem: Problem, extents: Shape, limit_bytes: int) -> Shape:
    def cost(shape: Shape) -> int:
        return _part_bytes(problem, shape)

    limit = max(limit_bytes, 2 * cost((1,) * len(extents)))
    # Weights go with every part, so they may take half at most.
    _, groups, filters, *_ = block_shape(
        (1, *extents[1:3], *[1] * problem.rank), cost, limit=limit / 2
    )
    shape = block_shape(
        (extents[0], groups, filters, *extents[3:]), cost, limit=limit, order=(0, 1)
    )
    return cube_shape(shape, cost, limit, 3)


def _real_cells(axis: Axis) -> range:
    """The real cells that the windows span."""
    start = min(max(0, axis.reach.start), axis.size)
    return range(start, max(start, axis.real_end))


def _input_of(problem: Problem, x: Array, outputs: Sequence[range]) -> tuple[Problem, Array, Block]:
    """The problem of some outputs, its input, and which cells that is if it is a view."""
    axes = [a.part(some).with_mode(a.mode) for a, some in zip(problem.axes, outputs, strict=True)]
    part = problem.but(batch=x.shape[0], groups=x.shape[1])
    cells = tuple(map(_real_cells, axes))
    pairs = list(zip(axes, cells, strict=True))
    needs_more = any(axis.mode != "zeros" and len(some) < axis.size for axis, some in pairs)
    sparse = any(len(some) > 2 * axis.taps * axis.out for axis, some in pairs)
    if not problem.pooling and (needs_more or sparse):
        patch = Patch(axes)
        copy = np.empty_like(x, problem.dtypes.x, shape=(*x.shape[:3], *patch.shape))
        patch.fill(x, copy)
        return part.but(axes=patch.axes), copy, ()
    part = part.but(axes=tuple(rebased(*pair) for pair in pairs))
    return part, x[trailing(cells)], cells


def _run_forward(problem: Problem, operands: Operands[Any], block: Block, run: RunPart) -> None:
    n, g, k, *_ = index = slices(block)
    part, x, cells = _input_of(problem, operands.x[n, g], block[3:])
    views = Operands.of(weight=operands.weight, bias=operands.bias).map(lambda array: array[g, k])
    indices = None if operands.indices is None else operands.indices[index]
    views = views._replace(x=x, y=operands.y[index], indices=indices)
    _run_into(part.but(filters=len(block[2])), views, run)
    if indices is not None:
        found = np.unravel_index(indices.ravel(), x.shape[3:])
        moved = [at + some.start for at, some in zip(found, cells, strict=True)]
        indices[...] = np.ravel_multi_index(moved, problem.shapes.x[3:]).reshape(indices.shape)


def _run_transposed(problem: Problem, operands: Operands[Any], block: Block, run: RunPart) -> None:
    n, g, c, *_ = index = slices(block)
    outputs = [covering(axis, cells) for axis, cells in zip(problem.axes, block[3:], strict=True)]
    target = operands.x[index]
    if problem.pooling and not all(outputs):
        target[...] = 0
        return
    # A block between two windows takes one along, because a problem has outputs.
    outputs = [some or range(1) for some in outputs]
    axes = [axis.part(some) for axis, some in zip(problem.axes, outputs, strict=True)]
    held = block[3:]
    if problem.pooling:  # Winners and divisors depend on whole windows.
        spans = zip(held, map(_real_cells, axes), strict=True)
        held = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in spans)
    part = problem.but(
        axes=tuple(map(rebased, axes, held)),
        batch=len(block[0]),
        groups=len(block[1]),
        channels=len(block[2]),
    )
    views = Operands.of(x=target, y=operands.y[(n, g, slice(None), *slices(outputs))])
    if operands.weight is not None:
        views = views._replace(weight=operands.weight[g, :, c])
    if operands.bias is not None:
        views = views._replace(bias=operands.bias[g, c])
    if operands.values is not None:
        views = views._replace(values=operands.values[(n, g, c, *slices(held))])
    if held == block[3:]:
        _run_into(part, views, run)
        return
    wider = np.empty_like(target, part.dtype, shape=part.shapes.x)
    run(part, views._replace(x=wider))
    own = (range(a.start - b.start, a.stop - b.start) for a, b in zip(block[3:], held, strict=True))
    write(wider[trailing(own)], target, part.dtype)


def _sum_parts(problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart) -> None:
    dtype: DType = problem.sum_dtype
    summed, extents = problem.but(weight=dtype), problem.shapes.y
    samples, groups, filters, *spatial = _part_shape(summed, extents, limit_bytes)
    for weights in cut(box(extents[1:3]), (groups, filters)):
        g, k = slices(weights)
        target = operands.weight[g, k]
        total, term = np.zeros(target.shape, dtype), np.empty(target.shape, dtype)
        for terms in cut(box((extents[0], *extents[3:])), (samples, *spatial)):
            n, *outputs = slices(terms)
            part, x, _ = _input_of(summed, operands.x[n, g], terms[1:])
            y = operands.y[(n, g, k, *outputs)]
            run(part.but(filters=len(weights[1])), Operands.of(x=x, y=y, weight=term))
            total += term
        write(total, target, problem.dtype)
