"""`RawModule` and `RawKernel`: the host's checks on a launch."""

import operator
from pathlib import Path
from typing import Any

import numpy as np

from ..engine import Buffer, Program
from ..faults import SimulatorFault
from ..machine import Launch, machine
from ..memory import Allocation, lazy_zeros
from .arrays import ndarray
from .cuda import get_current_stream
from .pointers import MemoryPointer

# From the CUDA programming guide, and not from gpuconv's tables, which they are there to check.
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_PARAMETER_BYTES = 4096
DEFAULT_SHARED_BYTES = 48 << 10
MAX_SHARED_BYTES = {"sm_75": 64 << 10, "sm_80": 163 << 10, "sm_90": 227 << 10, "sm_120": 99 << 10}

_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def _as_bytes(argument: Any) -> bytes:
    """An argument as CuPy passes it, whatever the kernel expects."""
    if isinstance(argument, ndarray):
        argument = argument.data
    if argument is None or isinstance(argument, MemoryPointer):
        argument = int(argument or 0)
    if type(argument) in _PYTHON_SCALARS:
        argument = _PYTHON_SCALARS[type(argument)](argument)
    if not isinstance(argument, np.generic | np.ndarray):
        raise TypeError(f"Unsupported type {type(argument)}")
    if argument.size != 1:
        raise TypeError(f"a numpy.ndarray of shape {argument.shape} cannot be passed by value")
    return argument.tobytes()


def _extent(dimensions: tuple[int, ...], what: str, limit: int) -> int:
    if not isinstance(dimensions, tuple):
        raise TypeError(f"the {what} must be a tuple, not {dimensions!r}")
    first, *others = map(operator.index, dimensions)
    if any(other != 1 for other in others):
        raise NotImplementedError(f"the simulator's {what} has one dimension, not {dimensions}")
    # CuPy would run an empty grid as one block.
    if not 1 <= first <= limit:
        raise SimulatorFault("launch limit", f"a {what} of {first} is outside 1 to {limit}")
    return first


class RawModule:
    def __init__(self, *, path: str) -> None:
        self.path = Path(path)

    def get_function(self, name: str) -> "RawKernel":
        return RawKernel(self.path, name)


class RawKernel:
    def __init__(self, path: Path, name: str) -> None:
        self.name, self._kernel = name, machine().kernels[path]
        if name != self._kernel.entry:
            raise LookupError(f"{self._kernel.name}.cu has no function {name}")
        if self._kernel.target.removesuffix("a") != machine().arch:
            raise SimulatorFault(
                "wrong architecture", f"{name} is for {self._kernel.target}, not {machine().arch}"
            )
        self._program = Program(path, name)
        self._shared_limits: dict[int, int] = {}

    @property
    def max_dynamic_shared_size_bytes(self) -> int:
        return self._shared_limits.get(machine().current.device, DEFAULT_SHARED_BYTES)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size: int) -> None:
        limit = MAX_SHARED_BYTES[machine().arch]
        if size > limit:
            raise SimulatorFault(
                "launch limit", f"{size} bytes of shared memory, and {machine().arch} has {limit}"
            )
        self._shared_limits[machine().current.device] = size

    def __call__(
        self, grid: tuple[int, ...], block: tuple[int, ...], args: Any, *, shared_mem: int = 0
    ) -> None:
        gpu = machine()
        blocks = _extent(grid, "grid", MAX_BLOCKS)
        threads = _extent(block, "block", min(MAX_THREADS, self._program.entry.launch_bound))
        if not 0 <= shared_mem <= self.max_dynamic_shared_size_bytes:
            raise SimulatorFault(
                "launch limit",
                f"{shared_mem} bytes of shared memory, and {self.name} has "
                f"{self.max_dynamic_shared_size_bytes} enabled on this device",
            )
        arguments = self._pack(args)
        reachable = self._reachable(arguments)
        blocks_run = min(blocks, gpu.sample or blocks)

        def run() -> None:
            buffers, _keep_alive = _buffers(reachable, gpu.tracks_writes)
            counts = self._program.run(
                arguments,
                buffers,
                blocks=blocks,
                blocks_to_run=blocks_run,
                threads=threads,
                shared_bytes=shared_mem,
                counting=gpu.count,
                patience=gpu.patience,
            )
            place = gpu.current.device, get_current_stream()
            gpu.launches.append(
                Launch(self._kernel, blocks, threads, shared_mem, *place, blocks_run, *counts)
            )

        gpu.enqueue(run)

    def _pack(self, args: Any) -> list[bytes]:
        arguments = [_as_bytes(argument) for argument in args]
        given = [len(argument) for argument in arguments]
        expected = [parameter.bytes for parameter in self._program.parameters]
        if given != expected:
            raise SimulatorFault("arguments", f"{self.name} takes {expected} bytes, not {given}")
        if sum(given) > MAX_PARAMETER_BYTES:
            raise SimulatorFault("launch limit", f"{sum(given)} bytes of arguments")
        return arguments

    def _reachable(self, arguments: list[bytes]) -> dict[Allocation, tuple[int, bool]]:
        """Each allocation's first argument, and whether any of its arguments is writable."""
        reachable: dict[Allocation, tuple[int, bool]] = {}
        for index, parameter in enumerate(self._program.parameters):
            address = int.from_bytes(arguments[index], "little") if parameter.pointer else 0
            if not address:
                continue
            what = f"argument {index} of {self.name}"
            allocation = machine().find(address)
            if allocation is None:
                raise SimulatorFault("out of bounds", f"{what} points to freed or host memory")
            machine().check_device(allocation, what)
            first, writable = reachable.get(allocation, (index, False))
            reachable[allocation] = first, writable or parameter.writable
        return reachable


def _buffers(
    reachable: dict[Allocation, tuple[int, bool]], tracked: bool
) -> tuple[list[Buffer], list[np.ndarray]]:
    """The engine's view of the allocations, and the arrays that it needs during the launch."""
    buffers, writers = [], []
    for allocation, (argument, writable) in reachable.items():
        buffer = Buffer(allocation.ptr, allocation.size, argument=argument, writable=writable)
        if tracked:
            buffer.written = allocation.written.ctypes.data
        if tracked and writable:
            writers.append(lazy_zeros(4 * allocation.size))
            buffer.writers = writers[-1].ctypes.data
        buffers.append(buffer)
    return buffers, writers
