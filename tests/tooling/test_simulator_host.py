"""The simulator's host side: launches, the stand-in for CuPy, and how it hooks into gpuconv."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gpuconv
from gpuconv._core import disk
from gpuconv._cuda import runtime
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime import compiler
from tests.simulator import SimulatorFault, replacing, simulated_gpu, toolchain
from tests.simulator.snippets import kernel

DOUBLE = kernel("y[t] = 2 * x[t];")
X = np.arange(32, dtype=np.float32)


def fault(kind):
    return pytest.raises(SimulatorFault, match=f"^{kind}: ")


@pytest.fixture
def gpu():
    with simulated_gpu(devices=2) as gpu:
        yield gpu


@pytest.fixture
def cupy(gpu):
    return gpu.cupy


def operands(cupy):
    return cupy.asarray(X), cupy.empty(32, np.float32)


# ---- Launches.


@pytest.mark.parametrize(("blocks", "threads"), [(0, 32), (2**31, 32), (1, 0), (1, 33)])
def test_grid_and_launch_bounds(gpu, blocks, threads):
    function = gpu.compile(DOUBLE, THREADS=32)
    with fault("launch limit"):
        function((blocks,), (threads,), operands(gpu.cupy))
    function((1,), (32,), operands(gpu.cupy))


def test_no_block_exceeds_1024_threads(gpu):
    function = gpu.compile(kernel("", ""), THREADS=2048)
    with fault("launch limit"):
        function((1,), (1025,), ())
    function((1,), (1024,), ())


@pytest.mark.parametrize(
    ("arch", "kibibytes"), [("sm_75", 64), ("sm_80", 163), ("sm_90", 227), ("sm_120", 99)]
)
def test_shared_memory_ceiling(arch, kibibytes):
    source = kernel("if (!t) shared_memory<char[BYTES]>()[BYTES - 1] = 0;", "")
    with simulated_gpu(arch) as gpu:
        gpu.run(source, shared_bytes=kibibytes << 10, BYTES=kibibytes << 10)
        with fault("launch limit"):
            gpu.run(source, shared_bytes=(kibibytes << 10) + 1, BYTES=kibibytes << 10)


def test_large_shared_memory_is_enabled_on_each_device(gpu):
    function = gpu.compile(kernel("", ""), THREADS=32)
    function((1,), (32,), (), shared_mem=48 << 10)
    function.max_dynamic_shared_size_bytes = 49 << 10
    function((1,), (32,), (), shared_mem=49 << 10)
    with gpu.cupy.cuda.Device(1), fault("launch limit"):
        function((1,), (32,), (), shared_mem=49 << 10)


def test_argument_sizes(gpu):
    prelude = "struct Params { char a; int b; };"
    parameters = "int n, float* y, const __grid_constant__ Params p"
    function = gpu.compile(kernel("*y = n + p.a + p.b;", parameters, prelude), THREADS=1)
    fields = [("a", np.int8), ("b", np.int32)]
    aligned, packed = (np.array([(2, 4)], np.dtype(fields, align=align)) for align in (True, False))
    y, one = gpu.cupy.empty(1, np.float32), np.int32(1)
    for wrong in (1, y, aligned), (one, y, packed), (one, y):
        with fault("arguments"):
            function((1,), (1,), wrong)
    with pytest.raises(TypeError, match="by value"):
        function((1,), (1,), (one, X, aligned))
    function((1,), (1,), (one, y.data.ptr, aligned))
    assert y.item() == 7


def test_kernel_for_another_architecture(gpu):
    with fault("wrong architecture"):
        gpu.compile(DOUBLE, target="sm_80", THREADS=32)


def test_pointers_of_another_device(gpu):
    with gpu.cupy.cuda.Device(1):
        x, y = operands(gpu.cupy)
        gpu.run(DOUBLE, x, y)
    assert (y.device.id, gpu.launches[0].device) == (1, 1)
    with fault("wrong device"):
        gpu.run(DOUBLE, x, y)
    with fault("wrong device"):
        x + y


def test_host_and_freed_pointers(gpu):
    x, y = operands(gpu.cupy)
    freed = x.data.ptr
    del x
    for pointer in X.ctypes.data, freed:
        with fault("out of bounds"):
            gpu.run(DOUBLE, pointer, y)


def test_launches_from_several_threads(gpu):
    def work(scale):
        with gpu.cupy.cuda.Device(scale % 2), gpu.cupy.cuda.Stream() as stream:
            x, y = operands(gpu.cupy)
            gpu.run(DOUBLE, x * scale, y)
            np.testing.assert_array_equal(y.get(), 2 * scale * X)
            return scale % 2, stream

    with ThreadPoolExecutor(4) as pool:
        places = set(pool.map(work, range(16)))
    assert {(launch.device, launch.stream) for launch in gpu.launches} == places


def test_graph_replays_launches_and_array_operations(gpu, cupy):
    x, y = operands(cupy)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        assert cupy.cuda.get_current_stream().is_capturing()
        gpu.run(DOUBLE, x, y)
        z = (y + 1).astype(np.float64)
        graph = stream.end_capture()
    assert not gpu.launches
    with fault("unwritten output"):
        z.get()
    x.set(-X)
    graph.launch()
    np.testing.assert_array_equal(z.get(), 1 - 2 * X)


@pytest.mark.parametrize(
    "wait",
    [
        lambda cupy, x: x.get(),
        lambda cupy, x: x.set(X),
        lambda cupy, x: bool(x[0]),
        lambda cupy, x: cupy.cuda.get_current_stream().synchronize(),
    ],
)
def test_nothing_may_wait_during_capture(cupy, wait):
    x = cupy.asarray(X)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with fault("capture"):
            wait(cupy, x)
        stream.end_capture()
        wait(cupy, x)


# ---- Arrays.


def test_the_host_cannot_read_device_memory(cupy):
    x = cupy.asarray(X)
    for misuse in (
        np.asarray,
        np.array,
        X.__add__,
        lambda x: x + X,
        lambda x: np.concatenate([x, X]),
    ):
        with pytest.raises(TypeError):
            misuse(x)
    with pytest.raises(TypeError):
        X.copy()[:] = x


def test_only_reading_a_value_synchronises(gpu, cupy):
    x = cupy.asarray(X)
    peak = np.abs(cupy.fft.rfft(x[::-1] * 2)).max()
    assert (gpu.uploads, gpu.synchronisations) == (1, 0)
    assert float(peak) == pytest.approx(2 * X.sum())
    assert peak > 0
    assert (gpu.downloads, gpu.synchronisations) == (2, 2)


@pytest.mark.parametrize(
    "operation",
    [
        lambda xp, x: x.T[1:, ::-2],
        lambda xp, x: x[1, 2],
        lambda xp, x: x[[2, 0]],
        lambda xp, x: x[x > 5],
        lambda xp, x: x.T.reshape(2, -1),
        lambda xp, x: x.T.astype(bfloat16).astype(np.float64),
        lambda xp, x: (x * 1j).imag,
        lambda xp, x: x[:0].copy(),
        lambda xp, x: x @ x.T - x.sum(axis=1, keepdims=True),
        lambda xp, x: xp.multiply(x, x, out=xp.empty_like(x)),
        lambda xp, x: xp.pad(x, 1) + xp.ones(10, np.float32),
        lambda xp, x: xp.fft.irfftn(xp.fft.rfftn(x, axes=(0, 1)), axes=(0, 1)),
        lambda xp, x: xp.linalg.norm(x),
        lambda xp, x: xp.broadcast_to(x[0], (2, 8)),
        lambda xp, x: xp.split(x, 2)[1],
        lambda xp, x: xp.random.default_rng(0).random(3),
    ],
)
def test_operations_are_numpys(cupy, operation):
    host = X.reshape(4, 8)
    result, expected = operation(cupy, cupy.asarray(host)), np.asarray(operation(np, host))
    assert isinstance(result, cupy.ndarray)
    assert result.strides == expected.strides or not result.size
    np.testing.assert_array_equal(result.get(), expected, strict=True)


def test_views_share_memory_and_keep_it_alive(cupy):
    x = cupy.asarray(X)
    view = cupy.ndarray((2, 3), np.float32, memptr=x.data + 40, strides=(-32, 4))
    view += 100
    assert view.data.ptr == x[10:].data.ptr
    assert x[10].item() == 110
    del x
    assert view.tolist() == [[110, 111, 112], [102, 103, 104]]
    with pytest.raises(ValueError, match="strides"):
        cupy.ndarray((3, 3), np.float32, memptr=view.data, strides=(-32, 4))


def test_copies_pass_on_which_cells_are_written(cupy):
    x = cupy.empty((2, 3), np.complex64)
    x[0] = 1
    x[1].real = 2
    raw = cupy.empty_like(x)
    raw.data.copy_from_device_async(x.data, x.nbytes)
    for copy in x.copy(), x.astype(np.complex128), raw:
        assert copy[0].tolist() == [1, 1, 1]
        with pytest.raises(SimulatorFault, match=r"3 cells were never written, first \(1, 0\)"):
            copy.get()
    with fault("unwritten read"):
        x * 0
    with fault("out of bounds"):
        raw.data.copy_from_device_async(x.data + 1, x.nbytes)


def test_memory_runs_out_and_comes_back():
    with simulated_gpu(memory=4096) as gpu:
        view = gpu.cupy.empty(3000, np.uint8)[5:]
        assert gpu.cupy.cuda.runtime.memGetInfo() == (1024, 4096)
        with pytest.raises(gpu.cupy.cuda.memory.OutOfMemoryError):
            gpu.cupy.empty(1025, np.uint8)
        del view
        gpu.cupy.empty(4096, np.uint8)


def test_dlpack(cupy):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = cupy.asarray(X)[::2]
    imported = cupy.from_dlpack(Foreign(x))
    assert (imported.data.ptr, imported.strides) == (x.data.ptr, x.strides)
    with pytest.raises(BufferError):
        cupy.from_dlpack(Foreign(X))


# ---- In gpuconv.


def test_everything_is_put_back():
    def state():
        return sys.modules.get("cupy"), compiler.build, os.environ.get("GPUCONV_CACHE_DIR")

    before, users_cache = state(), disk.cache_root()
    with simulated_gpu() as gpu:
        assert runtime.require().cupy is gpu.cupy is sys.modules["cupy"]
        assert disk.cache_root() != users_cache
    assert state() == before


@pytest.mark.parametrize("arch", REFERENCE_CARDS)
def test_the_runtime_sees_the_reference_card(arch):
    with simulated_gpu(arch):
        card = vars(runtime.require().card())
    assert card == pytest.approx(vars(REFERENCE_CARDS[arch]) | {"name": card["name"]})


def test_ptx_header_has_the_shipped_functions():
    def functions(text):
        return set(re.findall(r"^(?![/#])\S[^(\n]*?(\w+)\(", text, re.MULTILINE))

    shipped = functions((compiler.SOURCES / "ptx.cuh").read_text())
    assert {"shared_memory", "wgmma_wait", "load_vector"} <= shipped
    assert functions((toolchain.HERE / "device" / "ptx.cuh").read_text()) == shipped


def test_mutation_of_a_shipped_kernel():
    def convolve():
        return gpuconv.conv1d(X, np.ones(2, np.float32), device="cuda", algorithm="direct")

    with simulated_gpu() as gpu:
        np.testing.assert_array_equal(convolve(), X[:-1] + X[1:])
    assert [launch.kernel.name for launch in gpu.launches] == ["direct"]
    with simulated_gpu(mutate=replacing("direct.cu", "blockIdx.z", "")), pytest.raises(LookupError):
        convolve()
    mutation = replacing("direct.cu", "Params p) {", "Params p) { if (threadIdx.x == 3) return;")
    with simulated_gpu(mutate=mutation), fault("unwritten output"):
        convolve()
