"""Nothing is lost between what a caller holds and a plain array, or carried to the next call."""

import gc as collector
import mmap
import tempfile
import tracemalloc
from collections import deque

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose

import gpuconv as gc
from gpuconv import ndimage, signal
from gpuconv._core import caches
from gpuconv._core.overlap import overlaps, private

HOLED = np.ma.masked_equal([[1.0, -1, 3], [4, 5, 6]], -1)


class Reader:
    """As a netCDF variable: its mask shows only once it is read."""

    mask = True

    def __init__(self, cells):
        self.cells, self.reads = cells, 0

    def __array__(self, dtype=None, copy=None):
        self.reads += 1
        return self.cells


class Rows:
    def __len__(self):
        return len(HOLED)

    def __getitem__(self, row):
        return HOLED[row]


class Image:
    """As astropy's NDData."""

    def __init__(self, mask):
        self.mask = mask

    def __array__(self, dtype=None, copy=None):
        return HOLED.data


@pytest.mark.parametrize(
    "held",
    [
        list(HOLED),
        deque(HOLED),
        Rows(),
        [[1.0, np.ma.masked, 3], [4, 5, 6]],
        Reader(HOLED),
        (Reader(HOLED[0]), HOLED.data[1]),
        Image(HOLED.mask),
    ],
    ids=["list", "deque", "rows", "one cell", "reader", "readers", "mask attribute"],
)
def test_a_mask_is_refused_however_it_is_wrapped(held):
    ones = np.ones((2, 3))
    for function in (gc.conv2d, ndimage.convolve, signal.convolve):
        for operands in ((held, ones), (ones, held)):
            with pytest.raises(TypeError, match="mask"):
                function(*operands)


def test_what_masks_nothing_is_accepted_and_read_once():
    whole, series = Reader(np.ma.masked_array(HOLED.data)), Image(lambda: None)
    for held in (whole, series, Image(None), Image(np.zeros((2, 3), bool))):
        assert gc.conv2d(held, np.ones((2, 3))).item() == 18
    assert whole.reads == 1


def test_a_tangent_is_not_dropped():
    torch = pytest.importorskip("torch")
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(TypeError, match="tangent"):
        gc.conv1d(forward.make_dual(torch.ones(3), torch.ones(3)), [1.0])


def test_a_list_of_data_keeps_its_digits_and_a_list_of_weights_follows_the_data():
    stamps, difference = [2**30 + 1, 2**30 + 3, 2**30 + 4], np.float32([-1, 1])
    assert gc.conv1d(stamps, difference).tolist() == [2, 1]
    assert gc.conv_grad_input1d(stamps, difference, (4,))[1:3].tolist() == [-2, -1]
    assert gc.conv1d(difference, [0.1]).dtype == np.float32


class Exporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Copying(Exporter):
    def __array__(self, dtype=None, copy=None):
        return np.from_dlpack(self).copy()


@pytest.mark.parametrize("wrap", [Exporter, Copying])
def test_host_exporters_are_read_and_written(wrap):
    memory = np.zeros(2)
    out = wrap(memory)
    assert gc.conv1d(wrap(np.arange(3.0)), [1, 1], out=out) is out
    assert memory.tolist() == [1, 3]


def test_an_out_that_cannot_be_written_in_place_is_refused():
    with pytest.raises(TypeError, match="out must be"):
        gc.conv1d([1.0], [1.0], out=Reader(np.zeros(1)))


SIDE = 700
MAPS = {
    "memmap": lambda file: np.memmap(file, "f4", "r+"),
    "mmap": lambda file: np.frombuffer(mmap.mmap(file.fileno(), 0), "f4"),
    "strided": lambda file: as_strided(np.memmap(file, "f4", "r+")),
    "tensor": lambda file: pytest.importorskip("torch").from_numpy(np.memmap(file, "f4", "r+")),
}


@pytest.fixture
def file():
    """It has no name, and holds two images."""
    with tempfile.TemporaryFile() as file:
        np.random.default_rng(0).random((2, SIDE, SIDE), "f4").tofile(file)
        file.flush()
        yield file


@pytest.mark.parametrize("mapped", MAPS.values(), ids=MAPS)
def test_out_may_be_another_map_of_the_input(file, mapped):
    cells, weight = SIDE * SIDE, np.ones((3, 3), "f4")
    x = mapped(file)[:cells].reshape(SIDE, SIDE)
    out = np.memmap(file, "f4", "r+", offset=4 * 5000, shape=(SIDE, SIDE))
    expected = gc.conv2d(np.asarray(x).copy(), weight, padding=1, device="cpu")
    gc.conv2d(x, weight, padding=1, out=out, device="cpu", algorithm="direct")
    assert_allclose(out, expected, rtol=1e-5)


def test_only_shared_bytes_count_as_overlap(file):
    first, second = (MAPS[name](file).reshape(2, SIDE, SIDE) for name in ("memmap", "mmap"))
    for other in (first, second):
        assert overlaps(first[0], other[0, ::-1]) and overlaps(first[0], other[:, -1])
        assert not overlaps(first[0], other[1])
        assert not overlaps(first[..., : SIDE // 2], other[..., SIDE // 2 :])
    foreign = np.from_dlpack(np.ones((SIDE, SIDE)))
    assert not overlaps(first[0], foreign) and not overlaps(first[0, 0], private(foreign))


def test_options_count_by_value():
    class Step:
        """Prints alike whatever it holds."""

        def __init__(self, value):
            self.value = value

        def __index__(self):
            return self.value

        def __repr__(self):
            return "Step"

    x, weight, step = np.ones(9), np.ones(1), Step(1)
    assert len(gc.conv1d(x, weight, stride=step)) == 9
    step.value = 3
    assert len(gc.conv1d(x, weight, stride=step)) == 3
    cube = np.ones((4, 4, 4))
    with np.printoptions(threshold=1, edgeitems=1):
        shapes = [gc.max_pool(cube, np.array([2, n, 2])).shape for n in (1, 4)]
    assert shapes == [(2, 4, 2), (2, 1, 2)]
    gc.conv1d(x, weight, stride=[1])
    for bad in ([1.0], [True], np.ones(1), np.ones(1, bool)):
        with pytest.raises(TypeError, match="stride"):
            gc.conv1d(x, weight, stride=bad)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gc.avg_pool2d(x, 3, 1, 1, count_include_pad=False, device="cpu"),
        lambda x: gc.conv2d(x[:30], x[:3, :3], padding=1, padding_mode="reflect", device="cpu"),
    ],
    ids=["average", "small convolution"],
)
def test_ever_new_sizes_keep_a_bounded_number_of_bytes(call, monkeypatch):
    monkeypatch.setattr(caches, "BUDGET_BYTES", 2 << 20)
    image = np.ones((200, 400), "f4")
    call(image)  # For scratch, which has a bound of its own.
    tracemalloc.start()
    try:
        for width in range(250, 400):
            call(image[:, :width])
        collector.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 2 * caches.BUDGET_BYTES
