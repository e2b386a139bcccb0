"""Small real kernels on host arrays, for which the general correlation is slower than SciPy's.

A shortcut is chosen once for a call's shapes, dtypes and options, and takes the weights as they
come. It returns None to leave weights or cells that are unusual to the general path.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuconv._api.dispatch import request
from gpuconv._core.dtypes import Array, DType, is_whole
from gpuconv._core.problem import Precision
from gpuconv._cpu.chain import stencils
from gpuconv._filters.filters import Border

from . import _arguments, _calls, _linear

_LEAST_CHAIN_CELLS = 1 << 13
"""Each new kernel needs a new chain, which takes longer to set up than a smaller array to sum."""
_MAX_CHAIN_TAPS = 64
"""Longer kernels may be worth an FFT."""
_MAX_FACTOR = 2**16
"""With a `cval` and a sum of absolute weights no larger, float64 holds the sums of 32-bit cells."""


class Correlation(NamedTuple):
    """A checked call, but for its arrays."""

    border: Border
    dtype: DType
    precision: Precision
    omit_nan: bool

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sum(sides) + 1 for sides in self.border.padding)


class Shortcut(NamedTuple):
    name: str
    run: Callable[[Array, Array, Any], Array | None]
    """Takes the input, the flat weights of a correlation, and `output`."""


def find(x: Array, call: Correlation, skip: bool) -> Shortcut | None:
    """With `skip`, a weight of zero is no part of the window."""
    (padding, mode, fill, _), dtype = call.border, call.dtype
    whole = is_whole(x.dtype) and is_whole(dtype)
    if not (dtype.kind == "f" or (whole and abs(fill) <= _MAX_FACTOR)):
        return None
    if call.omit_nan or call.precision == "reproducible" or request({}).device == "cuda":
        return None
    # A chain would sum large 64-bit integers in Python's.
    chains = not skip and not (whole and x.itemsize == 8)
    if chains and x.size >= _LEAST_CHAIN_CELLS and max(call.taps) <= _MAX_CHAIN_TAPS:
        return Shortcut("chain", partial(_as_chain, call, call.taps.index(max(call.taps))))
    if stencils.suits(x.shape, call.taps):
        run = stencils.prepare(x.shape, tuple(padding), mode, fill.real, dtype)
        return Shortcut("stencil", partial(_as_stencil, run, dtype))
    return None


def _as_chain(call: Correlation, axis: int, x: Array, weights: Array, output: Any) -> Any:
    values, (padding, mode, fill, _) = tuple(weights.tolist()), call.border
    if not sum(map(abs, values)) <= _MAX_FACTOR:
        return None
    own = axis, values, padding[axis][0], mode
    return _calls.run(_linear.weighted, x, output, call.precision, "propagate", fill, *own)


def _as_stencil(
    run: Callable[[Array, Array, Array], bool], dtype: DType, x: Array, weights: Array, output: Any
) -> Array | None:
    if dtype.kind != "f" and sum(map(abs, weights.tolist())) > _MAX_FACTOR:
        return None
    out = np.empty(x.shape, dtype) if output is None else _arguments.output_array(output, x, dtype)
    return out if run(x, weights, out) else None
