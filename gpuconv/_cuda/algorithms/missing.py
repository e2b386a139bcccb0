"""Omitting NaN: ``validity.cu``, a plain problem, then ``rescale.cu``. See `_core.missing`."""

from collections.abc import Callable
from typing import Any

from gpuconv._core import missing
from gpuconv._core.algorithm import build_cheapest
from gpuconv._core.dtypes import INT64, real_dtype
from gpuconv._core.geometry import ceil_div
from gpuconv._core.lowering import empty_planes, part_of
from gpuconv._core.problem import Operands, Problem
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import direct, params, pool
from .task import Task

_OPS = {"conv": "convolve", "avg_pool": "mean", "max_pool": "max"}


def record(
    program: Program,
    problem: Problem,
    operands: Operands[Any],
    run: Callable[[Problem, Operands[Any]], None],
) -> None:
    """`run` records a plain problem."""
    plain, last = missing.paired(problem), problem.channels_last
    views = Operands.of(
        x=empty_planes(program, plain.shapes.x, plain.dtype, last),
        y=empty_planes(program, plain.shapes.y, plain.dtype, last),
        weight=operands.weight,
        indices=operands.indices and empty_planes(program, plain.shapes.y, INT64, last),
    )
    totals = operands.weight and _totals(program, problem, operands.weight)
    for part, other in (("real", "imag"), ("imag", "real"))[: 1 + (problem.dtype.kind == "c")]:
        _separate(program, problem, part_of(operands.x, part), part_of(operands.x, other), views.x)
        run(plain, views)
        own = operands._replace(y=part_of(operands.y, part), bias=part_of(operands.bias, part))
        _rescale(program, problem, own, views, totals)


def _sign(problem: Problem) -> int:
    return 0 if problem.kind != "max_pool" else -1 if problem.minimum else 1


def _totals(program: Program, problem: Problem, weight: Tensor) -> Tensor:
    summing = missing.totals(problem)
    with program.derived_from(weight):
        totals = program.empty(summing.shapes.y, summing.dtype)
        task = Task(program, summing, Operands.of(x=weight, y=totals))
        build_cheapest([direct.ALGORITHM, pool.TEAMS], task)
    return totals


def _separate(
    program: Program, problem: Problem, source: Tensor | None, other: Tensor | None, planes: Tensor
) -> None:
    values, validity, given = planes[: problem.batch], planes[problem.batch :], source or other
    assert given
    nbytes = given.size * problem.dtypes.x.itemsize + planes.size * planes.dtype.itemsize
    program.launch(
        "validity",
        {
            "RANK": problem.rank,
            "SIGN": _sign(problem),
            "Source": given.dtype,
            "Plane": planes.dtype,
        },
        [source, other, values, validity],
        {
            "numbering": params.numbering(values),
            "source_strides": given.steps,
            "plane_strides": values.steps,
            "border": [before for before, _ in missing.borders(problem)],
            "sizes": given.shape[3:],
        },
        blocks=ceil_div(values.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(values.size, 40 + 12 * problem.rank, 1, nbytes),
    )


def _rescale(
    program: Program,
    problem: Problem,
    operands: Operands[Any],
    views: Operands[Any],
    totals: Tensor | None,
) -> None:
    """`views` are the operands of the plain problem."""
    plain, result, weight = missing.paired(problem), operands.y, operands.weight
    doubts = problem.kind == "conv" and problem.precision == "fast"
    nbytes = sum(t.size * t.dtype.itemsize for t in (views.y, views.indices, result) if t)
    program.launch(
        "rescale",
        {
            **params.window_constants(plain),
            **params.epilogue_constants(real_dtype(problem.sum_dtype), operands.bias, result),
            "OP": f"Op::{_OPS[problem.kind]}",
            "SIGN": _sign(problem),
            "DOUBTFUL_SHARE": missing.DOUBTFUL_SHARE * doubts,
            "RUN": params.run_length(plain) * doubts,
            "Source": plain.dtype,
            "Weight": (weight or result).dtype,
        },
        [views.y, views.x, weight, totals, operands.bias, views.indices, result, operands.indices],
        {
            "convolution": params.convolution(plain, views.x, weight),
            "numbering": params.numbering(result),
            "pooled_strides": views.y.steps,
            "result_strides": result.steps,
            "index_strides": params.strides(operands.indices, problem.rank),
            "epilogue": params.epilogue(operands.bias, problem.relu),
            "samples": problem.batch,
            "filters": problem.filters,
            "divisor": problem.divisor or 0,
        },
        blocks=ceil_div(result.size, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(result.size, 50 + 12 * problem.rank, 1, nbytes),
        contract=False,
    )
