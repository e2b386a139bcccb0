"""Long sums cut into slices, and the ordered second pass that adds them: ``sum.cu``."""

from gpuconv._core.dtypes import DType
from gpuconv._core.geometry import ceil_div
from gpuconv._core.lowering import empty_planes
from gpuconv._core.problem import SUM_ROWS
from gpuconv._cuda.model import SIMPLE_THREADS, Card
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import params

LONGEST_RUN = 1 << 14
"""Terms that one accumulator of a split sum takes, which bounds its rounding drift."""


def partial_sums(
    program: Program, result: Tensor, slices: int, sums: DType, channels_last: bool
) -> Tensor:
    """Scratch for the first slice, shaped like `result`. Slice `s` is ``s * result.size`` on."""
    samples = result.shape[0]
    shape = (slices * samples, *result.shape[1:])
    partial: Tensor = empty_planes(program, shape, sums, channels_last)[:samples]
    return partial


def _rows(slices: int) -> int:
    return SUM_ROWS if slices > SUM_ROWS else 1  # Up to SUM_ROWS slices, one row adds the same.


def sum_seconds(card: Card, cells: int, slices: int, sums: DType) -> float:
    each, nbytes = ceil_div(slices, _rows(slices)), cells * (slices + 1) * sums.itemsize
    return card.simple_seconds(cells * _rows(slices), 50 + 4 * each, each / 8, nbytes)


def record_sum(
    program: Program,
    partial: Tensor,
    slices: int,
    result: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    mend: bool = False,
) -> None:
    rows = _rows(slices)
    program.launch(
        "sum",
        {
            "RANK": len(result.shape) - 3,
            "ROWS": rows,
            **params.epilogue_constants(partial.dtype, bias, result),
        },
        [partial, bias, result],
        [params.numbering(partial), result.steps, params.epilogue(bias, relu, mend), slices],
        blocks=ceil_div(result.size * rows, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        shared_bytes=SIMPLE_THREADS * partial.dtype.itemsize,
        seconds=sum_seconds(program.card, result.size, slices, partial.dtype),
        extent=slices * result.size,
    )
