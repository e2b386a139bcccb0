"""From a checked call to a device, a configuration, and the function that runs them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gpuconv._core.algorithm import Configuration
from gpuconv._core.call import Call
from gpuconv._core.problem import Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms, model, runtime
from gpuconv._cuda.selfcheck import UNPROVEN

from . import resident, streaming, transfers
from .benches import Bench, CpuBench, GpuBench
from .host import Step, host_step
from .plan import Plan
from .request import Request
from .selection import Selection

_NO_GPU = "there is no usable GPU"
_CPU_SAMPLE_BYTES = 32 << 20
_MANY_TIMES = 3


def _gpu_index(arrays: Sequence[Any]) -> int | None:
    """The GPU that some of the arrays are on."""
    indices = {array.device.id for array in arrays if runtime.is_device_array(array)}
    if len(indices) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(indices)}; copy them to one GPU first")
    return indices.pop() if indices else None


def _least_seconds(offers: Iterable[Configuration]) -> float:
    return min(one.seconds for one in offers if one.algorithm not in UNPROVEN)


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
        return "cpu", _NO_GPU
    if not cpu_has_it:
        return "cuda", f"the CPU cannot run {named!r}"
    offers = algorithms.configurations(gpu.card(), algorithms.job_of(problem))
    if named and all(one.algorithm != named for one in offers):
        return "cpu", f"the GPU cannot run {named!r}"
    if on_cpu[0].seconds < copies + _least_seconds(offers):
        return "cpu", "too little work to repay copies to the GPU"
    return "cuda", "the work repays the copies to the GPU"


def _gpu_bench(call: Call, arrays: Sequence[Any], out: Any) -> GpuBench:
    all_there = all(runtime.is_device_array(a) for a in (*arrays, out) if a is not None)
    gpu = runtime.require()
    return resident.bench(call, arrays, out, gpu) if all_there else GpuBench.of(call.problem, gpu)


def _gain_of_fast(bench: Bench) -> float:
    if bench.problem.precision != "full" or bench.problem.empty:
        return 1
    full, fast = (
        _least_seconds(bench.for_problem(bench.problem.but(precision=name)).configurations(False))
        for name in ("full", "fast")
    )
    return full / fast


def explain(call: Call, arrays: Sequence[Any], out: Any, request: Request) -> Plan:
    index = _gpu_index([*arrays, out])
    device, why = _choose_device(call.problem, request, index is not None)

    def plan(bench: Bench, part_bytes: int | None) -> Plan:
        selection = Selection(bench, request, True, part_bytes)
        reason = f"{why}; {selection.first.algorithm}: {selection.reason}"
        if (gain := _gain_of_fast(bench)) >= _MANY_TIMES:
            reason += f"; precision='fast' is modelled to be {gain:.0f} times as quick"
        listed = selection.first, tuple(selection.listed)
        return Plan(device, call.shape, call.padding, reason, call.problem, *listed)

    if device == "cpu":
        return plan(CpuBench(call.problem), _CPU_SAMPLE_BYTES)
    with runtime.require().on_device(index):
        return plan(
            _gpu_bench(call, arrays, out),
            streaming.part_bytes(call.problem) if index is None else None,
        )


def _cpu_step(call: Call, arrays: Sequence[Any], out: Any, configuration: Configuration) -> Step:
    in_order = out is None and not call.channels_last and not call.problem.channels_last
    if in_order and (compute := cpu.shortcut(call.problem, configuration, call.shape)):
        return lambda arrays, _: compute(*arrays)
    return host_step(call, arrays, out, partial(cpu.prepare, configuration=configuration))


def step(
    call: Call, arrays: Sequence[Any], out: Any, request: Request, rerun: Callable[..., Any]
) -> tuple[Step, bool]:
    """What runs a call on arrays like these, and whether that may be remembered.

    ``rerun(device, arrays, out)`` makes the call again, once its arrays are where the work is done.
    """
    given = [array for array in (*arrays, out) if array is not None]
    index = _gpu_index(given)
    device, why = _choose_device(call.problem, request, index is not None)
    on_gpu = device == "cuda"
    misplaced = any(runtime.is_device_array(array) != on_gpu for array in given)
    if index is not None and misplaced:
        leader = next((call.roles.index(r) for r in ("x", "values") if r in call.roles), 0)
        result_on_gpu = runtime.is_device_array(arrays[leader])
        run = partial(rerun, device)
        return transfers.moving(runtime.require(), index, on_gpu, result_on_gpu, run), True
    if not on_gpu:
        selection = Selection(CpuBench(call.problem), request, part_bytes=_CPU_SAMPLE_BYTES)
        # A busy GPU may be freed, and another one may be made current.
        settled = why != _NO_GPU or runtime.hopeless()
        return _cpu_step(call, arrays, out, selection.first), selection.lasting and settled
    gpu = runtime.require()
    if index is None:
        gpu.start()
        bench, part_bytes = GpuBench.of(call.problem, gpu), streaming.part_bytes(call.problem)
        selection, forced = (
            Selection(bench, request, part_bytes=part_bytes),
            request.device == "cuda",
        )
        stream = partial(streaming.streamed, gpu, configuration=selection.first, forced=forced)
        return host_step(call, arrays, out, stream), selection.lasting
    with gpu.on_device(index):
        bench = resident.bench(call, arrays, out, gpu)
        selection = Selection(bench, request)
        return resident.step(call, arrays, out, bench, selection), selection.lasting
