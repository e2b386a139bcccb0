"""Strided, converting copies: ``copy.cu``."""

from math import prod
from typing import NamedTuple

from gpuconv._core.call import merged_stride
from gpuconv._core.geometry import ceil_div, power_of_two
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._cuda.runtime.program import Divisor, Program
from gpuconv._cuda.runtime.tensor import Tensor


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
    alarm: Tensor | None = None,
) -> None:
    """Copy into a target whose fastest axis is `axis`, which is extended with zeros.

    ``"split_tf32"`` writes the low parts `low_offset` cells on. It sets `alarm` if it marks a cell.
    """
    rows = _axes(source, target, [other for other in memory_order(target) if other != axis])
    columns = _Axis(target.shape[axis], source.steps[axis], 1)
    filled = source.shape[axis]
    _launch(program, source, target, rows, columns, filled, transform, False, low_offset, alarm)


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
    alarm: Tensor | None = None,
) -> None:
    rows = sorted(rows, key=lambda axis: -abs(axis.source_step)) or [_Axis(1, 0, 0)]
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
            "LANES": lanes,
        },
        [source, target, alarm],
        [
            [Divisor(column_blocks), *(Divisor(axis.size) for axis in rows)],
            [count, columns.size, filled],
            [axis.source_step for axis in rows],
            [axis.target_step for axis in rows],
            [columns.source_step, columns.target_step, low_offset],
        ],
        blocks=blocks,
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(blocks * SIMPLE_THREADS, 30 + 6 * vector, 1, nbytes),
    )
