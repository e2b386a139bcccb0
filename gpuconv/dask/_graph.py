"""The task graph of a lazy call: halos are cut where their chunks are, then joined and computed."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from math import prod
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, as_slice
from gpuconv._core.problem import Shape
from gpuconv._filters.devices import device_of, module_of

from ._halos import Fragment, Segment, output_ranges, segments, thickened
from ._operands import plain_chunk

Index = tuple[slice, ...]
Key = tuple[Any, ...]
BlockFunctions = Callable[[Sequence[Segment]], Callable[..., Any]]
"""From a block's segments to the function that computes it from its input."""


def _cut(indices: Sequence[Index], chunk: Any) -> tuple[Any, ...]:
    """Copies, so that halos neither keep their chunk in memory nor take it to another worker."""
    array = plain_chunk(chunk)
    return tuple(array[index].copy() for index in indices)


class _HaloCutter:
    """One task for each chunk cuts all that other blocks need of it.

    A task for each fragment would make 27 a chunk in a volume, and the scheduler the bottleneck.
    """

    def __init__(self, x: Any, name: str) -> None:
        self._x, self._name = x, name
        self._cuts: dict[Shape, dict[tuple[range, ...], int]] = {}

    def locate(self, fragment: Sequence[Fragment]) -> tuple[Key, Index | int]:
        """The task whose result holds a fragment, and the fragment's index in that result."""
        chunk, cells, _ = zip(*fragment, strict=True)
        sizes = (along[number] for along, number in zip(self._x.chunks, chunk, strict=True))
        if 2 * prod(map(len, cells)) >= prod(sizes):
            return (self._x.name, *chunk), tuple(map(as_slice, cells))
        cuts = self._cuts.setdefault(chunk, {})
        return (self._name, *chunk), cuts.setdefault(cells, len(cuts))

    def tasks(self) -> dict[Key, Any]:
        return {
            (self._name, *chunk): (
                partial(_cut, [tuple(map(as_slice, cells)) for cells in cuts]),
                (self._x.name, *chunk),
            )
            for chunk, cuts in self._cuts.items()
        }


def _compute(
    function: Callable[..., Any],
    lengths: Sequence[Shape],
    indices: Sequence[Index | int],
    sources: Sequence[Any],
    *parameters: Any,
) -> Any:
    """Join the fragments, which have these lengths along each axis, and compute the block."""
    fragments = [
        source[index] if isinstance(index, int) else plain_chunk(source)[(*index, ...)]
        for source, index in zip(sources, indices, strict=True)
    ]
    block = fragments[0]
    shape = tuple(map(sum, lengths))
    if block.shape != shape:
        spans = ([slice(*p) for p in pairwise(accumulate(each, initial=0))] for each in lengths)
        dtype = np.result_type(
            *{fragment.dtype for fragment in fragments}
        )  # Dask lets chunks differ.
        with device_of(block):
            block = module_of(block).empty(shape, dtype)
            for place, fragment in zip(product(*spans), fragments, strict=True):
                block[place] = fragment
    return function(block, *parameters)


def _map_blocks(
    name: str,
    x: Any,
    grid: Sequence[Sequence[Segment]],
    task: BlockFunctions,
    parameters: Sequence[Any] = (),
) -> HighLevelGraph:
    halos = _HaloCutter(x, f"halo-{name}")
    keys = [key for parameter in parameters for key in flatten(parameter.__dask_keys__())]
    layer: dict[Any, Any] = {}
    for numbered in product(*map(enumerate, grid)):
        position, block = [number for number, _ in numbered], [along for _, along in numbered]
        fragments = product(*(along.fragments for along in block))
        sources, indices = zip(*map(halos.locate, fragments), strict=True)
        lengths = [tuple(fragment.length for fragment in along.fragments) for along in block]
        compute = partial(_compute, task(block), lengths, indices)
        layer[name, *position] = compute, list(sources), *keys
    layer |= halos.tasks()
    return HighLevelGraph.from_collections(name, layer, dependencies=[x, *parameters])


def _rechunked(x: Any, chunks: tuple[Shape, ...]) -> Any:
    """Dask's `rechunk` would not check the chunks that it joins, and splits in twice the tasks."""
    if chunks == x.chunks:
        return x
    cellwise = [Axis(size, 1, out=size) for size in x.shape]
    grid = [
        segments(axis, old, output_ranges(axis, new))
        for axis, old, new in zip(cellwise, x.chunks, chunks, strict=True)
    ]
    name = f"rechunk-{tokenize(x, chunks)}"
    sizes = tuple(tuple(len(block.outputs) for block in along) for along in grid)
    return da.Array(
        _map_blocks(name, x, grid, lambda _: itemgetter(...)), name, sizes, meta=x._meta
    )


def map_windows(
    name: str,
    x: Any,
    axes: Sequence[Axis],
    task: BlockFunctions,
    dtypes: Sequence[DType],
    parameters: Sequence[Any] = (),
    widths: Sequence[int] | None = None,
) -> Any:
    """The lazy result of windows that slide along each axis of `x`.

    Each output goes with the chunk of `x` that holds its window's centre.

    Parameters
    ----------
    name
        Stands for everything that decides the result.
    task
        Its functions take a block's input, and the `parameters`, each of which has one chunk.
    dtypes
        One for each result. With several, the functions and this one return tuples.
    widths
        How many cells of the result one output is, along each axis; 1 by default.
    """

    def ranges(chunks: Sequence[Shape]) -> list[list[range]]:
        return [output_ranges(*each) for each in zip(axes, chunks, strict=True)]

    def sizes(outputs: list[list[range]]) -> tuple[Shape, ...]:
        pairs = zip(outputs, widths or [1] * x.ndim, strict=True)
        return tuple(tuple(len(run) * width for run in along) for along, width in pairs)

    source = _rechunked(x, tuple(map(thickened, axes, x.chunks)))
    outputs = ranges(source.chunks)
    grid = list(map(segments, axes, source.chunks, outputs))
    metas = [meta_from_array(x, dtype=dtype) for dtype in dtypes]
    graph = _map_blocks(name, source, grid, task, parameters)
    results = [da.Array(graph, name, sizes(outputs), meta=metas[0])]
    if len(metas) > 1:
        results = [results[0].map_blocks(itemgetter(i), meta=meta) for i, meta in enumerate(metas)]
    if source is not x:
        results = [_rechunked(each, sizes(ranges(x.chunks))) for each in results]
    return tuple(results) if len(metas) > 1 else results[0]
