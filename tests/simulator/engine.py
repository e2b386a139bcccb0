"""The Python face of engine/: loads a built kernel and runs one launch of it."""

import ctypes
import threading
from collections import defaultdict
from ctypes import POINTER, Structure, c_bool, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import fields
from functools import cache
from pathlib import Path

from . import toolchain
from .counts import ACCESSES, Counts, Site
from .faults import SimulatorFault


class Parameter(Structure):
    _fields_ = ("bytes", c_int), ("pointer", c_bool), ("writable", c_bool)


class Entry(Structure):
    _fields_ = (
        ("run", c_void_p),
        ("image", c_size_t),
        ("image_end", c_size_t),
        ("launch_bound", c_int),
        ("parameter_count", c_int),
        ("parameters", Parameter * 32),
    )


class Buffer(Structure):
    _fields_ = (
        ("start", c_size_t),
        ("bytes", c_size_t),
        ("written", c_void_p),
        ("writers", c_void_p),
        ("argument", c_int),
        ("writable", c_bool),
    )


class _Fault(Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("site", c_size_t),
        ("block", c_uint),
        ("thread", c_uint),
        ("detail", ctypes.c_char * 256),
    )


class _Launch(Structure):
    _fields_ = (
        ("entry", POINTER(Entry)),
        ("arguments", POINTER(c_void_p)),
        ("buffers", POINTER(Buffer)),
        ("buffer_count", c_int),
        ("blocks", c_uint),
        ("blocks_to_run", c_uint),
        ("threads", c_uint),
        ("shared_bytes", c_uint),
        ("counting", c_bool),
        ("patience", ctypes.c_double),
        ("fault", _Fault),
    )


class _Counts(Structure):
    _fields_ = (
        ("site", c_size_t),
        ("access", c_int),
        *((field.name, c_uint64) for field in fields(Counts)),
    )


_engine_lock = threading.Lock()


@cache
def _engine() -> ctypes.CDLL:
    # Global, because that is where the kernels look for their hooks.
    engine = ctypes.CDLL(str(toolchain.build_engine()), mode=ctypes.RTLD_GLOBAL)
    engine.simulator_launch.restype = None
    engine.simulator_counts.restype = POINTER(_Counts)
    return engine


class Program:
    """A kernel's library, loaded."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        with _engine_lock:  # Loading a library calls some of the hooks.
            _engine()
            self.entry = Entry.in_dll(ctypes.CDLL(str(path)), "simulator_entry")
        self.parameters = self.entry.parameters[: self.entry.parameter_count]

    def run(
        self, arguments: list[bytes], buffers: list[Buffer], **settings: float
    ) -> tuple[list[Site], dict[str, Counts]]:
        """Launch with the other fields of `_Launch`. Returns the counts by site and by access."""
        values = [ctypes.create_string_buffer(value, len(value) + 16) for value in arguments]
        launch = _Launch(
            entry=ctypes.pointer(self.entry),
            arguments=(c_void_p * len(values))(*map(ctypes.addressof, values)),
            buffers=(Buffer * len(buffers))(*buffers),
            buffer_count=len(buffers),
            **settings,
        )
        with _engine_lock:
            _engine().simulator_launch(ctypes.byref(launch))
            if launch.fault.kind:
                raise self._explain(launch.fault)
            return self._counts() if launch.counting else ([], {})

    def _source_lines(self, sites: list[int]) -> list[tuple[str, ...]]:
        # A site is a return address, which lies just past its call.
        return toolchain.source_lines(self.path, (site - 1 - self.entry.image for site in sites))

    def _explain(self, fault: _Fault) -> SimulatorFault:
        place = f"{self.name}, block {fault.block}, thread {fault.thread}"
        if self.entry.image <= fault.site < self.entry.image_end:
            place += f", at {' > '.join(self._source_lines([fault.site])[0])}"
        return SimulatorFault(fault.kind.decode(), f"{fault.detail.decode()} ({place})")

    def _counts(self) -> tuple[list[Site], dict[str, Counts]]:
        length = c_int()
        rows = _engine().simulator_counts(ctypes.byref(length))[: length.value]
        addresses = [row.site for row in rows if row.site]
        calls = dict(zip(addresses, self._source_lines(addresses), strict=True))
        totals = dict.fromkeys(ACCESSES, Counts())
        by_site: dict[tuple[tuple[str, ...], str], Counts] = defaultdict(Counts)
        for row in rows:
            access = ACCESSES[row.access]
            counts = Counts(*(getattr(row, field.name) for field in fields(Counts)))
            if row.site:
                by_site[calls[row.site], access] += counts
            else:
                totals[access] = counts
        return [Site(*key, counts) for key, counts in by_site.items()], totals
