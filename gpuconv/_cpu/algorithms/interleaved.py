"""A strided input gradient as one convolution, whose filters are its phases.

All phases then share one copy of `y`'s windows, and `x` is written in one pass. Where the stride
does not divide the taps, the shorter phases are filled up with zeros.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain, product
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.constants import derived
from gpuconv._core.dtypes import Array, is_whole
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.partition import INDEX_BYTES, Block, inside, phase_problem, slices
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu.results import all_finite, finish
from gpuconv._cpu.runtime.scratch import Scratch

from . import forward, gemm, layouts
from .layouts import MatrixLayout

_MAX_PHASES = 64
_MAX_WEIGHTS = 1 << 21


def _merged(problem: Problem) -> Problem:
    """Output `q` of phase `r` is cell ``q*stride + r - before % stride``.

    Counted from there, the phase with tap 0 comes first and has the most taps, and all end alike.
    """
    longest = []
    for axis in problem.axes:
        skipped = axis.before % axis.stride
        shifted = axis._replace(size=axis.size + skipped, before=axis.before - skipped)
        longest.append(shifted.phase(0))
    part = phase_problem(problem, longest)
    phases = prod(axis.stride for axis in problem.axes)
    return part.but(filters=part.filters * phases, bias=None, relu=False)


def _layout(problem: Problem, banded: bool) -> MatrixLayout | None:
    phases = prod(axis.stride for axis in problem.axes)
    dense = all(axis.dilation == 1 and axis.taps >= axis.stride for axis in problem.axes)
    exact = problem.precision == "reproducible" or is_whole(problem.dtype)
    if exact or not dense or not 1 < phases <= _MAX_PHASES:
        return None
    merged = _merged(problem)
    weights = merged.shapes.weight
    if prod(weights) > _MAX_WEIGHTS or prod(weights[2:]) > layouts.MAX_TERMS:
        return None
    found = layouts.ranked(merged, banded, problem.sum_dtype, True)
    return found[0] if found and found[0].shape[2] == merged.filters else None


def seconds(problem: Problem, banded: bool) -> float | None:
    layout = _layout(problem, banded)
    if layout is None:
        return None
    scatter = 0 if problem.channels_last else prod(problem.shapes.x) * 0.2e-9 / layout.threads
    return layout.seconds + scatter + prod(problem.shapes.weight) * 0.7e-9 + 20e-6


def _scatter(axis: Axis, outputs: range, skipped: int) -> list[tuple[int, slice, slice]]:
    """For each phase with cells here: its number, which of these outputs they are, and where."""
    found = []
    for phase in range(axis.stride):
        first = outputs.start * axis.stride + phase - skipped
        cells = range(first, first + len(outputs) * axis.stride, axis.stride)
        if real := inside(cells, axis.size):
            found.append((phase, as_slice(real), as_slice(cells[as_slice(real)])))
    return found


@cached
def _copies(axes: tuple[Axis, ...], outputs: Block, woven: bool) -> list[tuple[Any, Any]]:
    """For each phase of a block: its index in the sums, and in the planes of `x`."""
    per_axis = [
        _scatter(a, some, a.before % a.stride) for a, some in zip(axes, outputs, strict=True)
    ]
    if woven:
        last = axes[-1]
        cells = range(outputs[-1].start * last.stride, outputs[-1].stop * last.stride)
        per_axis[-1] = _scatter(last._replace(stride=1), cells, last.before % last.stride)
    pairs = []
    for steps in product(*per_axis):
        phase, source, target = zip(*steps, strict=True)
        pairs.append(((slice(None), slice(None), *phase, ..., *source), (..., *target)))
    charge(len(pairs) * INDEX_BYTES)
    return pairs


def _weave(sums: Array, at: int, scratch: Scratch) -> Array:
    """Merge the phases along axis `at` into the last axis, leaving one phase in their place."""
    phases = np.moveaxis(sums, at, 0)
    first, step = phases[0], len(phases)
    order = sorted(range(first.ndim - 1), key=lambda axis: -first.strides[axis])
    shape = (*first.shape[:-1], first.shape[-1] * step)
    rows = scratch.array("columns", shape, sums.dtype, (*order, first.ndim - 1))
    for number, phase in enumerate(phases):
        rows[..., number::step] = phase
    return np.expand_dims(rows, at)


def prepare(problem: Problem, banded: bool, separately: Callable[[], Run]) -> Run:
    """`separately` gives what runs the phases one by one, when an operand is not finite."""
    layout, merged, dtype = _layout(problem, banded), _merged(problem), problem.sum_dtype
    assert layout is not None
    strides, rank = [axis.stride for axis in problem.axes], problem.rank
    has_zeros = layout.band > 1 or any(axis.taps % axis.stride for axis in problem.axes)

    # The last axis is woven in scratch, so that `x` is written in whole rows.
    woven = not layouts.filters_inner(merged, layout) and strides[-1] > 1

    def sink(views: Operands[Any], block: Block, sums: Array, scratch: Scratch) -> None:
        sums = sums.reshape(*sums.shape[:2], *strides, -1, *sums.shape[3:])
        sums = _weave(sums, 1 + rank, scratch) if woven else sums
        bias = None if views.bias is None else views.bias[as_slice(block[1])]
        planes = views.y[slices(block[:2])]
        for source, target in _copies(problem.axes, block[3:], woven):
            finish(sums[source], bias, problem.relu, planes[target], problem.dtype)

    blocks = gemm.blocks(merged, layout, dtype, check=False)
    convolution = forward.convolution(merged, blocks, gemm.exact, sink)

    def arranged(weight: Array) -> Array:
        """The merged convolution's weight: each phase's taps, last to first, as filters."""
        groups, filters, channels = weight.shape[:3]
        counts = [axis.taps for axis in merged.axes]
        pairs = list(zip(counts, strides, strict=True))
        filled = np.zeros((groups, filters, channels, *map(prod, pairs)), dtype)
        filled[tuple(map(slice, weight.shape))] = weight
        split = filled.reshape(groups, filters, channels, *chain.from_iterable(pairs))
        taps, phases = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
        turned = np.flip(split, tuple(taps)).transpose(0, *phases, 2, *taps, 1)
        return np.moveaxis(turned.reshape(groups, merged.filters, *counts, filters), -1, 2)

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        if all_finite(weight) and (not has_zeros or all_finite(y)):
            phases = derived(weight, ("interleaved", *strides, dtype), partial(arranged, weight))
            convolution(Operands(y, x, phases, bias, None, None))
        else:
            separately()(operands)

    return run
