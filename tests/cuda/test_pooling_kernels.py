"""The kernels irregular, lookup, validity and rescale: NVRTC builds them, and faults are caught."""

from functools import partial

import numpy as np
import pytest

import gpuconv
from gpuconv._cuda import algorithms
from gpuconv._cuda.algorithms.irregular import record_check
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime.program import INT32, Program
from gpuconv._cuda.runtime.tensor import Tensor
from tests.api import test_adaptive as adaptive
from tests.api import test_missing as missing
from tests.api import test_unpooling as unpooling
from tests.cuda.test_compiler import _check_compiles
from tests.simulator import replacing, simulated_gpu
from tests.support.case import dtype_named
from tests.support.checking import check_algorithms, check_case

OWN = "irregular", "lookup", "validity", "rescale"


def unpooling_programs(card, dtype):
    y, indices = np.ones((2, 3, 4), dtype_named(dtype)), np.zeros((2, 3, 4), np.int32)
    x = np.ones((2, 7, 9), y.dtype)
    for function, array in ((gpuconv.max_unpool2d, y), (gpuconv.max_unpool_grad2d, x)):
        problem = gpuconv.explain(function, array, indices, 3, 2, device="cpu").problem
        yield from algorithms.dense_programs(problem, card).values()
    winners, check = algorithms.dense_tensors(problem).winners, Program(card)
    record_check(check, problem, winners, Tensor.dense(3, (1,), INT32))
    yield check


def kernels(card, cases, dtypes):
    programs = [program for case in cases for program in case.programs(card).values()]
    programs += [program for dtype in dtypes for program in unpooling_programs(card, dtype)]
    launched = (step.kernel for program in programs for step in program.launches)
    return [kernel for kernel in dict.fromkeys(launched) if kernel.name in OWN]


def test_each_file_compiles():
    found = kernels(REFERENCE_CARDS["sm_90"], [missing.CASES["conv-fast"]], ["float32"])
    assert {kernel.name for kernel in found} == set(OWN)
    _check_compiles(found)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_case_compiles(part):
    """Architectures take turns."""
    cases = [*adaptive.CASES.values(), *missing.CASES.values()]
    mine = [case for n, case in enumerate(cases) if (n + n // 4) % 4 == part]
    dtype = ("bool", "bfloat16", "uint64", "complex128")[part]
    _check_compiles(kernels(list(REFERENCE_CARDS.values())[part], mine, [dtype]))


def pool(name, algorithm="direct"):
    return partial(check_case, adaptive.CASES[f"adaptive_{name}"], "cuda", [algorithm])


def omit(name, algorithm="direct"):
    case = missing.CASES[name]
    return lambda: check_algorithms(case, "cuda", missing.with_holes(case), [algorithm])


UNPOOL = partial(unpooling.check_unpooling, unpooling.OVERLAPPING, "cuda")
WRONG = "cells are wrong"


@pytest.mark.slow
@pytest.mark.parametrize("check", [pool("max_pool_grad-down"), omit("conv-same"), UNPOOL])
def test_64_bit_indices(check, monkeypatch):
    monkeypatch.setattr("gpuconv._cuda.runtime.program.NARROW", 0)
    with simulated_gpu() as gpu:
        check()
        assert {launch.kernel["Index"] for launch in gpu.launches} == {np.dtype(np.int64)}


# fmt: off
FAULTS = {
    "a_span_holds_its_end": (
        "spans.cuh", "point[a] < stop[a]", "point[a] <= stop[a]",
        pool("avg_pool-down"), f"{WRONG}|out of bounds"),
    "a_span_is_not_clipped": (
        "spans.cuh", "min(limit, ", "min(limit + 1, ", UNPOOL, f"{WRONG}|out of bounds"),
    "members_leave_a_tie_unsettled": (
        "irregular.cu", "other.index < index", "false", pool("max_pool-wide", "split"), WRONG),
    "shares_are_divided_by_the_wrong_count": (
        "irregular.cu", "Met(p.windows, from.point).cells()", "met.cells()",
        pool("avg_pool_grad-down"), WRONG),
    "every_member_writes": (
        "irregular.cu", " && member == 0", "", pool("avg_pool-wide", "split"), f"{WRONG}|race"),
    "unpooling_sums_duplicates": (
        "irregular.cu", "total.run = value", "total.run += value", UNPOOL, WRONG),
    "a_losing_duplicate_gets_a_gradient": (
        "lookup.cu", "return false", "return true", UNPOOL, WRONG),
    "the_border_is_not_valid": (
        "validity.cu", "missing ? 0.0f", "missing || !real ? 0.0f", omit("conv-same"), WRONG),
    "nan_in_the_other_part_is_overlooked": (
        "validity.cu", "real && other &&", "false &&", omit("avg_pool-sums"), WRONG),
    "noise_is_divided_by_noise": (
        "rescale.cu", "DOUBTFUL_SHARE > 0", "false", omit("conv-fast", "fft"), WRONG),
    "a_hole_ties_with_the_lowest_value": (
        "rescale.cu", "blank ? twin : cell", "cell", omit("max_pool-sliding"), WRONG),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize(("file", "old", "new", "check", "symptom"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(file, old, new, check, symptom):
    with (
        simulated_gpu(mutate=replacing(file, old, new)),
        pytest.raises(AssertionError, match=symptom),
    ):
        check()
