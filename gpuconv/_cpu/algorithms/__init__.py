"""The NumPy path: which algorithms can run a problem, and the rewrites that they all share."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.dtypes import Array, DType
from gpuconv._core.lowering import run_complex
from gpuconv._core.problem import Choice, Operands, Problem, Run, Shape
from gpuconv._cpu.folding import fold_in_parts
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cpu.results import fill_with_bias

from . import (
    direct,
    fourier,
    gather,
    gemm,
    interleaved,
    phases,
    pooling,
    separable,
    toeplitz,
    winograd,
)

_PART_BYTES = 32 << 20


class _Algorithm(NamedTuple):
    seconds: Callable[[Problem], float | None]
    """None if it cannot run the problem."""
    prepare: Callable[[Problem], Run]


def _with_phases(algorithm: _Algorithm, for_phases: _Algorithm | None = None) -> _Algorithm:
    """Extend an algorithm for convolutions to input gradients."""
    inner = for_phases or algorithm

    def phase(part: Problem) -> Run:
        return inner.prepare(part) if inner.seconds(part) else _prepare(part, "auto")

    return _Algorithm(
        lambda p: phases.seconds(p, inner.seconds) if p.transposed else algorithm.seconds(p),
        lambda p: phases.input_gradient(p, phase) if p.transposed else algorithm.prepare(p),
    )


def _on_blas(banded: bool) -> _Algorithm:
    """Input gradients run their phases one by one or all at once, whichever is quicker."""

    def variant(flipped: bool) -> _Algorithm:
        return _Algorithm(
            lambda p: gemm.seconds(p, banded, flipped), lambda p: gemm.prepare(p, banded, flipped)
        )

    separate = _with_phases(variant(False), variant(True))

    def times(problem: Problem) -> tuple[float | None, float | None]:
        merged = interleaved.seconds(problem, banded) if problem.transposed else None
        return separate.seconds(problem), merged

    def prepare(problem: Problem) -> Run:
        one_by_one, at_once = times(problem)
        if at_once is None or (one_by_one and one_by_one < at_once):
            return separate.prepare(problem)
        return interleaved.prepare(problem, banded, cache(partial(separate.prepare, problem)))

    return _Algorithm(lambda p: min(filter(None, times(p)), default=None), prepare)


_DIRECT = _Algorithm(direct.seconds, direct.prepare)
_GATHER = _Algorithm(gather.seconds, gather.prepare)
_CONVOLUTION = {
    # Unlike the others, it also takes an input gradient that no window reaches.
    "direct": _with_phases(_DIRECT)._replace(seconds=direct.seconds),
    "gather": _with_phases(_GATHER),
    "im2col": _on_blas(banded=False),
    "banded": _on_blas(banded=True),
    "toeplitz": _with_phases(_Algorithm(toeplitz.seconds, toeplitz.prepare)),
    "winograd": _with_phases(_Algorithm(winograd.seconds, winograd.prepare)),
    "fft": _with_phases(_Algorithm(fourier.seconds, fourier.prepare)),
}
_POOLING = {
    "direct": _Algorithm(pooling.seconds, pooling.prepare),
    "gather": _GATHER,
    "separable": _Algorithm(separable.seconds, separable.prepare),
}


def _folds(problem: Problem) -> bool:
    return problem.transposed and problem.maps_padding


@lru_cache(512)
def _offers(problem: Problem) -> dict[str, float]:
    if problem.empty:
        return {"direct": 0.0}
    problem = problem.unfolded() if _folds(problem) else problem
    table = _POOLING if problem.pooling else _CONVOLUTION
    times = {name: algorithm.seconds(problem) for name, algorithm in table.items()}
    return {name: seconds for name, seconds in times.items() if seconds is not None}


def choices(problem: Problem) -> list[Choice]:
    """Every algorithm that can run a real problem, with its modelled time."""
    return [Choice(*offer) for offer in _offers(problem).items()]


def prepare(problem: Problem, algorithm: str) -> Run:
    """A thread-safe function that runs the problem on NumPy views."""
    return np.errstate(all="ignore")(_prepare(problem, algorithm))


@lru_cache(256)
def _prepare(problem: Problem, algorithm: str) -> Run:
    """A part of a problem may not suit the algorithm of the whole. Then it gets the best one."""
    if not problem.products:
        return lambda views: fill_with_bias(problem, getattr(views, problem.result), views.bias)
    host = _Host(algorithm)
    if problem.dtype.kind == "c":
        return lambda operands: run_in_parts(problem, operands, _PART_BYTES, host.run_complex)
    if _folds(problem):
        return lambda operands: fold_in_parts(problem, operands, _PART_BYTES, host.run)
    offers = _offers(problem)
    name = algorithm if algorithm in offers else min(offers, key=offers.__getitem__)
    return (_POOLING if problem.pooling else _CONVOLUTION)[name].prepare(problem)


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
