"""Before tensor cores are trusted on a device, they must match `direct` there once."""

import re
import warnings

import numpy as np

from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis
from gpuconv._core.lowering import real_problem
from gpuconv._core.problem import Kind, Operands, Problem

from .algorithms import job_of, record
from .runtime import compiler
from .runtime.device import Runtime
from .runtime.program import Program

TENSOR_CORES = ("mma", "tf32x3", "wgmma")
"""These must match `direct` on a device before they are used there."""

UNPROVEN = ("wgmma",)
"""A missing fence would corrupt results silently, so "auto" leaves these alone until they have
passed the tests and compute-sanitizer on a real card. Tuning checks them on each shape."""


def _trial(problem: Problem) -> Problem:
    """A small problem on the same core, with ragged tiles in every direction."""
    real = real_problem(problem)
    kind: Kind = "grad_weight" if real.kind == "grad_weight" else "conv"
    axes = Axis(9, 3).fit(1, 1), Axis(10, 3).fit(1, 0)
    dtypes = Operands.of(x=real.dtype, y=real.dtype, weight=real.dtype)
    return Problem(kind, axes, 2, 1, 24, 136, dtypes, precision=real.precision)


def verdict(gpu: Runtime, algorithm: str, problem: Problem, run: bool) -> bool | None:
    """Whether an algorithm may run a problem on the current device, or None if nobody knows yet.

    With `run`, an unknown outcome is found out, except during graph capture, and a failure warns.
    """
    if algorithm not in TENSOR_CORES:
        return True
    card, trial = gpu.card(), _trial(problem)
    key = card, trial
    if (algorithm, key) in gpu.verdicts:
        return gpu.verdicts[algorithm, key]
    programs = {
        name: record(card, job_of(trial), Configuration(name)) for name in (algorithm, "direct")
    }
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
        try:
            found, wanted = (
                _result(gpu, trial, programs[n], kernel["SPLIT"]) for n in (algorithm, "direct")
            )
            passed = bool(np.array_equal(found, wanted))
        except gpu.out_of_memory:
            return None
        compiler.store(kernel, name, b"pass" if passed else b"fail")
    if not passed:
        warnings.warn(
            f"gpuconv's {algorithm!r} kernel for {trial.dtype} does not match 'direct' on the "
            f"{card.name}, so it is left out; please report this, with the output of "
            "`python -m gpuconv check`",
            RuntimeWarning,
            stacklevel=2,
        )
    gpu.verdicts[algorithm, key] = passed
    return passed


def _result(gpu: Runtime, problem: Problem, program: Program, low_parts: bool) -> Array:
    """Small whole numbers make every order of summation exact. The result starts as NaN."""
    random, roles = np.random.default_rng(0), ("x", "y", "weight")
    data = {role: random.integers(-2, 3, getattr(problem.shapes, role)) * 1.0 for role in roles}
    data[problem.result][...] = np.nan
    if low_parts:  # One factor of each product gets a fraction that TF32 cannot hold.
        other, summed = ("weight", 2) if problem.kind == "conv" else ("y", 0)
        data["x"].swapaxes(0, summed)[0::2] += 2**-12
        data[other].swapaxes(0, summed)[1::2] += 2**-12
    arrays = {role: gpu.upload(array.astype(problem.dtype)) for role, array in data.items()}
    program.bind(gpu)(list(arrays.values()))
    return gpu.download(arrays[problem.result]).astype(np.float64)
