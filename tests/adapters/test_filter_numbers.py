"""The accuracy of the named `ndimage` filters, their missing data, and where they depart."""

from itertools import product

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpuconv import ndimage
from gpuconv._core.chain.arithmetic import cells_of, typed_filter
from gpuconv.ndimage._probe import described
from tests.support.adapters import SEEDS, assert_same
from tests.support.filters import BOXES, EXTREMES, GAUSSIANS, ball, calls, for_all, noise

PRECISIONS = ["full", "reproducible", "fast"]


def with_holes(x, seed, values=(np.nan,), share=0.1):
    rng, x = np.random.default_rng(seed), x.copy()
    holes = rng.random(x.shape) < share
    x[holes] = rng.choice(values, holes.sum())
    return x


# ---- Accuracy.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian_filter", {"sigma": 2, "order": (0, 2)}),
        ("gaussian_filter", {"sigma": 2, "order": (1, 0)}),
        ("gaussian_laplace", {"sigma": 1.5}),
        ("gaussian_gradient_magnitude", {"sigma": 1}),
        ("laplace", {}),
        ("sobel", {}),
    ],
)
def test_derivatives_of_a_pressure_field_keep_scipys_accuracy(name, options):
    x = 101325 + noise((40, 50), "f4") / 100
    expected = getattr(scipy.ndimage, name)(x, **options)
    actual = getattr(ndimage, name)(x, **options)
    assert_allclose(actual, expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("size", [5, 201, 20001])
def test_long_float32_windows_stay_within_a_few_roundings(size):
    x = 255 + noise((30000,), "f4") / 100
    assert_allclose(ndimage.uniform_filter(x, size), scipy.ndimage.uniform_filter(x, size), 4e-7)
    x, sigma = x[:2000], size / 8
    assert_allclose(
        ndimage.gaussian_filter(x, sigma), scipy.ndimage.gaussian_filter(x, sigma), 1e-6
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_largest_floats_do_not_overflow_in_a_mean(dtype):
    level = np.finfo(dtype).min * (1 if dtype == "f4" else 0.99)
    x = np.full((20, 30), level, dtype)
    for sigma in (0.7, 1, 2, 3):
        assert_allclose(ndimage.gaussian_filter(x, sigma), x, 1e-6)
    assert_allclose(ndimage.uniform_filter(x, 5), x, 1e-6)


def test_tiny_weights_count():
    x = np.float32([1e38, *[0] * 40])
    expected = scipy.ndimage.gaussian_filter(x, 1, truncate=16)
    assert_allclose(ndimage.gaussian_filter(x, 1, truncate=16), expected, 1e-6)


def test_numpys_error_state_does_not_reach_inside():
    x = np.float32([[1e-44, 3e38, np.inf, -np.inf, np.nan, 0]] * 3)
    with np.errstate(all="raise"):
        assert np.isnan(ndimage.gaussian_filter(x, 0.11, truncate=400)).all()
        assert np.isnan(ndimage.morphological_laplace(x, 3, cval=1e300, mode="constant")).any()
        assert np.isnan(ndimage.correlate1d(x, [1e-50, 1])).any()


def test_reproducible_sums_take_their_taps_in_order():
    x = noise((50,), "f8")
    weights = ndimage.gaussian_filter1d(np.eye(9)[4], 1, mode="constant")
    padded, expected = np.pad(x, 4, "symmetric"), np.zeros(50)
    for tap, weight in enumerate(weights):
        expected = expected + weight * padded[tap : tap + 50]
    assert_same(ndimage.gaussian_filter(x, 1, precision="reproducible"), expected)


# ---- NaN and Inf.


def test_nan_and_inf_reach_the_cells_that_they_reach_in_scipy():
    values = st.sampled_from([[np.nan], [np.inf], [np.nan, np.inf, -np.inf]])

    @for_all(100, calls([*GAUSSIANS, "sobel", "laplace"], ["f4", "f8"], 30), SEEDS, values)
    def check(call, seed, values):
        call = call._replace(x=with_holes(call.x, seed, values, share=1.5 / call.x.size))
        with np.errstate(all="ignore"):
            expected = call.through(scipy.ndimage)
        assert_allclose(call.through(ndimage), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", ["uniform_filter", "minimum_filter", "grey_dilation"])
def test_a_nan_fills_its_windows_and_no_others(name):
    x = with_holes(noise((20, 30), "f4"), 0, share=0.01)
    expected = getattr(scipy.ndimage, name)(np.nan_to_num(x), 3)
    expected[scipy.ndimage.maximum_filter(np.isnan(x), 3)] = np.nan
    assert_allclose(getattr(ndimage, name)(x, 3), expected, atol=1e-4)


def test_a_hot_pixel_leaves_no_trail_in_a_box_filter():
    assert_same(ndimage.uniform_filter([1e30, 0, 0, 3, 3, 3])[2:], np.float64([1, 2, 3, 3]))


def test_omit_rescales_by_the_weight_that_is_left():
    smoothing = calls(["gaussian_filter", "gaussian_filter1d", *BOXES], ["f4", "f8"], 25)
    shares = st.sampled_from([0.1, 0.9, 1])

    @for_all(100, smoothing, SEEDS, shares, st.sampled_from(PRECISIONS), st.booleans())
    def check(call, seed, share, precision, missing_cval):
        call.options.pop("order", None)
        x = with_holes(call.x, seed, share=share)
        fills = (0, 0) if missing_cval else (call.options["cval"], 1)
        values, weight = (
            call.through(scipy.ndimage, input=cells.astype(float), cval=fill)
            for cells, fill in zip((np.nan_to_num(x), ~np.isnan(x)), fills, strict=True)
        )
        least = 1e-9 if call.name in BOXES else 0  # SciPy's running sums leave noise in holes.
        expected = values / np.where(weight > least, weight, np.nan)
        cval = np.nan if missing_cval else call.options["cval"]
        actual = call.through(ndimage, input=x, cval=cval, nan_policy="omit", precision=precision)
        assert_allclose(actual, expected, rtol=2e-7, atol=1e-8)


def test_omit_skips_nan_in_extremes():
    @for_all(60, calls(EXTREMES, ["f4"]), SEEDS, st.sampled_from([0.2, 0.9]))
    def check(call, seed, share):
        x, loser = with_holes(call.x, seed, share=share), np.inf * (-1) ** ("max" in call.name)
        expected = call.through(scipy.ndimage, input=np.where(np.isnan(x), np.float32(loser), x))
        expected[np.isinf(expected)] = np.nan
        assert_same(call.through(ndimage, input=x, nan_policy="omit"), expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_omit_in_a_convolution(precision):
    x, weights = noise((30, 40), "f4"), abs(noise((5, 4), "f8")) * ball(2)[:, 1:]
    x[5:20, 10:30] = np.nan
    values, weight = (
        scipy.ndimage.convolve(cells, weights, float, "constant", fill)
        for cells, fill in ((np.nan_to_num(x), 2), (~np.isnan(x), 1))
    )
    expected = values * weights.sum() / np.where(weight, weight, np.nan)
    actual = ndimage.convolve(
        x, weights, None, "constant", 2, nan_policy="omit", precision=precision
    )
    assert_allclose(actual, expected, rtol=1e-6)


def test_a_missing_cval_keeps_the_edges_of_integers_bright():
    flat, options = np.full((9, 9), 200, "u1"), {"mode": "constant", "cval": np.nan}
    for name in ("gaussian_filter", "uniform_filter", "minimum_filter"):
        assert_same(getattr(ndimage, name)(flat, 3, nan_policy="omit", **options), flat)


# ---- Integers.


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "i4", "u4", "i8"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_smoothing_a_flat_image_does_not_darken_it(dtype, precision):
    ends = np.clip([np.iinfo(dtype).min, np.iinfo(dtype).max], -(2**45), 2**45)
    flat = np.tile(np.linspace(*ends, 256).astype(dtype)[:, None, None], (3, 20))
    for sigma in (0.3, 1, 2.5, 11):
        assert_same(ndimage.gaussian_filter(flat, sigma, axes=(1, 2), precision=precision), flat)
    assert_same(ndimage.uniform_filter(flat, 7, axes=(1, 2), precision=precision), flat)


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("sobel", np.uint8([9, 5, 0]), {}),
        ("laplace", np.int8([-128, 127, -128]), {}),
        ("laplace", np.int64([2**62, -(2**62), 2**62]), {}),
        ("gaussian_filter", np.uint16([900, 500, 0]), {"sigma": 1, "order": 1}),
        ("uniform_filter", np.uint8([1]), {"mode": "constant", "cval": 999}),
        ("uniform_filter", np.uint8([1]), {"mode": "constant", "cval": np.nan}),
        ("minimum_filter", np.uint8([1]), {"size": 3, "mode": "constant", "cval": -1}),
        ("grey_dilation", np.uint8([250]), {"structure": [6]}),
        ("morphological_gradient", np.int8([-128, 127]), {"size": 3}),
        ("morphological_laplace", np.uint16([0, 9, 0]), {"size": 3}),
    ],
)
def test_an_integer_result_never_wraps(name, x, options):
    out = np.full_like(x, 7)
    with pytest.raises(OverflowError, match=f"does not fit {x.dtype}; pass output=float"):
        getattr(ndimage, name)(x, output=out, **options)
    assert (out == 7).all()
    cured = getattr(ndimage, name)(x, output=float, **options)
    assert_allclose(cured, getattr(scipy.ndimage, name)(x.astype(float), **options), strict=True)


@pytest.mark.parametrize("name", ["white_tophat", "black_tophat", "morphological_gradient"])
@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "nearest", "constant"])
def test_a_difference_goes_unchecked_only_if_it_cannot_be_negative(name, mode):
    function, x = getattr(ndimage, name), noise((40, 4, 5), "u1")
    ring = ball(2) & ~np.pad(ball(1), 1)
    for footprint, origin in product([ball(2), ring, np.eye(3), np.ones((3, 4))], [0, 1]):
        options = {"footprint": footprint, "origin": origin, "mode": mode, "axes": (1, 2)}
        typed = typed_filter(described(function, x.shape, x.dtype, **options), cells_of(x.dtype))
        expected = getattr(scipy.ndimage, name)(x.astype("i8"), **options)
        if expected.min() < 0:
            assert typed.checked
        else:
            assert_same(function(x, **options), expected.astype("u1"))
    usual = described(function, x.shape, x.dtype, footprint=ball(2, 3))
    assert not typed_filter(usual, cells_of(x.dtype)).checked


