"""The ways in which `upfirdn` extends a signal, along the last axis of NumPy and CuPy arrays."""

from typing import Any, Literal

import numpy as np

from gpuconv._core.dtypes import Array, DType, real_dtype
from gpuconv._core.geometry import PaddingMode, as_slice, sources
from gpuconv._core.partition import inside
from gpuconv._filters.devices import beside, module_of

Extension = Literal[
    "constant",
    "edge",
    "wrap",
    "symmetric",
    "reflect",
    "antisymmetric",
    "antireflect",
    "smooth",
    "line",
]

_COPIES: dict[str, PaddingMode] = {
    "edge": "replicate",
    "wrap": "circular",
    "symmetric": "symmetric",
    "reflect": "reflect",
    "antisymmetric": "symmetric",
    "antireflect": "reflect",
    "smooth": "replicate",
    "line": "replicate",
}
"""The padding mode that finds the cell from which each extension is computed."""


def extended(
    x: Any, positions: range, dtype: DType, mode: Extension = "constant", cval: complex = 0
) -> Any:
    """A new array of the values at consecutive positions, which may lie beyond either end."""
    size, result = x.shape[-1], module_of(x).empty((*x.shape[:-1], len(positions)), dtype)
    real = inside(positions, size)
    result[..., as_slice(real)] = x[..., as_slice(positions[as_slice(real)])]
    # Every mode looks the same in a mirror, so what is before `x` is what is after its reverse.
    if before := positions[: real.start]:
        mirrored = range(size - 1 - before[-1], size - before[0])
        result[..., : real.start][..., ::-1] = _after(x[..., ::-1], mirrored, dtype, mode, cval)
    if after := positions[real.stop :]:
        result[..., real.stop :] = _after(x, after, dtype, mode, cval)
    return result


def _after(x: Any, positions: range, dtype: DType, mode: Extension, cval: complex) -> Any:
    """The values at positions beyond the last cell."""
    if mode == "constant":
        return cval
    xp, size = module_of(x), x.shape[-1]
    cells = x[..., beside(sources(positions, size, _COPIES[mode]), x)].astype(dtype)
    distance = np.arange(positions.start, positions.stop) - (size - 1)

    def factors(values: Array) -> Any:
        return beside(values.astype(real_dtype(dtype)), x)

    if mode == "antisymmetric":
        return cells * factors(np.where((distance - 1) // size % 2, 1, -1))
    if size == 1 or mode not in ("antireflect", "smooth", "line"):
        return cells
    first, previous, last = (x[..., at : at + 1].astype(dtype) for at in (0, size - 2, size - 1))
    if mode != "antireflect":
        slope = last - previous if mode == "smooth" else (last - first) / (size - 1)
        return last + slope * factors(distance)
    # Each copy is the one before it, turned about their common end, so two copies rise by twice
    # the signal's own rise. The first does not depend on the far end, which may be NaN.
    copy = (distance - 1) // (size - 1)
    rise = xp.where(beside(copy > 0, x), (last - first) * factors((copy + 1) // 2 * 2), 0)
    return rise + xp.where(beside(copy % 2 == 0, x), 2 * last - cells, cells)
