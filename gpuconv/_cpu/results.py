"""From sums to results: the bias, ReLU, the final rounding and the cast into `out`."""

import numpy as np

from gpuconv._core.dtypes import Array, DType, store
from gpuconv._core.problem import Problem

from .runtime.copies import copy


def write(sums: Array, target: Array, dtype: DType) -> None:
    """Round to `dtype`, then cast into `target`."""
    if target.dtype == dtype:
        copy(target, sums)
    else:
        store(sums.astype(dtype, copy=False), target)


def finish(sums: Array, bias: Array | None, relu: bool, target: Array, dtype: DType) -> None:
    """Complete a block of shape ``(N, G, K, *spatial)``. `sums` may be `target` itself."""
    if bias is not None:
        sums += bias.astype(sums.dtype, copy=False).reshape(bias.shape + (1,) * (sums.ndim - 3))
    if relu:
        np.maximum(sums, np.zeros_like(sums), out=sums)  # NumPy has no vector loop for a scalar.
    if sums is not target:
        write(sums, target, dtype)


def all_finite(array: Array) -> bool:
    """Whether there is no NaN and no Inf, found without a temporary."""
    return bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def fill_with_bias(problem: Problem, target: Array, bias: Array | None) -> None:
    """Write the result of sums that have no term."""
    if bias is None:
        target[...] = 0
        return
    shape = (1, *bias.shape, *[1] * problem.rank)
    values = np.empty(shape, target.dtype)
    finish(np.zeros(shape, problem.sum_dtype), bias, problem.relu, values, problem.dtype)
    target[...] = values
