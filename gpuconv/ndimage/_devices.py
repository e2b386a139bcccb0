"""Where a described filter meets a device."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._api.dispatch import request
from gpuconv._core.chain import arithmetic, folding
from gpuconv._core.chain.arithmetic import Cells, TypedFilter
from gpuconv._core.dtypes import Array, DType, native, real_dtype
from gpuconv._core.overlap import overlaps
from gpuconv._core.passes import Filter, FilterStep, Footprint
from gpuconv._core.problem import Shape
from gpuconv._cpu import chain
from gpuconv._cpu.runtime.threads import worthwhile
from gpuconv._cuda import model, runtime
from gpuconv._cuda.runtime.tensor import Tensor
from gpuconv._filters.devices import device_of
from gpuconv._plan import chains

from . import _complex, _cupy

_MAX_TEMPORARY_BYTES = 64 << 20
_BYTES_PER_TAP = 32
_BYTES_PER_RUN = 600


class FilterCall(NamedTuple):
    """A checked call of a named filter."""

    parts: tuple[Filter, ...]
    """One, or one for the real part and one for the imaginary."""
    dtype: DType

    def folded(self, x: Any) -> "FilterCall":
        """The same call for arrays like `x`, with no window much longer than its axis."""
        if not (x.size and x.ndim):
            return self
        return self._replace(parts=tuple(folding.folded(p, x.shape, x.dtype) for p in self.parts))

    @property
    def nbytes(self) -> int:
        """About how much memory its windows take up."""
        return sum(
            len(w.runs) * _BYTES_PER_RUN
            if isinstance(w, Footprint)
            else len(w.weights) * _BYTES_PER_TAP
            for part in self.parts
            for branch in part.branches
            for w in branch
        )


def choose_device(call: FilterCall, x: Any) -> tuple[str, str]:
    """The device, and why."""
    asked = request({})
    if asked.device != "auto":
        return asked.device, asked.why
    if runtime.is_device_array(x):
        return "cuda", "the arrays are on a GPU"
    nbytes = x.size * (x.itemsize + call.dtype.itemsize)
    copies = model.HOST_CALL_SECONDS + nbytes / model.HOST_BYTES_PER_SECOND
    seconds = _cpu_strategy(call, x).seconds * len(call.parts) if x.size and x.ndim else 0
    if seconds / worthwhile(seconds) < copies:
        return "cpu", "too little work to repay copies to a GPU"
    if runtime.optional() is None:
        return "cpu", "there is no usable GPU"
    return "cuda", "the work repays the copies to the GPU"


def method(call: FilterCall, x: Any, device: str) -> tuple[str, str]:
    """The algorithm's name and label, for `explain`."""
    sweeps = 1
    if x.size and x.ndim and device == "cpu":
        sweeps = _cpu_strategy(call, x).sweeps
    elif x.size and x.ndim:
        typed, gpu = _typed_as_usual(call, x), runtime.require()
        source = Tensor.dense(0, x.shape, typed.branches[0].source.dtype)
        with device_of(x):
            program = chains.program(
                gpu.card(), typed, source, Tensor.dense(1, x.shape, typed.dtype)
            )
        if program is None:
            return "passes", "one at a time"
        sweeps = len(program.launches)
    return "chain", "in one sweep" if sweeps == 1 else f"in {sweeps} sweeps"


def _typed_as_usual(call: FilterCall, x: Any) -> TypedFilter:
    """The filter with 64-bit integers presumed small, for estimates that read no data."""
    filter, cells = call.parts[0], arithmetic.cells_of(real_dtype(native(x.dtype)))
    if arithmetic.must_measure(filter, cells.dtype):
        cells = cells._replace(low=0, high=2**16 - 1)
    return arithmetic.typed_filter(filter, cells)


def _cpu_strategy(call: FilterCall, x: Any) -> chain.Strategy:
    return chain.strategy(_typed_as_usual(call, x), x.shape, x.strides)


def prepare(call: FilterCall, x: Any) -> FilterStep:
    """What runs a call on arrays like `x`."""
    device, _ = choose_device(call, x)
    if not x.size:
        return lambda x, out, fresh: None
    if not x.ndim:
        step = prepare(call, x[None])
        return lambda x, out, fresh: step(x[None], out[None], fresh)
    resident = runtime.is_device_array(x)
    if device == "cpu":
        on_cpu = _by_parts(call, x, _on_cpu, np)
        return partial(_through_host, on_cpu) if resident else on_cpu
    gpu = runtime.require()
    on_gpu = _by_parts(call, x, _on_gpu, gpu.cupy)
    if resident:
        return partial(_on_own_gpu, on_gpu)
    forced = request({}).device == "cuda"
    return partial(_through_gpu, on_gpu, _by_parts(call, x, partial(_in_blocks, forced), np))


