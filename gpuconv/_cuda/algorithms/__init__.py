"""The table of GPU algorithms, and the rewrites that all of them share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuconv._core import algorithm, caches
from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import DType
from gpuconv._core.ladder import as_circular_convolution, rung
from gpuconv._core.lowering import empty_planes, run_complex
from gpuconv._core.problem import Operands, Problem, Shape
from gpuconv._cuda.model import WORTH_A_KERNEL_SECONDS, Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import (
    casting,
    copy,
    direct,
    doubling,
    favourite,
    fold,
    fourier,
    irregular,
    missing,
    separable,
)
from .gemm import gemm
from .strip import strip
from .task import GpuAlgorithm, Task
from .tile import split, tile

ALGORITHMS: dict[str, GpuAlgorithm] = {
    "direct": direct.ALGORITHM,
    "strip": strip.ALGORITHM,
    "tile": tile.ALGORITHM,
    "split": split.ALGORITHM,
    "separable": separable.ALGORITHM,
    **gemm.ALGORITHMS,
    "fft": fourier.ALGORITHM,
}


def _table(task: Task) -> dict[str, GpuAlgorithm]:
    if casting.casts(task):
        return {
            name: one if name in casting.CASTING else casting.through_scratch(one)
            for name, one in ALGORITHMS.items()
        }
    return irregular.ALGORITHMS if task.problem.irregular else ALGORITHMS


@dataclass(frozen=True)
class Recorder:
    """The `lowering.Device` of the GPU. It hands each real problem that it comes to to `solve`."""

    program: Program
    solve: Callable[[Task], None]

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return self.program.empty(shape, dtype)

    def copy(self, source: Any, target: Any, *, negate: bool = False, add: bool = False) -> None:
        copy.record(self.program, source, target, "negate" if negate else "convert", add)

    def derived(self, weight: Tensor, step: Hashable, make: Callable[[], Tensor]) -> Tensor:
        with self.program.derived_from(weight):
            return make()

    def run(self, problem: Problem, operands: Operands[Any]) -> None:
        program, weight = self.program, operands.weight
        program.extent = max(len(a.reach) + abs(a.before) + a.size for a in problem.axes)
        if weight and weight.slot >= 0 and problem.result != "weight":
            program.weight_slot = weight.slot
        if problem.omit_nan:
            missing.record(program, problem, operands, self.run)
            return
        match rung(problem):
            case "complex":
                double = partial(doubling.record, program)
                run_complex(problem, operands, self, Tensor.parts_as_channels, double)
            case "circular":
                self.run(*as_circular_convolution(problem, operands))
            case "folded":
                fold.record(program, problem, operands, lambda *task: self.solve(Task(*task)))
            case "plain":
                self.solve(Task(program, problem, operands))


Job = Callable[[Recorder], None]
"""All of a call: its problem, and any copies around it."""


def configurations(card: Card, job: Job, thorough: bool = False) -> list[Configuration]:
    """Every way to run a job, the preferred first. Its tasks are alike, so one speaks for all."""
    tasks: list[Task] = []
    job(Recorder(copies := Program(card), tasks.append))
    found = algorithm.configurations(_table(tasks[0]), tasks[0], thorough)
    if usual := favourite.typical(tasks[0].problem):
        found = favourite.promoted(found, _best_algorithm(card, usual))
    elif tasks[0].problem.windows > 1:  # A global window is a layer of one size.
        found = _sparing_kernels(found, tasks[0].problem)
    return [one._replace(seconds=copies.seconds + one.seconds * len(tasks)) for one in found]


def _sparing_kernels(found: list[Configuration], problem: Problem) -> list[Configuration]:
    """On tiny images the kernels that fit any problem win by a launch or two. They give way."""
    general = ("direct",) if problem.kind == "grad_weight" else ("direct", "split")
    menu = [one for one in found if one.on_menu and one.algorithm not in favourite.UNPROVEN]
    usual = next((one for one in menu if one.algorithm not in general), None)
    if usual is None or usual.seconds > menu[0].seconds + WORTH_A_KERNEL_SECONDS:
        return found
    return [usual, *(one for one in found if one is not usual)]


@caches.cached
def _best_algorithm(card: Card, problem: Problem) -> str:
    found = algorithm.configurations(
        ALGORITHMS, Task(Program(card), problem, dense_tensors(problem))
    )
    return next((one.algorithm for one in found if one.algorithm not in favourite.UNPROVEN), "")


def record(card: Card, job: Job, configuration: Configuration) -> Program:
    """Raises `Unsupported` if the configuration's algorithm cannot run the job."""

    def build(task: Task) -> None:
        algorithm.build(_table(task)[configuration.algorithm], task, configuration)

    job(Recorder(program := Program(card), build))
    return program


@dataclass(frozen=True)
class _Slot:
    number: int

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor.dense(self.number, shape, dtype)


def dense_tensors(problem: Problem) -> Operands[Any]:
    """Freshly allocated operands, one slot each, in the problem's layout."""
    tensors: dict[str, Tensor] = {}
    for role, shape, dtype in zip(Operands._fields, problem.shapes, problem.dtypes, strict=True):
        if shape is not None:
            last = problem.channels_last and role not in ("weight", "bias")
            tensors[role] = empty_planes(_Slot(len(tensors)), shape, dtype, last)
    return Operands.of(**tensors)


def job_of(problem: Problem, tensors: Operands[Any] | None = None) -> Job:
    """A problem and nothing else, on `dense_tensors` by default."""
    operands = dense_tensors(problem) if tensors is None else tensors
    return lambda recorder: recorder.run(problem, operands)


def dense_programs(problem: Problem, card: Card) -> dict[str, Program]:
    """The cheapest program of each algorithm, for `dense_tensors`. The cheapest of all is first."""
    job, programs = job_of(problem), dict[str, Program]()
    for configuration in configurations(card, job):
        if configuration.algorithm not in programs:
            programs[configuration.algorithm] = record(card, job, configuration)
    return programs
