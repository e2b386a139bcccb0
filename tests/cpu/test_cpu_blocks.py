"""Cutting a problem into blocks or parts must not change its result.

The test matrix checks whole problems against plain loops. Here the same code runs with limits so
low that small problems are cut along every axis.
"""

from contextlib import contextmanager
from typing import get_args

import numpy as np
import pytest

from gpuconv._core import caches, fft
from gpuconv._core.algorithm import Configuration
from gpuconv._core.dtypes import INT64, store
from gpuconv._core.geometry import Axis, PaddingMode
from gpuconv._core.problem import Kind, Operands, Problem
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.algorithms import (
    compiled,
    direct,
    forward,
    fourier,
    gemm,
    layouts,
    scatter,
    weight_gradient,
    winograd,
)
from gpuconv._cpu.algorithms.pooling import broadcast, gradients, separable, sliding
from gpuconv._cpu.algorithms.pooling import direct as pooling
from gpuconv._cpu.parts import run_in_parts
from gpuconv._cpu.runtime import threads

DIRECT = Configuration("direct")
SEEDS = range(40)
KINDS = [kind for kind in get_args(Kind) if "unpool" not in kind]
LOW_LIMITS = [
    (direct, {"_SUMS": 64, "_PRODUCTS": 256, "_COLUMNS": 2048}),
    (layouts, {"_BLOCK_BYTES": 2048, "_WIDE": 8, "_CHANNELS_TOGETHER": 2, "MAX_TERMS": 100}),
    (forward, {"_KEPT_WEIGHT_BYTES": 1024}),
    (weight_gradient, {"_SUM_BYTES": 512}),
    (scatter, {"_CELLS": 64, "_MAX_CELLS": 8192}),
    (compiled, {"_BLOCK_BYTES": 2048}),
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


@pytest.mark.parametrize("kind", KINDS)
def test_small_blocks_keep_the_reproducible_bits(kind):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        problem = random_problem(rng, kind, "reproducible", ("f4", "f2")[seed % 2])
        operands = random_operands(rng, problem)
        expected = results(problem, operands, cpu.prepare(problem, DIRECT))
        with low_limits():
            actual = results(problem, operands, cpu.prepare(problem, DIRECT))
        assert_same_bits(actual, expected, problem)


@pytest.mark.parametrize("spoil", [None, np.nan, np.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_small_blocks_agree_in_every_algorithm(kind, spoil):
    for seed in SEEDS if spoil is None else SEEDS[:12]:
        rng = np.random.default_rng(seed)
        problem = random_problem(rng, kind, "fast", "f8")
        operands = random_operands(rng, problem)
        if spoil is not None:
            inputs = [a for a in operands._replace(**{problem.result: None})[:3] if a is not None]
            spoilt = inputs[seed % len(inputs)]
            spoilt[tuple(rng.integers(spoilt.shape))] = spoil
        expected = results(problem, operands, cpu.prepare(problem, DIRECT))
        with low_limits():
            for choice in cpu.configurations(problem, thorough=True):
                actual = results(problem, operands, cpu.prepare(problem, choice))
                for a, b in zip(actual, expected, strict=True):
                    np.testing.assert_allclose(a, b, atol=1e-9, err_msg=f"{choice} {problem}")


def run_checked(seen, problem, operands):
    """A stand-in for a GPU, which trusts the problem to describe the arrays."""
    assert operands.map(lambda array: array.shape) == problem.shapes
    assert operands.map(lambda array: array.dtype) == problem.dtypes
    assert getattr(operands, problem.result).size
    seen.append(problem)
    cpu.prepare(problem, DIRECT)(operands)


@pytest.mark.parametrize("kind", KINDS)
def test_parts_give_the_result_of_the_whole(kind):
    counts = []
    for seed in SEEDS:
        rng, seen = np.random.default_rng(seed), []
        dtype = ("f4", "f2", "f8" if "max" in kind else "c8")[seed % 3]
        problem = random_problem(rng, kind, "reproducible", dtype)
        operands = random_operands(rng, problem, whole=kind == "grad_weight")
        (expected, *indices) = results(problem, operands, cpu.prepare(problem, DIRECT))
        out = np.dtype(np.int8) if seed % 4 == 0 and dtype != "c8" else problem.dtype
        store(expected, cast := np.empty_like(expected, out))

        def in_parts(views, problem=problem, seen=seen, limit=problem.nbytes // (2 + seed % 20)):
            run_in_parts(problem, views, limit, lambda *part: run_checked(seen, *part))

        actual = results(problem, operands, in_parts, out)
        if kind == "grad_weight":
            np.testing.assert_array_equal(actual[0], cast, err_msg=str(problem))
        else:
            assert_same_bits(actual, [cast, *indices], problem)
        counts.append(len(seen))
    assert np.median(counts) > 4


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("kind", KINDS)
def test_parts_respect_the_limit(kind, mode):
    rng, seen = np.random.default_rng(0), []
    problem = random_problem(rng, kind, "full", "f4").but(bias=None, relu=False)
    axis = Axis(150, 3, 2).fit(1, 1).with_mode(mode)
    problem = problem.but(axes=(axis, axis))
    operands = random_operands(rng, problem)
    run_in_parts(problem, operands, 20_000, lambda *part: run_checked(seen, *part))
    assert max(part.nbytes for part in seen) <= 20_000
    assert sum(part.nbytes for part in seen) < 2 * problem.nbytes
    seen.clear()
    run_in_parts(problem, operands, problem.nbytes, lambda *part: run_checked(seen, *part))
    assert seen == [problem]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_fft_for_any_array_module(kind):
    accepted = 0
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        problem = random_problem(rng, kind, "fast", "f8")
        if fft.accepts(problem):
            accepted += 1
            operands = random_operands(rng, problem)
            (expected,) = results(problem, operands, cpu.prepare(problem, DIRECT))
            fft.convolve(np, problem, operands, cells=8**problem.rank * (1 + seed % 3 * 8))
            np.testing.assert_allclose(getattr(operands, problem.result), expected, atol=1e-9)
    assert accepted >= 5
