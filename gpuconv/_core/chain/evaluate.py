"""The operations that take one block from the input to the result."""

from math import prod
from typing import Any, NamedTuple

from ..dtypes import DType, is_whole
from ..partition import Block, box, slices
from ..passes import RATIO_TAPS, Pass, slack
from ..problem import Shape
from .arithmetic import Cells, TypedFilter, TypedPass
from .borders import fill, filling
from .stages import Stage, is_product, modes, stages
from .tape import Tape
from .windows import slide


class FlatBox(NamedTuple):
    """A box of cells in a flat buffer."""

    buffer: Any
    shape: Shape
    steps: Shape


def evaluate(tape: Tape, filter: TypedFilter, block: Block, shape: Shape) -> FlatBox:
    """The block's cells, ready to be cast to the filter's dtype. They are dense if `checked`."""
    if len(filter.branches) == 1 and filter.combine == "sum":
        result = _branch(tape, filter, 0, block, shape, filter.dtype)
        return _dense(tape, result, result.buffer.dtype) if filter.checked else result

    dtype = filter.combined.dtype
    total: Any = None
    for number in range(len(filter.branches)):
        term = _dense(tape, _branch(tape, filter, number, block, shape, dtype), dtype)
        if filter.combine == "magnitude":
            tape.apply("multiply", term.buffer, term.buffer, out=term.buffer)
        if total is None:
            tape.held.append(total := term.buffer)
        elif filter.combine == "ratio":
            tape.apply("divide", total, term.buffer, out=total)
        else:
            ufunc = "add" if filter.signs[number] > 0 else "subtract"
            tape.apply(ufunc, total, term.buffer, out=total)
    if filter.combine == "magnitude":
        tape.apply("sqrt", total, out=total)
    if filter.combine == "ratio" and is_whole(filter.dtype):
        _add_slack(tape, total, RATIO_TAPS, filter.combined)
    if filter.dtype.kind == "b" and not filter.combined.whole:
        tape.apply("trunc", total, out=total)
    return term._replace(buffer=total)


def _dense(tape: Tape, cells: FlatBox, dtype: DType) -> FlatBox:
    """These cells with no gaps between them, in `dtype`."""
    size = prod(cells.shape)
    if cells.buffer.dtype == dtype and len(cells.buffer) == size:
        return cells._replace(steps=tape.steps(cells.shape))
    dense = FlatBox(tape.spare(size, dtype, cells.buffer), cells.shape, tape.steps(cells.shape))
    tape.copy(tape.view(*dense), tape.view(*cells))
    return dense


def _cast(tape: Tape, buffer: Any, dtype: DType) -> Any:
    if buffer.dtype == dtype:
        return buffer
    tape.copy(cast := tape.spare(len(buffer), dtype, buffer), buffer)
    return cast


def _branch(
    tape: Tape, filter: TypedFilter, number: int, block: Block, shape: Shape, next_dtype: DType
) -> FlatBox:
    """A branch's result, as it will be once it is cast to `next_dtype`."""
    branch = filter.branches[number]
    if not branch.passes:
        extents = tuple(map(len, block))
        dtype = next_dtype if len(filter.branches) > 1 else branch.source.dtype
        cells = FlatBox(tape.spare(prod(extents), dtype), extents, tape.steps(extents))
        tape.load(tape.view(*cells), number, slices(block))
        return cells

    source: FlatBox | None = None
    held = box(shape)
    for stage in stages(branch, block, shape, tape.order):
        cells = _padded_copy(tape, filter, number, stage, source, held, shape)
        for at, step in enumerate(stage.passes, 1):
            cells, has_slack = _pass(tape, cells, step, filter)
            last = stage.results is block and at == len(stage.passes)
            buffer = _rounded(tape, cells.buffer, step, has_slack, next_dtype if last else None)
            cells = cells._replace(buffer=buffer)
        source, held = cells, stage.results
    return cells


