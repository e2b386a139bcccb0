"""A problem on a device, as the selector sees it."""

from dataclasses import dataclass
from typing import ClassVar

from gpuconv._core.algorithm import Configuration
from gpuconv._core.problem import Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms, selfcheck
from gpuconv._cuda.runtime import Runtime


@dataclass(frozen=True)
class CpuBench:
    problem: Problem
    device: ClassVar[str] = "cpu"

    def configurations(self, thorough: bool) -> list[Configuration]:
        return cpu.configurations(self.problem, thorough)

    def trusts(self, algorithm: str, check: bool) -> bool | None:
        return True


@dataclass(frozen=True)
class GpuBench:
    """On the current device."""

    problem: Problem
    gpu: Runtime
    job: algorithms.Job
    device: ClassVar[str] = "cuda"

    def configurations(self, thorough: bool) -> list[Configuration]:
        return algorithms.configurations(self.gpu.card(), self.job, thorough)

    def trusts(self, algorithm: str, check: bool) -> bool | None:
        """None if nobody knows yet."""
        return selfcheck.verdict(self.gpu, algorithm, self.problem, check)


Bench = CpuBench | GpuBench
