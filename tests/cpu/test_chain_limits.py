"""Windows far longer than their axis, and wide integers through the shortcuts for small kernels."""

import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import gpuconv
from gpuconv import ndimage
from gpuconv._core import caches
from gpuconv._core.chain import folding
from gpuconv.ndimage import _complex

MODES = "reflect", "constant", "nearest", "mirror", "wrap"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["u2", "i8", "f4"])
@pytest.mark.parametrize("shape", [(1, 2), (7, 10)])
def test_folding_a_long_window_changes_nothing(mode, dtype, shape, monkeypatch):
    x = np.random.default_rng(0).integers(0, 60_000, shape).astype(dtype)
    holed = np.where(x > 50_000, np.nan, x).astype(dtype) if dtype == "f4" else x
    calls = [
        (ndimage.gaussian_filter, x, {"sigma": 30}),
        (ndimage.gaussian_filter, holed, {"sigma": 30, "nan_policy": "omit"}),
        (ndimage.gaussian_laplace, x, {"sigma": 20, "output": float}),
        (ndimage.grey_opening, x, {"size": 100}),
        *(
            (function, x, {"size": 201, "origin": origin})
            for function in (ndimage.uniform_filter, ndimage.minimum_filter)
            for origin in (0, -100, 97)
        ),
    ]

    def results():
        caches.clear()
        return [function(cells, mode=mode, cval=7, **options) for function, cells, options in calls]

    folded = results()
    monkeypatch.setattr(folding, "_LEAST_TAPS", 10**9)
    for actual, expected in zip(folded, results(), strict=True):
        assert_allclose(actual, expected, rtol=1e-6 * (dtype == "f4"), atol=1e-9)
    caches.clear()


@pytest.mark.parametrize(
    ("name", "argument"),
    [("maximum_filter", 50_000_000), ("uniform_filter", 50_000_000), ("gaussian_filter", 20_000)],
)
def test_a_window_far_longer_than_the_image_needs_little_scratch(name, argument):
    x = np.full((100, 100), 65_535, np.uint16)
    tracemalloc.start()
    y = getattr(ndimage, name)(x, argument)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(y, x)
    assert peak < 32 << 20


@pytest.mark.parametrize("side", [20, 100])
@pytest.mark.parametrize("dtype", ["?", "i4", "u4", "i8", "u8"])
def test_wide_integers_and_bools_take_a_shortcut(dtype, side):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2 if dtype == "?" else 2**28, (side, side)).astype(dtype)
    for weights in ([1, 2, 1], [0.25, 0.5, 0.25]):
        assert gpuconv.explain(ndimage.correlate1d, x, weights).algorithm in ("chain", "stencil")
        assert_array_equal(ndimage.correlate1d(x, weights), scipy.ndimage.correlate1d(x, weights))


@pytest.mark.parametrize("side", [20, 100])
def test_shortcuts_keep_wide_integers_exact(side):
    def flat(level, dtype):
        return np.full((side, side), level, dtype)

    for level in range(-(2**31), 2**31, 2**28 + 12_345):
        assert (ndimage.correlate1d(flat(level, "i4"), [1 / 7] * 7) == level).all()
        assert (ndimage.convolve(flat(level, "i8"), np.full((5, 5), 1 / 25)) == level).all()
    assert (ndimage.correlate1d(flat(2**60 + 1, "i8"), [1, 2]) == 3 * 2**60 + 3).all()
    with pytest.raises(OverflowError, match="int32"):
        ndimage.correlate1d(flat(2**30, "i4"), [1, 1])


def test_a_masked_cval_is_refused():
    with pytest.raises(TypeError, match="cval is a masked array"):
        ndimage.gaussian_filter(np.ones(3), 1, mode="constant", cval=np.ma.masked)


@pytest.mark.parametrize("mode", ["reflect", "wrap", ["wrap", "mirror"]])
def test_a_complex_gradient_magnitude_goes_block_by_block(mode, monkeypatch):
    x = np.random.default_rng(0).random((600, 1000)).view(complex)
    expected = scipy.ndimage.gaussian_gradient_magnitude(x, 1, mode=mode)
    monkeypatch.setattr(_complex, "_HOST_CELLS", 1 << 14)
    caches.clear()
    out = ndimage.gaussian_gradient_magnitude(x, 1, mode=mode)
    tracemalloc.start()
    ndimage.gaussian_gradient_magnitude(x, 1, mode=mode, output=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(out, expected, atol=1e-12)
    assert_allclose(ndimage.gaussian_gradient_magnitude(x, 1, mode=mode, output=x), out)
    caches.clear()
    # An axis that both wraps and reflects cannot be cut.
    assert peak < x.nbytes or not isinstance(mode, str)
