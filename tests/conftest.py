"""Fixtures that put a test on NumPy, on the simulator or on a real GPU."""

from contextlib import nullcontext

import pytest

from gpuconv import NoGpuError
from gpuconv.cuda import runtime

from .devices import EVERYWHERE, simulated_gpu


def pytest_addoption(parser):
    parser.addoption(
        "--algorithm",
        action="append",
        help="run the matrix through this algorithm only; may be repeated",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            runtime.require()
        except NoGpuError as error:
            pytest.skip(str(error))


@pytest.fixture(params=EVERYWHERE)
def device(request):
    """The value for ``device=``. Parametrise it indirectly to choose among `tests.devices`."""
    name, _, arch = request.param.partition(":")
    with simulated_gpu(arch=arch or "sm_90") if name == "simulator" else nullcontext():
        yield "cpu" if name == "numpy" else "cuda"


@pytest.fixture
def only(request):
    """The algorithms named on the command line, or None for all."""
    return request.config.getoption("--algorithm")
