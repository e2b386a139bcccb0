"""`gpuconv.dask` against the whole-array call, in one process and on a real cluster."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import gpuconv
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu, whole_numbers
from tests.support.chunks import chunked, da, in_promised_chunks, lazy, local_cluster, noise
from tests.support.devices import GPU, SIMULATOR, on

MODES = ["zeros", "reflect", "symmetric", "replicate", "circular"]
EFFORTS = [100, pytest.param(1000, marks=pytest.mark.slow)]


@st.composite
def geometries(draw, channels, dtypes, most_padding):
    """An array, a window, and the options that convolution and pooling share."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    spatial, last = each(1, (20, 9, 5)[rank - 1]), draw(st.booleans())
    batch = draw(st.lists(st.integers(1, 3), max_size=3 - rank))
    shape = (*batch, *spatial, channels) if last else (*batch, channels, *spatial)
    pairs = list(zip(each(-2, most_padding), each(-2, most_padding), strict=True))
    options = {"stride": each(1, 3), "dilation": each(1, 2), "channels_last": last}
    options["padding"] = draw(st.sampled_from([pairs, pairs, "same", "full", "valid", "causal"]))
    modes = st.sampled_from(MODES)
    options["padding_mode"] = draw(modes | st.tuples(*[modes] * rank))
    x = noise(draw(SEEDS), shape, draw(st.sampled_from(dtypes)))
    return x, each(1, 6 - rank), {**options, "precision": "reproducible"}


def assert_agrees(name, x, chunks, *args, **options):
    """The lazy call gives the bits of the eager one, in the chunks that it promises."""
    try:
        expected = getattr(gpuconv, name)(x, *args, **options)
    except ValueError as error:
        with pytest.raises(ValueError) as caught:
            getattr(lazy, name)(chunks, *args, **options)
        assert str(caught.value) == str(error)
        return False
    actual = getattr(lazy, name)(chunks, *args, **options)
    pairs = zip(actual, expected, strict=True) if type(expected) is tuple else [(actual, expected)]
    for array, whole in pairs:
        assert (array.shape, array.dtype) == (whole.shape, whole.dtype)
        computed = in_promised_chunks(array)
        assert_same(computed, whole)
        assert computed.tobytes() == whole.tobytes()
    return True


@pytest.mark.parametrize("examples", EFFORTS)
def test_any_chunks_give_the_bits_of_the_whole_convolution(examples):
    @seeded(examples)
    @given(st.data(), st.tuples(*[st.integers(1, 3)] * 3), st.booleans())
    def check(data, counts, biased):
        groups, channels, filters = counts
        x, taps, options = data.draw(geometries(groups * channels, ["f4", "f8", "c8", "i2"], 7))
        weight = noise(1, (groups * filters, channels, *taps), x.dtype)
        bias = noise(2, (groups * filters,), x.dtype) if biased else None
        options["groups"] = groups
        options["activation"] = "relu" if biased and x.dtype == "f8" else None
        assume(assert_agrees("conv", x, data.draw(chunked(x)), weight, bias, **options))

    check()


@pytest.mark.parametrize("examples", EFFORTS)
def test_any_chunks_give_the_bits_of_the_whole_pooling(examples):
    @seeded(examples)
    @given(
        st.data(),
        st.sampled_from(["max_pool", "min_pool", "avg_pool"]),
        st.booleans(),
        st.booleans(),
    )
    def check(data, name, ceil_mode, flag):
        x, taps, options = data.draw(geometries(2, ["f4", "i2"], 2))
        options["ceil_mode"] = ceil_mode
        options["count_include_pad" if name == "avg_pool" else "return_indices"] = flag
        assume(assert_agrees(name, x, data.draw(chunked(x)), taps, **options))

    check()


