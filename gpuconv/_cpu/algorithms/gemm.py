"""`im2col` and `banded`: convolutions as matrix products on BLAS, integers included."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.algorithm import Offer
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array, DType, is_whole
from gpuconv._core.lowering import empty_planes
from gpuconv._core.partition import Block, Region, block_shape, box, cube_shape, cut, restrict
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Operands, Problem, Run, Shape, swap, swap_operands
from gpuconv._cpu.results import all_finite
from gpuconv._cpu.runtime.copies import copy

from . import direct, forward, layouts, nonfinite, weight_gradient
from .layouts import MatrixLayout
from .matrices import Matrices

_MARKING_COST = 2
"""What `nonfinite` multiplies the time of a banded product by (an estimate)."""


def _float_dtype(problem: Problem) -> DType:
    return FLOAT32 if is_whole(problem.dtype) else problem.sum_dtype


def _too_wide(problem: Problem) -> bool:
    return problem.channels * problem.taps > layouts.MAX_TERMS


def _oriented(problem: Problem) -> Problem:
    """Blocks cut outputs and not windows, so a huge window changes places with the outputs.

    If both are huge, this gives the weight gradient, whose window can be cut into tiles.
    """
    if _too_wide(problem) and (problem.kind == "conv" or not _too_wide(swap(problem))):
        return swap(problem)
    return problem


def _tile_shape(problem: Problem) -> Shape:
    terms, limit = problem.shapes.weight[2:], layouts.MAX_TERMS // 8
    return cube_shape(block_shape(terms, limit=limit, order=(0,)), prod, limit, 1)


def _tile(problem: Problem, operands: Operands[Any], terms: Block) -> tuple[Problem, Operands[Any]]:
    return restrict(problem, operands, Region(channels=terms[0], taps=terms[1:]))


def offers(problem: Problem, banded: bool, flipped: bool, thorough: bool) -> list[Offer]:
    """For a convolution or a weight gradient. The menu leaves each part to find its own layout."""
    if problem.precision == "reproducible" and not is_whole(problem.dtype):
        return []
    entire = part = _oriented(problem)
    if _too_wide(entire):
        part, _ = _tile(entire, Operands.of(), box(_tile_shape(entire)))
    tiles = entire.products / part.products
    found = layouts.ranked(part, banded, _float_dtype(problem), flipped)
    if thorough:
        return [Offer(layout.seconds * tiles, layout.label, layout.label) for layout in found[1:]]
    return [Offer(layout.seconds * tiles) for layout in found[:1]]


def prepare(problem: Problem, banded: bool, flipped: bool = False, label: str | None = None) -> Run:
    """`flipped` says that the weight is a phase's, and has to be rearranged in any case."""
    in_dtype = partial(_in_floats, problem, banded, flipped, label)
    if not is_whole(problem.dtype):
        return in_dtype(problem.sum_dtype)
    return _exactly(problem, cache(in_dtype), cache(partial(direct.prepare, problem)))


def _in_floats(
    problem: Problem,
    banded: bool,
    flipped: bool,
    label: str | None,
    dtype: DType,
    check: bool = True,
) -> Run:
    oriented = _oriented(problem)
    if _too_wide(oriented):
        run: Run = partial(_run_tiles, oriented, banded, label, dtype)
    else:
        found = layouts.ranked(oriented, banded, dtype, flipped)
        found = found or layouts.ranked(oriented, False, dtype, flipped)
        layout = next((layout for layout in found if layout.label == label), found[0])
        if oriented.kind == "conv":
            run = forward.convolution(oriented, blocks(oriented, layout, dtype, check), exact)
        else:
            run = weight_gradient.prepare(oriented, layout, dtype)
    return run if oriented is problem else lambda operands: run(swap_operands(operands))


def _run_tiles(
    problem: Problem, banded: bool, label: str | None, dtype: DType, operands: Operands[Any]
) -> None:
    for terms in cut(box(problem.shapes.weight[2:]), _tile_shape(problem)):
        part, views = _tile(problem, operands, terms)
        _in_floats(part, banded, False, label, dtype)(views)


def blocks(
    problem: Problem, layout: MatrixLayout, dtype: DType, check: bool = True
) -> forward.Blocks:
    """With `check`, a block that has a band reports whether it met a NaN or an Inf."""
    worker = partial(Matrices, problem, layout, dtype, check=check and not is_whole(problem.dtype))
    sizes = layout.scratch_bytes, layout.weight_bytes
    return forward.Blocks(worker, layout.shape, layout.threads, *sizes)


@cached
def _spreading(problem: Problem) -> Run:
    """The convolution with bands and no check, in which a NaN or an Inf may leave its windows."""
    return _in_floats(problem, True, False, None, problem.sum_dtype, check=False)


@cached
def exact(problem: Problem) -> Run:
    """The convolution for a block with NaN or Inf, which keeps those in their windows."""
    plain, banded = (offers(problem, bands, False, False) for bands in (False, True))
    by_window = cache(partial(prepare, problem, banded=False))
    if not banded or plain[0].seconds < _MARKING_COST * banded[0].seconds:
        return by_window()
    patch = Patch(problem.axes)
    part = problem.but(axes=patch.axes, x=problem.sum_dtype)

    def run(operands: Operands[Any]) -> None:
        if not all_finite(operands.weight):
            by_window()(operands)
            return
        # The finite cells keep their bands, with zeros in place of the others.
        cells = empty_planes(np, part.shapes.x, part.sum_dtype, part.channels_last)
        patch.fill(operands.x, cells, copy=copy)
        _spreading(part)(operands._replace(x=nonfinite.zeroed(cells.copy(order="K"))))
        nonfinite.mark(part, operands._replace(x=cells), _spreading)

    return run


def _magnitude(array: Array | None) -> int:
    if array is None or not array.size:
        return 0
    array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return max(-int(array.min()), int(array.max()))


def _exactly(
    problem: Problem, in_dtype: Callable[[DType], Run], in_integers: Callable[[], Run]
) -> Run:
    """Sum whole numbers in the narrowest float that is sure to hold every partial sum."""
    terms = problem.products // prod(getattr(problem.shapes, problem.result))

    def run(operands: Operands[Any]) -> None:
        other = operands.weight if problem.kind == "conv" else operands.y
        largest = terms * _magnitude(operands.x) * _magnitude(other) + _magnitude(operands.bias)
        if largest > 2**53:
            in_integers()(operands)
        else:
            in_dtype(FLOAT32 if largest <= 2**24 else FLOAT64)(operands)

    return run
