"""Overlap-save convolution for large windows, written once for NumPy and CuPy arrays.

The input is cut into overlapping tiles. Each is transformed, multiplied by the weight's conjugate
spectrum and transformed back, and the outputs that wrapped around are dropped. A window too large
for a tile is cut as well, and its pieces are summed like channels, so scratch is always bounded.

Error is relative to a whole tile, and one NaN or Inf would spread over its tile. So such cells are
transformed as zeros, and the outputs whose windows hold one are marked afterwards.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import inf, log2, prod, sqrt
from typing import Any, NamedTuple

from .constants import derived, is_constant
from .dtypes import is_whole
from .geometry import Axis, ceil_div
from .partition import Block, block_shape, box, cut, phase_problem, slices, some_taps, trailing
from .patches import Patch
from .problem import Operands, Problem, swap, swap_operands

Clean = Callable[[Any], Any] | None
"""Replaces by zeros the cells that must not go through a transform. It may work in place."""

_MAX_STEP = 16
"""Transforms do the work of stride 1 and dilation 1, so wider steps are left to others."""
_SHORT_TILE = 256
"""Tiles may be this long, however short the window."""
_FEW_CHANNELS = 4
"""So few are quicker added one by one than stored and reduced."""
_MASKED_CELLS = 1 << 25
"""The most that are searched for NaN at once."""
_TEMPORARIES = 8
"""Arrays of a block's size that are alive at once, at most."""


def accepts(problem: Problem) -> bool:
    """Whether `convolve` can run this real problem."""
    if problem.pooling or problem.empty or problem.precision != "fast" or is_whole(problem.dtype):
        return False
    one_phase = not problem.maps_padding and all(a.stride == 1 for a in problem.axes)
    if problem.kind == "grad_input" and not one_phase:
        return False
    return all(max(a.stride, a.dilation) <= _MAX_STEP for a in problem.axes)


def as_convolution(problem: Problem) -> Problem:
    """The forward problem that does the work of an accepted one."""
    if problem.kind == "grad_input":
        return phase_problem(problem, [axis.phase(0) for axis in problem.axes])
    return swap(problem) if problem.kind == "grad_weight" else problem


class _Tile(NamedTuple):
    """One axis of a tile: its transform's length, and the taps and outputs that it covers."""

    length: int
    taps: int
    out: int
    pieces: int
    """Tiles along the whole axis."""


@cache
def _lengths() -> list[int]:
    """Lengths that every FFT library likes."""
    return sorted(odd << shift for odd in (1, 3, 5, 9, 15, 25) for shift in range(1, 26))


@cache
def _smooth_lengths() -> list[int]:
    """Every length with no prime factor above 5. They lie closer together than `_lengths`."""
    powers = product(range(33), range(12), range(8))
    return sorted(2**twos * 3**threes * 5**fives for twos, threes, fives in powers)


def _is_smooth(length: int) -> bool:
    """Whether it has no prime factor above 13. A power of their product is then a multiple."""
    return pow(2 * 3 * 5 * 7 * 11 * 13, length.bit_length(), length) == 0


def whole_length(axis: Axis) -> int:
    """The best length for one transform of the whole axis."""
    # The zeros before the axis can serve as those after it too.
    shared = max(0, min(axis.before, axis.reach.stop - axis.size)) if axis.mode == "zeros" else 0
    least = max(axis.span, axis.swapped().span)
    lengths, needed = _smooth_lengths(), max(len(axis.reach) - shared, least)
    padded = lengths[bisect_left(lengths, needed, hi=len(lengths) - 1)]
    # A transform wraps around by itself, so circular padding need not be stored.
    wraps = axis.mode == "circular" and least <= axis.size < padded
    return axis.size if wraps and (_is_smooth(axis.size) or 2 * padded > 3 * axis.size) else padded


def loader(axes: Sequence[Axis], lengths: Sequence[int]) -> Patch:
    """The patch that copies these windows' padded input, cut off at the transforms' lengths."""
    pairs = zip(axes, lengths, strict=True)
    return Patch([axis.cells_at(axis.reach[:length]) for axis, length in pairs])


