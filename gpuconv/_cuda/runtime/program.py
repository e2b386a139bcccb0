"""A call's launches, recorded once on tensors and replayed on pointers.

Building a GPU algorithm is recording it into a `Program`. Steps that depend only on the weight are
marked, so that a prepared operator runs them once.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.algorithm import require
from gpuconv._core.constants import already_derived, derived, is_constant
from gpuconv._core.dtypes import INT64, Array, DType
from gpuconv._core.geometry import round_up
from gpuconv._core.problem import Shape
from gpuconv._cuda.model import LAUNCH_SECONDS, Card

from . import structs
from .compiler import Kernel
from .device import Runtime
from .structs import Divisor as Divisor
from .structs import Struct
from .tensor import Tensor

WORKSPACE, DERIVED = -1, -2
"""The slots of a program's scratch, and of what it derives from the weight alone."""

INT32 = np.dtype(np.int32)
_PARAMETER_BYTES = 4096
NARROW = 2**30
"""Numbers below this leave 32-bit indices room for a tile's overhang."""


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    tensors: tuple[Tensor | None, ...]
    params: Array
    seconds: float
    derives: bool = False
    """Whether it depends only on the weight."""

    @property
    def identity(self) -> Hashable:
        return self.kernel, self.blocks, self.tensors, self.params.tobytes()


class ArrayStep(NamedTuple):
    """Work done with CuPy's own functions: ``function(runtime, *arrays)``."""

    function: Callable[..., None]
    tensors: tuple[Tensor | None, ...]
    seconds: float
    derives: bool = False

    @property
    def identity(self) -> Hashable:
        return self.function, self.tensors


Replay = Callable[[Sequence[Any]], None]
"""Takes one CuPy array for each slot."""


class Program:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.steps: list[Launch | ArrayStep] = []
        self.nbytes = {WORKSPACE: 0, DERIVED: 0}
        self.weight_slot: int | None = None
        self.extent = 0
        """The largest position that a window of the problem reaches, which indices must hold."""
        self._flag: Tensor | None = None
        self._deriving = False

    def blank(self) -> "Program":
        """A program with no steps, in which to try some out."""
        trial = Program(self.card)
        trial.extent = self.extent
        return trial

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def repairs_nans(self) -> bool:
        return self._flag is not None

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        slot = DERIVED if self._deriving else WORKSPACE
        tensor = Tensor.dense(slot, shape, dtype, self.nbytes[slot])
        self.nbytes[slot] += round_up(prod(shape) * dtype.itemsize, 256)
        return tensor

    @contextmanager
    def derived_from(self, tensor: Tensor) -> Iterator[None]:
        """Steps recorded inside read only `tensor`, and write only scratch that is made inside.

        If it is the weight, or was derived from it, a prepared operator runs them once.
        """
        outer = self._deriving
        self._deriving = tensor.slot in (self.weight_slot, DERIVED) and self._flag is None
        yield
        self._deriving = outer

    @contextmanager
    def repairing_nans(self, flag: Tensor) -> Iterator[None]:
        """Launches recorded inside do nothing unless an earlier step has set `flag`.

        That step has written the result, and all but its NaNs may stay as they are.
        """
        self._flag, first = flag, len(self.steps)
        yield
        self._flag = None
        self.steps[first:] = [step._replace(seconds=LAUNCH_SECONDS) for step in self.steps[first:]]

    def launch(
        self,
        name: str,
        constants: Mapping[str, Any],
        tensors: Sequence[Tensor | None],
        params: Struct,
        *,
        blocks: int,
        threads: int,
        seconds: float,
        shared_bytes: int = 0,
        contract: bool = True,
        hopper: bool = False,
        extent: int = 0,
    ) -> None:
        """Record a launch of ``kernels/{name}.cu``. `params` are the fields of its `Params`.

        `extent` is a number that indices must hold, if the tensors and `params` do not show it.
        """
        if not blocks:
            return
        require(shared_bytes <= self.card.shared_per_block and blocks < 2**31)
        numbers = structs.numbers(params)
        sizes = [
            max(t.size, (t.extent.stop - t.extent.start) // t.dtype.itemsize) for t in tensors if t
        ]
        indices = [n for n in numbers if not isinstance(n, np.ndarray)]
        values = [abs(n.value if isinstance(n, Divisor) else n) for n in indices]
        narrow = max(self.extent, extent, blocks * threads, *sizes, *values) < NARROW
        index = INT32 if narrow else INT64
        packed = structs.pack(numbers, index)
        require(packed.nbytes + 8 * (1 + len(tensors)) <= _PARAMETER_BYTES)
        check = structs.layout_check(params)
        launch = {"THREADS": threads, "SHARED_BYTES": shared_bytes, "MATCHES_PYTHON": check}
        kernel = Kernel(
            name,
            tuple({"Index": index, **launch, **constants}.items()),
            f"sm_{self.card.arch}{'a' if hopper else ''}",
            contract,
        )
        arguments = self._flag, *tensors
        self.steps.append(Launch(kernel, blocks, arguments, packed, seconds, self._deriving))

    def call(
        self, function: Callable[..., None], tensors: Sequence[Tensor | None], seconds: float
    ) -> None:
        """Record ``function(runtime, *arrays)``, where the arrays are the tensors."""
        self.steps.append(ArrayStep(function, tuple(tensors), seconds, self._deriving))

    def bind(self, gpu: Runtime) -> Replay:
        """Load the kernels on the current device."""
        every = [_bind_step(step, gpu) for step in self.steps]
        once = [bound for bound, step in zip(every, self.steps, strict=True) if step.derives]
        rest = [bound for bound in every if bound not in once]
        # A frozenset remembers its hash.
        identity = frozenset(enumerate(step.identity for step in self.steps if step.derives))
        workspace, kept, slot = self.nbytes[WORKSPACE], self.nbytes[DERIVED], self.weight_slot

        def run(steps: list[_Bound], arrays: Sequence[Any], *scratch: Any) -> None:
            memory = [*[array.data for array in arrays], *scratch]
            pointers = [block.ptr for block in memory]
            for step in steps:
                step(memory, pointers)

        def derive(arrays: Sequence[Any]) -> Any:
            block = gpu.scratch(kept)
            run(once, arrays, block, block)
            gpu.synchronise()  # Later calls may come on any stream.
            return block

        def replay(arrays: Sequence[Any]) -> None:
            if once and slot is not None and is_constant(weight := arrays[slot]):
                block = already_derived(weight, identity)
                if block is None and not gpu.capturing():
                    block = derived(weight, identity, lambda: derive(arrays))
                if block is not None:
                    return run(rest, arrays, block, gpu.scratch(workspace) if workspace else block)
            if workspace or kept:
                block = gpu.scratch(kept + workspace)
                return run(every, arrays, block, block + kept)
            return run(every, arrays)

        return replay


_Bound = Callable[[list[Any], list[int]], None]
"""A step that takes each slot's memory, and the same as addresses."""


def _bind_step(step: Launch | ArrayStep, gpu: Runtime) -> _Bound:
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
