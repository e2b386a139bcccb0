"""Arrays on either device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gpuconv._api.arrays import hand_back
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array
from gpuconv._core.overlap import overlaps
from gpuconv._cuda import runtime
from gpuconv._cuda.runtime.device import Runtime
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

on_gpu = runtime.is_device_array


def module_of(array: Any) -> Any:
    """NumPy or CuPy, whichever an array belongs to."""
    return runtime.require().cupy if on_gpu(array) else np


def device_of(array: Any) -> AbstractContextManager[Any]:
    """A context in which new CuPy arrays are made on this array's GPU, if it has one."""
    return runtime.require().on_device(array.device.id) if on_gpu(array) else nullcontext()


def on_host(array: Any) -> Array:
    host: Array = runtime.require().download(array) if on_gpu(array) else array
    return host


def beside(array: Any, other: Any) -> Any:
    """`array` on the host if `other` is, and otherwise on the current GPU."""
    if not on_gpu(other):
        return on_host(array)
    return array if on_gpu(array) else runtime.require().upload(array)


def can_read(array: Any) -> bool:
    """Whether the host can look at an array's values: not on a GPU while a graph is captured."""
    return not (on_gpu(array) and runtime.require().capturing())


def apart(array: Any, out: Any) -> Any:
    """An input that writing to `out` cannot change."""
    return array.copy() if overlaps(array, out) else array


def handing_back(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function wait for its work on other libraries' GPU arrays. See `hand_back`."""

    @wraps(function)
    def finishing(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        finally:
            hand_back(*args, *kwargs.values())

    return finishing


def launch(record: Callable[..., None], *arrays: Any, **options: Any) -> None:
    """Run ``record(program, *tensors, **options)`` on arrays that are on the current GPU."""
    gpu = runtime.require()
    if len(indices := {array.device.id for array in arrays}) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(indices)}; copy them to one GPU first")
    tensors = tuple(Tensor.like(slot, array) for slot, array in enumerate(arrays))
    _recorded(gpu, gpu.current_device(), record, tensors, **options)(arrays)


@cached
def _recorded(
    gpu: Runtime,
    device: int,
    record: Callable[..., None],
    tensors: Sequence[Tensor],
    **options: Any,
) -> Callable[[Sequence[Any]], None]:
    program = Program(gpu.card())
    record(program, *tensors, **options)
    return program.bind(gpu)
