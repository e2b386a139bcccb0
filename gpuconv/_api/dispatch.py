"""From a public call to a device and an algorithm, decided once and then looked up."""

import os
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._core import dtypes
from gpuconv._core.call import Call, Settings, Spec
from gpuconv._core.lowering import real_problem
from gpuconv._core.problem import Choice, Precision, Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms, model, runtime
from gpuconv._plan import calls, transfers
from gpuconv._plan.host import Step, host_step
from gpuconv._plan.plan import Plan

from .arguments import Common, DeviceName, flag, one_of
from .arrays import adopt, adopt_out

Describe = Callable[..., Call]
"""Checks a call. It takes `Settings`, a `Spec` or None for each operand, and the options."""

EXPLAIN = "_explain"
"""The private keyword with which `explain` asks for the plan instead of the result."""

_MAX_STEPS = 4096
_steps: dict[tuple[Any, ...], Step] = {}
_device_types: set[type] = set()


def run(
    describe: Describe,
    names: tuple[str, ...],
    values: Sequence[Any],
    options: tuple[Any, ...],
    common: Common,
) -> Any:
    """Run a public call. One that was seen before costs a dictionary look-up and its work."""
    out: Any = common.pop("out", None)
    # `repr` tells 1 from 1.0 and True, so a call is refused whatever came before it.
    key: list[Any] = [describe, repr((options, common)), os.environ.get("GPUCONV_DEVICE")]
    arrays = []
    for array in (*values, out):
        if array is None:
            key.append(None)
            continue
        kind = type(array)
        if kind is np.ndarray and (array is not out or out.flags.writeable):
            key.append((array.shape, array.strides, array.dtype))
        elif kind in _device_types:
            key.append(
                (array.shape, array.strides, array.dtype, array.device.id, array.data.ptr & 15)
            )
        else:
            return _run_adopted(describe, names, values, options, common, out)
        arrays.append(array)
    if out is not None:
        arrays.pop()
    step = _steps.get(frozen := tuple(key))
    if step is None:
        step, lasting = _prepare(describe, names, values, options, common, out)
        if lasting:
            if len(_steps) >= _MAX_STEPS:
                _steps.clear()
            _steps[frozen] = step
    return step(arrays, out)


def forget() -> None:
    """Drop every cached choice, and look for a GPU again."""
    _steps.clear()
    _device_types.clear()
    algorithms.dense_programs.cache_clear()
    runtime.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_steps.clear)


def _run_adopted(
    describe: Describe,
    names: tuple[str, ...],
    values: Sequence[Any],
    options: tuple[Any, ...],
    common: Common,
    out: Any,
) -> Any:
    arrays = adopt(names, values)
    target = None if out is None else adopt_out(out)
    _device_types.update(type(a) for a in (*arrays, target) if runtime.is_device_array(a))
    result = run(describe, names, arrays, options, {**common, "out": target})
    if out is None or isinstance(result, Plan):
        return result
    return (out, result[1]) if isinstance(result, tuple) else out


class _Request(NamedTuple):
    settings: Settings
    device: str
    algorithm: str
    why: str
    """Why the device is not left to the dispatcher, if it is not."""


def _request(common: Mapping[str, Any]) -> _Request:
    for name in common.keys() - Common.__annotations__.keys() - {EXPLAIN}:
        raise TypeError(f"unexpected keyword argument {name!r}")
    settings = Settings(
        flag("channels_last", common.get("channels_last", False)),
        one_of("precision", common.get("precision", "full"), get_args(Precision)),
    )
    source, device = "device", one_of("device", common.get("device", "auto"), get_args(DeviceName))
    if device == "auto":
        source = "GPUCONV_DEVICE"
        device = one_of(source, os.environ.get(source) or "auto", get_args(DeviceName))
    algorithm = common.get("algorithm", "auto")
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm={algorithm!r} must be 'auto' or an algorithm's name")
    return _Request(settings, device, algorithm, f"{source}={device!r}")


def _check_out(call: Call, out: Any) -> None:
    if tuple(out.shape) != call.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has shape {call.shape}")
    if dtypes.checked("out", out.dtype).kind != "c" and call.problem.dtype.kind == "c":
        raise TypeError(
            f"out has dtype {out.dtype}, which cannot hold a {call.problem.dtype} result"
        )
    repeats = any(n > 1 and not stride for n, stride in zip(out.shape, out.strides, strict=True))
    if repeats and prod(out.shape):
        raise ValueError(f"out is a broadcast view, with strides {out.strides}; pass a real array")


