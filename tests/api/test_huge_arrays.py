"""More than 2**31 cells or bytes. Only the `gpu` tests fill that much memory."""

from math import prod

import numpy as np
import pytest

import gpuconv as gc
from gpuconv._cuda import algorithms, runtime
from gpuconv._cuda.model import REFERENCE_CARDS
from tests.support.case import on_host, whole_numbers
from tests.support.checking import Expected, check_algorithms
from tests.support.devices import GPU, on, on_each_device
from tests.support.matrix import select

LAYERS = select(
    *("dense", "dense_float16", "depthwise_planes", "conv-depthwise_last", "decoder"),
    *("conv_grad_input-depthwise_strided", "overlapping", "avg_pool-global"),
)


def _enlarged(case):
    """With enough samples for `x` and `y` each to pass 2**31 cells."""
    smaller = min(prod(case.shape[1:]), prod(case.y_shape[1:]))
    larger = max(prod(case.shape[1:]), prod(case.y_shape[1:]))
    return 2**31 // (smaller if larger < 5 * smaller else larger) + 3


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_index_width_and_launch(case):
    problem = case.explain(case.operands(whole_numbers), device="cpu").problem
    for card in (REFERENCE_CARDS["sm_75"], REFERENCE_CARDS["sm_90"]):
        small = case.programs(card)
        large = algorithms.dense_programs(problem.but(batch=_enlarged(case)), card)
        assert large.keys() == small.keys()
        for name in large:
            assert all(launch.kernel["Index"] == np.int32 for launch in small[name].launches), name
            wide = [
                launch
                for launch in large[name].launches
                if any(tensor and tensor.size >= 2**31 for tensor in launch.tensors)
            ]
            assert wide and all(launch.kernel["Index"] == np.int64 for launch in wide), name
            assert all(0 < launch.blocks < 2**31 for launch in large[name].launches), name


def _require_memory(device, nbytes):
    if device == "cuda" and runtime.require().free_bytes() < nbytes:
        pytest.skip(f"needs {nbytes >> 30} GiB of GPU memory")


@on_each_device("case", LAYERS, quick=lambda case: str(case) == "conv-depthwise_planes")
@pytest.mark.parametrize("which", ["hold", "hold_out"])
def test_samples_that_lie_far_apart(device, xp, case, which, tmp_path):
    """The last sample starts beyond 32-bit indices, in memory that is otherwise untouched."""
    dtype, cells = np.dtype(case.dtypes), 2**31 + 2**22
    _require_memory(device, 1.2 * cells * dtype.itemsize)
    sparse_file = device == "cpu" and np.memmap(tmp_path / "sparse", dtype, "w+", shape=cells)
    memory, used = xp.empty(cells, dtype) if device == "cuda" else sparse_file, 0

    def spread(array):
        nonlocal used
        step = (2**31 // (len(array) - 1) // 64 + 1) * 64 * dtype.itemsize
        layout, start = (step, *array.strides[1:]), memory[used:]
        used += -(-array[0].size // 64) * 64
        if device == "cuda":
            view = xp.ndarray(array.shape, dtype, start.data, layout)
        else:
            view = np.lib.stride_tricks.as_strided(start, array.shape, layout)
        view[...] = xp.asarray(array)
        return view

    case = case.but(out=case.dtypes) if which == "hold_out" else case
    trials = [("whole numbers", case.operands(whole_numbers), True)]
    assert check_algorithms(case, device, trials, **{"hold": xp.asarray, which: spread})


def test_pooling_indices_beyond_32_bits(device, xp):
    _require_memory(device, 5 << 30)
    x = xp.empty(2**32 + 2, np.uint8)
    for start in range(0, len(x), 2**30):
        x[start : start + 2] = xp.asarray(np.uint8([1, 2]))
    _, indices = gc.max_pool1d(x, 2, 2**30, return_indices=True, device=device)
    assert indices.tolist() == list(range(1, len(x), 2**30))


@on(GPU)
@pytest.mark.parametrize(
    "case",
    select(
        *("dense_float16", "conv-dense", "conv-depthwise_last", "conv_grad_input-stem"),
        *("conv_grad_weight-depthwise_planes", "max_pool-last", "avg_pool_grad-overlapping"),
    ),
    ids=str,
)
def test_more_than_two_to_the_31_cells(device, xp, case):
    """The last samples hold a small problem. The others are zero, and add nothing to a sum."""
    operands, batch, small = case.operands(whole_numbers), _enlarged(case), case.shape[0]
    cells = batch * (prod(case.shape[1:]) + prod(case.y_shape[1:]))
    xp.get_default_memory_pool().free_all_blocks()
    _require_memory(device, 2 * cells * np.dtype(case.dtypes).itemsize)

    function, arguments, keywords = case.call(operands, hold=xp.asarray)
    for at, argument in enumerate(arguments):
        if isinstance(argument, xp.ndarray) and argument.shape not in (
            case.window,
            case.window[:1],
        ):
            arguments[at] = xp.zeros((batch, *argument.shape[1:]), argument.dtype)
            arguments[at][-small:] = argument
        elif isinstance(argument, tuple) and argument != case.window:
            arguments[at] = (batch, *argument[1:])
    for algorithm in gc.explain(function, *arguments, **keywords).candidates:
        result = function(*arguments, algorithm=algorithm, **keywords)
        tail = on_host(result if case.function == "conv_grad_weight" else result[-small:])
        del result
        Expected(case, operands, exact=True).check([case.planes(tail)])
