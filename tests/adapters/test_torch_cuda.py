"""`gpuconv.torch` on PyTorch's stream and allocator: on the simulator, and on a real GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpuconv
from tests.simulator import simulated_gpu
from tests.support.tensors import F, ours, tensors, torch, with_gradients


@pytest.fixture
def pytorch(monkeypatch):
    """PyTorch's stream and allocator for the second of two simulated GPUs."""
    with simulated_gpu(devices=2) as gpu:
        cuda = gpu.cupy.cuda
        with cuda.Device(1):
            state = SimpleNamespace(cupy=gpu.cupy, stream=cuda.Stream(), lent=[], full=False)

        def empty(nbytes, dtype, device):
            assert (dtype, device) == (torch.uint8, torch.device("cuda", 1))
            if state.full:
                raise torch.OutOfMemoryError("CUDA out of memory")
            with cuda.using_allocator(None):
                block = gpu.cupy.empty(nbytes, np.uint8)
            state.lent.append(block.data.ptr)
            return SimpleNamespace(data_ptr=lambda: block.data.ptr)

        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.stream)
        yield state


def test_the_core_gets_pytorchs_device_stream_and_memory(pytorch):
    cupy = pytorch.cupy
    with cupy.cuda.Device(1):
        x = cupy.asarray(np.arange(4, dtype="f4"))
    with ours._bridge._as_pytorch_would(torch.device("cuda", 1)):
        assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream()) == (1, pytorch.stream)
        y = gpuconv.max_pool1d(x, 2, algorithm="direct")
        assert y.get().tolist() == [1, 3] and y.data.ptr in pytorch.lent
    assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == (0, 0)


def test_running_out_is_pytorchs_error_and_one_that_the_core_retries_on(pytorch):
    pytorch.full = True
    with (
        pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as raised,
        ours._bridge._as_pytorch_would(torch.device("cuda", 1)),
    ):
        pytorch.cupy.empty(8)
    assert isinstance(raised.value, MemoryError)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_step_with_its_gradients():
    cupy = pytest.importorskip("cupy")
    x, weight = inputs = tensors([(4, 32, 28, 28), (32, 32, 3, 3)], place="cuda")

    def step(module):
        y = module.adaptive_avg_pool2d(module.max_pool2d(module.conv2d(x, weight), 3, 2), 5)
        return y.detach(), *torch.autograd.grad(y.square().sum(), inputs)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)
    pooled = cupy.get_default_memory_pool().total_bytes()
    with torch.cuda.graph(graph):
        actual = step(ours)
    assert cupy.get_default_memory_pool().total_bytes() == pooled
    x.detach().sin_()
    graph.replay()
    torch.testing.assert_close(actual, step(F))


@pytest.mark.gpu
def test_work_goes_on_torchs_stream_and_waits_for_nothing():
    x, weight = (t.detach() for t in tensors([(8, 4, 64, 64), (4, 4, 3, 3)], place="cuda"))
    expected, late, stream = ours.conv2d(x, weight), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        ours.conv2d(late, weight)  # This stream's first allocations may wait.
        torch.cuda._sleep(10**9)
        actual = ours.conv2d(late.copy_(x), weight)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_tensors_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = tensors([(2, 3, 8), (4, 3, 3)], place="cuda:1")
    torch.testing.assert_close(
        with_gradients(ours.conv1d, inputs), with_gradients(F.conv1d, inputs)
    )
