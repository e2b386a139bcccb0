"""Convolutions into an array of another dtype than their own."""

from gpuconv._core.algorithm import Algorithm, Configuration, Offer, build
from gpuconv._core.dtypes import DType
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Problem

from . import copy
from .task import GpuAlgorithm, Task

CASTING = "strip", "tile"
"""The algorithms that round each sum straight into any real dtype."""


def may_write(problem: Problem, dtype: DType) -> bool:
    """Whether a problem may be given a result of this dtype."""
    plain = problem.kind == "conv" and not problem.omit_nan and not problem.empty
    in_floats = problem.dtype.kind == "f" and problem.dtype == problem.sum_dtype
    return dtype == problem.dtype or (plain and in_floats and dtype.kind != "c")


def casts(task: Task) -> bool:
    return task.problem.kind == "conv" and task.operands.y.dtype != task.problem.dtype


def through_scratch(algorithm: GpuAlgorithm) -> GpuAlgorithm:
    """An algorithm that writes the problem's own dtype, and then a copy that casts."""

    def into_scratch(task: Task) -> Task:
        program, problem, operands = task
        scratch = empty_planes(program, problem.shapes.y, problem.dtype, problem.channels_last)
        return Task(program, problem, operands._replace(y=scratch))

    def offers(task: Task, thorough: bool) -> list[Offer]:
        inner = into_scratch(task._replace(program=task.program.blank()))
        copy.record(trial := task.program.blank(), inner.operands.y, task.operands.y, "saturate")
        found = algorithm.offers(inner, thorough)
        return [
            Offer(seconds + trial.seconds, label, Configuration("", label, on_menu=not thorough))
            for seconds, label, _ in found
        ]

    def record(task: Task, wanted: Configuration) -> None:
        build(algorithm, inner := into_scratch(task), wanted)
        copy.record(task.program, inner.operands.y, task.operands.y, "saturate")

    return Algorithm(offers, record)
