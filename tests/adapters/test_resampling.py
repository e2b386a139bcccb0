"""`upfirdn` and `resample_poly` against SciPy itself, and each place where they depart."""

import tracemalloc

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from gpuconv import signal
from gpuconv._core.summation import LONGEST_RUN
from gpuconv.signal import _levels, _resampling
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu, whole_numbers
from tests.support.devices import GPU, NUMPY, SIMULATOR, SLOW_SIMULATOR, on, simulated_gpu

MODES = ["constant", "edge", "wrap", "symmetric", "reflect"]
MODES += ["antisymmetric", "antireflect", "smooth", "line"]
LEVELS = ["mean", "median", "minimum", "maximum"]
DTYPES = st.sampled_from(["bool", "uint8", "int16", "int64", "f4", "f8", "c8", "c16"])
RATES = st.integers(1, 7) | st.sampled_from([40, 147, 160, 1000, 1001])
EFFORTS = [100, pytest.param(1500, marks=pytest.mark.slow)]


def assert_close(actual, expected, extrapolated=0):
    """To rounding, relative to the largest value, and to one rounding of an extrapolated cell."""
    largest = max(1, abs(expected).max(initial=0))
    allowed = np.finfo(expected.dtype).eps * (100 * largest + extrapolated)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, strict=True)


@st.composite
def signals(draw, dtypes=DTYPES):
    """An array and an axis of it. SciPy cannot extend a single cell."""
    shape = draw(st.lists(st.integers(1, 3), max_size=2))
    axis = draw(st.integers(0, len(shape)))
    shape.insert(axis, draw(st.integers(2, 9) | st.integers(2, 300)))
    x = whole_numbers(draw(SEEDS), shape, draw(dtypes))
    return draw(st.sampled_from([x, x[::-1], np.asfortranarray(x)])), axis - len(shape) * draw(
        st.booleans()
    )


@st.composite
def filters(draw):
    taps = draw(st.integers(1, 9) | st.integers(1, 400))
    return whole_numbers(draw(SEEDS), [taps], draw(DTYPES))


@pytest.mark.parametrize("examples", EFFORTS)
def test_upfirdn_has_scipys_values_and_dtypes(examples):
    @seeded(examples)
    @given(filters(), signals(), RATES, RATES, st.sampled_from(MODES), st.sampled_from([0, -1.5]))
    def check(h, cells, up, down, mode, cval):
        arguments = h, cells[0], up, down, cells[1], mode, cval
        assert_close(signal.upfirdn(*arguments), scipy.signal.upfirdn(*arguments))

    check()


@pytest.mark.parametrize("examples", EFFORTS)
def test_resample_poly_has_scipys_values_and_dtypes(examples):
    # SciPy takes a level out of integers, and scales a filter of them, in their own dtype.
    wide = signals(st.sampled_from(["int16", "f4", "f8", "c8"]))
    given_filters = filters().map(lambda h: h.astype(np.result_type(h, "f4")))
    windows = given_filters | st.sampled_from([("kaiser", 5.0), "hann", 3.0, [0.25, 0.5, 0.25]])

    @seeded(examples)
    @given(wide, RATES, RATES, windows, st.sampled_from(MODES + LEVELS), st.sampled_from([None, 2]))
    def check(cells, up, down, window, padtype, cval):
        arguments = (
            cells[0],
            up,
            down,
            cells[1],
            window,
            padtype,
            cval if padtype == "constant" else None,
        )
        actual, expected = signal.resample_poly(*arguments), scipy.signal.resample_poly(*arguments)
        if up == down:
            assert_same(actual, expected)
        elif padtype in LEVELS and cells[0].dtype in ("f4", "c8"):  # SciPy's level is float32.
            np.testing.assert_allclose(
                actual, expected, atol=1e-4 * max(1, abs(expected).max()), strict=True
            )
        elif padtype in ("antireflect", "smooth", "line") and down > up:
            # The filter reaches so far up a slope that SciPy's own sum loses digits.
            assert_close(actual, expected, 2 * float(abs(cells[0]).max()) * 10 * down / up)
        else:
            assert_close(actual, expected)

    check()


