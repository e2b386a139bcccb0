"""Filtering between two rates, with no inserted zero multiplied and no discarded output computed.

Output ``m`` is the sum over ``k`` of ``x[k] * h[first + m*down - k*up]``. It meets every `up`-th
tap, and which those are repeats every ``up / gcd(up, down)`` outputs. So the outputs of one
*period* are a bank of filters, which moves along `x` at a stride of ``down / gcd(up, down)``.
"""

from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuconv._api.convolution import conv
from gpuconv._api.operations import explain
from gpuconv._core import caches
from gpuconv._core.dtypes import Array, DType, real_dtype
from gpuconv._core.geometry import as_slice, ceil_div
from gpuconv._core.partition import Block, block_shape, box, cut, slices
from gpuconv._core.problem import Precision
from gpuconv._core.summation import LONGEST_RUN, is_long
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile
from gpuconv._cuda.algorithms import polyphase
from gpuconv._filters import planning
from gpuconv._filters.devices import beside, launch, on_gpu, on_host
from gpuconv._filters.sliding import cells_read, real_parts

from ._extension import extended

# All measured on two Zen 5 cores.
_FILTERS = 32
"""A bank with fewer is too narrow for BLAS, and takes several periods instead."""
_SPREAD = 192
"""A bank's windows start at most this far apart, since it multiplies the zeros around each."""
_PERIODS = 16
"""Fewer do not repay writing out a bank that is too large to keep."""
_GATHERED = 1 << 17
_SMALL = 1 << 16
_KEPT_CELLS = 1 << 17


class Rates(NamedTuple):
    up: int
    down: int
    first: int
    """The tap that the first output takes from the first cell."""

    @property
    def period(self) -> int:
        return self.up // gcd(self.up, self.down)

    def reach(self, outputs: range, taps: int) -> range:
        """The cells that some consecutive outputs read, and perhaps one before them."""
        oldest, newest = (
            (self.first + m * self.down) // self.up for m in (outputs[0], outputs[-1])
        )
        return range(oldest - ceil_div(taps, self.up) + 1, newest + 1)

    def starting_at(self, output: int, cell: int) -> "Rates":
        return self._replace(first=self.first + output * self.down - cell * self.up)


