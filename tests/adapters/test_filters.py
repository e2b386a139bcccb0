"""The one-kernel correlation under `ndimage` and `signal`: its accuracy, scratch and cost."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from gpuconv import ndimage, signal
from gpuconv._cuda.runtime import compiler
from gpuconv._filters import sliding
from tests.support.adapters import (
    SEEDS,
    assert_same,
    from_gpu,
    peak_bytes,
    seeded,
    to_gpu,
    whole_numbers,
)
from tests.support.devices import GPU, NUMPY, SIMULATOR, SLOW_SIMULATOR, on, simulated_gpu
from tests.support.filters import without_shortcuts

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
STENCIL = np.array([[2, 7, 2], [7, -36, 7], [2, 7, 2]]) / 11


@pytest.fixture(autouse=True)
def _general_path():
    """These arrays are small enough for `ndimage` to take another."""
    with without_shortcuts():
        yield


def _host(array):
    return array if isinstance(array, np.ndarray) else from_gpu(array)


def _both_kinds(xp, weights):
    """Weights on the host, and beside the data."""
    return [weights] if xp is np else [weights, xp.asarray(weights)]


# ---- Accuracy.


@on(NUMPY, SIMULATOR, GPU)
def test_weights_that_cancel_are_summed_in_float64(xp):
    field = (98000 + np.random.default_rng(0).random((12, 11))).astype("f4")
    expected = scipy.ndimage.correlate(field, STENCIL)
    for weights in _both_kinds(xp, STENCIL):
        actual = _host(ndimage.correlate(xp.asarray(field), weights))
        np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-9, strict=True)


@on(NUMPY, SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(
    ("x", "weights", "options"),
    [
        (np.full(9, 3e4 + 1e4j, "c8"), [0.1, -0.3, 0.2], {}),
        (np.full(9, 3e4, "f4"), [0.1j, -0.3j, 0.2j], {}),
        (np.full(9, 60000, "u2"), [0.1, -0.3, 0.2], {"output": "f4"}),
        (np.full(9, 1e30, "f4"), [1e-50, 1e-50, 1e-50], {}),
        (np.full(9, 1e-30, "f4"), [1e50, 1e50, 1e50], {}),
        (np.ones(9, "f4"), [1e-30, 1, 1e-30], {"mode": "constant", "cval": 1e50}),
        (np.full(90, 0.7, "f4"), np.full(4001, 1 / 4001), {}),
    ],
)
def test_no_digits_are_lost_that_scipy_keeps(xp, x, weights, options):
    expected = scipy.ndimage.correlate1d(x, weights, **options)
    noise = 1e-14 * float(abs(x).max()) * np.abs(weights).sum()
    for kernel in _both_kinds(xp, np.asarray(weights)):
        actual = _host(ndimage.correlate1d(xp.asarray(x), kernel, **options))
        np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=noise, strict=True)


@on(NUMPY, SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(
    ("dtype", "level"),
    [
        ("u1", 150),
        ("u2", 65400),
        ("i2", -32700),
        ("i4", 2 * 10**9),
        ("i4", -(10**8)),
        ("u8", 10**13),
    ],
)
def test_a_flat_image_keeps_its_level_at_any_size(xp, dtype, level):
    flat = np.tile(np.arange(level, level + 100).astype(dtype)[:, None, None], (3, 3))
    for weights in np.full((7, 7), 1 / 49), np.array([[-1, 5, -1]]) / 3:
        assert_same(_host(ndimage.convolve(xp.asarray(flat), weights, axes=(1, 2))), flat)


def test_a_slope_high_above_zero_is_not_rounded_down():
    ramp = 10**9 + 3 * np.arange(200)
    assert (ndimage.correlate1d(ramp, [-1 / 3, 0, 1 / 3])[1:-1] == 2).all()


def test_a_huge_cell_does_not_widen_the_allowance_of_others():
    x = np.array([10**18, 0, 0, 3, 0, 0])
    assert ndimage.correlate1d(x, [0.25, 0.25])[2:].tolist() == [0, 0, 0, 0]


@seeded(60)
@given(st.integers(1, 64), st.integers(1, 62), st.integers(-(2**62), 2**62), SEEDS)
def test_whole_numbers_of_any_size_are_exact_or_refused(x_bits, k_bits, cval, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(2**x_bits, size=6, dtype="u8")
    x = x if x_bits == 64 else x.astype("i8") * rng.choice([-1, 1], 6)
    weights, cval = rng.integers(-(2**k_bits), 2**k_bits, 3), cval >> (64 - x_bits)
    exact = np.correlate(np.array([cval, *x.tolist(), cval], object), weights.astype(object))
    options = {"mode": "constant", "cval": cval, "output": "i8"}
    if all(-(2**63) <= value < 2**63 for value in exact):
        assert ndimage.correlate1d(x, weights, **options).tolist() == exact.tolist()
    else:
        with pytest.raises(OverflowError):
            ndimage.correlate1d(x, weights, **options)


@on(NUMPY, SIMULATOR, GPU)
def test_other_sums_are_truncated(xp):
    x, weights = whole_numbers(0, (40,), "u2", 60000), [Fraction(1, 7), Fraction(5, 7)]
    exact = np.correlate(np.pad(x, (1, 0), "symmetric").astype(object), weights)
    actual = _host(ndimage.correlate1d(xp.asarray(x), np.array(weights, float)))
    assert actual.tolist() == [int(value) for value in exact]


def test_the_callers_errstate_stays_outside():
    bell = np.exp(-(np.arange(-25, 26.0) ** 2) / 2)
    with np.errstate(all="raise"):
        for x in np.full(60, 2, "f4"), np.full(60, 2, "u1"), np.full(60, np.inf, "f2"):
            for weights in bell, np.append(bell, [0, 1e-200]):
                assert (ndimage.correlate(x, weights, mode="constant", cval=1e-300) >= 1).all()


# ---- Parts, zeros and overlap.


@st.composite
def filters(draw):
    """Arrays and options whose sums are exact, with kernels that are more or less empty."""
    rng, ndim = np.random.default_rng(draw(SEEDS)), draw(st.integers(1, 3))
    shape = draw(st.lists(st.integers(1, 60 // ndim**2), min_size=ndim, max_size=ndim))
    taps = [draw(st.integers(1, min(2 * size, 40 // ndim**2 + 2))) for size in shape]
    x = whole_numbers(
        draw(SEEDS), shape, draw(st.sampled_from(["u1", "i2", "i8", "f4", "f8", "c8"]))
    )
    if x.dtype.kind == "f":
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf, 0], 3)
    weights = whole_numbers(draw(SEEDS), taps, "f8") / draw(st.sampled_from([1, 4]))
    weights *= rng.random(taps) < draw(st.sampled_from([0.05, 0.5, 1]))
    if draw(st.booleans()):
        weights[1::2] = 0
    options = {"mode": draw(st.sampled_from(MODES)), "cval": draw(st.sampled_from([0, 3, -0.5]))}
    options["origin"] = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in taps]
    options["output"] = "i4" if x.dtype == "u1" else x.dtype
    return x, weights, options


@pytest.mark.parametrize("examples", [60, pytest.param(800, marks=pytest.mark.slow)])
def test_small_parts_give_scipys_result_even_in_place(examples, monkeypatch):
    monkeypatch.setattr(sliding, "_SCRATCH_CELLS", 128)
    monkeypatch.setattr(sliding, "_HOST_CELLS", 40)

    @seeded(examples)
    @given(filters(), st.booleans())
    def check(call, in_place):
        x, weights, options = call
        expected = scipy.ndimage.correlate(x, weights, **options)
        if in_place and expected.dtype == x.dtype:
            options["output"] = x
        assert_same(ndimage.correlate(x, weights, **options), expected)

    check()


def test_an_overflow_in_the_last_part_leaves_the_output_alone(monkeypatch):
    monkeypatch.setattr(sliding, "_HOST_CELLS", 40)
    x = np.uint8([1] * 99 + [255])
    before = x.copy()
    with pytest.raises(OverflowError):
        ndimage.correlate(x, [1, 1], output=x)
    assert_same(x, before)


def test_output_may_be_another_map_of_the_inputs_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sliding, "_HOST_CELLS", 40)
    x = whole_numbers(0, (30, 9), "i2")
    x.tofile(tmp_path / "cells")
    source, out = (np.memmap(tmp_path / "cells", "i2", mode, shape=x.shape) for mode in ("r", "r+"))
    ndimage.correlate(source, STENCIL * 11 / 4, output=out)
    assert_same(np.asarray(out), scipy.ndimage.correlate(x, np.rint(STENCIL * 11) / 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "weights", "cval"),
    [
        ("u1", [[0.3, 0.6]], 0),
        ("i2", [[0.3, -0.6]], 0),
        ("i4", [[2**30, -(2**30)]], 0),
        ("f4", [[1, 2]], 5),
        ("f4", [[1, 0, 2, 3]], np.nan),
        ("f4", [[1, 1] + [0] * 50 + [2]], 0),
    ],
)
def test_scratch_stays_far_below_the_size_of_the_array(dtype, weights, cval):
    x = np.broadcast_to(np.asarray(2**30 if dtype == "i4" else 7, dtype), (6000, 8000))
    out, mode = np.empty(x.shape, dtype), "constant" if cval else "nearest"
    assert peak_bytes(lambda: ndimage.correlate(x, weights, out, mode, cval)) < 128 << 20


def test_zeros_around_and_between_the_weights_cost_nothing(products):
    x, weights = np.ones((40, 50)), np.zeros((33, 33))
    weights[4:21:8, 3::12] = 1
    ndimage.correlate(x, weights)
    assert products == [9 * x.size]
    weights[31, 8] = 1
    assert (ndimage.correlate(x, weights) == 10).all()
    assert len(products) == 1


# ---- CuPy arrays.


def _scattered():
    weights = np.zeros((9, 8))
    weights[[0, 3, 8], [7, 0, 2]] = 1, -2, 0.5
    return weights


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (np.array([[1.0, 0], [2, 3]]), {"mode": "wrap"}),
        (np.array([[1.0, 0], [-2, 3]]), {"mode": "wrap"}),
        (np.array([[1.0, 0], [2, 3]]), {"mode": "constant", "cval": np.inf}),
        (_scattered(), {"mode": "mirror"}),
        (_scattered(), {"mode": "constant"}),
    ],
)
def test_zeros_spread_no_nan_on_a_gpu_even_into_an_import_of_the_input(xp, weights, options):
    x = whole_numbers(0, (37, 31), "f4")
    x[[0, 20, 21], [0, 15, 15]] = np.nan, np.inf, -np.inf
    expected = scipy.ndimage.correlate(x, weights, **options)
    for kernel in _both_kinds(xp, weights):
        cells = xp.asarray(x)
        ndimage.correlate(cells, kernel, output=xp.from_dlpack(cells), **options)
        assert_same(from_gpu(cells), expected)


@on(SLOW_SIMULATOR, GPU)
def test_a_gpu_leaves_the_output_alone_if_the_result_does_not_fit(xp):
    for level in 128, -129:
        out = xp.asarray(np.full(3000, 7, "i1"))
        x = np.zeros(3000, "f4")
        x[[0, 1, -1]] = 127.9, -128.9, level
        with pytest.raises(OverflowError, match="does not fit int8"):
            ndimage.correlate1d(xp.asarray(x), [1.0], output=out)
        assert (from_gpu(out) == 7).all()
    ndimage.correlate1d(xp.asarray(x[:2]), [1.0], output=out[:4:2])
    assert from_gpu(out)[:4].tolist() == [127, 7, -128, 7]


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("dtype", ["i2", "i8", "f2", "c8"])
def test_a_gpu_works_in_parts_too(xp, dtype, monkeypatch):
    monkeypatch.setattr(sliding, "_SCRATCH_CELLS", 64)
    x, weights = whole_numbers(0, [90], dtype), np.array([0.25, 0, -1, 2])
    x = x * 2**40 if dtype == "i8" else x
    options = {"mode": "constant", "cval": 3}
    expected = scipy.ndimage.correlate(x.astype("f4") if dtype == "f2" else x, weights, **options)
    actual = ndimage.correlate(xp.asarray(x), xp.asarray(weights), **options)
    assert_same(from_gpu(actual), expected.astype(dtype))


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("taps", [3, 40])
def test_a_captured_filter_follows_its_weights_as_they_change(xp, taps):
    x = (98000 + np.random.default_rng(0).random(200)).astype("f4")
    x[100] = np.nan
    cells, weights, out = xp.asarray(x), xp.ones(taps), xp.empty(200, "f4")
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ndimage.correlate(cells, weights, output=out)
        graph = stream.end_capture()
        later = np.array([-1 / 3, *[0] * (taps - 2), 1 / 3])
        weights[...] = xp.asarray(later)
        graph.launch()
        np.testing.assert_allclose(out.get(), scipy.ndimage.correlate(x, later), atol=1e-7)


def test_a_few_weights_on_a_gpu_are_checked_there():
    with simulated_gpu() as gpu:
        field, weights = to_gpu(np.ones((12, 11), "f4")), to_gpu(STENCIL)
        before = gpu.synchronisations
        ndimage.correlate(field, weights)
        assert gpu.synchronisations == before


def test_an_integer_result_that_must_fit_is_not_checked():
    with simulated_gpu() as gpu:
        x, before = to_gpu(np.ones(40, "u2")), gpu.synchronisations
        ndimage.correlate1d(x, [1 / 7, 5 / 7])
        assert gpu.synchronisations == before and len(gpu.launches) == 1


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_nvrtc_builds_the_stand_ins_own_kernels(arch):
    with simulated_gpu(arch) as gpu:
        x = to_gpu(np.ones((12, 11), "f4"))
        ndimage.correlate(x, _scattered(), output="i2")
        signal.upfirdn([1, 2j, 3, 4], x, 3, 2)
    kernels = {launch.kernel.name: launch.kernel for launch in gpu.launches}
    for name in "sparse", "truncate", "polyphase":
        _, log = compiler.compile_kernel(kernels[name])
        assert "warning" not in log and " 0 bytes spill stores" in log, log
