"""``<y, A x> = <A* y, x>`` for every layer of the matrix, with no reference in between."""

import numpy as np
import pytest

import gpuconv
from tests.support.case import whole_numbers
from tests.support.devices import on_each_device
from tests.support.matrix import CASES, DIRECTIONS


def _linear(case):
    """Without bias and ReLU, in a dtype that holds the sums of whole numbers exactly."""
    dtypes = "complex64" if "complex" in case.dtypes else "float32"
    plain = case.with_function("conv_grad_input").but(function=case.function)
    return plain.but(dtypes=dtypes, out=None, precision="full")


def _dot(a, b):
    return np.vdot(a.astype(complex), b.astype(complex))


LAYERS = [_linear(case) for case in CASES if case.function in ("conv", "max_pool", "avg_pool")]


@on_each_device("layer", LAYERS, quick=lambda layer: layer.name == "dense_reproducible")
def test_gradients_are_adjoints(device, layer):
    cases = {name: layer.but(function=f) for name, f in DIRECTIONS[layer.function].items()}
    arrays = cases["x"].operands(whole_numbers) | cases["y"].operands(whole_numbers)
    partners = {"y": "grad_output", "x": "x", "w": "weight"}
    products = {}
    for name, case in cases.items():
        (result,) = case.run({n: arrays[n] for n in case.operand_dtypes()}, device=device)
        pair = arrays[partners[name]], result
        products[name] = _dot(*pair) if name == "y" else _dot(*pair[::-1])
    # Only averages round. Each is at most 4 * taps / divisor, and errors of either sign cancel.
    slack = 1e-6 * np.sqrt(arrays["x"].size) * 16 if layer.function == "avg_pool" else 0
    assert products == pytest.approx(dict.fromkeys(products, products["y"]), rel=0, abs=slack)


def _inexact(rng, shape, dtype):
    values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return values if dtype is complex else values.real


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_gradients_of_a_transposed_convolution_are_as_documented(dtype):
    rng, geometry = np.random.default_rng(0), {"stride": (2, 3), "padding": 1, "groups": 2}
    x, weight = _inexact(rng, (2, 4, 5, 6), dtype), _inexact(rng, (4, 3, 3, 4), dtype)
    y = gpuconv.conv_transpose(x, weight, output_padding=(1, 2), **geometry)
    grad = _inexact(rng, y.shape, dtype)
    grad_x = gpuconv.conv(grad, weight.conj(), **geometry)
    grad_weight = gpuconv.conv_grad_weight(x.conj(), grad.conj(), weight.shape, **geometry)
    assert _dot(grad_x, x) == pytest.approx(_dot(grad, y), rel=1e-12)
    assert _dot(grad_weight, weight) == pytest.approx(_dot(grad, y), rel=1e-12)


def test_the_adjoint_of_an_even_kernel_is_not_the_flipped_kernel():
    grad, weight = [[1, 2, 3, 4]], np.array([[[1, 10]]])
    assert gpuconv.conv_grad_input(grad, weight, (1, 4), padding="same").tolist() == [
        [1, 12, 23, 34]
    ]
    assert gpuconv.conv(grad, weight[..., ::-1], padding="same").tolist() == [[12, 23, 34, 40]]


def test_the_input_gradient_conjugates_and_the_transpose_does_not():
    assert gpuconv.conv([[1j]], [[[2j]]]).item() == -2
    assert gpuconv.conv_transpose([[1j]], [[[2j]]]).item() == -2
    assert gpuconv.conv_grad_input([[1j]], [[[2j]]], (1, 1)).item() == 2
    assert gpuconv.conv_grad_weight([[1]], [[2j]], (1, 1, 1)).item() == -2j
