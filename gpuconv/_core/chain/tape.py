"""Where the operations of a block go: to a list that is replayed, or straight to the device."""

from abc import ABC, abstractmethod
from typing import Any

from ..dtypes import DType
from ..problem import Shape
from .arithmetic import TypedPass


class Tape(ABC):
    """Its buffers are flat arrays, and its views of them have their axes in memory in `order`."""

    def __init__(self, order: Shape) -> None:
        self.order = order
        """The axes, outermost first."""
        self.held: list[Any] = []
        """Buffers that `spare` must not hand out."""

    @abstractmethod
    def spare(self, cells: int, dtype: DType, *live: Any) -> Any:
        """A buffer that shares no memory with `live` or `held`. Any other may be overwritten."""

    @abstractmethod
    def view(self, buffer: Any, shape: Shape, steps: Shape) -> Any:
        """A buffer as an array whose neighbours along each axis are `steps` cells apart."""

    @abstractmethod
    def load(self, target: Any, branch: int, index: tuple[slice, ...]) -> None:
        """Copy and cast cells of a branch's input."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Copy and cast an array or a scalar."""

    @abstractmethod
    def apply(self, ufunc: str, *operands: Any, out: Any) -> None:
        """Call the ufunc of this name. Scalars take the dtype of `out`."""

    @abstractmethod
    def zero_nans(self, buffer: Any) -> None:
        """Replace each NaN by 0."""

    @abstractmethod
    def correlate(self, source: Any, step: TypedPass, out: Any) -> bool:
        """Slide a sum's weights along the middle one of three dense axes, without padding.

        Returns whether the sums already have the pass's slack.
        """

    def steps(self, shape: Shape) -> Shape:
        """How far apart, in cells, neighbours along each axis lie in a dense array."""
        steps, step = [0] * len(shape), 1
        for axis in reversed(self.order):
            steps[axis] = step
            step *= shape[axis]
        return tuple(steps)
