"""Arrays as users hold them give the clean array's result, and `out` may be any of them."""

from functools import partial
from itertools import count
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv as gc
from tests.support.case import Case, on_host, whole_numbers
from tests.support.checking import check_algorithms, check_case
from tests.support.devices import GPU, NUMPY, SLOW_SIMULATOR, on, on_each_device
from tests.support.matrix import BY_NAME, CASES, select


def reversed_axes(xp, array):
    backwards = (slice(None, None, -1),) * array.ndim
    return xp.asarray(array[backwards].copy())[backwards]


def fortran_order(xp, array):
    return xp.asarray(array.T.copy()).T


def first_and_last_axes_swapped(xp, array):
    return xp.asarray(array.swapaxes(0, -1).copy()).swapaxes(0, -1)


def cut_from_a_larger_array(xp, array):
    """Its neighbours would spoil any sum that they reached."""
    larger = np.pad(array, [(1, 2)] * array.ndim, constant_values=99)
    return xp.asarray(larger)[(slice(1, -2),) * array.ndim]


def every_other_cell(xp, array):
    return xp.asarray(np.stack([array, array + 99], axis=-1).astype(array.dtype))[..., 0]


def one_cell_past_alignment(xp, array):
    return xp.asarray(np.insert(array.ravel(), 0, 99))[1:].reshape(array.shape)


def one_byte_past_alignment(xp, array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"\0" + array.tobytes()), offset=1)


