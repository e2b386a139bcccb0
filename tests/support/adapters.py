"""What the tests of the adapters share."""

import tracemalloc

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from gpuconv._cuda import runtime

SEEDS = st.integers(0, 2**32 - 1)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def whole_numbers(seed, shape, dtype, limit=4):
    """Small whole numbers, whose sums are exact in any order, so results compare with ``==``."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    low, high = {"b": (0, 1), "u": (0, limit)}.get(dtype.kind, (-limit, limit))
    real, imag = rng.integers(low, high, (2, *shape), endpoint=True)
    return np.asarray(real + 1j * imag if dtype.kind == "c" else real).astype(dtype)


def assert_same(actual, expected):
    """Equal in shape, dtype and value."""
    np.testing.assert_array_equal(actual, expected, strict=True)


def peak_bytes(call):
    """The most that a call has allocated at once, its result included."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def to_gpu(array):
    return runtime.require().cupy.asarray(array)


def from_gpu(array):
    assert runtime.is_device_array(array)
    return array.get()
