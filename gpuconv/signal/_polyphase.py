"""Filtering between two rates, with no inserted zero multiplied and no discarded output computed.

Output ``m`` is the sum over ``k`` of ``x[k] * h[first + m*down - k*up]``. It meets every `up`-th
tap, and which those are repeats every ``up / gcd(up, down)`` outputs. So the outputs of one
*period* are a bank of filters, which moves along `x` at a stride of ``down / gcd(up, down)``.
"""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, prod
from operator import call
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuconv._api import dispatch
from gpuconv._api.convolution import conv
from gpuconv._api.operations import explain
from gpuconv._core import caches
from gpuconv._core.dtypes import Array, DType, real_dtype
from gpuconv._core.geometry import ceil_div
from gpuconv._core.partition import Block, block_shape, box, cut, slices
from gpuconv._core.problem import Precision
from gpuconv._core.summation import LONGEST_RUN, is_long
from gpuconv._cpu.runtime import blas
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile
from gpuconv._cuda import runtime
from gpuconv._cuda.algorithms import polyphase
from gpuconv._cuda.runtime.device import memory_order
from gpuconv._filters import planning
from gpuconv._filters.devices import beside, launch, on_gpu, on_host
from gpuconv._filters.sliding import real_parts

from ._extension import extended

# All measured on two Zen 5 cores.
_FILTERS = 32
"""In one matrix product. Fewer are too narrow for BLAS, and more have more zeros around them."""
_SPREAD = 64
"""Their windows start at most this far apart, or two windows if that is more."""
_PERIODS = 8
"""Fewer do not repay writing out a bank that is too large to keep."""
_BLOCK_CELLS = 1 << 17
_KEPT_CELLS = 1 << 17
"""In a bank that is remembered."""
_MOST_CELLS = 1 << 23
"""In any temporary."""


class Rates(NamedTuple):
    up: int
    down: int
    first: int
    """The tap that the first output takes from the first cell."""

    @property
    def period(self) -> int:
        """After how many outputs the same taps come again."""
        return self.up // gcd(self.up, self.down)

    def reach(self, outputs: range, taps: int) -> range:
        """The cells that some consecutive outputs read, and perhaps one before them."""
        oldest, newest = (
            (self.first + m * self.down) // self.up for m in (outputs[0], outputs[-1])
        )
        return range(oldest - ceil_div(taps, self.up) + 1, newest + 1)

    def starting_at(self, output: int, cell: int) -> "Rates":
        """The rates for a part of the result and of the signal that start here."""
        return self._replace(first=self.first + output * self.down - cell * self.up)


def resample(x: Any, h: Any, rates: Rates, out: Any, precision: Precision) -> None:
    """Fill `out` along the last axis. `h` has its precision, and there are zeros around `x`."""
    up, down, first = rates
    if _decimates(x, h, rates):
        _decimate(call, x, h, rates, out, precision)
    elif on_gpu(x):
        options = {"up": up, "down": down, "first": first, "ordered": precision == "reproducible"}
        launch(polyphase.record, x, beside(h, x), out, **options)
    elif dispatch.request({}).device == "cuda":
        gpu = runtime.require()
        near = gpu.empty_like(out)
        resample(gpu.upload(x), h, rates, near, precision)
        gpu.download(near, out)
    else:
        _on_cpu(x, on_host(h), rates, out, precision)


def _on_cpu(x: Array, h: Array, rates: Rates, out: Array, precision: Precision) -> None:
    """The quick ways multiply some zeros, which may spread a NaN or an Inf. Those are redone."""
    if precision != "reproducible" and _is_short(x, h, rates):
        no_nan = _slide_signals(x, h, rates, out)
    elif precision != "reproducible" and (bank := _bank_for(h, rates, out)):
        no_nan = _multiply_bank(x, bank, out)
    else:
        return _gather(x, h, rates, out, precision)
    if not no_nan:
        _gather(x, h, rates, out, precision, only_nans=True)


def _is_short(x: Any, h: Any, rates: Rates) -> bool:
    """Whether a window would mostly hold the zeros around `x`."""
    return bool(3 * x.shape[-1] * rates.up < len(h))


def _decimates(x: Any, h: Any, rates: Rates) -> bool:
    """Whether every output meets the same taps."""
    return rates.period == 1 and rates.first % rates.up < len(h) and not _is_short(x, h, rates)


