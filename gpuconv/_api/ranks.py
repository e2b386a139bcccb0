"""The general, ``1d``, ``2d`` and ``3d`` forms of an operation, made from one definition."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def ranked(function: Callable[Concatenate[Any, P], R], *ranks: int | None) -> list[Callable[P, R]]:
    """Public forms of a private function whose first parameter is the number of spatial axes."""
    function.__qualname__ = function.__name__[1:]  # For errors about its arguments.

    def with_rank(rank: int | None) -> Callable[P, R]:
        def form(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(rank, *args, **kwargs)

        return named_form(form, function, rank)

    return [with_rank(rank) for rank in ranks]


def named_form(
    form: Callable[P, R], private: Callable[..., Any], rank: int | None, returns: Any = None
) -> Callable[P, R]:
    """Give one form its name, and the docstring and parameters of its definition."""
    signature = inspect.signature(private)
    form.__name__ = form.__qualname__ = private.__name__[1:] + (f"{rank}d" if rank else "")
    # Its own code object, since `torch.compile` keeps only a few compilations for each.
    form.__code__ = form.__code__.replace(co_name=form.__name__)
    form.__module__, form.__doc__ = private.__module__, private.__doc__
    vars(form)["__signature__"] = signature.replace(
        parameters=list(signature.parameters.values())[1:],
        return_annotation=returns or signature.return_annotation,
    )
    return form
