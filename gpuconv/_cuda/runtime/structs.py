"""A kernel's `Params` struct from named Python values: its bytes, and a check of its layout."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuconv._core.dtypes import Array, DType

Struct = Mapping[str, Any]
"""The fields by name, in order: numbers, `Divisor`s, structs, or sequences of one of them."""


@dataclass(frozen=True)
class Divisor:
    """A number that the kernel divides by."""

    value: int


def numbers(field: Any) -> Iterator[int | Divisor]:
    """In the order of memory."""
    if isinstance(field, dict | tuple | list):
        for item in field.values() if isinstance(field, dict) else field:
            yield from numbers(item)
    else:
        yield field


def pack(values: Sequence[int | Divisor], index: DType) -> Array:
    """One opaque cell, which CuPy passes by value."""
    bits, words = 8 * index.itemsize, []
    for number in values:
        if isinstance(number, Divisor):
            # Granlund and Montgomery's round-up method; `Divisor::divide` is its other half.
            value = max(1, number.value)
            shift = (value - 1).bit_length()
            words += [number.value, (((1 << shift) - value) << bits) // value + 1, shift]
        else:
            words.append(int(number) % (1 << bits))
    packed = np.array(words, f"u{index.itemsize}")
    return packed.view(f"V{packed.nbytes}")


def layout_check(struct: Struct) -> str:
    """A C++ function that accepts only a struct with these fields, in this order, of these sizes.

    Designated initialisers hold the names and their order, and `sizeof` the rest.
    """
    sizes = []

    def initialiser(field: Any, path: str) -> str:
        words = sum(3 if isinstance(number, Divisor) else 1 for number in numbers(field))
        sizes.append(f"sizeof({path}) == {words} * sizeof(Index)")
        if isinstance(field, dict):
            inner = (f".{name}{initialiser(field[name], f'{path}.{name}')}" for name in field)
            return f"{{{', '.join(inner)}}}"
        if isinstance(field, list) and isinstance(field[0], dict):
            return f"{{{initialiser(field[0], f'{path}[0]')}}}"
        return "{}"

    fields = initialiser(struct, "p")
    return f"[](auto p) {{ return sizeof(decltype(p){fields}) > 0 && {' && '.join(sizes)}; }}"
