"""Parameters for the `device` fixture."""

import pytest


def simulated_gpu(**options):
    from .simulator import simulated_gpu

    return simulated_gpu(**options)


NUMPY = pytest.param("numpy")
SIMULATOR = pytest.param("simulator")
SLOW_SIMULATOR = pytest.param("simulator", marks=pytest.mark.slow)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EVERYWHERE = (NUMPY, SIMULATOR, GPU)


def on(*devices):
    """Run a test on these devices only."""
    return pytest.mark.parametrize("device", devices, indirect=True)


def on_each_device(name, values, quick=lambda value: False):
    """Run a test for each value on every device. On the simulator it is slow unless `quick`."""
    parameters = [
        pytest.param(*device.values, value, marks=device.marks, id=f"{device.values[0]}-{value}")
        for value in values
        for device in (NUMPY, SIMULATOR if quick(value) else SLOW_SIMULATOR, GPU)
    ]
    return pytest.mark.parametrize(("device", name), parameters, indirect=["device"])
