"""Where ``method="auto"`` takes the FFT: only where `scipy.signal.choose_conv_method` does.

An FFT's error is relative to the whole array, so it turns tiny probabilities negative. A program
that was right with SciPy must not meet that here, even where the FFT would be quicker.
"""

from functools import lru_cache
from math import log, prod
from typing import Any

from gpuconv._core.problem import Shape
from gpuconv._filters.devices import can_read, on_gpu

from ._operands import Mode, largest

# The figures of SciPy 1.17: seconds for a step of the FFT, for a product, and the FFT's set-up.
_ONE_AXIS = {
    "full": (1.7649070e-9, 2.1414831e-10, 1e-3),
    "valid": (1.89095737e-9, 2.1364985e-10, 1e-3),
    "same": (3.2646654e-9, 2.8478277e-10, 1e-3),
}
_SAME_WITH_LONGER_IN2 = 3.21635404e-9, 1.1773253e-8, 1e-5
_MORE_AXES = {
    "full": (1.99817e-9, 1.66174e-8, 1e-4),
    "valid": (1.85927e-9, 2.11242e-8, 1e-4),
    "same": (2.04735e-9, 1.55367e-8, 1e-4),
}


def takes_fft(first: Any, second: Any, mode: Mode) -> bool:
    """For operands with a float result."""
    if not _fft_is_quicker(first.shape, second.shape, mode):
        return False
    integers = [array for array in (first, second) if array.dtype.kind in "iu"]
    # 16-bit cells reach the limit only under weights of about 1e8, which is not worth a wait.
    if not integers or (integers[0].itemsize <= 2 and (on_gpu(first) or on_gpu(second))):
        return True
    if not (can_read(first) and can_read(second)):
        return False
    peaks = largest(first) // 1 * (largest(second) // 1)  # SciPy truncates each.
    return not peaks * min(first.size, second.size) >= 2**52


@lru_cache(256)
def _fft_is_quicker(first: Shape, second: Shape, mode: Mode) -> bool:
    sizes = list(zip(first, second, strict=True))
    full = prod(a + b - 1 for a, b in sizes)
    shorter = min(prod(first), prod(second))
    step, product, setup = (_ONE_AXIS if len(sizes) == 1 else _MORE_AXES)[mode]
    products = prod(first) * prod(second)
    if mode == "valid":
        products = shorter * prod(abs(a - b) + 1 for a, b in sizes)
    elif mode == "full" and len(sizes) != 1:
        products = shorter * full
    elif mode == "same" and len(sizes) == 1:
        if second > first:
            step, product, setup = _SAME_WITH_LONGER_IN2
        else:
            products -= shorter**2 // 4  # Those that fall beyond the ends.
    return step * 3 * full * log(full) + setup < product * products
