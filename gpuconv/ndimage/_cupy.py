"""A filter on CuPy arrays, a pass at a time, with the whole array as its one block."""

from typing import Any

import numpy as np

from gpuconv._api.convolution import conv
from gpuconv._core.chain.arithmetic import TypedFilter, TypedPass
from gpuconv._core.chain.evaluate import evaluate
from gpuconv._core.chain.tape import Tape
from gpuconv._core.dtypes import DType, check_range
from gpuconv._core.partition import box
from gpuconv._core.passes import Pass
from gpuconv._core.problem import Shape
from gpuconv._cuda import runtime
from gpuconv._cuda.runtime.device import memory_order


def run(filter: TypedFilter, x: Any, out: Any) -> None:
    """Nothing is written to `out` until all of `x` has been read and the range checked."""
    tape = _Launches(x)
    result = evaluate(tape, filter, box(x.shape), x.shape)
    if filter.checked:
        check_range(result.buffer.min().item(), result.buffer.max().item(), filter.dtype)
    out[...] = tape.view(*result)


class _Launches(Tape):
    """Runs each operation at once."""

    def __init__(self, x: Any) -> None:
        super().__init__(tuple(memory_order(x)))
        self._x, self._cupy = x, runtime.require().cupy

    def spare(self, cells: int, dtype: DType, *live: Any) -> Any:
        return self._cupy.empty(cells, dtype)

    def view(self, buffer: Any, shape: Shape, steps: Shape) -> Any:
        strides = tuple(step * buffer.itemsize for step in steps)
        return self._cupy.ndarray(shape, buffer.dtype, buffer.data, strides)

    def load(self, target: Any, branch: int, index: tuple[slice, ...]) -> None:
        target[...] = self._x[index]

    def copy(self, target: Any, source: Any) -> None:
        target[...] = self._operand(source, target.dtype)

    def apply(self, ufunc: str, *operands: Any, out: Any) -> None:
        getattr(self._cupy, ufunc)(*(self._operand(a, out.dtype) for a in operands), out=out)

    def zero_nans(self, buffer: Any) -> None:
        buffer[...] = self._cupy.where(self._cupy.isnan(buffer), 0, buffer)

    def correlate(self, source: Any, step: TypedPass, out: Any) -> bool:
        assert isinstance(step.window, Pass)
        with np.errstate(all="ignore"):
            weights = np.array(step.window.weights, out.dtype)
        if out.shape[-1] == 1:  # Then the lines are the rows of one image.
            conv(source[None, :, :, 0], weights[None, None, None], out=out[None, :, :, 0])
        else:
            conv(source[:, None], weights[None, None, :, None], out=out[:, None])
        return False

    @staticmethod
    @np.errstate(all="ignore")
    def _operand(value: Any, dtype: DType) -> Any:
        return value if runtime.is_device_array(value) else dtype.type(value)
