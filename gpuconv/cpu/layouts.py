"""The ways to turn a block of a convolution into matrix products, and what each would cost.

For each group, ``sums (filters, windows) = weights (filters, terms) @ matrix (terms, windows)``.
A *term* is a channel and a tap, and a *window* is a sample and an output.

With few filters that product is too thin to repay the copy behind the matrix. A *band* then
treats several neighbouring outputs along one axis as one wide window with more filters, whose
weights are shifted copies with zeros around them. Along the first axis, neighbouring bands share
rows of the matrix, so that only the shifts along the other axes are copied.
"""

from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from ..dtypes import DType
from ..geometry import Axis, ceil_div, round_up
from ..patches import block_shape
from ..problem import Problem, Shape
from . import copies
from .threads import shared_evenly, worthwhile

Form = Literal["planes", "cells", "rows"]
"""What is innermost in the matrix: windows, terms, or windows under a band on the first axis."""

MAX_TERMS = 1 << 16
_BLOCK_BYTES = 1 << 20
_MAX_BLOCK_BYTES = 16 << 20
_BLOCK_SECONDS = 12e-6
_WIDE = 768


class Layout(NamedTuple):
    form: Form
    band: int
    """Outputs in a band, or 0 for none."""
    taps_major: bool
    """Whether terms run tap by tap, and not channel by channel."""
    shape: Shape = ()
    """Of a block of `y`."""
    threads: int = 1
    scratch_bytes: int = 0
    weight_bytes: int = 0
    seconds: float = 0.0

    @property
    def axis(self) -> int:
        """Along which a band lies."""
        return 0 if self.form == "rows" else -1


def widened(axis: Axis, band: int) -> Axis:
    """The axis whose windows each span `band` of this one's. The last may overhang."""
    taps = len(axis._replace(out=band).reach)
    return Axis(axis.size, taps, axis.stride * band, 1, axis.before, ceil_div(axis.out, band))


