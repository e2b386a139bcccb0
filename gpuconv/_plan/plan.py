"""What a call would do, and why."""

from dataclasses import dataclass

from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import DType
from gpuconv._core.problem import Pairs, Problem, Shape
from gpuconv._cuda.selfcheck import UNPROVEN


@dataclass(frozen=True, repr=False)
class Plan:
    """The answer of `explain`. It prints as a short table."""

    device: str
    """``"cpu"`` or ``"cuda"``."""
    shape: Shape
    padding: Pairs
    reason: str
    problem: Problem
    chosen: Configuration
    choices: tuple[Configuration, ...]

    @property
    def algorithm(self) -> str:
        return self.chosen.algorithm

    @property
    def configuration(self) -> str:
        """The algorithm with its tiles or stages, as a name that ``algorithm=`` takes."""
        return self.chosen.name

    @property
    def configurations(self) -> tuple[str, ...]:
        """The names of those that were considered, the most promising first."""
        return tuple(choice.name for choice in self.choices)

    @property
    def candidates(self) -> tuple[str, ...]:
        """Every algorithm that can run this call on this device, the most promising first."""
        return tuple(dict.fromkeys(choice.algorithm for choice in self.choices))

    @property
    def dtype(self) -> DType:
        return self.problem.dtype

    def __repr__(self) -> str:
        cheapest = {one.algorithm: one.seconds for one in reversed(self.choices)}
        best = max(self.choices[0].seconds, 1e-12)
        ratios = {name: f"{cheapest[name] / best:.1f}x" for name in self.candidates}
        ratios |= {name: "tuned or by name only" for name in UNPROVEN if name in ratios}
        absent = self.problem.pooling and not self.problem.maps_padding
        mode = "" if absent else self.problem.padding_mode
        rows = {
            "operation": f"{self.problem.kind}, precision={self.problem.precision!r}",
            "result": f"{self.shape} {self.dtype}",
            "padding": f"{list(self.padding)} {mode}",
            "work": f"{self.problem.flops:,} FLOPs, {self.problem.nbytes:,} bytes",
            "device": self.device,
            "algorithm": f"{self.algorithm} {self.chosen.label}",
            "modelled cost": ", ".join(f"{name} ({ratio})" for name, ratio in ratios.items()),
            "reason": self.reason,
        }
        return "\n".join(f"{name:<14} {value}".rstrip() for name, value in rows.items())
