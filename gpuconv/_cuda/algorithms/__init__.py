"""The table of GPU algorithms, and the rewrites that all of them share."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Any

from gpuconv._core.dtypes import DType
from gpuconv._core.lowering import empty_planes, run_complex
from gpuconv._core.problem import Choice, Operands, Problem, Shape
from gpuconv._cuda.model import Card
from gpuconv._cuda.runtime.program import Program, Record, Unsupported
from gpuconv._cuda.runtime.tensor import Tensor

from . import copy, direct, fold, fourier, separable
from .gemm import cores, gemm
from .tile import split, tile

ALGORITHMS: dict[str, Record] = {
    "direct": direct.record,
    "tile": tile.record,
    "split": split.record,
    "separable": separable.record,
    "gemm": gemm.algorithm(cores.fma),
    "mma": gemm.algorithm(cores.mma),
    "tf32x3": gemm.algorithm(cores.tf32x3),
    "wgmma": gemm.algorithm(cores.wgmma),
    "fft": fourier.record,
}

TENSOR_CORES = ("mma", "tf32x3", "wgmma")
"""These must match `direct` on a device before they are used there."""

BY_NAME_ONLY = ("wgmma",)
"""A missing fence would corrupt results silently, so "auto" leaves these alone until they have
passed the tests and compute-sanitizer on a real card."""


@dataclass(frozen=True)
class Recorder:
    """Records one algorithm into a program. It is the `lowering.Device` of the GPU."""

    program: Program
    algorithm: str

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return self.program.empty(shape, dtype)

    def copy(self, source: Any, target: Any, *, negate: bool = False, add: bool = False) -> None:
        copy.record(self.program, source, target, "negate" if negate else "convert", add)

    def run(self, problem: Problem, operands: Operands[Any]) -> None:
        self.program.extent = max(
            len(axis.reach) + abs(axis.before) + axis.size for axis in problem.axes
        )
        record = ALGORITHMS[self.algorithm]
        if problem.dtype.kind == "c":
            run_complex(problem, operands, self)
        elif problem.transposed and problem.maps_padding:
            fold.record(self.program, problem, operands, record)
        else:
            record(self.program, problem, operands)


def programs(card: Card, body: Callable[[Recorder], None]) -> dict[str, Program]:
    """What `body` records with each algorithm that can run it."""
    recorded = {}
    for name in ALGORITHMS:
        with suppress(Unsupported):
            body(recorder := Recorder(Program(card), name))
            recorded[name] = recorder.program
    return recorded


@dataclass(frozen=True)
class _Slot:
    number: int

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor.dense(self.number, shape, dtype)


@lru_cache(maxsize=256)
def dense_programs(problem: Problem, card: Card) -> dict[str, Program]:
    """The programs for freshly allocated operands, one slot each, in the problem's layout."""
    tensors: dict[str, Tensor] = {}
    for role, shape, dtype in zip(Operands._fields, problem.shapes, problem.dtypes, strict=True):
        if shape is not None:
            last = problem.channels_last and role not in ("weight", "bias")
            tensors[role] = empty_planes(_Slot(len(tensors)), shape, dtype, last)
    return programs(card, lambda recorder: recorder.run(problem, Operands.of(**tensors)))


def choices(recorded: dict[str, Program]) -> list[Choice]:
    """The cheapest first."""
    offers = (Choice(n, inf if n in BY_NAME_ONLY else p.seconds) for n, p in recorded.items())
    return sorted(offers, key=lambda choice: choice.seconds)
