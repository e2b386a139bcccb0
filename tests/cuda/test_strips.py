"""`strip` compiles its strides along x in. Arrays whose rows are not dense must not fool it."""

import numpy as np
import pytest

from gpuconv._cuda import runtime
from tests.support.case import whole_numbers
from tests.support.checking import Expected
from tests.support.devices import on_each_device
from tests.support.matrix import select

CASES = select("conv-depthwise_planes", "avg_pool_grad-planes", "max_pool_grad-planes")


@pytest.mark.parametrize("step", [0, 2, -1])
@on_each_device("case", CASES, quick=lambda case: case is CASES[0], numpy=False)
def test_rows_that_are_broadcast_spaced_or_reversed(device, case, step):
    cupy = runtime.require().cupy

    def hold(array):
        if step == 0:
            return cupy.broadcast_to(cupy.asarray(array[..., :1].copy()), array.shape)
        spaced = np.repeat(array, abs(step), axis=-1)[..., :: np.sign(step)].copy()
        return cupy.asarray(spaced)[..., ::step]

    operands = case.operands(whole_numbers)
    if step == 0:
        operands = {n: np.broadcast_to(a[..., :1], a.shape) for n, a in operands.items()}
    results = case.run(operands, hold=hold, device=device, algorithm="strip")
    Expected(case, operands, exact=True).check(results)
