"""The arrangements of `tile` that long windows and thin arrays get, forced on small problems."""

import pytest

from gpuconv._api import dispatch
from gpuconv._cuda.algorithms.tile import tile
from tests.api import test_extreme_values as extreme
from tests.support.case import Case, whole_numbers
from tests.support.checking import check_algorithms, check_case
from tests.support.devices import on_each_device
from tests.support.matrix import select
from tests.support.picks import WITH_AN_INTERIOR, labelled

STRIDED = {"stride": (2, 3), "dilation": (2, 2), "padding": [(3, 1), (5, 2)]}
MAPPED = {"dilation": (1, 4), "padding": (2, 9), "padding_mode": "reflect"}
LAYERS = [
    Case("strided", "conv", (2, 2, 13, 44), (3, 2, 3, 7), STRIDED, precision="reproducible"),
    Case("mapped", "conv", (1, 2, 9, 48), (2, 2, 2, 6), MAPPED, bias=True),
    Case("thin", "conv", (1, 2, 11, 12, 3), (2, 2, 3, 2, 1), {"padding": (1, 1, 0)}, bias=True),
]
CASES = [layer.with_function(name) for layer in LAYERS for name in ("conv", "conv_grad_input")]


@pytest.fixture(autouse=True)
def every_window_is_long(monkeypatch):
    monkeypatch.setattr(tile, "_LONG_WINDOW", 0)
    monkeypatch.setattr(tile, "_TAP_BLOCK", 4)
    dispatch.forget()
    yield
    dispatch.forget()


def arrangements(case, device):
    """All but the plain one."""
    plan = case.explain(case.operands(whole_numbers), device=device, algorithm="tune")
    firsts = {one.label.split(",")[0] for one in plan.choices if one.algorithm == "tile"}
    return sorted(first for first in firsts if not first.startswith("thread="))


@on_each_device("case", CASES, quick=lambda case: case is CASES[0], numpy=False)
def test_every_arrangement(device, case):
    found = arrangements(case, device)
    assert len(found) >= 2
    for arrangement in found:
        assert check_case(case, device, ["tile"], pick=labelled(arrangement))


@on_each_device("case", CASES[:2], numpy=False)
def test_the_taps_that_fill_a_last_block_add_nothing_to_infinite_cells(device, case):
    trials = [("non-finite data", *extreme.non_finite_data(case))]
    longest_blocks = arrangements(case, device)[-1]
    assert longest_blocks.startswith("taps=")
    assert check_algorithms(case, device, trials, ["tile"], labelled(longest_blocks))


@on_each_device("case", select("conv-filter_tiles", "conv-filter_tiles_uint16"), numpy=False)
def test_a_tile_that_is_clear_of_the_edges(device, case):
    assert check_case(case, device, ["tile"], pick=WITH_AN_INTERIOR)
