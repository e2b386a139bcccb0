"""Choosing the sweeps through memory that a filter takes.

In one sweep, a block runs through every pass while it is in cache, at the price of computing its
halo again. Where the halo would outweigh the block, as for wide windows on volumes, passes get
sweeps of their own. Their results wait in the output if they can, and otherwise in temporaries.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.chain.arithmetic import Branch, TypedFilter
from gpuconv._core.chain.stages import is_product
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.partition import box
from gpuconv._core.problem import Shape

from .program import SHORT_AXIS
from .regions import by_regions
from .sweeps import MEMORY_SECONDS_PER_BYTE, Strategy, one_sweep, sweep

_MAX_TEMPORARY_BYTES = 96 << 20


@cached
def strategy(filter: TypedFilter, shape: Shape, strides: Shape, dry: bool = False) -> Strategy:
    """How to run a filter on arrays of this shape and layout.

    A `dry` run is for the errors of a checked filter. It never reads its output.
    """
    order, room = _order(filter, shape, strides), _MAX_TEMPORARY_BYTES
    options = [_whole_array(filter, shape, order, room, in_place=False)]
    every_result = prod(shape) * sum(step.result.dtype.itemsize for step in filter.passes)
    if _has_chain(filter) and every_result > room:
        options.append(None if dry else _branch_through_out(filter, shape, order, room))
        options.append(by_regions(filter, shape, order, room))
    found = _best(options, room)
    assert found is not None
    return found


@cached
def strategy_in_place(filter: TypedFilter, shape: Shape, strides: Shape) -> Strategy | None:
    """The same where the output is the input itself, if blocks can hold the filtered axes whole."""
    order, room = _order(filter, shape, strides), _MAX_TEMPORARY_BYTES
    found = _whole_array(filter, shape, order, room, in_place=True)
    return found if found and found.nbytes <= room else None


def _order(filter: TypedFilter, shape: Shape, strides: Shape) -> Shape:
    """The input's order in memory, unless short rows, as of colours, would be slow."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
    for _ in range(len(shape) - 1 if max(shape) >= SHORT_AXIS else 0):
        padded = any(order[-1] in step.window.padding for step in filter.passes)
        if shape[order[-1]] < SHORT_AXIS and (padded or any(map(is_product, filter.passes))):
            order.insert(0, order.pop())
    return tuple(order)


def _has_chain(filter: TypedFilter) -> bool:
    """Whether some pass reads the result of another."""
    return any(len(branch.passes) > 1 for branch in filter.branches)


def _best(options: Sequence[Strategy | None], room: int) -> Strategy | None:
    """The quickest of those that fit in `room` bytes, or else the smallest."""
    return min(
        filter(None, options), key=lambda each: (max(each.nbytes, room), each.seconds), default=None
    )


def _whole_array(
    filter: TypedFilter, shape: Shape, order: Shape, room: int, in_place: bool
) -> Strategy | None:
    """The best strategy in which every sweep goes over the whole array."""
    fused, blocks = one_sweep(filter, shape, order, box(shape), in_place)
    if not _has_chain(filter) or (fused and blocks == 1 and not fused.nbytes):
        return fused
    ways = [_first_pass_through_out, _first_passes_through_temporaries]
    if filter.passes[0].result.dtype != filter.dtype:  # Narrow temporaries are quicker to move.
        ways.reverse()
    first, second = (partial(way, filter, shape, order, room, in_place) for way in ways)
    return _best([fused, first() or second()], room)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` is exact. NumPy calls int64 to float64 safe too."""
    return wide == narrow or (np.can_cast(narrow, wide) and narrow.itemsize < wide.itemsize)


def _in_turn(head: Strategy, tail: Strategy, number: int) -> Strategy:
    """`head` fills the output from a branch's input, and `tail` reads it in that one's place."""

    def run(sources: Sequence[Array], out: Array) -> None:
        head.run([sources[number]], out)
        tail.run([*sources[:number], out, *sources[number + 1 :]], out)

    nbytes = max(head.nbytes, tail.nbytes)
    return Strategy(head.seconds + tail.seconds, run, head.sweeps + tail.sweeps, nbytes)


def _first_pass_through_out(
    filter: TypedFilter, shape: Shape, order: Shape, room: int, in_place: bool
) -> Strategy | None:
    """For a filter of one branch: its first pass, and then the rest in place."""
    first, rest = filter.branches[0].split(1)
    if len(filter.branches) > 1 or filter.checked or not _holds(filter.dtype, first.result.dtype):
        return None
    head = _whole_array(
        filter.only(first)._replace(dtype=filter.dtype), shape, order, room, in_place
    )
    tail = head and _whole_array(filter._replace(branches=(rest,)), shape, order, room, True)
    return _in_turn(head, tail, 0) if head and tail else None


def _branch_through_out(
    filter: TypedFilter, shape: Shape, order: Shape, room: int
) -> Strategy | None:
    """For a top-hat: the one branch that has passes, and then its difference from the input."""
    number, *others = (n for n, branch in enumerate(filter.branches) if branch.passes)
    branches = list(filter.branches)
    branch = branches[number]
    if others or len(branches) == 1 or not _holds(filter.dtype, branch.result.dtype):
        return None
    branches[number] = Branch(branch.result, ())
    head = _whole_array(filter.only(branch)._replace(dtype=filter.dtype), shape, order, room, False)
    tail = _whole_array(filter._replace(branches=tuple(branches)), shape, order, room, True)
    return _in_turn(head, tail, number) if head and tail else None


def _first_passes_through_temporaries(
    filter: TypedFilter, shape: Shape, order: Shape, room: int, in_place: bool
) -> Strategy | None:
    """A sweep for the first pass of each long branch, and then a strategy for what is left."""
    firsts, rests = {}, list(filter.branches)
    for number, branch in enumerate(filter.branches):
        if len(branch.passes) > 1:
            firsts[number], rests[number] = branch.split(1)
    nbytes = prod(shape) * sum(first.result.dtype.itemsize for first in firsts.values())
    if nbytes > room:
        return None

    reads_input = any(rest.passes for number, rest in enumerate(rests) if number not in firsts)
    remainder = filter._replace(branches=tuple(rests))
    tail = _whole_array(remainder, shape, order, room - nbytes, in_place and reads_input)
    if tail is None:
        return None
    heads = {n: sweep(filter.only(first), shape, order, box(shape)) for n, first in firsts.items()}

    def run(sources: Sequence[Array], out: Array) -> None:
        inputs = list(sources)
        for number, head in heads.items():
            inputs[number] = np.empty_like(sources[number], firsts[number].result.dtype)
            head.run([sources[number]], inputs[number])
        tail.run(inputs, out)

    steps = [*heads.values(), tail]
    fresh_pages = nbytes * MEMORY_SECONDS_PER_BYTE
    return Strategy(
        fresh_pages + sum(step.seconds for step in steps),
        run,
        sum(step.sweeps for step in steps),
        nbytes + max(step.nbytes for step in steps),
    )
