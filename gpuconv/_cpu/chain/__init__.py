"""Running a `passes.Filter` on the CPU, a cache-sized block at a time."""

from .strategies import strategy, strategy_in_place
from .sweeps import Strategy

__all__ = ["Strategy", "strategy", "strategy_in_place"]
