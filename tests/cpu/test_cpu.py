"""What the NumPy path promises beyond right answers on ordinary data."""

import gc
import tracemalloc
from functools import partial

import numpy as np
import pytest

import gpuconv
from gpuconv._core import caches
from gpuconv._cpu.algorithms import direct, forward
from gpuconv._cpu.runtime import scratch

LIMIT = 256 << 20
ones = partial(np.ones, dtype=np.float32)


def every_algorithm(function, *args, **options):
    for name in gpuconv.explain(function, *args, device="cpu", **options).candidates:
        yield name, function(*args, device="cpu", algorithm=name, **options)


def virtual(*shape, dtype=np.float32):
    """An array of ones that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)


WIDE = (1, 1, 9000, 9000)
"""A float32 copy of this would break the limit."""
LONG = 70_000_000
LARGE_CALLS = {
    "filter": (gpuconv.conv, virtual(*WIDE, dtype="u1"), ones((1, 1, 3, 3))),
    "reflect": (
        partial(gpuconv.conv, padding=1, padding_mode="reflect"),
        virtual(*WIDE),
        ones((1, 1, 2, 2)),
    ),
    "half": (gpuconv.conv, virtual(*WIDE, dtype="f2"), ones((1, 1, 1, 2), dtype="f2")),
    "whole": (gpuconv.conv, virtual(*WIDE, dtype="i2"), ones((1, 1, 2, 1), dtype="i2")),
    "complex": (
        gpuconv.conv,
        virtual(1, 1, 6000, 6000, dtype="c8"),
        ones((1, 1, 1, 2), dtype="c8"),
    ),
    "winograd": (
        partial(gpuconv.conv, precision="fast"),
        virtual(1, 8, 3000, 3000),
        ones((1, 8, 3, 3)),
    ),
    "large-weight": (gpuconv.conv, virtual(1, 3000, 3, 3), virtual(3000, 3000, 3, 3, dtype="f2")),
    "long-window": (
        partial(gpuconv.conv, precision="fast"),
        virtual(1, LONG + 1),
        virtual(1, 1, LONG),
    ),
    "long-complex-window": (
        gpuconv.conv,
        virtual(1, LONG // 2 + 1, dtype="c8"),
        virtual(1, 1, LONG // 2, dtype="c8"),
    ),
    "transposed": (
        partial(gpuconv.conv_transpose, stride=2),
        virtual(1, 4500, 4500),
        ones((1, 1, 2, 2)),
    ),
    "folded": (
        partial(gpuconv.conv_grad_input, padding="same", padding_mode="circular"),
        virtual(*WIDE),
        ones((1, 1, 2, 2)),
        WIDE,
    ),
    "weight": (gpuconv.conv_grad_weight, virtual(1, 1, 8999, 9000), virtual(*WIDE), (1, 1, 2, 1)),
    "large-gradient": (
        gpuconv.conv_grad_weight,
        virtual(1, 3000, 1),
        virtual(1, 3000, 9),
        (3000, 3000, 9),
    ),
    "many-taps": (gpuconv.conv, virtual(1, 1, 140_000), ones((1, 1, 70_000))),
    "avg-global-planes": (gpuconv.avg_pool, virtual(1, 1200, 512, 512), (512, 512)),
    "max": (gpuconv.max_pool, virtual(*WIDE), (2, 2)),
    "max-global": (gpuconv.max_pool, virtual(*WIDE), WIDE[2:]),
    "avg": (gpuconv.avg_pool, virtual(*WIDE, dtype="u1"), (1, 2), 1),
    "avg-global": (gpuconv.avg_pool, virtual(*WIDE), WIDE[2:]),
    "max-grad": (gpuconv.max_pool_grad, virtual(1, 1, 4500, 4500), virtual(*WIDE), (2, 2)),
    "avg-grad": (gpuconv.avg_pool_grad, virtual(1, 1, 9000, 8999), WIDE, (1, 2), 1),
}
QUICK = ("filter", "max")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LARGE_CALLS]
)
def test_scratch_is_bounded(name):
    function, *args = LARGE_CALLS[name]
    options = {"device": "cpu", **getattr(function, "keywords", {})}
    function = getattr(function, "func", function)
    plan = gpuconv.explain(function, *args, **options)
    out = np.empty(plan.shape, np.complex128 if plan.dtype.kind == "c" else np.uint8)
    for algorithm in plan.candidates[: 1 if name in QUICK else None]:
        scratch._idle.clear()
        tracemalloc.start()
        try:
            function(*args, algorithm=algorithm, out=out, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < LIMIT, algorithm
        assert out[(..., *(n // 4 * 2 for n in out.shape[-2:]))].all(), algorithm


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_huge_padding_and_dilation_are_not_materialised(mode):
    x, weight, far = np.array([[1.0, 2, 4]]), np.array([[[1.0, 10, 100]]]), 12 * 10**8
    options = {"padding_mode": mode, "device": "cpu"}
    near, wide = ({"padding": n, "dilation": n, **options} for n in (12, far))
    for function, args in (
        (gpuconv.conv, (x, weight)),
        (gpuconv.conv_grad_input, (x, weight, x.shape)),
        (gpuconv.conv_grad_weight, (x, x, weight.shape)),
    ):
        for algorithm in gpuconv.explain(function, *args, **wide).candidates:
            actual = function(*args, algorithm=algorithm, **wide)
            np.testing.assert_array_equal(actual, function(*args, **near), err_msg=algorithm)


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_a_bad_pixel_stays_in_its_windows(precision, value):
    rng = np.random.default_rng(0)
    x, weight = rng.random((1, 300, 400), np.float32), rng.random((1, 1, 3, 3), np.float32)
    expected = gpuconv.conv2d(x, weight, precision="reproducible", device="cpu")
    x[0, 101, 202] = value
    touched = np.zeros(expected.shape, bool)
    touched[0, 99:102, 200:203] = True
    with np.errstate(all="raise"):
        for name, y in every_algorithm(gpuconv.conv2d, x, weight, precision=precision):
            assert not (np.abs(y[touched]) < 1e20).any(), name
            if precision == "full" or not np.isfinite(value):
                np.testing.assert_allclose(y[~touched], expected[~touched], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("bits", [4, 11, 12, 24, 27, 30])
def test_whole_numbers_are_exact_and_run_on_blas_while_they_can(bits, monkeypatch):
    rng = np.random.default_rng(bits)
    x, weight = rng.integers(2 ** (bits - 1), 2**bits, (2, 20_000))
    weight, slow = weight[:4], []
    expected = np.correlate(x, weight) + 1
    for name, y in every_algorithm(gpuconv.conv1d, x, weight, np.array([1])):
        np.testing.assert_array_equal(y, expected, err_msg=name)
    monkeypatch.setattr(direct, "_add_products", lambda *_: slow.append(True))
    gpuconv.conv1d(x, weight, np.array([1]), device="cpu")
    assert bool(slow) == (bits > 25)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("size", [8, 400])
def test_the_first_of_equal_maxima_keeps_its_bits(dtype, size):
    rng = np.random.default_rng(0)
    for pair in ([0.0, -0.0], [np.nan, -np.nan]):
        x = rng.choice(np.array(pair, dtype), (size, size))
        for name, y in every_algorithm(gpuconv.max_pool2d, x, 2):
            assert y.tobytes() == x[::2, ::2].tobytes(), name


def test_the_average_of_a_huge_window_stays_accurate():
    x = np.full((1500, 1500), 0.1, np.float32)
    for name, y in every_algorithm(gpuconv.avg_pool2d, x, x.shape):
        np.testing.assert_allclose(y, [[0.1]], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("padding", [(1, 5), (6, 0), (-1, 7)])
def test_a_circular_adjoint_needs_no_fold(padding, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    y, weight = (rng.random((*s, 2)).view("c16")[..., 0] for s in [(2, 6, 3, 5), (6, 2, 1, 4)])
    call = (*(a if dtype == "c16" else a.real for a in (y, weight)), (2, 4, 3, 5))
    options = {"padding": [(0, 0), padding], "dilation": 2, "groups": 2, "padding_mode": "circular"}
    expected = gpuconv.conv_grad_input(*call, precision="reproducible", device="cpu", **options)
    monkeypatch.delattr("gpuconv._cpu.algorithms.fold_in_parts")
    for name, x in every_algorithm(gpuconv.conv_grad_input, *call, **options):
        np.testing.assert_allclose(x, expected, err_msg=name)


@pytest.mark.parametrize("values", [[np.nan], [np.inf], [np.inf, -np.inf, np.nan]])
def test_bad_cells_under_a_large_kernel_give_what_their_products_do(values):
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 150, 150)), rng.random((1, 2, 21, 21)) - 0.1
    x.flat[rng.choice(x.size, 24)] = np.resize(values, 24)
    weight[..., 3, :] = 0
    call, options = (x, weight, np.ones(1)), {"padding": 10, "padding_mode": "reflect"}
    expected = gpuconv.conv2d(*call, precision="reproducible", device="cpu", **options)
    assert np.isfinite(expected).any() and np.isnan(expected).any()
    for name, y in every_algorithm(gpuconv.conv2d, *call, **options):
        np.testing.assert_allclose(y, expected, err_msg=name)


def test_huge_values_are_finite():
    with np.errstate(all="ignore"):
        assert forward.finite(np.float32([3e38, -3e38, 1]))
        assert not any(forward.finite(np.float32([3e38, bad])) for bad in (np.inf, np.nan))


@pytest.mark.parametrize("precision", ["full", "reproducible"])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride"),
    [((2, 64, 1, 1), (64, 8, 16, 16), 1), ((2, 6, 40), (6, 1, 1024), 256)],
)
def test_lopsided_transposed_convolutions_scatter(shape, weight_shape, stride, precision):
    rng = np.random.default_rng(0)
    call = gpuconv.conv_transpose, rng.random(shape), rng.random(weight_shape)
    options = {"stride": stride, "precision": precision}
    assert gpuconv.explain(*call, device="cpu", **options).algorithm == "scatter"
    results = dict(every_algorithm(*call, **options))
    tolerance = 1e-12 if precision == "full" else 0
    np.testing.assert_allclose(results["scatter"], results["direct"], rtol=tolerance)


@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
@pytest.mark.parametrize("values", [[0, 1, 2], [-np.inf, np.inf], [0.0, -0.0], [1, 2, np.nan]])
def test_wide_windows_find_the_first_winner(name, values):
    x = np.random.default_rng(0).choice(np.float32(values), (2, 40, 300))
    call = getattr(gpuconv, name), x, (5, 70), (2, 3), (2, 30)
    results = dict(every_algorithm(*call, return_indices=True))
    for got, expected in zip(results["separable"], results["direct"], strict=True):
        assert got.tobytes() == expected.tobytes()
    y, indices = results["direct"]
    assert np.take_along_axis(x.reshape(2, -1), indices.reshape(2, -1), 1).tobytes() == y.tobytes()


def test_plans_keep_nothing_of_the_size_of_an_image():
    cells = ones(700 * 700)
    options = {"count_include_pad": False, "device": "cpu", "algorithm": "separable"}
    caches.clear()
    tracemalloc.start()
    try:
        for width in range(680, 700):
            gpuconv.avg_pool2d(cells[: 700 * width].reshape(700, width), 3, 1, 1, **options)
        scratch._idle.clear()
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < cells.nbytes


def test_a_complex_weight_may_have_any_strides():
    matrix = np.complex64([[3 - 1j, -2 - 3j], [1 + 2j, 2 + 3j]])
    x, weight = np.ones((1, 1, 2), np.complex64), np.asfortranarray(matrix[..., None, None])
    y = gpuconv.conv2d(x, weight, channels_last=True, device="cpu")
    np.testing.assert_array_equal(y, x @ matrix.T)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("window", [(6, 20), (3, 2), (1, 10)])
def test_averages_that_tile_their_input_broadcast_their_gradient(window, channels_last):
    shape = (2, 6, 20, 3) if channels_last else (2, 3, 6, 20)
    options = {"channels_last": channels_last, "precision": "reproducible"}
    y = gpuconv.avg_pool2d(np.random.default_rng(0).random(shape, np.float32), window, **options)
    y.flat[0] = -0.0
    results = dict(every_algorithm(gpuconv.avg_pool_grad, y, shape, window, **options))
    assert results["broadcast"].tobytes() == results["direct"].tobytes()


def test_a_window_that_overhangs_its_padding_sends_nothing_there():
    options = {"padding": [(0, 1)], "padding_mode": "reflect", "ceil_mode": True}
    for name, x in every_algorithm(gpuconv.avg_pool_grad, ones(1), (1,), (3,), 2, **options):
        assert x.tolist() == [1], name
