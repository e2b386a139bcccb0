"""What stands by for an Inf under `fft` redoes only the tiles that it reaches."""

import numpy as np
import pytest

import gpuconv
from tests.support.devices import GPU, SLOW_SIMULATOR, on


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_an_inf_leaves_distant_outputs_as_the_transform_made_them(device, activation):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((150, 300), "f4"), rng.standard_normal((13, 13), "f4")
    options = {"padding": "same", "precision": "fast", "activation": activation, "device": device}
    x[3, 4] = x[5, 9] = 0
    clean = gpuconv.conv2d(x, weight, algorithm="fft", **options)
    x[3, 4], x[5, 9] = np.inf, -np.inf
    found = gpuconv.conv2d(x, weight, algorithm="fft", **options)
    exact = gpuconv.conv2d(x, weight, algorithm="tile", **options)
    assert np.isinf(exact).any() and np.isnan(exact).any()
    np.testing.assert_allclose(found, exact, atol=1e-4)
    far = np.s_[100:, 260:]
    assert (clean[far] != exact[far]).any()
    np.testing.assert_array_equal(found[far], clean[far])
