"""Every case of the matrix, through every algorithm that accepts it, on every device.

To run a part: ``pytest tests/api/test_matrix.py -k "test_case and simulator and conv-dense"``, with
``--algorithm gemm`` for one algorithm.
"""

import pytest

from gpuconv._cpu import algorithms as cpu
from gpuconv._cuda import algorithms
from gpuconv._cuda.model import REFERENCE_CARDS
from tests.support.case import whole_numbers
from tests.support.checking import check_case
from tests.support.devices import on, on_each_device
from tests.support.matrix import CASES, select
from tests.support.picks import at_random, for_large_problems

QUICK = [case for case in CASES if case.quick]


@pytest.fixture
def check(device, only):
    def check(case, **keywords):
        if not check_case(case, device, only, **keywords):
            pytest.skip(f"{only} cannot run this case")

    return check


@on_each_device("case", CASES, quick=lambda case: case.quick)
def test_case(check, case):
    check(case)


@on_each_device("case", [case for case in CASES if case.precision == "full"][::2])
def test_reproducible(check, case):
    check(case.but(precision="reproducible"))


# Layers give three cases or two, so steps of seven vary the function too.
@on_each_device("case", QUICK + [case for case in CASES[::7] if not case.quick], numpy=False)
def test_tiles_of_large_problems(check, case):
    check(case, pick=for_large_problems)


@on_each_device("case", CASES[3::7])
def test_tiles_that_the_model_would_pass_over(check, case):
    check(case, pick=at_random(0))


@pytest.mark.slow
@on("simulator:sm_75", "simulator:sm_80", "simulator:sm_120")
@pytest.mark.parametrize(
    "case",
    select(
        *("dense", "dense_float16", "conv_grad_input-dense_bfloat16", "conv-dense_float64"),
        *("conv-dense_fast", "depthwise_last", "conv-filter_31x33", "max_pool-overlapping"),
    ),
    ids=str,
)
def test_other_architectures(check, case):
    check(case)


@pytest.mark.slow
def test_every_algorithm_gets_a_case():
    card = REFERENCE_CARDS["sm_90"]
    assert {name for case in QUICK for name in case.programs(card)} == set(algorithms.ALGORITHMS)
    plans = [case.explain(case.operands(whole_numbers), device="cpu") for case in CASES]
    assert {name for plan in plans for name in plan.candidates} == {
        *cpu._CONVOLUTION,
        *cpu._POOLING,
    }
