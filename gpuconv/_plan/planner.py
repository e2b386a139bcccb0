"""From a checked call to a device, a configuration, and the function that runs them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpuconv._core.call import Call
from gpuconv._core.problem import Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms, model, runtime
from gpuconv._cuda.selfcheck import UNPROVEN

from . import resident, transfers
from .benches import Bench, CpuBench, GpuBench
from .host import Step, host_step
from .plan import Plan
from .request import Request
from .selection import Selection


def _gpu_index(arrays: Sequence[Any]) -> int | None:
    """The GPU that some of the arrays are on."""
    indices = {array.device.id for array in arrays if runtime.is_device_array(array)}
    if len(indices) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(indices)}; copy them to one GPU first")
    return indices.pop() if indices else None


def _choose_device(problem: Problem, request: Request, on_gpu: bool) -> tuple[str, str]:
    """The device, and why."""
    if request.device != "auto":
        return request.device, request.why
    if on_gpu:
        return "cuda", "the arrays are on a GPU"
    named, on_cpu = request.named, cpu.configurations(problem)
    cpu_has_it = not named or any(one.algorithm == named for one in on_cpu)
    copies = model.HOST_CALL_SECONDS + problem.nbytes / model.HOST_BYTES_PER_SECOND
    if cpu_has_it and on_cpu[0].seconds < copies:
        return "cpu", "too little work to repay copies to a GPU"
    if (gpu := runtime.optional()) is None:
        return "cpu", "there is no usable GPU"
    if not cpu_has_it:
        return "cuda", f"the CPU cannot run {named!r}"
    offers = algorithms.configurations(gpu.card(), algorithms.job_of(problem))
    if named and all(one.algorithm != named for one in offers):
        return "cpu", f"the GPU cannot run {named!r}"
    if on_cpu[0].seconds < copies + min(c.seconds for c in offers if c.algorithm not in UNPROVEN):
        return "cpu", "too little work to repay copies to the GPU"
    return "cuda", "the work repays the copies to the GPU"


def _gpu_bench(call: Call, arrays: Sequence[Any], out: Any) -> GpuBench:
    all_there = all(runtime.is_device_array(a) for a in (*arrays, out) if a is not None)
    job = resident.job(call, arrays, out) if all_there else algorithms.job_of(call.problem)
    return GpuBench(call.problem, runtime.require(), job)


def explain(call: Call, arrays: Sequence[Any], out: Any, request: Request) -> Plan:
    index = _gpu_index([*arrays, out])
    device, why = _choose_device(call.problem, request, index is not None)

    def plan(bench: Bench) -> Plan:
        selection = Selection(bench, request, dry=True)
        reason = f"{why}; {selection.first.algorithm}: {selection.reason}"
        listed = selection.first, tuple(selection.listed)
        return Plan(device, call.shape, call.padding, reason, call.problem, *listed)

    if device == "cpu":
        return plan(CpuBench(call.problem))
    with runtime.require().on_device(index):
        return plan(_gpu_bench(call, arrays, out))


def step(
    call: Call, arrays: Sequence[Any], out: Any, request: Request, rerun: Callable[..., Any]
) -> tuple[Step, bool]:
    """What runs a call on arrays like these, and whether that may be remembered.

    ``rerun(device, arrays, out)`` makes the call again, once its arrays are where the work is done.
    """
    given = [array for array in (*arrays, out) if array is not None]
    index = _gpu_index(given)
    device, _ = _choose_device(call.problem, request, index is not None)
    on_gpu = device == "cuda"
    misplaced = any(runtime.is_device_array(array) != on_gpu for array in given)
    if index is not None and misplaced:
        leader = next((call.roles.index(r) for r in ("x", "values") if r in call.roles), 0)
        result_on_gpu = runtime.is_device_array(arrays[leader])
        run = partial(rerun, device)
        return transfers.moving(runtime.require(), index, on_gpu, result_on_gpu, run), True
    if not on_gpu:
        selection = Selection(CpuBench(call.problem), request)
        prepare = partial(cpu.prepare, configuration=selection.first)
        return host_step(call, arrays, out, prepare), selection.lasting
    gpu = runtime.require()
    with gpu.on_device(index):
        bench = _gpu_bench(call, arrays, out)
        selection = Selection(bench, request)
        if index is not None:
            return resident.step(call, arrays, out, bench, selection), selection.lasting
    forced = request.device == "cuda"
    stream = partial(transfers.streamed, gpu, configuration=selection.first, forced=forced)
    return host_step(call, arrays, out, stream), selection.lasting
