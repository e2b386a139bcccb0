"""Every case of the matrix, through every algorithm that accepts it, on every device.

To run a part: ``pytest tests/test_matrix.py -k "test_case and simulator and conv-dense"``, with
``--algorithm gemm`` for one algorithm.
"""

import pytest

from .checking import check_case
from .devices import on_each_device
from .matrix import CASES


@on_each_device("case", CASES, quick=lambda case: case.quick)
def test_case(device, case, only):
    if not check_case(case, device, only):
        pytest.skip(f"{only} cannot run this case")


@on_each_device("case", [case for case in CASES if case.precision == "full"][::2])
def test_reproducible(device, case, only):
    if not check_case(case.but(precision="reproducible"), device, only):
        pytest.skip(f"{only} cannot run this case")
