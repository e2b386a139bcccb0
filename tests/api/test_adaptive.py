"""Adaptive pooling and its gradients, against plain loops and against PyTorch."""

import random
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuconv
from gpuconv._api.indexed import adaptive_max_pool_grad_from_indices
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cpu.algorithms import adaptive, irregular
from tests.simulator import simulated_gpu
from tests.support.case import Case, on_host, real_numbers
from tests.support.checking import assert_same_bits, check_algorithms, check_case
from tests.support.devices import NUMPY, SLOW_GPU, SLOW_SIMULATOR, on, on_each_device

FUNCTIONS = [f"adaptive_{kind}_pool{grad}" for kind in ("avg", "max") for grad in ("", "_grad")]
LAYERS = [
    Case("down", "", (2, 3, 11, 14), (4, 5), precision="reproducible", quick=True),
    Case("up", "", (1, 2, 3, 5), (11, 17)),
    Case("wide", "", (1, 2, 50, 47), (3, 5)),
    Case("wide_last", "", (1, 19, 23, 26), (3, 4), dtypes="float16", layout="last"),
    Case("signal", "", (4, 1, 101), (7,), dtypes="uint16", batch=(2, 2), out="int8"),
    Case("volume", "", (1, 2, 5, 6, 7), (3, 6, 10), dtypes="float64", layout="stored_last"),
    Case("long_windows", "", (1, 1, 3 * LONGEST_RUN + 302), (3,), precision="reproducible"),
    Case(
        "many_windows_over_a_cell", "", (1, 1, 2), (2 * LONGEST_RUN + 9,), precision="reproducible"
    ),
]


def with_function(layer, function):
    options = {"return_indices": True} if function == "adaptive_max_pool" else {}
    return layer.but(function=function, options=options)


CASES = {str(case): case for case in (with_function(c, f) for c in LAYERS for f in FUNCTIONS)}


@on_each_device("case", CASES.values(), quick=lambda case: case.quick)
def test_every_algorithm(device, case):
    assert check_case(case, device)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("function", FUNCTIONS)
