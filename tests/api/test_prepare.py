"""Prepared operators give the plain function's result, and do the weights' share of it once."""

import gc as collector
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuconv as gc
from gpuconv import Operator, prepare
from tests.simulator import simulated_gpu
from tests.support.case import on_host, real_numbers, whole_numbers
from tests.support.checking import assert_same_bits
from tests.support.devices import GPU, NUMPY, SIMULATOR, on, on_each_device
from tests.support.matrix import BY_NAME, CASES

LAYERS = [c.but(out=None) for c in CASES if c.function in ("conv", "conv_transpose")]
QUICK = "conv-dense", "conv-complex64", "conv-filter_fast"
RNG = np.random.default_rng(0)


def whole(*shape, dtype="f4"):
    return whole_numbers(RNG, shape, np.dtype(dtype))


def check_against_the_function(case, xp):
    function, (x, *rest), keywords = case.call(case.operands(real_numbers), xp.asarray)
    other = case.call(case.operands(real_numbers, seed=1), xp.asarray)[1][0]
    for algorithm in gc.explain(function, x, *rest, **keywords).candidates:
        operator = prepare(function, xp.empty_like(x), *rest, **keywords, algorithm=algorithm)
        for data in (x, other):
            expected = function(data, *rest, **keywords, algorithm=algorithm)
            assert_same_bits([on_host(operator(data))], [on_host(expected)])


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_every_cpu_algorithm_gives_the_bits_of_the_function(case, monkeypatch):
    monkeypatch.setenv("GPUCONV_DEVICE", "cpu")
    check_against_the_function(case, np)


@on_each_device(
    "name",
    [*QUICK, "conv-dense_float16", "conv-depthwise_planes", "conv_transpose-decoder"],
    quick=lambda name: name == QUICK[0],
    numpy=False,
)
def test_every_gpu_algorithm_gives_the_bits_of_the_function(device, xp, name):
    check_against_the_function(BY_NAME[name], xp)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize(
    ("function", "shape", "weight", "options"),
    [
        (gc.conv, (2, 4, 9, 8), (6, 2, 3, 2), {"stride": 2, "padding": "same", "groups": 2}),
        (gc.conv1d, (3, 20), (6,), {"padding": "causal", "dilation": 2, "precision": "fast"}),
        (
            gc.conv2d,
            (7, 9, 3),
            (4, 2),
            {"padding": 2, "padding_mode": "reflect", "channels_last": True},
        ),
        (gc.conv3d, (6, 6, 6), (6, 6, 6), {"padding": "same", "padding_mode": "circular"}),
        (gc.conv_transpose, (4, 5), (4, 3, 3), {"stride": 2, "output_padding": 3, "groups": 2}),
        (gc.conv_transpose2d, (2, 5, 4), (3, 2), {"stride": (2, 3), "padding": "same"}),
        (gc.conv_transpose1d, (9,), (4,), {"padding": [(3, -1)], "dilation": 2}),
    ],
)
def test_the_adjoint_is_the_conjugate_transpose(function, shape, weight, options, dtype):
    x = whole(*shape, dtype=dtype)
    operator = prepare(function, x, whole(*weight, dtype=dtype), **options)
    y = whole(*operator.output_shape, dtype=dtype)
    assert operator.shape == (y.size, x.size) and operator.dtype == dtype
    assert_allclose(np.vdot(y, operator(x)), np.vdot(operator.adjoint(y), x), atol=1e-9)
    assert_array_equal(operator.matvec(x.ravel()), operator(x).ravel())
    assert_array_equal(operator.rmatvec(y.reshape(-1, 1)), operator.adjoint(y).reshape(-1, 1))
    for apply, data, like in ((operator, x, y), (operator.adjoint, y, x)):
        out = np.empty_like(like)
        assert apply(data, out=out) is out
        assert_array_equal(out, apply(data))


def test_scipy_solves_with_it():
    from scipy.sparse.linalg import aslinearoperator, lsqr

    x = RNG.random((9, 8))
    blur = prepare(
        gc.conv2d, x, np.array([[5.0, 1], [1, 0.5]]), padding="same", padding_mode="reflect"
    )
    assert_allclose(lsqr(blur, blur(x).ravel(), atol=1e-12, btol=1e-12)[0], x.ravel(), atol=1e-8)
    assert (aslinearoperator(blur) @ np.eye(72)).shape == (72, 72)


@on(NUMPY, SIMULATOR, GPU)
def test_later_changes_to_its_arguments_have_no_effect(xp):
    x, weight, bias, stride = *map(xp.asarray, (whole(1, 9), whole(2, 1, 3), whole(2))), [2]
    expected = on_host(gc.conv(x, weight, bias, stride, algorithm="direct"))
    operator = prepare(gc.conv, x, weight, bias, stride, algorithm="direct")
    weight[...], bias[...], stride[0] = 0, 0, 1
    assert_array_equal(on_host(operator(x)), expected)
    assert_array_equal(on_host(pickle.loads(pickle.dumps(operator))(x)), expected)


