"""Functions that can be run or explained, and `explain` itself."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec
from weakref import WeakKeyDictionary

from gpuconv._plan.plan import Plan

from . import dispatch
from .dispatch import Invocation
from .ranks import named_form

P = ParamSpec("P")

_planners: WeakKeyDictionary[Callable[..., Any], Callable[..., Plan]] = WeakKeyDictionary()


def operations(
    define: Callable[Concatenate[Any, P], Invocation], *ranks: int | None
) -> list[Callable[P, Any]]:
    """As `ranks.ranked`, but each form runs what `define` returns, and can be explained."""
    define.__qualname__ = define.__name__[1:]

    def with_rank(rank: int | None) -> Callable[P, Any]:
        def form(*args: P.args, **kwargs: P.kwargs) -> Any:
            return dispatch.run(*define(rank, *args, **kwargs))

        explained_by(form, lambda *args, **kwargs: dispatch.plan(define(rank, *args, **kwargs)))
        return named_form(form, define, rank, returns=Any)

    return [with_rank(rank) for rank in ranks]


def explained_by(function: Callable[..., Any], planner: Callable[..., Plan]) -> None:
    """Let `explain` take a function. `planner` has its parameters, and computes nothing."""
    _planners[function] = planner


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Say how a call would run, without computing anything.

    Parameters
    ----------
    function : callable
        A function of `gpuconv`, `gpuconv.ndimage` or `gpuconv.signal`.
    *args, **kwargs
        Its arguments. They are checked as the call would check them.

    Returns
    -------
    Plan
        With `device`, `algorithm`, `candidates` and `shape`. It prints as a table.

    Examples
    --------
    >>> import numpy as np, gpuconv
    >>> plan = explain(gpuconv.conv2d, np.ones((6, 6)), np.ones((3, 3)), device="cpu")
    >>> plan.device, plan.shape, "direct" in plan.candidates
    ('cpu', (4, 4), True)
    """
    if not callable(function) or function not in _planners:
        raise TypeError(f"function={function!r} must be an operation such as gpuconv.conv2d")
    return _planners[function](*args, **kwargs)
