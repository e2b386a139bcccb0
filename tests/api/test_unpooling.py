"""Unpooling, its gradient, and the gradient of max pooling from indices."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv
from gpuconv._api.indexed import max_pool_grad_from_indices, max_unpool_grad_unchecked
from gpuconv._cpu.algorithms import adaptive
from gpuconv._cpu.algorithms import indices as index_checks
from tests.simulator import simulated_gpu
from tests.support import reference
from tests.support.case import Case, dtype_named, on_host, real_numbers
from tests.support.checking import assert_same_bits
from tests.support.devices import GPU, SIMULATOR, on, on_each_device

OVERLAPPING = Case("overlapping", "max_pool", (2, 3, 10, 13), (3, 3), {"stride": 2, "padding": 1})
POOLINGS = [
    OVERLAPPING,
    Case("odd_plane", "max_pool", (1, 2, 7, 9), (2, 2), dtypes="uint8"),
    Case("ceil_mode", "max_pool", (1, 2, 7, 8), (2, 3), {"ceil_mode": True}, "bfloat16"),
    Case("gaps", "max_pool", (3, 1, 23), (2,), {"stride": 5}, "int64"),
    Case(
        "same",
        "max_pool",
        (1, 5, 6, 7),
        (4, 3),
        {"stride": (1, 2), "padding": "same"},
        layout="last",
    ),
    Case("volume", "max_pool", (1, 1, 5, 4, 6), (2, 3, 2), {"stride": 1}, "complex64"),
]


def check_unpooling(case, device):
    rng, dtype = np.random.default_rng(0), dtype_named(case.dtypes)
    options = {name: value for name, value in case.options.items() if name != "ceil_mode"}
    _, indices = reference.max_pool(
        rng.random(case.shape), case.window, return_indices=True, **case.options
    )
    y, dx = real_numbers(rng, indices.shape, dtype), real_numbers(rng, case.shape, dtype)
    y.flat[0] = -0.0
    last = case.layout == "last"
    options |= {"channels_last": last, "device": device}

    def run(function, array, **more):
        held = (np.moveaxis(a, 1, -1).copy() if last else a for a in (array, indices))
        return [case.planes(function(*held, case.window, **options, **more))]

    unpooled = run(gpuconv.max_unpool, y, output_size=case.shape[2:])
    assert_same_bits(unpooled, [reference.max_unpool(y, indices, case.shape[2:])])
    assert_same_bits(run(gpuconv.max_unpool_grad, dx), [reference.max_unpool_grad(dx, indices)])


@on_each_device("case", POOLINGS, quick=lambda case: case is OVERLAPPING)
def test_unpooling_and_its_gradient(device, case):
    check_unpooling(case, device)


@pytest.mark.parametrize("case", POOLINGS, ids=str)
@pytest.mark.parametrize("cells", [3, 40])
def test_blocks_that_cut_windows(case, cells, monkeypatch):
    monkeypatch.setattr(adaptive, "BLOCK_CELLS", cells)
    gpuconv._api.dispatch.forget()
    check_unpooling(case, "cpu")


@pytest.mark.parametrize("seed", range(40))
def test_lopsided_shapes_with_one_stray_index(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(adaptive, "BLOCK_CELLS", int(rng.choice([20, 200, 1 << 19])))
    monkeypatch.setattr(index_checks, "_CHECKED_CELLS", int(rng.choice([5, 1 << 15])))
    gpuconv._api.dispatch.forget()
    shape = tuple(rng.choice([1, 2, 5, 11], 2 + rng.integers(1, 4)).tolist())
    window = tuple(int(rng.integers(1, size + 1)) for size in shape[2:])
    options = {"stride": int(rng.integers(1, 4)), "padding": [taps // 2 for taps in window]}
    dtype, layout = rng.choice(["uint8", "float32", "complex128"]), rng.choice(["first", "last"])
    check_unpooling(
        Case("lopsided", "max_pool", shape, window, options, str(dtype), layout=layout), "cpu"
    )

    x = rng.random(shape)
    y, indices = gpuconv.max_pool(x, window, return_indices=True, **options)
    place, cell = tuple(rng.integers(y.shape)), tuple(rng.integers(shape[2:]))
    indices[place], x[place[:2]][cell] = np.ravel_multi_index(cell, shape[2:]), 2
    unpool = partial(gpuconv.max_unpool, y, indices, window, output_size=shape, **options)
    if gpuconv.max_pool(x, window, **options)[place] == 2:
        assert unpool()[place[:2]][cell] > 0
    else:
        with pytest.raises(ValueError, match="outside its own window"):
            unpool()


@on_each_device(
    "options", [{"stride": 2, "padding": 1}, {"stride": 1, "dilation": 2}, {"ceil_mode": True}]
)
def test_the_gradient_from_indices_has_the_same_bits(device, options):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 10, 13), np.float32)
    y, indices = gpuconv.max_pool2d(x, 3, return_indices=True, device="cpu", **options)
    dy, options = rng.standard_normal(y.shape, np.float32), {**options, "precision": "reproducible"}
    gradient = max_pool_grad_from_indices(dy, indices, x.shape, (3, 3), device=device, **options)
    assert_same_bits([gradient], [gpuconv.max_pool_grad2d(dy, x, 3, device="cpu", **options)])


@pytest.mark.parametrize("output_size", [None, (9, 9), (2, 3, 9, 9)])
def test_sizes_are_pytorch_s(output_size):
    torch = pytest.importorskip("torch")
    x = torch.rand(2, 3, *(output_size or (8, 8))[-2:])
    y, indices = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    expected = torch.nn.functional.max_unpool2d(y, indices, 2, output_size=output_size)
    assert_array_equal(gpuconv.max_unpool2d(y, indices, 2, output_size=output_size), expected)


@pytest.mark.parametrize("index", [-1, 2, 8, 16, 2**32, -(2**63)])
def test_an_index_outside_its_window_is_refused(device, xp, index):
    indices, out = xp.asarray([[index, 3], [8, 15]]), xp.ones((4, 4), np.float32)
    with pytest.raises(ValueError, match=rf"index {index} is outside its own window.*\(0, 0\)"):
        gpuconv.max_unpool2d(xp.ones((2, 2), np.float32), indices, 2, out=out, device=device)
    with pytest.raises(ValueError, match="outside its own window"):
        gpuconv.max_unpool_grad2d(out, indices, 2, device=device)
    assert (on_host(out) == 1).all()


def test_an_odd_plane_needs_its_size():
    y, indices = gpuconv.max_pool2d(np.arange(25.0).reshape(5, 5), 2, return_indices=True)
    with pytest.raises(ValueError, match="output_size"):
        gpuconv.max_unpool2d(y, indices, 2)


@on(SIMULATOR, GPU)
def test_a_captured_graph_ignores_a_stray_index(device, xp):
    y, indices = xp.ones((2, 2), np.float32), xp.asarray([[0, 3], [8, 15]])
    with xp.cuda.Stream(non_blocking=True) as stream:
        gpuconv.max_unpool2d(y, indices, 2)
        stream.begin_capture()
        x = gpuconv.max_unpool2d(y, indices, 2)
        back = gpuconv.max_unpool_grad2d(x, indices, 2)
        graph = stream.end_capture()
        indices[...] = xp.asarray([[2**40, -5], [0, 15]])
        graph.launch()
        assert_array_equal(np.flatnonzero(x.get()), [15])
        assert_array_equal(back.get(), [[0, 0], [0, 1]])


def test_indices_that_are_trusted_or_on_the_host_need_no_wait():
    with simulated_gpu() as gpu:
        y, indices = gpu.cupy.ones((2, 2), np.float32), np.array([[0, 3], [8, 15]])
        x = gpuconv.max_unpool2d(y, indices, 2)
        back = max_unpool_grad_unchecked(x, gpu.cupy.asarray(indices), (2, 2))
        max_pool_grad_from_indices(y, gpu.cupy.asarray(indices), (4, 4), (2, 2))
        assert gpu.synchronisations == 0
        assert_array_equal(back.get(), np.ones((2, 2)))


Y, INDICES = np.ones((3, 2)), np.array([[0, 2]] * 3)


@pytest.mark.parametrize(
    ("error", "message", "indices", "output_size"),
    [
        (TypeError, "must hold integers", INDICES + 0.0, None),
        (ValueError, "indices has shape", INDICES[:1], None),
        (ValueError, "from 3 to 5", INDICES, (6,)),
        (ValueError, "whole shape", INDICES, (2, 4)),
        (TypeError, "must be a shape", INDICES, 4),
    ],
)
def test_refusals(error, message, indices, output_size):
    with pytest.raises(error, match=message):
        gpuconv.max_unpool1d(Y, indices, 2, output_size=output_size)
