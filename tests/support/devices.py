"""The places where a test can run, as parameters for the `device` fixture."""

from contextlib import contextmanager, nullcontext

import pytest

from tests.simulator import simulated_gpu

NUMPY = pytest.param("numpy")
SIMULATOR = pytest.param("simulator")
SLOW_SIMULATOR = pytest.param("simulator", marks=pytest.mark.slow)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
SLOW_GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.slow])
EVERYWHERE = (NUMPY, SIMULATOR, GPU)


@contextmanager
def using(place):
    """Enter "numpy", "gpu", "simulator" or "simulator:sm_75". Gives the value for ``device=``."""
    name, _, arch = place.partition(":")
    with simulated_gpu(arch=arch or "sm_90") if name == "simulator" else nullcontext():
        yield {"numpy": "cpu", "simulator": "cuda", "gpu": "cuda"}[name]


def on(*devices):
    """Run a test on these devices only."""
    return pytest.mark.parametrize("device", devices, indirect=True)


def on_each_device(name, values, quick=lambda value: False, numpy=True):
    """Run a test for each value on every device. Compiling makes it slow, unless it is `quick`."""
    parameters = [
        pytest.param(*device.values, value, marks=device.marks, id=f"{device.values[0]}-{value}")
        for value in values
        for device in (EVERYWHERE if quick(value) else (NUMPY, SLOW_SIMULATOR, SLOW_GPU))
        if numpy or device is not NUMPY
    ]
    return pytest.mark.parametrize(("device", name), parameters, indirect=["device"])
