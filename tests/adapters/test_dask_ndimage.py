"""`gpuconv.dask.ndimage` against `gpuconv.ndimage` on the whole array."""

import inspect
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuconv
from gpuconv import ndimage
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu
from tests.support.chunks import chunked, da, in_promised_chunks, lazy, local_cluster, noise
from tests.support.devices import GPU, SIMULATOR, on

MODES = st.sampled_from(["reflect", "constant", "nearest", "mirror", "wrap"])


def parameters(name):
    return inspect.signature(getattr(ndimage, name)).parameters


@st.composite
def calls(draw, name):
    """An array, and a value for each argument of this function that shapes its windows."""
    shape = tuple(draw(st.lists(st.integers(1, 11), min_size=1, max_size=3)))
    x = noise(draw(SEEDS), shape, draw(st.sampled_from(["f4", "f8", "i2"])))
    takes, options = parameters(name), {"mode": draw(MODES), "cval": 3, "precision": "reproducible"}
    if "axis" in takes:
        options["axis"], count = draw(st.integers(-1, x.ndim - 1)), 1
    else:
        axes = sorted(draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)))
        options["axes"], count = axes, len(axes)

    def each(strategy):
        return draw(strategy if "axis" in takes else st.tuples(*[strategy] * count))

    taps = each(st.integers(1, 6))
    cells = noise(draw(SEEDS), np.atleast_1d(taps), "i2") // 20
    if "sigma" in takes:
        options["sigma"] = each(st.sampled_from([0.3, 0.8, 2]))
    elif "weights" in takes:
        options["weights"] = cells
    elif "footprint" in takes and draw(st.booleans()):
        options["footprint"] = cells >= np.median(cells)
        if "structure" in takes and draw(st.booleans()):
            options["structure"] = cells
    elif "size" in takes:
        options["size"] = taps
    if "origin" in takes:
        origins = [draw(st.integers(-((n - 1) // 2), (n - 1) // 2)) for n in cells.shape]
        options["origin"] = origins[0] if "axis" in takes else origins
    if "1d" not in name and not {"weights", "footprint"} & options.keys() and draw(st.booleans()):
        options["mode"] = [draw(MODES) for _ in range(x.ndim if "axis" in takes else count)]
    if "nan_policy" in takes and x.dtype.kind == "f" and "weights" not in takes:
        x[x > 40] = np.nan
        options["nan_policy"] = "omit"
    return x, options


def test_every_function_has_a_lazy_form_with_its_arguments():
    for name in ndimage.__all__:
        function = getattr(lazy.ndimage, name)
        assert inspect.signature(function).parameters == parameters(name)
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("examples", [8, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ndimage.__all__)
def test_any_chunks_give_the_whole_arrays_result(name, examples):
    @seeded(examples)
    @given(st.data(), calls(name))
    def check(data, call):
        x, options = call
        y = getattr(lazy.ndimage, name)(data.draw(chunked(x)), **options)
        assert_same(in_promised_chunks(y), getattr(ndimage, name)(x, **options))

    check()


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("shape", [(300, 4), (0, 4), (7, 0)])
def test_thin_chunks_and_empty_axes_keep_their_chunks(shape, mode):
    x = noise(0, shape)
    chunks = da.from_array(x, (2, 3))
    y = lazy.ndimage.grey_opening(chunks, (41, 3), mode=mode)
    assert y.chunks == chunks.chunks
    assert_same(in_promised_chunks(y), ndimage.grey_opening(x, (41, 3), mode=mode))


def test_only_the_results_own_cells_must_fit_its_dtype():
    ramp = np.arange(1, 13, dtype=np.uint8)  # Its slope is negative only at a far border.
    y = lazy.ndimage.correlate1d(da.from_array(ramp, 4), [-1, 0, 1], mode="constant")
    assert_same(y[:8].compute(), np.full(8, 2, np.uint8))
    with pytest.raises(OverflowError, match="output=float"):
        y.compute()


def test_a_call_keeps_its_arguments_and_its_name_follows_them():
    x, footprint, origin = da.from_array(noise(0, (9,)), 4), np.array([True, False, True]), [1]
    expected = ndimage.minimum_filter(x.compute(), footprint=footprint, origin=origin)
    first, again = (lazy.ndimage.minimum_filter(x, None, footprint, origin=origin) for _ in "12")
    footprint[1], origin[0] = True, 0
    changed = lazy.ndimage.minimum_filter(x, None, footprint, origin=[1])
    assert first.name == again.name != changed.name
    assert_same(da.compute(first, changed)[0], expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lazy.ndimage.sobel(np.ones(4)), TypeError, r"from_array\(input\)"),
        (lambda x: lazy.ndimage.sobel(x, output=np.empty(4)), TypeError, "to_zarr"),
        (lambda x: lazy.ndimage.sobel(x, output=x), TypeError, "to_zarr"),
        (lambda x: lazy.ndimage.sobel(da.ma.masked_equal(x, 0)), TypeError, "masked"),
        (lambda x: lazy.ndimage.sobel(x, mode="edge"), RuntimeError, "mode"),
        (lambda x: lazy.ndimage.gaussian_filter(x), TypeError, "sigma"),
        (lambda x: lazy.ndimage.convolve(x, x), TypeError, r"weights\.compute\(\)"),
        (lambda x: lazy.ndimage.convolve(x, np.ones((2, 2))), RuntimeError, "weights"),
    ],
)
def test_bad_arguments_raise_before_anything_is_computed(call, error, message):
    with pytest.raises(error, match=message):
        call(da.ones(4, chunks=2))


def test_the_cures_for_xarray_objects_work():
    xarray = pytest.importorskip("xarray")
    image = xarray.DataArray(noise(0, (6, 7)), dims=("y", "x"))
    for name, eager, later in (
        ("x", gpuconv.max_pool2d, lazy.max_pool2d),
        ("input", ndimage.maximum_filter, lazy.ndimage.maximum_filter),
    ):
        expected, backed = eager(image.data, 2), image.chunk(y=4)
        with pytest.raises(TypeError, match=rf"{name}\.compute\(\).*{name}\.data to gpuconv\.dask"):
            eager(backed, 2)
        assert_same(eager(backed.compute(), 2), expected)
        assert_same(later(backed.data, 2).compute(), expected)
        for each in (image, backed):
            with pytest.raises(TypeError, match=rf"{name}\.chunk\(\)\.data"):
                later(each, 2)
            assert_same(later(each.chunk().data, 2).compute(), expected)


@on(SIMULATOR, GPU)
def test_cupy_chunks_stay_on_the_gpu(device):
    x = noise(0, (12,))
    chunks = da.from_array(x, 6).map_blocks(to_gpu, meta=to_gpu(x[:0]))
    y = lazy.ndimage.maximum_filter(chunks, footprint=to_gpu(np.ones(3, bool)), mode="wrap")
    on_host = y.map_blocks(from_gpu, meta=x[:0]).compute(scheduler="sync")
    assert_same(on_host, ndimage.maximum_filter(x, 3, mode="wrap"))


@pytest.mark.slow
def test_a_cluster_gives_the_whole_arrays_result_for_every_function(tmp_path):
    x, disk = np.abs(noise(0, (45, 38))).astype("u2"), np.hypot(*np.ogrid[-3:4, -3:4]) <= 3

    def call(module, name, x):
        window = {"sigma": 1.5, "size": 5, "weights": disk[1] if "1d" in name else disk}
        if "footprint" in parameters(name):
            window = {"footprint": disk}
        options = {key: value for key, value in window.items() if key in parameters(name)}
        return getattr(module, name)(x, output=np.int32, mode="wrap", **options)

    chunks = da.from_array(x, ((20, 1, 24), 16))
    with local_cluster(tmp_path):
        results = da.compute(*(call(lazy.ndimage, name, chunks) for name in ndimage.__all__))
    for name, result in zip(ndimage.__all__, results, strict=True):
        assert_same(result, call(ndimage, name, x))
