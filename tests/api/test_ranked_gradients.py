"""The ``1d``, ``2d`` and ``3d`` gradients, which take what their forward functions take."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv
from tests.support import reference
from tests.support.case import on_host, whole_numbers
from tests.support.devices import on_each_device

SIZES, TAPS = (6, 5, 7), (2, 3, 4)
MODES = "reflect", "zeros", "circular"
LAYOUTS = [
    (1, (), False),
    (1, (2, 3), True),
    (2, (), True),
    (2, (3,), False),
    (2, (2, 3), True),
    (2, (2, 2, 3), False),
    (3, (2, 3), False),
    (3, (3,), True),
]
"""The rank, the batch and channel axes, and whether the channels come last."""


@on_each_device("layout", LAYOUTS, quick=lambda layout: layout == (2, (2, 3), True))
def test_a_bare_filter_has_both_gradients(device, xp, layout):
    rank, planes, last = layout
    rng, dtype = np.random.default_rng(0), np.dtype("c8" if rank == 1 else "f4")
    options = {"stride": 2, "padding": "same", "padding_mode": MODES[:rank]}
    x = whole_numbers(rng, (np.prod(planes, dtype=int), 1, *SIZES[:rank]), dtype)
    weight = whole_numbers(rng, (1, 1, *TAPS[:rank]), dtype)
    dy = whole_numbers(rng, reference.conv(x, weight, **options).shape, dtype)

    def held(array):
        array = array.reshape(*planes, *array.shape[2:])
        return np.moveaxis(array, len(planes) - 1, -1).copy() if last and planes else array

    def ours(name, first, second, shape):
        function, arrays = getattr(gpuconv, f"{name}{rank}d"), map(xp.asarray, (first, second))
        return on_host(function(*arrays, shape, channels_last=last, algorithm="direct", **options))

    dx = ours("conv_grad_input", held(dy), weight[0, 0], held(x).shape)
    assert_array_equal(dx, held(reference.conv_grad_input(dy, weight, x.shape, **options)))
    dw = ours("conv_grad_weight", held(dy), held(x), TAPS[:rank])
    assert_array_equal(dw, reference.conv_grad_weight(dy, x, weight.shape, **options)[0, 0])
    assert dw.shape == TAPS[:rank] and dw.dtype == dx.dtype == dtype


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("last", [False, True])
def test_each_form_is_the_general_function(rank, last):
    rng = np.random.default_rng(0)
    x, weight = rng.random([4] * (rank + 2)), rng.random((4, 4, *[2] * rank))
    window, options = (2,) * rank, {"stride": 2, "channels_last": last}
    dy = gpuconv.conv(x, weight, **options)
    for name, arguments, short in [
        ("conv_grad_input", (dy, weight, x.shape), x.shape),
        ("conv_grad_weight", (dy, x, weight.shape), weight.shape),
        ("max_pool_grad", (dy, x, window), 2),
        ("avg_pool_grad", (dy, x.shape, window), 2),
    ]:
        fixed = getattr(gpuconv, f"{name}{rank}d")(*arguments[:2], short, **options)
        assert_array_equal(fixed, getattr(gpuconv, name)(*arguments, **options))


def test_a_shape_between_the_two_forms_is_refused():
    with pytest.raises(ValueError, match="ambiguous"):
        gpuconv.conv_grad_weight2d(np.ones((3, 3)), np.ones((4, 4)), (1, 2, 2))
