"""One large image or volume by FFT, one axis at a time, with every core on the same transform.

Planes are transformed along their own axes first, and only those that hold real cells. Then each
bundle of columns along the first axis goes through its transform, the product with the weight's
spectrum and the inverse transform while it is in cache. Last, only the planes and rows that the
result keeps are transformed back. A first axis too long for the scratch is cut as in overlap-save.
"""

from collections.abc import Sequence
from functools import partial
from math import log2, prod, sqrt
from typing import Any

import numpy as np

from gpuconv._core import fft
from gpuconv._core.constants import derived, is_constant
from gpuconv._core.dtypes import Array
from gpuconv._core.geometry import Axis, as_slice, ceil_div
from gpuconv._core.partition import Block, block_shape, box, cut, inside, slices
from gpuconv._core.problem import Operands, Problem
from gpuconv._cpu import costs
from gpuconv._cpu.results import all_finite, finish
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.runtime.threads import run_blocks, worthwhile

_SPECTRA_BYTES = 176 << 20
"""For the transformed planes of the data and the weight together."""
_STEP_BYTES = 1 << 19
"""Of the planes or columns that a thread takes at a time."""
_MAX_PLANE_BYTES = 8 << 20
_MAX_MATRIX = 4
"""Channels times filters. That takes in a complex kernel on complex data."""


def _held(axis: Axis, length: int) -> range:
    """The cells of a transform's input that may be other than zero."""
    reach = axis.reach[:length]
    return inside(reach, axis.size) if axis.mode == "zeros" else range(len(reach))


