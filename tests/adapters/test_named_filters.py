"""The Gaussians, boxes, derivatives and morphology of `gpuconv.ndimage`, against SciPy itself."""

from functools import partial

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import assume
from hypothesis import strategies as st

import gpuconv
from gpuconv import ndimage
from gpuconv.ndimage._probe import cropped, reach
from tests.support.adapters import assert_same
from tests.support.filters import (
    BOXES,
    DIFFERENCES,
    EXTREMES,
    GAUSSIANS,
    LINEAR,
    MORPHOLOGY,
    ball,
    calls,
    for_all,
    noise,
)

EFFORTS = [120, pytest.param(1500, marks=pytest.mark.slow)]


def native(x):
    return x.astype(x.dtype.newbyteorder("="))


@pytest.mark.parametrize("examples", EFFORTS)
def test_float_sums_are_scipys(examples):
    precisions = st.sampled_from(["full", "reproducible", "fast"])

    @for_all(examples, calls(LINEAR, ["f4", "f8", "c8", "c16", "u1", "i4"]), precisions)
    def check(call, precision):
        options = {"output": "f4"} if call.x.dtype.kind in "iu" else {}
        # The root of a complex number is ill-conditioned across the negative axis.
        power = 2 if call.name.endswith("magnitude") else 1
        expected = call.through(scipy.ndimage, **options)
        actual = call.through(ndimage, precision=precision, **options)
        scale = max(50, abs(expected).max()) ** power
        rounding = np.finfo(expected.dtype).eps * (200 if precision == "fast" else 20)
        np.testing.assert_allclose(actual**power, expected**power, 0, rounding * scale, strict=True)


@pytest.mark.parametrize("examples", EFFORTS)
def test_whole_sums_are_scipys_or_do_not_fit(examples):
    @for_all(examples, calls(BOXES + DIFFERENCES, ["u1", "i1", "u2", "i2", "i4", "i8", "u8"]))
    def check(call):
        expected = call.through(scipy.ndimage, output="i8")
        _same_or_overflow(call, expected)


def _same_or_overflow(call, expected):
    fitted = expected.astype(native(call.x).dtype)
    if (fitted == expected).all() and (fitted >= 0).sum() == (expected >= 0).sum():
        assert_same(call.through(ndimage), fitted)
    else:
        with pytest.raises(OverflowError, match="output=float"):
            call.through(ndimage)


@pytest.mark.parametrize("examples", EFFORTS)
def test_gaussians_of_integers_are_truncated_after_each_pass(examples, monkeypatch):
    def forgiving(input, weights, axis, output, *rest):
        """SciPy's pass, but for the departure: a sum that is whole but for rounding is whole."""
        sums = scipy.ndimage.correlate1d(input, weights, axis, float, *rest)
        output = output if isinstance(output, np.ndarray) else np.empty(sums.shape, output)
        output[...] = sums + np.copysign(2.0**-30, sums)
        return output

    monkeypatch.setattr("scipy.ndimage._filters.correlate1d", forgiving)

    @for_all(examples, calls(GAUSSIANS, ["u1", "u2", "i2", "i4", "i8"]))
    def check(call):
        _same_or_overflow(call, call.through(scipy.ndimage, output="i8"))


@pytest.mark.parametrize("examples", EFFORTS)
def test_morphology_is_scipys(examples):
    @for_all(2 * examples, calls(MORPHOLOGY, ["u1", "i1", "u2", "i4", "i8", "u8", "f4", "f8"]))
    def check(call):
        if call.x.dtype.kind == "f":
            assert_same(call.through(ndimage), native(call.through(scipy.ndimage)))
        else:  # In int64, SciPy does not wrap.
            _same_or_overflow(call, call.through(scipy.ndimage, input=call.x.astype("i8")))


