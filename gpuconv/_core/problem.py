"""A call with its data left out: the cache key, the test case and the benchmark row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from .dtypes import DType, sum_dtype
from .geometry import Axis, PaddingMode

Kind = Literal[
    "conv",
    "grad_input",
    "grad_weight",
    "max_pool",
    "avg_pool",
    "max_pool_grad",
    "avg_pool_grad",
    "max_unpool",
    "max_unpool_grad",
]
Precision = Literal["full", "reproducible", "fast"]
Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
T = TypeVar("T")
U = TypeVar("U")


class Operands(NamedTuple, Generic[T]):
    """A problem's arrays, or one fact about each, named by their place in the forward operation.

    A gradient runs against the arrow: the input gradient reads `y` and `weight` and writes `x`.
    Any strides are allowed. With `N` samples, `G` groups, and `C` channels and `K` filters a group:

    =======  ===================  ==========================================================
    x        ``(N, G, C, *size)``
    y        ``(N, G, K, *out)``
    weight   ``(G, K, C, *taps)``
    bias     ``(G, K)``           ``(G, C)`` for a transposed convolution
    indices  as `y`               where each maximum was found, if the caller wants to know
    values   as `x`               the forward input, which the gradient of max pooling needs
    winners  as `y`               indices that the caller gives: to unpool, or instead of `values`
    =======  ===================  ==========================================================

    Pooling has one channel and one filter in each group. Absent operands are None.
    """

    x: T
    y: T
    weight: T
    bias: T
    indices: T
    values: T
    winners: T = None  # type: ignore[assignment]

    @staticmethod
    def of(**present: Any) -> "Operands[Any]":
        return _ABSENT._replace(**present)

    def map(self, function: Callable[[Any], U]) -> "Operands[Any]":
        return Operands(*[None if item is None else function(item) for item in self])


_ABSENT: Operands[Any] = Operands(None, None, None, None, None, None, None)

Run = Callable[[Operands[Any]], None]
"""Runs a problem on NumPy views."""
Prepare = Callable[["Problem"], Run]


@dataclass(frozen=True)
class Problem:
    """Everything that decides a result, and how to compute it, apart from the data.

    Axes always describe the forward operation. A transposed convolution is a `grad_input` with an
    optional bias and ReLU.
    """

    kind: Kind
    axes: tuple[Axis, ...]
    batch: int
    groups: int
    channels: int
    filters: int
    dtypes: Operands[Any]
    channels_last: bool = False
    """Whether channels are adjacent in memory. It steers speed; the strides decide the result."""
    precision: Precision = "full"
    relu: bool = False
    conjugate: bool = False
    """Whether to conjugate the factor that is not `y`, as the gradients do."""
    count_include_pad: bool = True
    divisor: int | None = None
    minimum: bool = False
    """Whether a ``"max_pool"`` keeps the smallest cell instead. NaN and ties are as before."""
    adaptive: bool = False
    """Whether pooling's windows follow from each axis's `size` and `out` alone. See `spans`."""
    omit_nan: bool = False
    """Whether a NaN in `x` is a missing cell. No algorithm sees such a problem: see `missing`."""

    def but(self, **changes: Any) -> "Problem":
        """A copy with some fields changed. Operand names change that operand's dtype."""
        dtypes = {name: changes.pop(name) for name in Operands._fields if name in changes}
        return replace(self, **{"dtypes": self.dtypes._replace(**dtypes), **changes})

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def pooling(self) -> bool:
        return "pool" in self.kind

    @property
    def irregular(self) -> bool:
        """Whether windows are adaptive or winners are given, which takes other algorithms."""
        return self.adaptive or self.dtypes.winners is not None

    @property
    def transposed(self) -> bool:
        """Whether data flows from `y` to `x`."""
        return self.kind in ("grad_input", "max_pool_grad", "avg_pool_grad", "max_unpool")

    @property
    def maps_padding(self) -> bool:
        """Whether the padding of some axis stands for real cells."""
        return any(axis.mode != "zeros" for axis in self.axes)

    @property
    def padding_mode(self) -> PaddingMode | tuple[PaddingMode, ...]:
        """As a caller would write it: one name if that serves every padded axis."""
        modes = {axis.mode for axis in self.axes if axis.padded} or {"zeros"}
        return modes.pop() if len(modes) == 1 else tuple(axis.mode for axis in self.axes)

    @property
    def result(self) -> Literal["x", "y", "weight"]:
        """The operand that is written."""
        return "weight" if self.kind == "grad_weight" else "x" if self.transposed else "y"

    @property
    def dtype(self) -> DType:
        """The dtype of the result."""
        dtype: DType = getattr(self.dtypes, self.result)
        return dtype

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.dtype)

    @cached_property
    def shapes(self) -> Operands[Any]:
        x = (self.batch, self.groups, self.channels, *(axis.size for axis in self.axes))
        y = (self.batch, self.groups, self.filters, *(axis.out for axis in self.axes))
        weight = (self.groups, self.filters, self.channels, *(axis.taps for axis in self.axes))
        shapes = (x, y, weight, (x if self.transposed else y)[1:3], y, x, y)
        return Operands(
            *(None if d is None else s for s, d in zip(shapes, self.dtypes, strict=True))
        )

    @property
    def taps(self) -> int:
        """Cells in one channel's window."""
        return prod(axis.taps for axis in self.axes)

    @property
    def memory_order(self) -> Shape:
        """Of the axes ``(N, G, C, *spatial)`` of `x` and `y`, outermost first."""
        spatial = range(3, 3 + self.rank)
        return (0, *spatial, 1, 2) if self.channels_last else (0, 1, 2, *spatial)

    @property
    def windows(self) -> int:
        """Outputs in one plane of `y`."""
        return prod(axis.out for axis in self.axes)

    @property
    def empty(self) -> bool:
        """Whether some operand has no cell."""
        return any(shape is not None and 0 in shape for shape in self.shapes)

    @property
    def products(self) -> int:
        """Multiply-adds, or cells visited by pooling."""
        return prod(self.shapes.y) * self.channels * self.taps

    @property
    def flops(self) -> int:
        return self.products * (1 if self.pooling else 2) * (4 if self.dtype.kind == "c" else 1)

    @property
    def nbytes(self) -> int:
        """Bytes moved if each operand is touched once."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(prod(shape) * dtype.itemsize for shape, dtype in pairs if shape is not None)

    def unfolded(self) -> "Problem":
        """The problem whose `x` holds the padding as real cells. Pooling's zeros stay padding."""
        axes = (a if self.pooling and a.mode == "zeros" else a.unfolded() for a in self.axes)
        return self.but(axes=tuple(axes))


def swap(problem: Problem) -> Problem:
    """Exchange `y` and `weight`: a weight gradient is a convolution, and the other way round.

    Samples become the channels that are summed over, and `Axis.swapped` does the rest.
    """
    return problem.but(
        kind="conv" if problem.kind == "grad_weight" else "grad_weight",
        axes=tuple(axis.swapped() for axis in problem.axes),
        batch=problem.channels,
        channels=problem.batch,
        y=problem.dtypes.weight,
        weight=problem.dtypes.y,
    )


def swap_operands(operands: Operands[Any]) -> Operands[Any]:
    """The views that go with `swap`."""
    x, y, weight = operands[:3]
    spatial = range(3, len(x.shape))
    return operands._replace(
        x=x.transpose(2, 1, 0, *spatial),
        y=weight.transpose(2, 0, 1, *spatial),
        weight=y.transpose(1, 2, 0, *spatial),
    )
