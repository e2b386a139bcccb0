"""Integer sums are exact, or they raise."""

import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv
from gpuconv._plan import overflow
from tests.simulator import simulated_gpu
from tests.support.case import on_host
from tests.support.devices import GPU, NUMPY, SIMULATOR, SLOW_GPU, SLOW_SIMULATOR, on

TOP, HALF = 2**63 - 1, 2**62


@pytest.mark.parametrize(
    ("x", "weight", "expected"),
    [
        ([HALF, HALF - 1], [1, 1], TOP),
        ([HALF, HALF], [1, 1], None),
        ([HALF, HALF], [-1, -1], -TOP - 1),
        ([HALF, HALF + 1], [-1, -1], None),
        ([-TOP - 1, 0], [-1, 0], None),
        ([TOP, TOP], [4, -4], 0),
        ([2**32, 0], [2**32, 0], None),
        ([HALF, 3], [1, 2**60], 7 * 2**60),
        # The products round to the same float64, and their difference wraps to 0.
        ([HALF + 4, HALF], [HALF, -HALF], None),
    ],
)
def test_a_sum_fits_or_raises(device, xp, x, weight, expected):
    out = xp.asarray([5])
    if expected is None:
        with pytest.raises(OverflowError, match="int64"):
            gpuconv.conv1d(xp.asarray(x), xp.asarray(weight), out=out, algorithm="direct")
    else:
        gpuconv.conv1d(xp.asarray(x), xp.asarray(weight), out=out, algorithm="direct")
    assert on_host(out).tolist() == [5 if expected is None else expected]


def test_random_sums_near_the_limit():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        weight = [rng.randint(-(2**31), 2**31) for _ in range(3)] + [1]
        x = [rng.randint(-(2**30), 2**30) for _ in range(3)]
        total = rng.choice([1, -1]) * 2**63 + rng.randint(-2000, 2000)
        last = total - sum(a * b for a, b in zip(x, weight, strict=False))
        if abs(last) < TOP:
            outcomes.add(fits := -TOP - 1 <= total <= TOP)
            if fits:
                assert gpuconv.conv1d([*x, last], weight).tolist() == [total]
            else:
                with pytest.raises(OverflowError):
                    gpuconv.conv1d([*x, last], weight)
    assert outcomes == {True, False}


ONES = np.ones(3, np.int8)
CALLS = {
    "bias": lambda big, **k: gpuconv.conv1d(big, ONES[:1], big[:1], **k),
    "relu": lambda big, **k: gpuconv.conv1d(-big - 1, ONES[:2], activation="relu", **k),
    "transposed": lambda big, **k: gpuconv.conv_transpose1d(big, ONES[:2], **k),
    "folded": lambda big, **k: gpuconv.conv_grad_input1d(
        big, ONES[:1], (2,), padding=[(1, 0)], padding_mode="replicate", **k
    ),
    "weight_gradient": lambda big, **k: gpuconv.conv_grad_weight1d(ONES[:2], big, (2,), **k),
    "max_pool_grad": lambda big, **k: gpuconv.max_pool_grad1d(
        big, np.int8([0, 1, 0, 0]), 2, 1, **k
    ),
    "adaptive": lambda big, **k: gpuconv.adaptive_max_pool_grad1d(
        big, np.int8([0, 1, 0, 0, 0]), 3, **k
    ),
    "fast": lambda big, **k: gpuconv.conv1d(big, ONES[:2], precision="fast", **k),
}


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_operation_that_sums(device, xp, call):
    with pytest.raises(OverflowError):
        call(xp.asarray([HALF] * 3), device=device)
    assert on_host(call(xp.asarray([HALF - 1] * 3), device=device)).max() in (0, TOP - 1)


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
def test_uint64_above_the_range_of_int64(device, xp):
    x = xp.asarray(np.array([2**64 - 7, 2**64 - 1], np.uint64))
    assert on_host(gpuconv.conv1d(x, [-1, 1])).tolist() == [6]
    assert on_host(gpuconv.max_pool1d(x, 2)).tolist() == [2**64 - 1]
    assert on_host(gpuconv.max_pool1d(x, 2, out=xp.empty(1, np.int64))).tolist() == [TOP]
    with pytest.raises(OverflowError):
        gpuconv.conv1d(x, [0, 1])
    with pytest.raises(OverflowError):
        gpuconv.conv1d(x[:0].reshape(0, 1), np.ones((1, 0, 1), np.int8), x[:1])


def test_a_late_overflow_leaves_out_untouched(monkeypatch):
    monkeypatch.setattr(overflow, "_PART_BYTES", 4096)
    x, out = np.ones((3, 40, 50), np.int64), np.zeros((3, 39, 49), np.int32)
    x[-1, -1, -2:] = HALF
    with pytest.raises(OverflowError):
        gpuconv.conv2d(x, np.ones((2, 2), np.int64), out=out)
    assert not out.any()


def test_only_calls_that_could_overflow_wait():
    with simulated_gpu() as gpu:
        pixels = gpu.cupy.ones(5, np.uint16)
        gpuconv.conv1d(pixels, pixels[:2], algorithm="direct")
        gpuconv.conv1d(pixels, [1, 2**40], algorithm="direct")
        assert gpu.synchronisations == 0
        gpuconv.conv1d(pixels, [1, 2**50], algorithm="direct")
        assert gpu.synchronisations > 0


@on(SIMULATOR, GPU)
def test_a_captured_graph_is_not_checked(device, xp):
    x, weight = xp.asarray([1, 2]), xp.asarray([1, 1])
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = gpuconv.conv1d(x, weight, algorithm="direct")
        stream.end_capture().launch()
        assert_array_equal(y.get(), [3])


@pytest.mark.slow
def test_the_check_has_bounded_scratch():
    x = np.broadcast_to(np.int64(HALF), (6000, 6001))
    out = np.ones((6000, 6000), np.int8)
    tracemalloc.start()
    gpuconv.conv2d(x, [[1, -1]], out=out, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 << 20 and not out.any()
