"""`gpuconv.explain` for the named filters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from gpuconv._api.arrays import as_array
from gpuconv._api.operations import explained_by
from gpuconv._core.algorithm import Configuration
from gpuconv._core.geometry import Axis
from gpuconv._core.passes import Chain, Filter, Footprint
from gpuconv._core.problem import Operands, Problem
from gpuconv._plan.plan import Plan

from . import _devices
from ._calls import Probe

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, repr=False)
class FilterPlan(Plan):
    """Its `problem` is the one window that would span all the passes."""

    filter: Filter

    def __repr__(self) -> str:
        rows = {
            "passes": "; ".join(map(_in_words, self.filter.branches)),
            "result": f"{self.shape} {self.dtype}, precision={self.filter.precision!r}",
            "padding": list(self.padding),
            "device": self.device,
            "algorithm": f"{self.algorithm} {self.chosen.label}",
            "reason": self.reason,
        }
        return "\n".join(f"{name:<14} {value}".rstrip() for name, value in rows.items())


def _in_words(chain: Chain) -> str:
    words = (
        f"{w.op} of {len(w.runs)} runs"
        if isinstance(w, Footprint)
        else f"{w.op} of {w.taps} along {w.axis}"
        for w in chain
    )
    return ", then ".join(words) or "the input"


def explainable(function: F) -> F:
    explained_by(function, partial(_plan, function))
    return function


def _plan(function: Callable[..., Any], /, input: Any, *args: Any, **kwargs: Any) -> Plan:
    x = as_array("input", input)
    call: _devices.FilterCall = function(Probe(x.shape, x.dtype), *args, **kwargs)
    filter, call = call.parts[0], call.folded(x)
    device, why = _devices.choose_device(call, x)
    padding = tuple(_sides(filter, axis) for axis in range(x.ndim))
    axes = tuple(Axis(n, sum(p) + 1).fit(*p) for n, p in zip(x.shape, padding, strict=True))
    extremes = any(w.op in ("max", "min") for chain in filter.branches for w in chain)
    dtypes = Operands.of(x=x.dtype, y=call.dtype, weight=None if extremes else filter.sums)
    problem = Problem(
        "max_pool" if extremes else "conv", axes, 1, 1, 1, 1, dtypes, precision=filter.precision
    )
    chosen = Configuration(*_devices.method(call, x, device))
    return FilterPlan(device, x.shape, padding, why, problem, chosen, (chosen,), filter)


def _sides(filter: Filter, axis: int) -> tuple[int, int]:
    """How far any branch reads before and after a cell."""

    def reach(chain: Chain, side: int) -> int:
        return sum(window.padding[axis][side] for window in chain if axis in window.padding)

    before, after = (max(reach(chain, side) for chain in filter.branches) for side in (0, 1))
    return before, after
