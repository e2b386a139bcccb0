"""Float32 sums of one sign stay accurate at any length, in every algorithm on a GPU."""

import numpy as np

from gpuconv._core.summation import LONGEST_RUN
from tests.support.case import Case, real_numbers
from tests.support.checking import assert_same_bits
from tests.support.devices import on_each_device

LONG = 5 * LONGEST_RUN + 7
SUMS = [
    Case("filter", "conv", (1, 1, LONG + 2), (1, 1, LONG)),
    Case("transposed", "conv_grad_input", (1, 1, 1), (LONG, 1, 1)),
    Case("windows", "avg_pool_grad", (1, 1, 1, 1), (201, 203), {"stride": 1, "padding": "full"}),
    Case(
        "folded",
        "conv_grad_input",
        (1, 1, 1),
        (1, 1, 1),
        {"padding": LONG // 2, "padding_mode": "replicate"},
    ),
]
AVERAGES = [
    Case("global", "avg_pool", (1, 1, 201, 203), (201, 203)),
    Case("sliding", "avg_pool", (1, 1, 40, 70), (31, 33), {"stride": 1}),
    Case("signal", "avg_pool", (1, 1, 3020), (3001,), {"stride": 1}),
]
# Between 2**15 and 2**16, float32 rounds away the last term of this number.
CELL = 1 + 2.0**-9 - 2.0**-23


def errors(case, device):
    """The largest relative error of each algorithm that adds in float32 with no tensor cores."""
    operands = case.operands(lambda _, shape, dtype: np.full(shape, CELL, dtype))
    if "weight" in operands:
        operands["weight"][...] = 1
    (expected,) = case.run({n: a.astype(float) for n, a in operands.items()}, device="cpu")
    names = {"direct", "strip", "tile", "split", "separable"} & {
        *case.explain(operands, device=device).candidates
    }
    results = {name: case.run(operands, device=device, algorithm=name)[0] for name in names}
    return {name: np.abs(result / expected - 1).max() for name, result in results.items()}


@on_each_device("case", SUMS, quick=lambda case: case is SUMS[0], numpy=False)
def test_a_long_sum_does_not_drift(device, case):
    found = errors(case, device)
    assert max(found.values()) < 2e-4, found


@on_each_device("case", AVERAGES, numpy=False)
def test_an_average_is_within_a_few_roundings(device, case):
    found = errors(case, device)
    assert max(found.values()) < 4 * np.finfo(np.float32).eps, found


@on_each_device("case", [*SUMS, AVERAGES[0]], numpy=False)
def test_a_long_reproducible_sum_has_the_bits_of_the_cpu(device, case):
    case = case.but(precision="reproducible")
    operands = case.operands(real_numbers)
    expected = case.run(operands, device="cpu")
    for name in case.explain(operands, device=device).candidates:
        assert_same_bits(case.run(operands, device=device, algorithm=name), expected)
