"""A kernel's `Params` struct from named Python values: its bytes, and a check of its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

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


def numbers(field: Any) -> list[int | Divisor | Array]:
    """In the order of memory."""
    found: list[int | Divisor | Array] = []
    for item in field.values() if isinstance(field, dict) else field:
        found += numbers(item) if isinstance(item, (dict, tuple, list)) else [item]
    return found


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


class _Layout(NamedTuple):
    words: int
    """Of the kernel's `Index`."""
    nbytes: int = 0
    """Of NumPy arrays."""
    fields: tuple[tuple[str, "_Layout"], ...] = ()
    """Of a struct. An array of structs has one, with no name."""


def _layout(field: Any) -> _Layout:
    if isinstance(field, dict):
        fields = tuple([(name, _layout(inner)) for name, inner in field.items()])
        return _Layout(
            sum([f.words for _, f in fields]), sum([f.nbytes for _, f in fields]), fields
        )
    if isinstance(field, (tuple, list)):
        each = _layout(field[0])
        return _Layout(len(field) * each.words, 0, (("", each),) if each.fields else ())
    if isinstance(field, np.ndarray):
        return _Layout(0, field.nbytes)
    return _DIVISOR if isinstance(field, Divisor) else _NUMBER


_NUMBER, _DIVISOR = _Layout(1), _Layout(3)


def layout_check(struct: Struct) -> str:
    """A C++ function that accepts only a struct of these fields, in this order and size."""
    return _check(_layout(struct))


@cache
def _check(whole: _Layout) -> str:
    """Designated initialisers hold the names and their order, and `sizeof` the rest."""
    sizes = []

    def initialiser(layout: _Layout, path: str) -> str:
        size = f"{layout.words} * sizeof(Index) + {layout.nbytes}"
        if layout.nbytes and layout.fields:  # Either kind may leave the other misaligned.
            sizes.append(f"sizeof({path}) - ({size}) < alignof(decltype({path}))")
        else:
            sizes.append(f"sizeof({path}) == {size}")
        inner = (
            f".{name}{initialiser(field, f'{path}.{name}')}"
            if name
            else initialiser(field, f"{path}[0]")
            for name, field in layout.fields
        )
        return f"{{{', '.join(inner)}}}"

    fields = initialiser(whole, "p")
    return f"[](auto p) {{ return sizeof(decltype(p){fields}) > 0 && {' && '.join(sizes)}; }}"
