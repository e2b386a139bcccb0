"""Filtering between two rates along the last axis: ``polyphase.cu``."""

from math import gcd, prod

from gpuconv._core.geometry import ceil_div
from gpuconv._core.summation import LONGEST_RUN, is_long
from gpuconv._cuda.model import SIMPLE_THREADS
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._cuda.runtime.program import Divisor, Program
from gpuconv._cuda.runtime.tensor import Tensor

_PERIODS = 8
_WARP = 32


def record(
    program: Program,
    x: Tensor,
    h: Tensor,
    result: Tensor,
    *,
    up: int,
    down: int,
    first: int,
    ordered: bool,
) -> None:
    """`h` has the result's precision. If the sums are `ordered`, each product is rounded too."""
    source, taps, target = x.real, h.real, result.real
    outputs, period = result.shape[-1], up // gcd(up, down)
    # A thread's outputs are far enough apart for a warp's to be adjacent.
    period *= ceil_div(_WARP, period)
    stride = period * down // up
    if period >= outputs:
        period, stride = outputs, 0
    periods = _PERIODS if outputs >= _PERIODS * period else 1
    extents = (*result.shape[:-1], period * ceil_div(outputs, periods * period))
    order, threads = memory_order(result), prod(extents)
    terms = ceil_div(h.size, up)
    nbytes = x.size * x.dtype.itemsize + result.size * result.dtype.itemsize
    positions = up + period * down + 2 * extents[-1] * periods * ceil_div(down, up)
    # The kernel works out the offset of a window's first cell, which may lie far outside.
    offsets = (terms + x.shape[-1] + periods * stride) * abs(source.steps[-1])
    program.launch(
        "polyphase",
        {
            "RANK": len(order),
            "AXIS": order.index(len(order) - 1),
            "Source": source.dtype,
            "Sum": taps.dtype,
            "SOURCE_PARTS": 1 + (x.dtype.kind == "c"),
            "TAP_PARTS": 1 + (h.dtype.kind == "c"),
            "ADJACENT": x.steps[-1] == 1,
            "PERIODS": periods,
            "RUN": LONGEST_RUN if is_long(terms, taps.dtype) else 0,
        },
        [source, taps, target],
        {
            "extents": [Divisor(extents[axis]) for axis in order],
            "source_strides": [source.steps[axis] for axis in order],
            "result_strides": [target.steps[axis] for axis in order],
            "period": Divisor(period),
            "up": Divisor(up),
            "down": down,
            "stride": stride,
            "first_cell": first // up,
            "first_tap": first % up,
            "taps": h.size,
            "terms": terms,
            "tap_stride": taps.steps[0],
            "size": x.shape[-1],
            "outputs": outputs,
            "threads": threads,
        },
        blocks=ceil_div(threads, SIMPLE_THREADS),
        threads=SIMPLE_THREADS,
        seconds=program.card.simple_seconds(threads, 60 + 3 * periods * terms, terms, nbytes),
        contract=not ordered,
        extent=max(positions, offsets),
    )
