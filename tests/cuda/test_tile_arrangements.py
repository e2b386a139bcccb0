"""The arrangements of `tile` that long windows and thin arrays get, forced on small problems."""

from contextlib import contextmanager

import pytest

from gpuconv._api import dispatch
from gpuconv._cuda.algorithms.tile import tile
from tests.api import test_extreme_values as extreme
from tests.support.case import Case
from tests.support.checking import check_algorithms, check_case
from tests.support.devices import on_each_device

STRIDED = {"stride": (2, 3), "dilation": (2, 2), "padding": [(3, 1), (5, 2)]}
MAPPED = {"dilation": (1, 4), "padding": (2, 9), "padding_mode": "reflect"}
LAYERS = [
    Case("strided", "conv", (2, 2, 13, 44), (3, 2, 3, 7), STRIDED, precision="reproducible"),
    Case("mapped", "conv", (1, 2, 9, 48), (2, 2, 2, 6), MAPPED, bias=True),
    Case("thin", "conv", (1, 2, 11, 12, 3), (2, 2, 3, 2, 1), {"padding": (1, 1, 0)}, bias=True),
]
CASES = [layer.with_function(name) for layer in LAYERS for name in ("conv", "conv_grad_input")]


@contextmanager
def only_arrangement(number):
    """Treat every window as long, and take one arrangement, or the last if there are fewer."""
    arrangements = tile._arrangements
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tile, "_LONG_WINDOW", 0)
        patch.setattr(tile, "_TAP_BLOCK", 4)
        patch.setattr(tile, "_arrangements", lambda *a: list(arrangements(*a))[: number + 1][-1:])
        dispatch.forget()
        try:
            yield
        finally:
            dispatch.forget()


@on_each_device("case", CASES, quick=lambda case: case is CASES[0], numpy=False)
def test_every_arrangement(device, case):
    for number in (1, 2, 3):
        with only_arrangement(number):
            assert check_case(case, device, only=["tile"])


@on_each_device("case", CASES[:2], numpy=False)
def test_the_taps_that_fill_a_last_block_add_nothing_to_infinite_cells(device, case):
    trials = [("non-finite data", *extreme.non_finite_data(case))]
    with only_arrangement(2):
        assert check_algorithms(case, device, trials, only=["tile"])