@pytest.mark.parametrize("rates", [(160, 147), (2, 3), (3, 1), (1, 4), (2000, 1999), (3, 700)])
@pytest.mark.parametrize("padtype", ["line", "mean"])
def test_long_signals(rates, padtype, monkeypatch):
    monkeypatch.setattr(_resampling, "_COPIED_CELLS", 70_000)
    x = np.random.default_rng(0).standard_normal((50_001, 2))
    expected = scipy.signal.resample_poly(x, *rates, padtype=padtype)
    assert_close(signal.resample_poly(x, *rates, padtype=padtype), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_many_short_signals_give_what_each_gives_alone(mode, dtype):
    h, x = whole_numbers(0, [8], "f4"), whole_numbers(1, (300, 5, 2), dtype)
    x[7, 0, 1] = np.nan
    together = signal.upfirdn(h, x, 3, 2, axis=1, mode=mode)
    alone = signal.upfirdn(h, x[:9], 3, 2, axis=1, mode=mode)
    np.testing.assert_allclose(together[:9], alone, atol=1e-4)
    assert_close(together[9:], scipy.signal.upfirdn(h, x[9:], 3, 2, axis=1, mode=mode))


def test_no_discarded_output_is_computed(products):
    assert len(signal.upfirdn(np.ones(31), np.ones(970), down=10)) == 100
    assert products == [100 * 31]


def test_a_short_signal_costs_its_own_length_and_not_the_filters(products):
    h, x = whole_numbers(0, [900], "f8"), whole_numbers(1, [5], "f8")
    assert_same(signal.upfirdn(h, x), np.convolve(h, x))
    assert products == [904 * 5]


@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_rates_far_beyond_the_signals_length(xp):
    h, x = np.arange(1.0, 50), np.arange(1.0, 30)
    assert signal.upfirdn(h, xp.asarray(x), 10**12, 10**12 + 1).tolist() == (x * h[:29]).tolist()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[
            ("upfirdn", changes)
            for changes in ({"h": []}, {"h": [[1]]}, {"mode": "mean"}, {"axis": 1}, {"x": 1.0})
        ],
        *[
            ("resample_poly", changes)
            for changes in (
                {"up": 1.5},
                {"padtype": "zeros"},
                {"padtype": "edge", "cval": 1},
                {"window": [[1.0]]},
                {"window": "nonsense"},
                {"axis": 1},
            )
        ],
        *[
            (name, changes)
            for name in ("upfirdn", "resample_poly")
            for changes in ({"up": 0}, {"down": -1}, {"up": None}, {"cval": 1j})
        ],
    ],
)
def test_errors_have_scipys_types(name, changes):
    arguments = {"x": np.ones(5), "up": 3, "down": 2} | ({"h": [1, 2]} if name == "upfirdn" else {})
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        getattr(scipy.signal, name)(**arguments | changes)
    with pytest.raises(expected.type):
        getattr(signal, name)(**arguments | changes)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0)])