def resample(x: Any, h: Any, rates: Rates, out: Any, precision: Precision) -> None:
    """Fill `out` along the last axis. `h` has its precision, and there are zeros around `x`."""
    up, down, first = rates
    if rates.period == 1:  # Every output meets the same taps.
        taps = h[first % up :: up][::-1]
        if len(taps):
            start = first // up - len(taps) + 1
            return _slide_bank(x, taps[None], start, down // up, out[..., None], precision)
    if on_gpu(x):
        options = {"up": up, "down": down, "first": first, "ordered": precision == "reproducible"}
        return launch(polyphase.record, x, beside(h, x), out, **options)

    h = on_host(h)
    period = rates.period * ceil_div(_FILTERS, rates.period)
    cells = period * (ceil_div(len(h), up) + min(_SPREAD, period * down // up))
    if precision == "reproducible" or (cells > _KEPT_CELLS and out.size < _PERIODS * period):
        return _gather(x, h, rates, out, precision)
    banks = (
        _kept_banks(h.tobytes(), h.dtype, rates, period)
        if cells <= _KEPT_CELLS
        else _banks(h, rates, period)
    )
    _in_banks(x, h, rates, out, period, banks)
    # The zeros around a bank's windows have spread any NaN or Inf.
    if any(np.isnan(part.max()) for part in real_parts(out)):
        _gather(x, h, rates, out, precision, only_nans=True)


def stop_with_plan(
    x: Any, h: Any, rates: Rates, out: Any, precision: Precision, result: Any
) -> None:
    """Answer `explain` with the plan of one period's filters, each as long as a window."""
    length, stride = ceil_div(len(h), rates.up), rates.period * rates.down // rates.up
    bank = np.empty((min(rates.period, out.shape[-1]), 1, length), h.dtype)
    plan = explain(conv, x[..., None, :], bank, stride=stride, padding="full", precision=precision)
    if rates.period > 1 and on_gpu(x):
        planning.stop(plan, result, "polyphase", "each output has taps of its own")
    planning.stop(plan, result)


def _slide_bank(x: Any, bank: Any, start: int, stride: int, out: Any, precision: Precision) -> None:
    """Fill ``(*batch, periods, filters)``. The first period's window begins at cell `start`."""
    reach = range(start, start + (out.shape[-2] - 1) * stride + bank.shape[1])
    cells = cells_read(reach, x.shape[-1], "zeros")
    conv(
        x[..., None, as_slice(cells)],
        bank[:, None],
        stride=stride,
        padding=[(cells.start - reach.start, reach.stop - cells.stop)],
        precision=precision,
        out=out.swapaxes(-1, -2),
    )


def _windows(h: Array, rates: Rates, outputs: Array) -> tuple[Array, Array, Array]:
    """For each output: its first cell, its taps by cell, and whether the first is past `h`."""
    length = ceil_div(len(h), rates.up)
    newest, phase = np.divmod(rates.first + outputs * rates.down, rates.up)
    numbers = phase[:, None] + rates.up * np.arange(length - 1, -1, -1)
    taps, short = h.take(numbers, mode="clip"), numbers[:, 0] >= len(h)
    taps[short, 0] = 0
    return newest - length + 1, taps, short


class _Bank(NamedTuple):
    outputs: slice
    """Of a period."""
    start: int
    weights: Array


def _banks(h: Array, rates: Rates, period: int) -> Iterator[_Bank]:
    """The filters of a period, in banks of one width."""
    spread = max(_SPREAD, ceil_div(len(h), rates.up))
    count = ceil_div(period, ceil_div(period, max(1, spread * rates.up // rates.down)))
    for outputs in (range(period)[at : at + count] for at in range(0, period, count)):
        starts, taps, _ = _windows(h, rates, np.array(outputs))
        length = taps.shape[1]
        width = length + ceil_div((count - 1) * rates.down, rates.up)
        weights = np.zeros((len(outputs), width), h.dtype)
        places = sliding_window_view(weights, length, axis=1, writeable=True)
        places[np.arange(len(outputs)), starts - starts[0]] = taps
        yield _Bank(as_slice(outputs), int(starts[0]), weights)


@caches.cached
def _kept_banks(h: bytes, dtype: DType, rates: Rates, period: int) -> list[_Bank]:
    banks = list(_banks(np.frombuffer(h, dtype), rates, period))
    caches.charge(len(h) + sum(bank.weights.nbytes for bank in banks))
    return banks


def _in_banks(
    x: Array, h: Array, rates: Rates, out: Array, period: int, banks: Iterable[_Bank]
) -> None:
    *batch, total = out.shape
    periods, rest = divmod(total, period)
    copied = rest and prod(batch) * (periods + 1) * period <= _SMALL
    whole = (
        np.empty((*batch, (periods + 1) * period), out.dtype)
        if copied
        else out[..., : total - rest]
    )
    if whole.size:
        by_period, stride = whole.reshape(*batch, -1, period), period * rates.down // rates.up
        for outputs, start, weights in banks:
            _slide_bank(x, weights, start, stride, by_period[..., outputs], "full")
    if copied:
        out[...] = whole[..., :total]
    elif rest:
        _gather(x, h, rates.starting_at(total - rest, 0), out[..., total - rest :], "full")


def _gather(
    x: Array, h: Array, rates: Rates, out: Array, precision: Precision, only_nans: bool = False
) -> None:
    """Copy out each output's own window, and multiply nothing else."""
    length = ceil_div(len(h), rates.up)
    cells = length + rates.down / rates.up  # For each output.
    shape = block_shape(out.shape, limit=_GATHERED / cells, order=range(out.ndim)[::-1])

    def work(block: Block, _: Scratch) -> None:
        rows, target = slices(block[:-1]), out[slices(block)]
        wanted = np.arange(len(block[-1]))
        if only_nans:
            wanted = wanted[np.isnan(target).any(axis=tuple(range(len(rows))))]
        if not len(wanted):
            return
        reach = rates.reach(block[-1], len(h))
        starts, taps, short = _windows(h, rates.starting_at(block[-1].start, reach.start), wanted)
        windows = sliding_window_view(extended(x[rows], reach, out.dtype), length, axis=-1)
        windows = windows[..., starts, :]
        windows[..., short, 0] = 0
        if precision == "reproducible" or is_long(length, real_dtype(h.dtype)):
            target[..., wanted] = _dot_in_order(windows, taps)
        else:
            target[..., wanted] = np.einsum("...ij,ij->...i", windows, taps)

    blocks = list(cut(box(out.shape), shape))
    run_blocks(work, blocks, worthwhile(out.size * length * 3e-9), 48 * _GATHERED)


def _dot_in_order(windows: Array, taps: Array) -> Array:
    """Real products, each rounded, added by ascending cell: the bits of ``polyphase.cu``."""
    result = np.zeros(windows.shape[:-1], windows.dtype)
    for i, cells in enumerate(real_parts(windows)):
        for j, weights in enumerate(real_parts(taps)):
            term = _sum_in_order(cells * weights)
            real_parts(result)[(i + j) % 2][...] += -term if i and j else term
    return result


def _sum_in_order(terms: Array) -> Array:
    length = terms.shape[-1]
    run, total = LONGEST_RUN if is_long(length, terms.dtype) else length, np.zeros(terms.shape[:-1])
    for at in range(0, length, run):
        total += np.add.accumulate(terms[..., at : at + run], axis=-1)[..., -1]
    return total.astype(terms.dtype)
