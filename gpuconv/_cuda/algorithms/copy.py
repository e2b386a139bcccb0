"""Strided, converting copies: ``copy.cu``."""

from math import prod
from typing import NamedTuple

from gpuconv._core.call import merged_stride
from gpuconv._core.geometry import ceil_div, power_of_two
from gpuconv._cuda.model import SIMPLE_THREADS, Card
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor
from gpuconv._cuda.runtime.tensor import Tensor

_PACKED_RANK = 3
"""Packing takes at least this many axes of rows, so that one kernel serves every size."""


class _Axis(NamedTuple):
    size: int
    source_step: int
    target_step: int


def record(
    program: Program,
    source: Tensor | None,
    target: Tensor,
    transform: str = "convert",
    add: bool = False,
) -> None:
    """``target = source`` or ``target += source``, with broadcasting. None is zero."""
    if target.dtype.kind == "c":
        imag = source.imag if source and source.dtype.kind == "c" else None
        record(program, source and source.real, target.real, transform, add)
        record(program, imag, target.imag, transform, add)
        return
    source = source and source.broadcast_to(target.shape)
    *rows, columns = _axes(source, target, memory_order(target)) or [_Axis(1, 0, 0)]
    _launch(program, source, target, rows, columns, columns.size if source else 0, transform, add)


def pack(
    program: Program,
    source: Tensor,
    target: Tensor,
    axis: int,
    transform: str = "convert",
    low_offset: int = 0,
    lenient: bool = False,
) -> None:
    """Copy into a target whose fastest axis is `axis`, which is extended with zeros.

    ``"split_tf32"`` writes the low parts `low_offset` cells on. One factor may be `lenient`.
    """
    rows = _axes(source, target, [other for other in memory_order(target) if other != axis])
    rows += [_Axis(1, 0, 0)] * (_PACKED_RANK - len(rows))
    columns = _Axis(target.shape[axis], source.steps[axis], 1)
    filled = source.shape[axis]
    _launch(program, source, target, rows, columns, filled, transform, False, low_offset, lenient)


def seconds(card: Card, threads: int, vector: int, nbytes: int) -> float:
    """Of a copy whose threads write `vector` cells each."""
    return card.simple_seconds(threads, 40 + 6 * vector, 1, nbytes)


def _axes(source: Tensor | None, target: Tensor, order: list[int]) -> list[_Axis]:
    """The axes in some order, with neighbours joined wherever both arrays nest them."""
    merged: list[_Axis] = []
    for number in order:
        axis = _Axis(
            target.shape[number], source.steps[number] if source else 0, target.steps[number]
        )
        if axis.size == 1:
            continue
        if merged:
            sizes, *steps = zip(merged[-1], axis, strict=True)
            if all(merged_stride(sizes, pair) is not None for pair in steps):
                axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def _launch(
    program: Program,
    source: Tensor | None,
    target: Tensor,
    rows: list[_Axis],
    columns: _Axis,
    filled: int,
    transform: str,
    add: bool,
    low_offset: int = 0,
    lenient: bool = False,
) -> None:
    rows = sorted(rows, key=lambda axis: (axis.size > 1, -abs(axis.source_step))) or [
        _Axis(1, 0, 0)
    ]
    axes, itemsize = [*rows, columns], target.dtype.itemsize
    shape, strides = tuple(a.size for a in axes), tuple(a.target_step * itemsize for a in axes)
    vector = Tensor(0, shape, strides, target.dtype, target.offset, target.skew).vector(-1)
    transposing = 0 < abs(rows[-1].source_step) < abs(columns.source_step)
    vectors, count = columns.size // vector, prod(shape[:-1])
    sector = max(2, 32 // (vector * itemsize))
    lanes = min(power_of_two(vectors), sector if transposing else SIMPLE_THREADS)
    column_blocks = ceil_div(vectors, lanes)
    blocks = column_blocks * ceil_div(count, SIMPLE_THREADS // lanes)
    read = count * filled * source.dtype.itemsize if source else 0
    nbytes = read + target.size * itemsize * (2 if add or low_offset else 1)
    program.launch(
        "copy",
        {
            "RANK": len(rows),
            "Source": (source or target).dtype,
            "Target": target.dtype,
            "TRANSFORM": f"Transform::{transform}",
            "ADD": add,
            "VECTOR": vector,
        },
        [source, target],
        {
            "lanes": Divisor(lanes),
            "column_blocks": Divisor(column_blocks),
            "extents": [Divisor(axis.size) for axis in rows],
            "block_rows": SIMPLE_THREADS // lanes,
            "rows": count,
            "columns": columns.size,
            "source_columns": filled,
            "source_strides": [axis.source_step for axis in rows],
            "target_strides": [axis.target_step for axis in rows],
            "source_step": columns.source_step,
            "target_step": columns.target_step,
            "low_offset": low_offset,
            "lenient": lenient,
        },
        blocks=blocks,
        threads=SIMPLE_THREADS,
        seconds=seconds(program.card, blocks * SIMPLE_THREADS, vector, nbytes),
    )
