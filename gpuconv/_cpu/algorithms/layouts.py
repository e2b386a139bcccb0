"""The ways to turn a block of a convolution into matrix products, and which is the quickest.

For each group, ``sums (filters, windows) = weights (filters, terms) @ matrix (terms, windows)``.
A *term* is a channel and a tap, and a *window* is a sample and an output.

With few filters that product is too thin to repay the copy behind the matrix. A *band* then
treats several neighbouring outputs along one axis as one wide window with more filters, whose
weights are shifted copies with zeros around them. Along the first axis, neighbouring bands share
rows of the matrix, so that only the shifts along the other axes are copied.
"""

from collections.abc import Iterator
from math import prod
from typing import Literal, NamedTuple

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.partition import block_shape
from gpuconv._core.problem import Problem, Shape
from gpuconv._cpu import costs
from gpuconv._cpu.runtime.threads import shared_evenly, worthwhile

MatrixKind = Literal["planes", "cells", "rows"]
"""What is innermost in the matrix: windows, terms, or windows under a band on the first axis."""

MAX_TERMS = 1 << 16
_BLOCK_BYTES = 3 << 20
"""Measured on Zen 5: smaller blocks fit L2, but their threads lose more by waiting for the GIL."""
_MAX_BLOCK_BYTES = 16 << 20
_WIDE = 768
"""Windows in a product, beyond which BLAS gains nothing."""
_CHANNELS_TOGETHER = 256
"""When channels are adjacent in memory, a block takes this many, to read long runs."""


class MatrixLayout(NamedTuple):
    kind: MatrixKind
    band: int
    """Outputs in a band, or 0 for none."""
    taps_major: bool
    """Whether terms run tap by tap, and not channel by channel."""
    one_sample: bool = False
    """Whether a block keeps to one sample, so that its product can land in `y` without a copy."""
    shape: Shape = ()
    """Of a block of `y`."""
    threads: int = 1
    scratch_bytes: int = 0
    weight_bytes: int = 0
    seconds: float = 0.0

    @property
    def label(self) -> str:
        return self.kind + ",by-sample" * self.one_sample

    @property
    def axis(self) -> int:
        """Along which a band lies."""
        return 0 if self.kind == "rows" else -1


def widened(axis: Axis, band: int) -> Axis:
    """The axis whose windows each span `band` of this one's. The last may overhang."""
    taps = (band - 1) * axis.stride + axis.span
    return axis._replace(
        taps=taps, stride=axis.stride * band, dilation=1, out=ceil_div(axis.out, band)
    )


def filters_inner(problem: Problem, layout: MatrixLayout) -> bool:
    """Whether the product is written with its filters innermost."""
    if layout.kind == "planes":
        return problem.channels_last and problem.filters >= 16
    return layout.kind == "cells" and (problem.channels_last or layout.band > 0)


