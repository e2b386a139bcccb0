"""The levels that `resample_poly` can take out of a signal, along the last axis."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from gpuconv._core.dtypes import FLOAT64, Array, DType
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import block_shape, box, cut, slices
from gpuconv._core.problem import Shape
from gpuconv._filters.devices import module_of, on_gpu

Level = Literal["mean", "median", "minimum", "maximum"]

_SORTED_CELLS = 1 << 22
"""The most that a median copies at once."""
_SAMPLE_CELLS = 1 << 16
_MARGIN = 1 << 9
"""Four standard deviations of a cell's rank in a sample."""


def row_blocks(shape: Shape, rows: int) -> Iterator[tuple[slice, ...]]:
    """The indices of blocks of at most so many whole rows."""
    return map(slices, cut(box(shape[:-1]), block_shape(shape[:-1], limit=rows)))


def level_of(x: Any, name: Level, dtype: DType) -> Any:
    """That of each row, shaped to broadcast against `x`."""
    if name == "mean":
        level = x.mean(axis=-1, keepdims=True, dtype=np.result_type(x.dtype, FLOAT64))
    elif name != "median":
        level = (x.min if name == "minimum" else x.max)(axis=-1, keepdims=True)
    elif on_gpu(x):
        level = module_of(x).median(x, axis=-1, keepdims=True)
    else:
        level = np.empty((*x.shape[:-1], 1), dtype)
        for rows in row_blocks(x.shape, max(1, _SORTED_CELLS // x.shape[-1])):
            level[rows] = _medians(x[rows])
    return level.astype(dtype)


def _medians(x: Array) -> Any:
    """Of short rows, or of a single long one."""
    if x.shape[-1] <= _SORTED_CELLS:
        return np.median(x, axis=-1, keepdims=True)
    row = x.squeeze()
    if (least := row.min()) != least:
        return least  # A NaN.
    middle = {(len(row) - 1) // 2, len(row) // 2}
    return np.median(np.array([_ranked(row, rank) for rank in middle]))


def _ranked(row: Array, rank: int) -> Any:
    """``np.sort(row)[rank]``, with no copy of the row.

    The candidates lie strictly between two pivots. A sample of them suggests closer pivots, until
    they are few enough to copy.
    """
    chunks = [row[at : at + _SORTED_CELLS] for at in range(0, len(row), _SORTED_CELLS)]
    low = high = None
    start, stop = 0, len(row)  # The candidates' ranks.

    def candidates(step: int) -> Array:
        return np.concatenate([_between(chunk, low, high)[::step].copy() for chunk in chunks])

    while stop - start > _SORTED_CELLS:
        sample = np.sort(candidates(ceil_div(stop - start, _SAMPLE_CELLS)))
        expected = (rank - start) * len(sample) // (stop - start)
        for pivot in sample.take([expected - _MARGIN, expected + _MARGIN], mode="clip"):
            below = sum(int(np.count_nonzero(chunk < pivot)) for chunk in chunks)
            if rank < below:
                high, stop = pivot, below
                break
            not_above = sum(int(np.count_nonzero(chunk <= pivot)) for chunk in chunks)
            if rank < not_above:
                return pivot
            low, start = pivot, not_above
    return np.partition(candidates(1), rank - start)[rank - start]


def _between(cells: Array, low: Any, high: Any) -> Array:
    """None is no bound."""
    if low is None:
        return cells if high is None else cells[cells < high]
    found: Array = cells[cells > low if high is None else (cells > low) & (cells < high)]
    return found
