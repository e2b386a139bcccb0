"""Fixtures that put a test on NumPy, on the simulator or on a real GPU."""

import numpy as np
import pytest

from gpuconv import NoGpuError
from gpuconv._core import caches
from gpuconv._cpu.algorithms.compiled import jit
from gpuconv._cuda import runtime
from tests.support.devices import EVERYWHERE, using

_HAD_NUMBA = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--algorithm",
        action="append",
        help="run the matrix through this algorithm only; may be repeated",
    )
    parser.addoption(
        "--numba",
        action="store_true",
        help="offer the compiled loops to all quick tests, which takes minutes of compiling",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            runtime.require().start()
        except NoGpuError as error:
            pytest.skip(str(error))


@pytest.fixture(autouse=True)
def numba_where_wanted(request, monkeypatch):
    """Slow tests and the loops' own have Numba, if it is installed. The rest need ``--numba``."""
    own = request.node.get_closest_marker("slow") or "compiled" in request.path.name
    wanted, stash = bool(own or request.config.getoption("--numba")), request.config.stash
    if stash.get(_HAD_NUMBA, wanted) != wanted:
        caches.clear()  # Only then: planning for a GPU takes as long as most tests.
    stash[_HAD_NUMBA] = wanted
    if not wanted:
        monkeypatch.setattr(jit, "available", lambda: False)


@pytest.fixture(params=EVERYWHERE)
def device(request):
    """The value for ``device=``. `support.devices.on` chooses among them."""
    with using(request.param) as name:
        yield name


@pytest.fixture
def xp(device):
    """The module whose arrays live on `device`: NumPy, CuPy or the simulator's stand-in."""
    return np if device == "cpu" else runtime.require().cupy


@pytest.fixture
def only(request):
    """The algorithms named on the command line, or None for all."""
    return request.config.getoption("--algorithm")