def _block(
    problem: Problem, layout: MatrixLayout, axes: list[Axis], dtype: DType, threads: int
) -> Shape:
    """``(G, K, N, *out)`` with bands as outputs: about a cache-full, and wide enough for BLAS."""
    cells, most = _BLOCK_BYTES // dtype.itemsize, _MAX_BLOCK_BYTES // dtype.itemsize
    terms, outs = problem.channels * prod(a.taps for a in axes), [a.out for a in axes]
    band, batch = max(1, layout.band), 1 if layout.one_sample else problem.batch
    (filters,) = block_shape((problem.filters,), limit=min(most // (terms * band), 2048))
    height = filters * band
    wanted = ceil_div(_CHANNELS_TOGETHER, problem.channels) if problem.channels_last else 1
    (together,) = block_shape(
        (problem.groups,), limit=min(wanted, most // (2 * terms * max(64, height)))
    )
    bundles = ceil_div(problem.groups, together)
    if layout.kind == "rows":
        first, row = axes[0], terms // axes[0].taps

        def rows(bands: int) -> int:
            return ((bands - 1) * first.stride + first.taps) * row + bands * height

        least = min(first.out, ceil_div(3 * first.taps, first.stride))
        width = min(_WIDE, max(64, cells // (together * rows(least))))
        samples, *rest = block_shape((batch, *outs[1:]), limit=width)
        width = samples * prod(rest)

        def size(shape: Shape) -> int:
            return shape[0] * together * (width * rows(shape[1]) + height * terms)

        limit = min(most, max(cells, size((1, least))))
        groups, bands = block_shape((bundles, outs[0]), size, limit=limit)
        shape = (groups, filters, samples, bands, *rest)
    else:
        per_window = together * (terms + height)
        limit = max(cells // per_window, min(_WIDE, 8 * height, most // per_window))
        most_bundles = min(bundles, max(1, cells // (together * height * terms)))
        groups, *windows = block_shape((most_bundles, batch, *outs), limit=limit)
        shape = (groups, filters, *windows)
    # Each thread reads all of whichever operand is not cut, so cut the larger.
    order = [axis for axis in range(len(shape)) if axis != 1 or filters > prod(shape[2:])]
    shape = shared_evenly((bundles, problem.filters, problem.batch, *outs), shape, threads, order)
    return (min(problem.groups, shape[0] * together), *shape[1:])


def _product_seconds(
    problem: Problem, layout: MatrixLayout, height: int, terms: int, windows: int, dtype: DType
) -> float:
    if problem.kind == "grad_weight":
        return costs.product(height, windows, terms, dtype, dots=layout.kind != "cells")
    rows, lanes = (windows, height) if filters_inner(problem, layout) else (height, windows)
    dots = layout.kind == "cells" and not (layout.band and filters_inner(problem, layout))
    return costs.product(rows, terms, lanes, dtype, dots)


def _gather_seconds(
    problem: Problem, layout: MatrixLayout, last: Axis, patch: int, matrix: int, dtype: DType
) -> float:
    """Copying `x` to a block's patch, and that to its matrix."""
    channels = problem.channels if layout.kind == "cells" and layout.taps_major else 1
    if problem.channels_last and problem.groups * problem.channels > 1:
        run = channels * (last.size if channels > 1 and problem.groups == 1 else 1)
    else:
        run = len(last.reach) if channels == 1 else 1
    if problem.taps == 1 and not layout.band:  # The patch is the matrix, and `x` may be the patch.
        return costs.copy(patch, run, dtype) if run == 1 else 0
    seconds = costs.copy(patch, run, dtype)
    if layout.kind == "cells":
        return seconds + costs.copy(
            matrix, channels * (last.taps if last.dilation == 1 else 1), dtype
        )
    seconds += costs.copy(patch / 2, 1, dtype) if last.stride > 1 else 0
    return seconds + costs.copy(matrix, last.out if last.stride <= last.taps else 1, dtype)


def _store_seconds(problem: Problem, layout: MatrixLayout, sums: int, dtype: DType) -> float:
    """Looking for NaN in a block's sums, and copying them to `y` unless they land there."""
    samples, groups, filters, *outs = layout.shape
    turned = filters_inner(problem, layout)
    check = (
        costs.copy(sums / layout.band, 1 if turned else outs[-1], dtype) if layout.band > 1 else 0
    )
    if problem.channels_last and groups * filters > 1:
        run, dense = filters if turned else 1, True
    else:
        run, dense = 1 if turned and filters > 1 else outs[-1], samples == 1
    if dense and run > 1 and (filters == 1 or layout.band <= 1):
        return check
    return check + costs.copy(sums, run, dtype) + costs.memory(sums * dtype.itemsize)


def _costed(problem: Problem, layout: MatrixLayout, dtype: DType) -> MatrixLayout:
    """Give a layout its blocks and its time."""
    entire, band, channels = list(problem.axes), max(1, layout.band), problem.channels
    if layout.band:
        entire[layout.axis] = widened(entire[layout.axis], band)
    threads = worthwhile(costs.roughly(problem, dtype))
    groups, filters, samples, *outs = shape = _block(problem, layout, entire, dtype, threads)
    extents = (problem.groups, problem.filters, problem.batch, *(axis.out for axis in entire))
    counts = list(map(ceil_div, extents, shape))
    threads = min(threads, prod(counts))

    axes = [axis._replace(out=out) for axis, out in zip(entire, outs, strict=True)]
    height, terms = filters * band, channels * prod(axis.taps for axis in axes)
    windows, bands = samples * prod(outs), outs[0] if layout.kind == "rows" else 1
    patch = samples * groups * channels * prod(min(len(a.reach), 2 * a.taps * a.out) for a in axes)
    matrix, sums = groups * terms * windows, groups * height * windows
    if layout.kind == "rows":
        matrix = matrix * len(axes[0].reach) // (axes[0].taps * bands)
    weights = groups * height * terms
    partial_weights = weights * (bands + 2) if problem.kind == "grad_weight" else 0
    outs[layout.axis] *= band
    layout = layout._replace(shape=(samples, groups, filters, *outs), threads=threads)

    product = _product_seconds(problem, layout, height, terms, windows // bands, dtype)
    block = groups * bands * product + costs.copy(partial_weights, terms, dtype)
    block += _gather_seconds(problem, layout, axes[-1], patch, matrix, dtype)
    block += _store_seconds(problem, layout, sums, dtype)
    work = block * prod(extents) / prod(shape) + costs.memory(problem.nbytes)
    if layout.band or (layout.taps_major and channels > 1 and problem.taps > 1):
        rearranged = groups * height * channels * problem.taps * max(threads, prod(counts[:2]))
        work += costs.copy(rearranged, 1, dtype)
    cells = 3 * patch + matrix + 2 * weights + partial_weights
    return layout._replace(
        scratch_bytes=cells * dtype.itemsize + 16 * sums,
        weight_bytes=weights * dtype.itemsize,
        seconds=costs.call(work, threads, prod(counts)),
    )


def _band(problem: Problem, kind: MatrixKind, dtype: DType) -> int:
    """The band with the cheapest products, or 0 if the window is too wide for any."""
    axis = problem.axes[0 if kind == "rows" else -1]
    others = problem.channels * problem.taps // axis.taps
    width = min(192, problem.batch * problem.windows // axis.out) if kind == "rows" else 256

    def cost(band: int) -> float:
        wide = widened(axis, band)
        terms, layout = others * wide.taps, MatrixLayout(kind, band, True)
        gather = 0 if kind == "rows" else costs.copy(width * terms, wide.taps, dtype)
        product = _product_seconds(problem, layout, problem.filters * band, terms, width, dtype)
        return (gather + product) * (wide.out if wide.out * band == axis.out else wide.out + 1)

    bands = (2, 4, 6, 7, 8, 12, 16) if kind == "rows" else (2, 4, 8, 16, 32, 64, 128)
    fitting = (
        min(band, axis.out)
        for band in bands
        if others * widened(axis, band).taps * max(1, band / 8) <= MAX_TERMS
    )
    return min(fitting, key=cost, default=0)


def _candidates(
    problem: Problem, banded: bool, dtype: DType, flipped: bool
) -> Iterator[MatrixLayout]:
    first = problem.axes[0]
    if banded:
        if band := _band(problem, "cells", dtype):
            yield MatrixLayout("cells", band, problem.channels_last)
        band = _band(problem, "rows", dtype) if problem.rank > 1 else 0
    else:
        yield MatrixLayout("planes", 0, flipped)
        yield MatrixLayout("cells", 0, problem.channels > 1)
        band = int(problem.rank > 1 and first.dilation == 1 and first.taps > first.stride)
    if band:
        yield MatrixLayout("rows", band, True)


@cached
def ranked(
    problem: Problem, banded: bool, dtype: DType, flipped: bool = False
) -> list[MatrixLayout]:
    """The layouts that can run a problem, the cheapest first.

    Unless `banded`, their weights gain no zeros. `flipped` says that the weight has to be
    rearranged in any case.
    """
    found = []
    for layout in _candidates(problem, banded, dtype, flipped):
        found.append(costed := _costed(problem, layout, dtype))
        if costed.shape[0] > 1 and not problem.channels_last:
            found.append(_costed(problem, layout._replace(one_sample=True), dtype))
    return sorted(found, key=lambda layout: layout.seconds)
