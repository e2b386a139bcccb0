"""Cutting a problem into blocks or parts must not change its result.

The test matrix checks whole problems against plain loops. Here the same code runs with limits so
low that small problems are cut along every axis.
"""

import numpy as np
import pytest

from gpuconv._core import fft
from gpuconv._core.dtypes import store
from gpuconv._core.geometry import Axis
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.parts import run_in_parts
from tests.support.problems import (
    DIRECT,
    KINDS,
    assert_same_bits,
    low_limits,
    random_operands,
    random_problem,
    results,
)

SEEDS = range(40)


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
