"""Which cells each pass of a branch reads for one block, and which passes share a padded copy."""

from math import log2, prod
from typing import NamedTuple

from ..dtypes import FLOAT32
from ..geometry import PaddingMode
from ..partition import Block
from ..passes import Footprint, Pass
from ..problem import Shape
from .arithmetic import PYTHON_INT, Branch, TypedPass, is_dyadic

_COPY_CELLS = 8000
"""Starting a padded copy takes as long as one operation on this many cells (measured on Zen 5)."""


class Stage(NamedTuple):
    """Passes along different axes, which run one after another on one padded copy."""

    passes: tuple[TypedPass, ...]
    positions: Block
    """Those that the copy holds."""
    results: Block
    """The cells that the last pass gives."""


def is_product(step: TypedPass) -> bool:
    """Whether a pass is left to `Tape.correlate`. The rest are made of shifted whole buffers."""
    window = step.window
    if not isinstance(window, Pass) or window.op != "sum" or step.dtype == PYTHON_INT:
        return False
    return window.taps > 3 or not (step.dtype == FLOAT32 or is_dyadic(window))


def operations(step: TypedPass) -> float:
    """About how many cell-by-cell operations take as long as a pass."""
    window = step.window
    rounding = {"none": 0, "narrow": 1.5, "truncate": 1, "slack": 1}[step.rounding]
    if isinstance(window, Footprint):
        kinds = {(run.length, run.height) for run in window.runs}
        return rounding + len(window.runs) + len(kinds)
    if is_product(step):
        return rounding + 4 + window.taps / 3
    return rounding + log2(window.taps) + 1 + 2 * (window.op == "mean")


def modes(branch: Branch) -> dict[int, PaddingMode]:
    return {axis: step.window.mode for step in branch.passes for axis in step.window.padding}


def stages(branch: Branch, block: Block, shape: Shape, order: Shape) -> list[Stage]:
    """A branch's stages for one block. They are found last first, as each supplies the next."""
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
        work_apart = _COPY_CELLS + work(apart, order) + work(later, order)
        if _may_share(step, later) and work(joint, order) <= work_apart:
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
    keeps_cval = cvals == {0} or (len(cvals) == 1 and unchanged and same_dtype)
    return isinstance(window, Pass) and keeps_cval
