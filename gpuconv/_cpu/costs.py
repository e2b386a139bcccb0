"""Modelled seconds of the steps that the algorithms are made of.

The rates come from a least-squares fit to 700 random layers on two Zen 5 cores with OpenBLAS. They
only have to rank algorithms, and their ratios change less between processors than they do.
"""

from math import pow

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import round_up
from gpuconv._core.problem import Problem

_MEMORY_BYTE = 0.012e-9
_COPIED_BYTE = 0.012e-9
_RUN = 1.8e-9
_STRIDED_CELL = 0.45e-9

_PRODUCT = 45e-9
# For each byte of one factor: multiplying it, in a matrix-vector product too, and packing it.
_MULTIPLIED, _STREAMED, _PACKED = 0.0022e-9, 0.011e-9, 0.028e-9
_RESULT_BYTE = 0.025e-9
_FEWEST_ROWS = 5.5
"""A thinner product is bound by its loads, and takes no less time."""
_DOT_TERMS = 32
"""What summing across a vector register costs, in terms."""
_VECTOR_BYTES = 64
_SMALL_PRODUCT, _SMALL_DOTS = 10**6, 1200
"""OpenBLAS does not pack the operands of products up to these sizes."""

_THREAD, _BLOCK = 15e-6, 11e-6
_SCALING = 0.75


def memory(nbytes: float) -> float:
    """What it adds to a step that these bytes come from memory or go to it."""
    return nbytes * _MEMORY_BYTE


def copy(cells: float, run: float, dtype: DType) -> float:
    """A copy within the cache, in runs of adjacent cells."""
    return cells * (_COPIED_BYTE * dtype.itemsize + min(_STRIDED_CELL, _RUN / run))


def product(rows: int, terms: int, lanes: int, dtype: DType, dots: bool = False) -> float:
    """``(rows, terms) @ (terms, lanes)``. With `dots`, both have their terms innermost."""
    if min(rows, lanes) <= 1:
        return _PRODUCT + _STREAMED * rows * lanes * (terms + 8 * dots) * dtype.itemsize
    small = rows * terms * lanes <= _SMALL_PRODUCT and (not dots or rows * lanes <= _SMALL_DOTS)
    if small and dots:
        per_row = lanes * (terms + _DOT_TERMS)
    else:
        per_row = terms * round_up(lanes, _VECTOR_BYTES // dtype.itemsize)
    packed = 0 if small else (rows + lanes) * terms
    work = _MULTIPLIED * max(rows, _FEWEST_ROWS) * per_row + _PACKED * packed
    return _PRODUCT + (work + _RESULT_BYTE * rows * lanes) * dtype.itemsize


def roughly(problem: Problem, dtype: DType) -> float:
    """One core's time for a convolution on BLAS, before its blocks are known."""
    return product(problem.products // 64**2, 64, 64, dtype) + memory(8 * problem.nbytes)


def call(work: float, threads: int, blocks: int) -> float:
    """A whole call, from one core's time. Python's share of each block is not done in parallel."""
    return work / pow(threads, _SCALING) + _THREAD * threads + _BLOCK * blocks