@pytest.mark.parametrize("examples", EFFORTS)
def test_any_chunks_give_the_bits_of_the_whole_with_holes_omitted(examples):
    @seeded(examples // 2)
    @given(st.data(), st.sampled_from(["conv", "max_pool", "min_pool", "avg_pool"]), st.booleans())
    def check(data, name, flag):
        x, taps, options = data.draw(geometries(2, ["f4", "f8"], 2))
        x[x > 0] = np.nan
        window = np.abs(noise(1, (4, 1, *taps), x.dtype)) if name == "conv" else taps
        own = {"conv": {"groups": 2}, "avg_pool": {"count_include_pad": flag}}
        options |= {"nan_policy": "omit", **own.get(name, {"return_indices": flag})}
        assume(assert_agrees(name, x, data.draw(chunked(x)), window, **options))

    check()


@pytest.mark.parametrize("name", [name for name in lazy.__all__ if name != "ndimage"])
def test_each_function_has_the_cores_arguments(name):
    ours, cores = (inspect.signature(getattr(module, name)) for module in (lazy, gpuconv))
    assert ours.parameters == cores.parameters


@pytest.mark.parametrize(
    ("name", "shape", "args", "options"),
    [
        ("conv2d", (7, 8), [[[1, 2], [3, 4]]], {"padding": "same", "padding_mode": "circular"}),
        ("conv2d", (3, 7, 8), [[[1, 2]], [5]], {"stride": 2}),
        ("conv2d", (7, 8, 3), [[[1, 2]]], {"channels_last": True}),
        ("conv2d", (7, 8), [[[1, 2]]], {"channels_last": True}),
        ("conv1d", (2, 5), [[[[np.inf], [1]]]], {"padding": 4}),
        ("conv1d", (0, 2, 5), [np.ones((3, 2, 2))], {}),
        ("conv1d", (2, 0, 5), [np.ones((3, 0, 2)), [1, 2, 3]], {}),
        ("conv1d", (2, 0), [np.ones((3, 2, 2))], {"padding": 2}),
        ("max_pool3d", (5, 6, 7), [2], {"return_indices": True}),
        ("max_pool1d", (0, 6), [2], {}),
        ("avg_pool2d", (7, 8), [3], {"divisor_override": 2, "ceil_mode": True}),
    ],
)
def test_bare_images_and_empty_axes(name, shape, args, options):
    x = whole_numbers(0, shape, "f4")
    assert assert_agrees(name, x, da.from_array(x, 2), *args, precision="reproducible", **options)


def test_same_padding_keeps_the_chunks_and_groups_keep_theirs():
    x = da.ones((4, 6, 30), chunks=((1, 3), (2, 4), (3, 17, 1, 9)))
    assert lazy.conv(x, np.ones((6, 2, 8)), padding="same", groups=3).chunks == x.chunks
    assert lazy.conv(x, np.ones((5, 6, 1))).chunks[1] == (5,)


def test_only_the_chunks_that_a_result_needs_are_read():
    read = []

    def load(block_id):
        read.append(block_id[0])
        return np.ones(10)

    x = da.map_blocks(load, chunks=((10,) * 100,), meta=np.empty(0))
    y = lazy.conv1d(x, [1, 1, 1], padding="same", padding_mode="circular")
    assert not read
    assert_same(y[:10].compute(), np.full(10, 3.0))
    assert sorted(read) == [0, 1, 99]


def test_a_volume_takes_two_tasks_a_chunk():
    x = da.ones((40, 40, 40), chunks=10)
    y = lazy.conv3d(x, np.ones((3, 3, 3)), padding="same", padding_mode="reflect")
    assert len(y.dask) - len(x.dask) == 2 * x.npartitions + 1  # And one for the weight.


def test_a_terabyte_signal_costs_nothing_to_describe():
    y = lazy.conv1d(da.zeros(2**38, chunks=2**30), np.ones(9), padding=4, padding_mode="reflect")
    assert y.chunks == ((2**30,) * 256,)


def test_names_follow_the_arguments_and_weights_are_taken_at_the_call():
    x, weight = da.arange(8.0, chunks=3), np.array([1.0, 2])
    first, again = lazy.conv1d(x, weight), lazy.conv1d(x, weight)
    weight[0] = 5
    others = [lazy.conv1d(x, weight), lazy.conv1d(x, weight, padding=1), lazy.conv1d(x + 1, weight)]
    assert first.name == again.name
    assert len({y.name for y in (first, *others)}) == 4
    assert_same(first.compute(), gpuconv.conv1d(np.arange(8.0), [1, 2]))


def test_a_call_keeps_the_arguments_that_it_was_given():
    x = np.arange(12.0)
    size, stride, pair, dilation = [2], np.array([2]), [1, 0], np.array(1)
    options = {"stride": stride, "padding": [pair], "dilation": dilation}

    def calls(module, x):
        pools = (getattr(module, name)(x, size, **options) for name in ("avg_pool", "max_pool"))
        return *pools, module.conv1d(x, size, **options)

    expected, pending = calls(gpuconv, x), calls(lazy, da.from_array(x, 5))
    size[0], stride[0], pair[0], dilation[...] = 3, 1, 0, 2
    for actual, whole in zip(da.compute(*pending), expected, strict=True):
        assert_same(actual, whole)


def reader(chunks, size):
    """An array whose `meta` says nothing of what its chunks turn out to be."""
    sizes = ((size,) * len(chunks),)
    return da.map_blocks(lambda block_id: chunks[block_id[0]], chunks=sizes, meta=np.empty(0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lazy.conv1d(x, [1, 1, 1], padding=1),
        lambda x: lazy.conv1d(x, [1, 1, 1], padding=1)[:5],
        lambda x: lazy.max_pool1d(x, 5),
        lambda x: lazy.avg_pool1d(x, 25, 1),
        lambda x: lazy.conv1d(da.ones(40, chunks=9), x),
    ],
    ids=["joined with halos", "only as a halo", "alone", "among thin chunks", "as the weight"],
)
def test_a_masked_chunk_is_refused_when_it_shows_and_the_cure_works(call):
    chunks = [np.ones(5)] * 6
    chunks[1] = np.ma.masked_equal([-9999.0, 1, 1, 1, 1], -9999)
    x = reader(chunks, 5)
    with pytest.raises(TypeError, match=r"masked chunks.*dask\.array\.ma\.filled\(x, 0\)"):
        call(x).compute(scheduler="sync")
    expected = call(da.from_array(np.ma.concatenate(chunks).filled(0), 5))
    assert_same(call(da.ma.filled(x, 0)).compute(), expected.compute())


def test_a_halo_keeps_its_digits_beside_a_chunk_of_a_narrower_dtype():
    x = reader([np.array([1, 2]), np.array([0.5, 0.25])], 2)
    assert lazy.conv1d(x, [1, 1]).compute().tolist() == [3, 2.5, 0.75]


@pytest.mark.parametrize("mode", MODES)
def test_a_window_over_many_thin_chunks_reads_each_a_few_times(mode):
    x, weight = noise(0, (400, 3)), noise(1, (201, 1))
    chunks = da.from_array(x, (1, 3))
    options = {"padding": "same", "padding_mode": mode, "precision": "reproducible"}
    y = lazy.conv2d(chunks, weight, **options)
    assert y.chunks == chunks.chunks
    assert sum(map(len, y.dask.get_all_dependencies().values())) < 3 * chunks.npartitions
    assert assert_agrees("conv2d", x, chunks, weight, **options)


def test_indices_over_many_thin_chunks():
    x = noise(0, (2, 90, 30))
    assert assert_agrees(
        "max_pool2d", x, da.from_array(x, (1, 3, 7)), (40, 2), 3, return_indices=True
    )


def test_weights_may_be_lazy_too():
    x, weight, bias = (whole_numbers(0, s, "f4") for s in [(4, 9), (6, 2, 3), (6,)])
    y = lazy.conv(*(da.from_array(array, 2) for array in (x, weight, bias)), groups=2)
    assert_same(y.compute(), gpuconv.conv(x, weight, bias, groups=2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lazy.conv1d(np.ones(4), [1]), TypeError, "from_array"),
        (lambda x: lazy.conv1d(x, None), TypeError, "weight is None"),
        (lambda x: lazy.conv1d(x[x > 0], [1]), ValueError, "compute_chunk_sizes"),
        (lambda x: lazy.conv1d(da.ma.masked_equal(x, 0), [1]), TypeError, "masked"),
        (lambda x: lazy.conv1d(x, [1], out=np.empty(4)), TypeError, "to_zarr"),
        (lambda x: lazy.conv1d(x, [1], device="tpu"), ValueError, "device"),
        (lambda x: lazy.conv1d(x, [1], strides=2), TypeError, "strides"),
        (lambda x: lazy.max_pool(x, 2), TypeError, "kernel_size"),
    ],
)
def test_bad_arguments_raise_before_anything_is_computed(call, error, message):
    with pytest.raises(error, match=message):
        call(da.ones(4, chunks=2))