def test_random_sizes_in_small_blocks(function, seed, monkeypatch):
    rng = random.Random(f"{function} {seed}")
    monkeypatch.setattr(adaptive, "BLOCK_CELLS", (7, 60, 500, 1 << 19)[seed])
    monkeypatch.setattr(irregular, "_KEPT_WINNERS", 1000 * (seed % 2))
    for _ in range(6):
        rank = rng.randint(1, 4)
        sizes, outs = ([rng.randint(1, 40 // rank**2 + 2) for _ in range(rank)] for _ in "xy")
        layer = Case(
            "random",
            "",
            (rng.randint(1, 2), rng.randint(1, 3), *sizes),
            tuple(outs),
            dtypes=rng.choice(
                ["float32", "bfloat16", "int16", "uint32", "bool", "float64 float32"]
            ),
            layout=rng.choice(["first", "last", "stored_last"]),
            precision=rng.choice(["full", "reproducible"]),
        )
        case = with_function(layer, function)
        assert check_case(case.but(options=rng.choice([{}, case.options])), "cpu")


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("function", FUNCTIONS[:2])
def test_complex_averages(device, function):
    assert check_case(Case("complex", function, (1, 2, 11), (4,), dtypes="complex64"), device)


def test_nan_and_the_lowest_value_keep_their_first_place(device):
    case = CASES["adaptive_max_pool-wide"]
    x = np.random.default_rng(0).choice(
        np.float32([-np.inf, -0.0, 0, np.nan]), case.shape, p=[0.984, 0.006, 0.006, 0.004]
    )
    assert check_algorithms(case, device, [("extreme values", {"x": x}, True)])
    assert_same_bits(
        case.but(options={}).run({"x": x}, device=device), case.reference({"x": x})[:1]
    )


@pytest.mark.parametrize("output_size", [(5, None), 3, (None, None), (20, 1), (0, 4), (6, 7)])
def test_windows_indices_and_gradients_are_pytorch_s(output_size):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).standard_normal((2, 3, 13, 17))
    tensor, functional = torch.tensor(x, requires_grad=True), torch.nn.functional
    means = functional.adaptive_avg_pool2d(tensor, output_size)
    maxima, indices = functional.adaptive_max_pool2d(tensor, output_size, return_indices=True)
    assert_allclose(gpuconv.adaptive_avg_pool2d(x, output_size), means.detach())
    ours = gpuconv.adaptive_max_pool2d(x, output_size, return_indices=True)
    assert_same_bits(ours, (maxima.detach().numpy(), indices.numpy()))
    dy = np.random.default_rng(1).standard_normal(means.shape)
    gradients = {
        means: gpuconv.adaptive_avg_pool_grad2d(dy, x.shape, output_size),
        maxima: gpuconv.adaptive_max_pool_grad2d(dy, x, output_size),
    }
    for result, gradient in gradients.items():
        expected = torch.autograd.grad(result, tensor, torch.tensor(dy))[0] if dy.size else 0 * x
        assert_allclose(gradient, expected)


@pytest.mark.parametrize(
    ("size", "window", "stride"), [(1, 13, 1), (3, 5, 4), (6, 3, 2), (13, 1, 1)]
)
def test_even_windows_are_plain_pooling(device, size, window, stride):
    x = np.zeros((2, 13, 13), np.float32)
    plan = gpuconv.explain(gpuconv.adaptive_avg_pool2d, x, size, device=device)
    assert plan.problem == gpuconv.explain(gpuconv.avg_pool2d, x, window, stride).problem


def test_the_gradient_from_indices_has_the_same_bits(device):
    x, dy = (
        real_numbers(np.random.default_rng(0), s, np.dtype("f4")) for s in ((2, 3, 5), (2, 11, 17))
    )
    indices = gpuconv.adaptive_max_pool(x, (11, 17), return_indices=True, device="cpu")[1]
    options = {"precision": "reproducible", "device": device}
    gradient = adaptive_max_pool_grad_from_indices(dy, indices, x.shape, (11, 17), **options)
    assert_same_bits([gradient], [gpuconv.adaptive_max_pool_grad(dy, x, (11, 17), **options)])


def test_the_mean_of_a_wide_window_does_not_drift(device):
    x = np.full(150_002, 1 + 2.0**-9 - 2.0**-23, np.float32)
    for algorithm in gpuconv.explain(gpuconv.adaptive_avg_pool1d, x, 3, device=device).candidates:
        means = gpuconv.adaptive_avg_pool1d(x, 3, device=device, algorithm=algorithm)
        assert_allclose(means, x[0], rtol=5e-7)


def test_empty_results_and_batches(device, xp):
    x = xp.ones((2, 5), np.float32)
    assert gpuconv.adaptive_avg_pool1d(x[:0], 3).shape == (0, 3)
    assert gpuconv.adaptive_max_pool1d(x, 0).shape == (2, 0)
    assert_array_equal(
        on_host(gpuconv.adaptive_avg_pool_grad1d(x[:, :0], (2, 5), 0)), np.zeros((2, 5))
    )


def test_host_planes_stream_through_a_small_gpu():
    x = real_numbers(np.random.default_rng(0), (6, 5, 41, 43), np.dtype("f4"))
    with simulated_gpu(memory=128 << 10) as gpu:
        found = gpuconv.adaptive_max_pool2d(x, (3, 5), True, device="cuda", algorithm="direct")
        assert len(gpu.launches) > 1
    assert_same_bits(found, gpuconv.adaptive_max_pool2d(x, (3, 5), True, device="cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 1001])
def test_scratch_is_bounded(size):
    x, out = np.broadcast_to(np.float32(1), (9002, 9002)), np.empty((9002, 9002), np.int8)
    tracemalloc.start()
    means = gpuconv.adaptive_avg_pool2d(x, size, device="cpu")
    gpuconv.adaptive_max_pool_grad2d(means, x, size, device="cpu", out=out)
    gpuconv.adaptive_avg_pool_grad2d(means, x.shape, size, device="cpu", out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 << 20 and (means == 1).all()


X = np.ones((2, 6, 7))


@pytest.mark.parametrize(
    ("error", "message", "function", "arguments"),
    [
        (TypeError, "how many axes", gpuconv.adaptive_avg_pool, (X, 3)),
        (TypeError, "output_size must hold ints", gpuconv.adaptive_avg_pool2d, (X, 2.0)),
        (ValueError, "at least 0", gpuconv.adaptive_avg_pool2d, (X, -1)),
        (ValueError, "3 entries", gpuconv.adaptive_max_pool2d, (X, (1, 2, 3))),
        (ValueError, "empty spatial axis", gpuconv.adaptive_avg_pool2d, (X[:, :0], 2)),
        (TypeError, "no order", gpuconv.adaptive_max_pool2d, (X + 0j, 2)),
        (ValueError, "grad_output has shape", gpuconv.adaptive_max_pool_grad2d, (X, X, 4)),
        (ValueError, "grad_output has shape", gpuconv.adaptive_avg_pool_grad2d, (X, X.shape, 4)),
    ],
)
def test_refusals(error, message, function, arguments):
    with pytest.raises(error, match=message):
        function(*arguments)
