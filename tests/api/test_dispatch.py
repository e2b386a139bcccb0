"""Which device runs a call, where its result lives, and what happens without a usable GPU."""

import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv as gc
from gpuconv._api import dispatch
from gpuconv._cuda import runtime, selfcheck
from gpuconv._cuda.runtime import compiler
from tests.simulator import replacing, simulated_gpu
from tests.support.case import on_host, real_numbers, whole_numbers
from tests.support.checking import assert_same_bits, check_algorithms, check_case
from tests.support.devices import GPU, SIMULATOR, on
from tests.support.matrix import BY_NAME, select

SMALL = BY_NAME["conv-depthwise_planes"]
OPERANDS = SMALL.operands(whole_numbers)
(EXPECTED,) = SMALL.reference(OPERANDS)
TINY = np.ones((1, 4), np.float32), np.ones((1, 1, 2), np.float32)
HEAVY = np.ones((4, 128, 32, 32), np.float32), np.ones((128, 128, 3, 3), np.float32)
"""Work that repays the copies to any GPU."""


@pytest.fixture
def gpu():
    with simulated_gpu(devices=2) as gpu:
        yield gpu


def small_call(hold, **common):
    function, arguments, keywords = SMALL.call(OPERANDS, hold, **common)
    return lambda **more: function(*arguments, **keywords, **more)


