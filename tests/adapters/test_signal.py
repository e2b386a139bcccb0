"""`gpuconv.signal` against SciPy itself, and each place where it departs."""

import inspect
import warnings

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from gpuconv import signal
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu, whole_numbers
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on

MODES = ["full", "same", "valid"]
METHODS = ["auto", "direct", "fft"]
BOUNDARIES = ["fill", "pad", "wrap", "circular", "symm", "symmetric"]
DTYPES = ["uint8", "int8", "uint16", "int32", "int64", "uint64", "f4", "f8", "c8", "c16"]


@st.composite
def calls(draw):
    name = draw(st.sampled_from(signal.__all__))
    ndim = 2 if name.endswith("2d") else draw(st.integers(0, 3))
    shapes = st.lists(st.integers(1, 7), min_size=ndim, max_size=ndim)
    dtypes = st.sampled_from(DTYPES)
    in1, in2 = (whole_numbers(draw(SEEDS), draw(shapes), draw(dtypes), 6) for _ in range(2))
    options = {"mode": draw(st.sampled_from(MODES))}
    if name.endswith("2d"):
        options["boundary"] = draw(st.sampled_from(BOUNDARIES))
        options["fillvalue"] = draw(st.sampled_from([0, 2, 1.5, [3]]))
    else:
        options["method"] = draw(st.sampled_from(METHODS))
    return name, in1, in2, options


def _scipys(name, in1, in2, options):
    if name == "correlate2d" and options["mode"] == "valid":
        name, options = "correlate", {"mode": "valid"}  # See the test of its conjugation.
    if not name.endswith("2d"):
        options = {**options, "method": "direct"}
    return getattr(scipy.signal, name)(in1, in2, **options)


@pytest.mark.parametrize("examples", [200, pytest.param(4000, marks=pytest.mark.slow)])
def test_values_dtypes_and_errors_are_scipys(examples):
    @seeded(examples)
    @given(calls())
    def check(call):
        name, in1, in2, options = call
        ours = getattr(signal, name)
        try:
            expected = _scipys(name, in1, in2, options)
        except ValueError:
            with pytest.raises(ValueError, match="valid"):
                ours(in1, in2, **options)
            return
        if expected.dtype.kind in "iu":
            exact = _scipys(name, in1.astype("i8"), in2.astype("i8"), options)
            if not np.array_equal(expected, exact):
                with pytest.raises(OverflowError, match="astype"):
                    ours(in1, in2, **options)
                return
        actual = ours(in1, in2, **options)
        assert type(actual) is type(expected)
        if options.get("method", "direct") != "direct" and expected.dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)
        else:
            assert_same(actual, expected)

    check()


@pytest.mark.parametrize("name", signal.__all__)
def test_signatures_are_scipys(name):
    def summary(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert summary(signal) == summary(scipy.signal)


@pytest.mark.parametrize("shapes", [[(9000,), (7000,)], [(40, 30), (150, 120)]])
@pytest.mark.parametrize("mode", MODES)
def test_long_kernels(shapes, mode):
    rng = np.random.default_rng(0)
    in1, in2 = (rng.standard_normal(shape) for shape in shapes)
    expected = scipy.signal.correlate(in1, in2, mode)
    np.testing.assert_allclose(signal.correlate(in1, in2, mode), expected, atol=1e-10, strict=True)
    in1, in2 = (rng.integers(-1000, 1000, shape) for shape in shapes)
    assert_same(signal.convolve(in1, in2, mode), scipy.signal.convolve(in1, in2, mode))


@pytest.mark.parametrize(
    ("name", "in1", "in2"),
    [
        ("convolve", [True, False, True], [True, True]),
        ("convolve", np.float16([1, 2]), np.float16([3, 4])),
        ("convolve", np.float16([1, 2]), np.int8([3, 4])),
        ("convolve", np.float32([1, 2]), [3, 4]),
        ("correlate", 2, 1j),
        ("convolve2d", np.ones((2, 2), ">f4"), np.ones((2, 2), ">f4")),
        ("convolve2d", np.ones((0, 2)), np.ones((2, 2))),
    ],
)
def test_unusual_operands(name, in1, in2):
    assert_same(getattr(signal, name)(in1, in2), getattr(scipy.signal, name)(in1, in2))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("convolve", {"in2": [1]}),
        ("convolve", {"in1": [], "in2": [1.0], "method": "direct"}),
        ("convolve", {"in1": [1.0], "in2": [], "method": "direct"}),
        ("convolve", {"mode": "causal"}),
        ("correlate", {"method": "winograd"}),
        ("correlate2d", {"in1": [1], "in2": [1]}),
        ("correlate2d", {"mode": "circular"}),
        ("convolve2d", {"boundary": "reflect"}),
        *[("convolve2d", {"fillvalue": bad}) for bad in (-1, 300, np.nan, 1j, [], [1, 2], "a")],
    ],
)
def test_errors_have_scipys_types(name, changes):
    arguments = {"in1": np.ones((3, 3), "u1"), "in2": np.ones((2, 2), "u1"), **changes}
    with pytest.raises(ValueError), warnings.catch_warnings(action="ignore"):
        getattr(scipy.signal, name)(**arguments)
    with pytest.raises(ValueError):
        getattr(signal, name)(**arguments)