def test_only_the_final_result_must_fit():
    x = noise((9, 9), "u1") * 5
    for name, options in [
        ("gaussian_gradient_magnitude", {"sigma": 0.7}),
        ("grey_opening", {"structure": np.full((3, 3), 150)}),
    ]:
        expected = getattr(scipy.ndimage, name)(x.astype("i8"), **options)
        assert_same(getattr(ndimage, name)(x, **options), expected.astype("u1"))


def test_whole_numbers_beyond_float64_are_exact():
    small = noise((5, 6), "i8")
    x = small + 2**62
    for name in ("minimum_filter", "grey_closing"):
        assert_same(getattr(ndimage, name)(x, 3), getattr(scipy.ndimage, name)(small, 3) + 2**62)
    assert_same(ndimage.uniform_filter(x) - 2**62, scipy.ndimage.uniform_filter(small + 99) - 99)
    assert_same(ndimage.sobel(x), scipy.ndimage.sobel(small))
    assert_same(ndimage.white_tophat(x, 3), scipy.ndimage.white_tophat(small, 3))


def test_a_cval_that_never_wins_need_not_fit():
    x = noise((5, 6), "u1")
    for cval in (-1, -np.inf):
        actual = ndimage.maximum_filter(x, footprint=ball(1), mode="constant", cval=cval)
        assert_same(actual, scipy.ndimage.maximum_filter(x, footprint=ball(1), mode="constant"))