def test_any_dtype_of_output_is_scipys():
    names = [*BOXES, *DIFFERENCES, *EXTREMES, "grey_erosion", "grey_closing"]
    outputs = st.sampled_from(["i2", "i8", "f4", "f8", ">f8"])

    @for_all(200, calls(names, ["?", "u1", "i2", "i8", "f4", "f8"]), outputs, st.booleans())
    def check(call, dtype, as_array):
        # SciPy wraps heights and `cval` in the input's dtype.
        assume(
            call.x.dtype.kind in "if" or ("structure" not in call.options and call.x.dtype != "?")
        )
        x = np.floor(call.x * 4) / 4 if call.x.dtype.kind == "f" else call.x
        output = np.empty(x.shape[::-1], dtype).T if as_array else dtype
        expected = call.through(scipy.ndimage, input=x, output=dtype)
        actual = call.through(ndimage, input=x, output=output)
        assert actual.dtype == dtype and (actual is output) == as_array
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def test_flat_morphology_of_bools_is_scipys():
    @for_all(60, calls([name for name in MORPHOLOGY if not name.startswith("morph")], ["?"]))
    def check(call):
        assume("structure" not in call.options)
        assert_same(call.through(ndimage, cval=1), call.through(scipy.ndimage, cval=1))


# ---- Arguments.

X = noise((5, 6), "f8")
_CROSS = ball(1)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gaussian_filter", {"sigma": [1, 1, 1]}),
        ("gaussian_filter", {"sigma": 1, "order": -1}),
        ("gaussian_filter", {"sigma": 1, "order": 1.5}),
        ("gaussian_filter", {"sigma": 1, "radius": -1}),
        ("gaussian_filter", {"sigma": 1, "radius": 2.0}),
        ("gaussian_filter", {"sigma": 1, "mode": "symmetric"}),
        ("gaussian_filter", {"sigma": 1, "mode": ["wrap"]}),
        ("gaussian_filter", {"sigma": 1, "axes": (0, 0)}),
        ("gaussian_filter", {"sigma": 1, "axes": 2}),
        ("gaussian_filter", {"sigma": "1"}),
        ("gaussian_filter", {"sigma": np.inf}),
        ("gaussian_filter", {"sigma": 1, "output": np.empty(3)}),
        ("gaussian_filter", {"sigma": 1, "output": complex}),
        ("gaussian_filter", {"sigma": 1, "cval": 1j}),
        ("gaussian_filter", {"sigma": 1, "input": X.astype(object)}),
        ("gaussian_filter1d", {"sigma": 0}),
        ("gaussian_filter1d", {"sigma": -1}),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}),
        ("gaussian_filter1d", {"sigma": 1, "mode": ["wrap"]}),
        ("gaussian_laplace", {"sigma": 1, "order": 1}),
        ("gaussian_gradient_magnitude", {"sigma": [1, 2, 3]}),
        ("uniform_filter", {"origin": 2}),
        ("uniform_filter", {"origin": 0.0}),
        ("uniform_filter", {"size": [3]}),
        ("uniform_filter1d", {"size": 0}),
        ("uniform_filter1d", {"size": 2.5}),
        ("sobel", {"axis": 2}),
        ("laplace", {"mode": ["wrap"] * 3}),
        ("minimum_filter", {}),
        ("minimum_filter", {"footprint": np.zeros((3, 3))}),
        ("minimum_filter", {"footprint": [1, 0, 1]}),
        ("minimum_filter", {"footprint": [1, 1, 1]}),
        ("minimum_filter", {"footprint": _CROSS, "mode": ["wrap", "mirror"]}),
        ("minimum_filter", {"footprint": _CROSS, "origin": -2}),
        ("maximum_filter", {"size": 3, "input": X + 1j}),
        ("maximum_filter1d", {"size": -1}),
        ("grey_erosion", {}),
        ("grey_erosion", {"structure": [1, 2, 1]}),
        ("white_tophat", {}),
    ],
)
def test_errors_have_scipys_types(name, arguments):
    with pytest.raises((ArithmeticError, RuntimeError, TypeError, ValueError)) as expected:
        getattr(scipy.ndimage, name)(**{"input": X} | arguments)
    with pytest.raises(expected.type):
        getattr(ndimage, name)(**{"input": X} | arguments)