@on(NUMPY, SIMULATOR, GPU)
@pytest.mark.parametrize("weight", [np.float32([0.1, 3]), [0.1, 3]], ids=["array", "list"])
def test_other_dtypes_layouts_and_devices_give_the_functions_result(xp, weight):
    x = RNG.random(41)
    operator = prepare(gc.conv1d, xp.empty(20, "f4"), weight, algorithm="direct")
    on_device = xp.asarray(x)
    for data in (on_device[:20], on_device[1::2], on_device.astype("f4")[1:21], x[:20], [1] * 20):
        found, expected = operator(data), gc.conv1d(data, weight, algorithm="direct")
        assert type(found) is type(expected)
        assert_array_equal(on_host(found), on_host(expected), strict=True)


def test_refusals():
    x, weight = whole(1, 9), whole(1, 1, 3)
    plain, biased = prepare(gc.conv, x, weight), prepare(gc.conv, x, weight, [1.0])
    rectified, y = prepare(gc.conv, x, weight, activation="relu"), plain(x)
    assert isinstance(plain, Operator) and plain.plan.shape == y.shape
    assert_array_equal(biased.adjoint(y), plain.adjoint(y))
    for call, error, message in [
        (lambda: plain(x[:, 1:]), ValueError, r"\(1, 8\).*prepared for \(1, 9\)"),
        (lambda: plain.adjoint(x), ValueError, r"prepared for \(1, 7\)"),
        (lambda: plain.matvec(x), ValueError, r"takes \(9,\)"),
        (lambda: plain(np.ma.masked_less(x, 0)), TypeError, "mask"),
        (lambda: biased.matvec(x[0]), ValueError, "without a bias"),
        (lambda: biased.rmatvec(y[0]), ValueError, "without a bias"),
        (lambda: rectified.adjoint(y), ValueError, "activation"),
        (lambda: rectified.matvec(x[0]), ValueError, "activation"),
        (lambda: prepare(gc.max_pool1d, x, 2), TypeError, "form of gpuconv.conv"),
        (lambda: prepare(gc.conv, x, weight, out=y), TypeError, "no out"),
        (lambda: prepare(gc.conv, x, weight, stride=0), ValueError, "stride"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("function", [gc.conv, gc.conv_transpose])
@pytest.mark.parametrize(
    ("dtype", "algorithm"), [("f4", "winograd"), ("f4", "fft"), ("c8", "banded")]
)
def test_the_cpu_transforms_the_weights_once_and_lets_go_of_them(function, dtype, algorithm):
    x, weight = whole(2, 4, 20, 20, dtype=dtype), whole(4, 4, 3, 3, dtype=dtype)
    operator = prepare(function, x, weight, precision="fast", algorithm=algorithm, device="cpu")
    operator = pickle.loads(pickle.dumps(operator)) if function is gc.conv else operator
    first, kept = operator(x), dict(operator._constants.results)
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(y, first) for y in pool.map(operator, [x] * 6))
    assert kept and operator._constants.results.keys() == kept.keys()
    constants = weakref.ref(operator._constants)
    del operator, kept
    collector.collect()
    assert constants() is None


class TestOnTheSimulator:
    X, WEIGHT = whole(4, 12, 12, 32, dtype="f2"), whole(64, 32, 3, 3, dtype="f2")
    OPTIONS = {"padding": 1, "channels_last": True, "algorithm": "mma"}  # noqa: RUF012

    def test_a_16_bit_channels_last_layer_is_one_launch_that_can_be_captured(self):
        with simulated_gpu() as gpu:
            x = gpu.cupy.asarray(self.X)
            operator = prepare(gc.conv, x, self.WEIGHT, np.ones(64, "f2"), **self.OPTIONS)
            gpu.launches.clear()
            with gpu.cupy.cuda.Stream() as stream:  # Nothing may wait or upload in a capture.
                stream.begin_capture()
                y = operator(x)
                stream.end_capture().launch()
            assert len([one for one in gpu.launches if one.kernel.name != "sum"]) == 1
            expected = gc.conv(self.X, self.WEIGHT, padding=1, channels_last=True, device="cpu")
            assert_array_equal(y.get(), expected + 1)

    def test_host_inputs_are_all_that_is_uploaded(self):
        with simulated_gpu() as gpu:
            operator = prepare(gc.conv, self.X, self.WEIGHT, **self.OPTIONS, device="cuda")
            first, counts = operator(self.X), (gpu.uploads, len(gpu.launches))
            assert_array_equal(operator(self.X), first)
            assert gpu.uploads == counts[0] + 1
            assert "copy" not in [one.kernel.name for one in gpu.launches[counts[1] :]]

    def test_a_second_gpu_gets_weights_of_its_own(self):
        with simulated_gpu(devices=2) as gpu:
            operator = prepare(
                gc.conv1d, gpu.cupy.empty(9, "c8"), whole(3, dtype="c8"), algorithm="direct"
            )
            y = whole(7, dtype="c8")
            with gpu.cupy.cuda.Device(1):
                far = gpu.cupy.asarray(y)
            result = operator.adjoint(far)
            assert result.device.id == 1
            assert_array_equal(result.get(), operator.adjoint(y))
