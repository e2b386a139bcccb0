"""What a GPU algorithm is given, and the short way to write one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpuconv._core.algorithm import Algorithm, Offer
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.runtime.program import Program


class Task(NamedTuple):
    """A real problem on `Tensor`s. Listing offers leaves the program alone; building records."""

    program: Program
    problem: Problem
    operands: Operands[Any]


GpuAlgorithm = Algorithm[Task, None]
Record = Callable[[Program, Problem, Operands[Any]], None]


def one_way(record: Record) -> GpuAlgorithm:
    """An algorithm with a single offer, which costs what its launches say they do."""

    def offers(task: Task, _: bool) -> list[Offer]:
        record(trial := task.program.blank(), task.problem, task.operands)
        return [Offer(trial.seconds)]

    return Algorithm(offers, lambda task, _: record(*task))
