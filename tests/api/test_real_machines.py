"""Full, old and busy GPUs, streams, pinned memory, and other libraries' arrays."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv as gc
from gpuconv import ndimage
from gpuconv._cuda import algorithms, runtime
from gpuconv._cuda.runtime.pipeline import LANES
from gpuconv._plan import streaming
from tests.api.test_dispatch import EXPECTED, HEAVY, SMALL, Foreign, small_call
from tests.simulator import SimulatorFault, simulated_gpu
from tests.support.case import real_numbers, whole_numbers
from tests.support.checking import assert_same_bits, check_algorithms
from tests.support.devices import GPU, SIMULATOR, on
from tests.support.matrix import BY_NAME


@pytest.fixture
def gpu():
    with simulated_gpu(devices=2) as gpu:
        yield gpu


@pytest.mark.parametrize("allocator", ["CuPy's", "another"])
def test_with_no_room_for_scratch_the_next_candidate_runs(allocator, monkeypatch):
    rivals = {name: algorithms.ALGORITHMS[name] for name in ("direct", "mma")}
    monkeypatch.setattr(algorithms, "ALGORITHMS", rivals)  # So that the first choice has to pack.
    x, weight = np.ones((2, 64, 24, 24), "f2"), np.ones((64, 64, 3, 3), "f2")
    with simulated_gpu() as gpu:
        cupy, refused = gpu.cupy, []
        operands = cupy.asarray(x), cupy.asarray(weight)
        out = gc.conv(*operands)
        out.fill(0)

        def refuse(size):
            refused.append(size)
            raise MemoryError

        if allocator == "CuPy's":
            gpu.heap.capacity = gpu.heap.used
        with cupy.cuda.using_allocator(refuse if allocator == "another" else None):
            gc.conv(*operands, out=out)
            with pytest.raises(MemoryError):
                gc.conv(*operands, out=out, algorithm="mma")
        assert (out.get() == 64 * 9).all()


def test_borrowed_memory_comes_from_its_lender_and_is_not_kept_for_graphs(gpu):
    lent = []

    def lend(nbytes):
        lent.append(block := gpu.cupy.empty(nbytes, np.uint8))
        return block.data.ptr, block

    with gpu.cupy.cuda.Stream() as stream, runtime.require().borrowing(lend):
        stream.begin_capture()
        address = runtime.require().scratch(1000).ptr
        stream.end_capture()
    assert [block.data.ptr for block in lent] == [address]
    lent.clear()
    assert gpu.heap.used == 0


@pytest.mark.parametrize("trouble", ["old", "busy"])
class TestAnUnusableFirstGpu:
    @pytest.fixture(autouse=True)
    def spoil(self, gpu, trouble):
        if trouble == "busy":
            gpu.busy.add(0)
        else:
            gpu.cards[0] = replace(gpu.card, name="GTX 1080", arch=61)

    def test_it_does_not_shut_out_the_second_or_get_a_context(self, gpu, monkeypatch):
        monkeypatch.setattr(streaming, "PART_BYTES", 1 << 12)
        gpu.cupy.cuda.Device(1).use()
        assert_array_equal(small_call(gpu.cupy.asarray)().get(), EXPECTED)
        assert_array_equal(small_call(np.asarray, device="cuda")(), EXPECTED)
        assert gpu.contexts == {1}

    def test_arrays_on_the_second_run_while_it_is_current(self, gpu):
        with gpu.cupy.cuda.Device(1):
            call = small_call(gpu.cupy.asarray)
        assert_array_equal(call().get(), EXPECTED)

    def test_host_arrays_use_the_cpu_only_while_it_lasts(self, gpu, trouble, monkeypatch):
        message = {"old": "older than sm_70", "busy": "free GPU 0"}[trouble]
        with pytest.warns(RuntimeWarning, match=f"using the CPU.*{message}"):
            gc.conv(*HEAVY)
        with pytest.raises(gc.NoGpuError, match=message):
            small_call(np.asarray, device="cuda")()
        gpu.busy.clear() if trouble == "busy" else gpu.cupy.cuda.Device(1).use()
        streamed = []
        monkeypatch.setattr(streaming, "streamed", lambda *_, **__: streamed.append)
        gc.conv(*HEAVY)
        assert streamed


@on(SIMULATOR, GPU)
def test_a_stream_set_with_use_survives(xp):
    stream = xp.cuda.Stream().use()
    try:
        strided = xp.asarray(np.ones((6, 12), "f4"))[:, ::2]
        assert gc.conv2d(strided, strided[:2, :2], device="cpu").shape == (5, 5)
        with runtime.require().on_stream(xp.cuda.Stream()):
            assert xp.cuda.get_current_stream() != stream
        assert xp.cuda.get_current_stream() == stream
    finally:
        xp.cuda.Stream.null.use()


def test_the_simulator_loses_such_a_stream_as_cupy_14_2_does(gpu):
    gpu.cupy.cuda.Stream().use()
    gpu.cupy.zeros(4)[::2].get()
    assert gpu.cupy.cuda.get_current_stream() == gpu.cupy.cuda.Stream.null


def pinned(xp, values):
    array = np.frombuffer(xp.cuda.alloc_pinned_memory(values.nbytes), values.dtype, values.size)
    array[...] = values
    return array


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("cells", [4, 1 << 19])
def test_a_pinned_operand_may_be_changed_as_soon_as_it_is_uploaded(xp, cells):
    host = pinned(xp, np.ones(cells, "f4"))
    copy = runtime.require().upload(host)
    host[...] = 7
    assert (copy.get() == 1).all()


def test_a_pinned_weight_may_be_changed_when_the_call_returns(gpu):
    weight = pinned(gpu.cupy, np.ones(2, "f4"))
    y = gc.conv1d(gpu.cupy.ones(5, "f4"), weight, algorithm="direct")
    weight[...] = 7
    assert y.tolist() == [2] * 4
    gpu.cupy.empty(2, "f4").set(weight)
    weight[...] = 1
    with pytest.raises(SimulatorFault, match="pinned memory was changed"):
        gpu.cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("foreign", ["x", "out"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: gc.conv1d(x, [2.0], out=out, algorithm="direct"),
        lambda x, out: gc.prepare(gc.conv1d, np.ones(8, "f4"), [2.0], algorithm="direct")(x, out),
    ],
    ids=["core", "prepared"],
)
def test_another_librarys_arrays_are_done_with_when_the_call_returns(gpu, call, foreign):
    x, out = gpu.cupy.ones(8, "f4"), gpu.cupy.zeros(8, "f4")
    call(x, out)
    assert gpu.unfinished, "CuPy's own arrays need no wait"
    call(*((Foreign(x), out) if foreign == "x" else (x, Foreign(out))))
    assert not gpu.unfinished and out.tolist() == [2] * 8


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("function", ["correlate", "correlate1d"])
def test_two_imports_of_one_array_overlap(xp, function):
    values, kernel = np.float32([1, 2, np.nan, 4, 5, 6, 7, 8]), np.float32([1, 0, 1])
    x = xp.asarray(values)
    getattr(ndimage, function)(Foreign(x), kernel, output=Foreign(x))
    assert_array_equal(x.get(), getattr(ndimage, function)(values, kernel))


class TestAReproducibleWeightGradientIsNeverCut:
    CASE = BY_NAME["conv_grad_weight-depthwise_reproducible"]
    OPERANDS = CASE.operands(real_numbers)
    NEEDED = CASE.explain(OPERANDS, device="cpu").problem.nbytes

    def test_it_runs_on_the_gpu_if_it_fits_at_all(self):
        with simulated_gpu(memory=self.NEEDED * 2) as gpu:
            found = self.CASE.run(self.OPERANDS, device="cuda")
            assert gpu.launches
        assert_same_bits(found, self.CASE.run(self.OPERANDS, device="cpu"))

    def test_otherwise_asking_for_the_gpu_is_an_error(self):
        with simulated_gpu(memory=self.NEEDED // 2), pytest.raises(MemoryError):
            self.CASE.run(self.OPERANDS, device="cuda")


@pytest.mark.parametrize(
    "case",
    [SMALL, BY_NAME["conv_grad_weight-depthwise_planes"], BY_NAME["max_pool-overlapping"]],
    ids=str,
)
def test_host_arrays_stream_through_several_lanes_in_bounded_memory(gpu, case, monkeypatch):
    case = case.but(shape=(8 * case.shape[0], *case.shape[1:]))
    operands = case.operands(whole_numbers)
    needed = case.explain(operands, device="cpu").problem.nbytes
    monkeypatch.setattr(streaming, "PART_BYTES", needed // 16)
    assert check_algorithms(case, "cuda", [("in parts", operands, True)], ["direct"])
    assert 1 < len({launch.stream for launch in gpu.launches}) <= LANES
    assert gpu.heap.peak < needed and not gpu.unfinished
