"""Running a call on NumPy arrays: views, the result's memory, and overlap with `out`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.call import Call, merged_stride
from gpuconv._core.dtypes import Array
from gpuconv._core.overlap import overlaps
from gpuconv._core.partition import Region, restrict
from gpuconv._core.problem import Operands, Problem, Run

Step = Callable[[Sequence[Any], Any], Any]
"""Takes a call's arrays and `out`, and returns what the public function returns."""

_COPY_BYTES = 16 << 20
"""The most that is copied at a time to merge batch axes."""


def host_step(
    call: Call, arrays: Sequence[Array], out: Any, prepare: Callable[[Problem], Run]
) -> Step:
    """Do all that depends only on shapes and strides, and return the rest as a function."""
    allocate, dtypes = call.allocate, call.result_dtypes
    examples = [*arrays, *([] if out is None else [out])]
    fill = _filler(call, examples, prepare) if prod(call.shape) else lambda _: None

    def step(arrays: Sequence[Array], out: Array | None) -> Any:
        if out is None:
            results = [allocate(np.empty, dtype) for dtype in dtypes]
            fill([*arrays, *results])
        else:
            results = [out, *[allocate(np.empty, dtype) for dtype in dtypes[1:]]]
            fill([*(_apart(array, out) for array in arrays), *results])
        return results[0] if len(results) == 1 else tuple(results)

    return step


def _apart(array: Array, out: Array) -> Array:
    """An input that writing to `out` cannot change."""
    return array.copy(order="K") if overlaps(array, out) else array


def _filler(
    call: Call, examples: Sequence[Array], prepare: Callable[[Problem], Run]
) -> Callable[[Sequence[Array]], None]:
    """A function of the arrays and results that arranges them as operands and runs the problem."""
    views = call.views([array.shape for array in examples[: len(call.roles)]])
    batch = call.batch_axes()
    # Batch axes that do not merge into one make `reshape` copy.
    scattered = call.problem.result != "weight" and any(
        view.role not in ("weight", "bias")
        and merged_stride(array.shape[:batch], array.strides[:batch]) is None
        for view, array in zip(views, examples, strict=False)
    )
    if scattered and call.problem.nbytes > _COPY_BYTES:
        return lambda arrays: _fill_halves(call, arrays, prepare)
    run = prepare(call.problem)
    recipes = [(Operands._fields.index(view.role), *view[1:]) for view in views]
    groups = call.problem.groups

    def fill(arrays: Sequence[Array]) -> None:
        slots: list[Any] = [None] * len(Operands._fields)
        for (slot, order, shape, shared), array in zip(recipes, arrays, strict=True):
            view = (array if order is None else array.transpose(order)).reshape(shape)
            slots[slot] = np.broadcast_to(view, (groups, *shape[1:])) if shared else view
        run(Operands(*slots))
        if scattered:  # Then `reshape` may have copied `out`.
            slot, order, _, _ = recipes[len(call.roles)]
            out = arrays[len(call.roles)]
            target = out if order is None else out.transpose(order)
            target[...] = slots[slot].reshape(target.shape)

    return fill


def _fill_halves(call: Call, arrays: Sequence[Array], prepare: Callable[[Problem], Run]) -> None:
    """Halve the outermost batch axis, until the batch axes merge or a copy is small."""
    axis, size = next(pair for pair in enumerate(call.shape) if pair[1] > 1)
    for half in (range(size // 2), range(size // 2, size)):
        index = (*[slice(None)] * axis, slice(half.start, half.stop))
        roles = (*call.roles, "result", "indices")
        parts = [
            array if role in ("weight", "bias") else array[index]
            for role, array in zip(roles, arrays, strict=False)
        ]
        samples = range(call.problem.batch // size * len(half))
        problem, _ = restrict(call.problem, Operands.of(), Region(samples))
        part = replace(call, problem=problem, shape=parts[-1].shape)
        _filler(part, parts, prepare)(parts)
