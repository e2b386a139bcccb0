"""Rearranging the spatial axes, because every algorithm is quickest along a long last one."""

from collections.abc import Iterator
from typing import Any

from gpuconv._core.algorithm import Algorithm, Offer
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Problem, Run, Shape

_SHORT = 16
"""Outputs along a last axis, under which another order is worth costing."""
_TURNING_COST = 1.3
"""What the strided copies add that the model does not see (an estimate)."""


def _is_unit(axis: Axis) -> bool:
    return axis.size == axis.taps == axis.out == 1 and not axis.padded


def without_unit_axes(problem: Problem) -> Shape:
    """The axes to keep. Dropping the others changes no bit and no index."""
    kept = (n for n, axis in enumerate(problem.axes) if problem.irregular or not _is_unit(axis))
    return tuple(kept) or (0,)


def with_axes(problem: Problem, numbers: Shape) -> Problem:
    return problem.but(axes=tuple(problem.axes[number] for number in numbers))


def on_axes(run: Run, rank: int, numbers: Shape) -> Run:
    """Turn what runs `with_axes` into what runs the problem itself."""
    dropped = [number for number in range(rank) if number not in numbers]
    order = (0, 1, 2, *(3 + number for number in (*numbers, *dropped)))
    index = (..., *[0] * len(dropped))

    def view(array: Any) -> Any:
        return array.transpose(order)[index] if array.ndim > 2 else array

    return lambda operands: run(operands.map(view))


def _longest_last(problem: Problem) -> Shape | None:
    """Another order to try, if the last axis is short. It changes the order of the terms."""
    lengths = [max(axis.out, axis.taps) for axis in problem.axes]
    if lengths[-1] >= _SHORT or max(lengths) < _SHORT or problem.precision == "reproducible":
        return None
    last = max(number for number, length in enumerate(lengths) if length >= _SHORT)
    # The first axis stays first, where a band can lie along it.
    return (*range(last), *range(last + 1, problem.rank), last)


def or_turned(algorithm: Algorithm[Problem, Run]) -> Algorithm[Problem, Run]:
    """Add the offers for a problem whose long axis has been moved to the end."""

    def offers(problem: Problem, thorough: bool) -> Iterator[Offer]:
        for offer in algorithm.offers(problem, thorough):
            yield offer._replace(variant=(None, offer.variant))
        if order := _longest_last(problem):
            for seconds, label, variant in algorithm.offers(with_axes(problem, order), thorough):
                label = ",".join(filter(None, (label, "turned")))
                yield Offer(seconds * _TURNING_COST, label, (order, variant))

    def build(problem: Problem, choice: Any) -> Run:
        order, variant = choice
        if order is None:
            return algorithm.build(problem, variant)
        return on_axes(algorithm.build(with_axes(problem, order), variant), problem.rank, order)

    return Algorithm(offers, build)
