"""The cores of the implicit GEMM: which problems each can multiply, in which tiles, how fast."""

from typing import NamedTuple

from gpuconv._core.algorithm import require
from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType, is_half
from gpuconv._core.problem import Problem
from gpuconv._cuda.model import GEMM, Card


class Tile(NamedTuple):
    """A block's tile in ``gemm.cu``, a warp's, and about how many registers a thread needs."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    registers: int


class Core(NamedTuple):
    name: str
    """The enumerator in ``types.cuh``."""
    factor: DType
    rate: float
    """Multiply-adds a clock on one multiprocessor, while nothing else holds it up."""
    tiles: tuple[Tile, ...]
    transform: str = "convert"
    """What the packing pass must do to the factors."""

    @property
    def tf32x3(self) -> bool:
        return self.transform == "split_tf32"

    @property
    def chunk(self) -> int:
        """Cells in 16 bytes."""
        return 16 // self.factor.itemsize

    @property
    def depth(self) -> int:
        """Terms in one tile."""
        return 8 * self.chunk // (1 + self.tf32x3)

    def clocks(self, products: float) -> float:
        """Of the multipliers, unless they are as quick as instructions can be issued."""
        return 0 if self.name == "fma" and self.rate >= 128 else products / self.rate

    def threads(self, tile: Tile) -> int:
        teams = tile.rows // tile.warp_rows * (tile.columns // tile.warp_columns)
        return teams * (128 if self.name == "wgmma" else 32)


_SMALL = Tile(64, 64, 32, 32, 128), Tile(128, 32, 32, 32, 128)
_ROOMY = tuple(tile._replace(registers=168) for tile in _SMALL)
_FMA = (
    Tile(128, 128, 32, 64, 255),
    Tile(128, 64, 32, 64, 255),
    Tile(64, 64, 32, 64, 255),
    _ROOMY[1],
)
_WIDE_CELLS = Tile(128, 64, 32, 32, 255), *_ROOMY
_MMA = (
    Tile(128, 128, 64, 64, 255),
    Tile(256, 64, 64, 64, 255),
    Tile(128, 64, 64, 32, 168),
    *_SMALL,
)
_TF32X3 = Tile(128, 128, 64, 32, 255), Tile(128, 64, 64, 32, 255), *_ROOMY
_MMA_FLOAT64 = Tile(128, 128, 64, 32, 255), *_WIDE_CELLS
_WGMMA = Tile(128, 128, 64, 128, 255), Tile(64, 128, 64, 128, 255), Tile(128, 256, 64, 256, 255)


def fma(problem: Problem, card: Card) -> Core:
    sums = problem.sum_dtype
    return Core("fma", sums, card.fma_rate(sums), _FMA if sums.itemsize == 4 else _WIDE_CELLS)


def _mma_rate(card: Card) -> float:
    return min(card.rates.tensor16 * GEMM.mma_share, GEMM.mma_ceiling)


def factor_dtype(problem: Problem) -> DType:
    """16-bit factors keep their dtype for a wider result only where the sums may drift."""
    first, second = (
        getattr(problem.dtypes, role) for role in {"x", "y", "weight"} - {problem.result}
    )
    narrow = first == second and is_half(first) and problem.dtype == FLOAT32
    dtype: DType = first if narrow and problem.precision == "fast" else problem.dtype
    return dtype


def mma(problem: Problem, card: Card) -> Core:
    factor, rate = factor_dtype(problem), _mma_rate(card)
    require(card.arch >= (75 if factor.name == "float16" else 80))
    if factor == FLOAT64:
        return Core("mma", factor, card.rates.tensor64 * GEMM.mma_share, _MMA_FLOAT64)
    require(is_half(factor) or (factor == FLOAT32 and problem.precision == "fast"))
    return Core("mma", factor, rate * 2 / factor.itemsize, _MMA)


def tf32x3(problem: Problem, card: Card) -> Core:
    """Three TF32 products lose about four roundings a term, which 16 terms or more can hide."""
    summed = {"conv": problem.channels * problem.taps, "grad_input": problem.filters * problem.taps}
    terms = summed.get(problem.kind, problem.batch * problem.windows)
    require(card.arch >= 80 and problem.dtype == FLOAT32 and terms >= 16)
    rate = _mma_rate(card) / 6
    # Stride phases need registers of their own, and the largest tile would then spill in its loop.
    return Core("mma", FLOAT32, rate, _TF32X3[problem.transposed :], "split_tf32")


def wgmma(problem: Problem, card: Card) -> Core:
    require(card.arch == 90 and problem.kind != "grad_weight")
    factor, rate = problem.dtype, card.rates.tensor16 * GEMM.wgmma_share
    if factor == FLOAT32 and problem.precision != "fast":
        return tf32x3(problem, card)._replace(name="wgmma", rate=rate / 6, tiles=_WGMMA[:2])
    require(is_half(factor) or factor == FLOAT32)
    transform = "convert" if is_half(factor) else "round_tf32"
    return Core("wgmma", factor, rate * 2 / factor.itemsize, _WGMMA, transform)
