"""One algorithm for a layer at every size, so that "auto" compiles few kernels for it.

On small images several algorithms are within a launch or two of one another, and taking each in
turn would cost a second of compiling to save microseconds.
"""

from gpuconv._core.algorithm import Configuration
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Problem

UNPROVEN = ("wgmma",)
"""A missing fence would corrupt results silently, so "auto" leaves these alone until they have
passed the tests and compute-sanitizer on a real card. Tuning checks them on each shape."""

_AREA, _SAMPLES = 12000, 64
"""Outputs of the size at which a layer's favourite is chosen."""
_FACTOR, _SECONDS = 1.5, 12e-6
"""How far the favourite may fall behind the cheapest before it gives way."""


def typical(problem: Problem) -> Problem | None:
    """The same layer at a usual size, if it mixes enough channels to have several candidates."""
    if problem.pooling or problem.empty or problem.channels * problem.filters < 4:
        return None
    out = round(_AREA ** (1 / problem.rank))
    axes = (
        Axis(out * axis.stride, axis.taps, axis.stride, axis.dilation, axis.span // 2, out)
        for axis in problem.axes
    )
    return problem.but(axes=tuple(axes), batch=_SAMPLES)


def promoted(found: list[Configuration], favourite: str) -> list[Configuration]:
    """The configurations, cheapest first, with the favourite's best in front if it is close."""
    own = next((one for one in found if one.on_menu and one.algorithm == favourite), None)
    rivals = [one.seconds for one in found if one.on_menu and one.algorithm not in UNPROVEN]
    if own is None or own.seconds > _FACTOR * min(rivals) + _SECONDS:
        return found
    return [own, *(one for one in found if one is not own)]
