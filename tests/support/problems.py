"""Random problems for the CPU's algorithms, and limits so low that small ones are cut up."""

from contextlib import contextmanager
from typing import get_args

import numpy as np
import pytest

from gpuconv._core import caches
from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import INT64
from gpuconv._core.geometry import Axis, PaddingMode
from gpuconv._core.problem import Kind, Operands, Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.algorithms import (
    direct,
    forward,
    fourier,
    gemm,
    layouts,
    scatter,
    weight_gradient,
    winograd,
)
from gpuconv._cpu.algorithms.compiled import plans
from gpuconv._cpu.algorithms.pooling import broadcast, gradients, separable, sliding
from gpuconv._cpu.algorithms.pooling import direct as pooling
from gpuconv._cpu.runtime import threads

DIRECT = Configuration("direct")
KINDS = [kind for kind in get_args(Kind) if "unpool" not in kind]
LOW_LIMITS = [
    (direct, {"_SUMS": 64, "_PRODUCTS": 256, "_COLUMNS": 2048}),
    (layouts, {"_BLOCK_BYTES": 2048, "_WIDE": 8, "_CHANNELS_TOGETHER": 2, "MAX_TERMS": 100}),
    (forward, {"_KEPT_WEIGHT_BYTES": 1024}),
    (weight_gradient, {"_SUM_BYTES": 512}),
    (scatter, {"_CELLS": 64, "_MAX_CELLS": 8192}),
    (plans, {"_BLOCK_BYTES": 4096, "_TILE_BYTES": 512, "_SPANS": 1, "_ROW_CELLS": 1}),
    (plans, {"_IN_PLACE_SECONDS": 2e-6}),
    (broadcast, {"_CELLS": 64}),
    (gemm, {"_MARKING_COST": 0}),
    (winograd, {"_BLOCK_BYTES": 2048}),
    (fourier, {"_TILE_BYTES": (4096,)}),
    (pooling, {"_CELLS": 128, "_MIN_WINDOWS": 32}),
    (gradients, {"_CELLS": 64, "_PLANE_CELLS": 128}),
    (separable, {"_BLOCK_BYTES": 512, "_SEARCH_BYTES": 512}),
    (sliding, {"_LONG_ROW": 8}),
    (threads, {"_SECONDS_PER_THREAD": 1e-12}),
    (cpu, {"_PART_BYTES": 16384, "_FOLD_BYTES": 65536}),
]


@contextmanager
def low_limits():
    caches.clear()
    with pytest.MonkeyPatch.context() as patch:
        for module, limits in LOW_LIMITS:
            for name, value in limits.items():
                patch.setattr(module, name, value)
        yield
    caches.clear()


def random_axis(rng, longest, pooled, plain):
    while True:
        size, taps, stride, dilation = rng.integers(1, (longest, 6, 4, 3)).tolist()
        axis = Axis(size, 3) if plain else Axis(size, taps, stride, dilation)
        axis = axis.fit(*rng.integers(-1, 5, 2).tolist(), pooled and rng.random() < 0.5)
        if axis.out > 0 and (not pooled or axis.counts(False).all()):
            return axis


def random_problem(rng, kind, precision, dtype):
    pooled, dtype = "pool" in kind, np.dtype(dtype)
    rank, batch, groups, channels, filters = rng.integers(1, 4, 5).tolist()
    plain = rng.random() < 0.3
    axes = tuple(random_axis(rng, (120, 24, 10)[rank - 1], pooled, plain) for _ in range(rank))
    modes = get_args(PaddingMode) if rng.random() < 0.5 else ["zeros"]
    mode = str(rng.choice(modes))
    biased = (kind == "conv" or (kind == "grad_input" and mode == "zeros")) and rng.random() < 0.5
    dtypes = Operands(
        x=dtype,
        y=dtype,
        weight=None if pooled else dtype,
        bias=dtype if biased else None,
        indices=INT64 if kind == "max_pool" and rng.random() < 0.5 else None,
        values=dtype if kind == "max_pool_grad" else None,
    )
    return Problem(
        kind,
        tuple(a.with_mode(str(rng.choice(modes)) if mode != "zeros" else mode) for a in axes),
        batch,
        groups,
        *((1, 1) if pooled else (channels, filters)),
        dtypes,
        channels_last=rng.random() < 0.4,
        precision=precision,
        relu=biased and dtype.kind != "c" and rng.random() < 0.5,
        conjugate=dtype.kind == "c" and kind.startswith("grad") and not biased,
        count_include_pad=rng.random() < 0.5,
        minimum=kind == "max_pool" and rng.random() < 0.5,
    )


def random_operands(rng, problem, whole=False):
    def array(role, shape, dtype):
        if shape is None:
            return None
        values = rng.normal(size=(2, *shape)) * 3
        values = np.rint(values) + 0 if whole else values
        values = (values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)
        if problem.channels_last and role in ("x", "y", "values"):
            values = np.moveaxis(np.moveaxis(values, (1, 2), (-2, -1)).copy(), (-2, -1), (1, 2))
        return values

    return Operands(*map(array, Operands._fields, problem.shapes, problem.dtypes))


def results(problem, operands, run, dtype=None):
    """The result, then the indices if there are any, from arrays that start out as junk."""
    written = {problem.result: np.full_like(getattr(operands, problem.result), 99, dtype)}
    if operands.indices is not None:
        written["indices"] = np.full_like(operands.indices, -1)
    run(operands._replace(**written))
    return list(written.values())


def assert_same_bits(actual, expected, problem):
    for a, b in zip(actual, expected, strict=True):
        assert a.tobytes() == b.tobytes(), problem
