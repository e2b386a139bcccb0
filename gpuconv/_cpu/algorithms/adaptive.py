"""Adaptive pooling as plain pooling.

Along an axis, adaptive windows come in at most two widths. Those of one width are copied side by
side, where a plain pooling with that width as its stride reduces them in the usual order.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.caches import cached, charge
from gpuconv._core.dtypes import INT64, Array, DType
from gpuconv._core.geometry import Axis
from gpuconv._core.partition import Block, block_shape, slices
from gpuconv._core.problem import Operands, Problem, Run, Shape
from gpuconv._core.spans import Spans, cells_in_windows, windows_over_cells
from gpuconv._cpu.results import write
from gpuconv._cpu.runtime.threads import Grid, run_blocks, shared_evenly, worthwhile

Prepare = Callable[[Problem], Run]
"""The best way to run a plain pooling."""

BLOCK_CELLS = 1 << 19
_KEPT_TABLE = 1 << 12
CELL_SECONDS = 1e-9
"""One core's time for each cell that a window meets (an estimate)."""


def run_by_blocks(
    extents: Shape,
    spans: Sequence[Spans],
    plan: Callable[[Block], Run],
) -> Run:
    """Cut a result into blocks that meet a bounded number of cells, and run a plan for each."""

    def cost(shape: Shape) -> int:
        pairs = zip(shape[3:], spans, strict=True)
        met = (max(n * max(1, s.widest), min(s.limit, n * s.scale // s.divisor)) for n, s in pairs)
        return prod(shape[:3]) * prod(met)

    threads = worthwhile(cost(extents) * CELL_SECONDS)
    shape = block_shape(extents, cost, limit=BLOCK_CELLS)
    shape = shared_evenly(extents, shape, threads, range(len(extents)))
    # Plans hold tables as long as a block's sides, so only those of short blocks are kept.
    long = sum(n * max(1, s.widest) for n, s in zip(shape[3:], spans, strict=True)) > _KEPT_TABLE
    grid: Grid[Run] = Grid(
        extents, shape, (lambda b: lambda views: plan(b)(views)) if long else plan
    )
    return lambda operands: run_blocks(
        lambda run, _: run(operands), grid, threads, 48 * BLOCK_CELLS
    )


def hull(spans: Sequence[Spans], block: Block) -> Block:
    """All that a block meets on the other side."""
    return (*block[:3], *(s.hull(cells) for s, cells in zip(spans, block[3:], strict=True)))


class _Alike(NamedTuple):
    """The windows of one width along one axis of a block."""

    outputs: Array
    starts: Array
    axis: Axis
    cells: Array | None
    """What to copy side by side. None if they are evenly spaced, and so pooled where they are."""


@cached
def _by_width(spans: Spans, outputs: range) -> list[_Alike]:
    starts, stops = spans.of(outputs)
    widths, held, groups = stops - starts, spans.hull(outputs), []
    for width in np.unique(widths).tolist():
        some = np.flatnonzero(widths == width)
        first = starts[some] - held.start
        stride = int(first[1] - first[0]) if len(some) > 1 else 1
        if stride and (np.diff(first) == stride).all():
            axis, cells = Axis(len(held), width, stride, 1, -int(first[0]), len(some)), None
        else:
            cells = np.add.outer(first, np.arange(width)).ravel()
            axis = Axis(len(cells), width, width, out=len(some))
        groups.append(_Alike(some, starts[some], axis, cells))
    charge(16 * len(outputs) + 8 * int(widths.sum()) * any(g.cells is not None for g in groups))
    return groups


def _take(array: Array, cells: Array, axis: int, channels_last: bool) -> Array:
    """`np.take` along a spatial axis, in the order of memory."""
    if not channels_last:
        return array.take(cells, 3 + axis, mode="clip")
    last = array.transpose(0, *range(3, array.ndim), 1, 2).take(cells, 1 + axis, mode="clip")
    return last.transpose(0, -2, -1, *range(1, array.ndim - 2))


class Pooler:
    """Pools the `hull` of one block, over some of its axes.

    `like` gives the kind, the dtypes and the precision. Its `x` is the source, and `y` the result.
    """

    def __init__(
        self, like: Problem, shape: Shape, groups: Sequence[list[_Alike]], plain: Prepare
    ) -> None:
        self._like, self._groups = like, groups
        self.shape = (*shape[:3], *(sum(len(g.outputs) for g in axis) for axis in groups))
        planes = {"batch": shape[0], "groups": shape[1], "adaptive": False}
        self._runs = [
            plain(like.but(axes=tuple(group.axis for group in alike), **planes))
            for alike in product(*groups)
        ]

    def _sources(self, x: Array, axis: int = 0) -> Iterator[Array]:
        """The input of each plain pooling, in the order of `product`."""
        if axis == len(self._groups):
            yield x
            return
        for group in self._groups[axis]:
            cells, last = group.cells, self._like.channels_last
            yield from self._sources(x if cells is None else _take(x, cells, axis, last), axis + 1)

    def __call__(self, x: Array, sizes: Shape = ()) -> tuple[Array, Array | None]:
        """The values, and if `like` has indices, those too, in a plane of these sizes."""
        values = np.empty_like(x, self._like.dtype, shape=self.shape)
        indices = None if self._like.dtypes.indices is None else np.empty_like(values, INT64)
        for alike, source, run in zip(
            product(*self._groups), self._sources(x), self._runs, strict=True
        ):
            shape = (*self.shape[:3], *(len(group.outputs) for group in alike))
            y = values if shape == self.shape else np.empty_like(values, shape=shape)
            found = None if indices is None else np.empty_like(y, INT64)
            run(Operands.of(x=source, y=y, indices=found))
            place = _place(alike, self.shape[3:])
            if y is not values:
                values[place] = y
            if indices is not None and found is not None:
                indices[place] = _in_plane(found, alike, sizes)
        return values, indices


def _place(alike: Sequence[_Alike], outs: Shape) -> tuple[Any, ...]:
    """The index of some outputs. Axes that are whole at either end stay slices, which is faster."""
    partial_axes = [n for n, group in enumerate(alike) if len(group.outputs) < outs[n]] or [0]
    first, stop = partial_axes[0], partial_axes[-1] + 1
    return (*[slice(None)] * (3 + first), *np.ix_(*(group.outputs for group in alike[first:stop])))


def _in_plane(found: Array, alike: Sequence[_Alike], sizes: Shape) -> Array:
    """Flat indices into the input of a plain pooling, as indices into the whole plane."""
    flat = np.zeros_like(found)
    for number in reversed(range(len(alike))):
        group, rest = alike[number], found // alike[number].axis.size
        moved = group.starts - np.asarray(group.axis.positions(0))
        at = found - rest * group.axis.size + moved.reshape(-1, *[1] * (len(alike) - 1 - number))
        flat += at * prod(sizes[number + 1 :])
        found = rest
    return flat


def _untouched(size: int) -> list[_Alike]:
    return _by_width(Spans(1, 0, 1, 1, size), range(size))


def _summer(
    problem: Problem, dtype: DType, spans: Sequence[Spans], block: Block, plain: Prepare
) -> Callable[[Array], Array]:
    """What sums a block's `hull`, of this dtype, over the spans.

    Where the order is free it takes one axis at a time, and the last when the array is smallest.
    """
    like = problem.but(kind="avg_pool", x=dtype, y=problem.sum_dtype, divisor=1)
    groups = [_by_width(*pair) for pair in zip(spans, block[3:], strict=True)]
    shape = tuple(map(len, hull(spans, block)))
    if problem.precision == "reproducible":
        whole = Pooler(like, shape, groups, plain)
        return lambda x: whole(x)[0]
    shrinks, passes = prod(map(len, block)) < prod(shape), []
    for axis in range(problem.rank)[:: 1 if shrinks else -1]:
        along = [groups[n] if n == axis else _untouched(size) for n, size in enumerate(shape[3:])]
        passes.append(Pooler(like, shape, along, plain))
        like, shape = like.but(x=like.dtype), passes[-1].shape
    return lambda x: reduce(lambda array, pooler: pooler(array)[0], passes, x)


def _counts(problem: Problem, windows: Block) -> Array:
    """The cells in each of these windows, in the sum dtype."""
    ends = (s.of(some) for s, some in zip(cells_in_windows(problem), windows[3:], strict=True))
    counts = reduce(np.multiply.outer, (stops - starts for starts, stops in ends))
    return np.asarray(counts).astype(problem.sum_dtype)


def _averages(problem: Problem, plain: Prepare, block: Block) -> Run:
    spans = cells_in_windows(problem)
    add_up, cells = _summer(problem, problem.dtypes.x, spans, block, plain), hull(spans, block)

    def run(operands: Operands[Any]) -> None:
        sums = add_up(operands.x[slices(cells)])
        sums /= _counts(problem, block)
        write(sums, operands.y[slices(block)], problem.dtype)

    return run


def _shares(problem: Problem, plain: Prepare, block: Block) -> Run:
    """The gradient of an average sums its windows' shares, over spans of the same form."""
    spans, dtype = windows_over_cells(problem), problem.sum_dtype
    add_up, windows = _summer(problem, dtype, spans, block, plain), hull(spans, block)

    def run(operands: Operands[Any]) -> None:
        shares = operands.y[slices(windows)].astype(dtype, copy=False) / _counts(problem, windows)
        write(add_up(shares), operands.x[slices(block)], problem.dtype)

    return run


def searcher(
    problem: Problem, plain: Prepare, block: Block
) -> Callable[[Array], tuple[Array, Any]]:
    """What takes all of `x`, and gives the maxima of a block of windows and any indices."""
    spans = cells_in_windows(problem)
    groups = [_by_width(*pair) for pair in zip(spans, block[3:], strict=True)]
    pooler, cells = Pooler(problem, tuple(map(len, block)), groups, plain), hull(spans, block)
    return lambda x: pooler(x[slices(cells)], problem.shapes.x[3:])


def _maxima(problem: Problem, plain: Prepare, block: Block) -> Run:
    search = searcher(problem, plain, block)

    def run(operands: Operands[Any]) -> None:
        values, indices = search(operands.x)
        write(values, operands.y[slices(block)], problem.dtype)
        if indices is not None:
            operands.indices[slices(block)] = indices

    return run


def prepare(problem: Problem, plain: Prepare) -> Run:
    plan = {"avg_pool": _averages, "avg_pool_grad": _shares, "max_pool": _maxima}[problem.kind]
    spans = windows_over_cells(problem) if problem.transposed else cells_in_windows(problem)
    return run_by_blocks(
        getattr(problem.shapes, problem.result), spans, partial(plan, problem, plain)
    )
