"""`gpuconv.signal` against SciPy itself, and each place where it departs."""

import inspect
import warnings

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import gpuconv
from gpuconv import signal
from gpuconv.signal._method import takes_fft
from tests.api.test_dispatch import Foreign
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu, whole_numbers
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on, simulated_gpu

NAMES = ["convolve", "convolve2d", "correlate", "correlate2d"]
MODES = ["full", "same", "valid"]
METHODS = ["auto", "direct", "fft"]
BOUNDARIES = ["fill", "pad", "wrap", "circular", "symm", "symmetric"]
DTYPES = ["uint8", "int8", "uint16", "int32", "int64", "uint64", "f4", "f8", "c8", "c16"]


@st.composite
def calls(draw):
    name = draw(st.sampled_from(NAMES))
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

    added = "precision", inspect.Parameter.KEYWORD_ONLY, None
    assert summary(signal) == [*summary(scipy.signal), added]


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


# ---- The FFT is taken where SciPy takes it.


def _precision(name, *arguments, **options):
    return gpuconv.explain(getattr(signal, name), *arguments, **options).problem.precision


@seeded(150)
@given(st.integers(1, 3), st.sampled_from(MODES), SEEDS)
def test_auto_takes_the_fft_only_where_scipy_does(ndim, mode, seed):
    rng = np.random.default_rng(seed)
    shapes = np.exp(rng.uniform(0, 12 / ndim, (2, ndim))).astype(int)
    shapes = np.sort(shapes, axis=0)[:: rng.choice([-1, 1])] if mode == "valid" else shapes
    in1, in2 = (np.broadcast_to(1.0, shape) for shape in shapes)
    expected = scipy.signal.choose_conv_method(in1, in2, mode)
    assert takes_fft(in1, in2, mode) == (expected == "fft")


def test_huge_integers_with_floats_are_summed_directly_as_in_scipy():
    floats = np.full(9000, 1.5)
    for level, precision in (2**20, "fast"), (2**45, "full"):
        counts = np.full(9000, level)
        assert _precision("convolve", counts, floats) == precision
        assert (scipy.signal.choose_conv_method(counts, floats) == "fft") == (precision == "fast")


def test_the_tails_of_two_distributions_keep_their_digits():
    chances = np.exp(-np.linspace(0, 300, 1800))
    np.testing.assert_allclose(
        signal.convolve(chances, chances), np.convolve(chances, chances), rtol=1e-12
    )


def test_precision_outranks_method():
    short, long = np.ones(5), np.ones(9000)
    assert _precision("convolve", long, short) == "full"
    assert _precision("correlate", long, long) == "fast"
    assert _precision("convolve", long, short, method="fft") == "fast"
    assert _precision("convolve", long, long, method="fft", precision="full") == "full"
    assert _precision("correlate", long, short, method="direct", precision="fast") == "fast"
    assert _precision("fftconvolve", long, short) == "fast"


_IMAGE, _TAPS = np.ones((30, 40), "u1"), np.ones((3, 2), "u1")
_CALLS = {
    **dict.fromkeys((*NAMES, "fftconvolve", "oaconvolve"), (_TAPS, _IMAGE)),
    "upfirdn": ([1, 2, 3], _IMAGE, 3, 2),
    "resample_poly": (_IMAGE, 2, 3),
}


@pytest.mark.parametrize("name", signal.__all__)
def test_explain_gives_the_results_shape_and_dtype(name):
    function, arguments = getattr(signal, name), _CALLS[name]
    plan, result = gpuconv.explain(function, *arguments), function(*arguments)
    assert (plan.shape, plan.dtype) == (result.shape, result.dtype)
    assert plan.algorithm in repr(plan)
    with pytest.raises(ValueError, match="precision"):
        function(*arguments, precision="exact")


@pytest.mark.parametrize("name", signal.__all__)
def test_the_callers_errstate_stays_outside(name):
    tiny = np.full((4, 5), 1e-30, "f4")
    arguments = {"upfirdn": (tiny[0], tiny, 3, 2), "resample_poly": (tiny * 1e-8, 3, 2)}
    with np.errstate(all="raise"):
        assert np.isfinite(getattr(signal, name)(*arguments.get(name, (tiny, tiny)))).all()


# ---- The small operand first.


