"""A block's operations: recorded on views of a thread's scratch, then replayed for its like."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core import caches
from gpuconv._core.chain.arithmetic import PYTHON_INT, TypedFilter, TypedPass
from gpuconv._core.chain.evaluate import evaluate
from gpuconv._core.chain.tape import Tape
from gpuconv._core.dtypes import FLOAT64, Array, DType, check_range
from gpuconv._core.partition import Block
from gpuconv._core.passes import Pass, slack
from gpuconv._core.problem import Shape

from ..runtime.scratch import Scratch, borrow, give_back
from . import bands

SHORT_AXIS = 8
"""NumPy takes as long to start a row as to run through many times this many cells."""

_BYTES = np.dtype(np.uint8)
_CALLS_PER_CHECKPOINT = 256
_OWN_SCRATCH_BYTES = 80 << 10
"""A program that needs no more keeps it, since borrowing would be a sixth of its time."""
_divide_whole = np.frompyfunc(lambda a, b: a // b if a >= 0 else -(-a // b), 2, 1)
"""Divides Python's integers, and truncates."""

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Load = tuple[Array, int, tuple[slice, ...]]
Operation = Callable[[], Any]


class Recording(Tape):
    """Its buffers are slots of one size, so that a few serve every pass and stay in cache."""

    def __init__(
        self, order: Shape, slot_bytes: int, scratch: Scratch, matmul: bands.Matmul = np.matmul
    ) -> None:
        super().__init__(order)
        self._scratch, self._slot_bytes, self._matmul = scratch, slot_bytes, matmul
        self._slots: list[Array] = []
        self._parts: list[tuple[list[Load], list[Operation]]] = [([], [])]
        """Loads, which depend on the input, each time followed by operations, which do not."""
        self._peak: bands.Peak | None = None
        """Set while the latest result came from guarded products."""

    def replay(self, sources: Sequence[Array]) -> None:
        """Run what was recorded, on the input of each branch."""
        for loads, calls in self._parts:
            for target, branch, index in loads:
                target[...] = sources[branch][index]
            for call in calls:
                call()

    def _record(self, call: Operation) -> None:
        calls = self._parts[-1][1]
        calls.append(call)
        if len(calls) % _CALLS_PER_CHECKPOINT == 0:
            calls.append(self._scratch.checkpoint)

    def spare(self, cells: int, dtype: DType, *live: Any) -> Array:
        if dtype == PYTHON_INT:
            return np.zeros(cells, dtype)
        taken = [id(buffer.base) for buffer in (*live, *self.held) if buffer is not None]
        nbytes = cells * dtype.itemsize
        slot = next((s for s in self._slots if id(s.base) not in taken and len(s) >= nbytes), None)
        if slot is None:
            size = max(nbytes, self._slot_bytes)
            slot = self._scratch.array(f"slot {len(self._slots)}", (size,), _BYTES)
            self._slots.append(slot)
        return slot[:nbytes].view(dtype)

    def view(self, buffer: Array, shape: Shape, steps: Shape) -> Array:
        strides = [step * buffer.itemsize for step in steps]
        if buffer.dtype == PYTHON_INT:
            return as_strided(buffer, shape, strides)
        return np.ndarray(shape, buffer.dtype, buffer, 0, strides)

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

    def apply(self, ufunc: str, *operands: Any, out: Array) -> None:
        exact = ufunc == "divide" and out.dtype == PYTHON_INT
        arrays = [a if isinstance(a, np.ndarray) else _scalar(a, out.dtype) for a in operands]
        namespace = np.ndarray if ufunc == "clip" else np  # `np.clip` only adds overhead.
        function = _divide_whole if exact else getattr(namespace, ufunc)
        self._record(partial(function, *arrays, out=out))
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
            guarded = bands.GuardedProducts(
                source, weights, out, rounded_to, self._peak, self._matmul
            )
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
            self._record(partial(self._matmul, *product))
        self._peak = None
        return scaled


class BlockProgram:
    """All that is done for one block of a filter."""

    def __init__(
        self,
        filter: TypedFilter,
        block: Block,
        shape: Shape,
        order: Shape,
        slot_bytes: int,
        matmul: bands.Matmul,
        scratch: Scratch,
    ) -> None:
        tape = Recording(order, slot_bytes, scratch, matmul)
        result = evaluate(tape, filter, block, shape)
        self._replay, self._result, self._dtype = tape.replay, tape.view(*result), filter.dtype
        self._checked = result.buffer if filter.checked else None
        # A copy's inner loop follows the target's last axis, however short that is.
        last = len(shape) - 1
        self._by_plane = order[-1] != last and len(block[last]) < SHORT_AXIS

    def run(self, sources: Sequence[Array], out: Array) -> None:
        """Fill a block of the output, from the input of each branch."""
        self._replay(sources)
        if (cells := self._checked) is not None:
            check_range(cells.item(cells.argmin()), cells.item(cells.argmax()), self._dtype)
        if self._by_plane:
            for plane in range(out.shape[-1]):
                out[..., plane] = self._result[..., plane]
        else:
            out[...] = self._result


class Runnable(Protocol[P, R]):
    def run(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


def on_calling_thread(
    bind: Callable[[Scratch], Runnable[P, R]], scratch_bytes: int
) -> Callable[P, R]:
    """What runs a program without the thread pool, for calls too short to repay that."""
    idle: list[Runnable[P, R]] = []

    @np.errstate(all="ignore")
    def in_shared_scratch(*args: P.args, **kwargs: P.kwargs) -> R:
        scratch = borrow()
        result = scratch.bound(bind).run(*args, **kwargs)
        give_back(scratch)
        return result

    @np.errstate(all="ignore")
    def in_own_scratch(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            program = idle.pop()
        except IndexError:  # This is the first call, or another thread is making one.
            caches.charge(scratch_bytes)
            program = bind(Scratch())
        result = program.run(*args, **kwargs)
        idle.append(program)
        return result

    return in_own_scratch if scratch_bytes <= _OWN_SCRATCH_BYTES else in_shared_scratch


def _never_cancels(step: TypedPass, window: Pass) -> bool:
    """Whether no product is negative, and no weight so small that its product is mere slack."""
    unsigned = step.source.low >= 0 and window.cval >= 0
    return unsigned and step.result.high < 2**32 and min(window.weights) > 2**-24


def _scalar(value: float, dtype: DType) -> Array:
    """A number as a 0-d array, which a ufunc takes with less overhead."""
    return np.array(int(value) if dtype.kind in "iuO" else value, dtype)
