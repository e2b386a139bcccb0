"""One budget in bytes for all that is remembered about past calls.

Whatever keeps memory says how much with `charge`. Once the budget is spent, every cache is emptied
at once. That needs no bookkeeping on a hit, and costs only some planning.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar, cast

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

BUDGET_BYTES = 48 << 20
ENTRY_BYTES = 2 << 10
"""What to charge for a few small Python objects."""

_clearers: list[Callable[[], object]] = []
_spent = 0


def register(clear: Callable[[], object]) -> None:
    """Have a cache of another kind emptied with the rest."""
    _clearers.append(clear)


def clear() -> None:
    global _spent
    _spent = 0
    for empty in _clearers:
        empty()


def charge(nbytes: int) -> None:
    """Note that a cache, or a plan in one, is about to keep this much more."""
    global _spent
    if _spent + nbytes > BUDGET_BYTES:
        clear()
    _spent += nbytes


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """`functools.cache` within the budget. A result that is an array is charged in full."""

    @wraps(function)
    def compute(*args: P.args, **kwargs: P.kwargs) -> R:
        result = function(*args, **kwargs)
        charge(ENTRY_BYTES + (result.nbytes if isinstance(result, np.ndarray) else 0))
        return result

    remembered = cache(compute)
    register(remembered.cache_clear)
    return cast("Callable[P, R]", remembered)