class Foreign:
    """Another library's array, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class TestChoiceOfDevice:
    def test_host_arrays_go_to_the_gpu_when_the_work_repays_it(self, gpu):
        assert gc.explain(gc.conv, *TINY).device == "cpu"
        assert gc.explain(gc.conv, *HEAVY).device == "cuda"
        assert not gpu.launches and not gpu.uploads

    def test_gpu_arrays_stay_there_however_small(self, gpu):
        assert gc.explain(gc.conv, *map(gpu.cupy.asarray, TINY)).device == "cuda"

    def test_the_argument_forces_the_choice(self, gpu):
        assert gc.explain(gc.conv, *TINY, device="cuda").device == "cuda"
        assert gc.explain(gc.conv, *HEAVY, device="cpu").device == "cpu"

    def test_the_variable_sets_what_auto_means_from_call_to_call(self, gpu, monkeypatch):
        call = small_call(np.asarray)
        for name, keywords, on_gpu in [
            ("cpu", {}, False),
            ("cuda", {}, True),
            ("cpu", {}, False),
            ("cuda", {"device": "cpu"}, False),
            ("cpu", {"device": "cuda"}, True),
        ]:
            monkeypatch.setenv("GPUCONV_DEVICE", name)
            gpu.launches.clear()
            assert_array_equal(call(**keywords), EXPECTED)
            assert bool(gpu.launches) == on_gpu

    def test_a_named_algorithm_goes_to_the_device_that_has_it(self, gpu):
        assert gc.explain(gc.conv, *TINY, algorithm="tile").device == "cuda"


@on(SIMULATOR, GPU)
class TestWhereResultsLive:
    @pytest.mark.parametrize("forced", ["auto", "cpu", "cuda"])
    @pytest.mark.parametrize("x_on_gpu", [False, True])
    @pytest.mark.parametrize("weight_on_gpu", [False, True])
    def test_the_result_follows_x(self, xp, forced, x_on_gpu, weight_on_gpu):
        function, (x, weight, bias), keywords = SMALL.call(OPERANDS, device=forced)
        x = xp.asarray(x) if x_on_gpu else x
        weight = xp.asarray(weight) if weight_on_gpu else weight
        for _ in range(2):
            result = function(x, weight, bias.tolist(), **keywords)
            assert type(result) is type(x)
            assert_array_equal(on_host(result), EXPECTED)

    @pytest.mark.parametrize("x_on_gpu", [False, True])
    def test_out_may_be_on_the_other_side(self, xp, x_on_gpu):
        near, far = (xp, np) if x_on_gpu else (np, xp)
        out = far.empty(EXPECTED.shape, np.float32)
        assert small_call(near.asarray)(out=out) is out
        assert_array_equal(on_host(out), EXPECTED)

    def test_dlpack_arrays_are_used_in_place(self, xp):
        call = small_call(lambda array: Foreign(xp.asarray(array)))
        assert isinstance(call(), xp.ndarray)
        memory = xp.empty(EXPECTED.shape, np.float32)
        out = Foreign(memory)
        assert call(out=out) is out
        assert_array_equal(memory.get(), EXPECTED)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case.quick else pytest.mark.slow, id=str(case))
        for case in select("dense", "conv_grad_input-complex64", "overlapping", "conv-filter_fast")
    ],
)
def test_no_transfer_or_synchronisation_after_first_use(gpu, case):
    function, arguments, keywords = case.call(case.operands(whole_numbers), gpu.cupy.asarray)
    for algorithm in gc.explain(function, *arguments, **keywords).candidates:
        function(*arguments, algorithm=algorithm, **keywords)
        before = gpu.uploads, gpu.downloads, gpu.synchronisations, gpu.heap.used
        function(*arguments, algorithm=algorithm, **keywords)
        assert (gpu.uploads, gpu.downloads, gpu.synchronisations, gpu.heap.used) == before


def test_kernels_run_on_the_current_stream(gpu):
    call = small_call(gpu.cupy.asarray)
    for stream in (gpu.cupy.cuda.Stream(), gpu.cupy.cuda.Stream.null, gpu.cupy.cuda.Stream()):
        gpu.launches.clear()
        with stream:
            call()
        assert {launch.stream for launch in gpu.launches} == {stream}


@on(GPU)
def test_work_is_ordered_on_a_non_blocking_stream(xp):
    """On any other stream, the convolution would read `x` before the sums are in it."""
    x, weight = xp.zeros(1 << 26, np.float32), xp.ones(2, np.float32)
    gc.conv1d(x, weight)
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True):
        for _ in range(100):
            x += 1
        assert bool((gc.conv1d(x, weight) == 200).all())


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("case", select("conv-dense", "conv_grad_weight-dense"), ids=str)
def test_a_call_can_be_captured_and_replayed_on_new_data(xp, case, warm):
    dispatch.forget()
    operands = case.operands(whole_numbers, seed=1)
    function, arguments, keywords = case.call(case.operands(whole_numbers), xp.asarray)
    fresh = case.call(operands, xp.asarray)[1][: len(operands)]
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        if warm:
            function(*arguments, **keywords)
        stream.begin_capture()
        try:
            result = function(*arguments, **keywords)
        finally:
            graph = stream.end_capture()
        for argument, values in zip(arguments, fresh, strict=False):
            argument[...] = values
        graph.launch()
        assert_array_equal(result.get(), case.reference(operands)[0])


class TestTwoGpus:
    def test_arrays_run_on_their_own_device(self, gpu):
        for index in (1, 0, 1):
            with gpu.cupy.cuda.Device(index):
                call = small_call(gpu.cupy.asarray)
            with gpu.cupy.cuda.Device(1 - index):
                result = call()
                assert gpu.cupy.cuda.Device().id == 1 - index
            assert result.device.id == gpu.launches[-1].device == index
            assert_array_equal(result.get(), EXPECTED)

    def test_host_operands_join_the_device_of_the_others(self, gpu):
        function, (x, weight, bias), keywords = SMALL.call(OPERANDS)
        with gpu.cupy.cuda.Device(1):
            x = gpu.cupy.asarray(x)
        assert function(x, weight, bias, **keywords).device.id == 1

    def test_host_arrays_use_the_current_device(self, gpu):
        call = small_call(np.asarray, device="cuda")
        for index in (0, 1):
            with gpu.cupy.cuda.Device(index):
                assert_array_equal(call(), EXPECTED)
            assert gpu.launches[-1].device == index

    def test_arrays_on_both_are_refused(self, gpu):
        x = gpu.cupy.asarray(TINY[0])
        with gpu.cupy.cuda.Device(1):
            weight = gpu.cupy.asarray(TINY[1])
        with pytest.raises(ValueError, match=r"GPUs \[0, 1\].*one GPU"):
            gc.conv(x, weight)


class TestLittleGpuMemory:
    @pytest.mark.parametrize(
        "case",
        [
            pytest.param(case, marks=() if case.name == "depthwise_tiles" else pytest.mark.slow)
            for case in select(
                *("depthwise_tiles", "dense_long_sum", "filter_reflect", "overlapping"),
                *("depthwise_strided", "upsample", "conv-filter_1d"),
            )
        ],
        ids=str,
    )
    def test_host_arrays_larger_than_it(self, case):
        operands = case.operands(whole_numbers)
        needed = case.explain(operands, device="cpu").problem.nbytes
        with simulated_gpu():  # Tensor cores have their check while there is room for it.
            plan = case.explain(operands, device="cuda")
            assert selfcheck.verdict(runtime.require(), plan.algorithm, plan.problem, run=True)
        with simulated_gpu(memory=needed * 2 // 3) as gpu:
            only = [plan.algorithm]
            check_algorithms(case, "cuda", [("in parts", operands, True)], only)
            assert gpu.downloads > 1

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "case",
        select("conv-depthwise_reproducible", "conv_grad_input-depthwise_reproducible"),
        ids=str,
    )
    def test_parts_do_not_change_reproducible_bits(self, case):
        operands = case.operands(real_numbers)
        with simulated_gpu(memory=40_000) as gpu:
            assert_same_bits(case.run(operands, device="cuda"), case.run(operands, device="cpu"))
            assert gpu.downloads > 1

    def test_memory_that_is_taken_after_it_was_counted(self, monkeypatch):
        with simulated_gpu(memory=16_000) as gpu:
            monkeypatch.setattr(gpu.cupy.cuda.runtime, "memGetInfo", lambda: (1 << 30, 1 << 30))
            assert check_case(SMALL, "cuda", only=["direct"])

    def test_a_full_gpu_leaves_an_automatic_call_to_the_cpu(self, recwarn):
        with simulated_gpu(memory=0):
            assert (gc.conv(*HEAVY) == 128 * 9).all()
        assert len(recwarn) <= 1

    def test_gpu_arrays_raise_and_the_next_call_works(self):
        with simulated_gpu(memory=100_000) as gpu:
            call = small_call(gpu.cupy.asarray)
            ballast = gpu.cupy.empty(80_000, np.uint8)
            with pytest.raises(gpu.cupy.cuda.memory.OutOfMemoryError):
                call()
            del ballast
            assert_array_equal(call().get(), EXPECTED)


def _raising(error):
    def function(*_, **__):
        raise error

    return function


def no_cupy(gpu, patch, folder):
    patch.setitem(sys.modules, "cupy", None)


def no_driver(gpu, patch, folder):
    patch.setattr(gpu.cupy.cuda.runtime, "driverGetVersion", lambda: 0)


def no_device(gpu, patch, folder):
    error = gpu.cupy.cuda.runtime.CUDARuntimeError(100)
    patch.setattr(gpu.cupy.cuda.runtime, "getDeviceCount", _raising(error))


def old_driver(gpu, patch, folder):
    error = gpu.cupy.cuda.runtime.CUDARuntimeError(35)
    patch.setattr(gpu.cupy.cuda.runtime, "getDeviceCount", _raising(error))


def cupy_raises_on_import(gpu, patch, folder):
    (folder / "cupy.py").write_text("raise OSError('no room for a cache')")
    patch.syspath_prepend(folder)
    patch.delitem(sys.modules, "cupy")


def no_nvrtc(gpu, patch, folder):
    patch.setattr(compiler, "architectures", _raising(ImportError("no libnvrtc")))


def card_unknown_to_nvrtc(gpu, patch, folder):
    patch.setattr(compiler, "architectures", lambda: [75, 80])


@pytest.mark.parametrize(
    ("trouble", "message", "warnings_expected"),
    [
        (no_cupy, "CuPy is not installed.*cuda13", 0),
        (no_driver, "no NVIDIA driver.*install", 0),
        (no_device, "no GPU.*CUDA_VISIBLE_DEVICES", 0),
        (old_driver, "35.*update the NVIDIA driver", 1),
        (cupy_raises_on_import, "no room for a cache.*cuda13", 1),
        (no_nvrtc, "no libnvrtc.*cuda13", 1),
        (card_unknown_to_nvrtc, "cannot compile for.*sm_90.*cuda1", 1),
    ],
)
def test_without_a_usable_gpu(gpu, tmp_path, trouble, message, warnings_expected):
    with pytest.MonkeyPatch.context() as patch:
        trouble(gpu, patch, tmp_path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for padding in (0, 1):
                assert gc.conv(*HEAVY, padding=padding).max() == 128 * 9
        assert len(caught) == warnings_expected and not gpu.launches
        with pytest.raises(gc.NoGpuError, match=message) as raised:
            gc.conv(*TINY, device="cuda")
        cause = str(raised.value).partition(": ")[2]
        assert all(cause in str(warning.message) for warning in caught)


def test_a_kernel_that_does_not_compile_raises():
    broken = replacing("types.cuh", "#pragma once", "#error broken")
    with simulated_gpu(mutate=broken), pytest.raises(compiler.CompileError, match="broken"):
        gc.conv(*HEAVY)


def test_a_kernel_that_does_not_launch_raises(gpu, monkeypatch):
    monkeypatch.setattr(gpu.cupy.RawKernel, "__call__", _raising(RuntimeError("refused")))
    with pytest.raises(RuntimeError, match="refused"):
        small_call(gpu.cupy.asarray)()
