"""A kernel's `Params` struct from named Python values: its bytes, and a check of its layout."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType

Struct = Mapping[str, Any]
"""The fields by name, in order: numbers, `Divisor`s, structs, or sequences of one of them.

A NumPy array keeps its own dtype. It must be the first field of the outermost struct.
"""


@dataclass(frozen=True)
class Divisor:
    """A number that the kernel divides by."""

    value: int


def numbers(field: Any) -> Iterator[int | Divisor | Array]:
    """In the order of memory."""
    if isinstance(field, dict | tuple | list):
        for item in field.values() if isinstance(field, dict) else field:
            yield from numbers(item)
    else:
        yield field


def pack(values: Sequence[int | Divisor | Array], index: DType) -> Array:
    """One opaque cell, which CuPy passes by value."""
    bits, words, arrays = 8 * index.itemsize, [], []
    for number in values:
        if isinstance(number, np.ndarray):
            arrays.append(number)
        elif isinstance(number, Divisor):
            # Granlund and Montgomery's round-up method; `Divisor::divide` is its other half.
            value = max(1, number.value)
            shift = (value - 1).bit_length()
            words += [number.value, (((1 << shift) - value) << bits) // value + 1, shift]
        else:
            words.append(int(number) % (1 << bits))
    packed: Array = np.array(words, f"u{index.itemsize}")
    if arrays:
        fields = [("", array.dtype, array.shape) for array in (*arrays, packed)]
        padded = np.zeros(1, np.dtype(fields, align=True))
        padded[0] = (*arrays, packed)
        packed = padded
    return packed.view(f"V{packed.nbytes}")


def layout_check(struct: Struct) -> str:
    """A C++ function that accepts only a struct with these fields, in this order, of these sizes.

    Designated initialisers hold the names and their order, and `sizeof` the rest.
    """
    sizes = []

    def initialiser(field: Any, path: str) -> str:
        arrays = [number for number in numbers(field) if isinstance(number, np.ndarray)]
        words = sum(3 if isinstance(number, Divisor) else 1 for number in numbers(field))
        size = f"{words - len(arrays)} * sizeof(Index) + {sum(array.nbytes for array in arrays)}"
        if arrays and isinstance(field, dict):  # Either may leave the other misaligned.
            sizes.append(f"sizeof({path}) - ({size}) < alignof(decltype({path}))")
        else:
            sizes.append(f"sizeof({path}) == {size}")
        if isinstance(field, dict):
            inner = (f".{name}{initialiser(field[name], f'{path}.{name}')}" for name in field)
            return f"{{{', '.join(inner)}}}"
        if isinstance(field, list) and isinstance(field[0], dict):
            return f"{{{initialiser(field[0], f'{path}[0]')}}}"
        return "{}"

    fields = initialiser(struct, "p")
    return f"[](auto p) {{ return sizeof(decltype(p){fields}) > 0 && {' && '.join(sizes)}; }}"