def _has_nan(array: Array) -> bool:
    return bool(np.isnan(array.view(real_dtype(array.dtype)).max()))


def _slide_signals(x: Array, h: Array, rates: Rates, out: Array) -> bool:
    """Exchange the roles: each signal is a dilated filter over `h`. True if no sum is NaN."""
    (up, down, first), size, outputs = rates, x.shape[-1], out.shape[-1]
    padding = (size - 1) * up - first, first + (outputs - 1) * down + 1 - len(h)
    batch, no_nan = x.shape[:-1], True
    for block in cut(box(batch), block_shape(batch, limit=_MOST_CELLS / max(size, outputs))):
        rows = slices(block)
        signals = x[rows][..., ::-1].astype(out.dtype).reshape(-1, 1, size)
        sums = conv(h[None], signals, stride=down, padding=[padding], dilation=up)
        out[rows] = sums.reshape(out[rows].shape)
        no_nan &= not _has_nan(np.ascontiguousarray(sums))
    return no_nan


def stop_with_plan(
    x: Any, h: Any, rates: Rates, out: Any, precision: Precision, result: Any
) -> None:
    """Answer `explain`. Each output costs what it would if they all met the same taps."""
    if _decimates(x, h, rates):
        planning.stop(_decimate(explain, x, h, rates, out, precision), result)
    alike = _decimate(explain, x, h[:: rates.up], Rates(1, 1, 0), out, precision)
    device = "cuda" if on_gpu(x) or dispatch.request({}).device == "cuda" else "cpu"
    planning.stop(
        replace(alike, device=device),
        result,
        "polyphase",
        "neighbouring outputs meet different taps",
    )


def _decimate(
    apply: Callable[..., Any], x: Any, h: Any, rates: Rates, out: Any, precision: Precision
) -> Any:
    """When every output meets the same taps, they are one filter with a stride."""
    up, down, first = rates
    taps, stride = h[first % up :: up][::-1], down // up
    before = len(taps) - 1 - first // up
    after = (out.shape[-1] - 1) * stride + len(taps) - before - x.shape[-1]
    options = {"stride": stride, "padding": [(before, after)], "precision": precision}
    return apply(conv, x[..., None, :], taps[None, None], **options, out=out[..., None, :])


def _windows(h: Array, rates: Rates, outputs: Array) -> tuple[Array, Array, Array]:
    """For each output: its first cell, each cell's tap, and whether the first cell has none."""
    length = ceil_div(len(h), rates.up)
    newest, phase = np.divmod(rates.first + outputs * rates.down, rates.up)
    numbers = phase[:, None] + rates.up * np.arange(length - 1, -1, -1)
    taps, short = h.take(numbers, mode="clip"), numbers[:, 0] >= len(h)
    taps[short, 0] = 0
    return newest - length + 1, taps, short


class _Bank(NamedTuple):
    """The filters of one or more periods, in sets whose windows are near enough to be one."""

    outputs: int
    stride: int
    """The cells that go by meanwhile. It plays no part if those are all the outputs."""
    starts: Array
    """The first cell of each set's window."""
    weights: Array
    """``(sets, cells of a window, filters)``. The last set may end in filters of no output."""