def test_the_added_arguments_are_checked():
    with pytest.raises(ValueError, match="precision='exact'"):
        ndimage.sobel(X, precision="exact")
    with pytest.raises(ValueError, match="nan_policy='raise'"):
        ndimage.maximum_filter(X, 3, nan_policy="raise")
    with pytest.raises(ValueError, match="order=0"):
        ndimage.gaussian_filter(X, 1, order=1, nan_policy="omit")
    with pytest.raises(ValueError, match="not negative"):
        ndimage.convolve(X, [[1, -1]], nan_policy="omit")


def test_a_structure_must_have_its_footprints_shape():
    with pytest.raises(RuntimeError, match="structure has shape"):
        ndimage.grey_erosion(X, footprint=_CROSS, structure=np.ones((2, 2)))


def test_a_footprint_outranks_a_size_with_a_warning():
    with pytest.warns(UserWarning, match="ignoring size") as caught:
        actual = ndimage.grey_opening(X, 5, _CROSS)
    assert caught[0].filename == __file__
    assert_same(actual, scipy.ndimage.grey_opening(X, footprint=_CROSS))


def test_arguments_are_remembered_by_type_and_value():
    footprint, sigma = ball(1), [1, 2]
    for _ in range(2):
        expected = scipy.ndimage.maximum_filter(X, footprint=footprint)
        assert_same(ndimage.maximum_filter(X, footprint=footprint), expected)
        expected = scipy.ndimage.gaussian_filter(X, sigma)
        np.testing.assert_allclose(ndimage.gaussian_filter(X, sigma), expected)
        footprint[0, 0], sigma[0] = True, 3
    ndimage.gaussian_filter(X, 1, radius=(2, 2))
    with pytest.raises(ValueError, match="radius"):
        ndimage.gaussian_filter(X, 1, radius=(2.0, 2))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (2, 1, 2, 1, 2, 2, 2)])
def test_any_number_of_axes_and_of_cells(shape):
    x = noise(shape, "f8")
    for name, arguments in [("uniform_filter", ()), ("laplace", ()), ("grey_closing", (3,))]:
        expected = getattr(scipy.ndimage, name)(x, *arguments)
        actual = getattr(ndimage, name)(x, *arguments)
        np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", sorted(set(scipy.ndimage.__all__) - set(ndimage.__all__)))
def test_the_rest_of_scipy_is_pointed_to(name):
    with pytest.raises(AttributeError, match=f"use scipy.ndimage.{name}"):
        getattr(ndimage, name)


def test_other_names_are_just_missing():
    with pytest.raises(AttributeError, match=r"no attribute 'blur'$"):
        ndimage.blur  # noqa: B018


def test_explain_computes_nothing():
    out = np.full(X.shape, 7, "f4")
    plan = gpuconv.explain(ndimage.grey_opening, X, (3, 4), output=out)
    assert (plan.device, plan.shape, plan.dtype) == ("cpu", X.shape, "f4")
    assert plan.padding == ((2, 2), (3, 3)) and "min of 4 along 1" in str(plan)
    assert gpuconv.explain(ndimage.convolve, X, _CROSS, output=out).shape == X.shape
    assert (out == 7).all()


def test_a_part_within_reach_gives_the_whole_arrays_cells():
    @for_all(100, calls(LINEAR + MORPHOLOGY, ["i1"], longest=40), st.data())
    def check(call, data):
        function, x, options = getattr(ndimage, call.name), call.x, call.options
        halos, modes, dtype = reach(function, x.shape, x.dtype, **options)
        wanted, gathered, keep = [], [], []
        for size, halo, mode in zip(x.shape, halos, modes, strict=True):
            start = data.draw(st.integers(0, size - 1))
            stop = data.draw(st.integers(start + 1, size))
            cells = np.arange(start - halo, stop + halo)
            cells = cells if mode == "circular" else cells[(cells >= 0) & (cells < size)]
            wanted.append(slice(start, stop))
            gathered.append(cells % size)
            keep.append(slice(start - cells[0], stop - cells[0]))
        expected = call.through(ndimage, output="i8")[tuple(wanted)]
        part = partial(cropped, function, x[np.ix_(*gathered)], tuple(keep), **options)
        if (expected == expected.astype(dtype)).all():
            assert_same(part(), expected.astype(dtype))
        else:
            with pytest.raises(OverflowError):
                part()
