"""The Gaussians, boxes, derivatives and morphology of `gpuconv.ndimage`, against SciPy itself."""

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import assume, given
from hypothesis import strategies as st

from gpuconv import ndimage
from tests.support.adapters import assert_same, seeded
from tests.support.filters import BOXES, DIFFERENCES, GAUSSIANS, LINEAR, MORPHOLOGY, calls

EFFORTS = [120, pytest.param(1500, marks=pytest.mark.slow)]


def for_all(examples, *strategies):
    return lambda check: seeded(examples)(given(*strategies)(check))()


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


def test_flat_morphology_of_bools_is_scipys():
    @for_all(60, calls([name for name in MORPHOLOGY if not name.startswith("morph")], ["?"]))
    def check(call):
        assume("structure" not in call.options)
        assert_same(call.through(ndimage, cval=1), call.through(scipy.ndimage, cval=1))
