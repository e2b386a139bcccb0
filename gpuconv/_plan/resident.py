"""Running a call whose arrays are all on one GPU: no copy to the host, no synchronisation."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import Any

from gpuconv._core.algorithm import Configuration
from gpuconv._core.call import Call, View
from gpuconv._core.problem import Operands
from gpuconv._cuda import algorithms
from gpuconv._cuda.algorithms import casting, copy
from gpuconv._cuda.runtime import Runtime
from gpuconv._cuda.runtime.program import Program, Replay
from gpuconv._cuda.runtime.tensor import Tensor

from .benches import GpuBench
from .host import Step
from .selection import Selection


def bench(call: Call, arrays: Sequence[Any], out: Any, gpu: Runtime) -> GpuBench:
    """A call on these GPU arrays. Its slots hold them, then the result, then any indices."""
    for array in (*arrays, *([] if out is None else [out])):
        _check_readable(array)
    tensors = [Tensor.like(slot, array) for slot, array in enumerate(arrays)]
    results = [
        call.allocate(partial(Tensor.dense, slot), dtype)
        for slot, dtype in enumerate(call.result_dtypes, len(arrays))
    ]
    if out is not None:
        results[0] = Tensor.like(len(arrays), out)
    views = call.views([array.shape for array in arrays])

    def body(recorder: algorithms.Recorder) -> None:
        program, operands, cast = recorder.program, {}, None
        for view, tensor in zip(views, tensors + results, strict=True):
            written = view.role == call.problem.result
            arranged = _arranged(view, tensor, call)
            if arranged is None or (written and not casting.may_write(call.problem, tensor.dtype)):
                if written:
                    scratch = call.allocate(program.empty, call.problem.dtype)
                    cast = scratch, tensor
                else:
                    scratch = _dense_copy(program, tensor, view, call)
                arranged = _arranged(view, scratch, call)
            operands[view.role] = arranged
        recorder.run(call.problem, Operands.of(**operands))
        if cast:
            copy.record(program, *cast, "saturate")

    slots = (*tensors, *results)
    return GpuBench(call.problem, gpu, body, slots, tuple(range(len(tensors), len(slots))))


def _dense_copy(program: Program, tensor: Tensor, view: View, call: Call) -> Tensor:
    """A copy whose axes merge, with its channels where the problem has them in memory."""
    in_order = view.order is None or call.problem.channels_last
    order = range(len(tensor.shape)) if in_order else view.order or ()
    stored = program.empty(tuple(tensor.shape[axis] for axis in order), tensor.dtype)
    dense = stored.transpose(*map(order.index, range(len(order))))
    copy.record(program, tensor, dense)
    return dense


def _check_readable(array: Any) -> None:
    unit = array.dtype.alignment
    if not array.dtype.isnative or any(n % unit for n in (array.data.ptr, *array.strides)):
        raise ValueError(
            f"a GPU array of dtype {array.dtype} is byte-swapped or not aligned to its own cells, "
            "which no CUDA kernel can read; pass its host copy instead"
        )


def _arranged(view: View, tensor: Tensor, call: Call) -> Tensor | None:
    """The tensor with the axes of its operand, or None if its batch axes do not merge."""
    reshaped = (tensor.transpose(*view.order) if view.order else tensor).reshaped(view.shape)
    return reshaped and reshaped.broadcast_to(getattr(call.problem.shapes, view.role))


def _first_that_fits(bench: GpuBench, selection: Selection) -> Replay:
    """Replay the first configuration. When there is no room for its scratch, try the next."""
    gpu, card = bench.gpu, bench.gpu.card()

    @cache
    def bound(configuration: Configuration) -> Replay:
        return algorithms.record(card, bench.job, configuration).bind(gpu)

    first = bound(selection.first)

    def replay(arrays: Sequence[Any]) -> None:
        try:
            return first(arrays)
        except MemoryError as error:
            error.__traceback__ = None  # Its frames hold on to whatever did fit.
            for other in selection:
                if other != selection.first:
                    with suppress(MemoryError):
                        return bound(other)(arrays)
            raise

    return replay


def step(
    call: Call, arrays: Sequence[Any], out: Any, bench: GpuBench, selection: Selection
) -> Step:
    """The cached part of a call. It belongs to the device that is current now."""
    gpu, replay = bench.gpu, _first_that_fits(bench, selection)
    index, dtypes = gpu.current_device(), call.result_dtypes
    current_device, empty, allocate = gpu.current_device, gpu.cupy.empty, call.allocate
    extents = [Tensor.like(0, array).extent for array in arrays]
    written = range(0) if out is None or not prod(call.shape) else Tensor.like(0, out).extent

    def apart(array: Any, extent: range, out: Any) -> Any:
        """An input that writing to `out` cannot change, with the strides that were recorded."""
        distance = array.data.ptr - out.data.ptr
        overlaps = distance + extent.start < written.stop and written.start < distance + extent.stop
        return gpu.clone(array, extent) if overlaps else array

    def run(arrays: Sequence[Any], out: Any) -> Any:
        if current_device() != index:
            with gpu.on_device(index):
                return run(arrays, out)
        if out is None:
            results = [allocate(empty, dtype) for dtype in dtypes]
        else:
            arrays = [apart(a, extent, out) for a, extent in zip(arrays, extents, strict=True)]
            results = [out, *[allocate(empty, dtype) for dtype in dtypes[1:]]]
        replay([*arrays, *results])
        return results[0] if len(results) == 1 else tuple(results)

    return run
