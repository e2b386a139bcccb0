"""How the caller's arrays map onto a problem's operands, and how a result is laid out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from .dtypes import DType, is_half
from .problem import Pairs, Precision, Problem, Shape

MAX_CELLS = 2**48


class Spec(NamedTuple):
    """What the checks may know about an array. Strides are in bytes."""

    shape: Shape
    strides: Shape
    dtype: DType


class Settings(NamedTuple):
    """The common arguments that take part in a problem."""

    channels_last: bool
    precision: Precision


class Planes(NamedTuple):
    """A shape taken apart into ``(*batch, channels, *spatial)``."""

    batch: Shape
    channels: int | None
    """None for a bare image."""
    spatial: Shape

    @classmethod
    def split(cls, name: str, shape: Shape, rank: int, channels_last: bool, bare: bool) -> "Planes":
        if len(shape) == rank and bare:
            return cls((), None, shape)
        if len(shape) <= rank:
            form = "*batch, *spatial, channels" if channels_last else "*batch, channels, *spatial"
            raise ValueError(
                f"{name} has shape {shape}; with {rank} spatial axes it must be "
                f"({'*batch, *spatial' if bare else form})"
            )
        batch, rest = shape[: -rank - 1], shape[-rank - 1 :]
        return cls(batch, rest[-1], rest[:-1]) if channels_last else cls(batch, rest[0], rest[1:])

    def shape(self, channels_last: bool) -> Shape:
        if self.channels is None:
            return self.spatial
        if channels_last:
            return (*self.batch, *self.spatial, self.channels)
        return (*self.batch, self.channels, *self.spatial)


def stored_channels_last(array: Spec, rank: int, channels_last: bool) -> bool:
    """Whether channels are closer together in memory than cells are, whatever the axis order."""
    if len(array.shape) <= rank:
        return False
    pairs = list(zip(array.shape, map(abs, array.strides), strict=True))[-rank - 1 :]
    channels, channel_stride = pairs.pop(-1 if channels_last else 0)
    strides = [stride for size, stride in pairs if size > 1 and stride]
    if channels <= 1 or not channel_stride:  # Then memory does not say.
        return channels_last
    return not strides or channel_stride < min(strides)


def merged_stride(shape: Shape, strides: Shape) -> int | None:
    """The stride of the one axis that these axes amount to, or None if they need a copy."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if 0 in shape or not axes:
        return 0
    nested = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
    return axes[-1][1] if nested else None


class View(NamedTuple):
    """The steps from one of the caller's arrays to the axes that `Operands` describes."""

    role: str
    order: Shape | None
    """A permutation to apply first."""
    shape: Shape
    shared: bool
    """Whether this is one bare filter, to be broadcast over the groups."""


@dataclass(frozen=True)
class Call:
    """A checked call: its problem, and how the caller holds the arrays."""

    problem: Problem
    roles: tuple[str, ...]
    """The operand that each of the caller's arrays is."""
    shape: Shape
    """Of the result, as the caller sees it."""
    padding: Pairs
    channels_last: bool
    """The order of the caller's axes; `problem.channels_last` is their order in memory."""
    rescales: bool = False
    """Whether the caller asked for sums to be rescaled by their weights, which must allow it."""
    vetted: bool = False
    """Whether the arrays' values were checked already, as before a move to another device."""

    def __post_init__(self) -> None:
        if prod(self.shape) >= MAX_CELLS:
            raise ValueError(
                f"the result would have shape {self.shape}, beyond the limit of 2**48 cells; "
                "check the padding and the stride"
            )

    def into(self, dtype: DType) -> "Call":
        """The call for an `out` of this dtype, to which its sums are then rounded directly."""
        problem = self.problem
        selects = problem.kind in ("max_pool", "max_unpool", "max_unpool_grad")
        if selects or not is_half(problem.dtype) or dtype == problem.dtype:
            return self
        return replace(self, problem=problem.but(**{problem.result: problem.sum_dtype}))

    def _move_channels(self, ndim: int, last: bool) -> Shape:
        """The permutation that moves the channel axis to the end, or back from it."""
        first = ndim - self.problem.rank - 1
        if first < 0:
            return tuple(range(ndim))
        moved = (*range(first + 1, ndim), first) if last else (ndim - 1, *range(first, ndim - 1))
        return (*range(first), *moved)

    @cached_property
    def result_dtypes(self) -> tuple[DType, ...]:
        """Of the values and, if they are wanted, the indices."""
        indices = self.problem.dtypes.indices
        return (self.problem.dtype,) if indices is None else (self.problem.dtype, indices)

    @cached_property
    def _result_layout(self) -> tuple[Shape, Shape | None]:
        """The shape in memory, and the permutation from that to the caller's axes, if any."""
        stored_last = self.problem.channels_last
        if stored_last == self.channels_last or self.problem.result == "weight":
            return self.shape, None
        to_memory = self._move_channels(len(self.shape), stored_last)
        back = self._move_channels(len(self.shape), self.channels_last)
        return tuple(self.shape[axis] for axis in to_memory), back

    def allocate(self, empty: Callable[[Shape, DType], Any], dtype: DType) -> Any:
        """A new result. Like NumPy's own, it keeps its input's order in memory."""
        shape, back = self._result_layout
        return empty(shape, dtype) if back is None else empty(shape, dtype).transpose(*back)

    def views(self, shapes: Sequence[Shape]) -> list[View]:
        """How to arrange the caller's arrays, which have these shapes, and then the results."""
        results = (self.problem.result, "indices")[: len(self.result_dtypes)]
        pairs = [*zip(self.roles, shapes, strict=True), *((role, self.shape) for role in results)]
        return [self.view(*pair) for pair in pairs]

    def view(self, role: str, given: Shape) -> View:
        """How to arrange the caller's array of shape `given`."""
        shape = getattr(self.problem.shapes, role)
        moves_channels = self.channels_last and role not in ("weight", "bias")
        order = self._move_channels(len(given), last=False) if moves_channels else None
        shared = prod(given) != prod(shape)
        return View(role, order, (1, *shape[1:]) if shared else shape, shared)

    def batch_axes(self) -> int:
        """How many leading axes of the result count samples."""
        return max(0, len(self.shape) - self.problem.rank - 1)
