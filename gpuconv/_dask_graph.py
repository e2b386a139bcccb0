"""The task graph of a lazy call: halos are cut where their chunks are, then joined and computed."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import dask.array as da
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from ._adapters import device_of, module_of
from ._halos import Block, blocks
from .arguments import Pairs
from .dtypes import DType
from .geometry import Axis, PaddingMode, as_slice
from .problem import Problem, Shape

Index = tuple[slice, ...]


def _cut(index: Index, chunk: Any) -> Any:
    """A copy, so that a halo neither keeps its chunk in memory nor takes it to another worker."""
    return chunk[index].copy()


def _compute(function: Callable[..., Any], lengths: Sequence[Shape], *arrays: Any) -> Any:
    """Join the pieces, which have these lengths along each axis, and run the core on the block."""
    pieces, *parameters = arrays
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
        name, halo = f"{label}-{token}", f"halo-{token}"
        keys = [(parameter.name, *[0] * parameter.ndim) for parameter in parameters]
        layer: dict[Any, Any] = {}
        for numbered in product(*map(enumerate, self._blocks)):
            position, block = zip(*numbered, strict=True)
            sources = []
            for number, piece in enumerate(product(*(along.pieces for along in block))):
                source = (x.name, *(along.chunk for along in piece))
                if any(p.cells != range(c[p.chunk]) for p, c in zip(piece, x.chunks, strict=True)):
                    index = tuple(as_slice(along.cells) for along in piece)
                    layer[halo, *position, number] = partial(_cut, index), source
                    source = (halo, *position, number)
                sources.append(source)
            lengths = [tuple(piece.length for piece in along.pieces) for along in block]
            layer[name, *position] = partial(_compute, task(block), lengths), sources, *keys

        chunks = [tuple(len(block.outputs) for block in along) for along in self._blocks]
        if self.channel >= 0:
            chunks[self.channel] = tuple(n * self._problem.filters for n in chunks[self.channel])
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[x, *parameters])
        return da.Array(graph, name, tuple(chunks), meta=self.meta(self._problem.dtype))