def test_a_client_without_a_gpu_can_ask_for_one_on_its_workers():
    assert lazy.conv1d(da.ones(4, chunks=2), [1, 1], device="cuda", algorithm="tile").shape == (3,)


@pytest.mark.parametrize(
    ("value", "cure", "cured"),
    [
        (da.ones(4, chunks=2), r"\.compute\(\).*gpuconv\.dask", lambda value: value.compute()),
        (np.ma.masked_equal([1.0, 2, 3, 4], 2), r"\.filled\(0\)", lambda value: value.filled(0)),
    ],
    ids=["lazy", "masked"],
)
def test_the_core_refuses_to_load_or_unmask_and_the_cure_works(value, cure, cured):
    for name, call in {
        "x": lambda value: gpuconv.max_pool1d(value, 1),
        "weight": lambda value: gpuconv.conv1d([0, 0, 0, 1, 0, 0, 0], value)[::-1],
        "grad_output": lambda value: gpuconv.avg_pool_grad(value, (4,), (1,)),
    }.items():
        with pytest.raises(TypeError, match=f"^{name} is .* pass {name}{cure}"):
            call(value)
        assert_same(call(cured(value)), cured(value))
    with pytest.raises(TypeError, match=r"^out is"):
        gpuconv.conv1d(np.ones(4), [1], out=value)


