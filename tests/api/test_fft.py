"""Transforms against the plain sums: large ones, circular ones, and NaN and Inf in the data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuconv
import gpuconv as gc
from gpuconv._core import caches, fft
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Operands
from gpuconv._cpu.algorithms import direct, fourier, nonfinite, slabs
from tests.simulator import simulated_gpu
from tests.support.case import on_host

MODES = "zeros", "reflect", "symmetric", "replicate", "circular"


def random_call(seed, holes=()):
    rng = np.random.default_rng(seed)
    rank, batch, groups = rng.integers((2, 1, 1), (5, 3, 3))
    channels, filters = rng.integers(1, 3, 2)
    taps = rng.integers(1, 6, rank)
    sizes = taps + rng.integers(0, (40, 16, 6)[rank - 2], rank)
    x = rng.normal(size=(batch, groups * channels, *sizes))
    weight = np.rint(2 * rng.normal(size=(groups * filters, channels, *taps)))
    for value in holes * 2:
        x[tuple(rng.integers(x.shape))] = value
    padding = ["same", "full", "valid", rng.integers(0, 7, (rank, 2))][rng.integers(4)]
    options = {"padding": padding, "padding_mode": list(map(str, rng.choice(MODES, rank)))}
    options |= {"groups": groups, "activation": [None, "relu"][seed % 2], "precision": "fast"}
    return (x, weight, rng.normal(size=len(weight))), options


@pytest.fixture(params=["tiles", "slabs", "slabs in pieces"])
def form(request, monkeypatch):
    monkeypatch.setattr(
        fourier, "_slabs", (lambda _: None) if request.param == "tiles" else slabs.Slabs.of
    )
    monkeypatch.setattr(slabs, "_STEP_BYTES", 2000)
    if request.param == "slabs in pieces":
        monkeypatch.setattr(nonfinite, "_CELLS", 1)
        monkeypatch.setattr(
            fourier, "_slabs", lambda p: slabs.Slabs.of(p) and slabs.Slabs(p, 2 * p.axes[0].taps)
        )
    caches.clear()
    yield
    caches.clear()


@pytest.mark.parametrize("holes", [(), (np.nan,), (np.inf, -np.inf), (np.nan, np.inf)], ids=str)
def test_every_form_gives_the_plain_sums_without_the_exact_algorithm(form, holes, monkeypatch):
    monkeypatch.setattr(fourier, "_exact", None)
    for seed in range(25):
        operands, options = random_call(seed, holes)
        expected = gc.conv(*operands, **options, algorithm="direct", device="cpu")
        operator = gc.prepare(gc.conv, *operands, **options, algorithm="fft", device="cpu")
        for found in (
            gc.conv(*operands, **options, algorithm="fft", device="cpu"),
            operator(operands[0]),
        ):
            assert_allclose(found, expected, atol=1e-10, err_msg=f"seed {seed}")


@pytest.mark.parametrize("scale", [1e14, 1e30, 3e37])
def test_only_data_that_overflows_a_transform_is_summed_exactly(form, scale, monkeypatch):
    x = np.random.default_rng(0).random((30, 40), "f4") * np.float32(scale)
    weight = np.full((9, 9), 1 / 81, "f4")
    if scale < 1e37:
        monkeypatch.setattr(fourier, "_exact", None)
    found = gc.conv2d(x, weight, precision="fast", algorithm="fft", device="cpu")
    assert_allclose(found, gc.conv2d(x.astype("f8"), weight), rtol=1e-5)


def test_circular_padding_is_not_stored():
    def length(size, taps, mode):
        axis = Axis(size, taps)
        return fft.whole_length(axis.fit(*axis.named_padding("same")).with_mode(mode))

    assert [length(128, 31, mode) for mode in ("circular", "zeros", "reflect")] == [128, 144, 160]
    assert (length(127, 127, "circular"), length(127, 9, "circular")) == (127, 135)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_on_a_gpu_only_an_inf_calls_for_the_exact_kernel(value):
    for seed in range(12):
        (x, weight, bias), options = random_call(seed, (value,))
        if x.ndim > 5:
            continue
        expected = gc.conv(x, weight, bias, **options, algorithm="direct", device="cpu")
        problem = gc.explain(gc.conv, x, weight, bias, **options, device="cpu").problem
        with simulated_gpu() as gpu:
            y = gpu.cupy.empty(problem.shapes.y)
            arrays = zip(Operands._fields, (x, None, weight, bias), problem.shapes, strict=False)
            views = {role: gpu.cupy.asarray(a.reshape(s)) for role, a, s in arrays if a is not None}
            right = fft.convolve(gpu.cupy, problem, Operands.of(y=y, **views), 1 << 12)
            assert bool(right) == np.isnan(value)
            if right:
                assert_allclose(on_host(y).reshape(expected.shape), expected, atol=1e-10)


@pytest.mark.parametrize(("taps", "said"), [(3, False), (151, True)])
def test_explain_says_when_fast_would_be_many_times_quicker(taps, said):
    x, weight = np.empty((1000, 1000), "f4"), np.empty((taps, taps), "f4")
    assert ("precision='fast'" in gc.explain(gc.conv2d, x, weight, device="cpu").reason) == said


@pytest.mark.parametrize("shape", [(3000,), (150, 151)])
def test_huge_cells_and_nan_weights_are_not_summed_term_by_term(shape, monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = rng.random(shape, "f4") * 1e35, rng.random([31] * len(shape), "f4")
    x.flat[77] = np.nan
    conv = getattr(gpuconv, f"conv{len(shape)}d")
    expected = conv(x, weight.astype("f8"))
    monkeypatch.setattr(fourier, "_exact", None)
    options = {"precision": "fast", "algorithm": "fft", "device": "cpu"}
    np.testing.assert_allclose(conv(x, weight, **options), expected, rtol=1e-5)
    weight.flat[5] = np.nan
    assert np.isnan(conv(x, weight, **options)).all()
    assert not conv(x, weight, out=np.ones(expected.shape, "u1"), **options).any()


@pytest.mark.parametrize("cell", [1, np.nan, 3e38])
def test_one_tile_whose_two_factors_are_transformed_together(cell, monkeypatch):
    monkeypatch.setattr(fourier, "worthwhile", lambda _: 2)
    monkeypatch.setattr(fourier.forward, "convolution", None)
    caches.clear()
    x, weight = np.random.default_rng(0).random((2, 1, 1, 150), "f4")
    x[0, 0, 7], options = cell, {"padding": "full", "activation": "relu", "device": "cpu"}
    operator = gc.prepare(gc.conv, x, weight, [-1], **options, precision="fast", algorithm="fft")
    expected = gc.conv(x, weight, [-1], **options, algorithm="direct")
    for _ in range(2):
        assert_allclose(operator(x), expected, atol=1e-5 * np.nanmax(expected))
    caches.clear()


@pytest.mark.parametrize("holes", [(), (np.nan, np.inf, -np.inf)], ids=str)
@pytest.mark.parametrize("taps", [(np.inf,), (np.inf, -np.inf), (np.nan, np.inf)], ids=str)
def test_an_infinite_weight_is_not_summed_term_by_term(form, holes, taps, monkeypatch):
    monkeypatch.setattr(fourier, "_exact", None)
    for seed in range(10):
        (x, weight, bias), options = random_call(seed, holes)
        x = np.rint(x) if holes or seed % 3 else np.rint(x).astype("i2")  # Some cells are zero.
        weight.flat[np.random.default_rng(seed).integers(weight.size, size=len(taps))] = taps
        expected = gc.conv(x, weight, bias, **options, algorithm="direct", device="cpu")
        found = gc.conv(x, weight, bias, **options, algorithm="fft", device="cpu")
        assert_allclose(found, expected, atol=1e-10, err_msg=f"seed {seed}")


@pytest.mark.parametrize("taps", [(np.inf,), (np.inf, -np.inf), (np.nan,)], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_nor_is_it_in_a_transposed_convolution(taps, stride, monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = np.rint(9 * rng.normal(size=(1, 2, 60, 50))), rng.normal(size=(2, 2, 40, 30))
    x[0, 1, 3, 4], weight[0, 0, 25, 20 : 20 + 2 * len(taps) : 2] = -np.inf, taps
    expected = gc.conv_transpose(x, weight, stride=stride, device="cpu")
    monkeypatch.setattr(direct, "convolution", None)
    found = gc.conv_transpose(
        x, weight, stride=stride, precision="fast", algorithm="fft", device="cpu"
    )
    assert np.isfinite(expected[0, 0]).any()
    assert_allclose(found, expected, atol=1e-9)
