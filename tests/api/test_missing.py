"""``nan_policy="omit"``, against plain loops, astropy and xarray."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuconv
from gpuconv._cpu import huge_windows, missing
from tests.simulator import simulated_gpu
from tests.support.case import Case, on_host, real_numbers
from tests.support.checking import assert_same_bits, check_algorithms
from tests.support.devices import NUMPY, SLOW_GPU, SLOW_SIMULATOR, on, on_each_device

PRECISIONS = "full", "reproducible", "fast"
IMAGE, GLOBE = (1, 2, 19, 23), ("zeros", "circular")
INDICES = {"return_indices": True}


def omitting(name, function, shape, window, options, *more, **fields):
    return Case(name, function, shape, window, {**options, "nan_policy": "omit"}, *more, **fields)


# fmt: off
CASES = {str(case): case for case in [
    omitting("same", "conv", IMAGE, (2, 1, 3, 5), {"padding": "same", "groups": 2},
             precision="reproducible", quick=True),
    omitting("fast", "conv", (2, 1, 19, 23), (1, 1, 5, 5), {"padding": 2}, precision="fast"),
    omitting("bank", "conv", IMAGE, (6, 1, 3, 3),
             {"groups": 2, "stride": 2, "padding": 1, "padding_mode": GLOBE, "activation": "relu"},
             "float16", layout="last", bias=True, out="float32"),
    omitting("far_padding", "conv", (1, 1, 9), (1, 1, 3), {"padding": 5000, "dilation": 4998},
             "float32 float64"),
    omitting("cropped", "conv", (1, 1, 30), (1, 1, 4), {"padding": [(3, -4)]}, "complex64 float32"),
    omitting("complex_bias", "conv", (1, 1, 30), (1, 1, 4), {}, "float32 uint8 complex64",
             bias=True),
    omitting("blocks", "avg_pool", IMAGE, (3, 4), {"ceil_mode": True, "padding": 1},
             precision="reproducible"),
    omitting("real_cells", "avg_pool", IMAGE, (3, 3),
             {"stride": 1, "padding": 1, "count_include_pad": False, "padding_mode": GLOBE},
             "bfloat16", layout="stored_last"),
    omitting("sums", "avg_pool", (2, 1, 40), (3,), {"divisor_override": -2}, "complex128"),
    omitting("sliding", "max_pool", IMAGE, (3, 3), {"stride": 1, "padding": 1, **INDICES},
             quick=True),
    omitting("values", "max_pool", IMAGE, (2, 2), {}, "float16", out="uint8"),
    omitting("globe", "min_pool", IMAGE, (3, 3), {"padding": 1, "padding_mode": GLOBE, **INDICES},
             "float64"),
]}
# fmt: on


def with_holes(case):
    """Scattered holes, one wider than the window, and some cells that are as low or high as any."""
    operands, rng = case.operands(real_numbers), np.random.default_rng(0)
    x = operands["x"]
    if "avg" not in case.function and case.pooling:
        x[rng.random(x.shape) < 0.5] = np.inf if "min" in case.function else -np.inf
    x[rng.random(x.shape) < 0.3] = complex(1, np.nan) if x.dtype.kind == "c" else np.nan
    x[(0, 0, *[slice(1, 9)] * (x.ndim - 2))] = np.nan
    if "weight" in operands:
        operands["weight"] = np.abs(operands["weight"])
    return [("holes", operands, False)]


@on_each_device("case", CASES.values(), quick=lambda case: case.quick)
def test_every_algorithm(device, case):
    only = ["direct"] if case.quick and device == "cuda" else ["direct", "tile", "split", "fft"]
    assert check_algorithms(case, device, with_holes(case), None if device == "cpu" else only)


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_small_parts(case, monkeypatch):
    for name in ("_PART_BYTES", "_LARGEST_PART_BYTES", "_REDONE_PRODUCTS"):
        monkeypatch.setattr(missing, name, 600)
    gpuconv._api.dispatch.forget()
    assert check_algorithms(case, "cpu", with_holes(case), ["direct", "fft"])
    gpuconv._api.dispatch.forget()


@pytest.mark.parametrize("case", [case for case in CASES.values() if case.pooling], ids=str)
def test_windows_taken_in_pieces(case, monkeypatch):
    ((_, operands, _),) = trials = with_holes(case)
    whole = case.but(precision="reproducible").run(operands)
    monkeypatch.setattr(missing, "_HUGE_WINDOW", 0)
    monkeypatch.setattr(huge_windows, "_PIECE_CELLS", 5)
    gpuconv._api.dispatch.forget()
    assert check_algorithms(case, "cpu", trials, ["direct"])
    assert_same_bits(case.but(precision="reproducible").run(operands), whole)
    gpuconv._api.dispatch.forget()


@pytest.fixture(scope="module")
def convolution():
    """Imported outside the simulator: astropy wakes lazy modules that need the real CuPy."""
    return pytest.importorskip("astropy.convolution")


def sky():
    """An offset far above the signal, which any noise in the rescaling would show."""
    rng = np.random.default_rng(0)
    image = 1000 + rng.standard_normal((48, 53))
    image[rng.random(image.shape) < 0.05] = image[9:30, 20:44] = image[:7, :9] = np.nan
    return image


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.filterwarnings("ignore:nan_treatment")
def test_astropy_interpolates_alike(convolution, device, precision):
    """At the rim of the hole, only a billionth of the Gaussian's weight is left."""
    image, kernel = sky(), 3 * convolution.Gaussian2DKernel(1, x_size=11, y_size=11).array
    arrays = image.astype(np.float32), kernel.astype(np.float32)
    for boundary, mode in (("fill", "zeros"), ("extend", "replicate"), ("wrap", "circular")):
        expected = 3 * convolution.convolve(image, kernel, boundary)
        options = {"padding": "same", "padding_mode": mode, "nan_policy": "omit"}
        options |= {"precision": precision, "device": device}
        candidates = gpuconv.explain(gpuconv.conv2d, *arrays, **options).candidates
        assert ("fft" in candidates) == (precision == "fast") and np.isnan(expected).any()
        for algorithm in {"auto", "fft"} & {"auto", *candidates}:
            result = gpuconv.conv2d(*arrays, algorithm=algorithm, **options)
            assert_allclose(result, expected, rtol=3e-6, atol=0.05 * (precision == "fast"))


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.filterwarnings("ignore:.*(All-NaN|empty slice)")
def test_xarray_coarsens_alike(device, precision):
    xarray = pytest.importorskip("xarray")
    blocks = xarray.DataArray(sky(), dims=("y", "x")).coarsen(y=5, x=4, boundary="pad")
    options = {"ceil_mode": True, "nan_policy": "omit", "precision": precision, "device": device}
    assert_allclose(gpuconv.avg_pool(sky(), (5, 4), **options), blocks.mean(), rtol=1e-14)
    assert_array_equal(gpuconv.max_pool(sky(), (5, 4), **options), blocks.max())
    assert_array_equal(gpuconv.min_pool(sky(), (5, 4), **options), blocks.min())


