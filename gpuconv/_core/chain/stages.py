"""Which cells each pass of a branch reads for one block, and which passes share a padded copy."""

from collections.abc import Iterator
from itertools import pairwise
from math import log2, prod
from typing import NamedTuple

import numpy as np

from ..geometry import PaddingMode, sources
from ..partition import Block
from ..passes import Footprint, Pass
from ..problem import Shape
from .arithmetic import PYTHON_INT, Branch, TypedPass

_COPY_CELLS = 8000
"""Starting a padded copy takes as long as one operation on this many cells (measured on Zen 5)."""


class Stage(NamedTuple):
    """Passes along different axes, which run one after another on one padded copy."""

    passes: tuple[TypedPass, ...]
    positions: Block
    """Of the copy."""
    results: Block


def is_product(step: TypedPass) -> bool:
    """Whether a pass is left to `Tape.correlate`. The rest are made of shifted whole buffers."""
    window = step.window
    if not isinstance(window, Pass) or window.op != "sum" or step.dtype == PYTHON_INT:
        return False
    return window.taps > 3 or any(weight % 1 for weight in window.weights)


def operations(step: TypedPass) -> float:
    """About how many cell-by-cell operations take as long as a pass."""
    window = step.window
    rounding = {"none": 0, "narrow": 1.5, "truncate": 1, "slack": 1}[step.rounding]
    if isinstance(window, Footprint):
        return rounding + len(window.runs) + len({run[1:] for run in window.runs})
    if is_product(step):
        return rounding + 4 + window.taps / 3
    return rounding + log2(window.taps) + 1 + 2 * (window.op == "mean")


def modes(branch: Branch) -> dict[int, PaddingMode]:
    return {axis: step.window.mode for step in branch.passes for axis in step.window.padding}


def stages(branch: Branch, block: Block, shape: Shape, order: Shape) -> list[Stage]:
    """Found from the last pass to the first, since each must supply the cells of the next."""
    found: list[Stage] = []
    by_axis = modes(branch)
    for step in reversed(branch.passes):
        if not found:
            found.append(Stage((step,), _padded(block, step), block))
            continue
        later = found[-1]
        along = enumerate(zip(later.positions, shape, strict=True))
        needed = tuple(_needed(at, size, by_axis.get(axis, "zeros")) for axis, (at, size) in along)
        apart = Stage((step,), _padded(needed, step), needed)
        joint = Stage((step, *later.passes), _padded(later.positions, step), later.results)
        copying = _COPY_CELLS + work(apart, order) + work(later, order)
        if _may_share(step, later) and work(joint, order) <= copying:
            found[-1] = joint
        else:
            found.append(apart)
    return found[::-1]


def work(stage: Stage, order: Shape) -> float:
    """The cells that a stage copies, and that each of its `operations` passes over."""
    extents = [len(positions) for positions in stage.positions]
    cells = total = float(prod(extents))
    outermost = next((axis for axis in order if extents[axis] > 1), None)
    for step in stage.passes:
        for axis, sides in step.window.padding.items():
            # Shifted buffers run through the gaps between rows, and get shorter only at their end.
            if is_product(step) or axis == outermost:
                cells *= 1 - sum(sides) / extents[axis]
        total += cells * operations(step)
    return total


def _padded(block: Block, step: TypedPass) -> Block:
    padded = list(block)
    for axis, (before, after) in step.window.padding.items():
        padded[axis] = range(block[axis].start - before, block[axis].stop + after)
    return tuple(padded)


def _needed(positions: range, size: int, mode: PaddingMode) -> range:
    """The cells from which these positions can be filled."""
    if mode == "circular":
        # Passes commute with wrapping, so positions beyond the ends are computed like any other.
        return positions if len(positions) < size else range(size)
    start, stop = positions.start, positions.stop
    if mode in ("reflect", "symmetric"):
        skip = int(mode == "reflect")
        start, stop = min(start, 2 * size - stop - skip), max(stop, skip - start)
    return range(max(0, start), min(size, stop))


def _may_share(step: TypedPass, later: Stage) -> bool:
    """Whether padding before this pass comes to the same as padding after it."""
    window, passes = step.window, (step, *later.passes)
    axes = [axis for each in passes for axis in each.window.padding]
    if len(set(axes)) < len(axes) or is_product(step) != is_product(later.passes[0]):
        return False
    if all(each.window.mode != "zeros" for each in later.passes):
        return True
    # A row of `cval` must come out of this pass as it went in.
    cvals = {each.window.cval for each in passes if each.window.mode == "zeros"}
    unchanged = window.op in ("max", "min") and step.rounding == "none"
    same_dtype = step.dtype == later.passes[0].dtype
    return isinstance(window, Pass) and (
        cvals == {0} or (len(cvals) == 1 and unchanged and same_dtype)
    )


class Padding(NamedTuple):
    """How to fill one axis of a stage's copy. The ranges count from the start of each array."""

    loads: list[tuple[range, range]]
    """Cells of the copy, and of the source. A single cell is repeated."""
    echoes: list[tuple[range, "range | np.ndarray"]]
    """Cells of the copy, and those of it that they repeat."""
    blanks: list[range]


def padding(positions: range, held: range, size: int, mode: PaddingMode) -> Padding:
    """Fill `positions` from a source that holds the cells `held` of an axis of this size."""
    real = range(max(positions.start, held.start), min(positions.stop, held.stop))
    plan = Padding([(_from(real, positions), _from(real, held))], [], [])
    for side in filter(
        None, (range(positions.start, real.start), range(real.stop, positions.stop))
    ):
        target = _from(side, positions)
        if mode == "zeros":
            plan.blanks.append(target)
            continue
        cells = sources(side, size, mode)
        runs = _runs(cells)
        if real.start <= cells.min() and cells.max() < real.stop:
            _, first = next(runs)
            one_run = next(runs, None) is None
            plan.echoes.append(
                (target, _from(first, positions) if one_run else cells - positions.start)
            )
        else:
            plan.loads.extend((target[part], _from(run, held)) for part, run in runs)
    return plan


def _from(cells: range, origin: range) -> range:
    return range(cells.start - origin.start, cells.stop - origin.start, cells.step)


def _runs(cells: np.ndarray) -> Iterator[tuple[slice, range]]:
    """Cut indices into evenly spaced runs."""
    steps = np.diff(cells)
    turns = np.flatnonzero(steps[1:] != steps[:-1]) + 2
    for start, stop in pairwise([0, *turns.tolist(), len(cells)]):
        if start < stop:
            first, last = int(cells[start]), int(cells[stop - 1])
            step = (last - first) // max(1, stop - start - 1) or 1
            yield slice(start, stop), range(first, last + step, step)