def _prepare(
    describe: Describe,
    names: tuple[str, ...],
    values: Sequence[Any],
    options: tuple[Any, ...],
    common: Common,
    out: Any,
) -> tuple[Step, bool]:
    """Check a call and choose how to run it. Also says whether the choice may be kept."""
    request = _request(common)
    specs = []
    for name, array in zip(names, values, strict=True):
        if array is None and name != "bias":
            raise TypeError(f"{name} is None; it must be an array")
        dtype = None if array is None else dtypes.checked(name, array.dtype)
        specs.append(None if dtype is None else Spec(array.shape, array.strides, dtype))
    call = describe(request.settings, *specs, *options)
    if out is not None:
        _check_out(call, out)
    arrays = [array for array in values if array is not None]
    resident = [array for array in (*arrays, out) if runtime.is_device_array(array)]
    if len(indices := {array.device.id for array in resident}) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(indices)}; copy them to one GPU first")

    device, why = _choose_device(call.problem, request, bool(resident))
    on_gpu, index = device == "cuda", indices.pop() if indices else None

    def choose(choices: Sequence[Choice]) -> Plan:
        algorithm = _pick(choices, request.algorithm, device)
        how = "the lowest modelled cost" if request.algorithm == "auto" else "asked for by name"
        reason = f"{why}; {algorithm}: {how}"
        return Plan(device, algorithm, call.shape, call.padding, reason, call.problem, (*choices,))

    def rerun(moved: Sequence[Any], out: Any) -> Any:
        settled: Any = {**common, "device": device, "out": out}
        return run(describe, names, (*moved, None)[: len(names)], options, settled)

    astray = len(resident) != on_gpu * (len(arrays) + (out is not None))
    if index is not None and astray and EXPLAIN not in common:
        back = runtime.is_device_array(values[names.index("x") if "x" in names else 0])
        return transfers.moving(runtime.require(), index, on_gpu, back, rerun), True
    if on_gpu:
        with runtime.require().on_device(index):
            if EXPLAIN not in common:
                return calls.prepare(call, arrays, out, choose, forced=request.device == "cuda")
            plan = calls.explain(call, arrays, out, choose)
    else:
        plan = choose(_cpu_choices(call.problem))
    if EXPLAIN in common:
        return lambda *_: plan, False
    return host_step(call, arrays, out, lambda part: cpu.prepare(part, plan.algorithm)), True


def _cpu_choices(problem: Problem) -> list[Choice]:
    return sorted(cpu.choices(real_problem(problem)), key=lambda choice: choice.seconds)


def _choose_device(problem: Problem, request: _Request, resident: bool) -> tuple[str, str]:
    if request.device != "auto":
        return request.device, request.why
    if resident:
        return "cuda", "the arrays are on a GPU"
    choices = _cpu_choices(problem)
    named = request.algorithm != "auto"
    cpu_has_it = not named or any(choice.algorithm == request.algorithm for choice in choices)
    copies = model.HOST_CALL_SECONDS + problem.nbytes / model.HOST_BYTES_PER_SECOND
    on_cpu = choices[0].seconds * problem.flops / max(1, real_problem(problem).flops)
    if cpu_has_it and on_cpu < copies:
        return "cpu", "too little work to repay copies to a GPU"
    if (gpu := runtime.optional()) is None:
        return "cpu", "there is no usable GPU"
    offers = algorithms.choices(algorithms.dense_programs(problem, gpu.card()))
    if not cpu_has_it:
        return "cuda", f"the CPU cannot run {request.algorithm!r}"
    if named and all(offer.algorithm != request.algorithm for offer in offers):
        return "cpu", f"the GPU cannot run {request.algorithm!r}"
    if on_cpu < copies + offers[0].seconds:
        return "cpu", "too little work to repay copies to the GPU"
    return "cuda", "the work repays the copies to the GPU"


def _pick(choices: Sequence[Choice], algorithm: str, device: str) -> str:
    names = [choice.algorithm for choice in choices]
    if algorithm == "auto":
        return names[0]
    if algorithm not in names:
        raise ValueError(
            f"algorithm={algorithm!r} cannot run this call on {device!r}; "
            f"use 'auto' or one of {', '.join(map(repr, names))}"
        )
    return algorithm


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Say how a call would run, without computing anything.

    Parameters
    ----------
    function : callable
        A convolution, pooling or gradient function of `gpuconv`.
    *args, **kwargs
        Its arguments. They are checked as the call would check them.

    Returns
    -------
    Plan
        With `device`, `algorithm`, `candidates` and `shape`. It prints as a table.

    Examples
    --------
    >>> import numpy as np, gpuconv
    >>> plan = explain(gpuconv.conv2d, np.ones((6, 6)), np.ones((3, 3)), device="cpu")
    >>> plan.device, plan.shape, "direct" in plan.candidates
    ('cpu', (4, 4), True)
    """
    modules = ("gpuconv._api.convolution", "gpuconv._api.gradients", "gpuconv._api.pooling")
    if getattr(function, "__module__", None) not in modules:
        raise TypeError(f"function={function!r} must be an operation such as gpuconv.conv2d")
    plan: Plan = function(*args, **kwargs, **{EXPLAIN: True})
    return plan
