"""The task graph of a lazy call: halos are cut where their chunks are, then joined and computed."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import dask.array as da
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import Axis, PaddingMode, as_slice
from gpuconv._core.problem import Pairs, Problem, Shape
from gpuconv._filters.devices import device_of, module_of

from ._halos import Block, Piece, blocks

Index = tuple[slice, ...]
Key = tuple[Any, ...]


def _cut(indices: Sequence[Index], chunk: Any) -> tuple[Any, ...]:
    """Copies, so that halos neither keep their chunk in memory nor take it to another worker."""
    return tuple(chunk[index].copy() for index in indices)


class _Halos:
    """One task for each chunk cuts all that other blocks need of it.

    A task for each piece would make 27 a chunk in a volume, and the scheduler the bottleneck.
    """

    def __init__(self, x: Any, name: str) -> None:
        self._x, self._name = x, name
        self._cuts: dict[Shape, dict[tuple[range, ...], int]] = {}

    def locate(self, piece: Sequence[Piece]) -> tuple[Key, Index | int]:
        """The task whose result holds a piece, and the piece's index in that result."""
        chunk, cells, _ = zip(*piece, strict=True)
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
    """Join the pieces, which have these lengths along each axis, and run the core on the block."""
    pieces = [source[index] for source, index in zip(sources, indices, strict=True)]
    block = pieces[0]
    shape = tuple(map(sum, lengths))
    if block.shape != shape:
        spans = ([slice(*p) for p in pairwise(accumulate(each, initial=0))] for each in lengths)
        with device_of(block):
            block = module_of(block).empty(shape, block.dtype)
            for place, piece in zip(product(*spans), pieces, strict=True):
                block[place] = piece
    return function(block, *parameters)


class Grid:
    """The blocks of one call's result along each axis of the Dask array `x`."""

    def __init__(self, x: Any, problem: Problem, channels_last: bool) -> None:
        self._x, self._problem = x, problem
        last = int(channels_last and x.ndim > problem.rank)
        self.spatial = slice(x.ndim - last - problem.rank, x.ndim - last)
        self.channel = x.ndim - 1 if last else self.spatial.start - 1
        """Negative for a bare image."""

        axes = [Axis(size, 1, out=size) for size in x.shape]
        modes: list[PaddingMode] = ["zeros"] * x.ndim
        axes[self.spatial] = problem.axes
        modes[self.spatial] = [problem.padding_mode] * problem.rank
        if self.channel >= 0:
            width = max(problem.channels, 1)
            axes[self.channel] = Axis(x.shape[self.channel], width, width, out=problem.groups)
        self._blocks = [blocks(*each) for each in zip(axes, x.chunks, modes, strict=True)]

    def padding(self, block: Sequence[Block]) -> Pairs:
        return tuple(along.padding for along in block[self.spatial])

    def meta(self, dtype: DType) -> Any:
        return meta_from_array(self._x, dtype=dtype)

    def map(
        self,
        label: str,
        task: Callable[[Sequence[Block]], Callable[..., Any]],
        options: object,
        parameters: Sequence[Any] = (),
    ) -> Any:
        """The array whose chunks are ``task(block)(input, *parameters)``.

        `options` is whatever else decides the result. Each parameter has one chunk.
        """
        x, token = self._x, tokenize(label, self._x, self._problem, options, *parameters)
        name, halos = f"{label}-{token}", _Halos(x, f"halo-{token}")
        keys = [(parameter.name, *[0] * parameter.ndim) for parameter in parameters]
        layer: dict[Any, Any] = {}
        for numbered in product(*map(enumerate, self._blocks)):
            position, block = zip(*numbered, strict=True)
            pieces = product(*(along.pieces for along in block))
            sources, indices = zip(*map(halos.locate, pieces), strict=True)
            lengths = [tuple(piece.length for piece in along.pieces) for along in block]
            compute = partial(_compute, task(block), lengths, indices)
            layer[name, *position] = compute, list(sources), *keys
        layer |= halos.tasks()

        chunks = [tuple(len(block.outputs) for block in along) for along in self._blocks]
        if self.channel >= 0:
            chunks[self.channel] = tuple(n * self._problem.filters for n in chunks[self.channel])
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[x, *parameters])
        return da.Array(graph, name, tuple(chunks), meta=self.meta(self._problem.dtype))
