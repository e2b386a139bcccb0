"""The state of a simulated machine: its devices, its streams and what was asked of them."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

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
        self.entered: dict[int, list[Any]] = {}
        """By device, the streams of the `with` blocks that are open."""
        self.allocator: Callable[[int], Any] | None = None


class Machine:
    active: "Machine | None" = None
    """The one that the stand-in `cupy` drives."""

    def __init__(
        self, arch: str, devices: int, memory: int, count: bool, sample: int | None, patience: float
    ) -> None:
        self.arch, self.card = arch, REFERENCE_CARDS[arch]
        self.count, self.sample, self.patience = count, sample, patience
        self.heaps = [Heap(device, memory) for device in range(devices)]
        self.cards = [self.card] * devices
        """What each device reports. Only one like the first can run kernels."""
        self.busy: set[int] = set()
        """The devices that refuse to make a context."""
        self.contexts: set[int] = set()
        self.pinned: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self.unfinished: dict[tuple[int, int], list[Callable[[], None]]] = {}
        """For each device and stream with work that nobody has waited for, what happens by then."""
        self.current = _Current()
        self.kernels: dict[Path, Kernel] = {}
        """What each built library is."""
        self.captures: dict[int, list[Callable[[], object]]] = {}
        """The work recorded so far, by the handle of the capturing stream."""
        self.launches: list[Launch] = []
        self.uploads = 0
        self.downloads = 0
        self.synchronisations = 0
        """Calls that make the host wait for the device. A blocking download is one."""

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
            self.by_the_next_wait(None)
            work()
        else:
            self.recording.append(work)

    def start_context(self) -> bool:
        """Whether the current device has a context now."""
        if self.current.device not in self.busy:
            self.contexts.add(self.current.device)
        return self.current.device in self.contexts

    def is_pinned(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, block) for block in list(self.pinned.values()))

    def _queue(self, stream: Any = None) -> tuple[int, int]:
        stream = stream or self.current.streams.get(self.current.device)
        return self.current.device, stream.ptr if stream else 0

    def by_the_next_wait(self, finish: Callable[[], None] | None) -> None:
        """Note work on the current stream, and any part of it that the host sees only later."""
        self.unfinished.setdefault(self._queue(), []).extend(filter(None, [finish]))

    def _forbid_capture(self, what: str) -> None:
        if self.captures:
            raise SimulatorFault("capture", f"{what} while a graph is being captured")

    def note_synchronisation(self, what: str, stream: Any = None, everything: bool = False) -> None:
        self._forbid_capture(what)
        self.synchronisations += 1
        for queue in list(self.unfinished) if everything else [self._queue(stream)]:
            for finish in self.unfinished.pop(queue, ()):
                finish()

    def note_upload(self) -> None:
        self._forbid_capture("an upload")
        self.uploads += 1

    def note_download(self, blocking: bool = True) -> None:
        self.note_synchronisation("a download") if blocking else self._forbid_capture("a download")
        self.downloads += 1


def machine() -> Machine:
    if Machine.active is None:
        raise RuntimeError("the stand-in cupy works only inside `with simulated_gpu()`")
    return Machine.active
