"""How one axis of a chunked array is cut into blocks that can be computed apart.

Every axis is a sliding window here. Along a batch axis it is one cell wide, and along the channels
it is one group wide, so no sum is ever split and a block has the bits of the whole.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpuconv._core.geometry import Axis, ceil_div
from gpuconv._core.patches import padding_runs
from gpuconv._core.problem import Shape


class Fragment(NamedTuple):
    """Cells of one chunk that lie next to each other in a block."""

    chunk: int
    cells: range
    """Within the chunk. They descend in a mirror image."""
    length: int
    """In the block. It exceeds ``len(cells)`` where one cell is repeated."""


class Segment(NamedTuple):
    """One axis of a block: consecutive outputs, and the input from which the core gives those."""

    outputs: range
    fragments: list[Fragment]
    padding: tuple[int, int]
    """What is left for the core to add."""
    start: int
    """The position of the first fragment in the whole axis."""


def thickened(axis: Axis, chunks: Shape) -> Shape:
    """The chunks, joined until they are as thick as a halo if that at least halves their number.

    Otherwise each of n chunks under a window would be copied into n blocks.
    """
    halo = (axis.span - axis.stride) // 2
    if halo < 2:
        return chunks
    joined = [0]
    for size in chunks:
        if joined[-1] >= halo:
            joined.append(0)
        joined[-1] += size
    return tuple(joined) if 2 * len(joined) <= len(chunks) else chunks


def output_ranges(axis: Axis, chunks: Shape) -> list[range]:
    """The outputs whose windows have their centre in each chunk, where there are any."""
    centre = (axis.span - 1) // 2 - axis.before
    firsts = (ceil_div(edge - centre, axis.stride) for edge in accumulate(chunks[:-1]))
    cuts = [0, *sorted({first for first in firsts if 0 < first < axis.out}), axis.out]
    return [range(*pair) for pair in pairwise(cuts)]


def segments(axis: Axis, chunks: Shape, outputs: Sequence[range]) -> list[Segment]:
    edges = list(accumulate(chunks, initial=0))
    return [_segment(axis, run, edges) for run in outputs]


def _segment(axis: Axis, outputs: range, edges: list[int]) -> Segment:
    part = axis.part(outputs)
    first, end = part.reach.start, part.end
    runs = padding_runs(range(first, end), axis.size, axis.mode)
    fragments = [fragment for run in runs for fragment in _by_chunk(*run, edges)]
    if axis.mode != "zeros":
        return Segment(outputs, fragments, (0, 0), first)
    start, stop = (min(max(edge, first), end) for edge in (0, axis.size))
    # A block of nothing but padding still takes its dtype and its device from a chunk.
    return Segment(
        outputs, fragments or [Fragment(0, range(0), 0)], (start - first, end - stop), start
    )


def _by_chunk(positions: range, cells: range, edges: list[int]) -> Iterator[Fragment]:
    """The cells that some positions stand for, cut where the chunks are."""
    repeats = len(positions) // len(cells)
    while cells:
        chunk = bisect_right(edges, cells.start) - 1
        low, high = edges[chunk], edges[chunk + 1]
        own = cells[: len(range(cells.start, high if cells.step > 0 else low - 1, cells.step))]
        yield Fragment(chunk, range(own.start - low, own.stop - low, own.step), len(own) * repeats)
        cells = cells[len(own) :]
