"""A complex weight as a real one, in one launch: ``doubling.cu``."""

from gpuconv._core.geometry import ceil_div
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor

from . import params


def record(program: Program, weight: Tensor, matrices: Tensor, negated_row: int) -> None:
    """`matrices` is dense, and has twice the filters and channels."""
    parts, cells = weight.real, matrices.size
    program.launch(
        "doubling",
        {"RANK": len(weight.shape) - 3, "Weight": parts.dtype, "Result": matrices.dtype},
        [parts, matrices],
        {
            "numbering": params.numbering_of(matrices.shape, channels_last=False),
            "strides": parts.steps,
            "negated_row": negated_row,
        },
        blocks=ceil_div(cells, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(cells, 60, 1, 2 * cells * matrices.dtype.itemsize),
    )
