"""The index width of ``polyphase.cu``, on tensors too large to simulate."""

import numpy as np
import pytest

from gpuconv._cuda.algorithms import polyphase
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor


@pytest.mark.parametrize(("signals", "index"), [(2, np.int32), (2**20, np.int64)])
def test_indices_hold_a_window_that_starts_far_before_a_strided_signal(signals, index):
    single = np.dtype(np.float32)
    x = Tensor.dense(0, (100, signals), single).transpose(1, 0)
    h, result = Tensor.dense(1, (4001,), single), Tensor.dense(2, (signals, 1), single)
    program = Program(REFERENCE_CARDS["sm_90"])
    polyphase.record(program, x, h, result, up=1, down=200, first=2000, ordered=False)
    assert program.launches[0].kernel["Index"] == index
