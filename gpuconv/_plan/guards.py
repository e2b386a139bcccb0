"""The checks that read an array's values. They run before a call writes anything.

Each reads an array on the device where it is. That waits for a GPU, so a captured graph goes
unchecked. What is learnt about a prepared operator's weights is kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.call import Call
from gpuconv._core.constants import derived, is_constant
from gpuconv._core.problem import Operands, Problem
from gpuconv._cpu.algorithms.indices import first_stray
from gpuconv._cuda import runtime
from gpuconv._cuda.algorithms.irregular import record_check
from gpuconv._cuda.runtime import Runtime, is_device_array
from gpuconv._cuda.runtime.program import INT32, Program, Replay
from gpuconv._cuda.runtime.tensor import Tensor

from . import overflow
from .host import Step

Check = Callable[[Call, dict[str, Any]], None]
"""Takes the caller's arrays by role, and raises if they will not do."""


@cache
def vetted(describe: Callable[..., Call]) -> Callable[..., Call]:
    """The same description without the checks of values, for arrays that have passed them."""
    return lambda *args: replace(describe(*args), vetted=True)


def guarded(call: Call, arrays: Sequence[Any], step: Step) -> Step:
    """The step for arrays like these, after whichever checks the call needs. Most need none."""
    if call.vetted:
        return step
    checks: list[Check] = [_check_weights] if call.rescales else []
    if "unpool" in call.problem.kind:
        checks.append(_check_indices)
    bounds = overflow.dtype_bounds(call.problem)
    if bounds and overflow.is_possible(terms := overflow.terms(call.problem), bounds):
        by_role = dict(zip(call.roles, arrays, strict=True))
        order = sorted(bounds, key=lambda role: _cost_of_reading(by_role[role]))
        checks.append(partial(_check_sums, terms, {role: bounds[role] for role in order}))
    if not checks:
        return step
    index = next((array.device.id for array in arrays if is_device_array(array)), None)

    @np.errstate(all="ignore")
    def check_all(arrays: Sequence[Any]) -> None:
        for check in checks:
            check(call, dict(zip(call.roles, arrays, strict=True)))

    def run(arrays: Sequence[Any], out: Any) -> Any:
        if index is None:
            check_all(arrays)
        else:
            with (gpu := runtime.require()).on_device(index):
                if not gpu.capturing():
                    check_all(arrays)
        return step(arrays, out)

    return run


def _cost_of_reading(array: Any) -> tuple[bool, bool, int]:
    """A constant is read only once, a host array needs no wait, and weights are small."""
    return not is_constant(array), is_device_array(array), array.size


def _operands(call: Call, arrays: dict[str, Any]) -> Operands[Any]:
    """Some of the caller's arrays, with the axes of `Operands`."""
    arranged = {}
    for role, array in arrays.items():
        _, order, shape, shared = call.view(role, array.shape)
        view = (array if order is None else array.transpose(*order)).reshape(shape)
        arranged[role] = (
            np.broadcast_to(view, getattr(call.problem.shapes, role)) if shared else view
        )
    return Operands.of(**arranged)


def _check_weights(_: Call, arrays: dict[str, Any]) -> None:
    weight = arrays["weight"]
    if not derived(weight, "none negative", lambda: bool((weight >= 0).all())):
        raise ValueError(
            "nan_policy='omit' rescales by the weight that is left, so no weight may be negative "
            "or NaN; fill the holes first, or filter with the positive and negative parts apart"
        )


def _check_sums(terms: int, by_dtype: overflow.Bounds, call: Call, arrays: dict[str, Any]) -> None:
    bounds = dict(by_dtype)
    for role in by_dtype:
        bounds[role] = derived(arrays[role], "largest", partial(overflow.largest, arrays[role]))
        if not overflow.is_possible(terms, bounds):
            return
    gpu = runtime.require() if any(map(is_device_array, arrays.values())) else None
    if gpu:
        arrays = {role: a if is_device_array(a) else gpu.upload(a) for role, a in arrays.items()}
    overflow.check(call.problem, _operands(call, arrays), bounds, gpu)


def _check_indices(call: Call, arrays: dict[str, Any]) -> None:
    problem, winners = call.problem, _operands(call, {"winners": arrays["winners"]}).winners
    if is_device_array(winners):
        gpu = runtime.require()
        stray = gpu.cupy.zeros(1, INT32)
        _index_check(gpu, gpu.current_device(), problem, Tensor.like(0, winners))([winners, stray])
        if not stray.item():
            return
        winners = gpu.download(winners)
    if place := first_stray(problem, winners):
        raise ValueError(
            f"index {winners[place]} is outside its own window, which is {place[3:]} in a plane of "
            f"{problem.shapes.x[3:]} cells; pass the arguments of the pooling that found it, and "
            "the size of that pooling's input as output_size"
        )


@cached
def _index_check(gpu: Runtime, _device: int, problem: Problem, winners: Tensor) -> Replay:
    program = Program(gpu.card())
    record_check(program, problem, winners, Tensor.dense(1, (1,), INT32))
    return program.bind(gpu)
