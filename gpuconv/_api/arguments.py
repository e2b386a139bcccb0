"""Checks of the arguments that are not arrays, and the axes that they describe."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypedDict, TypeVar, get_args, overload

import numpy as np

from gpuconv._core.geometry import Axis, PaddingMode, PaddingName
from gpuconv._core.problem import Pairs, Precision, Shape

MAX_RANK = 6
LIMIT = 2**31
"""Strides, dilations and paddings stay below this, so that no position overflows 64 bits."""

PerAxis = SupportsIndex | Sequence[SupportsIndex]
Padding = PaddingName | SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]]
PaddingModes = PaddingMode | Sequence[PaddingMode]
OutputSize = SupportsIndex | Sequence[SupportsIndex | None] | None
NanPolicy = Literal["propagate", "omit"]
DeviceName = Literal["auto", "cpu", "cuda"]
T = TypeVar("T")


class Common(TypedDict, total=False):
    """Keyword arguments of every operation. `gpuconv.conv` describes them."""

    channels_last: bool
    precision: Precision
    out: Any
    device: DeviceName
    algorithm: str


def one_of(name: str, value: T, choices: Sequence[object]) -> T:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}")
    return value


def omits_nan(nan_policy: Any) -> bool:
    return bool(one_of("nan_policy", nan_policy, get_args(NanPolicy)) == "omit")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def integer(name: str, value: Any, low: int = 1, high: int = LIMIT) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or is_sequence(value):
        raise TypeError(f"{name} must hold ints, not {value!r}")
    try:
        number = value.__index__()
    except TypeError:  # Arrays have the method whatever their dtype.
        raise TypeError(f"{name} must hold ints, not {value!r}") from None
    if number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    if number >= high:
        raise ValueError(f"{name} must be below {high}, not {number}")
    return number


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def entries(name: str, value: Any, rank: int, hint: str = "") -> list[Any]:
    """One for each spatial axis."""
    given = list(value) if is_sequence(value) else [value]
    if len(given) not in (1, rank):
        raise ValueError(
            f"{name}={value!r} has {len(given)} entries; "
            f"give one, or one for each of the {rank} spatial axes{hint}"
        )
    return given if len(given) == rank else given * rank


def per_axis(name: str, value: Any, rank: int, low: int = 1, high: int = LIMIT) -> Shape:
    return tuple(integer(name, entry, low, high) for entry in entries(name, value, rank))


def shape_of(name: str, value: Any) -> Shape:
    if not is_sequence(value):
        raise TypeError(f"{name}={value!r} must be a shape: a sequence of ints")
    return tuple(integer(name, entry, 0, 2**63) for entry in value)


def checked_rank(rank: int, source: str) -> int:
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{source} gives {rank} spatial axes; 1 to {MAX_RANK} are supported")
    return rank


def pooled_rank(name: str, value: Any, rank: int | None) -> int:
    """The number of spatial axes: that of a ``1d``, ``2d`` or ``3d`` form, or else of entries."""
    if rank is None and not is_sequence(value):
        raise TypeError(
            f"{name}={value!r} does not say how many axes to pool; write ({value!r}, {value!r}) "
            "for two, or use the function's 2d form, such as max_pool2d"
        )
    return rank or checked_rank(len(value), f"{name}={value!r}")


def pooling_window(kernel_size: Any, rank: int | None) -> Shape:
    rank = pooled_rank("kernel_size", kernel_size, rank)
    return per_axis("kernel_size", kernel_size, rank, high=2**48)


def pooling_stride(stride: Any, taps: Shape) -> Any:
    """Windows lie side by side unless a stride is given. PyTorch writes that as ``[]`` too."""
    if stride is None or (is_sequence(stride) and len(stride) == 0):
        return [min(size, LIMIT - 1) for size in taps]
    return stride


def _pair(entry: Any) -> tuple[int, int]:
    sides = list(entry) if is_sequence(entry) else [entry, entry]
    if len(sides) != 2:
        raise ValueError(f"padding entry {entry!r} must be an int or a (before, after) pair")
    before, after = (integer("padding", side, 1 - LIMIT) for side in sides)
    return before, after


def _pairs(padding: Any, axes: Sequence[Axis]) -> Pairs:
    if isinstance(padding, str):
        name: Any = one_of("padding", padding, get_args(PaddingName))
        return tuple(_pair(axis.named_padding(name)) for axis in axes)
    hint = "; a (before, after) pair is written [(before, after)]"
    return tuple(map(_pair, entries("padding", padding, len(axes), hint)))


def _unpadded(sizes: Shape, taps: Shape, stride: Any, dilation: Any) -> list[Axis]:
    if 0 in taps:
        raise ValueError(f"the window has shape {taps}; it needs at least one tap along each axis")
    rank = len(taps)
    steps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    return [Axis(*fields) for fields in zip(sizes, taps, *steps, strict=True)]


def fit_axes(
    sizes: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> tuple[tuple[Axis, ...], Pairs]:
    """The axes of a forward operation, and its padding as pairs."""
    unpadded = _unpadded(sizes, taps, stride, dilation)
    pairs = _pairs(padding, unpadded)
    axes = tuple(axis.fit(*pair, ceil_mode) for axis, pair in zip(unpadded, pairs, strict=True))
    for number, (axis, pair) in enumerate(zip(axes, pairs, strict=True)):
        if axis.out < 1:
            raise ValueError(
                f"no window fits along spatial axis {number}: {axis.taps} taps with dilation "
                f"{axis.dilation} span {axis.span} cells, and the input has {axis.size} with "
                f"padding {pair}; use more padding or a smaller window"
            )
    return axes, pairs


def with_modes(axes: Sequence[Axis], padding_mode: Any) -> tuple[Axis, ...]:
    """The axes with what their padding holds: one name for all, or one for each."""
    modes = entries("padding_mode", padding_mode, len(axes))
    for number, (axis, mode) in enumerate(zip(axes, modes, strict=True)):
        if one_of("padding_mode", mode, get_args(PaddingMode)) != "zeros" and not axis.size:
            raise ValueError(f"padding_mode={mode!r} cannot extend an empty axis: axis {number}")
    return tuple(axis.with_mode(mode) for axis, mode in zip(axes, modes, strict=True))


def transposed_axes(
    outs: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> tuple[tuple[Axis, ...], Pairs]:
    """The axes of the convolution that a transposed convolution reverses."""
    extras = per_axis("output_padding", output_padding, len(taps), low=0)
    if isinstance(padding, str) and any(extras):
        raise ValueError(
            f"output_padding={output_padding!r} cannot go with padding={padding!r}; "
            "give the padding as numbers"
        )
    unpadded = [
        axis._replace(size=axis.size * axis.stride, out=axis.size)
        for axis in _unpadded(outs, taps, stride, dilation)
    ]
    pairs = _pairs(padding, unpadded)
    axes = []
    for number, (axis, pair, extra) in enumerate(zip(unpadded, pairs, extras, strict=True)):
        same = isinstance(padding, str) and padding == "same"
        size = axis.size if same else len(axis.reach) - sum(pair) + extra
        if size < 1 or axis.out < 1:
            raise ValueError(
                f"spatial axis {number} of x has {axis.out} cells, which with padding {pair} leave "
                "no output; x needs at least one cell, and padding removes cells from the result"
            )
        axes.append(axis._replace(size=size, before=pair[0]))
    return tuple(axes), pairs


@overload
def output_size(
    size: int,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> int: ...
@overload
def output_size(
    size: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Shape: ...
def output_size(
    size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> int | Shape:
    """The spatial size of a convolution's result: an int for an int, a tuple for a sequence.

    Parameters
    ----------
    size : int or sequence of int
        Spatial size of the input.
    kernel_size, stride, padding, dilation
        As in `conv`.

    Examples
    --------
    >>> [output_size(9, 3, padding=name) for name in ("valid", "same", "full")]
    [7, 9, 11]
    >>> output_size((224, 224), 7, stride=2, padding=3)
    (112, 112)
    """
    sizes = shape_of("size", size if is_sequence(size) else [size])
    taps = per_axis("kernel_size", kernel_size, checked_rank(len(sizes), f"size={size!r}"))
    outs = tuple(axis.out for axis in fit_axes(sizes, taps, stride, padding, dilation)[0])
    return outs if is_sequence(size) else outs[0]
