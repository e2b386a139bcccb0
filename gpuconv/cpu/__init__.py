"""The NumPy path: which algorithms can run a problem, and the rewrites that they all share."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..dtypes import Array, DType
from ..host import Run
from ..lowering import run_complex
from ..problem import Choice, Operands, Problem, Shape
from . import direct, phases, pooling
from .folding import fold_in_parts
from .parts import run_in_parts
from .results import fill_with_bias

_PART_BYTES = 32 << 20


def choices(problem: Problem) -> list[Choice]:
    """Every algorithm that can run a real problem, with its modelled time."""
    if problem.empty:
        return [Choice("direct", 0.0)]
    return [Choice("direct", (pooling if problem.pooling else direct).seconds(problem))]


def prepare(problem: Problem, algorithm: str) -> Run:
    """A thread-safe function that runs the problem on NumPy views."""
    return np.errstate(all="ignore")(_prepare(problem, algorithm))


@lru_cache(256)
def _prepare(problem: Problem, algorithm: str) -> Run:
    if not problem.products:
        return lambda operands: fill_with_bias(
            problem, getattr(operands, problem.result), operands.bias
        )
    host = _Host(algorithm)
    if problem.dtype.kind == "c":
        return lambda operands: run_in_parts(problem, operands, _PART_BYTES, host.run_complex)
    if problem.pooling:
        return pooling.prepare(problem)
    if problem.kind == "conv":
        return direct.convolution(problem)
    if problem.kind == "grad_weight":
        return direct.weight_gradient(problem)
    if problem.padding_mode != "zeros":
        return lambda operands: fold_in_parts(problem, operands, _PART_BYTES, host.run)
    return phases.input_gradient(problem, direct.convolution)


class _Host:
    """The `lowering.Device` that does each step at once."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def copy(self, source: Any, target: Any, *, negate: bool = False, add: bool = False) -> None:
        source = 0 if source is None else source
        if add:
            (np.subtract if negate else np.add)(target, source, out=target)
        elif negate:
            np.negative(source, out=target, dtype=target.dtype.type)
        else:
            target[...] = source

    def run(self, problem: Problem, operands: Operands[Any]) -> None:
        _prepare(problem, self._algorithm)(operands)

    def run_complex(self, problem: Problem, operands: Operands[Any]) -> None:
        run_complex(problem, operands, self)
