"""Cutting a problem into smaller ones, to bound scratch or to stream arrays through a GPU."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div, sources
from gpuconv._core.ladder import as_circular_convolution, rung
from gpuconv._core.partition import (
    Block,
    Region,
    block_shape,
    box,
    cube_shape,
    cut,
    held_cells,
    rebased,
    restrict,
    slices,
    window_span,
)
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Shape

from .folding import RunPart, Spread, fold_in_parts, gradient_at, run_each, with_padding
from .results import write
from .sums import adding_dtype


def run_in_parts(
    problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart, spread: Spread = map
) -> None:
    """Run a problem as sub-problems whose operands take at most about `limit_bytes`.

    Each result that `run` gets is not empty and has exactly its sub-problem's dtype. Under
    ``"reproducible"`` the bits are those of the whole, except for a weight gradient. A limit
    that the operands of a single output already exceed is raised to twice their size.
    """
    with np.errstate(all="ignore"):
        if problem.nbytes <= limit_bytes:
            _run_into(problem, operands, run)
        elif problem.irregular:  # Its indices and its windows belong to whole planes.
            planes = problem.batch, problem.groups
            shape = block_shape(planes, limit=limit_bytes * prod(planes) / problem.nbytes)
            run_each(partial(_run_planes, problem, operands, run), cut(box(planes), shape), spread)
        elif problem.kind == "grad_weight":
            _sum_parts(problem, operands, limit_bytes, run, spread)
        elif rung(problem) == "circular":
            run_in_parts(*as_circular_convolution(problem, operands), limit_bytes, run, spread)
        elif problem.transposed and problem.maps_padding:
            fold_in_parts(problem, operands, limit_bytes, run, spread)
        else:
            run_part = _run_transposed if problem.transposed else _run_forward
            extents = getattr(problem.shapes, problem.result)
            blocks = cut(box(extents), _part_shape(problem, extents, limit_bytes))
            run_each(partial(run_part, problem, operands, run), blocks, spread)


def _run_into(problem: Problem, operands: Operands[Any], run: RunPart) -> None:
    target = getattr(operands, problem.result)
    if target.dtype == problem.dtype:
        run(problem, operands)
    else:
        result = np.empty_like(target, problem.dtype)
        run(problem, operands._replace(**{problem.result: result}))
        write(result, target, problem.dtype)


def _run_planes(problem: Problem, operands: Operands[Any], run: RunPart, planes: Block) -> None:
    _run_into(*restrict(problem, operands, Region(planes[0], planes[1])), run)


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
            held = len(axis.reach)
            if not problem.pooling:  # A patch leaves out wide gaps.
                held = min(held, 2 * axis.taps * length)
            cropped = problem.pooling and axis.mode == "zeros"
            axes.append(axis._replace(size=min(axis.size, held) if cropped else held))
    counts = {"batch": shape[0], "groups": shape[1]}
    counts["channels" if problem.transposed else "filters"] = shape[2]
    return problem.but(axes=tuple(axes), **counts).nbytes


def _part_shape(problem: Problem, extents: Shape, limit_bytes: int) -> Shape:
    def cost(shape: Shape) -> int:
        return _part_bytes(problem, shape)

    limit = max(limit_bytes, 2 * cost((1,) * len(extents)))
    # Weights go with every part, so they may take half at most.
    one_output = (1, *extents[1:3], *[1] * problem.rank)
    _, groups, filters, *_ = block_shape(one_output, cost, limit=limit / 2)
    shape = (extents[0], groups, filters, *extents[3:])
    shape = block_shape(shape, cost, limit=limit, order=(0, 1))
    return cube_shape(shape, cost, limit, 3)


def forward_part(
    problem: Problem, operands: Operands[Any], block: Block
) -> tuple[Problem, Operands[Any]]:
    """The problem of a block of `y`, with an input no larger than its windows need."""
    part, views = restrict(problem, operands, Region.of_y(block))
    part = part.but(axes=tuple(axis.with_mode(axis.mode) for axis in part.axes))
    cells = tuple(map(held_cells, part.axes))
    pairs = list(zip(part.axes, cells, strict=True))
    needs_more = any(axis.mode != "zeros" and len(some) < axis.size for axis, some in pairs)
    sparse = any(len(some) > 2 * axis.taps * axis.out for axis, some in pairs)
    if problem.pooling and needs_more:
        spans = tuple(map(window_span, part.axes))
        x = with_padding(views.x, part.axes, spans)
        axes = tuple(
            rebased(a, span)._replace(mode="zeros")
            for a, span in zip(part.axes, spans, strict=True)
        )
        return part.but(axes=axes), views._replace(x=x)
    if not problem.pooling and (needs_more or sparse):
        patch = Patch(part.axes)
        x = np.empty_like(views.x, problem.dtypes.x, shape=(*views.x.shape[:3], *patch.shape))
        patch.fill(views.x, x)
        return part.but(axes=patch.axes), views._replace(x=x)
    return restrict(part, views, Region(cells=cells))


def _run_forward(problem: Problem, operands: Operands[Any], run: RunPart, block: Block) -> None:
    part, views = forward_part(problem, operands, block)
    _run_into(part, views, run)
    if views.indices is not None:
        found = np.unravel_index(views.indices.ravel(), part.shapes.x[3:])
        cells = []
        for at, axis, own, outputs in zip(found, problem.axes, part.axes, block[3:], strict=True):
            first = own.before - axis.part(outputs).before
            cells.append(sources(range(first, first + own.size), axis.size, axis.mode)[at])
        flat = np.ravel_multi_index(cells, problem.shapes.x[3:])
        views.indices[...] = flat.reshape(views.indices.shape)


def _run_transposed(problem: Problem, operands: Operands[Any], run: RunPart, block: Block) -> None:
    target = operands.x[slices(block)]
    if problem.pooling:
        write(gradient_at(problem, operands, run, block, problem.dtype), target, problem.dtype)
        return
    region = Region.of_x(problem, block)
    # A block between two windows takes one along, because a problem has outputs.
    outputs = tuple(some or range(1) for some in region.outputs or ())
    _run_into(*restrict(problem, operands, region._replace(outputs=outputs)), run)


def _sum_parts(
    problem: Problem, operands: Operands[Any], limit_bytes: int, run: RunPart, spread: Spread
) -> None:
    summed, extents = problem.but(weight=problem.sum_dtype), problem.shapes.y
    samples, groups, filters, *spatial = _part_shape(summed, extents, limit_bytes)

    @np.errstate(all="ignore")
    def partial_sum(block: Block) -> Array:
        part, views = forward_part(summed, operands, block)
        term = np.empty(part.shapes.weight, part.dtype)
        run(part, views._replace(weight=term))
        return term

    for weights in cut(box(extents[1:3]), (groups, filters)):
        target = operands.weight[slices(weights)]
        whole = (range(extents[0]), *weights, *box(extents[3:]))
        blocks = list(cut(whole, (samples, groups, filters, *spatial)))
        total = np.zeros(target.shape, adding_dtype(len(blocks), summed.dtype))
        for term in spread(partial_sum, blocks):
            total += term
        write(total, target, problem.dtype)
