"""Whether writing to one array can change another, through memory or through a mapped file."""

import os
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .dtypes import Array

_MAPS = "/proc/self/maps"
_SMALL_BYTES = 1 << 18
"""Copying this much costs less than finding out which file is behind it."""
_MAX_WORK: Any = 10_000
"""Steps of NumPy's exact test, after which two arrays are taken to overlap."""


class _AtAddress:
    """An array's cells at some address, for NumPy to compare or to view."""

    def __init__(self, array: Any, address: int) -> None:
        self.owner = array
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": array.strides,
            "typestr": f"|V{array.dtype.itemsize}",
            "data": (address, False),
        }


class _Private(_AtAddress):
    """Marks memory that is known not to map a file."""


def private(array: Array) -> Array:
    """A view of another library's fresh allocation, which needs no search for a file behind it."""
    return np.asarray(_Private(array, array.ctypes.data)).view(array.dtype) if array.size else array


def _share(a: Any, b: Any) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))
    except np.exceptions.TooHardError:
        return True


def overlaps(a: Any, b: Any) -> bool:
    """For NumPy and CuPy arrays. It may say yes for a small `a` that is cheaper to copy."""
    on_host = isinstance(a, np.ndarray), isinstance(b, np.ndarray)
    if not (a.size and b.size) or on_host[0] != on_host[1]:
        return False
    if not any(on_host):  # CuPy's own test compares allocations, and DLPack imports have their own.
        return _share(*(np.asarray(_AtAddress(array, array.data.ptr)) for array in (a, b)))
    return _share(a, b) or _same_file(a, b)


def _same_file(a: Any, b: Any) -> bool:
    """Whether two arrays hold the same bytes of a file, whatever their addresses."""
    if not (_may_be_mapped(b) and _may_be_mapped(a)):
        return False
    if a.nbytes <= _SMALL_BYTES:
        return True
    if not os.path.exists(_MAPS):  # Only a memmap can then say which file it has.
        files = _named_file(a), _named_file(b)
        return None in files or files[0] == files[1]
    (first, in_first), (second, in_second) = _in_files(a, b)
    return first is not None and first == second and _share(in_first, in_second)


def _bases(array: Any) -> list[Any]:
    chain = [array]
    while isinstance(chain[-1], np.ndarray) and chain[-1].base is not None:
        chain.append(chain[-1].base)
    return chain


def _may_be_mapped(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or array.base is None:
        return False
    return not isinstance(_bases(array)[-1], np.ndarray | _Private | bytes | bytearray)


def _named_file(array: Array) -> object:
    for base in _bases(array):
        if isinstance(base, np.memmap) and base.filename and os.path.exists(base.filename):
            status = os.stat(base.filename)
            return status.st_dev, status.st_ino
    return None


def _in_files(*arrays: Array) -> list[tuple[object, Array]]:
    """Each array's file, if it has one, and a stand-in whose addresses are offsets in that file."""
    found: list[tuple[object, Array]] = [(None, array) for array in arrays]
    lowest = [byte_bounds(array)[0] for array in arrays]
    with open(_MAPS, "rb") as maps:
        for line in maps:
            span, _, offset, device, inode = line.split(None, 5)[:5]
            if not int(inode):  # Anonymous memory.
                continue
            start, stop = (int(end, 16) for end in span.split(b"-"))
            for number, array in enumerate(arrays):
                if start <= lowest[number] < stop:
                    # NumPy takes an address of 0 for none.
                    address = array.ctypes.data - start + int(offset, 16) + 4096
                    found[number] = (device, inode), np.asarray(_AtAddress(array, address))
    return found
