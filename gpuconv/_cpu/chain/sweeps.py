"""Cutting a filter into sweeps through memory, and each sweep into blocks.

A block runs through every pass while it is in cache, at the price of computing its halo again.
Where the halo would outweigh the block, as for wide windows on volumes, the first passes get sweeps
of their own.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, prod
from typing import NamedTuple

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.chain.arithmetic import Branch, TypedFilter
from gpuconv._core.chain.stages import is_product, operations, stages, work
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, box, slices
from gpuconv._core.problem import Shape

from ..runtime import blas
from ..runtime.scratch import Scratch
from ..runtime.threads import Grid, run_blocks, worthwhile
from .program import SHORT_AXIS, Program, briefly

# Measured on Zen 5, with 1 MiB of level-2 cache a core.
_SECONDS_PER_BYTE = 0.014e-9
"""Of one cell-by-cell operation in cache."""
_MEMORY_SECONDS_PER_BYTE = 0.05e-9
_SECONDS_PER_CALL = 2e-6
"""A NumPy call, with its wait for the GIL."""
_SECONDS_PER_ROW = 25e-9
_CACHED_SLOT_BYTES = 320 << 10
_UNCACHED_PENALTY = 1.25

_MAX_SLOT_BYTES = 4 << 20
_MAX_SLOTS = 7
_MAX_TEMPORARY_BYTES = 96 << 20
_TEMPORARY_PENALTY = 4
"""Whole-array temporaries beyond that size are used only where they save this much time."""
_BRIEF_SECONDS = 100e-6
"""Less work is done by the calling thread, with matrices too small for BLAS to start its own."""


class Plan(NamedTuple):
    seconds: float
    """On one core."""
    run: Callable[[Sequence[Array], Array], None]
    """Takes the input of each branch, and the output. It never reads that of a checked filter."""
    sweeps: int = 1


@cached
def plan(filter: TypedFilter, shape: Shape, strides: Shape) -> Plan:
    """How to run a filter on arrays of this shape and layout."""
    found = _plan(filter, shape, _order(filter, shape, strides), in_place=False)
    assert found is not None
    return found


@cached
def plan_in_place(filter: TypedFilter, shape: Shape, strides: Shape) -> Plan | None:
    """The same where the output is the input itself, if blocks can hold the filtered axes whole."""
    return _plan(filter, shape, _order(filter, shape, strides), in_place=True)


def _order(filter: TypedFilter, shape: Shape, strides: Shape) -> Shape:
    """The input's order in memory, unless short rows, as of colours, would be slow."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
    passes = [step for branch in filter.branches for step in branch.passes]
    for _ in range(len(shape) - 1 if max(shape) >= SHORT_AXIS else 0):
        padded = any(order[-1] in step.window.padding for step in passes)
        if shape[order[-1]] < SHORT_AXIS and (padded or any(map(is_product, passes))):
            order.insert(0, order.pop())
    return tuple(order)


def _plan(filter: TypedFilter, shape: Shape, order: Shape, in_place: bool) -> Plan | None:
    fused, blocks = _one_sweep(filter, shape, order, in_place)
    if blocks == 1 or all(len(branch.passes) < 2 for branch in filter.branches):
        return fused
    options = [fused, _first_passes_apart(filter, shape, order, in_place)]
    return min((each for each in options if each), key=lambda each: each.seconds, default=None)


def _first_passes_apart(
    filter: TypedFilter, shape: Shape, order: Shape, in_place: bool
) -> Plan | None:
    """A sweep for the first pass of each long branch, and then a plan for what is left."""
    heads, rests = {}, list(filter.branches)
    for number, branch in enumerate(filter.branches):
        if len(branch.passes) > 1:
            cells = branch.passes[0].result
            first = (branch._replace(passes=branch.passes[:1]),)
            heads[number] = filter._replace(
                branches=first, combine="sum", signs=(1,), combined=cells, dtype=cells.dtype
            )
            rests[number] = Branch(cells, branch.passes[1:])
    rest = filter._replace(branches=tuple(rests))

    if len(rests) == 1 and heads[0].dtype == filter.dtype and not filter.checked:
        head = _plan(heads[0], shape, order, in_place)
        tail = head and _plan(rest, shape, order, in_place=True)
        if head and tail:
            through_out = partial(_through_out, head, tail)
            return Plan(head.seconds + tail.seconds, through_out, 1 + tail.sweeps)

    reads_input = any(rests[n].passes for n in range(len(rests)) if n not in heads)
    tail = _plan(rest, shape, order, in_place and reads_input)
    if tail is None:
        return None
    firsts = {n: _plan(head, shape, order, False) for n, head in heads.items()}

    def through_temporaries(sources: Sequence[Array], out: Array) -> None:
        inputs = list(sources)
        for number, first in firsts.items():
            assert first is not None
            inputs[number] = np.empty_like(sources[number], heads[number].dtype)
            first.run([sources[number]], inputs[number])
        tail.run(inputs, out)

    nbytes = prod(shape) * sum(head.dtype.itemsize for head in heads.values())
    seconds = tail.seconds + sum(first.seconds for first in firsts.values() if first)
    seconds += nbytes * _MEMORY_SECONDS_PER_BYTE  # Fresh pages.
    penalty = _TEMPORARY_PENALTY if nbytes > _MAX_TEMPORARY_BYTES else 1
    return Plan(seconds * penalty, through_temporaries, len(firsts) + tail.sweeps)


def _through_out(head: Plan, tail: Plan, sources: Sequence[Array], out: Array) -> None:
    head.run(sources, out)
    tail.run([out], out)


