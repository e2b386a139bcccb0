"""Running a `passes.Filter` on the CPU, a cache-sized block at a time."""

from .sweeps import Plan, plan, plan_in_place

__all__ = ["Plan", "plan", "plan_in_place"]
