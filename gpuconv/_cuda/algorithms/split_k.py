"""Split-K: long sums cut into splits, and the ordered second pass that adds them, ``sum.cu``."""

from gpuconv._core.dtypes import FLOAT32, FLOAT64, DType
from gpuconv._core.geometry import ceil_div
from gpuconv._core.lowering import empty_planes
from gpuconv._core.summation import LONGEST_RUN, SUM_ROWS
from gpuconv._cuda.model import SIMPLE_THREADS, Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.structs import Divisor
from gpuconv._cuda.runtime.tensor import Tensor

from . import params

_FLOAT32_SPLITS = 256 * SUM_ROWS
"""More are added in float64: their own rounding may have used up nearly all that is allowed."""


def fewest_splits(sums: DType, tiles: int, tile_terms: int) -> int:
    """For a sum of whole tiles, so that no float32 adds more than LONGEST_RUN terms."""
    return ceil_div(tiles, LONGEST_RUN // tile_terms) if sums == FLOAT32 else 1


def partial_sums(
    program: Program, result: Tensor, splits: int, sums: DType, channels_last: bool
) -> Tensor:
    """Scratch for the first split, shaped like `result`. Split `s` is ``s * result.size`` on."""
    samples = result.shape[0]
    shape = (splits * samples, *result.shape[1:])
    partial: Tensor = empty_planes(program, shape, sums, channels_last)[:samples]
    return partial


def _rows(cells: int, splits: int, reproducible: bool) -> int:
    """Threads that share a cell. Up to SUM_ROWS splits, one adds them in the reproducible order."""
    plenty = not reproducible and cells >= 256 * splits and splits <= 256
    return 1 if splits <= SUM_ROWS or plenty else SUM_ROWS


def sum_seconds(
    card: Card, cells: int, splits: int, sums: DType, reproducible: bool = True
) -> float:
    rows = _rows(cells, splits, reproducible)
    batches, nbytes = ceil_div(splits, 8 * rows), cells * (splits + 1) * sums.itemsize
    return card.simple_seconds(cells * rows, 50 + 50 * batches, batches, nbytes)


def record_sum(
    program: Program,
    partial: Tensor,
    splits: int,
    result: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    reproducible: bool = True,
) -> None:
    """Unless `reproducible`, the order is another, which is fixed by the shapes too."""
    rows, sums = _rows(result.size, splits, reproducible), partial.dtype
    total = FLOAT64 if sums == FLOAT32 and splits > _FLOAT32_SPLITS and not reproducible else sums
    program.launch(
        "sum",
        {
            "RANK": len(result.shape) - 3,
            "Total": total,
            **params.epilogue_constants(sums, bias, result),
        },
        [partial, bias, result],
        {
            "numbering": params.numbering(partial),
            "result_strides": result.steps,
            "epilogue": params.epilogue(bias, relu),
            "width": Divisor(SIMPLE_THREADS // rows),
            "rows": rows,
            "splits": splits,
        },
        blocks=ceil_div(result.size * rows, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        shared_bytes=SIMPLE_THREADS * total.itemsize,
        seconds=sum_seconds(program.card, result.size, splits, sums, reproducible),
        extent=splits * result.size,
    )
