"""Whether an integer sum passes int64, decided with as little work as will settle it.

The dtypes bound every sum. Failing that, the operands' largest cells do. Failing that too, the sums
are estimated in float64. An int64 sum is right modulo 2**64 in any order, so where the estimate is
too close to call, the sum has wrapped exactly if it is far from its estimate.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import FLOAT64, INT64, DType, limits
from gpuconv._core.problem import Operands, Problem
from gpuconv._core.spans import most_met, windows_over_cells
from gpuconv._core.summation import most_terms
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cuda import algorithms
from gpuconv._cuda.runtime import Runtime
from gpuconv._cuda.runtime.program import Replay
from gpuconv._cuda.runtime.tensor import Tensor
from gpuconv._cuda.selfcheck import TENSOR_CORES

Bounds = Mapping[str, int]
"""The largest magnitude in each operand that is summed, by role."""
Evaluate = Callable[[Problem, Operands[Any]], Any]

_LIMIT = 2**63
_PART_BYTES = 16 << 20


def dtype_bounds(problem: Problem) -> dict[str, int]:
    """The `Bounds` that the dtypes set. There are none unless the problem has integer sums."""
    sums = not problem.pooling or problem.kind == "max_pool_grad"
    if not sums or problem.dtype != INT64 or 0 in getattr(problem.shapes, problem.result):
        return {}
    dtypes = {role: getattr(problem.dtypes, role) for role in ("x", "y", "weight", "bias")}
    del dtypes[problem.result]
    return {role: _largest_of(dtype) for role, dtype in dtypes.items() if dtype is not None}


def _largest_of(dtype: DType) -> int:
    return max(map(abs, limits(dtype)))


def largest(array: Any) -> int:
    return max(int(array.max()), -int(array.min())) if array.size else 0


def terms(problem: Problem) -> int:
    """The most terms in any cell of the result, once its padding is folded."""
    if problem.adaptive:
        return most_met(windows_over_cells(problem))
    folded = (axis for axis in problem.axes if problem.transposed and axis.mode != "zeros")
    copies = (1 + max(0, a.before) + max(0, a.reach.stop - a.size) for a in folded)
    return most_terms(problem) * prod(copies)


def _largest_sum(count: int, bounds: Bounds) -> int:
    factors = (bound for role, bound in bounds.items() if role != "bias")
    return count * prod(factors) + bounds.get("bias", 0)


def is_possible(count: int, bounds: Bounds) -> bool:
    """Whether a sum of so many terms within these bounds could pass int64."""
    return _largest_sum(count, bounds) >= _LIMIT


def check(problem: Problem, operands: Operands[Any], bounds: Bounds, gpu: Runtime | None) -> None:
    """Raise if a sum passes int64. The operands are all on the current GPU, or all on the host."""
    problem = problem.but(relu=False, precision="full")
    if gpu:
        _judge(bounds, partial(_on_gpu, gpu), problem, operands)
    elif problem.kind == "conv" or (problem.kind == "grad_input" and not problem.maps_padding):
        # Parts of these hold whole sums.
        unused = np.broadcast_to(np.int64(0), getattr(problem.shapes, problem.result))
        views = operands._replace(**{problem.result: unused})
        run_in_parts(problem, views, _PART_BYTES, partial(_judge, bounds, _on_cpu))
    else:
        _judge(bounds, _on_cpu, problem, operands)


def _judge(bounds: Bounds, evaluate: Evaluate, problem: Problem, operands: Operands[Any]) -> None:
    """Raise unless float64 estimates of the sums, and if need be the sums, show that they fit."""
    in_floats = problem.but(**{problem.result: FLOAT64})
    rounding = (terms(problem) + 4) * 2.0**-52
    error = rounding * _largest_sum(terms(problem), bounds)
    if error >= _LIMIT / 4:  # The largest cells may never meet.
        sizes = {role: abs(getattr(operands, role).astype(FLOAT64)) for role in bounds}
        absolute = in_floats.but(**dict.fromkeys(bounds, FLOAT64))
        error = rounding * float(evaluate(absolute, operands._replace(**sizes)).max())
    if error < _LIMIT / 4:
        estimate = evaluate(in_floats, operands)
        peak = max(float(estimate.max()), -float(estimate.min()))
        if peak + error < _LIMIT:
            return
        if peak - error <= _LIMIT and (abs(estimate - evaluate(problem, operands)) < 2.0**63).all():
            return
    raise OverflowError(
        "a sum of these integers passes the range of int64; "
        "convert one operand to float64, or scale it down"
    )


def _on_cpu(problem: Problem, operands: Operands[Any]) -> Any:
    result = np.empty(getattr(problem.shapes, problem.result), problem.dtype)
    run = cpu.prepare(problem, cpu.configurations(problem)[0])
    run(operands._replace(**{problem.result: result}))
    return result


def _on_gpu(gpu: Runtime, problem: Problem, operands: Operands[Any]) -> Any:
    result = gpu.cupy.empty(getattr(problem.shapes, problem.result), problem.dtype)
    given = operands._replace(**{problem.result: result})._asdict()
    arrays = {role: array for role, array in given.items() if array is not None}
    tensors = {role: Tensor.like(slot, a) for slot, (role, a) in enumerate(arrays.items())}
    _replay(gpu, gpu.current_device(), problem, Operands.of(**tensors))([*arrays.values()])
    return result


@cached
def _replay(gpu: Runtime, _device: int, problem: Problem, tensors: Operands[Any]) -> Replay:
    job = algorithms.job_of(problem, tensors)
    offered = algorithms.configurations(gpu.card(), job)
    plain = next(one for one in offered if one.algorithm not in TENSOR_CORES)
    return algorithms.record(gpu.card(), job, plain).bind(gpu)
