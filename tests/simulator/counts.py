"""What a launch did to memory, as written in the source: nvcc may merge or drop accesses."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

ACCESSES = "shared load", "shared store", "global load", "global store"


@dataclass(frozen=True)
class Counts:
    requests: int = 0
    """Instructions, each issued by a warp."""
    conflicts: int = 0
    """Shared memory's extra wavefronts from bank conflicts."""
    bytes: int = 0
    """The distinct bytes of each request, summed."""
    sectors: int = 0
    """The distinct 32-byte sectors of each global request, summed."""
    block_bytes: int = 0
    block_sectors: int = 0
    """The same two for each block instead, as if its cache kept everything."""
    uncounted: int = 0
    """Copies, by one thread each, of structs that no single instruction can move."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Site(NamedTuple):
    """One access in the source, reached through one chain of calls."""

    calls: tuple[str, ...]
    """Each as `file:line`, from the kernel's function inward."""
    access: str
    counts: Counts

    @property
    def line(self) -> str:
        """Where the kernel's own function makes the access, or the call that leads to it."""
        return self.calls[0]


def total(sites: Iterable[Site]) -> Counts:
    """A sector that a block touches at two of the sites is in `block_sectors` twice."""
    return sum((site.counts for site in sites), Counts())
