"""The state of a simulated machine: its devices, its streams and what was asked of them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime.compiler import Kernel

from .counts import Counts, Site
from .faults import SimulatorFault
from .memory import Allocation, Heap


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    device: int
    stream: Any
    """The `cupy.cuda.Stream` that was current."""
    blocks_run: int
    """Fewer than `blocks` when sampling. The counts are of these alone."""
    sites: list[Site] = field(repr=False)
    counts: dict[str, Counts] = field(repr=False)
    """The whole kernel's, by access: "shared load", "global store" and so on."""


class _Current(threading.local):
    """What each host thread has selected."""

    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Any] = {}
        self.outer_streams: list[tuple[int, Any]] = []


class Machine:
    active: "Machine | None" = None
    """The one that the stand-in `cupy` drives."""

    def __init__(
        self, arch: str, devices: int, memory: int, count: bool, sample: int | None, patience: float
    ) -> None:
        self.arch, self.card = arch, REFERENCE_CARDS[arch]
        self.count, self.sample, self.patience = count, sample, patience
        self.heaps = [Heap(device, memory) for device in range(devices)]
        self.current = _Current()
        self.kernels: dict[Path, Kernel] = {}
        """What each built library is."""
        self.captures: dict[int, list[Callable[[], object]]] = {}
        """The work recorded so far, by the handle of the capturing stream."""
        self.launches: list[Launch] = []
        self.uploads = 0
        self.downloads = 0
        self.synchronisations = 0
        """Calls that make the host wait for the device. Every download is one."""

    @property
    def tracks_writes(self) -> bool:
        return self.sample is None

    @property
    def heap(self) -> Heap:
        return self.heaps[self.current.device]

    def find(self, address: int) -> Allocation | None:
        return next(filter(None, (heap.find(address) for heap in self.heaps)), None)

    def check_device(self, allocation: Allocation, what: str) -> None:
        if allocation.device_id != self.current.device:
            raise SimulatorFault(
                "wrong device",
                f"{what} is on device {allocation.device_id}, "
                f"but device {self.current.device} is current",
            )

    @property
    def recording(self) -> list[Callable[[], object]] | None:
        """The graph that the current stream is capturing, if any."""
        stream = self.current.streams.get(self.current.device)
        return self.captures.get(stream.ptr) if stream else None

    def enqueue(self, work: Callable[[], object]) -> None:
        """Do some of the device's work: now, or whenever the graph being captured is launched."""
        if self.recording is None:
            work()
        else:
            self.recording.append(work)

    def _forbid_capture(self, what: str) -> None:
        if self.captures:
            raise SimulatorFault("capture", f"{what} while a graph is being captured")

    def note_synchronisation(self, what: str) -> None:
        self._forbid_capture(what)
        self.synchronisations += 1

    def note_upload(self) -> None:
        self._forbid_capture("an upload")
        self.uploads += 1

    def note_download(self) -> None:
        self.note_synchronisation("a download")
        self.downloads += 1


def machine() -> Machine:
    if Machine.active is None:
        raise RuntimeError("the stand-in cupy works only inside `with simulated_gpu()`")
    return Machine.active
