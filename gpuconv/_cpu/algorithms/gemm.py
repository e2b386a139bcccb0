"""`im2col` and `banded`: convolutions as matrix products on BLAS, integers included."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

from gpuconv._core.algorithm import Offer
from gpuconv._core.dtypes import FLOAT32, FLOAT64, Array, DType, is_whole
from gpuconv._core.partition import Block, Region, block_shape, box, cube_shape, cut, restrict
from gpuconv._core.problem import Operands, Problem, Run, Shape, swap, swap_operands

from . import direct, forward, layouts, weight_gradient
from .layouts import Layout
from .matrices import Matrices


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
    whole = part = _oriented(problem)
    if _too_wide(whole):
        part, _ = _tile(whole, Operands.of(), box(_tile_shape(whole)))
    tiles = whole.products / part.products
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
    problem: Problem, banded: bool, flipped: bool, label: str | None, dtype: DType
) -> Run:
    oriented = _oriented(problem)
    if _too_wide(oriented):
        run: Run = partial(_run_tiles, oriented, banded, label, dtype)
    else:
        found = layouts.ranked(oriented, banded, dtype, flipped)
        found = found or layouts.ranked(oriented, False, dtype, flipped)
        layout = next((layout for layout in found if layout.label == label), found[0])
        if oriented.kind == "conv":
            run = forward.convolution(oriented, blocks(oriented, layout, dtype), exact)
        else:
            run = weight_gradient.prepare(oriented, layout, dtype)
    return run if oriented is problem else lambda operands: run(swap_operands(operands))


def _run_tiles(
    problem: Problem, banded: bool, label: str | None, dtype: DType, operands: Operands[Any]
) -> None:
    for terms in cut(box(problem.shapes.weight[2:]), _tile_shape(problem)):
        part, views = _tile(problem, operands, terms)
        _in_floats(part, banded, False, label, dtype)(views)


def blocks(problem: Problem, layout: Layout, dtype: DType, check: bool = True) -> forward.Blocks:
    """With `check`, a block that has a band reports whether it met a NaN or an Inf."""
    worker = partial(Matrices, problem, layout, dtype, check=check and not is_whole(problem.dtype))
    sizes = layout.scratch_bytes, layout.weight_bytes
    return forward.Blocks(worker, layout.shape, layout.threads, *sizes)


def exact(problem: Problem) -> Run:
    """A convolution that multiplies nothing but its own windows, for blocks with NaN or Inf."""
    return prepare(problem, banded=False)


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
