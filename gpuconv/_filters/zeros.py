"""Kernels in which a weight of zero is no part of the window: it costs nothing, and spreads no NaN.

The core multiplies every tap. So a kernel that is nearly all zeros is summed here, tap by tap, and
the result of any other is repaired where it holds a NaN.
"""

from functools import partial
from typing import Any

import numpy as np

from gpuconv._core.dtypes import FLOAT64, Array, DType
from gpuconv._core.partition import Block, block_shape, box, cut, slices
from gpuconv._core.problem import Precision
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import CORES, run_blocks
from gpuconv._cuda.algorithms import sparse

from .devices import apart, beside, launch, on_gpu
from .sliding import Part, padded, parts, restricted, slide, unfilled
from .weights import Weights

_SPARSE = 12
"""A tap costs about this many times as much here as in the core (measured on Zen 5)."""
_BLOCK_CELLS = 1 << 16
"""Sums and products of this many cells stay in a core's own cache."""


def is_sparse(weights: Weights) -> bool:
    """Whether the core would be the slower. It also cannot tell an infinite weight's NaNs apart."""
    dense = (weights.compact.weights if weights.compact else weights).values.size
    return weights.taps * _SPARSE < dense or (weights.taps < dense and not weights.finite)


def slide_compact(
    part: Part, weights: Weights, dtype: DType, precision: Precision, bias: float | None = None
) -> None:
    """`slide`, without the zeros that cropping and dilation can leave out."""
    x, border, out = part
    kept, dilation = weights, None
    if weights.compact:
        kept, dilation, margins = weights.compact
        sides = zip(border.padding, margins, strict=True)
        padding = [(before - first, after - last) for (before, after), (first, last) in sides]
        border = border._replace(padding=padding)
    kernel, biases = kept.cast(dtype), None
    if bias is not None:  # One upload serves both.
        both = beside(np.append(kernel, bias), x)
        kernel, biases = both[:-1].reshape(kernel.shape), both[-1:]
    slide(x, kernel, border, out, precision, dilation, biases)


def real_sums(part: Part, weights: Weights, dtype: DType, precision: Precision) -> None:
    """Fill a float `out` from real cells and weights."""
    x, border, out = part
    kept = weights.compact.weights if weights.compact else weights
    if is_sparse(weights) or not weights.taps:
        _tap_by_tap(part, weights, dtype)
    elif kept.taps == kept.values.size or (x.dtype.kind in "biu" and np.isfinite(border.fill)):
        slide_compact(part, weights, dtype, precision)
    elif on_gpu(x):
        kernel = beside(weights.cast(dtype), x)
        for some in unfilled(apart(x, out), border, out, dtype):
            slide_compact(some, weights, dtype, precision)
            launch_sparse(some, kernel, skip=True)
    else:
        for some in parts(*part, temporaries=8):
            slide_compact(some, weights, dtype, precision)
            if np.isnan(some.out.max()):
                _repair(_around_nans(some), weights, dtype, precision)


def launch_sparse(part: Part, kernel: Any, *numbers: Any, **options: bool) -> None:
    """Launch ``sparse.cu``. The options are those of its `record`."""
    x, border, out = part
    before = tuple(before for before, _ in border.padding)
    launch(sparse.record, x, kernel, out, *numbers, before=before, mode=border.mode, **options)


def _tap_by_tap(part: Part, weights: Weights, dtype: DType) -> None:
    x, border, out = part
    kernel = weights.cast(dtype)
    if not weights.taps:
        out[...] = 0
    elif on_gpu(x):
        kernel, numbers = beside(kernel, x), beside(np.flatnonzero(kernel), x)
        for some in unfilled(apart(x, out), border, out, dtype):
            launch_sparse(some, kernel, numbers)
    else:
        taps = list(zip(np.argwhere(kernel).tolist(), kernel[kernel != 0], strict=True))
        for some in parts(*part, temporaries=2):
            cells, _ = padded(some.x, some.border, dtype)
            blocks = list(cut(box(some.out.shape), block_shape(some.out.shape, limit=_BLOCK_CELLS)))
            run_blocks(
                partial(_add_shifted, cells, taps, some.out),
                blocks,
                CORES,
                16 * _BLOCK_CELLS,
                uses_blas=False,
            )


def _add_shifted(
    cells: Array, taps: list[tuple[list[int], Any]], out: Array, block: Block, scratch: Scratch
) -> None:
    shape = tuple(map(len, block))
    sums, products = (scratch.array(name, shape, cells.dtype) for name in ("sums", "products"))
    sums.fill(0)
    for tap, weight in taps:
        window = (
            slice(some.start + at, some.stop + at) for some, at in zip(block, tap, strict=True)
        )
        sums += np.multiply(cells[tuple(window)], weight, out=products)
    out[slices(block)] = sums


def _around_nans(part: Part) -> Part:
    """The smallest box of a part that holds all the NaNs of its result."""
    nans, axes = np.isnan(part.out), range(part.out.ndim)
    hits = (np.flatnonzero(nans.any(axis=tuple(i for i in axes if i != axis))) for axis in axes)
    return restricted(part, [range(at[0], at[-1] + 1) for at in hits])


def _repair(part: Part, weights: Weights, dtype: DType, precision: Precision) -> None:
    """Sum the finite cells, then count the others that lie under taps that are not zero."""
    (x, border), out = padded(part.x, part.border, dtype), part.out

    def correlated(cells: Array, kernel: Weights, precision: Precision) -> Array:
        sums = np.empty(out.shape, dtype)
        slide_compact(Part(cells, border, sums), kernel, dtype, precision)
        return sums

    def counted(cells: Array, kernel: Array) -> Array:
        allowed: Precision = "fast" if precision == "fast" else "full"
        return np.rint(correlated(cells, Weights(kernel), allowed))

    signs, infinite, others = np.sign(weights.cast(FLOAT64)), np.isinf(x), ~np.isfinite(x)
    touched = counted(others, abs(signs))
    spoilt: Any = np.nan
    if infinite.any():  # Infinities of one sign give that infinity. Any other mixture gives NaN.
        balance = counted(np.where(infinite, np.sign(x), 0), signs)
        spoilt = np.where(abs(balance) == touched, balance * np.inf, np.nan)
    np.copyto(x, 0, where=others)
    out[...] = correlated(x, weights, precision)
    np.copyto(out, spoilt, where=touched > 0, casting="unsafe")