def test_a_bool_result_does_not_wrap_at_256():
    x = np.zeros((2, 1, 1, 1, 1), bool)
    x[1] = True
    assert ndimage.sobel(x, 0).all()


def test_half_floats_work():
    x = noise((9, 9), "f2")
    for name in ("gaussian_filter", "white_tophat"):
        expected = getattr(scipy.ndimage, name)(x.astype("f4"), 2).astype("f2")
        assert_allclose(getattr(ndimage, name)(x, 2), expected, rtol=1e-3, strict=True)


def test_origins_follow_the_order_of_axes():
    x, footprint = noise((6, 7), "f8"), ball(2)[1:, 2:]
    actual = ndimage.grey_dilation(x, footprint=footprint, origin=(1, 0), axes=(1, 0))
    assert_same(actual, scipy.ndimage.grey_dilation(x, footprint=footprint, origin=(0, 1)))


def test_a_long_footprint_is_reflected_as_often_as_it_takes():
    x, footprint = np.array([1.0, 10]), np.eye(41)[2]
    assert_same(ndimage.maximum_filter(x, footprint=footprint), np.pad(x, 20, "symmetric")[2:4])


def test_a_mask_is_not_ignored():
    with pytest.raises(TypeError, match="masked"):
        ndimage.gaussian_filter(np.ma.masked_equal([1.0, 2], 2), 1)
