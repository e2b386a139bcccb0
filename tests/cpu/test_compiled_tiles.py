"""The compiled loops against `direct`, with tiles so small that every form of them occurs."""

from importlib.util import find_spec
from typing import get_args

import numpy as np
import pytest

import gpuconv
from gpuconv._core.geometry import Axis, PaddingMode
from gpuconv._cpu import algorithms as cpu
from gpuconv._cpu.algorithms.compiled.plans import plan
from tests.support.problems import (
    DIRECT,
    KINDS,
    low_limits,
    random_operands,
    random_problem,
    results,
)

pytestmark = pytest.mark.skipif(find_spec("numba") is None, reason="needs the cpu extra")


def random_axis(rng, longest, widest, pooled):
    while rng.random() > 0.15:
        limits = longest, widest, rng.choice([2, 3, 5]), rng.choice([2, 4])
        padding = rng.integers(-2, widest - 2, 2).tolist()
        axis = Axis(*rng.integers(1, limits).tolist()).fit(*padding, pooled and rng.random() < 0.5)
        if axis.out > 0 and (not pooled or axis.counts(False).all()):
            return axis
    return Axis(int(rng.integers(1, 6)), 1).fit(0, 0)  # Such as colours.


def random_layer(rng, kind):
    problem = random_problem(rng, kind, "full" if kind == "grad_weight" else "reproducible", "f4")
    modes = get_args(PaddingMode) if problem.maps_padding else ["zeros"]
    longest = (300, 60, 20)[problem.rank - 1]
    widest = rng.choice([6, 14]) if problem.rank < 3 or "max" in kind else 6
    axes = (random_axis(rng, longest, widest, problem.pooling) for _ in problem.axes)
    problem = problem.but(axes=tuple(axis.with_mode(str(rng.choice(modes))) for axis in axes))
    if rng.random() < 0.4:
        return problem.but(groups=int(rng.integers(8, 40)), channels=1, filters=1)
    if not problem.pooling and rng.random() < 0.3:
        groups, channels, filters = rng.integers(1, (9, 7, 20)).tolist()
        return problem.but(groups=groups, channels=channels, filters=filters)
    return problem


def spoil(rng, problem, operands):
    """A NaN or an Inf in each array, and for a search, cells that tie with empty padding."""
    for array in (operands.x, operands.y, operands.values):
        if array is not None:
            if "max" in problem.kind and rng.random() < 0.5:
                array[rng.random(array.shape) < 0.9] = np.inf if problem.minimum else -np.inf
            array[tuple(rng.integers(array.shape))] = rng.choice([np.nan, np.inf])


def held_somehow(rng, array):
    match rng.integers(8):
        case 0:
            return array.astype(array.dtype.newbyteorder())
        case 1:
            return np.flip(np.flip(array, -1).copy("K"), -1)
        case 2:
            return np.asfortranarray(array)
        case 3 | 4 as start:  # Among other cells, and at the very end of them.
            junk = np.nan if array.dtype.kind == "f" else -1
            around = np.full_like(array, junk, shape=[size + 4 for size in array.shape])
            view = around[tuple(slice(start, start + size) for size in array.shape)]
            view[...] = array
            return view
    return array


@pytest.mark.parametrize("seeds", [3, pytest.param(120, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_form_of_tile_gives_the_same_result(kind, seeds):
    checked = 0
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        problem = random_layer(rng, kind)
        if problem.products > 1e7:
            continue
        # A weight gradient's order is free, but sums of whole numbers are exact.
        operands = random_operands(rng, problem, whole=kind == "grad_weight" or seed % 2)
        if rng.random() < 0.5:
            spoil(rng, problem, operands)
        expected = results(problem, operands, cpu.prepare(problem, DIRECT))
        operands = operands.map(lambda array, rng=rng: held_somehow(rng, array))
        written = [
            a for a in (getattr(operands, problem.result), operands.indices) if a is not None
        ]
        with low_limits():
            for choice in cpu.configurations(problem):
                if choice.algorithm == "compiled":
                    for array in written:
                        array[...] = 99
                    cpu.prepare(problem, choice)(operands)
                    for actual, right in zip(written, expected, strict=True):
                        np.testing.assert_array_equal(actual, right, f"seed {seed}: {problem}")
                    checked += 1
    assert checked > seeds * 7 // 12


def test_ceil_mode_leaves_out_cropped_cells_of_an_array_that_must_be_copied():
    x = np.arange(12, dtype=">f4")
    means = gpuconv.avg_pool1d(x, 4, 2, [(0, -1)], ceil_mode=True, algorithm="compiled")
    assert means.tolist() == [1.5, 3.5, 5.5, 7.5, 9]


@pytest.mark.parametrize("dtype", ["f4", "u2"])
def test_a_wide_search_keeps_the_first_of_tied_cells(dtype):
    rng = np.random.default_rng(0)
    x = (rng.random((2, 150, 170)) < 0.002).astype(dtype)
    y, window = rng.random(x.shape, np.float32), ((21, 19), 1, (10, 9))
    forward = gpuconv.explain(gpuconv.max_pool, x, *window, return_indices=True, device="cpu")
    assert plan(forward.problem).walk.doubling

    def pooled(algorithm):
        gradient = gpuconv.max_pool_grad(y, x, *window, algorithm=algorithm)
        return *gpuconv.max_pool(x, *window, return_indices=True, algorithm=algorithm), gradient

    with low_limits():
        actual = pooled("compiled")
    for array, right in zip(actual, pooled("direct"), strict=True):
        assert array.dtype == right.dtype and array.tobytes() == right.tobytes()
