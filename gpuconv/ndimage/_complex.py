"""A named filter of complex data, from real filters of its two parts."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from gpuconv._core.dtypes import native
from gpuconv._core.overlap import overlaps
from gpuconv._core.partition import box, cube_shape, cut, relative, slices
from gpuconv._core.passes import Filter, FilterStep, Halo, halos
from gpuconv._core.patches import wrapped
from gpuconv._core.problem import Shape

Real = Callable[[Filter, Any], FilterStep]
"""Prepares a real filter for either part of arrays like this one."""

_HOST_CELLS = 1 << 21
"""In a block of a gradient magnitude on the host, with its halo."""


def step(parts: Sequence[Filter], x: Any, real: Real, xp: Any) -> FilterStep:
    """What runs the filters of the real and the imaginary part on arrays like `x`."""
    if not parts[0].magnitude:
        return _each_part(parts, x, real)
    if xp is np and x.size > _HOST_CELLS:
        return _magnitude_in_blocks(parts, x.shape, real)
    return _magnitude(parts, x, real, xp)


def _each_part(parts: Sequence[Filter], x: Any, real: Real) -> FilterStep:
    of_real, of_imag = (real(part, x) for part in parts)

    def run(x: Any, out: Any, fresh: bool) -> None:
        x = x if fresh or not overlaps(x, out) else x.copy()
        of_real(x.real, out.real, True)
        of_imag(x.imag, out.imag, True)

    return run


def _magnitude(parts: Sequence[Filter], x: Any, real: Real, xp: Any) -> FilterStep:
    """As in SciPy, it adds the squares of the complex derivatives, and not of their magnitudes."""
    derivatives = []
    for number in range(len(parts[0].branches)):
        alone = [
            p._replace(branches=(p.branches[number],), signs=(1,), magnitude=False) for p in parts
        ]
        derivatives.append(_each_part(alone, x, real))

    @np.errstate(all="ignore")
    def run(x: Any, out: Any, fresh: bool) -> None:
        total, term = xp.zeros(out.shape, complex), xp.empty(out.shape, native(out.dtype))
        for derivative in derivatives:
            derivative(x, term, True)
            total += term.astype(complex) ** 2
        out[...] = xp.sqrt(total)

    return run


def _magnitude_in_blocks(parts: Sequence[Filter], shape: Shape, real: Real) -> FilterStep:
    along = halos(parts[0].branches, len(shape))

    def held_cells(extents: Shape) -> int:
        middle = (range(halo.cells, halo.cells + n) for halo, n in zip(along, extents, strict=True))
        return prod(map(len, map(Halo.around, along, middle, shape)))

    # Blocks much smaller than their halo would save little, and take long.
    limit = max(_HOST_CELLS, 2 ** len(shape) * held_cells((1,) * len(shape)))
    extents = cube_shape(shape, held_cells, limit, 0)

    def run(x: Any, out: Any, fresh: bool) -> None:
        x = x if fresh or not overlaps(x, out) else x.copy()
        for kept in cut(box(shape), extents):
            held = tuple(map(Halo.around, along, kept, shape))
            cells = wrapped(x, held)
            _magnitude(parts, cells, real, np)(
                cells, result := np.empty_like(cells, out.dtype), True
            )
            out[slices(kept)] = result[slices(relative(kept, held))]

    return run
