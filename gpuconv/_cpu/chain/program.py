"""A block's operations, recorded once on views of a thread's scratch and replayed on its like."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.chain.arithmetic import PYTHON_INT, TypedFilter, TypedPass
from gpuconv._core.chain.evaluate import check_range, evaluate
from gpuconv._core.chain.tape import Tape
from gpuconv._core.dtypes import FLOAT64, Array, DType
from gpuconv._core.partition import Block
from gpuconv._core.passes import Pass, slack
from gpuconv._core.problem import Shape

from ..runtime.scratch import Scratch
from . import bands

SHORT_AXIS = 8
"""NumPy takes as long to start a row as to run through many times this many cells."""

_BYTES = np.dtype(np.uint8)
_CALLS_PER_CHECKPOINT = 256
_divide_whole = np.frompyfunc(lambda a, b: a // b if a >= 0 else -(-a // b), 2, 1)

Load = tuple[Array, int, tuple[slice, ...]]
Call = Callable[[], Any]


class Program(Tape):
    """The buffers are slots of one size, so that a few serve every pass and stay in cache."""

    def __init__(
        self,
        filter: TypedFilter,
        block: Block,
        shape: Shape,
        order: Shape,
        slot_bytes: int,
        scratch: Scratch,
    ) -> None:
        super().__init__(order)
        self._scratch, self._slot_bytes = scratch, slot_bytes
        self._slots: list[Array] = []
        self._parts: list[tuple[list[Load], list[Call]]] = [([], [])]
        self._peak: bands.Peak | None = None
        result = evaluate(self, filter, block, shape)
        self._result = self.view(*result)
        self._checked = result.buffer if filter.checked else None
        self._dtype = filter.dtype
        # A copy's inner loop follows the target's last axis, however short that is.
        last = len(shape) - 1
        self._by_plane = order[-1] != last and len(block[last]) < SHORT_AXIS

    def run(self, sources: Sequence[Array], out: Array) -> None:
        """Fill a block of the output, from the input of each branch."""
        for loads, calls in self._parts:
            for target, branch, index in loads:
                target[...] = sources[branch][index]
            for call in calls:
                call()
        if (cells := self._checked) is not None:
            check_range(cells.item(cells.argmin()), cells.item(cells.argmax()), self._dtype)
        if self._by_plane:
            for plane in range(out.shape[-1]):
                out[..., plane] = self._result[..., plane]
        else:
            out[...] = self._result

    def _record(self, call: Call) -> None:
        calls = self._parts[-1][1]
        calls.append(call)
        if len(calls) % _CALLS_PER_CHECKPOINT == 0:
            calls.append(self._scratch.checkpoint)

    def spare(self, cells: int, dtype: DType, *live: Any) -> Array:
        if dtype == PYTHON_INT:
            return np.zeros(cells, dtype)
        taken = [id(buffer.base) for buffer in (*live, *self.held) if buffer is not None]
        slot = next((slot for slot in self._slots if id(slot.base) not in taken), None)
        if slot is None:
            slot = self._scratch.array(f"slot {len(self._slots)}", (self._slot_bytes,), _BYTES)
            self._slots.append(slot)
        return slot[: cells * dtype.itemsize].view(dtype).reshape(cells)

    def view(self, buffer: Array, shape: Shape, steps: Shape) -> Array:
        return as_strided(buffer, shape, [step * buffer.itemsize for step in steps])

    def load(self, target: Array, branch: int, index: tuple[slice, ...]) -> None:
        if self._parts[-1][1]:
            self._parts.append(([], []))
        self._parts[-1][0].append((target, branch, index))
        self._peak = None

    def copy(self, target: Array, source: Any) -> None:
        if not isinstance(source, np.ndarray):
            source, self._peak = _scalar(source, target.dtype), None
        elif target.dtype == PYTHON_INT and source.dtype.kind == "f":
            return self._record(partial(np.frompyfunc(int, 1, 1), source, out=target))
        self._record(partial(target.__setitem__, ..., source))

    def take(self, target: Array, source: Array, cells: Array, axis: int) -> None:
        index: Any = (*[slice(None)] * axis, cells)
        self._record(lambda: target.__setitem__(..., source[index]))

    def apply(self, ufunc: str, *operands: Any, out: Array) -> None:
        exact = ufunc == "divide" and out.dtype == PYTHON_INT
        arrays = [a if isinstance(a, np.ndarray) else _scalar(a, out.dtype) for a in operands]
        self._record(partial(_divide_whole if exact else getattr(np, ufunc), *arrays, out=out))
        if ufunc != "trunc":
            self._peak = None

    def zero_nans(self, buffer: Array) -> None:
        holes = self.spare(len(buffer), np.dtype(bool), buffer)
        self._record(partial(np.isnan, buffer, out=holes))
        self._record(partial(np.copyto, buffer, 0, where=holes))

    def correlate(self, source: Array, step: TypedPass, out: Array) -> bool:
        window = step.window
        assert isinstance(window, Pass)
        weights = window.weights
        if not (step.source.whole and abs(window.cval) < 2**64):
            rounded_to = step.result.dtype if step.rounding == "narrow" else FLOAT64
            guarded = bands.GuardedProducts(source, weights, out, rounded_to, self._peak)
            self._record(guarded)
            self._peak = guarded.peak
            return False
        # Where nothing cancels, slightly larger weights give the slack at no cost.
        scaled = step.rounding == "slack" and _never_cancels(step, window)
        if scaled:
            relative, least, _ = slack(window.taps)
            factor = 1 + max(relative, least / max(step.result.high, 2**16))
            weights = tuple(weight * factor for weight in weights)
        for product in bands.products(source, weights, out):
            self._record(partial(np.matmul, *product))
        self._peak = None
        return scaled


def _never_cancels(step: TypedPass, window: Pass) -> bool:
    """Also that no weight is so small that a cell's whole share lies within the slack."""
    unsigned = step.source.low >= 0 and window.cval >= 0
    return unsigned and step.result.high < 2**32 and min(window.weights) > 2**-24


def _scalar(value: float, dtype: DType) -> Array:
    """As an array, which a ufunc takes sooner than a number."""
    return np.array(int(value) if dtype.kind in "iuO" else value, dtype)