def _on_own_gpu(step: FilterStep, x: Any, out: Any, fresh: bool) -> None:
    if out.device.id != x.device.id:
        raise ValueError("input and output are on different GPUs; copy them to one GPU first")
    with runtime.require().on_device(x.device.id):
        step(x, out, fresh)


def _through_gpu(
    step: FilterStep, in_blocks: FilterStep, x: Array, out: Array, fresh: bool
) -> None:
    """One upload and one download, however many passes there are."""
    gpu = runtime.require()

    def whole() -> None:
        step(gpu.upload(x), result := gpu.empty_like(out), True)
        gpu.download(result, out)

    with suppress(MemoryError):
        return whole()
    return in_blocks(x, out, fresh)


def _through_host(step: FilterStep, x: Any, out: Any, fresh: bool) -> None:
    gpu, result = runtime.require(), np.empty(out.shape, out.dtype)
    with gpu.on_device(x.device.id):
        step(gpu.download(x), result, True)
        out[...] = gpu.upload(result)


Backend = Callable[[Filter, Cells, Shape, Shape], FilterStep]
"""Takes a filter, and the range, shape and strides of its input."""


def _by_parts(call: FilterCall, x: Any, backend: Backend, xp: Any) -> FilterStep:
    """Real filters for real or complex data."""

    def real(filter: Filter, like: Any) -> FilterStep:
        return _by_range(backend, real_dtype(native(x.dtype)), like.shape, like.strides, filter)

    return (
        real(call.parts[0], x) if len(call.parts) == 1 else _complex.step(call.parts, x, real, xp)
    )


def _by_range(
    backend: Backend, dtype: DType, shape: Shape, strides: Shape, filter: Filter
) -> FilterStep:
    """A real filter, typed by the range of its dtype or, if that is too wide, of each input."""
    if not arithmetic.must_measure(filter, dtype):
        return backend(filter, arithmetic.cells_of(dtype), shape, strides)
    steps = cache(lambda cells: backend(filter, cells, shape, strides))
    return lambda x, out, fresh: steps(arithmetic.measured(x))(x, out, fresh)


def _on_cpu(filter: Filter, cells: Cells, shape: Shape, strides: Shape) -> FilterStep:
    typed = arithmetic.typed_filter(filter, cells)
    run = chain.strategy(typed, shape, strides).run
    branches, checked = len(typed.branches), typed.checked

    def step(x: Array, out: Array, fresh: bool) -> None:
        sources = (x,) * branches
        if fresh:
            return run(sources, out)
        overlapping = overlaps(x, out)
        if not (overlapping or checked):
            return run(sources, out)
        if not overlapping and out.nbytes > _MAX_TEMPORARY_BYTES:  # Find any misfit before writing.
            nowhere = as_strided(np.empty(1, out.dtype), shape, [0] * len(shape))
            chain.strategy(typed, shape, strides, dry=True).run(sources, nowhere)
            return run(sources, out)
        is_input = x.__array_interface__ == out.__array_interface__
        if (
            is_input
            and not checked
            and (in_place := chain.strategy_in_place(typed, shape, strides))
        ):
            return in_place.run(sources, out)
        run(sources, result := np.empty_like(out))
        out[...] = result

    return step


def _on_gpu(filter: Filter, cells: Cells, shape: Shape, strides: Shape) -> FilterStep:
    typed: TypedFilter = arithmetic.typed_filter(filter, cells)
    if typed.needs_python_ints:
        return partial(_through_host, _on_cpu(filter, cells, shape, strides))
    return chains.resident(runtime.require(), typed, partial(_cupy.run, typed))


def _in_blocks(
    forced: bool, filter: Filter, cells: Cells, shape: Shape, strides: Shape
) -> FilterStep:
    """For a host array that is too large for the GPU. The CPU has the last word on an overflow."""

    def fill(x: Any, out: Any) -> None:
        _on_gpu(filter, cells, x.shape, x.strides)(x, out, True)

    def step(x: Array, out: Array, fresh: bool) -> None:
        typed = arithmetic.typed_filter(filter, cells)
        result = np.empty_like(out) if not fresh and (typed.checked or overlaps(x, out)) else out
        failures = (OverflowError,) if forced else (OverflowError, MemoryError)
        try:
            chains.in_blocks(runtime.require(), typed, fill, x, result)
        except failures:
            _on_cpu(filter, cells, shape, strides)(x, result, True)
        if result is not out:
            out[...] = result

    return step
