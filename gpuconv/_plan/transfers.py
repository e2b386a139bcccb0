"""Calls whose arrays are not where the work is done."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpuconv._core.algorithm import Configuration, Unsupported
from gpuconv._core.caches import cached
from gpuconv._core.problem import Operands, Problem, Run
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cuda import algorithms, selfcheck
from gpuconv._cuda.runtime.device import Runtime, is_device_array
from gpuconv._cuda.runtime.program import Replay
from gpuconv._cuda.runtime.tensor import Tensor

from .benches import GpuBench
from .host import Step
from .request import Request
from .selection import Selection

_FREE_SHARE = 4
"""Operands may take this fraction of the free memory, inverted: packing needs room too."""
_SMALLEST_PART = 1 << 12


def streamed(gpu: Runtime, problem: Problem, configuration: Configuration, forced: bool) -> Run:
    """Run host operands on the GPU, in parts if they do not fit its memory together.

    If not even a small part fits, the CPU takes over, unless the caller `forced` the GPU.
    """

    def run_part(part: Problem, operands: Operands[Any]) -> None:
        written = {part.result, "indices"}
        host = {role: array for role, array in operands._asdict().items() if array is not None}
        device = {r: (gpu.empty_like if r in written else gpu.upload)(a) for r, a in host.items()}
        tensors = {r: Tensor.like(slot, a) for slot, (r, a) in enumerate(device.items())}
        _replay(gpu, gpu.current_device(), part, Operands.of(**tensors), configuration)(
            [*device.values()]
        )
        for role in written & host.keys():
            gpu.download(device[role], host[role])

    def run(operands: Operands[Any]) -> None:
        # Parts would change the order of this one sum. The CPU gives the same bits at any size.
        indivisible = problem.kind == "grad_weight" and problem.precision == "reproducible"
        limit = max(_SMALLEST_PART, gpu.free_bytes() // _FREE_SHARE)
        while limit >= (problem.nbytes if indivisible else _SMALLEST_PART):
            try:
                return run_in_parts(problem, operands, limit, run_part)
            except gpu.out_of_memory:
                limit = min(limit, problem.nbytes) // 2
                if forced and limit < _SMALLEST_PART:
                    raise
        return cpu.prepare(problem, cpu.configurations(problem)[0])(operands)

    return run


@cached
def _replay(
    gpu: Runtime,
    device: int,
    problem: Problem,
    tensors: Operands[Any],
    configuration: Configuration,
) -> Replay:
    """A part may be beyond the algorithm that suits the whole; then it takes the best other."""
    job = algorithms.job_of(problem, tensors)
    with suppress(Unsupported):
        if selfcheck.verdict(gpu, configuration.algorithm, problem, run=True):
            return algorithms.record(gpu.card(), job, configuration).bind(gpu)
    other = Selection(GpuBench(problem, gpu, job), Request("cuda", "auto", "")).first
    return algorithms.record(gpu.card(), job, other).bind(gpu)


def moving(gpu: Runtime, index: int, to_gpu: bool, result_on_gpu: bool, run: Step) -> Step:
    """Bring arrays to the side that does the work, and results to the side that expects them."""

    def move(array: Any, on_gpu: bool) -> Any:
        if is_device_array(array) == on_gpu:
            return array
        return gpu.upload(array) if on_gpu else gpu.download(array)

    def step(arrays: Sequence[Any], out: Any) -> Any:
        with gpu.on_device(index):
            near = out
            if out is not None and is_device_array(out) != to_gpu:
                near = gpu.empty_like(out) if to_gpu else np.empty(out.shape, out.dtype)
            result = run([move(array, to_gpu) for array in arrays], near)
            values, *indices = result if isinstance(result, tuple) else (result,)
            if near is not out:
                out[...] = move(near, not to_gpu)
            values = move(values, result_on_gpu) if out is None else out
            return (values, move(indices[0], result_on_gpu)) if indices else values

    return step
