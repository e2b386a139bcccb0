"""The input gradient as stride-1 convolutions, one for each combination of `Axis.phases`."""

from collections.abc import Callable
from functools import cache
from itertools import product
from math import gcd, prod
from typing import Any

from gpuconv._core.caches import ENTRY_BYTES, cached, charge
from gpuconv._core.dtypes import is_whole
from gpuconv._core.geometry import Axis, Phase
from gpuconv._core.partition import phase_problem, trailing
from gpuconv._core.problem import Operands, Prepare, Problem, Run
from gpuconv._core.summation import needs_runs
from gpuconv._cpu import costs
from gpuconv._cpu.results import all_finite, fill_with_bias

from . import direct, fourier

_TRANSFORMS = 4
"""The most convolutions that `fourier` takes for a weight that is not finite."""


@cached
def _largest_phase(axis: Axis) -> tuple[Phase | None, int]:
    """The phase with the most taps, and how many there are. Listing thousands would take long."""
    if axis.stride <= axis.size:
        # Then each has cells, and none has more taps than the first tap's.
        count = min(axis.taps, axis.stride // gcd(axis.stride, axis.dilation))
        return axis.phase(-axis.before % axis.stride), count
    phases = axis.phases()
    return max(phases, key=lambda phase: len(phase.taps), default=None), len(phases)


def seconds(problem: Problem, model: Callable[[Problem], float | None]) -> float | None:
    """The time of all phases, from a model of the one with the most taps."""
    largest, counts = zip(*map(_largest_phase, problem.axes), strict=True)
    if None in largest:  # No window reaches any cell.
        return costs.memory(problem.nbytes)
    part = phase_problem(problem, largest)
    one, count = model(part), prod(counts)
    if one is None:
        return None
    passes = (count + problem.taps / part.taps) / 2
    strided = problem.axes[-1].stride > 1 and not problem.channels_last
    return one * passes + prod(problem.shapes.x) * (0.2e-9 * strided + 0.03e-9 * (count - 1))


def _with_absent_padding(part: Problem) -> Run:
    by_transforms = fourier.seconds(part)
    if by_transforms is not None and _TRANSFORMS * by_transforms < direct.seconds(part):
        return fourier.convolution(part, absent_padding=True)
    return direct.convolution(part, absent_padding=True)


def input_gradient(problem: Problem, convolution: Prepare) -> Run:
    """Run each phase with `convolution`. The problem's padding mode is ``"zeros"``."""
    per_axis = [axis.phases() for axis in problem.axes]
    reached = prod(sum(len(phase.cells) for phase in phases) for phases in per_axis)
    gaps = reached < prod(problem.shapes.x[3:])
    padded = any(phase.axis.padded for phases in per_axis for phase in phases)
    check = padded and not is_whole(problem.dtypes.weight)
    prepared = cache(convolution)
    masked = cache(_with_absent_padding)
    steps = []
    for phases in product(*per_axis):
        part = phase_problem(problem, phases)
        cells, taps = trailing(p.cells for p in phases), trailing(p.taps for p in phases)
        steps.append((part, prepared(part), cells, taps))

    charge(len(steps) * ENTRY_BYTES)
    # A phase would count its zeros towards a run, even if the terms that land are few.
    long = any(needs_runs(part) for part, *_ in steps)
    counted = padded and problem.precision == "reproducible" and long

    def run(operands: Operands[Any]) -> None:
        x, y, weight, bias = operands[:4]
        if gaps:
            fill_with_bias(problem, x, bias)
        # Zeros can stand in for absent cells under any weight but NaN and Inf, unless the
        # terms are counted.
        zeros_will_do = not counted and (not check or all_finite(weight))
        weight = weight.swapaxes(1, 2)
        for part, step, cells, taps in steps:
            views = Operands(y, x[cells], weight[taps], bias, None, None)
            (step if zeros_will_do else masked(part))(views)

    return run