def field_of_records(xp, array):
    records = np.zeros(array.shape, [("flag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def big_endian(xp, array):
    return array.astype(array.dtype.newbyteorder(">"))


def read_only(xp, array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


VIEWS = [
    reversed_axes,
    fortran_order,
    first_and_last_axes_swapped,
    cut_from_a_larger_array,
    every_other_cell,
    one_cell_past_alignment,
]
HOST_ONLY = [one_byte_past_alignment, field_of_records, big_endian]
LAYERS = select(
    *("dense", "conv-dense_float16", "conv-dense_pointwise", "conv-complex64", "decoder"),
    *("depthwise_planes", "conv-depthwise_last", "conv-depthwise_tiles", "conv-filter_fast"),
    *("conv_grad_input-filter_reflect", "conv-rank4", "overlapping", "max_pool-last"),
    "max_pool-wide",
)


def check_held(case, device, xp, holder, operands=None):
    """The operands are held that way, and must come back unchanged."""
    operands, held = operands or case.operands(whole_numbers), []

    def hold(array):
        held.append((holder(xp, array), array.copy()))
        return held[-1][0]

    check_algorithms(case, device, [(holder.__name__, operands, True)], hold=hold)
    for array, original in held:
        assert_array_equal(on_host(array), original)


def check_out(case, device, xp, holder):
    trials = [(f"out is {holder.__name__}", case.operands(whole_numbers), True)]
    case = case.but(out=case.dtypes)
    check_algorithms(case, device, trials, hold=xp.asarray, hold_out=partial(holder, xp))


@on_each_device("case", LAYERS)
def test_views(device, xp, case):
    for holder in VIEWS:
        check_held(case, device, xp, holder)
        check_out(case, device, xp, holder)


@pytest.mark.parametrize("holder", [reversed_axes, one_cell_past_alignment])
def test_views_of_one_layer(device, xp, holder):
    check_held(BY_NAME["conv-depthwise_last"], device, xp, holder)


@on_each_device("case", LAYERS, quick=lambda case: str(case) == "conv-depthwise_planes")
def test_what_only_the_host_can_hold(device, case, tmp_path):
    names = count()

    def memory_mapped(_, array):
        mapped = np.memmap(tmp_path / str(next(names)), array.dtype, "w+", shape=array.shape)
        mapped[...] = array
        return mapped

    for holder in [*HOST_ONLY, memory_mapped, read_only]:
        check_held(case, device, np, holder)
    for holder in [*HOST_ONLY[:2], memory_mapped]:
        check_out(case, device, np, holder)


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("case", select("dense", "max_pool-overlapping"), ids=str)
def test_host_views_are_uploaded_and_downloaded(device, case):
    for holder in VIEWS:
        check_held(case, device, np, holder)
        check_out(case, device, np, holder)


@on_each_device("case", LAYERS)
def test_broadcast_operands(device, xp, case):
    def broadcast(xp, array):
        same = [(array == array.take([0], axis)).all() for axis in range(array.ndim)]
        kept = array[tuple(slice(1 if constant else None) for constant in same)]
        return xp.broadcast_to(xp.asarray(kept.copy()), array.shape)

    for axis in (0, -1):
        arrays = case.operands(whole_numbers).items()
        operands = {name: np.broadcast_to(a.take([0], axis), a.shape) for name, a in arrays}
        check_held(case, device, xp, broadcast, operands)


@on(NUMPY)
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_plain_lists(device, case):
    case = case.but(dtypes="complex128" if "complex" in case.dtypes else "float64")
    check_case(case, device, hold=np.ndarray.tolist)


def test_batch_axes_that_do_not_merge_in_a_large_array():
    x = whole_numbers(np.random.default_rng(0), (3, 5, 2, 400, 400), np.dtype(np.float32))
    expected = gc.max_pool2d(x, 2, device="cpu").swapaxes(0, 1)
    assert_array_equal(gc.max_pool2d(x.swapaxes(0, 1), 2, device="cpu"), expected)
    out = np.empty((3, 5, 2, 200, 200), np.float32).swapaxes(0, 1)
    assert_array_equal(gc.max_pool2d(x.swapaxes(0, 1).copy(), 2, out=out, device="cpu"), expected)


def _emptied(case):
    """No samples, no channels, and no filters."""
    (_, channels, *spatial), window = case.shape, case.window
    yield case.but(name="no_samples", shape=(0, channels, *spatial))
    if case.pooling:
        yield case.but(name="no_channels", shape=(2, 0, *spatial))
        return
    read, written = (0, 1) if case.function == "conv_transpose" else (1, 0)
    for name, axis, shape in (
        ("no_channels", read, (2, 0, *spatial)),
        ("no_filters", written, case.shape),
    ):
        yield case.but(name=name, shape=shape, window=(*window[:axis], 0, *window[axis + 1 :]))


EMPTY = [empty for case in select("dense", "decoder", "overlapping") for empty in _emptied(case)]


@on_each_device("case", EMPTY, quick=lambda case: case.function in ("conv", "conv_grad_weight"))
def test_empty_operands(device, xp, case):
    for hold in {np.asarray, xp.asarray}:
        assert check_case(case, device, hold=hold)


def test_an_empty_axis_can_be_padded(device):
    y = gc.conv(np.ones((1, 0)), np.ones((1, 1, 2)), [3.0], padding=2, device=device)
    assert y.tolist() == [[3, 3, 3]]


MANY = [
    Case("many", function, (70_000, 1, 2, 4), (1, 2) if "pool" in function else (1, 1, 2, 3))
    for function in dict.fromkeys(case.function for case in CASES)
]


@on_each_device("case", MANY)
def test_more_samples_than_a_grid_has_rows(device, case):
    trials = [("whole numbers", case.operands(whole_numbers), True)]
    assert check_algorithms(case, device, trials)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.5, 1.5, 2.5, -0.5, -1.5, nan], "int8", [0, 2, 2, 0, -2, 0]),
        ([-3, 254.5, 255.5, 1e30, inf, -inf], "uint8", [0, 254, 255, 255, 255, 0]),
        ([2.0**31, -(2.0**32), 2.0**31 - 128], "int32", [2**31 - 1, -(2**31), 2**31 - 128]),
        ([2.0**63, -inf, nan], "int64", [2**63 - 1, -(2**63), 0]),
        ([2.0**64, 2.0**63, -1], "uint64", [2**64 - 1, 2**63, 0]),
        ([1e6, 2049, nan], "float16", [inf, 2048, nan]),
        ([1.5], "complex64", [1.5]),
        ([1.5], ">f4", [1.5]),
        (np.int64([-5, 70_000, 2**40]), "uint16", [0, 65535, 65535]),
        (np.int64([2**53 + 1, -1]), "uint64", [2**53 + 1, 0]),
    ],
)
@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_casting_into_out(device, xp, values, dtype, expected):
    x = np.asarray(values, getattr(values, "dtype", np.float32))
    for module in {np, xp} if np.dtype(dtype).isnative else {np}:
        out = module.empty(len(x), dtype)
        assert gc.conv1d(module.asarray(x), np.ones(1, x.dtype), out=out, device=device) is out
        assert_array_equal(on_host(out), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("shift", [0, 4, -272, 5000])
def test_out_may_overlap_x(device, xp, shift):
    case = BY_NAME["conv-depthwise_tiles"]
    operands = case.operands(whole_numbers)
    function, (x, weight, *_), keywords = case.call(operands, device=device)
    (expected,) = case.reference(operands)
    for algorithm in gc.explain(function, x, weight, **keywords).candidates:
        memory = xp.asarray(np.pad(x.ravel(), 5000))
        view, out = (memory[5000 + at :][: x.size].reshape(x.shape) for at in (0, shift))
        assert function(view, xp.asarray(weight), out=out, algorithm=algorithm, **keywords) is out
        assert_array_equal(on_host(out), expected, algorithm)


@on(NUMPY, SLOW_SIMULATOR, GPU)
def test_out_may_be_any_operand_or_its_mirror(device, xp):
    rng = np.random.default_rng(0)
    x, weight = whole_numbers(rng, (2, 1, 1, 700), np.dtype(np.float32))
    calls = [
        lambda x, w, out: gc.conv(x, w, padding="same", out=out),
        lambda x, w, out: gc.conv_grad_weight(x, w, w.shape, padding="same", out=out),
        lambda x, w, out: gc.max_pool_grad(x, w, (5,), 1, "same", out=out),
    ]
    for call in calls:
        for which, step in ((0, 1), (1, 1), (0, -1)):
            arrays = [xp.array(x), xp.array(weight)]
            expected = on_host(call(*arrays, None))
            assert_array_equal(on_host(call(*arrays, arrays[which][..., ::step])), expected)


def test_out_may_be_a_second_map_of_the_input_file(tmp_path):
    values = np.arange(3_000_000, dtype=np.float32)
    values.tofile(tmp_path / "signal")
    x, out = (np.memmap(tmp_path / "signal", np.float32, mode) for mode in ("r", "r+"))
    gc.conv1d(x, [1, 0, 0], padding="causal", out=out, device="cpu")
    assert_array_equal(out, np.pad(values, (2, 0))[:-2])


def test_out_is_returned_beside_the_indices(device, xp):
    out = xp.empty(2, np.float32)
    x = xp.asarray(np.float32([1, 2, 4, 3]))
    values, indices = gc.max_pool1d(x, 2, return_indices=True, out=out, device=device)
    assert values is out and (out.tolist(), indices.tolist()) == ([2, 4], [1, 2])
