"""Filters in blocks and sweeps: small arrays are cut as finely as large ones would be."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import example
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import gpuconv
from gpuconv import ndimage
from gpuconv._core import caches
from gpuconv._core.chain import arithmetic
from gpuconv._cpu import chain
from gpuconv._cpu.chain import program, regions, strategies, sweeps
from gpuconv._cpu.runtime import scratch
from gpuconv.ndimage import _devices
from tests.support.adapters import assert_same
from tests.support.filters import LINEAR, MORPHOLOGY, Call, ball, calls, for_all, noise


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
def test_blocks_and_sweeps_change_nothing(examples, tiny_blocks, monkeypatch):
    methods = set()
    some = calls(LINEAR + MORPHOLOGY, ["i2", "f4", "f8"], longest=24)

    @for_all(examples, some, st.sampled_from([300, 1500, 6000]), st.booleans(), st.booleans())
    @example(Call("white_tophat", noise((24, 24, 24), "f4"), {"size": 9}), 6000, False, False)
    @example(Call("gaussian_filter", noise((24, 24), "f4"), {"sigma": 2}), 1500, False, False)
    def check(call, nbytes, in_place, omit):
        x = call.x.copy(order="K")
        if omit and call.name in ("uniform_filter", "grey_opening") and x.dtype.kind == "f":
            x[x > 30], call.options["nan_policy"] = np.nan, "omit"
        tiny_blocks(1 << 30)
        monkeypatch.setattr(strategies, "_MAX_TEMPORARY_BYTES", x.nbytes * 6000 // nbytes)
        expected = call.through(ndimage, input=x)
        tiny_blocks(max(nbytes, x.size // 4))
        methods.add(gpuconv.explain(getattr(ndimage, call.name), x, **call.options).configuration)
        actual = call.through(ndimage, input=x, output=x if in_place else None)
        assert_allclose(actual, expected, rtol=0, atol=2e-4 if x.itemsize == 4 else 1e-11)

    assert {"chain:in one sweep", "chain:in 2 sweeps"} < methods


@pytest.mark.parametrize("examples", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_regions_change_no_bit(examples, monkeypatch):
    def in_regions(filter, shape, strides):
        return regions.by_regions(filter, shape, tuple(range(len(shape))), room=np.prod(shape))

    @for_all(
        examples, calls(LINEAR + MORPHOLOGY, ["?", "u1", "i2", "f4"], longest=24), st.booleans()
    )
    def check(call, omit):
        x = call.x.copy(order="K")
        if omit and call.name in ("uniform_filter", "grey_opening") and x.dtype.kind == "f":
            x[x > 30], call.options["nan_policy"] = np.nan, "omit"

        def outcome():
            caches.clear()
            try:
                return call.through(ndimage, input=x, precision="reproducible")
            except OverflowError:
                return np.array("overflow")

        expected = outcome()
        with monkeypatch.context() as patch:
            patch.setattr(chain, "strategy", in_regions)
            np.testing.assert_array_equal(outcome(), expected, strict=True)

    caches.clear()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("white_tophat", "f4", {"size": 21}),
        ("black_tophat", "u2", {"size": 20, "mode": "nearest", "output": "f4"}),
        ("white_tophat", "u2", {"size": 21, "mode": "nearest"}),
        ("morphological_laplace", "f4", {"size": 21, "mode": "wrap"}),
        ("gaussian_laplace", "f4", {"sigma": 3, "mode": ["wrap", "reflect", "constant"]}),
        ("uniform_filter", "f4", {"size": 21, "nan_policy": "omit"}),
    ],
)
def test_wide_windows_keep_to_the_limit_on_temporaries(name, dtype, options, monkeypatch):
    """Array, window and limits are all scaled down."""
    x = noise((100, 100, 100), dtype)
    function = getattr(ndimage, name)
    out = np.zeros_like(expected := function(x, **options))
    monkeypatch.setattr(_devices, "_MAX_TEMPORARY_BYTES", 0)
    monkeypatch.setattr(strategies, "_MAX_TEMPORARY_BYTES", 3 << 19)
    monkeypatch.setattr(sweeps, "_CACHED_SLOT_BYTES", 1 << 16)
    monkeypatch.setattr(sweeps, "_MAX_SLOT_BYTES", 1 << 16)
    caches.clear()
    # Programs are not scaled down, so one thread records them all beforehand.
    with threadpool_limits(1):
        function(x, **options | {"output": out})
        tracemalloc.start()
        try:
            function(x, **options | {"output": out})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            caches.clear()
    assert_allclose(out, expected, atol=2e-5)
    assert peak < 3 << 20


def test_a_top_hat_in_place_does_not_keep_its_opening_in_the_output(tiny_blocks, monkeypatch):
    x = noise((40, 40, 40), "f4")
    expected = scipy.ndimage.white_tophat(x, 15)
    monkeypatch.setattr(strategies, "_MAX_TEMPORARY_BYTES", x.nbytes)
    tiny_blocks(8000)
    assert_same(ndimage.white_tophat(x, 15), expected)
    assert_same(ndimage.white_tophat(x, 15, output=x), expected)


@pytest.mark.parametrize("side", [300, 400, 1500])
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("white_tophat", "f4", {"size": 61}),
        ("white_tophat", "u2", {"size": 100, "mode": "wrap"}),
        ("morphological_gradient", "f8", {"size": 101}),
        ("gaussian_gradient_magnitude", "f4", {"sigma": 20}),
        ("gaussian_filter", "f4", {"sigma": 20, "nan_policy": "omit"}),
    ],
)
def test_temporaries_do_not_grow_with_the_array(name, dtype, options, side):
    x = np.broadcast_to(np.zeros(1, dtype), (side,) * 3)
    filter = gpuconv.explain(getattr(ndimage, name), x, **options).filter
    typed = arithmetic.typed_filter(filter, arithmetic.cells_of(x.dtype))
    assert chain.strategy(typed, x.shape, x.strides).nbytes <= 96 << 20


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
