"""Pooling that omits NaN from windows too large to copy: one window at a time, in pieces."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, real_dtype, sum_dtype
from gpuconv._core.geometry import as_slice, sources
from gpuconv._core.partition import Block, block_shape, cut, inside
from gpuconv._core.problem import Operands, Problem
from gpuconv._core.summation import is_long

from .results import write
from .sums import start_sums

_PIECE_CELLS = 1 << 18


def run(problem: Problem, operands: Operands[Any]) -> None:
    reduce = _average if problem.kind == "avg_pool" else _extreme
    for at in np.ndindex(*operands.y.shape):
        value, index = reduce(problem, _pieces(problem, operands.x[at[:3]], at[3:]))
        write(value, operands.y[(*at, None)], problem.dtype)
        if operands.indices is not None:
            operands.indices[at] = index


def _pieces(
    problem: Problem, plane: Array, output: tuple[int, ...]
) -> Iterator[tuple[Block, Array]]:
    """The positions that count in one window, and their cells, in row-major order."""
    window = []
    for axis, number in zip(problem.axes, output, strict=True):
        taps = axis.swapped().positions(number)
        counted = axis.counted(problem.kind == "avg_pool" and problem.count_include_pad)
        shifted = range(taps.start - counted.start, taps.stop - counted.start, taps.step)
        window.append(taps[as_slice(inside(shifted, len(counted)))])
    for piece in cut(window, block_shape([len(taps) for taps in window], limit=_PIECE_CELLS)):
        within = [at[0] >= 0 and at[-1] < size for at, size in zip(piece, plane.shape, strict=True)]
        if all(within):
            cells = plane[tuple(map(as_slice, piece))]
        else:
            tables = np.ix_(
                *(sources(at, a.size, a.mode) for at, a in zip(piece, problem.axes, strict=True))
            )
            cells = plane[tables]
            for table in tables:
                cells[np.broadcast_to(table < 0, cells.shape)] = 0
        yield piece, cells.astype(sum_dtype(problem.dtype), "C")


def _average(problem: Problem, pieces: Iterator[tuple[Block, Array]]) -> tuple[Array, None]:
    dtype, in_order = real_dtype(problem.sum_dtype), problem.precision == "reproducible"
    parts = np.empty(
        problem.sum_dtype.itemsize // dtype.itemsize, dtype if in_order else np.float64
    )
    sums, valid = start_sums(parts, is_long(problem.taps, parts.dtype)), 0
    for _, cells in pieces:
        holes = np.isnan(cells)
        cells[holes] = 0
        valid += cells.size - int(np.count_nonzero(holes))
        terms = cells if in_order else cells.sum(keepdims=True)
        sums.add(terms.view(dtype).reshape(-1, len(parts)))
    divisor = np.array(problem.divisor or valid).astype(dtype) if valid else np.nan
    return (sums.finish().astype(dtype) / divisor).view(problem.sum_dtype), None


def _extreme(problem: Problem, pieces: Iterator[tuple[Block, Array]]) -> tuple[Array, Any]:
    select = np.fmin if problem.minimum else np.fmax

    def first_best(cells: Array) -> Any:
        return np.unravel_index((cells == select.reduce(cells, None)).argmax(), cells.shape)

    values, indices = [], []
    for piece, cells in pieces:
        place = first_best(cells)
        triples = zip(piece, place, problem.axes, strict=True)
        cell = [sources(at[n : n + 1], axis.size, axis.mode)[0] for at, n, axis in triples]
        values.append(cells[place])
        indices.append(np.ravel_multi_index(cell, problem.shapes.x[3:]))
    (best,) = first_best(np.array(values))
    return np.array([values[best]]), indices[best]
