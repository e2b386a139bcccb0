"""From a public call to its result: checked and planned once, and then looked up."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from math import prod
from typing import Any, NamedTuple, get_args

import numpy as np

from gpuconv._core import caches, dtypes
from gpuconv._core.call import Call, Settings, Spec
from gpuconv._core.problem import Precision
from gpuconv._cuda import runtime
from gpuconv._plan import guards, planner
from gpuconv._plan.host import Step
from gpuconv._plan.plan import Plan
from gpuconv._plan.request import Request

from .arguments import Common, DeviceName, flag, one_of
from .arrays import adopt, adopt_out, hand_back

Describe = Callable[..., Call]
"""Checks a call. It takes `Settings`, a `Spec` or None for each operand, and the options."""

_STEP_BYTES = 16 << 10
_PLAIN = {int, str, type(None)}
_VARIABLES = {"device": "GPUCONV_DEVICE", "algorithm": "GPUCONV_ALGORITHM"}
"""Those that say what "auto" means."""
_steps: dict[Hashable, Step] = {}
_device_types: set[type] = set()
caches.register(_steps.clear)


class Invocation(NamedTuple):
    """A public function's arguments, sorted by kind and not checked yet. `run` takes its fields."""

    describe: Describe
    names: tuple[str, ...]
    values: Sequence[Any]
    """The operands, by those names."""
    options: tuple[Any, ...]
    common: Common


def _by_value(option: Any) -> Hashable:
    """What stands for an option in a key. Equal keys pass or fail the checks alike.

    So 1, 1.0 and True all differ, and whatever is not understood equals nothing else.
    """
    kind = type(option)
    if kind is bool or kind is np.bool_:
        return b"true" if option else b"false"
    if kind is tuple or kind is list:
        return tuple([item if type(item) in _PLAIN else _by_value(item) for item in option])
    if kind is np.ndarray or isinstance(option, np.integer):
        return _by_value(option.tolist()) if option.dtype.kind in "iu" else object()
    if isinstance(option, tuple):  # Such as a `torch.Size`.
        return _by_value(tuple(option))
    return option if kind in _PLAIN else object()


def run(
    describe: Describe,
    names: tuple[str, ...],
    values: Sequence[Any],
    options: tuple[Any, ...],
    common: Common,
) -> Any:
    """Run a public call. One that was seen before costs a dictionary look-up and its work."""
    out: Any = common.pop("out", None)
    given = (*options, *common, *common.values())
    key: list[Any] = [item if type(item) in _PLAIN else _by_value(item) for item in given]
    key.append(describe)
    for name, variable in _VARIABLES.items():
        setting = common.get(name, "auto")
        if type(setting) is not str or setting == "auto":
            key.append(os.environ.get(variable))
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
            return _run_adopted(Invocation(describe, names, values, options, common), out)
        arrays.append(array)
    if out is not None:
        arrays.pop()
    step = _steps.get(frozen := tuple(key))
    if step is None:
        step, lasting = _plan(Invocation(describe, names, values, options, common), out)
        if lasting:
            caches.charge(_STEP_BYTES)
            _steps[frozen] = step
    return step(arrays, out)


def forget() -> None:
    """Drop every cached choice, and look for a GPU again."""
    caches.clear()
    _device_types.clear()
    runtime.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_steps.clear)


def _run_adopted(invocation: Invocation, out: Any) -> Any:
    describe, names, values, options, common = invocation
    arrays = adopt(names, values)
    target = None if out is None else adopt_out(out)
    _device_types.update(type(a) for a in (*arrays, target) if runtime.is_device_array(a))
    result = run(describe, names, arrays, options, {**common, "out": target})
    hand_back(*values, out)
    if out is None:
        return result
    return (out, result[1]) if isinstance(result, tuple) else out


def request(common: Mapping[str, Any]) -> Request:
    """The device and the algorithm that a call asks for, or else that the environment does."""
    source, device = "device", one_of("device", common.get("device", "auto"), get_args(DeviceName))
    if device == "auto":
        source = _VARIABLES["device"]
        device = one_of(source, os.environ.get(source) or "auto", get_args(DeviceName))
    algorithm = common.get("algorithm", "auto")
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm={algorithm!r} must be 'auto', 'tune' or an algorithm's name")
    if algorithm == "auto":
        variable = _VARIABLES["algorithm"]
        algorithm = one_of(variable, os.environ.get(variable) or "auto", ("auto", "tune"))
    return Request(device, algorithm, f"{source}={device!r}")


def _settings(common: Mapping[str, Any]) -> Settings:
    for name in common.keys() - Common.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    return Settings(
        flag("channels_last", common.get("channels_last", False)),
        one_of("precision", common.get("precision", "full"), get_args(Precision)),
    )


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


def _checked(invocation: Invocation, out: Any) -> tuple[Call, list[Any], Request]:
    """The call, the arrays that it has, and what it asks of the planner."""
    describe, names, values, options, common = invocation
    settings, asked, specs = _settings(common), request(common), []
    for name, array in zip(names, values, strict=True):
        if array is None and name != "bias":
            raise TypeError(f"{name} is None; it must be an array")
        dtype = None if array is None else dtypes.checked(name, array.dtype)
        specs.append(None if dtype is None else Spec(array.shape, array.strides, dtype))
    call = describe(settings, *specs, *options)
    if out is not None:
        _check_out(call, out)
        call = call.into(dtypes.native(out.dtype))
    return call, [array for array in values if array is not None], asked


def _plan(invocation: Invocation, out: Any) -> tuple[Step, bool]:
    call, arrays, asked = _checked(invocation, out)
    describe, names, _, options, common = invocation
    options, common = deepcopy((options, common))  # The caller may change a list later.

    def rerun(device: str, moved: Sequence[Any], out: Any) -> Any:
        settled: Any = {**common, "device": device, "out": out}
        return run(guards.vetted(describe), names, (*moved, None)[: len(names)], options, settled)

    step, lasting = planner.step(call, arrays, out, asked, rerun)
    return guards.guarded(call, arrays, step), lasting


def plan(invocation: Invocation) -> Plan:
    """Check a call, and say how it would run."""
    out = invocation.common.get("out")
    out = None if out is None else adopt_out(out)
    adopted = invocation._replace(values=adopt(invocation.names, invocation.values))
    call, arrays, asked = _checked(adopted, out)
    return planner.explain(call, arrays, out, asked)
