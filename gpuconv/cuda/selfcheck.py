"""Before tensor cores are trusted on a device, they must match `direct` there once."""

import re
import warnings
from functools import lru_cache

import numpy as np

from ..dtypes import DType
from ..geometry import Axis
from ..lowering import real_problem
from ..problem import Operands, Precision, Problem
from . import compiler
from .algorithms import TENSOR_CORES, dense_programs
from .card import Card
from .program import Program
from .runtime import Runtime


@lru_cache(maxsize=64)
def _trial(
    card: Card, wgrad: bool, dtype: DType, precision: Precision
) -> tuple[Problem, dict[str, Program]]:
    """A small problem with ragged tiles in every direction, and its programs."""
    axes = Axis(9, 3).fit(1, 1), Axis(10, 3).fit(1, 0)
    dtypes = Operands.of(x=dtype, y=dtype, weight=dtype)
    problem = Problem(
        "grad_weight" if wgrad else "conv", axes, 2, 1, 24, 136, dtypes, False, precision
    )
    return problem, dense_programs(problem, card)


def verdict(gpu: Runtime, algorithm: str, problem: Problem, run: bool) -> bool | None:
    """Whether an algorithm may run a problem on the current device, or None if nobody knows yet.

    With `run`, an unknown outcome is found out, except during graph capture, and a failure warns.
    """
    if algorithm not in TENSOR_CORES:
        return True
    card, real = gpu.card(), real_problem(problem)
    # The cores depend on the dtype of the factors, which a fold's wider result does not change.
    key = card, real.kind == "grad_weight", real.dtype, real.precision
    if (algorithm, key) in gpu.verdicts:
        return gpu.verdicts[algorithm, key]
    trial, programs = _trial(*key)
    kernel = next(
        step.kernel for step in programs[algorithm].launches if step.kernel.name == "gemm"
    )
    name = "check-" + re.sub(r"\W", "-", f"{card.name} {gpu.driver_version()}")
    outcomes = [data for _, data in compiler.stored(kernel, name) if data in (b"pass", b"fail")]
    if not run:
        return outcomes[0] == b"pass" if outcomes else None
    if outcomes:
        passed = outcomes[0] == b"pass"
    elif gpu.capturing():
        return None
    else:
        results = (_result(gpu, trial, programs[other]) for other in (algorithm, "direct"))
        try:
            passed = bool(np.array_equal(*results))
        except gpu.out_of_memory:
            return None
        compiler.store(kernel, name, b"pass" if passed else b"fail")
    if not passed:
        warnings.warn(
            f"gpuconv's {algorithm!r} kernel for {real.dtype} does not match 'direct' on the "
            f"{card.name}, so it is left out; please report this, with the output of "
            "`python -m gpuconv check`",
            RuntimeWarning,
            stacklevel=2,
        )
    gpu.verdicts[algorithm, key] = passed
    return passed


def _result(gpu: Runtime, problem: Problem, program: Program) -> np.ndarray:
    """Whole numbers make every order of summation exact. The result starts as NaN."""
    random = np.random.default_rng(0)
    arrays = {
        role: gpu.upload(
            (
                np.full(shape, np.nan) if role == problem.result else random.integers(-2, 3, shape)
            ).astype(problem.dtype)
        )
        for role, shape in problem.shapes._asdict().items()
        if shape is not None
    }
    program.bind(gpu)(list(arrays.values()))
    return gpu.download(arrays[problem.result]).astype(np.float64)
