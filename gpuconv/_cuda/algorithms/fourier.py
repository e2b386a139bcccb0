"""Large windows by FFT under "fast": `_core.fft` on CuPy arrays, with an exact standby."""

from math import nan
from typing import Any

from gpuconv._core import fft
from gpuconv._core.algorithm import build_cheapest, require
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.model import ARRAY_STEP_SECONDS, EFFICIENCY
from gpuconv._cuda.runtime.device import Runtime
from gpuconv._cuda.runtime.program import INT32, Program

from . import direct
from .gemm import gemm
from .task import Task, one_way
from .tile import split, tile

_CELLS = 1 << 25
"""In a tile: a padded 256**3 volume fits, in about 1 GiB of float32 scratch."""
_MAX_RANK = 3
"""cuFFT's limit."""


def record(program: Program, problem: Problem, operands: Operands[Any]) -> None:
    require(fft.accepts(problem) and problem.rank <= _MAX_RANK)
    plan = fft.OverlapSave(fft.as_convolution(problem), _CELLS)
    # A transform reads and writes its cells once an axis, and about twice more to pad and scale.
    cells = plan.transformed * 2 * (problem.rank + 2) + plan.multiplied * 8
    seconds = cells * problem.sum_dtype.itemsize / program.card.bandwidth / EFFICIENCY["memory"]
    flag = program.empty((1,), INT32)

    def convolve(gpu: Runtime, needs_repair: Any, *arrays: Any) -> None:
        views = Operands(*arrays)
        if gpu.capturing():  # A graph would outlive CuPy's temporaries and cuFFT's plans.
            getattr(views, problem.result)[...] = nan
            needs_repair[...] = 1
            return
        needs_repair[...] = ~fft.convolve(gpu.cupy, problem, views, _CELLS, gpu.synchronise)

    program.call(convolve, (flag, *operands), seconds + (1 + plan.steps) * ARRAY_STEP_SECONDS)
    # What an Inf or an overflow decides has been left as NaN.
    with program.repairing_nans(flag):
        exact = tile.ALGORITHM, split.ALGORITHM, gemm.ALGORITHMS["gemm"], direct.ALGORITHM
        build_cheapest(exact, Task(program, problem, operands))


ALGORITHM = one_way(record)
