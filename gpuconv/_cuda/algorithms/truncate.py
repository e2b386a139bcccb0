"""The cast of float sums into integers as SciPy makes it, with a range check: ``truncate.cu``."""

from math import log2

from gpuconv._core.geometry import ceil_div
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

_CELLS = 8


def record(program: Program, sums: Tensor, result: Tensor, misfit: Tensor, *, slack: float) -> None:
    """Both arrays are dense and in the same order. `slack` is 0, or a power of two below 1."""
    threads = ceil_div(sums.size, _CELLS)
    nbytes = sums.size * (sums.dtype.itemsize + result.dtype.itemsize)
    program.launch(
        "truncate",
        {"RANK": 1, "Sum": sums.dtype, "Result": result.dtype, "CELLS": _CELLS},
        [sums, result, misfit],
        {"cells": sums.size, "slack_bits": -round(log2(slack)) if slack else 0},
        blocks=ceil_div(threads, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(threads, 15 * _CELLS, 1, nbytes),
    )
