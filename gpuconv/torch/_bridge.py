"""Running a core function on tensors: in their own memory, on PyTorch's stream and allocator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from gpuconv._core import overlap
from gpuconv._cuda import runtime


def _array(value: Any) -> Any:
    """A tensor as a NumPy or CuPy view of its memory. Other values pass through."""
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach().resolve_conj().resolve_neg()
    if tensor.is_cuda:
        # A bare capsule orders no streams, and need not: `fill` has put CuPy on torch's.
        return runtime.require().cupy.from_dlpack(to_dlpack(tensor))
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes  # NumPy has no bfloat16 of its own.

        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


class _OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """PyTorch's error. As a `MemoryError` it first makes the core try a leaner algorithm."""


def _allocate(device: torch.device, nbytes: int) -> tuple[int, Tensor]:
    try:
        block = torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise _OutOfMemoryError(*error.args) from None
    return block.data_ptr(), block


@contextmanager
def _as_pytorch_would(device: torch.device) -> Iterator[None]:
    """Put CuPy on a tensor's GPU, and on PyTorch's current stream and allocator there."""
    gpu = runtime.require()
    with gpu.on_device(device.index):
        stream = gpu.cupy.cuda.Stream.from_external(torch.cuda.current_stream(device))
        with gpu.on_stream(stream), gpu.borrowing(partial(_allocate, device)):
            yield


def fill(function: Callable[..., Any], operands: Sequence[Any], result: Any) -> None:
    """Run a core function into a new tensor, or into a pair of maxima and indices."""
    out, indices = result if isinstance(result, tuple) else (result, None)
    with _as_pytorch_would(out.device) if out.is_cuda else nullcontext():
        target = _array(out) if out.is_cuda else overlap.private(_array(out))
        found = function(*map(_array, operands), out=target, device=out.device.type)
        if indices is not None:
            _array(indices)[...] = found[1]
