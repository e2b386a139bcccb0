"""The range of an integer array on a GPU, and the one wait of a filter that needs it."""

import numpy as np
import pytest

from gpuconv import ndimage
from gpuconv._cuda.algorithms import survey
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor
from gpuconv._filters import ranges
from tests.cuda.test_compiler import _check_compiles
from tests.simulator import replacing, simulated_gpu
from tests.support.adapters import assert_same, from_gpu, to_gpu
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on

WEIGHTS = np.random.default_rng(0).uniform(1, 2, (3, 5)).astype("f4")


def test_nvrtc_builds_it():
    dtypes = ("u2", "i8", "f4"), ("?", "i8", "f2"), ("u4", "i8", "i8"), ("i1", "i8")
    for card, names in zip(REFERENCE_CARDS.values(), dtypes, strict=True):
        tensors = (Tensor.dense(slot, (64,), np.dtype(name)) for slot, name in enumerate(names))
        survey.record(program := Program(card), *tensors)
        _check_compiles([launch.kernel for launch in program.launches])


def _check_ends(dtype):
    """Each end lies in turn in the first vector, in a later block's, and after the last."""
    limits = np.iinfo(dtype)
    for size, at in (1, 0), (70_003, 1), (70_003, 50_000), (70_003, -1), (70_000, -1):
        x = np.full(size, 7, dtype)
        x[at] = limits.max
        assert ranges.ends_of(to_gpu(x)) == (x.min(), limits.max)
        x[at] = limits.min
        assert ranges.ends_of(to_gpu(x)) == (limits.min, x.max())


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4"])
def test_both_ends_are_found_wherever_they_lie(device, dtype):
    _check_ends(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [("vectors * WIDTH + Index(threadIdx.x)", "Index(0)"), ("a.take(b);", "")]
)
def test_a_planted_fault_is_caught(fault):
    with simulated_gpu(mutate=replacing("survey.cu", *fault)), pytest.raises(AssertionError):
        _check_ends("u2")


@on(SIMULATOR, GPU)
def test_the_range_comes_with_the_weights_only_where_it_matters(device):
    x = np.arange(5, 65, dtype="u2").reshape(6, 10)
    flipped = to_gpu(WEIGHTS)[::-1, ::-1]
    weights, ends = ranges.weights_and_ends(flipped, to_gpu(x), x.dtype)
    assert_same(weights.values, WEIGHTS[::-1, ::-1])
    assert ends == (5, 64)
    for kernel, result in (WEIGHTS / WEIGHTS.sum(), "u2"), (WEIGHTS - 1.1, "u2"), (WEIGHTS, "i4"):
        assert ranges.weights_and_ends(to_gpu(kernel), to_gpu(x), np.dtype(result))[1] is None


@pytest.mark.slow
def test_a_filter_that_might_overflow_waits_once_and_never_wraps():
    x = np.random.default_rng(0).integers(100, size=(20, 33), dtype="u2")
    expected = ndimage.convolve(x, WEIGHTS)
    with simulated_gpu() as gpu:
        cells, weights = to_gpu(x), to_gpu(WEIGHTS)
        found = ndimage.convolve(cells, weights)
        assert (gpu.downloads, gpu.launches[0].kernel.name) == (1, "survey")
        assert_same(from_gpu(found), expected)
        for view in (np.s_[:, 1:], np.s_[1:]):  # With gaps, and not aligned.
            assert_same(
                from_gpu(ndimage.convolve(cells[view], weights)), ndimage.convolve(x[view], WEIGHTS)
            )
        cells[-1, -1] = 60_000
        with pytest.raises(OverflowError, match="does not fit uint16"):
            ndimage.convolve(cells, weights)
