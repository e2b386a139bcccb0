"""Running a `passes.Filter` on a GPU, in as few sweeps through memory as pays.

`sweeps` cuts a filter into launches. `separable` and `footprint` describe one launch of their
kernels, and `strips` holds what those two share. `fixed_point` spares slow cards their float64.
"""

from .sweeps import record

__all__ = ["record"]
