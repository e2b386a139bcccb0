"""The range of an integer array, unless a filter's weights make it needless: ``survey.cu``."""

from gpuconv._core.dtypes import FLOAT64
from gpuconv._core.geometry import ceil_div
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

THREADS = 512
"""And the most weights."""
_BLOCK_BYTES = 64 * THREADS
"""That are in flight together."""


def blocks(card: Card, nbytes: int) -> int:
    return min(2 * card.multiprocessors, ceil_div(nbytes, _BLOCK_BYTES))


def record(
    program: Program,
    cells: Tensor,
    report: Tensor,
    weights: Tensor | None = None,
    *,
    headroom: int = 0,
) -> None:
    """Every array is dense. The cells are aligned, and have at most 32 bits."""
    nbytes = cells.size * cells.dtype.itemsize
    program.launch(
        "survey",
        {"RANK": 1, "Source": cells.dtype, "Weight": weights.dtype if weights else FLOAT64},
        [cells, weights, report],
        {
            "cells": cells.size,
            "taps": weights.size if weights else 0,
            "headroom": headroom,
        },
        blocks=blocks(program.card, nbytes),
        threads=THREADS,
        shared_bytes=4 * THREADS,
        seconds=program.card.simple_seconds(nbytes // 64, 100, 1, nbytes),
    )