class _Cost(NamedTuple):
    seconds: float
    slot_bytes: int
    extents: Shape
    """Of a block."""


def _cost(filter: TypedFilter, shape: Shape, order: Shape, extents: Shape) -> _Cost:
    """Of a sweep, from that of a block in the middle."""
    block = tuple(range((n - e) // 2, (n + e) // 2) for n, e in zip(shape, extents, strict=True))
    widest = max(filter.combined.dtype.itemsize, filter.branches[0].source.dtype.itemsize)
    slot = prod(extents) * widest
    moved = prod(extents) * filter.dtype.itemsize
    passed, calls, rows = slot * 2.0 * (len(filter.branches) - 1), 4.0, 0
    for branch in filter.branches:
        for at, stage in enumerate(stages(branch, block, shape, order)):
            cells = prod(map(len, stage.positions))
            itemsize = max(step.dtype.itemsize for step in stage.passes)
            slot = max(slot, cells * itemsize)
            moved += 0 if at else cells * branch.source.dtype.itemsize
            passed += work(stage, order) * itemsize
            calls += 3 + sum(4 if is_product(step) else operations(step) for step in stage.passes)
            rows += cells // len(stage.positions[order[-1]])
    penalty = 1 if slot <= _CACHED_SLOT_BYTES else _UNCACHED_PENALTY
    seconds = passed * _SECONDS_PER_BYTE * penalty + moved * _MEMORY_SECONDS_PER_BYTE
    seconds += calls * _SECONDS_PER_CALL + rows * _SECONDS_PER_ROW
    return _Cost(seconds * prod(map(ceil_div, shape, extents)), slot, extents)


def _one_sweep(
    filter: TypedFilter, shape: Shape, order: Shape, in_place: bool
) -> tuple[Plan | None, int]:
    """The sweep with the best of ever smaller blocks, and how many of those it has.

    The choice does not depend on the number of cores, and so neither do the result's bits.
    """
    cost = partial(_cost, filter, shape, order)
    reach = [halo.cells for halo in filter.halos(len(shape))]
    # In place, a block may not read another's cells.
    cuttable = [axis for axis in order if not (in_place and reach[axis])]
    tried = [cost(shape)]
    while tried[-1].slot_bytes > _CACHED_SLOT_BYTES:
        extents = tried[-1].extents
        halves = [_halved(extents, axis) for axis in cuttable if extents[axis] > 1]
        if not halves:
            break
        options = [cost(half) for half in halves]
        # The least extra time for the bytes that it saves.
        tried.append(min(options, key=lambda each: _exchange_rate(tried[-1], each)))
    fitting = [each for each in tried if each.slot_bytes <= _MAX_SLOT_BYTES]
    if not fitting and in_place:
        return None, 0
    if not fitting:  # The window alone is too large. Blocks smaller than it would save nothing.
        fitting = [each for each in tried if each.slot_bytes <= 3 * tried[-1].slot_bytes]
    if len(fitting) > 1 and fitting[0] is tried[0] and worthwhile(tried[0].seconds / 2) > 1:
        fitting = fitting[1:]
    best = min(fitting, key=lambda each: each.seconds)
    count = prod(map(ceil_div, shape, best.extents))
    seconds = best.seconds * (1 if best.slot_bytes <= _MAX_SLOT_BYTES else _TEMPORARY_PENALTY)
    return Plan(seconds, _sweep(filter, shape, order, reach, best)), count


def _halved(extents: Shape, axis: int) -> Shape:
    return (*extents[:axis], ceil_div(extents[axis], 2), *extents[axis + 1 :])


def _exchange_rate(before: _Cost, after: _Cost) -> float:
    saved = before.slot_bytes - after.slot_bytes
    return (after.seconds - before.seconds / _UNCACHED_PENALTY) / saved if saved > 0 else inf


Bind = Callable[[Scratch], Program]


def _sweep(
    filter: TypedFilter, shape: Shape, order: Shape, reach: list[int], cost: _Cost
) -> Callable[[Sequence[Array], Array], None]:
    if cost.extents == shape and cost.seconds < _BRIEF_SECONDS:
        whole = partial(Program, filter, box(shape), shape, order, cost.slot_bytes, np.matmul)
        return briefly(whole, _MAX_SLOTS * cost.slot_bytes)

    @cache
    def binder(block: Block) -> Bind:
        return partial(Program, filter, block, shape, order, cost.slot_bytes, blas.matmul)

    def place(outputs: Block) -> tuple[Bind, tuple[slice, ...], tuple[slice, ...]]:
        """Blocks that meet no padding along an axis share the program of the first such block."""
        like, shifts = [], []
        for cells, far, size in zip(outputs, reach, shape, strict=True):
            shift = cells.start - far if far <= cells.start and cells.stop <= size - far else 0
            like.append(range(cells.start - shift, cells.stop - shift))
            shifts.append(slice(shift, None))
        return binder(tuple(like)), tuple(shifts), slices(outputs)

    blocks = Grid(shape, cost.extents, place)
    threads = worthwhile(cost.seconds)
    uses_blas = any(is_product(step) for branch in filter.branches for step in branch.passes)

    def run(sources: Sequence[Array], out: Array) -> None:
        def work(
            block: tuple[Bind, tuple[slice, ...], tuple[slice, ...]], scratch: Scratch
        ) -> None:
            bind, shift, outputs = block
            scratch.bound(bind).run([source[shift] for source in sources], out[outputs])

        run_blocks(work, blocks, threads, _MAX_SLOTS * cost.slot_bytes, uses_blas)

    return run