def product_seconds(rows: int, terms: int, lanes: int, dtype: DType) -> float:
    """One core's time for a product whose result has `lanes` cells along its inner axis.

    Fitted to OpenBLAS on Zen 5, which skips packing its operands for small products.
    """
    lanes = round_up(lanes, 64 // dtype.itemsize) if lanes > 1 else 1
    cells = max(rows, 5) * terms * lanes if lanes > 1 else 5 * rows * terms
    packed = (rows + lanes) * terms if rows * terms * lanes > 1e6 and rows > 1 < lanes else 0
    return 50e-9 + (0.0023 * cells + 0.018 * packed + 0.012 * rows * lanes) * dtype.itemsize * 1e-9


def _axes(problem: Problem, layout: Layout) -> list[Axis]:
    axes = list(problem.axes)
    if layout.band:
        axes[layout.axis] = widened(axes[layout.axis], layout.band)
    return axes


def _block(problem: Problem, layout: Layout, dtype: DType, threads: int) -> Shape:
    """``(G, K, N, *out)`` with bands as outputs: about a cache-full, and wide enough for BLAS."""
    axes, band = _axes(problem, layout), max(1, layout.band)
    terms, filters = problem.channels * prod(axis.taps for axis in axes), problem.filters
    cells, most = _BLOCK_BYTES // dtype.itemsize, _MAX_BLOCK_BYTES // dtype.itemsize
    filters = block_shape((filters,), limit=min(most // (terms * band), 2048))[0]
    # Channels that share a cache line should be read together.
    together = min(problem.groups, ceil_div(32, problem.channels)) if problem.channels_last else 1
    together = max(1, min(together, most // (terms * max(64, filters * band))))
    bundles, outs = ceil_div(problem.groups, together), [axis.out for axis in axes]
    extents = (bundles, problem.filters, problem.batch, *outs)
    if layout.form == "rows":
        first, row = axes[0], terms // axes[0].taps
        height = min(len(first.reach), 4 * first.taps)
        width = min(_WIDE, max(64, cells // (together * row * height)))
        samples, *rest = block_shape((problem.batch, *outs[1:]), limit=width)
        width = together * samples * prod(rest)

        def size(s: Shape) -> int:
            held = len(first._replace(out=s[1]).reach) * row + s[1] * band * filters
            return s[0] * (width * held + together * filters * band * terms)

        limit = min(most, max(cells, size((1, ceil_div(3 * first.taps, first.stride)))))
        groups, bands = block_shape((bundles, outs[0]), size, limit=limit)
        shape = (groups, filters, samples, bands, *rest)
    else:
        per_window = together * (terms + filters * band)
        wanted = min(_WIDE, 8 * filters * band, most // per_window)
        limit = max(cells // per_window, wanted)
        bundles = min(bundles, max(1, most // (together * filters * band * terms)))
        groups, *windows = block_shape((bundles, problem.batch, *outs), limit=limit)
        shape = (groups, filters, *windows)
    # Each thread reads all of whichever operand is not cut, so cut the larger.
    order = (
        (0, 1, *range(2, len(shape))) if filters > prod(shape[2:]) else (0, *range(2, len(shape)))
    )
    shape = shared_evenly(extents, shape, threads, order)
    return (min(problem.groups, shape[0] * together), *shape[1:])


def _planned(problem: Problem, layout: Layout, dtype: DType) -> Layout:
    """Give a layout its blocks and its time."""
    rough = problem.products * 0.0025e-9 * dtype.itemsize + problem.nbytes * 0.06e-9
    threads, band = worthwhile(rough), max(1, layout.band)
    groups, filters, samples, *outs = _block(problem, layout, dtype, threads)
    whole = _axes(problem, layout)
    axes = [axis._replace(out=out) for axis, out in zip(whole, outs, strict=True)]
    last, channels = axes[-1], problem.channels
    terms, count = channels * prod(axis.taps for axis in axes), samples * prod(outs)
    patch = samples * groups * channels * prod(min(len(a.reach), 2 * a.taps * a.out) for a in axes)
    matrix, sums = groups * terms * count, groups * filters * band * count
    weights = groups * filters * band * terms
    if layout.form == "rows":
        matrix = matrix * len(axes[0].reach) // (axes[0].taps * axes[0].out)
        product = outs[0] * product_seconds(filters * band, terms, count // outs[0], dtype)
    elif layout.form == "cells":
        product = product_seconds(count, terms, filters * band, dtype)
    else:
        product = product_seconds(filters, terms, count, dtype)

    channels_inner = layout.form == "cells" and layout.taps_major
    run = last.out if last.stride <= last.taps or last.taps == 1 else 1
    if layout.form == "cells":
        run = (channels if channels_inner else 1) * (last.taps if last.dilation == 1 else 1)
    stored_last = problem.channels_last and problem.groups * channels > 1
    row = last.size if not stored_last else channels * (last.size if problem.groups == 1 else 1)
    load = copies.seconds(
        patch, row if (channels_inner and channels > 1) == stored_last else 1, dtype
    )
    gather = copies.seconds(matrix, run, dtype) if terms > channels else 0
    if layout.form != "cells" and last.stride > 1:
        gather += copies.seconds(patch, 1 if last.stride > 2 else 16, dtype)
    row = filters if problem.channels_last else last.out * (band if layout.form == "cells" else 1)
    turned = filters_inner(problem, layout) != problem.channels_last and filters > 1
    store = copies.seconds(sums, 1 if turned else row, dtype)
    block = load + gather + groups * product + store

    extents = (problem.groups, problem.filters, problem.batch, *(axis.out for axis in whole))
    counts = list(map(ceil_div, extents, (groups, filters, samples, *outs)))
    full = prod(extents) / (groups * filters * count)
    rearranged = layout.band or (layout.taps_major and channels > 1 and problem.taps > 1)
    arranging = weights * (0.4e-9 if rearranged else 0.03e-9) * counts[0] * counts[1]
    threads = min(threads, prod(counts))
    seconds = (full * block + arranging + problem.nbytes * 0.02e-9) / threads
    outs[layout.axis] *= band
    return layout._replace(
        shape=(samples, groups, filters, *outs),
        threads=threads,
        scratch_bytes=(2 * patch + matrix + 2 * weights) * dtype.itemsize + 32 * sums,
        weight_bytes=weights * dtype.itemsize,
        seconds=8e-6 + seconds + prod(counts) * _BLOCK_SECONDS,
    )


def filters_inner(problem: Problem, layout: Layout) -> bool:
    """Whether the product is written with its filters innermost."""
    if layout.form == "planes":
        return problem.channels_last and problem.filters >= 16
    return layout.form == "cells" and (problem.channels_last or layout.band > 0)


def _band(problem: Problem, form: Form, dtype: DType) -> int:
    """The band with the cheapest products, or 0 if the window is too wide for any."""
    axis = problem.axes[0 if form == "rows" else -1]
    others = problem.channels * problem.taps // axis.taps

    def cost(band: int) -> float:
        wide, rows = widened(axis, band), problem.filters * band
        if form == "rows":
            return wide.out * product_seconds(rows, others * wide.taps, 256, dtype)
        gather = copies.seconds(256 * others * wide.taps, wide.taps, dtype)
        return wide.out * (gather + product_seconds(256, others * wide.taps, rows, dtype))

    bands = (2, 4, 6, 7, 8, 12, 16) if form == "rows" else (2, 4, 8, 16, 32, 64, 128)
    fitting = (
        min(band, axis.out)
        for band in bands
        if others * widened(axis, band).taps * max(1, band / 8) <= MAX_TERMS
    )
    return min(fitting, key=cost, default=0)


def options(problem: Problem, banded: bool, dtype: DType, flipped: bool = False) -> list[Layout]:
    """The layouts, with or without a band, that can run a forward convolution."""
    if problem.channels * problem.taps > MAX_TERMS:
        return []
    if not banded:
        found = [Layout("planes", 0, flipped), Layout("cells", 0, problem.channels > 1)]
        first = problem.axes[0]
        if problem.rank > 1 and first.dilation == 1 and first.taps > first.stride:
            found.append(Layout("rows", 1, True))
    else:
        forms: list[Form] = ["cells", "rows"] if problem.rank > 1 else ["cells"]
        bands = ((form, _band(problem, form, dtype)) for form in forms)
        found = [
            Layout(form, band, form == "rows" or problem.channels_last)
            for form, band in bands
            if band
        ]
    return [_planned(problem, layout, dtype) for layout in found]


@lru_cache(512)
def best(problem: Problem, banded: bool, dtype: DType, flipped: bool = False) -> Layout | None:
    """`flipped` says that the weight has to be rearranged in any case."""
    found = options(problem, banded, dtype, flipped)
    return min(found, key=lambda layout: layout.seconds, default=None)
