"""What `gpuconv._cuda` relies on CuPy and CUDA to do. The simulator's stand-in must agree."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuconv._cuda import runtime
from tests.simulator.gpu import SourceKernel
from tests.support.devices import GPU, SIMULATOR, on
from tests.support.processes import run_python

on_both = on(SIMULATOR, GPU)


@pytest.fixture
def gpu(device):
    return runtime.require()


def launch(gpu, parameters, body, *arguments, blocks=1, shared=0, contract=True):
    """Run one thread a block, built and loaded as the shipped kernels are."""
    source = f"""
        #include "config.cuh"
        struct Words {{ int x, y, z; }};
        extern "C" __global__ void __launch_bounds__(1) test_kernel({parameters}) {{{body}}}
    """
    constants = ("THREADS", 1), ("SHARED_BYTES", shared)
    kernel = SourceKernel("test", constants, f"sm_{gpu.card().arch}", contract, source)
    gpu.function(kernel)((blocks,), (1,), arguments, shared_mem=shared)


@on_both
def test_an_int_travels_as_a_pointer_and_a_record_as_its_bytes(gpu, xp):
    out = xp.zeros(4, np.int32)
    record = np.uint32([5, 6, 7]).view([("words", np.uint32, (3,))])
    launch(
        gpu,
        "int* out, const int* absent, Words words",
        "out[0] = words.x; out[1] = words.y; out[2] = words.z; out[3] = absent == nullptr;",
        *(out.data.ptr, 0, record),
    )
    assert out.tolist() == [5, 6, 7, 1]


@on_both
def test_subnormals_are_not_flushed(gpu, xp):
    cells = xp.asarray(np.float32([2.0**-140, 0.5, 0]))
    launch(gpu, "float* a", "a[2] = a[0] > 0; a[0] *= a[1];", cells)
    assert_array_equal(cells.get(), np.float32([2.0**-141, 0.5, 1]))


@on_both
def test_products_round_separately_without_contraction(gpu, xp):
    cells = xp.asarray(np.float32([1 + 2.0**-12, -1]))
    launch(gpu, "float* a", "a[0] = a[0] * a[0] + a[1];", cells, contract=False)
    assert cells.get()[0] == 2.0**-11


@on_both
def test_a_block_may_have_all_the_shared_memory_that_the_card_reports(gpu, xp):
    out, shared = xp.zeros(1, np.int32), gpu.card().shared_per_block
    launch(gpu, "int* out", "*out = 1;", out, shared=shared)
    assert out.tolist() == [1] and shared >= 64 << 10


@on_both
def test_a_grid_may_be_longer_than_65535(gpu, xp):
    out = xp.zeros(70_000, np.int32)
    launch(gpu, "int* out", "out[blockIdx.x] = blockIdx.x;", out, blocks=len(out))
    assert_array_equal(out.get(), np.arange(len(out)))


@on_both
def test_the_card_is_read_in_the_right_units(gpu):
    card = gpu.card()
    assert card.arch >= 70 and card.threads_per_multiprocessor in (1024, 1536, 2048)
    assert 2e8 < card.clock < 5e9 and 2e10 < card.bandwidth < 5e13
    assert card.shared_per_block <= card.shared_per_multiprocessor < 1 << 20


@on_both
def test_fresh_memory_is_aligned(gpu, xp):
    arrays = [xp.empty(size, np.uint8) for size in (1, 3, 513, 100_001)]
    assert [array.data.ptr % 256 for array in arrays] == [0] * 4
    assert gpu.scratch(7).ptr % 256 == 0


@on_both
def test_a_view_points_at_its_first_cell(gpu, xp):
    array = xp.asarray(np.arange(12, dtype=np.float32))
    view = array[9:0:-2]
    assert (view.data.ptr - array.data.ptr, view.strides) == (36, (-8,))
    rebuilt = xp.ndarray(view.shape, view.dtype, array.data + 36, view.strides)
    assert rebuilt.tolist() == [9, 7, 5, 3, 1]
    clone = gpu.clone(view, range(-32, 4))
    array.fill(0)
    assert (clone.tolist(), clone.data.ptr % 16) == ([9, 7, 5, 3, 1], 4)


@on_both
@pytest.mark.parametrize("dtype", [bool, ">i2", np.float16, ml_dtypes.bfloat16, np.complex128])
def test_transfers_keep_values_and_memory_order(gpu, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype).transpose(1, 2, 0)
    copy = gpu.upload(array)
    assert copy.strides == gpu.download(copy).strides == array.strides
    assert_array_equal(gpu.download(copy), array)
    for out in (np.empty(array.shape, dtype), np.empty_like(array), np.empty_like(array)[::-1]):
        assert_array_equal(gpu.download(copy, out), array)


@on_both
def test_running_out_of_memory_is_an_error_to_recover_from(gpu, xp):
    with pytest.raises(MemoryError):
        xp.empty(gpu.free_bytes() * 4, np.uint8)
    assert xp.zeros(2, np.uint8).tolist() == [0, 0]


@on_both
def test_a_capture_is_seen_and_may_allocate(gpu, xp):
    assert not gpu.capturing()
    with xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            seen, first, second = gpu.capturing(), gpu.scratch(999).ptr, gpu.scratch(999).ptr
        finally:
            stream.end_capture()
        assert seen and not gpu.capturing()
    assert first != second, "a graph's scratch went back to the pool"


@pytest.mark.gpu
def test_hidden_devices_count_as_no_gpu_and_not_as_a_broken_one():
    run_python(
        """
        import pytest, gpuconv
        with pytest.raises(gpuconv.NoGpuError, match="CUDA_VISIBLE_DEVICES") as raised:
            gpuconv.conv1d([1.0], [1.0], device="cuda")
        assert not raised.value.broken
        """,
        CUDA_VISIBLE_DEVICES="",
    )