@on(SIMULATOR, GPU)
def test_cupy_chunks_stay_on_the_gpu(device):
    x, weight = noise(0, (2, 12)), noise(1, (2, 2, 3))
    chunks = da.from_array(x, (1, 6)).map_blocks(to_gpu, meta=to_gpu(x[:0, :0]))
    options = {"padding": 1, "padding_mode": "symmetric", "precision": "reproducible"}
    y = lazy.conv(chunks, to_gpu(weight), **options)
    maxima, indices = lazy.max_pool1d(chunks, 3, return_indices=True)
    expected = gpuconv.conv(x, weight, device="cpu", **options)
    pooled = gpuconv.max_pool1d(x, 3, return_indices=True, device="cpu")
    for array, whole in zip((y, maxima, indices), (expected, *pooled), strict=True):
        assert type(array._meta) is type(chunks._meta)
        on_host = array.map_blocks(from_gpu, meta=whole[:0, :0])
        assert_same(on_host.compute(scheduler="sync"), whole)


@pytest.mark.slow
def test_a_cluster_gives_the_same_bits_although_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    x, weight = noise(0, (2, 4, 60, 50)), noise(1, (6, 2, 5, 3))
    options = {"stride": (1, 2), "padding": "same", "padding_mode": "circular", "groups": 2}
    options["precision"] = "reproducible"
    expected = gpuconv.max_pool2d(gpuconv.conv(x, weight, **options), 3, 2)

    def gate(block, block_id):
        """The second sample waits, so that the run is half done when the worker dies."""
        if block_id[0] == 1:
            distributed.Event("held").set()
            with distributed.worker_client():  # Leaves this worker's thread to other tasks.
                assert distributed.Event("killed").wait(40)
        return block

    chunks = da.from_array(x, (1, 3, (25, 1, 24, 10), 17)).map_blocks(gate, meta=x[:0, :0, :0, :0])
    with local_cluster(tmp_path) as client:
        y = lazy.max_pool2d(lazy.conv(chunks, weight, **options), 3, 2).persist()
        futures = distributed.futures_of(y)
        finished = distributed.wait(futures, 40, return_when="FIRST_COMPLETED").done.pop()
        assert distributed.Event("held").wait(40)
        assert not all(future.done() for future in futures)
        victim = client.run(os.getpid)[client.who_has([finished])[finished.key][0]]
        os.kill(victim, signal.SIGKILL)
        distributed.Event("killed").set()

        assert_same(y.compute(), expected)
        assert victim not in client.run(os.getpid).values()


@pytest.mark.slow
def test_the_zarr_example_filters_a_volume(tmp_path):
    zarr = pytest.importorskip("zarr")
    ndimage = pytest.importorskip("scipy.ndimage")
    root = Path(__file__).parents[2]
    command = [
        sys.executable,
        "-m",
        "examples.filter_zarr",
        tmp_path,
        "--shape",
        "150",
        "140",
        "40",
    ]
    subprocess.run(command, cwd=root, check=True)
    volume, smooth = (zarr.open_array(tmp_path / f"{n}.zarr")[:] for n in ("volume", "smooth"))
    np.testing.assert_allclose(smooth, ndimage.gaussian_filter(volume, 1, radius=2), atol=1e-5)
