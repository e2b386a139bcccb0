"""Complex windows too long to copy run as four real sums."""

import pytest

from gpuconv._api import dispatch
from gpuconv._core import lowering
from tests.support.checking import check_case
from tests.support.devices import EVERYWHERE, on
from tests.support.matrix import BY_NAME


@pytest.fixture
def every_window_is_long(monkeypatch):
    monkeypatch.setattr(lowering, "_LARGEST_DOUBLED_WINDOW", 0)
    dispatch.forget()
    yield
    dispatch.forget()


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    "name", ["conv-complex64", "conv_grad_input-complex64", "conv_transpose-complex"]
)
def test_four_real_sums_make_the_complex_one(name, device, every_window_is_long):
    check_case(BY_NAME[name], device, only="direct")