def test_empty_signals(shape):
    assert_same(
        signal.resample_poly(np.ones(shape), 3, 2), np.zeros((-(-shape[0] * 3 // 2), *shape[1:]))
    )


# ---- Departures from SciPy.


def _by_definition(h, x, up, down):
    """Each cell adds a copy of the filter, so a NaN reaches exactly the outputs under that."""
    dense = np.zeros((len(x) - 1) * up + len(h), np.result_type(h, x))
    with np.errstate(invalid="ignore"):
        for number, cell in enumerate(x):
            dense[number * up :][: len(h)] += cell * h
    return dense[::down]


@on(NUMPY, SIMULATOR, GPU)
@pytest.mark.parametrize(
    ("taps", "up", "down"), [(7, 3, 2), (2, 5, 3), (330, 160, 147), (13000, 2, 90)]
)
def test_a_nan_or_an_inf_stays_in_its_window(xp, taps, up, down):
    h, x = whole_numbers(0, [taps], "f4"), whole_numbers(1, [2000], "f4")
    x[[0, 700, 1500]] = np.nan, np.inf, np.nan
    actual = signal.upfirdn(h, xp.asarray(x), up, down)
    assert_same(actual if xp is np else from_gpu(actual), _by_definition(h, x, up, down))


def test_a_level_is_taken_out_of_unsigned_cells_without_wrapping():
    x = whole_numbers(0, [50], "u1", 200)
    expected = scipy.signal.resample_poly(x.astype(float), 2, 3, padtype="maximum")
    assert_close(signal.resample_poly(x, 2, 3, padtype="maximum"), expected)


@pytest.mark.parametrize("mode", [mode for mode in MODES[1:] if mode != "antisymmetric"])
def test_a_single_cell_is_extended_by_itself(mode):
    assert signal.upfirdn([1, 1, 1], [2.0], mode=mode).tolist() == [6, 6, 6]


def test_a_filter_that_is_changed_between_calls_counts_anew():
    h, x = np.ones(4), np.ones(9)
    first = signal.upfirdn(h, x, 3, 2)
    h *= 2
    assert_same(signal.upfirdn(h, x, 3, 2), 2 * first)


# ---- CuPy arrays.


def test_host_arrays_go_to_the_gpu_if_the_environment_says_so(monkeypatch):
    monkeypatch.setenv("GPUCONV_DEVICE", "cuda")
    h, x = whole_numbers(0, [7], "f4"), whole_numbers(1, [2000], "f4")
    with simulated_gpu() as gpu:
        assert_same(signal.upfirdn(h, x, 3, 2), scipy.signal.upfirdn(h, x, 3, 2))
    assert [launch.kernel.name for launch in gpu.launches] == ["polyphase"]


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(
    ("shape", "dtypes", "up", "down", "options"),
    [
        ((400, 3), ("i2", "f4"), 3, 2, {"padtype": "antireflect"}),
        ((2, 30), ("c8", "c8"), 2, 5, {"axis": 1, "cval": 1j}),
        ((30,), ("c16", "f8"), 4, 1, {"padtype": "mean"}),
        ((30,), ("f4", "f4"), 1, 3, {"padtype": "line"}),
    ],
)
def test_cupy_arrays(device, shape, dtypes, up, down, options):
    x, h = whole_numbers(0, shape, dtypes[0]), whole_numbers(1, [11], dtypes[1])
    expected = scipy.signal.resample_poly(x, up, down, window=h, **options)
    for window in h, to_gpu(h):
        actual = signal.resample_poly(to_gpu(x), up, down, window=window, **options)
        assert_close(from_gpu(actual), expected)
    assert_close(signal.resample_poly(x, up, down, window=to_gpu(h), **options), expected)


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize(("dtype", "taps"), [("f4", 50), ("c8", 50), ("f4", 3 * LONGEST_RUN + 50)])
def test_reproducible_bits_are_the_same_on_both_devices(device, dtype, taps):
    rng = np.random.default_rng(0)
    h, x = (rng.standard_normal(2 * size, "f4").view(dtype)[:size] for size in (taps, 9000))
    down = 2 if taps < 100 else 1000
    expected = signal.upfirdn(h, x, 3, down, precision="reproducible")
    assert_same(from_gpu(signal.upfirdn(h, to_gpu(x), 3, down, precision="reproducible")), expected)
    assert_close(expected, scipy.signal.upfirdn(h, x, 3, down))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", ">f8", "c8"])
@pytest.mark.parametrize("size", [50, 1000, 1001])
def test_the_median_of_a_signal_that_is_too_long_to_copy(dtype, size, monkeypatch):
    monkeypatch.setattr(_levels, "_SORTED_CELLS", 100)
    monkeypatch.setattr(_levels, "_SAMPLE_CELLS", 20)
    monkeypatch.setattr(_levels, "_MARGIN", 2)
    noise, ramp = np.random.default_rng(0).uniform(0, 200, size), np.linspace(0, 200, size)
    x = np.array([noise, noise > 100, ramp, ramp[::-1], np.arange(size) % 50, 0 * ramp]).astype(
        dtype
    )
    if x.dtype.kind in "fc":
        x[2, 7], x[3, : size // 4] = np.nan, np.inf
    x += 1j * x[0, ::-1] if dtype == "c8" else False
    with np.errstate(all="ignore"):
        expected = np.median(x, axis=-1, keepdims=True).astype(complex)
        np.testing.assert_array_equal(_levels.level_of(x, "median", expected.dtype), expected)


@pytest.mark.parametrize("shape", [(1 << 21,), (1 << 11, 1 << 10), (4, 1 << 19)])
def test_a_median_does_not_copy_the_signal(shape, monkeypatch):
    x = np.random.default_rng(0).random(shape)
    options = {"up": 1, "down": 4, "window": [0.25, 0.5, 0.25], "padtype": "median"}
    expected = scipy.signal.resample_poly(x, **options)
    monkeypatch.setattr(_levels, "_SORTED_CELLS", 1 << 17)
    monkeypatch.setattr(_resampling, "_COPIED_CELLS", 1 << 16)
    monkeypatch.setattr(_resampling, "_LEVELS_AT_ONCE", 1 << 15)
    tracemalloc.start()
    try:
        y = signal.resample_poly(x, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(y, expected)
    assert peak - y.nbytes < x.nbytes / 2