def _padded_copy(
    tape: Tape,
    filter: TypedFilter,
    number: int,
    stage: Stage,
    source: FlatBox | None,
    held: Block,
    shape: Shape,
) -> FlatBox:
    """The cells that a stage reads, from the stage before or else from the input."""
    branch, extents = filter.branches[number], tuple(map(len, stage.positions))
    buffer = tape.spare(prod(extents), stage.passes[0].dtype, source and source.buffer)
    copy = FlatBox(buffer, extents, tape.steps(extents))
    by_axis = modes(branch)
    along = enumerate(zip(stage.positions, held, shape, strict=True))
    fillings = [filling(*sizes, by_axis.get(axis, "zeros")) for axis, sizes in along]
    reads = branch.reads if source is None else "cells"
    windows = [step.window for step in stage.passes]
    cvals = {axis: _blank(window.cval, reads) for window in windows for axis in window.padding}

    def load(target: Any, index: tuple[slice, ...]) -> None:
        if source is None:
            tape.load(target, number, index)
        else:
            tape.copy(target, tape.view(*source)[index])

    fill(tape, tape.view(*copy), fillings, cvals, load)
    if reads == "values":
        tape.zero_nans(buffer)
    elif reads == "validity":
        tape.apply("equal", buffer, buffer, out=buffer)
    return copy


def _blank(cval: float, reads: str) -> float:
    """The value to pad with. Validity is found after padding, so a validity of 0 starts as NaN."""
    return float("nan") if reads == "validity" and not cval else cval


def _pass(tape: Tape, cells: FlatBox, step: TypedPass, filter: TypedFilter) -> tuple[FlatBox, bool]:
    """A pass's result before its rounding, and whether that has its slack already."""
    window, extents = step.window, list(cells.shape)
    for axis, sides in window.padding.items():
        extents[axis] -= sum(sides)
    shape = tuple(extents)
    if not is_product(step) or filter.reproducible:
        buffer = _cast(tape, cells.buffer, step.dtype)
        buffer = slide(tape, buffer, step, cells.steps, filter.omit_nan, filter.reproducible)
        return FlatBox(buffer, shape, cells.steps), False

    cells = _dense(tape, cells, step.dtype)
    out = tape.spare(prod(shape), step.dtype, cells.buffer)
    inner = cells.steps[window.axis]
    lines = cells.buffer.reshape(-1, cells.shape[window.axis], inner)
    has_slack = tape.correlate(lines, step, out.reshape(-1, shape[window.axis], inner))
    return FlatBox(out, shape, tape.steps(shape)), has_slack


def _rounded(
    tape: Tape, buffer: Any, step: TypedPass, has_slack: bool, next_dtype: DType | None
) -> Any:
    """Round a pass's result, as far as a cast to `next_dtype` will not."""
    if step.rounding == "none":
        return buffer
    if step.rounding == "narrow":
        rounds = next_dtype is not None and next_dtype == step.result.dtype
        return buffer if rounds else _cast(tape, buffer, step.result.dtype)
    if step.rounding == "slack" and not has_slack:
        assert isinstance(step.window, Pass)
        _add_slack(tape, buffer, step.window.taps, step.result)
    if next_dtype is None or next_dtype.kind not in "iu":
        tape.apply("trunc", buffer, out=buffer)
    return buffer


def _add_slack(tape: Tape, sums: Any, taps: int, cells: Cells) -> None:
    relative, least, most = slack(taps)
    allowance = tape.spare(len(sums), sums.dtype, sums)
    if slack(taps).is_least(cells.largest):
        tape.apply("clip", sums, -least, least, out=allowance)  # Quicker than `copysign`.
    else:
        tape.apply("absolute", sums, out=allowance)
        tape.apply("multiply", allowance, relative, out=allowance)
        tape.apply("clip", allowance, least, most, out=allowance)
        tape.apply("copysign", allowance, sums, out=allowance)
    tape.apply("add", sums, allowance, out=sums)
