"""The input gradient under a padding mode: that of the padded input, folded by ``fold.cu``."""

from typing import Any

import numpy as np

from gpuconv._core.geometry import Axis, ceil_div, sources
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.algorithms.task import Record
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program

from . import params


def _alone(axis: Axis) -> range:
    """The longest run of cells that no padding stands for."""
    reach, period = axis.reach, 2 * axis.size
    sides = range(reach.start, min(0, reach.stop)), range(max(axis.size, reach.start), reach.stop)
    marks = np.unique(
        np.concatenate(
            [[-1, axis.size], *(sources(side[:period], axis.size, axis.mode) for side in sides)]
        )
    )
    widest = np.diff(marks).argmax()
    return range(marks[widest] + 1, marks[widest + 1])


def record(program: Program, problem: Problem, operands: Operands[Any], inner: Record) -> None:
    unfolded = problem.unfolded()
    padded = empty_planes(program, unfolded.shapes.x, problem.sum_dtype, problem.channels_last)
    inner(program, unfolded, operands._replace(x=padded))
    result = operands.x
    runs = (
        [axis.reach for axis in problem.axes],
        [_alone(axis) for axis in problem.axes],
    )
    nbytes = sum(tensor.size * tensor.dtype.itemsize for tensor in (padded, result))
    program.launch(
        "fold",
        {**params.window_constants(problem), "Sum": padded.dtype, "Result": result.dtype},
        [padded, result],
        [
            [params.numbering(result), padded.steps, result.steps],
            [([run.start for run in ranges], [run.stop for run in ranges]) for ranges in runs],
        ],
        blocks=ceil_div(result.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(result.size, 40 + 25 * problem.rank, 1, nbytes),
    )
