"""Filters in blocks and sweeps: small arrays are cut as finely as large ones would be."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpuconv
from gpuconv import ndimage
from gpuconv._core import caches
from gpuconv._cpu.chain import program, sweeps
from gpuconv._cpu.runtime import scratch
from tests.support.adapters import assert_same
from tests.support.filters import LINEAR, MORPHOLOGY, ball, calls, for_all, noise


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Returns what sets the largest buffer of a block, in bytes."""

    def limit(nbytes):
        monkeypatch.setattr(sweeps, "_CACHED_SLOT_BYTES", nbytes)
        monkeypatch.setattr(sweeps, "_MAX_SLOT_BYTES", nbytes)
        caches.clear()

    yield limit
    caches.clear()


@pytest.mark.parametrize("examples", [80, pytest.param(1000, marks=pytest.mark.slow)])
def test_blocks_and_sweeps_change_nothing(examples, tiny_blocks):
    methods = set()
    some = calls(LINEAR + MORPHOLOGY, ["i2", "f4", "f8"], longest=24)

    @for_all(examples, some, st.sampled_from([300, 1500, 6000]), st.booleans(), st.booleans())
    def check(call, nbytes, in_place, omit):
        x = call.x.copy(order="K")
        if omit and call.name in ("uniform_filter", "grey_opening") and x.dtype.kind == "f":
            x[x > 30], call.options["nan_policy"] = np.nan, "omit"
        tiny_blocks(1 << 30)
        expected = call.through(ndimage, input=x)
        tiny_blocks(max(nbytes, x.size // 4))
        methods.add(gpuconv.explain(getattr(ndimage, call.name), x, **call.options).configuration)
        actual = call.through(ndimage, input=x, output=x if in_place else None)
        assert_allclose(actual, expected, rtol=0, atol=2e-4 if x.itemsize == 4 else 1e-11)

    assert {"chain:in one sweep", "chain:in 2 sweeps"} < methods


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("gaussian_filter", (301, 403, 3), "f4", {"sigma": (2, 1, 0)}),
        ("gaussian_filter", (300_001,), "f8", {"sigma": 7, "mode": "wrap"}),
        ("gaussian_filter", (3, 100_001), "f4", {"sigma": 1}),
        ("gaussian_laplace", (41, 67, 71), "f4", {"sigma": 3}),
        ("uniform_filter", (41, 67, 71), "u2", {"size": 31, "mode": "constant", "cval": 9}),
        ("white_tophat", (301, 403), "u2", {"footprint": ball(7)}),
        ("grey_dilation", (31, 47, 53), "f4", {"footprint": ball(3, 3)}),
        ("convolve", (201, 203), "i2", {"weights": np.outer([1, -2, 1], [0.25, 1, 0.5])}),
    ],
)
def test_arrays_of_several_blocks(name, shape, dtype, options):
    x = noise(shape, dtype)
    expected = getattr(scipy.ndimage, name)(x, **options)
    assert_allclose(getattr(ndimage, name)(x, **options), expected, atol=2e-5, strict=True)


def test_output_may_overlap_input(tiny_blocks, tmp_path):
    tiny_blocks(2000)
    x = noise((60, 50), "f4")
    expected = scipy.ndimage.grey_opening(x, 5)
    shared = x.copy()
    assert_same(ndimage.grey_opening(shared, 5, output=shared[::-1]), expected)
    x.tofile(tmp_path / "x")
    source, target = (np.memmap(tmp_path / "x", "f4", "r+", shape=x.shape) for _ in range(2))
    assert ndimage.grey_opening(source, 5, output=target) is target
    assert_same(np.asarray(target), expected)


def test_threads_may_share_a_small_call():
    images = [noise((12, 12), "f4", seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ndimage.grey_opening(x, 3), images))
    assert_same(np.array(results), scipy.ndimage.grey_opening(images, (1, 3, 3)))


@pytest.mark.parametrize(("rank", "radius"), [(2, 30), (3, 8)])
def test_a_disk_or_a_ball_does_not_cost_its_area(rank, radius, monkeypatch):
    applied, apply = [], program.Recording.apply

    def counting(self, ufunc, *operands, out):
        applied.append(ufunc)
        apply(self, ufunc, *operands, out=out)

    monkeypatch.setattr(program.Recording, "apply", counting)
    caches.clear()
    footprint = ball(radius, rank)
    ndimage.minimum_filter(noise([9] * rank, "u1"), footprint=footprint)
    assert 0 < len(applied) < 1.5 * footprint.any(axis=-1).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian_filter", {"sigma": 12, "mode": "constant", "cval": 3}),
        ("gaussian_gradient_magnitude", {"sigma": 1}),
        ("white_tophat", {"size": 5, "mode": "nearest"}),
    ],
)
def test_scratch_does_not_grow_with_the_array(name, options):
    x, out = np.ones((400, 400, 400), "u2"), np.empty((400, 400, 400), "u2")
    scratch._idle.clear()
    tracemalloc.start()
    try:
        getattr(ndimage, name)(x, output=out, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes * 0.75
