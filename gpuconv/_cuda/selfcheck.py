"""Before tensor cores are trusted on a device, they must match `direct` there once."""

import re
import warnings

import numpy as np

from gpuconv._core.algorithm import Configuration, Unsupported
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis
from gpuconv._core.lowering import real_problem
from gpuconv._core.problem import Operands, Problem

from .algorithms import dense_tensors, job_of, record
from .algorithms.favourite import UNPROVEN as UNPROVEN
from .algorithms.gemm import cores, forms, gemm
from .algorithms.task import Task
from .model import Card
from .runtime import compiler
from .runtime.device import Runtime
from .runtime.program import Program

TENSOR_CORES = ("mma", "tf32x3", "wgmma")
"""These must match `direct` on a device before they are used there."""

_SUMMED = {
    "conv": (("x", 2), ("weight", 2)),
    "grad_weight": (("x", 0), ("y", 0)),
}
"""Each factor, and its axis of those that are summed over."""


def _trial(algorithm: str, problem: Problem, card: Card) -> tuple[Problem, tuple[str, ...]]:
    """A small problem on the same core, ragged in every direction, and the kernels to try."""
    real = real_problem(problem)
    dtype = cores.factor_dtype(real) if algorithm == "mma" else real.dtype
    dtypes = Operands.of(x=dtype, y=dtype, weight=dtype)
    axes = Axis(9, 3).fit(1, 1), Axis(10, 3).fit(1, 0)
    if forms.is_pointwise(real) and not real.channels_last:  # Its tiles are read the other way.
        axes = Axis(9, 1).fit(0, 0), Axis(10, 1).fit(0, 0)
    trial = Problem("conv", axes, 2, 1, 24, 136, dtypes, precision=real.precision)
    if real.kind == "grad_weight":
        # Only adjacent 16-bit channels are copied in the background.
        copied = real.channels_last and dtype.itemsize == 2
        trial = trial.but(kind="grad_weight", channels_last=copied)
    try:
        return trial, gemm.kernels(algorithm, real, card)
    except Unsupported:  # Then it only runs a rewritten form of the problem.
        return trial, ("gemm",)


def verdict(gpu: Runtime, algorithm: str, problem: Problem, run: bool) -> bool | None:
    """Whether an algorithm may run a problem on the current device, or None if nobody knows yet.

    With `run`, an unknown outcome is found out, except during graph capture, and a failure warns.
    """
    if algorithm not in TENSOR_CORES:
        return True
    trial, kernels = _trial(algorithm, problem, gpu.card())
    for kernel in kernels:
        if not (passed := _kernel_verdict(gpu, algorithm, trial, kernel, run)):
            return passed
    return True


def _kernel_verdict(
    gpu: Runtime, algorithm: str, trial: Problem, source: str, run: bool
) -> bool | None:
    card = gpu.card()
    key = card, trial, source
    if (algorithm, key) in gpu.verdicts:
        return gpu.verdicts[algorithm, key]
    checked = Program(card)
    gemm.record_trial(algorithm, Task(checked, trial, dense_tensors(trial)), source)
    kernel = next(step.kernel for step in checked.launches if step.kernel.name == source)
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
            direct = record(card, job_of(trial), Configuration("direct"))
            found, wanted = (
                _result(gpu, trial, one, kernel["TF32X3"]) for one in (checked, direct)
            )
            passed = bool(np.array_equal(found, wanted))
        except MemoryError:  # CuPy's own error is one, and RMM's is nothing more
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
        (first, along), (second, across) = _SUMMED[problem.kind]
        data[first].swapaxes(0, along)[0::2] += 2**-12
        data[second].swapaxes(0, across)[1::2] += 2**-12
    arrays = {role: gpu.upload(array.astype(problem.dtype)) for role, array in data.items()}
    program.bind(gpu)(list(arrays.values()))
    return gpu.download(arrays[problem.result]).astype(np.float64)
