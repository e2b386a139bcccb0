"""A one-channel filter in float64 that can leave out weights of zero: ``sparse.cu``."""

from typing import get_args

from gpuconv._core.geometry import PaddingMode, ceil_div
from gpuconv._core.problem import Shape
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Divisor, Program
from gpuconv._cuda.runtime.tensor import Tensor

_CELLS = 4
_WAVES = 16
"""Blocks for each multiprocessor: few, so that a launch with nothing to do is soon over."""


def record(
    program: Program,
    x: Tensor,
    weights: Tensor,
    result: Tensor,
    numbers: Tensor | None = None,
    *,
    before: Shape,
    mode: PaddingMode,
    skip: bool = True,
    narrow: bool = False,
) -> None:
    """Sum the taps with these row-major `numbers`. Without any, repair a dense launch's result.

    `narrow` says that it summed in float32, and `skip` that a weight of zero must spread no NaN.
    """
    taps, card = numbers.size if numbers else weights.size, program.card
    nbytes = x.size * x.dtype.itemsize + result.size * result.dtype.itemsize
    program.launch(
        "sparse",
        {
            "RANK": len(x.shape),
            "MODES": get_args(PaddingMode).index(mode),
            "TRANSPOSED": False,
            "Source": x.dtype,
            "Weight": weights.dtype,
            "Result": result.dtype,
            "CELLS": _CELLS,
            "SKIP": skip,
            "NARROW": narrow,
        },
        [x, weights, result, numbers],
        {
            "extents": [*map(Divisor, result.shape)],
            "window": [*map(Divisor, weights.shape)],
            "sizes": x.shape,
            "before": before,
            "source_strides": x.steps,
            "weight_strides": weights.steps,
            "result_strides": result.steps,
            "cells": result.size,
            "taps": taps,
        },
        blocks=min(ceil_div(result.size, SIMPLE_THREADS * _CELLS), _WAVES * card.multiprocessors),
        threads=SIMPLE_THREADS,
        seconds=card.simple_seconds(result.size, 30 + 8 * taps, taps / _CELLS, nbytes),
        contract=False,  # So it has the CPU's bits.
    )