@pytest.mark.parametrize("name", ["conv-same", "avg_pool-blocks", "max_pool-sliding"])
def test_clean_windows_keep_their_reproducible_bits(name):
    case = CASES[name]
    operands = case.operands(lambda rng, shape, dtype: rng.random(shape, dtype))
    plain = case.but(options={**case.options, "nan_policy": "propagate"})
    assert_same_bits(case.run(operands), plain.run(operands))


def test_only_a_valid_weight_counts(device, xp):
    x, nan = xp.asarray(np.float32([np.nan, 4, np.nan, np.inf, 2])), np.nan

    def filtered(*weight):
        return on_host(gpuconv.conv1d(x, np.float32(weight), nan_policy="omit", algorithm="direct"))

    assert_array_equal(filtered(2, 0), [nan, 8, nan, np.inf])
    assert_array_equal(filtered(0, 0), [nan] * 4)
    assert_array_equal(filtered(1, 2.0**-100), [4, 4, np.inf, np.inf])
    assert_array_equal(filtered(1, 2.0**-140), [nan, 4, nan, np.inf])


def test_integers_have_no_holes():
    assert_same_bits([gpuconv.conv1d([1, 2, 3], [1, 2], nan_policy="omit")], [np.array([5, 8])])
    assert gpuconv.max_pool1d(np.uint8([1, 2]), 2, nan_policy="omit").dtype == np.uint8


@pytest.mark.parametrize(
    ("error", "message", "weight"),
    [
        (ValueError, "no weight may be negative", [1, -0.5]),
        (ValueError, "or NaN", [1, np.nan]),
        (ValueError, "one channel a group", np.ones((1, 2, 3))),
        (TypeError, "real weight", [1j, 1]),
    ],
)
def test_weights_that_cannot_be_rescaled(device, xp, error, message, weight):
    with pytest.raises(error, match=message):
        gpuconv.conv1d(xp.ones((2, 5)), xp.asarray(weight), nan_policy="omit")


def test_a_weight_is_checked_on_every_call():
    weight = np.ones(2)
    gpuconv.conv1d(np.ones(5), weight, nan_policy="omit")
    weight[0] = -1
    with pytest.raises(ValueError, match="negative"):
        gpuconv.conv1d(np.ones(5), weight, nan_policy="omit")
    with pytest.raises(ValueError, match="nan_policy='raise' is not one of"):
        gpuconv.avg_pool1d(weight, 2, nan_policy="raise")


def test_only_a_weight_on_the_gpu_is_waited_for():
    with simulated_gpu() as gpu:
        x, weight = gpu.cupy.ones(5, np.float32), np.ones(2, np.float32)
        gpuconv.conv1d(x, weight, nan_policy="omit", algorithm="direct")
        assert gpu.synchronisations == 0
        gpuconv.conv1d(x, gpu.cupy.asarray(weight), nan_policy="omit", algorithm="direct")
        assert gpu.synchronisations == 1


def test_a_prepared_weight_is_checked_and_summed_once():
    with simulated_gpu() as gpu:
        x = gpu.cupy.asarray(np.float32([1, np.nan, 3]))
        options = {"nan_policy": "omit", "algorithm": "direct"}
        smooth = gpuconv.prepare(gpuconv.conv1d, x, gpu.cupy.ones(2, np.float32), **options)
        waits, launches = gpu.synchronisations, len(gpu.launches)
        y = smooth(x)
        assert (gpu.synchronisations, len(gpu.launches)) == (waits, launches + 3)
        assert_array_equal(y.get(), [2, 6])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "window"),
    [
        (gpuconv.conv2d, np.full((2, 2), 0.25, np.float32)),
        (gpuconv.avg_pool2d, 9000),
        (gpuconv.max_pool2d, 9000),
    ],
)
def test_scratch_is_bounded(function, window):
    x = np.broadcast_to(np.float32([3, np.nan] * 4500), (9000, 9000))
    out = np.empty(gpuconv.explain(function, x, window).shape, np.uint8)
    tracemalloc.start()
    function(x, window, nan_policy="omit", out=out, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 << 20 and (out == 3).all()
