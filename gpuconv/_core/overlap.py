"""Whether writing to one host array can change another."""

import os
from typing import Any

import numpy as np


def same_file(a: Any, b: Any) -> bool:
    """Whether two arrays map one file, in which case their addresses say nothing of overlap."""
    first, second = _mapped_file(a), _mapped_file(b)
    return first is not None and first == second


def _mapped_file(array: Any) -> object:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            try:
                status = os.stat(array.filename)
            except OSError:  # Deleted while mapped.
                return array.filename
            return status.st_dev, status.st_ino
        array = array.base
    return None
