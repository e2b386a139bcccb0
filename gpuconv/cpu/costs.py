"""Modelled seconds of the steps that the algorithms are made of.

The rates are a least-squares fit to random layers on two Zen 5 cores with OpenBLAS. They only have
to rank algorithms, and their ratios change less between processors than they do themselves.
"""

from ..dtypes import DType
from ..geometry import round_up

R = dict(
    mem=0.02,
    cb=0.014,
    run=1.8,
    stri=0.45,
    fma=0.0023,
    thin=5,
    pack=0.02,
    out=0.012,
    mm=50,
    blk=15e3,
    call=15e3,
    par=0.9,
    dot=40,
    gemv=0.012,
)
_SMALL_PRODUCT = 10**6
_SMALL_DOTS = 1200
"""OpenBLAS does not pack the operands of products up to these sizes."""


def memory(nbytes: float) -> float:
    """What it adds to a step that these bytes come from memory or go to it."""
    return nbytes * R["mem"] * 1e-9


def copy(cells: float, run: float, dtype: DType) -> float:
    """A copy within the cache, in runs of adjacent cells."""
    return cells * (R["cb"] * dtype.itemsize + min(R["stri"], R["run"] / run)) * 1e-9


def product(rows: int, terms: int, lanes: int, dtype: DType, dots: bool = False) -> float:
    """A matrix product. With `dots`, both operands have the terms innermost."""
    if min(rows, lanes) <= 1:
        work = R["gemv"] * rows * lanes * (terms + R["dot"] * dots)
    else:
        small = rows * terms * lanes <= _SMALL_PRODUCT and (not dots or rows * lanes <= _SMALL_DOTS)
        if small and dots:
            work = R["fma"] * max(rows, R["thin"]) * lanes * (terms + 4 * R["dot"])
        else:
            work = R["fma"] * max(rows, R["thin"]) * terms * round_up(lanes, 64 // dtype.itemsize)
        work += R["out"] * rows * lanes + (0 if small else R["pack"] * (rows + lanes) * terms)
    return (R["mm"] + work * dtype.itemsize) * 1e-9


def call(work: float, threads: int, blocks: int) -> float:
    """A whole call, from one core's time. Python's share of each block is not done in parallel."""
    return work / threads ** R["par"] + (R["call"] * threads + R["blk"] * blocks) * 1e-9
