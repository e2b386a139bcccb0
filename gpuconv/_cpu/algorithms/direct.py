"""The reproducible order: separately rounded products and sums, one term after another.

It accepts every convolution, and multiplies the same matrices as `im2col`, with ufuncs.
"""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, Region, block_shape, box, cut, restricted_axes, slices
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.summation import SUM_ROWS, needs_runs, reproducible_slices
from gpuconv._cpu import costs
from gpuconv._cpu.results import finish, write
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import Grid, run_blocks, worthwhile
from gpuconv._cpu.sums import Sums, add_in_order, start_sums

from .columns import Columns, order_of

_SUMS = 1 << 15
_PRODUCTS = 1 << 17
_COLUMNS = 1 << 19
"""Cells in a block's sums, products and matrix. The first two fit a 1 MiB L2 cache together."""
_SCRATCH_BYTES = 16 << 20


def _work(problem: Problem) -> float:
    """One core's time: a copy of each window, and two passes over each product."""
    passes = (6 if is_whole(problem.dtype) else 4) + 16 / problem.filters
    return costs.copy(problem.products * passes, 1024, problem.sum_dtype)


def seconds(problem: Problem) -> float:
    return costs.call(_work(problem), worthwhile(_work(problem)), 4)


def _add_products(
    sums: Sums, a: Array, b: Array, scratch: Scratch, absent: Array | None = None
) -> None:
    """Add ``a[t] * b[t]`` for each `t` in turn, leaving out the products that are `absent`."""
    shape = np.broadcast_shapes(a.shape[1:], b.shape[1:])
    step = max(1, _PRODUCTS // prod(shape))
    for at in range(0, len(a), step):
        some = slice(at, at + step)
        products = scratch.array("products", (len(a[some]), *shape), a.dtype)
        np.multiply(a[some], b[some], out=products)
        if absent is not None:
            np.copyto(products, 0, where=absent[some])
        sums.add(products, None if absent is None else absent[some])


def _columns(problem: Problem, planes: Block, taps: Block, outputs: Block, dtype: DType) -> Columns:
    axes = restricted_axes(problem.axes, Region(outputs=outputs, taps=taps))
    order = order_of(problem.rank, "G C taps N out")
    return Columns(tuple(map(len, planes)), axes, order, dtype)


def convolution(problem: Problem, absent_padding: bool = False) -> Run:
    """With `absent_padding`, the padding is no term, even under an infinite weight."""
    dtype, threads, long = problem.sum_dtype, worthwhile(_work(problem)), needs_runs(problem)
    samples, groups, filters, *out = problem.shapes.y
    extents, terms = (groups, filters, samples, *out), problem.shapes.weight[2:]
    order = (0, *range(2, len(extents) - 1), 1, len(extents) - 1)
    shape = block_shape(extents, lambda s: prod(s) / s[1] * min(s[1], 16), limit=_SUMS, order=order)
    shape = block_shape(shape, limit=_SUMS, order=(0, 1, *order))
    per_term = shape[0] * max(shape[1], prod(shape[2:]))
    chunk = block_shape(terms, limit=_COLUMNS / per_term / 2 ** (problem.rank - 1))

    def plan_chunk(block: Block, some: Block) -> tuple[tuple[slice, ...], Columns]:
        planes = (block[2], block[0], some[0])
        return slices(some), _columns(problem, planes, some[1:], block[3:], dtype)

    def plan(block: Block) -> tuple[tuple[slice, ...], Grid[Any]]:
        return slices(block), Grid(terms, chunk, partial(plan_chunk, block))

    def work(operands: Operands[Any], planned: Any, scratch: Scratch) -> None:
        (g, k, n, *outputs), chunks = planned
        target = operands.y[(n, g, k, *outputs)]
        sums = scratch.array("sums", (*target.shape[1:3], target[:, 0, 0].size), dtype)
        running = start_sums(sums, long)
        flat = (len(sums), -1, 1, sums.shape[2])
        for some, columns in chunks:
            absent = (
                columns.padding(scratch).reshape(flat).swapaxes(0, 1) if absent_padding else None
            )
            matrix = columns.gather(operands.x[n, g, some[0]], scratch).reshape(flat).swapaxes(0, 1)
            weight = operands.weight[(g, k, *some)].astype(dtype).reshape(*sums.shape[:2], -1, 1)
            _add_products(running, weight.transpose(2, 0, 1, 3), matrix, scratch, absent)
        running.finish()
        sums = np.moveaxis(sums.reshape(*sums.shape[:2], len(target), *target.shape[3:]), 2, 0)
        bias = None if operands.bias is None else operands.bias[g, k]
        finish(sums, bias, problem.relu, target, problem.dtype)

    grid = Grid(extents, shape, plan)
    return lambda operands: run_blocks(partial(work, operands), grid, threads, _SCRATCH_BYTES)


def _in_rounds(matrix: Array, skip: int, lanes: int, lanes_inner: bool) -> Array:
    """Deal ``(G, rows, terms)`` to ``(rounds, G, rows, lanes)``, from lane `skip`."""
    groups, rows, terms = matrix.shape
    total = ceil_div(skip + terms, lanes) * lanes
    if lanes_inner:
        dealt = np.zeros((groups, rows, total), matrix.dtype)
    else:
        dealt = np.zeros((total, groups, rows), matrix.dtype).transpose(1, 2, 0)
    dealt[..., skip : skip + terms] = matrix
    return dealt.reshape(groups, rows, -1, lanes).transpose(2, 0, 1, 3)


def _sum_lanes(partials: Array, scratch: Scratch) -> Array:
    """Add up ``(lanes, ...)``: first into `SUM_ROWS` rows, round-robin, and then the rows."""
    rows = scratch.array(
        "rows", (min(SUM_ROWS, len(partials)), *partials.shape[1:]), partials.dtype
    )
    rows.fill(0)
    in_rounds = len(partials) - len(partials) % len(rows)
    add_in_order(rows, partials[:in_rounds].copy().reshape(-1, *rows.shape))
    rows[: len(partials) - in_rounds] += partials[in_rounds:]
    total = np.zeros(rows.shape[1:], rows.dtype)
    add_in_order(total, rows)
    return total


def weight_gradient(problem: Problem) -> Run:
    dtype, threads = problem.sum_dtype, worthwhile(_work(problem))
    lanes, extents, long = reproducible_slices(problem), problem.shapes.weight, needs_runs(problem)
    order = (0, 2, 1, *range(3, len(extents)))
    shape = block_shape(extents, limit=_SUMS * 2 / lanes, order=order)
    lanes_inner = lanes >= prod(shape[2:])
    terms: Shape = (problem.batch, *problem.shapes.y[3:])
    per_term = shape[0] * max(shape[1], prod(shape[2:]))
    chunk = block_shape(terms, limit=_COLUMNS / per_term / 2 ** (problem.rank - 1))

    def work(operands: Operands[Any], block: Block, scratch: Scratch) -> None:
        g, k, c, *_ = index = slices(block)
        target, done = operands.weight[index], 0
        cells = (*target.shape[:2], target[0, 0].size)
        sums = scratch.array("sums", (*cells, lanes) if lanes_inner else (lanes, *cells), dtype)
        running = start_sums(sums, long)

        def dealt(matrix: Array, new_axis: int) -> Array:
            rounds = np.expand_dims(_in_rounds(matrix, done % lanes, lanes, lanes_inner), new_axis)
            return rounds if lanes_inner else np.moveaxis(rounds, 4, 1)

        for some in cut(box(terms), chunk):
            n, *outputs = slices(some)
            columns = _columns(problem, (some[0], block[0], block[2]), block[3:], some[1:], dtype)
            x = columns.gather(operands.x[n, g, c], scratch).reshape(cells[0], cells[2], -1)
            y = np.moveaxis(operands.y[(n, g, k, *outputs)], 0, 2).astype(dtype, order="C")
            absent = ~dealt(np.ones((1, 1, x.shape[2]), bool), 2) if long else None
            _add_products(
                running, dealt(y.reshape(*cells[:2], -1), 3), dealt(x, 2), scratch, absent
            )
            done += x.shape[2]
        running.finish()
        total = _sum_lanes(np.moveaxis(sums, 3, 0) if lanes_inner else sums, scratch)
        write(total.reshape(target.shape), target, problem.dtype)

    grid: Grid[Block] = Grid(extents, shape, lambda block: block)
    return lambda operands: run_blocks(partial(work, operands), grid, threads, _SCRATCH_BYTES)


def prepare(problem: Problem) -> Run:
    return convolution(problem) if problem.kind == "conv" else weight_gradient(problem)
