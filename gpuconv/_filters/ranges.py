"""The least and the greatest cell of an integer array. On a GPU, each answer costs a wait."""

from typing import Any

import numpy as np

from gpuconv._core.dtypes import INT64, DType, is_whole, limits
from gpuconv._cuda import runtime
from gpuconv._cuda.algorithms import survey

from .devices import launch, module_of, on_gpu, on_host
from .weights import Weights, weights_of

Ends = tuple[int, int]

_MOST_HEADROOM = 1 << 24


def _can_survey(x: Any) -> bool:
    if not (on_gpu(x) and x.size and is_whole(x.dtype) and x.itemsize <= 4):
        return False
    return bool((x.flags.c_contiguous or x.flags.f_contiguous) and x.data.ptr % 16 == 0)


def _report_bytes(x: Any) -> int:
    return 2 * survey.blocks(runtime.require().card(), x.nbytes) * INT64.itemsize


def ends_of(x: Any) -> Ends:
    """Of an array that is not empty. The least of an unsigned one may be given as 0."""
    if not _can_survey(x):
        return int(x.min()) if x.dtype.kind == "i" else 0, int(x.max())
    report = module_of(x).empty(_report_bytes(x), np.uint8).view(INT64)
    launch(survey.record, x, report)
    ends = on_host(report)
    return int(ends.min()), int(ends.max())


def weights_and_ends(kernel: Any, x: Any, result: DType) -> tuple[Weights, Ends | None]:
    """A kernel's values. If fetching them takes a wait, the ends of `x` come too where they matter.

    They do where weights of one sign could take a sum of unsigned cells beyond the `result` dtype.
    """
    few = kernel.size <= survey.THREADS and kernel.dtype.kind != "c"
    together = on_gpu(kernel) and on_gpu(x) and kernel.device.id == x.device.id
    if not (together and few and _can_survey(x) and x.dtype.kind in "ub"):
        return weights_of(kernel), None
    cut = _report_bytes(x)

    def report_and_weights(both: Any) -> tuple[Any, Any]:
        return both[:cut].view(INT64), both[cut:].view(kernel.dtype).reshape(kernel.shape)

    both = module_of(x).empty(cut + kernel.nbytes, np.uint8)
    report, weights = report_and_weights(both)
    weights[...] = kernel
    headroom = min(limits(result)[1] // limits(x.dtype)[1], _MOST_HEADROOM)
    launch(survey.record, x, report, weights, headroom=headroom)
    report, weights = report_and_weights(on_host(both))
    least, most = int(report[0::2].min()), int(report[1::2].max())
    return weights_of(weights), (least, most) if least <= most else None
