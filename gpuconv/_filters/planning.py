"""`gpuconv.explain` for the stand-ins, which stop at the first sums that they would compute."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from gpuconv._api.convolution import conv1d
from gpuconv._api.operations import explain, explained_by
from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import DType
from gpuconv._plan.plan import Plan

F = TypeVar("F", bound=Callable[..., Any])

_explaining = ContextVar("explaining", default=False)
explaining = _explaining.get


@dataclass(frozen=True, repr=False)
class _StandInPlan(Plan):
    result_dtype: DType
    """SciPy's, which need not be that of the sums."""

    @property
    def dtype(self) -> DType:
        return self.result_dtype


class _Stopped(Exception):
    """Its argument is the plan."""


def _about(plan: Plan, out: Any, instead: str = "", why: str = "") -> Plan:
    fields = vars(plan) | {"shape": out.shape, "result_dtype": out.dtype}
    if instead:
        own = Configuration(instead)
        fields |= {"chosen": own, "choices": (own,), "reason": f"{instead}: {why}"}
    return _StandInPlan(**fields)


def stop(plan: Plan, out: Any, instead: str = "", why: str = "") -> NoReturn:
    """Answer `explain` with the core's plan for `out`, or name what runs `instead` of the core."""
    raise _Stopped(_about(plan, out, instead, why))


def explainable(function: F) -> F:
    """Let `explain` take a stand-in that calls `stop`, if it is `explaining`, before any sums."""

    def planner(*args: Any, **kwargs: Any) -> Plan:
        token = _explaining.set(True)
        try:
            result = function(*args, **kwargs)
        except _Stopped as stopped:
            plan: Plan = stopped.args[0]
            return plan
        finally:
            _explaining.reset(token)
        nothing = explain(conv1d, np.empty((0, 1)), np.ones(1))
        return _about(nothing, result, "none", "there is nothing to sum")

    explained_by(function, planner)
    return function
