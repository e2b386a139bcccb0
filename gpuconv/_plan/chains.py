"""A chain of passes on a GPU, for arrays that are there and for arrays that are not."""

from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

from gpuconv._core import caches
from gpuconv._core.algorithm import Unsupported
from gpuconv._core.chain.arithmetic import TypedFilter
from gpuconv._core.dtypes import Array
from gpuconv._core.overlap import overlaps
from gpuconv._core.partition import Block, box, cube_shape, cut, relative, slices
from gpuconv._core.passes import FilterStep, Halo
from gpuconv._core.patches import wrapped
from gpuconv._core.problem import Shape
from gpuconv._cuda import chain
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.device import Runtime
from gpuconv._cuda.runtime.program import INT32, Program, Replay
from gpuconv._cuda.runtime.tensor import Tensor

Fill = Callable[[Any, Any], None]
"""Takes an input and an output of the same shape."""

_FREE_SHARE = 1 / 2
"""Of the free memory, for a block's arrays. Scratch needs room too."""
_MAX_OVERHEAD = 8
"""With its halo, a block may be so many times as large."""


def program(card: Card, filter: TypedFilter, x: Tensor, out: Tensor) -> Program | None:
    """The launches for these arrays, or None if the kernels cannot run the filter.

    Its slots hold `x`, `out` and, if the filter is checked, the flag of a misfit.
    """
    if any(n % each.dtype.itemsize for each in (x, out) for n in (each.skew, *each.strides)):
        return None
    recorded = Program(card)
    misfit = Tensor.dense(2, (1,), INT32) if filter.checked else None
    try:
        chain.record(recorded, filter, x, out, misfit)
    except Unsupported:
        return None
    return recorded


def resident(gpu: Runtime, filter: TypedFilter, otherwise: Fill) -> FilterStep:
    """For arrays on the current GPU. It waits only for a checked result.

    `otherwise` runs what the kernels cannot, and raises the error of such a result.
    """
    checked, cupy = filter.checked, gpu.cupy
    replays: dict[Any, Replay | None] = {}

    def replay_for(x: Any, out: Any) -> Replay | None:
        skews = x.data.ptr % x.itemsize, out.data.ptr % out.itemsize
        key = gpu.current_device(), x.shape, x.strides, out.strides, skews
        if key not in replays:
            found = program(gpu.card(), filter, Tensor.like(0, x), Tensor.like(1, out))
            caches.charge(caches.ENTRY_BYTES * (1 + (len(found.steps) if found else 0)))
            replays[key] = found.bind(gpu) if found else None
        return replays[key]

    def step(x: Any, out: Any, fresh: bool) -> None:
        if not fresh and (checked or overlaps(x, out)):
            step(x, result := gpu.empty_like(out), True)
            out[...] = result
        elif (replay := replay_for(x, out)) is None:
            otherwise(x, out)
        elif not checked:
            replay((x, out))
        else:
            replay((x, out, misfit := cupy.zeros(1, INT32)))
            if misfit.item():
                otherwise(x, out)

    return step


def in_blocks(gpu: Runtime, filter: TypedFilter, fill: Fill, x: Array, out: Array) -> None:
    """Filter a host array that is too large for the card. `out` must not overlap `x`.

    Each block is uploaded with its halo, and goes through `fill` whole. Results in a halo are wrong
    and dropped, so an `OverflowError` is not the last word. `MemoryError` says that no block fits.
    """
    halos = filter.halos(x.ndim)

    def nbytes(block: Shape) -> int:
        middle = (range(h.cells, h.cells + n) for n, h in zip(block, halos, strict=True))
        cells = map(len, map(Halo.around, halos, middle, x.shape))
        return prod(cells) * (x.itemsize + out.itemsize)

    def run(kept: Block) -> None:
        held = tuple(map(Halo.around, halos, kept, x.shape))
        cells = gpu.upload(wrapped(x, held))
        fill(cells, result := gpu.cupy.empty_like(cells, filter.dtype))
        gpu.download(result[slices(relative(kept, held))], out[slices(kept)])

    limit = int(gpu.free_bytes() * _FREE_SHARE)
    while True:
        block = cube_shape(x.shape, nbytes, limit, 0)
        if nbytes(block) > min(limit, _MAX_OVERHEAD * prod(block) * (x.itemsize + out.itemsize)):
            raise MemoryError("the GPU has no room for even a block of this filter; use the CPU")
        with suppress(MemoryError):
            for kept in cut(box(x.shape), block):
                run(kept)
            return
        limit = nbytes(block) // 2
