"""Rules for `torch.vmap`: its axis joins the batch or the channels, and the operator runs once.

A rule takes the operator, the length of the mapped axis, each tensor with the position of that axis
in it (None if it has none), and the operator's other arguments. It returns the result and the
position of the axis there.
"""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from ._operator import Options

Mapped = Sequence[tuple[Any, int | None]]
Shapes = Sequence[Sequence[int]]
Role = Literal["planes", "filters"]
"""Planes are ``(*batch, channels, *spatial)``. Filters, and biases, have their groups first."""


def _leading(tensor: Tensor, axis: int | None, length: int) -> Tensor:
    """A view with the mapped axis in front."""
    return tensor.expand(length, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def into_batch(
    operator: Any, length: int, mapped: Mapped, shapes: Shapes, options: Options
) -> tuple[Any, Any]:
    """For pooling, all of whose tensors are planes."""
    tensors = [_leading(tensor, axis, length) for tensor, axis in mapped]
    return operator(*tensors, *([length, *shape] for shape in shapes), *options), 0


def into_batch_or_channels(
    operator: Any,
    length: int,
    mapped: Mapped,
    shapes: Shapes,
    options: Options,
    *,
    second: Role = "filters",
    x_at: int | None = None,
) -> tuple[Any, Any]:
    """For a convolution, whose first tensor is planes.

    Of the `second` tensor and the result, one is planes and the other filters. `x_at` is the
    position of the forward input among the tensors, if it is one of them.
    """
    (first, first_axis), *others = mapped
    if second == "filters" and all(axis is None for _, axis in others):
        unmapped = (tensor for tensor, _ in others)
        shapes = [[length, *shape] for shape in shapes]
        return operator(_leading(first, first_axis, length), *unmapped, *shapes, *options), 0

    channel = -len(options.stride) - 1
    # Filters that all read one input are more filters of its one group. Others are more groups.
    one_input = x_at is not None and mapped[x_at][1] is None and options.groups == 1
    if not one_input:
        options = options._replace(groups=length * options.groups)

    def fold(position: int) -> Any:
        tensor, axis = mapped[position]
        if tensor is None or (one_input and position == x_at):
            return tensor
        tensor = _leading(tensor, axis, length)
        if position > 0 and second == "filters":
            return tensor.flatten(0, 1)
        return tensor.movedim(0, channel - 1).flatten(channel - 1, channel)

    folded = channel if second == "filters" else 0  # The result's axis that takes the mapped one.
    shapes = [[*shape[:folded], length * shape[folded], *shape[folded + 1 :]] for shape in shapes]
    result = operator(*map(fold, range(len(mapped))), *shapes, *options)
    each = result.shape[folded] // length
    return result.unflatten(folded, (length, each)), folded % result.ndim
