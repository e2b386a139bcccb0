"""The ``1d``, ``2d`` and ``3d`` forms of an operation, made from one definition."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def named(function: Function, name: str, rank: int | None, ranked_doc: str) -> Function:
    """Name one form of an operation. The general form keeps its own docstring."""
    function.__name__ = function.__qualname__ = name if rank is None else f"{name}{rank}d"
    if rank is not None:
        axes = f"{rank} spatial {'axis' if rank == 1 else 'axes'}"
        function.__doc__ = f"`{name}` over {axes}, with the same parameters.\n\n{ranked_doc}"
    return function
