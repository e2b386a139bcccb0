"""A convolution or input gradient as ``halo.cu`` reads it, whatever the size of its images."""

from math import gcd, prod
from typing import NamedTuple

from gpuconv._core.dtypes import DType, is_half
from gpuconv._core.geometry import Axis, ceil_div, power_of_two
from gpuconv._core.problem import Problem
from gpuconv._cuda.model import GEMM

from .cores import Core

_LONE_TAPS = 32
"""Over a single cell, a transposed window of more taps than this is worth a kernel of its own."""


class GemmAxis(NamedTuple):
    """One axis of the GEMM: a forward window, each of whose outputs is `upsampling` cells."""

    axis: Axis
    upsampling: int = 1
    lead: int = 0
    """The cells of the first output that lie before the result."""


def _upsampled(axis: Axis) -> GemmAxis:
    """An input gradient as a stride-1 convolution with a result for each remainder of the stride.

    Position ``q*stride + r`` receives ``dy[q - j] * w[t]`` wherever ``t*dilation == j*stride + r``.
    So all remainders read the same cells of `dy`, and one with no such `t` has a zero for weight.
    """
    stride = axis.stride
    dilation = axis.dilation // stride if axis.dilation % stride == 0 else 1
    halo = (axis.span - 1) // stride
    first, lead = divmod(axis.before, stride)
    out = ceil_div(lead + axis.size, stride)
    return GemmAxis(
        Axis(axis.out, halo // dilation + 1, 1, dilation, halo - first, out), stride, lead
    )


def gemm_axes(problem: Problem) -> list[GemmAxis]:
    if not problem.transposed:
        return [GemmAxis(axis) for axis in problem.axes]
    axes = list(problem.axes)
    # A single window has any stride. With that of its span, no tap is tried on padding.
    if prod(axis.taps for axis in axes if axis.out == 1) > _LONE_TAPS:
        axes = [axis._replace(stride=axis.span) if axis.out == 1 else axis for axis in axes]
    return [_upsampled(axis) for axis in axes]


class Slide(NamedTuple):
    """A window along one axis, with any folded taps counted as one."""

    taps: int
    stride: int
    dilation: int

    @property
    def shift(self) -> int:
        """In strides, from a tap to the next with the same remainder."""
        return self.dilation // gcd(self.stride, self.dilation)

    def halo(self, outputs: int) -> tuple[int, int]:
        """The `phases` and `length` of the halo of so many outputs.

        Taps that are far apart each get a phase of their own.
        """
        phases = min(self.taps, self.stride // gcd(self.stride, self.dilation))
        length = outputs + (self.taps - 1) // phases * self.shift
        return (phases, length) if phases * length <= self.taps * outputs else (self.taps, outputs)

    def sites(self, outputs: int) -> int:
        """The phases after that of the last tap are one site shorter."""
        phases, length = self.halo(outputs)
        return phases * (length - 1) + (self.taps - 1) % phases + 1


class Pieces(NamedTuple):
    """A piece is what one thread loads of one site."""

    of_site: int
    registers: int


class Layer(NamedTuple):
    """All that the choice of kernels may depend on."""

    core: Core
    slides: tuple[Slide, ...]
    transposed: bool
    upsampling: tuple[int, ...]
    channels_last: bool
    bundled: int
    """Groups that are multiplied together."""
    channels: int
    """Of a bundle's source."""
    filters: int
    """Of a bundle's result."""
    fold: int
    """Taps of the last axis in one chunk."""
    source_bytes: int
    result_bytes: int
    sums: DType
    writes_sums: bool
    """Whether its result and bias have that dtype, so that splits need no kernel of their own."""

    @property
    def chunk(self) -> int:
        """Cells in a chunk. Those of 64 bits come four at a time, in two parts."""
        return _chunk(self.core)

    @property
    def parts(self) -> int:
        return 2 if self.core.tf32x3 or self.core.factor.itemsize == 8 else 1

    @property
    def plane_channels(self) -> int:
        return self.chunk // self.fold

    @property
    def planes(self) -> int:
        """Chunks at each site."""
        return ceil_div(self.channels, self.plane_channels)

    @property
    def taps(self) -> int:
        return prod(slide.taps for slide in self.slides)

    @property
    def columns(self) -> int:
        return self.filters * prod(self.upsampling)

    @property
    def interleave(self) -> int:
        """Columns that lie between the cells of neighbouring rows, or 0 if there are many."""
        return 0 if self.channels_last or self.upsampling[-1] > 8 else self.upsampling[-1]

    @property
    def vectors(self) -> bool:
        """Whether the source has whole chunks of adjacent channels, if it is aligned."""
        return self.channels_last and self.fold == 1 and self.channels % self.chunk == 0

    def stores_directly(self, result_bytes: int) -> bool:
        """Whether sums go from registers to a result of such cells."""
        return self.interleave == 1 and result_bytes >= 4

    def site_cost(self, rows: int) -> float:
        """Of staging a site, as a share of the time of a block of so many rows."""
        row_clocks = self.taps * min(self.columns, 64) * self.chunk / self.core.rate
        return min(0.5, GEMM.chunk_clocks / row_clocks) / rows

    def pieces(self, planes: int) -> Pieces:
        """Of a slab of so many planes."""
        if self.vectors:
            return Pieces(planes, ceil_div(self.chunk * self.source_bytes, 4))
        words = min(self.channels, self.plane_channels) * ceil_div(self.source_bytes, 4)
        by_planes = self.channels_last and self.fold == 1
        return Pieces(planes, words) if by_planes else Pieces(1, planes * words)

    def stack_window(self, stack: int) -> tuple[int, int]:
        """The taps over which the levels of a stack share lines of the halo, and those lines."""
        if stack == 1:
            return 1, 1
        taps, stride, _ = self.slides[-2]
        return taps, (stack - 1) * stride + taps

    def stacked(self, stack: int) -> tuple[Slide, ...]:
        """The windows of whole stacks."""
        if stack == 1:
            return self.slides
        *outer, own, last = self.slides
        return *outer, Slide(self.stack_window(stack)[1], stack * own.stride, 1), last


def _chunk(core: Core) -> int:
    return 8 if is_half(core.factor) else 4


def describe(problem: Problem, core: Core, result: DType, may_bundle: bool) -> Layer:
    """The `result` is wider than the problem's where a later launch finishes the sums."""
    along = gemm_axes(problem)
    channels, filters, source = problem.channels, problem.filters, problem.dtypes.x
    if problem.transposed:
        channels, filters, source = filters, channels, problem.dtypes.y
    upsampling, chunk = tuple(own.upsampling for own in along), _chunk(core)
    # A bundle fills an instruction and, if channels are adjacent, a pair of sectors.
    wide = problem.channels_last and core.name != "fma"
    widest = 4 * chunk if wide else 8
    most = widest // max(channels, filters * prod(upsampling)) if may_bundle else 1
    bundled = max(n for n in range(1, max(1, most) + 1) if problem.groups % n == 0)
    *slides, last = (Slide(axis.taps, axis.stride, axis.dilation) for axis, _, _ in along)

    def folded(fold: int) -> Layer:
        return Layer(
            core,
            (*slides, Slide(ceil_div(last.taps, fold), last.stride, last.dilation * fold)),
            problem.transposed,
            upsampling,
            problem.channels_last,
            bundled,
            bundled * channels,
            bundled * filters,
            fold,
            source.itemsize,
            result.itemsize,
            problem.sum_dtype,
            all(
                dtype is None or dtype == problem.sum_dtype
                for dtype in (result, problem.dtypes.bias)
            ),
        )

    most_folded = min(chunk, power_of_two(last.taps)) if bundled * channels < 2 * chunk else 1
    return min((folded(1 << n) for n in range(most_folded.bit_length())), key=_row_clocks)


def _row_clocks(layer: Layer) -> float:
    """Folding multiplies fewer zeros for missing channels, but may stage a cell several times."""
    sites = prod(slide.sites(8) / 8 for slide in layer.slides)
    multiplying = layer.taps * min(layer.columns, 64) * layer.chunk / layer.core.rate
    loads = layer.fold * layer.channels
    return layer.planes * multiplying + sites * (layer.planes + loads / 4) * GEMM.chunk_clocks
