"""A call's launches, recorded once on tensors and replayed on pointers.

Algorithms are functions that append to a `Program`. Each launch carries a modelled time, so
recording an algorithm is also how its cost is found: there is no second description to keep true.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.dtypes import INT64, Array, DType
from gpuconv._core.geometry import round_up
from gpuconv._core.problem import Operands, Problem, Shape
from gpuconv._cuda.model import LAUNCH_SECONDS, Card

from .compiler import Kernel
from .device import Runtime
from .tensor import Tensor

WORKSPACE = -1
"""The slot of a program's scratch memory: the last pointer."""

INT32 = np.dtype(np.int32)
_PARAMETER_BYTES = 4096
_NARROW = 2**30
"""Numbers below this leave 32-bit indices room for a tile's overhang."""


class Unsupported(Exception):
    """An algorithm cannot run a problem."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@dataclass(frozen=True)
class Divisor:
    """A parameter that the kernel divides by."""

    value: int


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    tensors: tuple[Tensor | None, ...]
    params: Array
    seconds: float


class ArrayStep(NamedTuple):
    """Work done with CuPy's own functions: ``function(runtime, *arrays)``."""

    function: Callable[..., None]
    tensors: tuple[Tensor | None, ...]
    seconds: float


Record = Callable[["Program", Problem, Operands[Any]], None]
"""An algorithm. It raises `Unsupported`, judging by the problem and the card, or records."""


class Program:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.steps: list[Launch | ArrayStep] = []
        self.workspace = 0
        """Bytes of scratch."""
        self.extent = 0
        """The largest position that a window of the problem reaches, which indices must hold."""
        self._flag: Tensor | None = None

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        tensor = Tensor.dense(WORKSPACE, shape, dtype, self.workspace)
        self.workspace += round_up(prod(shape) * dtype.itemsize, 256)
        return tensor

    @contextmanager
    def only_if(self, flag: Tensor) -> Iterator[None]:
        """Launches recorded inside do nothing unless an earlier step has set `flag`."""
        self._flag, first = flag, len(self.steps)
        yield
        self._flag = None
        self.steps[first:] = [step._replace(seconds=LAUNCH_SECONDS) for step in self.steps[first:]]

    def launch(
        self,
        name: str,
        constants: Mapping[str, Any],
        tensors: Sequence[Tensor | None],
        params: Sequence[Any],
        *,
        blocks: int,
        threads: int,
        seconds: float,
        shared_bytes: int = 0,
        contract: bool = True,
        hopper: bool = False,
        extent: int = 0,
    ) -> None:
        """Record a launch of ``kernels/{name}.cu``. `params` nest as the kernel's `Params` do.

        `extent` is a number that indices must hold, if the tensors and `params` do not show it.
        """
        if not blocks:
            return
        require(shared_bytes <= self.card.shared_per_block and blocks < 2**31)
        numbers = list(_flatten(params))
        sizes = [max(t.size, len(t.extent) // t.dtype.itemsize) for t in tensors if t]
        values = [abs(n.value if isinstance(n, Divisor) else n) for n in numbers]
        narrow = max(self.extent, extent, blocks * threads, *sizes, *values) < _NARROW
        index = INT32 if narrow else INT64
        packed = _pack(numbers, index)
        require(packed.nbytes + 8 * (1 + len(tensors)) <= _PARAMETER_BYTES)
        launch = {"THREADS": threads, "SHARED_BYTES": shared_bytes, "PARAMS_BYTES": packed.nbytes}
        kernel = Kernel(
            name,
            tuple({"Index": index, **launch, **constants}.items()),
            f"sm_{self.card.arch}{'a' if hopper else ''}",
            contract,
        )
        self.steps.append(Launch(kernel, blocks, (self._flag, *tensors), packed, seconds))

    def call(
        self, function: Callable[..., None], tensors: Sequence[Tensor | None], seconds: float
    ) -> None:
        """Record ``function(runtime, *arrays)``, where the arrays are the tensors."""
        self.steps.append(ArrayStep(function, tuple(tensors), seconds))

    def cheapest(self, options: Iterable[Callable[..., None]], *args: Any) -> None:
        """Record whichever ``option(program, *args)`` is modelled to be the fastest."""
        trials = []
        for record in options:
            trial = copy(self)
            trial.steps = self.steps.copy()
            with suppress(Unsupported):
                record(trial, *args)
                trials.append(trial)
        require(trials)
        vars(self).update(vars(min(trials, key=lambda trial: trial.seconds)))

    def bind(self, gpu: Runtime) -> Callable[[Sequence[Any]], None]:
        """Load the kernels on the current device. The result takes one CuPy array for each slot."""
        steps = [_bind_step(step, gpu) for step in self.steps]
        workspace, allocate = self.workspace, gpu.scratch

        def replay(arrays: Sequence[Any]) -> None:
            memory = [array.data for array in arrays]
            if workspace:
                memory.append(allocate(workspace))
            pointers = [block.ptr for block in memory]
            for step in steps:
                step(memory, pointers)

        return replay


def _bind_step(step: Launch | ArrayStep, gpu: Runtime) -> Callable[[Any, list[int]], None]:
    if isinstance(step, ArrayStep):

        def call(memory: Any, _: list[int]) -> None:
            views = (
                t and gpu.cupy.ndarray(t.shape, t.dtype, memory[t.slot] + t.offset, t.strides)
                for t in step.tensors
            )
            step.function(gpu, *views)

        return call

    function, params, shared = gpu.function(step.kernel), step.params, step.kernel["SHARED_BYTES"]
    grid, block = (step.blocks,), (step.kernel["THREADS"],)
    places = [(t.slot, t.offset) if t and t.size else None for t in step.tensors]

    def launch(_: Any, pointers: list[int]) -> None:
        addresses = [pointers[place[0]] + place[1] if place else 0 for place in places]
        function(grid, block, (*addresses, params), shared_mem=shared)

    return launch


def _flatten(params: Iterable[Any]) -> Iterator[Any]:
    for item in params:
        if isinstance(item, tuple | list):
            yield from _flatten(item)
        else:
            yield item


def _pack(numbers: Sequence[Any], index: DType) -> Array:
    """One opaque cell, which CuPy passes by value."""
    bits, words = 8 * index.itemsize, []
    for number in numbers:
        if isinstance(number, Divisor):
            # Granlund and Montgomery's round-up method; `Divisor::divide` is its other half.
            value = max(1, number.value)
            shift = (value - 1).bit_length()
            words += [number.value, (((1 << shift) - value) << bits) // value + 1, shift]
        else:
            words.append(int(number) % (1 << bits))
    packed = np.array(words, f"u{index.itemsize}")
    return packed.view(f"V{packed.nbytes}")