def window_sums(held: Any, axes: Sequence[Axis]) -> Any:
    """Each window's sum over a patch ``(N, G, C, *cells)``. For bools, whether it holds any."""
    for number, axis in enumerate(axes, 3):
        wide = single = held.swapaxes(0, number)
        width = 1
        for bit in f"{axis.taps:b}"[1:]:  # Double the window, and add a tap for each bit of 1.
            shift = width * axis.dilation
            wide, width = wide[:-shift] + wide[shift:], 2 * width
            if bit == "1":
                wide, width = wide[: -axis.dilation] + single[width * axis.dilation :], width + 1
        held = wide[:: axis.stride].swapaxes(0, number)
    return held


def _tiles(axis: Axis, spans: float) -> list[_Tile]:
    """The shortest tile for each number of tiles, shortest first, up to about `spans` windows."""
    whole = whole_length(axis)
    found: list[_Tile] = []
    for length in _lengths():
        if length >= whole:
            length, options = whole, [(axis.taps, axis.out)]
        else:
            # A tile holds all the taps, or as many as fit beside all the outputs, or is half taps.
            beside_outputs = max(1, (length - axis.swapped().span) // axis.dilation + 1)
            counts = axis.taps, beside_outputs, ceil_div(length // 2, axis.dilation)
            windows = (axis._replace(size=length, taps=min(n, axis.taps)).fit(0, 0) for n in counts)
            options = [(a.taps, min(a.out, axis.out)) for a in windows if a.out > 0]
        tiles = (
            _Tile(length, taps, out, ceil_div(axis.taps, taps) * ceil_div(axis.out, out))
            for taps, out in options
        )
        best = min(tiles, key=lambda tile: tile.pieces)
        if not found or best.pieces < found[-1].pieces:
            found.append(best)
        if length >= min(whole, max(_SHORT_TILE, spans * axis.span)):
            break
    return found


class OverlapSave:
    """How a forward convolution is cut into tiles of at most `cells` cells, and what that costs.

    Tiles are as few as possible, unless `spans` limits their length to that many windows.
    """

    def __init__(self, problem: Problem, cells: int, spans: float = inf) -> None:
        self.problem = problem
        options = [_tiles(axis, spans) for axis in problem.axes]
        while prod(tiles[-1].length for tiles in options) > cells:
            shrinkable = (tiles for tiles in options if len(tiles) > 1)
            min(shrinkable, key=_cost_of_shrinking).pop()
        self._tiles = [tiles[-1] for tiles in options]
        self._lengths = tuple(tile.length for tile in self._tiles)
        area, first = prod(self._lengths), self._tiles[0]
        # A long signal has no other axis to batch over, so neighbouring tiles go together.
        axis = problem.axes[0]
        stackable = problem.rank == 1 and axis.stride == 1 and 2 * first.out >= first.length
        stack = ceil_div(axis.out, first.out) if stackable else 1
        counts = problem.groups, problem.batch, stack, problem.filters, problem.channels
        groups, samples, stack, filters, channels = block_shape(counts, limit=cells / area)
        outputs = stack * first.out, *(tile.out for tile in self._tiles[1:])
        self.shape = (samples, groups, filters, *outputs)
        """Of a block of `y`."""

        self._chunk = (channels, *(tile.taps for tile in self._tiles))
        """The shape of a block of `_terms`."""
        chunks = prod(map(ceil_div, problem.shapes.weight[2:], self._chunk))
        spectrum_cells = groups * filters * channels * area
        self._keeps_spectra = chunks * spectrum_cells <= 2 * cells
        dilations = tuple(axis.dilation for axis in problem.axes)
        self.key = self._lengths, self._chunk, dilations, self._keeps_spectra, problem.sum_dtype
        """All that `spectra` depends on, besides the weight."""
        self.scratch_bytes = _TEMPORARIES * cells * problem.sum_dtype.itemsize

        blocks = prod(map(ceil_div, problem.shapes.y, self.shape))
        self.steps = blocks * chunks
        """Rounds of copying, transforming and multiplying, each about ten array operations."""
        tile_cells = samples * stack * groups * area  # Of one channel or filter in a block.
        filter_blocks = prod(map(ceil_div, problem.shapes.y[1:3], self.shape[1:3]))
        spectra = filter_blocks * chunks if self._keeps_spectra else self.steps
        forward, inverse = self.steps * channels * tile_cells, blocks * filters * tile_cells
        self.transformed = forward + inverse + spectra * spectrum_cells
        """Real cells that pass through a transform, forward or inverse."""
        self.depth = log2(area)
        """Butterfly passes over each of them."""
        self.multiplied = self.steps * tile_cells * filters * channels // 2
        """Complex products."""

    def _transform(self, xp: Any, tiles: Any) -> Any:
        # With any other norm, NumPy runs one direction of float32 transforms in float64.
        return xp.fft.rfftn(tiles, axes=tuple(range(-self.problem.rank, 0)), norm="ortho")

    def _terms(self) -> Iterator[Block]:
        """The blocks of channels and taps whose products are summed in turn."""
        return cut(box(self.problem.shapes.weight[2:]), self._chunk)

    def _spectrum(self, xp: Any, weight: Any, terms: Block) -> Any:
        some = weight[(slice(None), slice(None), *slices(terms))]
        spread = xp.zeros((*some.shape[:3], *self._lengths), self.problem.sum_dtype)
        pairs = zip(terms[1:], self.problem.axes, strict=True)
        spread[(..., *(slice(0, len(t) * a.dilation, a.dilation) for t, a in pairs))] = some
        spectrum = self._transform(xp, spread)
        spectrum *= sqrt(prod(self._lengths))
        return xp.conj(spectrum, out=spectrum)

    def spectra(self, xp: Any, weight: Any) -> list[Any] | None:
        """What all blocks with these groups and filters share, unless that would be too large."""
        if not self._keeps_spectra:
            return None
        return [self._spectrum(xp, weight, terms) for terms in self._terms()]

    def _load(self, xp: Any, x: Any, taps: Block, outputs: Block, clean: Clean) -> Any:
        """``(stack, N, G, C, *lengths)``: the padded input of some outputs, then zeros."""
        first, dtype = self._tiles[0], self.problem.sum_dtype
        stack = ceil_div(len(outputs[0]), first.out)
        room = self._lengths if stack == 1 else ((stack + 1) * first.out,)
        triples = zip(self.problem.axes, taps, outputs, strict=True)
        patch = loader([some_taps(axis.part(out), some) for axis, some, out in triples], room)
        held = xp.zeros(x.shape[:3] + room, dtype)
        patch.fill(x, held[trailing(box(patch.shape))])
        held = clean(held) if clean else held
        if stack == 1:
            return held[None]
        rows = held.reshape(*x.shape[:3], stack + 1, first.out).transpose(3, 0, 1, 2, 4)
        tiles = xp.empty((stack, *x.shape[:3], first.length), dtype)
        tiles[..., : first.out] = rows[:-1]
        tiles[..., first.out :] = rows[1:, ..., : first.length - first.out]
        return tiles

    def tiles(self, xp: Any, x: Any, terms: Block, outputs: Block, clean: Clean) -> Any:
        """The spectra of the tiles that some outputs read with some channels and taps."""
        held = self._load(xp, x[:, :, slices(terms)[0]], terms[1:], outputs, clean)
        return self._transform(xp, held)

    def sums(
        self, xp: Any, x: Any, weight: Any, spectra: Any, outputs: Block, clean: Clean = None
    ) -> Any:
        """One block of `y` before its bias, from the block's samples, groups and filters."""
        total = None
        for number, terms in enumerate(self._terms()):
            spectrum = self._spectrum(xp, weight, terms) if spectra is None else spectra[number]
            term = mixed(self.tiles(xp, x, terms, outputs, clean), spectrum)
            total = term if total is None else xp.add(total, term, out=total)
            del term
        return self.inverse(xp, total, outputs)

    def inverse(self, xp: Any, total: Any, outputs: Block) -> Any:
        """The block of `y` whose tiles have this spectrum."""
        axes = tuple(range(-self.problem.rank, 0))
        tiles = xp.fft.irfftn(total, self._lengths, axes=axes, norm="ortho")
        if len(tiles) == 1:
            dense = tiles[0]
        else:
            kept = tiles[..., : self._tiles[0].out].transpose(1, 2, 3, 0, 4)
            dense = kept.reshape(*kept.shape[:3], -1)
        pairs = zip(outputs, self.problem.axes, strict=True)
        return dense[(..., *(slice(0, len(out) * a.stride, a.stride) for out, a in pairs))]


def mixed(tiles: Any, spectrum: Any) -> Any:
    """``(stack, N, G, C, ...)`` times ``(G, K, C, ...)``, summed over `C`. `tiles` is used up."""
    filters, channels = spectrum.shape[1:3]
    if filters == channels == 1:
        tiles *= spectrum[:, 0]
        return tiles
    if channels > _FEW_CHANNELS:
        return (tiles[:, :, :, None] * spectrum).sum(axis=4)
    total = tiles[:, :, :, :1] * spectrum[:, :, 0]
    for channel in range(1, channels):
        total += tiles[:, :, :, channel : channel + 1] * spectrum[:, :, channel]
    return total


def _cost_of_shrinking(tiles: list[_Tile]) -> float:
    """How fast the number of tiles grows as the longest gives way to the next."""
    shorter, longer = tiles[-2:]
    return log2(shorter.pieces / longer.pieces) / log2(longer.length / shorter.length)


def convolve(
    xp: Any,
    problem: Problem,
    operands: Operands[Any],
    cells: int,
    settle: Callable[[], None] = lambda: None,
) -> Any:
    """Run an accepted problem with the array module `xp`, and never look at a value on the host.

    ``OverlapSave(as_convolution(problem), cells)`` tells the cost and the scratch beforehand. NaN
    in the data stays in its windows. The answer, a 0-d array, says whether all is right: it is not
    after an Inf, an overflow, or a NaN in the weight. Then every output that is wrong is a NaN.
    `settle` waits for spectra that will be kept.
    """
    if problem.kind == "grad_input":
        flipped = operands.weight[(..., *[slice(None, None, -1)] * problem.rank)]
        operands = operands._replace(x=operands.y, y=operands.x, weight=flipped.swapaxes(1, 2))
    elif problem.kind == "grad_weight":
        operands = swap_operands(operands)
    tiling, all_right = OverlapSave(as_convolution(problem), cells), True
    in_floats = not is_whole(operands.x.dtype)
    clean = (lambda held: xp.where(xp.isfinite(held), held, 0)) if in_floats else None

    def transform(weight: Any) -> Any:
        spectra = tiling.spectra(xp, weight)
        if is_constant(weight):
            settle()
        return spectra

    samples, groups, filters, *outputs = box(operands.y.shape)
    for g, k in map(slices, cut((groups, filters), tiling.shape[1:3])):
        weight = operands.weight[g, k]
        spectra = derived(weight, tiling.key, partial(transform, weight))
        for block in cut((samples, *outputs), (tiling.shape[0], *tiling.shape[3:])):
            n, *cells_of_y = slices(block)
            sums = tiling.sums(xp, operands.x[n, g], weight, spectra, block[1:], clean)
            marked = ~xp.isfinite(sums).all()
            all_right = ~marked & all_right
            if in_floats:
                axes = list(map(Axis.part, tiling.problem.axes, block[1:]))
                windows, infinite = _non_finite_windows(xp, operands.x[n, g], axes)
                marked, all_right = marked | windows, ~infinite & all_right
            sums = xp.where(marked, xp.nan, sums)
            if operands.bias is not None:
                sums = sums + operands.bias[(g, k, *[None] * problem.rank)].astype(sums.dtype)
            operands.y[(n, g, k, *cells_of_y)] = xp.maximum(sums, 0) if problem.relu else sums
    return all_right


def _non_finite_windows(xp: Any, x: Any, axes: Sequence[Axis]) -> tuple[Any, Any]:
    """``(N, G, 1, *out)``: which of these windows hold a NaN or an Inf; and whether any is Inf."""
    patch = Patch(axes)
    found, infinite = xp.zeros((*x.shape[:2], 1, *patch.shape), bool), False
    for channels in cut(box(x.shape[2:3]), (max(1, _MASKED_CELLS // found.size),)):
        some = x[:, :, slices(channels)[0]]
        patch.fill(some, held := xp.empty((*some.shape[:3], *patch.shape), x.dtype))
        found |= ~xp.isfinite(held).all(axis=2, keepdims=True)
        infinite = xp.isinf(held).any() | infinite
    return window_sums(found, patch.axes), infinite
