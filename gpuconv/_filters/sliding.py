"""One kernel over every axis of one array, as calls of the core with bounded scratch."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from operator import call
from typing import Any, NamedTuple

import numpy as np

from gpuconv._api.arguments import MAX_RANK
from gpuconv._api.convolution import conv, conv_transpose
from gpuconv._api.operations import explain
from gpuconv._core.caches import cached
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, PaddingMode, as_slice
from gpuconv._core.partition import block_shape, box, cube_shape, cut, slices
from gpuconv._core.patches import Patch
from gpuconv._core.problem import Pairs, Precision, Shape
from gpuconv._plan.plan import Plan

from .devices import apart, module_of, on_gpu

_SCRATCH_CELLS = 1 << 24
"""Cells of eight bytes in all the temporaries of a part."""
_HOST_CELLS = 1 << 21
"""The same on the host, where so few stay in the last cache and in the allocator's heap."""
_SHORT_ROW = 16
"""Trailing axes without taps, such as colour, are too short to slide along below this."""


class Border(NamedTuple):
    """How an array is extended: by ``(before, after)`` cells along each axis, and with what."""

    padding: Sequence[tuple[int, int]]
    mode: PaddingMode = "zeros"
    fill: complex = 0
    """What stands in for the zeros."""
    absent: bool = False
    """Whether the zeros are not there at all, so that even a NaN in the kernel adds nothing."""

    @property
    def filled(self) -> bool:
        """Whether a window meets a constant that the core cannot pad with."""
        return self.fill != 0 and any(max(pair) > 0 for pair in self.padding)


class Part(NamedTuple):
    """A block of the result, with the cells that it reads and their border."""

    x: Any
    border: Border
    out: Any


def flipped(array: Any) -> Any:
    return array[(slice(None, None, -1),) * array.ndim] if array.ndim else array


def conjugated(array: Any) -> Any:
    return array.conj() if array.dtype.kind == "c" else array


def real_parts(array: Any) -> list[Any]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def parts(x: Any, border: Border, out: Any, temporaries: int = 1) -> list[Part]:
    """Blocks for which so many float64 temporaries are affordable. No block changes any `x`."""
    most = _SCRATCH_CELLS // temporaries
    wanted = (_SCRATCH_CELLS if on_gpu(x) else _HOST_CELLS) // temporaries
    x = apart(x, out)
    if out.size <= wanted:
        return [Part(x, border, out)]
    along = zip(x.shape, border.padding, out.shape, strict=True)
    halos = [size + sum(pair) - outputs for size, pair, outputs in along]
    # Each block reads its halo again, so it is a few windows long if the scratch allows.
    shape = block_shape(out.shape, limit=wanted, least=tuple(8 * halo + 1 for halo in halos))
    shape = cube_shape(shape, prod, most, 0)
    return [restricted(Part(x, border, out), block) for block in cut(box(out.shape), shape)]


def restricted(part: Part, block: Sequence[range]) -> Part:
    """The smaller part that gives only these outputs."""
    x, border, out = part
    kept, padding = [], []
    for size, (before, after), total, some in zip(
        x.shape, border.padding, out.shape, block, strict=True
    ):
        reach = range(some.start - before, size + after - (total - some.stop))
        cells = cells_read(reach, size, border.mode)
        kept.append(as_slice(cells))
        padding.append((cells.start - reach.start, reach.stop - cells.stop))
    return Part(x[tuple(kept)], border._replace(padding=padding), out[slices(block)])


def cells_read(reach: range, size: int, mode: PaddingMode) -> range:
    """A run of cells that, extended by `mode`, has the same values at these positions."""
    start, stop = reach.start, reach.stop
    if mode == "circular" and (start < 0 or stop > size):
        return range(size)
    if mode in ("reflect", "symmetric"):
        start, stop = min(start, 2 * size - 1 - stop), max(stop, 1 - start)
    start = max(0, min(start, size - 1))
    return range(start, min(size, max(stop, start + 1)))


