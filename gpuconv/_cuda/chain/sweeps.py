"""Cutting a filter into launches, each of which is one sweep through memory."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from gpuconv._core.algorithm import Unsupported, require
from gpuconv._core.chain.arithmetic import Branch, TypedFilter
from gpuconv._core.dtypes import DType, is_whole
from gpuconv._core.passes import RATIO_TAPS, Footprint
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import footprint, separable, strips
from .strips import Ending, Sweep
from .vocabulary import Rounding, with_slack

_Route = tuple[tuple[Sweep, DType], ...]
"""The sweeps of one branch, each with the dtype of its result."""


def record(
    program: Program, filter: TypedFilter, x: Tensor, out: Tensor, misfit: Tensor | None
) -> None:
    """Record the launches that fill `out`, which does not overlap `x`, or raise `Unsupported`.

    If the filter is `checked`, they set the int32 `misfit` when a result is beyond its dtype.
    """
    require(not filter.needs_python_ints)
    branches, ending = filter.branches, _ending(filter, misfit)
    untouched = [number for number, branch in enumerate(branches) if not branch.passes]
    if len(branches) == 2 and len(untouched) == 1 and filter.combine == "sum":
        # As in a top-hat. The last sweep reads the input's cell when it stores.
        own, other = untouched[0], 1 - untouched[0]
        signs, branches = ending.signs, (branches[other],)
        ending = ending._replace(signs=(signs[other],), prior=x, prior_sign=signs[own])

    routes = [_route(program.card, filter, branch, x, out) for branch in branches]
    if len(branches) > 1:
        with suppress(Unsupported):
            together = separable.sweep(program.card, filter, branches, x, out)
            if together.clocks < sum(map(_clocks, routes)):
                return strips.launch(program, filter, together, x, out, ending)
    _record_in_turn(program, filter, routes, x, out, ending)


def _ending(filter: TypedFilter, misfit: Tensor | None) -> Ending:
    """The ending of a launch that has all the branches."""
    rounding = Rounding(truncate=is_whole(filter.dtype) and not filter.combined.whole)
    if rounding.truncate and filter.combine == "ratio":
        rounding = with_slack(RATIO_TAPS, filter.combined)
    alone = len(filter.branches) == 1 and filter.combine == "sum"
    total = None if alone else strips.register_dtype([filter.combined.dtype])
    signs = (1, 1) if filter.combine == "ratio" else filter.signs
    return Ending(signs, filter.combine, total, rounding=rounding, misfit=misfit)


def _clocks(route: _Route) -> float:
    return sum(sweep.clocks for sweep, _ in route)


def _route(card: Card, filter: TypedFilter, branch: Branch, x: Tensor, out: Tensor) -> _Route:
    """The cheapest way to cut a branch between its passes."""
    steps = branch.passes

    def sweep(start: int, stop: int) -> _Route:
        part = branch._replace(passes=steps[start:stop])
        if start:
            part = Branch(steps[start - 1].result, part.passes)
        if len(part.passes) == 1 and isinstance(part.passes[0].window, Footprint):
            return ((footprint.sweep(card, part, x, out), part.result.dtype),)
        return ((separable.sweep(card, filter, [part], x, out), part.result.dtype),)

    @cache
    def rest(start: int) -> _Route:
        routes = []
        for stop in range(start + 1, len(steps) + 1):
            with suppress(Unsupported):
                routes.append(sweep(start, stop) + (rest(stop) if stop < len(steps) else ()))
        require(routes)
        return min(routes, key=_clocks)

    return rest(0) if steps else sweep(0, 0)


def _record_in_turn(
    program: Program,
    filter: TypedFilter,
    routes: Sequence[_Route],
    x: Tensor,
    out: Tensor,
    ending: Ending,
) -> None:
    """One branch after another. The last sweep of each joins its term to the total so far."""
    order = memory_order(out)
    spares: list[Tensor] = []

    def scratch(dtype: DType, *live: Tensor | None) -> Tensor:
        for tensor in spares:
            if tensor.dtype == dtype and tensor not in live:
                return tensor
        stored = program.empty(tuple(out.shape[axis] for axis in order), dtype)
        spares.append(stored.transpose(*map(order.index, range(len(order)))))
        return spares[-1]

    prior, prior_sign = ending.prior, ending.prior_sign
    for number, (*earlier, (last, _)) in enumerate(routes):
        source = x
        for sweep, dtype in earlier:
            result = scratch(dtype, source, prior)
            strips.launch(program, filter, sweep, source, result, Ending())
            source = result
        own = ending._replace(signs=(ending.signs[number],), prior=prior, prior_sign=prior_sign)
        result = out
        if number < len(routes) - 1:
            join = "squares" if own.join == "magnitude" else own.join
            own = own._replace(join=join, rounding=Rounding(), misfit=None)
            result = scratch(filter.combined.dtype, source, prior)
        strips.launch(program, filter, last, source, result, own)
        prior, prior_sign = result, 1