def _bank_for(h: Array, rates: Rates, out: Array) -> _Bank | None:
    """None if it would cost more to write out than it saves."""
    length = ceil_div(len(h), rates.up)
    near = max(_SPREAD, 2 * length) * rates.up // rates.down
    filters = max(1, min(_FILTERS, near, _MOST_CELLS // (4 * length)))
    outputs = min(rates.period * max(1, filters // rates.period), out.shape[-1])
    filters = min(filters, outputs)
    cells = outputs * (length + filters * rates.down // rates.up)
    if cells <= _KEPT_CELLS:
        return _kept_bank(h.tobytes(), h.dtype, rates, outputs, filters, out.dtype)
    if cells <= _MOST_CELLS and out.size >= _PERIODS * outputs:
        return _bank(h, rates, outputs, filters, out.dtype)
    return None


def _bank(h: Array, rates: Rates, outputs: int, filters: int, dtype: DType) -> _Bank:
    sets = ceil_div(outputs, filters)
    filters = ceil_div(outputs, sets)
    starts, taps, _ = _windows(h, rates, np.arange(sets * filters))
    starts, length = starts.reshape(sets, filters), taps.shape[1]
    offsets = (starts - starts[:, :1]).ravel()
    weights = np.zeros((sets * filters, offsets.max() + length), dtype)
    places = sliding_window_view(weights, length, axis=1, writeable=True)
    places[np.arange(len(taps)), offsets] = taps
    matrices = weights.reshape(sets, filters, -1).swapaxes(1, 2).copy()
    return _Bank(outputs, outputs * rates.down // rates.up, starts[:, 0], matrices)


@caches.cached
def _kept_bank(h: bytes, h_dtype: DType, *arguments: Any) -> _Bank:
    bank = _bank(np.frombuffer(h, h_dtype), *arguments)
    caches.charge(len(h) + bank.weights.nbytes)
    return bank


def _multiply_bank(x: Array, bank: _Bank, out: Array) -> bool:
    """Copy out each set's windows, and multiply them on BLAS. True if no sum is NaN."""
    sets, width, filters = bank.weights.shape
    extents = (*out.shape[:-1], ceil_div(out.shape[-1], bank.outputs))
    cells = max(sets * (width + filters), bank.stride + width)  # For each period.
    periods = max(_BLOCK_CELLS // cells, min(2 * _PERIODS, _MOST_CELLS // cells))
    shape = block_shape(extents, limit=periods, order=memory_order(out))
    with_nan = []

    def work(block: Block, _: Scratch) -> None:
        rows, some = slices(block[:-1]), block[-1]
        starts = np.arange(some.start, some.stop)[:, None] * bank.stride + bank.starts
        first, last = int(starts[0, 0]), int(starts[-1, -1])
        held = extended(x[rows], range(first, last + width), out.dtype)
        windows = _windows_at(held, starts - first, width).reshape(-1, sets, width)
        sums = np.empty((len(windows), sets, filters), out.dtype)
        blas.matmul(windows.swapaxes(0, 1), bank.weights, sums.swapaxes(0, 1))
        if _has_nan(sums):
            with_nan.append(block)
        in_order = sums.reshape(len(sums), -1)[:, : bank.outputs].reshape(*held.shape[:-1], -1)
        target = out[rows][..., some.start * bank.outputs : some.stop * bank.outputs]
        target[...] = in_order[..., : target.shape[-1]]

    threads = worthwhile(out.size * (1e-9 + width * 2e-11))
    run_blocks(
        work, list(cut(box(extents), shape)), threads, 3 * out.itemsize * prod(shape) * cells
    )
    return not with_nan


def _windows_at(cells: Array, starts: Array, width: int) -> Array:
    """A dense copy, ``(*batch, *starts.shape, width)``, of windows along a dense array's rows."""
    rows = np.arange(0, cells.size, cells.shape[-1]).reshape(*cells.shape[:-1], *[1] * starts.ndim)
    every = np.ndarray(
        (cells.size - width + 1, width), cells.dtype, cells, 0, (cells.itemsize,) * 2
    )
    windows: Array = every[rows + starts]
    return windows


def _gather(
    x: Array, h: Array, rates: Rates, out: Array, precision: Precision, only_nans: bool = False
) -> None:
    """Copy out each output's own window, and multiply nothing else."""
    length = ceil_div(len(h), rates.up)
    cells = length + rates.down / rates.up  # For each output.
    shape = block_shape(out.shape, limit=_BLOCK_CELLS / cells, order=range(out.ndim)[::-1])

    def work(block: Block, _: Scratch) -> None:
        rows, target = slices(block[:-1]), out[slices(block)]
        wanted = np.arange(len(block[-1]))
        if only_nans:
            wanted = wanted[np.isnan(target).any(axis=tuple(range(len(rows))))]
        if not len(wanted):
            return
        reach = rates.reach(block[-1], len(h))
        starts, taps, short = _windows(h, rates.starting_at(block[-1].start, reach.start), wanted)
        windows = _windows_at(extended(x[rows], reach, out.dtype), starts, length)
        windows[..., short, 0] = 0
        if precision == "reproducible" or is_long(length, real_dtype(h.dtype)):
            target[..., wanted] = _dot_in_order(windows, taps)
        else:
            target[..., wanted] = np.einsum("...ij,ij->...i", windows, taps)

    blocks = list(cut(box(out.shape), shape))
    run_blocks(
        work, blocks, worthwhile(out.size * length * 3e-9), 48 * _BLOCK_CELLS, uses_blas=False
    )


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