class Slabs:
    """How a forward convolution is cut into slabs, and its modelled time."""

    def __init__(self, problem: Problem, planes: int) -> None:
        """`planes` is the most that scratch can hold."""
        first, *others = problem.axes
        self._problem, self._dtype = problem, problem.sum_dtype
        self._complex = np.result_type(self._dtype, np.complex64)
        pieces = 1
        while len(_held(first, length := fft.whole_length(first))) > planes or first.out > planes:
            pieces += 1
            first = problem.axes[0].part(range(ceil_div(problem.axes[0].out, pieces)))
            first = first._replace(before=0, size=len(first.reach), mode="zeros")
        self._out, self._lengths = first.out, (length, *map(fft.whole_length, others))
        self._plane = (*self._lengths[1:-1], self._lengths[-1] // 2 + 1)
        columns = prod(self._plane)
        # An odd width keeps the cells of a column out of each other's cache sets.
        width = max(17, _STEP_BYTES // (length * self._complex.itemsize)) | 1
        self._bundles = [slices(some)[0] for some in cut(box([columns]), (width,))]

        area, matrix = prod(self._lengths[1:]), problem.channels * problem.filters
        loaded = len(_held(first, length)) * problem.channels + first.out * problem.filters
        along_first = length * (problem.channels + problem.filters + matrix)
        count = problem.batch * problem.groups * pieces
        butterflies = count * (loaded * log2(area) + along_first * log2(length))
        butterflies += problem.groups * matrix * first.taps * log2(area)
        work = (
            area
            * (0.11e-9 * butterflies + 0.5e-9 * count * loaded)
            * (0.5 + self._dtype.itemsize / 8)
        )
        self._threads = worthwhile(work / count / 3)
        steps = len(self._bundles) + 2 * ceil_div(loaded * area * self._dtype.itemsize, _STEP_BYTES)
        self.seconds = costs.call(work, self._threads, count * (2 * steps + 15))

    @classmethod
    def of(cls, problem: Problem) -> "Slabs | None":
        dense = all(axis.stride == axis.dilation == 1 for axis in problem.axes)
        matrix = problem.channels * problem.filters
        if problem.rank < 2 or not dense or matrix > _MAX_MATRIX:
            return None
        first, *others = problem.axes
        plane = prod(fft.whole_length(axis) + 2 for axis in others) * problem.sum_dtype.itemsize
        beside_weight = _SPECTRA_BYTES // plane - matrix * first.taps
        planes = beside_weight // max(problem.channels, problem.filters)
        enough = min(max(first.out, len(_held(first, fft.whole_length(first)))), 2 * first.taps)
        return cls(problem, planes) if plane <= _MAX_PLANE_BYTES and planes >= enough else None

    def _each(self, work: Any, steps: Sequence[Any]) -> None:
        run_blocks(work, steps, self._threads, 4 * max(_STEP_BYTES, prod(self._plane) * 16))

    def _plane_steps(self, count: int, planes: int) -> list[Block]:
        plane_bytes = prod(self._plane) * self._complex.itemsize
        (at_once,) = block_shape([planes], limit=_STEP_BYTES / plane_bytes)
        return list(cut(box((count, planes)), (1, at_once)))

    def _transform_planes(
        self, cells: Array, axes: Sequence[Axis], into: Array, clean: fft.Clean
    ) -> range:
        """From ``(count, *size)``. Returns where the planes belong along the first axis."""
        first, *rows, last = held = list(map(_held, axes, self._lengths))

        def work(step: Block, scratch: Scratch) -> None:
            wanted = first[as_slice(step[1])], *held[1:]
            pairs = zip(axes, wanted, strict=True)
            windows = [a._replace(taps=1, before=a.before - r.start, out=len(r)) for a, r in pairs]
            shape = (1, *map(len, wanted[:-1]), self._lengths[-1])
            real, target = scratch.array("patch", shape, self._dtype), into[slices(step)]
            real[..., : last.start] = real[..., last.stop :] = 0
            patch = fft.loader(windows, self._lengths)
            patch.fill(cells[as_slice(step[0])], real[..., as_slice(last)])
            index = (slice(None), slice(None), *slices(rows))
            # With any other norm, NumPy runs one direction of float32 transforms in float64.
            np.fft.rfft(clean(real) if clean else real, norm="ortho", out=target[index])
            for axis in reversed(range(2, len(index))):
                lines, kept = target[index[:axis]], rows[axis - 2]
                lines.swapaxes(0, axis)[: kept.start] = lines.swapaxes(0, axis)[kept.stop :] = 0
                np.fft.fft(lines, axis=axis, norm="ortho", out=lines)

        self._each(work, self._plane_steps(len(cells), len(first)))
        return first

    def _transform_columns(self, planes: Array, held: range, columns: Array) -> Array:
        columns[:, : held.start] = columns[:, held.stop :] = 0
        columns[:, as_slice(held)] = planes[:, : len(held)]
        return np.fft.fft(columns, axis=1, norm="ortho", out=columns)

    def _weight_planes(self, weight: Array) -> Array:
        """``(K * C, taps, columns)``, scaled so that the inverse transform gives the sums."""
        kernels = weight.reshape(-1, *weight.shape[2:])
        planes = np.empty((*kernels.shape[:2], *self._plane), self._complex)
        axes = [Axis(taps, 1, out=taps) for taps in kernels.shape[1:]]
        self._transform_planes(kernels, axes, planes, lambda real: real * sqrt(prod(self._lengths)))
        return planes.reshape(*planes.shape[:2], -1)

    def _spectrum(self, planes: Array, bundle: slice) -> Array:
        some = planes[..., bundle]
        columns = np.empty((len(some), self._lengths[0], some.shape[2]), self._complex)
        self._transform_columns(some, range(some.shape[1]), columns)
        return np.conjugate(columns, out=columns)

    def _whole_spectrum(self, weight: Array) -> list[Array]:
        return list(map(partial(self._spectrum, self._weight_planes(weight)), self._bundles))

    def _multiply(self, planes: Array, held: range, spectrum: Any) -> None:
        """Convolve along the first axis. The outputs' planes replace the inputs'."""
        channels, filters = self._problem.channels, self._problem.filters
        flat = planes.reshape(*planes.shape[:2], -1)

        def work(number: int, scratch: Scratch) -> None:
            some = flat[..., self._bundles[number]]
            shape = (channels, self._lengths[0], some.shape[2])
            columns = scratch.array("columns", shape, self._complex)
            self._transform_columns(some[:channels], held, columns)
            if channels == filters == 1:
                columns *= spectrum(number)
            else:
                columns = (spectrum(number).reshape(filters, *shape) * columns).sum(axis=1)
            np.fft.ifft(columns, axis=1, norm="ortho", out=columns)
            some[:filters, : self._out] = columns[:, : self._out]

        self._each(work, range(len(self._bundles)))

    def _finish(self, planes: Array, y: Array, bias: Array | None) -> bool:
        """Transform back into ``(K, *out)``. Says whether all sums were finite."""
        problem, overflows = self._problem, []

        def work(step: Block, scratch: Scratch) -> None:
            lines, target = planes[slices(step)], y[slices(step)]
            for axis in range(2, lines.ndim - 1):
                np.fft.ifft(lines, axis=axis, norm="ortho", out=lines)
                lines = lines[(*[slice(None)] * axis, slice(y.shape[axis]))]
            real = scratch.array("patch", (*lines.shape[:-1], self._lengths[-1]), self._dtype)
            np.fft.irfft(lines, self._lengths[-1], norm="ortho", out=real)
            if not all_finite(real):
                overflows.append(step)
            own = None if bias is None else bias[None, as_slice(step[0])]
            sums = real[None, None, ..., : y.shape[-1]]
            finish(sums, own, problem.relu, target[None, None], problem.dtype)

        self._each(work, self._plane_steps(*y.shape[:2]))
        return not overflows

    def run(self, operands: Operands[Any], clean: fft.Clean) -> bool:
        """Says whether all sums were finite. If not, the result is wrong."""
        problem, (x, y, weight, bias) = self._problem, operands[:4]
        first, *others = problem.axes
        pieces = [
            (first.part(some), as_slice(some)) for (some,) in cut(box([first.out]), (self._out,))
        ]
        depth = max(self._out, *(len(_held(axis, self._lengths[0])) for axis, _ in pieces))
        planes = np.empty(
            (max(problem.channels, problem.filters), depth, *self._plane), self._complex
        )
        for group in range(problem.groups):
            if group == 0 or weight.strides[0]:
                spectrum = None  # The last group's is freed first.
                spectrum = self._spectra(weight[group])
            for sample in range(problem.batch):
                for axis, outputs in pieces:
                    held = self._transform_planes(x[sample, group], [axis, *others], planes, clean)
                    self._multiply(planes, held, spectrum)
                    own = None if bias is None else bias[group]
                    if not self._finish(planes, y[sample, group, :, outputs], own):
                        return False
        return True

    def _spectra(self, weight: Array) -> Any:
        """What gives each bundle's spectrum. Only a prepared operator stores all of it."""
        if is_constant(weight):
            key = "slabs", self._lengths, self._dtype
            return derived(weight, key, partial(self._whole_spectrum, weight)).__getitem__
        planes = self._weight_planes(weight)
        return lambda number: self._spectrum(planes, self._bundles[number])