@cached
def _patch(shape: Shape, padding: Pairs, mode: PaddingMode) -> Patch:
    pairs = zip(shape, padding, strict=True)
    return Patch([Axis(size, 1).fit(*pair).with_mode(mode) for size, pair in pairs])


def padded(x: Any, border: Border, dtype: DType) -> tuple[Any, Border]:
    """A copy with its border written around it, in at least `dtype`, and the border now left."""
    patch = _patch(x.shape, tuple(border.padding), border.mode)
    kinds = x.dtype, dtype, *([1j] if isinstance(border.fill, complex) else [])
    copy = module_of(x).empty(patch.shape, np.result_type(*kinds))
    patch.fill(x, copy, border.fill if isinstance(border.fill, complex) else float(border.fill))
    return copy, Border([(0, 0)] * x.ndim)


def unfilled(x: Any, border: Border, out: Any, dtype: DType) -> Iterator[Part]:
    """Parts with borders that the core can make. A fill other than 0 is written around a copy."""
    if not border.filled:
        yield Part(x, border, out)
        return
    for part in parts(x, border, out, temporaries=2):
        yield Part(*padded(part.x, part.border, dtype), part.out) if part.border.filled else part


class _Arrangement(NamedTuple):
    """Views under which a filter is a convolution with one channel."""

    order: Shape | None
    """A permutation to apply first, which puts the batch axes before the spatial ones."""
    planes: tuple[Any, ...]
    taps: tuple[Any, ...]
    """The indices of the arrays, and of the kernel."""
    spatial: Shape


@cached
def _arrangement(shape: Shape, taps: Shape, padding: Pairs) -> _Arrangement:
    """Axes without taps become the batch, but for long rows, which are better left innermost."""
    axes = range(len(shape))
    moving = [axis for axis in axes if taps[axis] > 1 or any(padding[axis])]
    spatial = [axis for axis in axes[min(moving or [-1]) :] if shape[axis] > 1 or axis in moving]
    if moving and prod(shape[moving[-1] + 1 :]) < _SHORT_ROW:
        spatial = [axis for axis in spatial if axis <= moving[-1]]
    if len(spatial) > MAX_RANK or not spatial:
        spatial = moving or [axes[-1]]
    batch = [axis for axis in axes if axis not in spatial]
    order = None if batch + spatial == list(axes) else (*batch, *spatial)
    planes = (*[slice(None)] * len(batch), None)
    return _Arrangement(order, planes, (*[0] * len(batch), None, None), tuple(spatial))


def slide(
    x: Any,
    kernel: Any,
    border: Border,
    out: Any,
    precision: Precision = "full",
    dilation: Shape | None = None,
    bias: Any = None,
) -> None:
    """Correlate with a kernel of floats. The cast into `out` is the core's, which rounds."""
    kernel = apart(kernel, out) if border.filled else kernel
    for part in unfilled(x, border, out, kernel.dtype):
        _core(call, part, kernel, precision, dilation, bias)


def plan(part: Part, kernel: Any, precision: Precision) -> Plan:
    """How the core would `slide` a kernel."""
    found: Plan = _core(explain, part, kernel, precision)
    return found


def _core(
    apply: Callable[..., Any],
    part: Part,
    kernel: Any,
    precision: Precision,
    dilation: Shape | None = None,
    bias: Any = None,
) -> Any:
    x, border, out = part
    order, planes, taps, spatial = _arrangement(x.shape, kernel.shape, tuple(border.padding))
    if order:
        x, kernel, out = (array.transpose(*order) for array in (x, kernel, out))
    x, kernel, out = x[planes], kernel[taps], out[planes]
    padding = [border.padding[axis] for axis in spatial]
    if border.absent:
        along = zip(kernel.shape[2:], padding, strict=True)
        crops = [(n - 1 - before, n - 1 - after) for n, (before, after) in along]
        return apply(
            conv_transpose, x, flipped(kernel), padding=crops, precision=precision, out=out
        )
    return apply(
        conv,
        x,
        kernel,
        bias,
        padding=padding,
        dilation=[dilation[axis] for axis in spatial] if dilation else 1,
        padding_mode=border.mode,
        precision=precision,
        out=out,
    )
