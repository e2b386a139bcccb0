"""Puts the simulator in the place of CuPy and NVRTC, for the length of a `with` block."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from gpuconv._api import dispatch
from gpuconv._cuda.runtime import compiler

from . import cupy, toolchain
from .cupy.kernels import DEFAULT_SHARED_BYTES
from .machine import Machine

Mutation = Callable[[dict[str, str]], dict[str, str]]


@dataclass(frozen=True)
class SourceKernel(compiler.Kernel):
    """A kernel given as text. It may include the shipped headers and `config.cuh`."""

    source: str = field(default="", repr=False)

    def files(self) -> dict[str, str]:
        # Every shipped kernel comes with the same headers.
        headers = compiler.Kernel("direct", self.constants, self.target).files()
        del headers["direct.cu"]
        return {f"{self.name}.cu": self.source, **headers}


class SimulatedGpu(Machine):
    cupy = cupy
    mutate: Mutation | None = None

    def build(self, kernel: compiler.Kernel) -> Path:
        """Takes the place of `compiler.build`."""
        files = self.mutate(kernel.files()) if self.mutate else kernel.files()
        path = toolchain.build_kernel(kernel, files, self.count)
        self.kernels[path] = kernel
        return path

    def compile(self, source: str, *, target: str | None = None, **constants: Any) -> Any:
        """The function `test_kernel` of a source text, as a `cupy.RawKernel`."""
        target = target or {"sm_90": "sm_90a"}.get(self.arch, self.arch)
        kernel = SourceKernel("test", tuple(constants.items()), target, source=source)
        return cupy.RawModule(path=str(self.build(kernel))).get_function(kernel.entry)

    def run(
        self,
        source: str,
        *arguments: Any,
        blocks: int = 1,
        threads: int = 32,
        shared_bytes: int = 0,
        **constants: Any,
    ) -> None:
        """Compile and launch `test_kernel`. Its `config.cuh` has THREADS and the `constants`."""
        function = self.compile(source, THREADS=threads, **constants)
        if shared_bytes > DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = shared_bytes
        function((blocks,), (threads,), arguments, shared_mem=shared_bytes)


def replacing(name: str, old: str, new: str, occurrence: int = 0) -> Mutation:
    """A mutation of one occurrence of `old`, counted from 0, in the kernel file `name`."""

    def mutate(files: dict[str, str]) -> dict[str, str]:
        if name not in files:  # Another kernel's source.
            return files
        parts = files[name].split(old)
        if len(parts) <= occurrence + 1:
            raise LookupError(f"{name} has only {len(parts) - 1} of {old!r}")
        before, after = parts[: occurrence + 1], parts[occurrence + 1 :]
        return {**files, name: old.join(before) + new + old.join(after)}

    return mutate


@cache
def _process_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpuconv-simulator-")


@contextmanager
def simulated_gpu(
    arch: str = "sm_90",
    *,
    devices: int = 1,
    memory: int = 16 << 30,
    count: bool = False,
    sample: int | None = None,
    mutate: Mutation | None = None,
    patience: float = 30,
) -> Iterator[SimulatedGpu]:
    """Run gpuconv's CUDA path on the CPU.

    Parameters
    ----------
    arch
        "sm_75", "sm_80", "sm_90" or "sm_120".
    devices, memory
        How many GPUs there are, and the bytes of each.
    count
        Fill in the `sites` and `counts` of each of `gpu.launches`.
    sample
        Run only this many blocks of each launch. Results are then incomplete, and nothing checks
        that device memory was written.
    mutate
        Changes each kernel's files, given by name, before they are compiled. See `replacing`.
    patience
        The seconds of processor time after which a block counts as hung.
    """
    gpu = SimulatedGpu(arch, devices, memory, count, sample, patience)
    gpu.mutate = mutate
    with ExitStack() as stack:
        # gpuconv stores the outcomes of its self-checks, which a damaged run must not pass on.
        if mutate or sample:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuconv-simulator-"))
        else:
            folder = _process_cache().name
        stack.callback(dispatch.forget)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setitem(os.environ, "GPUCONV_CACHE_DIR", folder)
        patch.setitem(sys.modules, "cupy", cupy)
        for name in "cuda", "fft", "linalg", "random":
            patch.setitem(sys.modules, f"cupy.{name}", getattr(cupy, name))
        patch.setattr(compiler, "build", gpu.build)
        patch.setattr(Machine, "active", gpu)
        dispatch.forget()
        yield gpu