@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize(
    "border",
    [{}, {"fillvalue": 2}, {"fillvalue": np.inf}, {"boundary": "wrap"}, {"boundary": "symm"}],
)
@pytest.mark.parametrize("spoilt", [None, 0, 1])
def test_a_small_first_operand_gives_scipys_values_nans_too(mode, dtype, border, spoilt):
    pair = [whole_numbers(seed, shape, dtype) for seed, shape in enumerate([(3, 4), (19, 16)])]
    if spoilt is not None:
        pair[spoilt][pair[spoilt].shape[0] // 2, -2] = np.nan
    with np.errstate(invalid="ignore"):
        expected = scipy.signal.convolve2d(*pair, mode, **border)
    actual = signal.convolve2d(*pair, mode, **border)
    assert_same(*(np.where(np.isfinite(y), y, np.nan) for y in (actual, expected)))


@pytest.mark.parametrize(
    "border", [{}, {"fillvalue": 2}, {"boundary": "wrap"}, {"boundary": "symm"}]
)
def test_a_small_first_operand_costs_the_large_one_few_times(border, products):
    small, large = np.ones((3, 3)), np.ones((150, 160))
    signal.correlate2d(small, large, **border)
    assert 0 < sum(products) < 5 * small.size * large.size


@pytest.mark.parametrize("border", [{"fillvalue": 1}, {"boundary": "wrap"}, {"boundary": "symm"}])
def test_a_small_first_operand_of_integers_is_exact_or_refused(border):
    small, large = whole_numbers(0, (2, 3), "i2"), whole_numbers(1, (11, 14), "i2")
    for scale in np.int16(1), np.int64(2**53 + 1):
        expected = scipy.signal.convolve2d(small, large * scale, **border)
        assert_same(signal.convolve2d(small, large * scale, **border), expected)
    with pytest.raises(OverflowError, match="does not fit int16"):
        signal.convolve2d(abs(small), abs(large) * np.int16(5000), **border)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sizes", [(9, 4), (4, 9), (5, 6)])
def test_short_signals_are_the_same_with_the_core_and_without(mode, sizes, products):
    in1, in2 = (whole_numbers(seed, [size], "c8") for seed, size in enumerate(sizes))
    for function in signal.correlate, signal.fftconvolve:
        assert_same(function(in1, in2, mode), function(in1, in2, mode, precision="reproducible"))
    assert len(products) == 2


def test_int32_audio_overflows_after_one_sum_in_floats(products):
    rng = np.random.default_rng(0)
    audio, echo = (rng.integers(-(2**31), 2**31, size, "i4") for size in (20000, 3000))
    with pytest.raises(OverflowError, match="does not fit int32"):
        signal.convolve(audio, echo)
    assert len(products) == 1


# ---- fftconvolve and oaconvolve.


@st.composite
def broadcast_calls(draw):
    ndim = draw(st.integers(0, 4))
    axes = draw(st.none() | st.lists(st.integers(-ndim - 1, ndim), max_size=3, unique=True))
    shape = draw(st.lists(st.integers(1, 5), min_size=ndim, max_size=ndim))
    other = [draw(st.sampled_from([size, size, 1, 3, 6])) for size in shape]
    dtypes = st.sampled_from([*DTYPES, "bool", "f2"])
    pair = [whole_numbers(draw(SEEDS), sizes, draw(dtypes)) for sizes in (shape, other)]
    return *draw(st.permutations(pair)), draw(st.sampled_from(MODES)), axes if ndim else None


@pytest.mark.parametrize("examples", [200, pytest.param(2500, marks=pytest.mark.slow)])
def test_fftconvolve_has_scipys_values_dtypes_and_errors(examples):
    @seeded(examples)
    @given(broadcast_calls(), st.sampled_from([signal.fftconvolve, signal.oaconvolve]))
    def check(arguments, ours):
        try:
            expected = scipy.signal.fftconvolve(*arguments)
        except ValueError:
            with pytest.raises(ValueError):
                ours(*arguments)
            return
        actual = ours(*arguments)
        assert type(actual) is type(expected) and actual.flags.c_contiguous
        np.testing.assert_allclose(actual, expected, atol=2e-3, strict=True)

    check()


@pytest.mark.parametrize("shapes", [[(3, 9000), (3, 700)], [(1, 700), (3, 9000)], [(0, 2), (3, 2)]])
def test_fftconvolve_of_long_and_empty_rows(shapes):
    in1, in2 = (np.random.default_rng(0).standard_normal(shape) for shape in shapes)
    expected = scipy.signal.oaconvolve(in1, in2, axes=-1)
    np.testing.assert_allclose(
        signal.oaconvolve(in1, in2, axes=-1), expected, atol=1e-10, strict=True
    )


# ---- Departures from SciPy.


def test_fftconvolve_keeps_a_nan_in_its_window_and_never_wraps():
    x = np.ones(5000)
    x[2000] = np.nan
    np.testing.assert_allclose(signal.fftconvolve(x, x[:900]), np.convolve(x, x[:900]), atol=1e-9)
    with pytest.raises(OverflowError, match="does not fit uint8"):
        signal.fftconvolve(np.uint8([1, 200]), np.uint8([2]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_in_either_operand_stays_in_its_window(method, operand, bad):
    pair = [np.ones(3000), np.ones(1000)]
    pair[operand][500] = bad
    actual = signal.convolve(*pair, method=method)
    np.testing.assert_allclose(actual, np.convolve(*pair), atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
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
    for border in {}, {"fillvalue": 2}, {"boundary": "wrap"}:
        _check_on_gpu("convolve2d", [(2, 2), (5, 4)], "f8", mode="full", **border)
    in1, in2 = whole_numbers(0, (1, 9), "f8"), whole_numbers(1, (2, 3), "f8")
    actual = from_gpu(signal.fftconvolve(to_gpu(in1), in2, axes=1))
    np.testing.assert_allclose(actual, scipy.signal.fftconvolve(in1, in2, axes=1), atol=1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: signal.convolve(x, np.ones(3, "f4")),
        lambda x: signal.fftconvolve(in1=x, in2=np.ones(3, "f4")),
        lambda x: signal.upfirdn(np.ones(7, "f4"), x, 3, 2),
    ],
)
def test_another_librarys_signal_is_done_with_when_the_call_returns(call):
    with simulated_gpu() as gpu:
        x = to_gpu(np.ones(2000, "f4"))
        call(x)
        assert gpu.unfinished
        call(Foreign(x))
        assert not gpu.unfinished


def test_a_filter_on_another_gpu_is_refused():
    with simulated_gpu(devices=2) as gpu:
        with gpu.cupy.cuda.Device(1):
            h = to_gpu(np.ones(7, "f4"))
        with pytest.raises(ValueError, match="one GPU"):
            signal.upfirdn(h, to_gpu(np.ones(2000, "f4")), 3, 2)
