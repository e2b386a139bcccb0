"""One pass of a window over an array, as ``combine.cuh`` sees it. Pooling takes one or two."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.dtypes import INT64, DType, is_whole
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.runtime.program import INT32, Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import params
from .task import Task

_OPS = {
    "conv": "convolve",
    "grad_input": "convolve",
    "max_pool": "max",
    "avg_pool": "mean",
    "max_pool_grad": "route",
    "avg_pool_grad": "spread",
}


class Pass(NamedTuple):
    op: str
    problem: Problem
    source: Tensor
    result: Tensor | None
    """None when only the winners are wanted."""
    weight: Tensor | None = None
    bias: Tensor | None = None
    winners: Tensor | None = None
    """Written by ``argmax`` and read by ``route``: flat indices, or tap numbers for a gradient."""

    @property
    def target(self) -> Tensor:
        """An array with the shape of the result."""
        target = self.result or self.winners
        assert target
        return target

    @property
    def sums(self) -> DType:
        dtype = self.problem.sum_dtype
        return INT32 if is_whole(dtype) and dtype.itemsize < 4 else dtype

    @property
    def winner(self) -> DType:
        return self.winners.dtype if self.winners else INT32

    @property
    def nbytes(self) -> int:
        tensors = self.source, self.result, self.weight, self.winners
        return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors if tensor)

    def constants(self) -> dict[str, Any]:
        """What ``combine.cuh`` needs."""
        return {
            **params.window_constants(self.problem),
            "OP": f"Op::{self.op}",
            "Source": self.source.dtype,
            "Sum": self.sums,
            "Result": self.result.dtype if self.result else self.problem.dtype,
            "Winner": self.winner,
            "TapNumber": INT32 if self.problem.taps < 2**31 else INT64,
            "RUN": params.run_length(self.problem),
            "MINIMUM": self.problem.minimum,
            "FLAT_INDICES": self.op == "argmax" and self.result is not None,
        }


def record_passes(
    program: Program,
    problem: Problem,
    operands: Operands[Any],
    launch: Callable[[Program, Pass], None],
) -> None:
    """The gradient of max pooling first finds each window's winner; all else is one pass."""
    source, result, weight = params.flow(problem, operands)
    op, winners = "argmax" if operands.indices else _OPS[problem.kind], operands.indices
    if op == "route":
        values = operands.values
        forward = problem.but(kind="max_pool", x=values.dtype, y=values.dtype, values=None)
        numbers = np.min_scalar_type(prod(axis.taps for axis in problem.axes) - 1)
        winners = empty_planes(program, source.shape, numbers, problem.channels_last)
        launch(program, Pass("argmax", forward, values, None, winners=winners))
    launch(program, Pass(op, problem, source, result, weight, operands.bias, winners))


def passes(task: Task) -> list[Pass]:
    """What `record_passes` would launch. The task's program is left alone."""
    found: list[Pass] = []
    record_passes(task.program.blank(), *task[1:], lambda _, step: found.append(step))
    return found
