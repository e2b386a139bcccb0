"""A problem on a device, as the selector sees it: what can run it, and how to try that out."""

import platform
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.runtime.threads import CORES
from gpuconv._cuda import algorithms, selfcheck
from gpuconv._cuda.runtime import Runtime, compiler
from gpuconv._cuda.runtime.tensor import Tensor

_PERIOD = 65_537
"""Seeded data repeats after this many cells. It is prime, so that no two rows or planes agree."""


def seeded(problem: Problem, cells: int, dtype: DType, seed: int) -> Array:
    """Whole numbers so small that their sums are exact in any order."""
    lowest = 0 if dtype.kind in "bu" or problem.omit_nan else -2  # Rescaling allows no negative.
    parts = np.random.default_rng(seed).integers(lowest, 3, (2, _PERIOD))
    return np.resize(
        (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype), cells
    )


def _blank(dtype: DType) -> float:
    """What a result starts as, so that a cell that is never written shows."""
    return 99 if is_whole(dtype) else np.nan


class Rig(NamedTuple):
    """Seeded operands, on which configurations are run side by side."""

    build: Callable[[Iterable[Configuration]], list[Callable[[], None]]]
    """Makes a function that runs each configuration."""
    results: Callable[[Callable[[], None]], list[Array]]
    """Runs one on blank results, and returns those as flat host arrays."""
    elapsed: Callable[[Callable[[], None]], float]
    """Runs one, and returns its seconds."""


@dataclass(frozen=True)
class CpuBench:
    problem: Problem
    device: ClassVar[str] = "cpu"

    def configurations(self, thorough: bool) -> list[Configuration]:
        return cpu.configurations(self.problem, thorough)

    def trusts(self, algorithm: str, check: bool) -> bool | None:
        return True

    def machine(self) -> object:
        """All that timings depend on, apart from the problem."""
        return platform.node(), platform.machine(), CORES, np.__version__

    def can_time(self) -> bool:
        return True

    def for_problem(self, problem: Problem) -> "CpuBench":
        return CpuBench(problem)

    def rig(self) -> Rig:
        problem, arrays = self.problem, {}
        for role, shape, dtype in zip(
            Operands._fields, problem.shapes, problem.dtypes, strict=True
        ):
            if shape is not None:
                last = problem.channels_last and role not in ("weight", "bias")
                arrays[role] = empty_planes(np, shape, dtype, last)
                arrays[role][...] = seeded(problem, prod(shape), dtype, len(arrays)).reshape(shape)
        written = [arrays[role] for role in (problem.result, "indices") if role in arrays]

        def results(run: Callable[[], None]) -> list[Array]:
            for array in written:
                array.fill(_blank(array.dtype))
            run()
            return [array.flatten("K") for array in written]

        def elapsed(run: Callable[[], None]) -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        operands = Operands.of(**arrays)
        return Rig(
            lambda some: [partial(cpu.prepare(problem, one), operands) for one in some],
            results,
            elapsed,
        )


@dataclass(frozen=True)
class GpuBench:
    """On the current device."""

    problem: Problem
    gpu: Runtime
    job: algorithms.Job
    slots: tuple[Tensor, ...]
    written: tuple[int, ...]
    """The slots of the result and any indices."""
    device: ClassVar[str] = "cuda"

    @classmethod
    def of(cls, problem: Problem, gpu: Runtime, tensors: Operands[Any] | None = None) -> "GpuBench":
        """For a problem and nothing else, on dense operands by default."""
        tensors = algorithms.dense_tensors(problem) if tensors is None else tensors
        results = filter(None, (getattr(tensors, problem.result), tensors.indices))
        slots, written = tuple(filter(None, tensors)), tuple(tensor.slot for tensor in results)
        return cls(problem, gpu, algorithms.job_of(problem, tensors), slots, written)

    def configurations(self, thorough: bool) -> list[Configuration]:
        return algorithms.configurations(self.gpu.card(), self.job, thorough)

    def trusts(self, algorithm: str, check: bool) -> bool | None:
        """Whether it passes its self-check on this GPU. None if that has not been run."""
        return selfcheck.verdict(self.gpu, algorithm, self.problem, check)

    def machine(self) -> object:
        return self.gpu.card(), self.gpu.driver_version(), compiler.fingerprint()

    def can_time(self) -> bool:
        return not self.gpu.capturing()

    def for_problem(self, problem: Problem) -> "GpuBench":
        return GpuBench.of(problem, self.gpu)

    def rig(self) -> Rig:
        """Its operands have the strides and the alignment of the call's own."""
        gpu, cupy, memory, arrays = self.gpu, self.gpu.cupy, [], []
        for tensor in self.slots:
            # The offset in a new buffer at which the tensor has its own address modulo 16.
            start = (tensor.skew + tensor.extent.start) % 16 - tensor.extent.start
            cells = (start + tensor.extent.stop) // tensor.dtype.itemsize + 1
            memory.append(gpu.upload(seeded(self.problem, cells, tensor.dtype, tensor.slot)))
            pointer = memory[-1].data + start
            arrays.append(cupy.ndarray(tensor.shape, tensor.dtype, pointer, tensor.strides))

        def build(some: Iterable[Configuration]) -> list[Callable[[], None]]:
            programs = [algorithms.record(gpu.card(), self.job, one) for one in some]
            kernels = {launch.kernel for program in programs for launch in program.launches}
            with ThreadPoolExecutor(CORES) as pool:  # NVRTC releases the GIL.
                list(pool.map(compiler.build, kernels))
            return [partial(program.bind(gpu), arrays) for program in programs]

        def results(run: Callable[[], None]) -> list[Array]:
            written = [memory[slot] for slot in self.written]
            for flat in written:
                flat.set(np.full(flat.shape, _blank(flat.dtype), flat.dtype))
            run()
            return [gpu.download(flat) for flat in written]

        def elapsed(run: Callable[[], None]) -> float:
            start, stop = cupy.cuda.Event(), cupy.cuda.Event()
            run()  # While this one runs, the host gets ahead with the next.
            start.record()
            run()
            stop.record()
            stop.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, stop)) / 1e3

        return Rig(build, results, elapsed)


Bench = CpuBench | GpuBench