# ---- Departures from SciPy.


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_in_either_operand_stays_in_its_window(method, operand, bad):
    pair = [np.ones(3000), np.ones(1000)]
    pair[operand][500] = bad
    actual = signal.convolve(*pair, method=method)
    np.testing.assert_allclose(actual, np.convolve(*pair), atol=1e-9)


@pytest.mark.parametrize("name", signal.__all__)
def test_an_integer_result_never_wraps(name):
    image = np.full((3, 3), 200, np.uint8)
    with pytest.raises(OverflowError, match=r"200 to 800, which does not fit uint8.*astype"):
        getattr(signal, name)(image, np.ones((2, 2), np.uint8))
    with pytest.raises(OverflowError, match="does not fit int64"):
        getattr(signal, name)([[2**32]], [[2**32]])


@pytest.mark.parametrize("bits", [(4, 4), (15, 15), (26, 26), (4, 46), (46, 4)])
@pytest.mark.parametrize("signed", [False, True])
def test_large_integers_are_exact_under_fft(bits, signed):
    rng = np.random.default_rng(0)
    in1, in2 = (rng.integers(-(2**n) if signed else 2**n - 3, 2**n, 900) for n in bits)
    assert_same(signal.convolve(in1, in2, method="fft"), np.convolve(in1, in2))


def test_correlate2d_conjugates_in2_even_if_it_is_the_larger():
    in1, in2 = [[1j, 2]], [[1, 10j, 100]]
    assert_same(signal.correlate2d(in1, in2, "valid"), np.array([[210, -19j]]))


def test_a_mask_is_not_ignored():
    with pytest.raises(TypeError, match="in2 is a masked array"):
        signal.convolve([1], np.ma.masked_equal([1.0, 2], 2))


# ---- CuPy arrays.


def _check_on_gpu(name, shapes, dtype, **options):
    in1, in2 = (whole_numbers(seed, shape, dtype) for seed, shape in enumerate(shapes))
    expected = _scipys(name, in1, in2, options)
    for second in (in2, to_gpu(in2)):
        assert_same(from_gpu(getattr(signal, name)(to_gpu(in1), second, **options)), expected)
    assert_same(getattr(signal, name)(in1, to_gpu(in2), **options), expected)


@on(SIMULATOR, GPU)
def test_cupy_arrays(device):
    _check_on_gpu("convolve", [(3,), (8,)], "f4", mode="same", method="direct")


@on(SLOW_SIMULATOR, GPU)
def test_cupy_arrays_on_each_path(device):
    _check_on_gpu("correlate", [(5, 4), (2, 3)], "c8", mode="full", method="direct")
    _check_on_gpu("convolve", [(9,), (4,)], "i4", mode="valid", method="auto")
    _check_on_gpu("convolve", [(400,), (300,)], "i8", mode="same", method="fft")
    _check_on_gpu("convolve2d", [(5, 4), (2, 3)], "u1", mode="full", fillvalue=2)
    _check_on_gpu("correlate2d", [(5, 4), (2, 3)], "f8", mode="same", boundary="symm")
