"""One sweep through memory, cut into blocks that each run through all its passes in cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, prod
from typing import NamedTuple

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.chain.arithmetic import TypedFilter
from gpuconv._core.chain.stages import is_product, operations, stages, work
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, slices
from gpuconv._core.problem import Shape

from ..runtime import blas
from ..runtime.scratch import Scratch
from ..runtime.threads import Grid, run_blocks, worthwhile
from .program import BlockProgram, on_calling_thread

# Measured on Zen 5, with 1 MiB of level-2 cache a core.
_SECONDS_PER_BYTE = 0.014e-9
"""Of one cell-by-cell operation in cache."""
MEMORY_SECONDS_PER_BYTE = 0.05e-9
_SECONDS_PER_CALL = 2e-6
"""A NumPy call, with its wait for the GIL."""
_SECONDS_PER_ROW = 25e-9
_CACHED_SLOT_BYTES = 320 << 10
_UNCACHED_PENALTY = 1.25

_MAX_SLOT_BYTES = 4 << 20
_MAX_SLOTS = 7
_OVERSIZE_PENALTY = 4
"""Larger slots are used only where they save this much time."""
_BRIEF_SECONDS = 100e-6
"""Less work is done by the calling thread, with matrices too small for BLAS to start its own."""


class Strategy(NamedTuple):
    """One way to run a filter."""

    seconds: float
    """On one core."""
    run: Callable[[Sequence[Array], Array], None]
    """Takes the input of each branch, and the output."""
    sweeps: int = 1
    nbytes: int = 0
    """Of its temporaries, and of one thread's slots if they are oversize."""


class _Cost(NamedTuple):
    seconds: float
    slot_bytes: int
    extents: Shape
    """Of a block."""


def middle_block(shape: Shape, extents: Shape) -> Block:
    return tuple(range((n - e) // 2, (n + e) // 2) for n, e in zip(shape, extents, strict=True))


def _cost(filter: TypedFilter, shape: Shape, order: Shape, outputs: Shape, extents: Shape) -> _Cost:
    """Of a sweep that computes a box of shape `outputs`, from that of a block in the middle."""
    block = middle_block(shape, extents)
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
    seconds = passed * _SECONDS_PER_BYTE * penalty + moved * MEMORY_SECONDS_PER_BYTE
    seconds += calls * _SECONDS_PER_CALL + rows * _SECONDS_PER_ROW
    return _Cost(seconds * prod(map(ceil_div, outputs, extents)), slot, extents)


@cached
def sweep(filter: TypedFilter, shape: Shape, order: Shape, wanted: Block) -> Strategy:
    """The sweep that fills an output apart from its input with the `wanted` part of the result."""
    found, _ = one_sweep(filter, shape, order, wanted, in_place=False)
    assert found is not None
    return found


def one_sweep(
    filter: TypedFilter, shape: Shape, order: Shape, wanted: Block, in_place: bool
) -> tuple[Strategy | None, int]:
    """The sweep with the best of ever smaller blocks, and how many of those it has.

    The choice does not depend on the number of cores, and so neither do the result's bits.
    """
    outputs = tuple(map(len, wanted))
    cost = partial(_cost, filter, shape, order, outputs)
    reach = [halo.cells for halo in filter.halos(len(shape))]
    # In place, a block may not read another's cells.
    cuttable = [axis for axis in order if not (in_place and reach[axis])]
    tried = [cost(outputs)]
    while tried[-1].slot_bytes > _CACHED_SLOT_BYTES:
        extents = tried[-1].extents
        halves = [halved(extents, axis) for axis in cuttable if extents[axis] > 1]
        if not halves:
            break
        options = [cost(half) for half in halves]
        tried.append(min(options, key=lambda each: _exchange_rate(tried[-1], each)))
    fitting = [each for each in tried if each.slot_bytes <= _MAX_SLOT_BYTES]
    if not fitting and in_place:
        return None, 0
    if not fitting:  # The window alone is too large. Blocks smaller than it would save nothing.
        fitting = [each for each in tried if each.slot_bytes <= 3 * tried[-1].slot_bytes]
    if len(fitting) > 1 and fitting[0] is tried[0] and worthwhile(tried[0].seconds / 2) > 1:
        fitting = fitting[1:]  # One block would leave the other cores idle.
    best = min(fitting, key=lambda each: each.seconds)
    run = _runner(filter, shape, order, wanted, reach, best)
    count = prod(map(ceil_div, outputs, best.extents))
    if best.slot_bytes <= _MAX_SLOT_BYTES:
        return Strategy(best.seconds, run), count
    return Strategy(best.seconds * _OVERSIZE_PENALTY, run, 1, _MAX_SLOTS * best.slot_bytes), count


def halved(extents: Shape, axis: int) -> Shape:
    return (*extents[:axis], ceil_div(extents[axis], 2), *extents[axis + 1 :])


def _exchange_rate(before: _Cost, after: _Cost) -> float:
    """The extra seconds for each byte of slot that smaller blocks save."""
    saved = before.slot_bytes - after.slot_bytes
    return (after.seconds - before.seconds / _UNCACHED_PENALTY) / saved if saved > 0 else inf


class _Binding(NamedTuple):
    """How one block meets its program."""

    bind: Callable[[Scratch], BlockProgram]
    shift: tuple[slice, ...]
    """Moves the inputs, so that the block lies where the program expects it."""
    target: tuple[slice, ...]
    """Its index in the output."""


def _runner(
    filter: TypedFilter, shape: Shape, order: Shape, wanted: Block, reach: list[int], cost: _Cost
) -> Callable[[Sequence[Array], Array], None]:
    outputs = tuple(map(len, wanted))
    if cost.extents == outputs and cost.seconds < _BRIEF_SECONDS:
        whole = partial(BlockProgram, filter, wanted, shape, order, cost.slot_bytes, np.matmul)
        return on_calling_thread(whole, _MAX_SLOTS * cost.slot_bytes)

    @cache
    def binder(block: Block) -> Callable[[Scratch], BlockProgram]:
        return partial(BlockProgram, filter, block, shape, order, cost.slot_bytes, blas.matmul)

    def binding_for(block: Block) -> _Binding:
        """Blocks that meet no padding along an axis share the program of the first such block."""
        like, shifts = [], []
        for some, among, far, size in zip(block, wanted, reach, shape, strict=True):
            cells = among[some.start : some.stop]
            shift = cells.start - far if far <= cells.start and cells.stop <= size - far else 0
            like.append(range(cells.start - shift, cells.stop - shift))
            shifts.append(slice(shift, None))
        return _Binding(binder(tuple(like)), tuple(shifts), slices(block))

    bindings = Grid(outputs, cost.extents, binding_for)
    threads = worthwhile(cost.seconds)
    uses_blas = any(map(is_product, filter.passes))

    def run(sources: Sequence[Array], out: Array) -> None:
        def work(binding: _Binding, scratch: Scratch) -> None:
            bind, shift, target = binding
            scratch.bound(bind).run([source[shift] for source in sources], out[target])

        run_blocks(work, bindings, threads, _MAX_SLOTS * cost.slot_bytes, uses_blas)

    return run
