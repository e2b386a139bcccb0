"""`im2col` and `banded`: convolutions as matrix products on BLAS, integers included."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

from ..dtypes import FLOAT32, FLOAT64, Array, DType, is_whole
from ..host import Run
from ..problem import Operands, Problem, swap, swap_operands
from . import direct, forward, layouts, weight_gradient
from .layouts import Layout
from .matrices import Matrices


def _float_dtype(problem: Problem) -> DType:
    return FLOAT32 if is_whole(problem.dtype) else problem.sum_dtype


def _oriented(problem: Problem) -> Problem:
    """Exchange taps and outputs if a window is too large for a block: outputs can be cut."""
    return swap(problem) if problem.channels * problem.taps > layouts.MAX_TERMS else problem


def seconds(problem: Problem, banded: bool, flipped: bool = False) -> float | None:
    """The modelled time of a convolution or a weight gradient, or None if it cannot be run."""
    if problem.precision == "reproducible" and not is_whole(problem.dtype):
        return None
    layout = layouts.best(_oriented(problem), banded, _float_dtype(problem), flipped)
    return None if layout is None else layout.seconds


def prepare(problem: Problem, banded: bool, flipped: bool = False) -> Run:
    """`flipped` says that the weight is a phase's, and has to be rearranged in any case."""
    in_dtype = partial(_in_floats, problem, banded, flipped)
    if not is_whole(problem.dtype):
        return in_dtype(problem.sum_dtype)
    return _exactly(problem, cache(in_dtype), cache(partial(direct.prepare, problem)))


def _in_floats(problem: Problem, banded: bool, flipped: bool, dtype: DType) -> Run:
    oriented = _oriented(problem)
    layout = layouts.best(oriented, banded, dtype, flipped)
    assert layout is not None
    if oriented.kind == "conv":
        run = forward.convolution(oriented, blocks(oriented, layout, dtype), without_bands)
    else:
        run = weight_gradient.prepare(oriented, layout, dtype)
    return run if oriented is problem else lambda operands: run(swap_operands(operands))


def blocks(problem: Problem, layout: Layout, dtype: DType, check: bool = True) -> forward.Blocks:
    """With `check`, a block that has a band reports whether it met a NaN or an Inf."""
    worker = partial(Matrices, problem, layout, dtype, check=check and not is_whole(problem.dtype))
    sizes = layout.scratch_bytes, layout.weight_bytes
    return forward.Blocks(worker, layout.shape, layout.threads, *sizes)


def without_bands(problem: Problem, banded: bool = False) -> Run:
    """Run a convolution whose operands are not all finite."""
    return direct.prepare(problem) if seconds(problem, banded) is None else prepare(problem, banded)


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
