"""What a call would do, and why."""

from dataclasses import dataclass
from math import isinf

from gpuconv._core.dtypes import DType
from gpuconv._core.problem import Choice, Pairs, Problem, Shape


@dataclass(frozen=True, repr=False)
class Plan:
    """The answer of `explain`. It prints as a short table."""

    device: str
    """``"cpu"`` or ``"cuda"``."""
    algorithm: str
    shape: Shape
    padding: Pairs
    reason: str
    problem: Problem
    choices: tuple[Choice, ...]

    @property
    def candidates(self) -> tuple[str, ...]:
        """Every algorithm that can run this call on this device, the most promising first."""
        return tuple(choice.algorithm for choice in self.choices)

    @property
    def dtype(self) -> DType:
        return self.problem.dtype

    def __repr__(self) -> str:
        best = max(min(choice.seconds for choice in self.choices), 1e-12)
        costs = (
            f"{c.algorithm} ({'by name only' if isinf(c.seconds) else f'{c.seconds / best:.1f}x'})"
            for c in self.choices
        )
        mode = "" if self.problem.pooling else self.problem.padding_mode
        rows = {
            "operation": f"{self.problem.kind}, precision={self.problem.precision!r}",
            "result": f"{self.shape} {self.dtype}",
            "padding": f"{list(self.padding)} {mode}",
            "work": f"{self.problem.flops:,} FLOPs, {self.problem.nbytes:,} bytes",
            "device": self.device,
            "algorithm": self.algorithm,
            "modelled cost": ", ".join(costs),
            "reason": self.reason,
        }
        return "\n".join(f"{name:<14} {value}".rstrip() for name, value in rows.items())
