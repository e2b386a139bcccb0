"""Host arrays through a GPU, in parts.

A few threads each take one part at a time through pinned buffers and a stream of their own. So the
host's copies, the uploads, the kernels and the downloads all overlap, in bounded memory.
"""

from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from gpuconv._core.algorithm import Configuration, Unsupported
from gpuconv._core.caches import cached
from gpuconv._core.constants import derived, is_constant
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cuda import algorithms, runtime
from gpuconv._cuda.runtime import Runtime
from gpuconv._cuda.runtime.pipeline import LANES, Staging, in_lanes
from gpuconv._cuda.runtime.program import Replay
from gpuconv._cuda.runtime.tensor import Tensor

from .benches import GpuBench
from .request import Request
from .selection import Selection

PART_BYTES = 16 << 20
"""About a millisecond of copying: long beside a launch, and short beside a large call."""
_FREE_SHARE = 1 / 4
"""Of the free memory, for the operands of all lanes. Packing needs room too."""
_SMALLEST_PART = 1 << 12


def part_bytes(problem: Problem) -> int:
    """The weight goes with every part, and so does a halo of its size, so parts must dwarf it."""
    window = prod(problem.shapes.weight or [axis.span for axis in problem.axes])
    return max(PART_BYTES, 32 * window * problem.sum_dtype.itemsize)


def streamed(gpu: Runtime, problem: Problem, configuration: Configuration, forced: bool) -> Run:
    """Run host operands on the current GPU.

    If that is busy, or has no room even for a small part, the CPU takes over unless it is `forced`.
    """
    run_part = partial(_run_part, gpu, configuration)
    # Parts would change the order of this one sum.
    indivisible = problem.kind == "grad_weight" and problem.precision == "reproducible"

    def on_gpu(operands: Operands[Any]) -> None:
        gpu.start()
        if indivisible:
            return run_in_parts(problem, operands, problem.nbytes, run_part)
        share = int(gpu.free_bytes() * _FREE_SHARE) // LANES
        limit = max(_SMALLEST_PART, min(part_bytes(problem), share))
        with suppress(MemoryError):
            return run_in_parts(problem, operands, limit, run_part, partial(in_lanes, gpu))
        while True:  # One part at a time, and ever smaller ones.
            try:
                return run_in_parts(problem, operands, limit, run_part)
            except MemoryError:
                if (limit := min(limit, problem.nbytes) // 2) < _SMALLEST_PART:
                    raise

    def run(operands: Operands[Any]) -> None:
        if forced:
            return on_gpu(operands)
        if runtime.optional():
            with suppress(MemoryError):
                return on_gpu(operands)
        return cpu.prepare(problem, cpu.configurations(problem)[0])(operands)

    return run


def _run_part(
    gpu: Runtime, configuration: Configuration, part: Problem, operands: Operands[Any]
) -> None:
    host = {role: array for role, array in operands._asdict().items() if array is not None}
    written, device = {part.result, "indices"} & host.keys(), {}
    with Staging(gpu) as staging:
        for role, array in host.items():
            if role in written:
                device[role] = gpu.empty_like(array)
            elif is_constant(array):
                device[role] = on_gpu_for_good(gpu, array)
            else:
                device[role] = staging.upload(array)
        tensors = {r: Tensor.like(slot, a) for slot, (r, a) in enumerate(device.items())}
        replay = _replay(gpu, gpu.current_device(), part, Operands.of(**tensors), configuration)
        replay([*device.values()])
        for role in written:
            staging.download(device[role], host[role])


def on_gpu_for_good(gpu: Runtime, constant: Any) -> Any:
    """A constant host array's one copy on the current GPU, which any stream may read."""

    def upload() -> Any:
        copy = gpu.upload(constant)
        gpu.synchronise()
        return copy

    return derived(constant, (gpu, gpu.current_device()), upload)


@cached
def _replay(
    gpu: Runtime, device: int, problem: Problem, tensors: Operands[Any], wanted: Configuration
) -> Replay:
    """A part may be beyond the algorithm that suits the whole; then it takes the best other."""
    bench = GpuBench.of(problem, gpu, tensors)
    with suppress(Unsupported):
        if bench.trusts(wanted.algorithm, check=True):
            return algorithms.record(gpu.card(), bench.job, wanted).bind(gpu)
    other = Selection(bench, Request("cuda", "auto", "")).first
    return algorithms.record(gpu.card(), bench.job, other).bind(gpu)
