"""The input gradient under a padding mode: that of the padded input, folded by ``fold.cu``."""

from typing import Any

import numpy as np

from gpuconv._core.geometry import Axis, ceil_div, sources
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import Operands, Problem
from gpuconv._core.summation import LONGEST_RUN, folding_needs_runs
from gpuconv._cuda.algorithms.task import Record
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import params, pool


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


def _padded_values(program: Program, problem: Problem, unfolded: Problem, values: Tensor) -> Tensor:
    """The forward input with its padding as real cells: the maxima of windows of one cell."""
    axes = tuple(
        Axis(axis.size, 1, before=axis.before - wide.before, out=wide.size, mode=axis.mode)
        for axis, wide in zip(problem.axes, unfolded.axes, strict=True)
    )
    padding = problem.but(kind="max_pool", axes=axes, x=values.dtype, y=values.dtype, values=None)
    padded: Tensor = empty_planes(program, padding.shapes.y, values.dtype, problem.channels_last)
    pool.record(program, padding, Operands.of(x=values, y=padded))
    return padded


def record(program: Program, problem: Problem, operands: Operands[Any], inner: Record) -> None:
    unfolded, result = problem.unfolded(), operands.x
    padded = empty_planes(program, unfolded.shapes.x, problem.sum_dtype, problem.channels_last)
    values = operands.values and _padded_values(program, problem, unfolded, operands.values)
    inner(program, unfolded, operands._replace(x=padded, values=values))
    pairs = list(zip(problem.axes, unfolded.axes, strict=True))
    alone = [_alone(axis) for axis in problem.axes]
    long = any(folding_needs_runs(axis, padded.dtype) for axis in problem.axes)
    nbytes = sum(tensor.size * tensor.dtype.itemsize for tensor in (padded, result))
    program.launch(
        "fold",
        {
            **params.window_constants(problem),
            "Sum": padded.dtype,
            "Result": result.dtype,
            "RUN": LONGEST_RUN * long,
        },
        [padded, result],
        {
            "numbering": params.numbering(result),
            "padded_strides": padded.steps,
            "result_strides": result.steps,
            "start": [wide.before - axis.before for axis, wide in pairs],
            "stop": [wide.before - axis.before + wide.size for axis, wide in pairs],
            "safe_from": [cells.start for cells in alone],
            "safe_to": [cells.stop for cells in alone],
        },
        blocks=ceil_div(result.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(result.size, 40 + 25 * problem.rank, 1, nbytes),
    )
