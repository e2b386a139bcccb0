"""Calls whose arrays are partly on a GPU, or on one when the CPU was asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuconv._cuda.runtime.device import Runtime, is_device_array

from .host import Step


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
