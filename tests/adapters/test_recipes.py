"""The functions of docs/recipes.md, against plain loops and the packages that they stand in for."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuconv
from tests.support.adapters import assert_same, from_gpu, to_gpu, whole_numbers
from tests.support.devices import GPU, SIMULATOR, on
from tests.tooling.test_docs import ROOT, run_page


@pytest.fixture(scope="module")
def recipes():
    return SimpleNamespace(**run_page(ROOT / "docs" / "recipes.md"))


def with_filters_by_position(x, weights, grad):
    """The result and both gradients, where position (i, j) has filters (i % T, j % U)."""
    y, grad_x, grad_weights = np.zeros_like(grad), np.zeros_like(x), np.zeros_like(weights)
    T, U, _, channels, height, width = weights.shape
    for (n, k, i, j), (c, a, b) in product(
        np.ndindex(y.shape), np.ndindex(channels, height, width)
    ):
        cell, tap = (n, c, i + a, j + b), (i % T, j % U, k, c, a, b)
        y[n, k, i, j] += x[cell] * weights[tap]
        grad_x[cell] += grad[n, k, i, j] * weights[tap]
        grad_weights[tap] += grad[n, k, i, j] * x[cell]
    return y, grad_x, grad_weights


@pytest.mark.parametrize(("name", "period"), [("locally_connected", (5, 4)), ("tiled", (2, 3))])
def test_filters_that_depend_on_the_position(recipes, name, period):
    shapes = (2, 3, 6, 6), (*period, 2, 3, 2, 3), (2, 2, 5, 4)
    x, weights, grad = (whole_numbers(seed, shape, "f4") for seed, shape in enumerate(shapes))
    gradients = getattr(recipes, f"{name}_grads")(grad, x, weights)
    actual = getattr(recipes, name)(x, weights), *gradients
    for ours, expected in zip(actual, with_filters_by_position(x, weights, grad), strict=True):
        assert_same(ours, expected)


def test_a_kernel_for_each_sample(recipes):
    x, weights = whole_numbers(0, (3, 2, 9), "f4"), whole_numbers(1, (3, 4, 2, 3), "f4")
    expected = np.zeros((3, 4, 4), "f4")
    for n, k, o, c, t in np.ndindex(3, 4, 4, 2, 3):
        expected[n, k, o] += x[n, c, 2 * o + t] * weights[n, k, c, t]
    assert_same(recipes.per_sample(x, weights, stride=2), expected)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 3), (7, 1)])
def test_a_stream_gives_the_whole_signals_result(recipes, stride, dilation):
    x, weight = whole_numbers(0, (2, 40), "f4"), whole_numbers(1, (3, 2, 3), "f4")
    expected = np.zeros((3, -(-40 // stride)), "f4")
    for k, o, c, t in np.ndindex(*expected.shape, 2, 3):
        if (at := o * stride - (2 - t) * dilation) >= 0:
            expected[k, o] += x[c, at] * weight[k, c, t]

    def streamed(x, **options):
        chunks = np.split(x, [0, 1, 2, 2, 5, 22, 23, 25], -1)
        return np.concatenate(list(recipes.stream(chunks, weight, stride, dilation, **options)), -1)

    assert_same(streamed(x), expected)
    whole = gpuconv.conv1d(
        x / 7, weight, None, stride, "causal", dilation, precision="reproducible"
    )
    assert_same(streamed(x / 7, precision="reproducible"), whole)


@pytest.mark.parametrize("name", ["haar", "db4", "bior2.2"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_wavelets_are_pywavelets(recipes, name, rank):
    pywt = pytest.importorskip("pywt")
    x, axes = np.random.default_rng(0).random((2, 5, 12, 9)), range(-rank, 0)
    expected, bank = pywt.dwtn(x, name, axes=axes), pywt.Wavelet(name).filter_bank
    bands = recipes.dwt(x, bank, rank)
    assert_allclose(bands, np.stack([expected[k] for k in sorted(expected)], -rank - 1), atol=1e-12)
    assert_allclose(
        recipes.idwt(bands, bank, rank), pywt.idwtn(expected, name, axes=axes), atol=1e-12
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Importing cupy")
@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize(
    ("data_shape", "filt_shape", "strides", "multi_channel"),
    [
        ((9,), (3,), None, False),
        ((2, 7, 8), (3, 2), (2, 3), False),
        ((3, 7, 6), (2, 3, 2, 3), (1, 2), True),
        ((2, 2, 5, 4, 5), (3, 2, 2, 2, 3), None, True),
    ],
)
def test_convolve_and_its_adjoints_are_sigpys(
    recipes, data_shape, filt_shape, strides, multi_channel, mode
):
    sigpy = pytest.importorskip("sigpy")
    data, filt = whole_numbers(0, data_shape, "c16"), whole_numbers(1, filt_shape, "c16")
    options = {"mode": mode, "strides": strides, "multi_channel": multi_channel}
    output = whole_numbers(2, sigpy.convolve(data, filt, **options).shape, "c16")
    for name, operands in {
        "convolve": (data, filt),
        "convolve_data_adjoint": (output, filt, data_shape),
        "convolve_filter_adjoint": (output, data, filt_shape),
    }.items():
        actual, expected = (getattr(m, name)(*operands, **options) for m in (recipes, sigpy))
        assert_allclose(actual, expected, atol=1e-9, strict=True)


@pytest.mark.slow
@on(SIMULATOR, GPU)
def test_the_recipes_take_cupy_arrays(recipes, device):
    def results(move):
        shapes = (1, 1, 3, 3), (2, 2, 1, 1, 2, 2), (1, 1, 2, 2)
        x, weights, grad = (move(whole_numbers(0, shape, "f4")) for shape in shapes)
        bank = np.array([[1, 1], [-1, 1], [1, 1], [1, -1]])
        return (
            recipes.per_sample(x, weights[0, :1]),
            recipes.locally_connected(x, weights),
            *recipes.locally_connected_grads(grad, x, weights),
            recipes.tiled(x, weights),
            *recipes.tiled_grads(grad, x, weights),
            recipes.idwt(recipes.dwt(x, bank, 1), bank, 1),
            *recipes.stream([x[0, 0, :1], x[0, 0, 1:2]], weights[0, 0, :, :, 0]),
            recipes.convolve(x, grad[0, 0], "valid"),
            recipes.convolve_data_adjoint(grad, grad[0, 0], x.shape, "valid"),
            recipes.convolve_filter_adjoint(grad, x, (2, 2), "valid"),
        )

    for actual, expected in zip(results(to_gpu), results(np.asarray), strict=True):
        assert_same(from_gpu(actual), expected)
