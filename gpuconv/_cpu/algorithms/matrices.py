"""One block's operands as the matrices that its layout describes."""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuconv._core.caches import cached
from gpuconv._core.dtypes import Array, DType
from gpuconv._core.geometry import Axis, round_up
from gpuconv._core.partition import Block, box, slices, trailing
from gpuconv._core.problem import Problem
from gpuconv._cpu.runtime import blas
from gpuconv._cpu.runtime.copies import copy
from gpuconv._cpu.runtime.scratch import Scratch
from gpuconv._cpu.sums import adding_dtype

from .columns import Columns, order_of
from .forward import finite
from .layouts import MatrixLayout, filters_inner, widened


def _view(array: Array, shape: tuple[int, ...]) -> Array | None:
    """The array as a stack of matrices that BLAS can use in place, if it is one."""
    try:
        view = array.reshape(shape, copy=False)
    except ValueError:
        return None
    usable = view.strides[-1] == view.itemsize and view.strides[-2] > 0 and view.flags.aligned
    return view if usable else None


@cached
def _overlapping(
    bind: Callable[[Scratch], tuple[Any, ...]], bands: Axis
) -> Callable[[Scratch], Array]:
    """What views the shifted rows ``(G, rows, ...)`` as one matrix for each band."""

    def view(scratch: Scratch) -> Array:
        stored = scratch.bound(bind)[-1]
        rank = (stored.ndim - 3) // 2
        rows = stored.reshape(*stored.shape[:2], -1, prod(stored.shape[2 + rank :]))
        shape = (len(rows), bands.out, bands.taps * rows.shape[2], rows.shape[3])
        row = shape[3] * rows.itemsize
        step = rows.shape[2] * row
        return as_strided(
            rows, shape, (rows.shape[1] * step, bands.stride * step, row, rows.itemsize)
        )

    return view


class Matrices:
    """A block ``(N, G, K, *out)`` of `y`. Each matrix has the leading axes ``(G, bands)``."""

    def __init__(
        self,
        problem: Problem,
        layout: MatrixLayout,
        dtype: DType,
        block: Block,
        check: bool = False,
    ) -> None:
        self.block, self.index = block, slices(block)
        self.layout, self._dtype = layout, dtype
        self._along = problem.axes[layout.axis]
        self._check = check and layout.band > 0 and (layout.band > 1 or self._along.dilation > 1)
        shape, rank, band = list(map(len, block)), problem.rank, layout.band
        self._crop = trailing(box(shape))
        axes = [axis.part(some) for axis, some in zip(problem.axes, block[3:], strict=True)]
        bands = 1
        if band:
            wide = axes[layout.axis] = widened(axes[layout.axis], band)
            shape[3 + layout.axis % rank] = round_up(shape[3 + layout.axis % rank], band)
        if layout.kind == "rows":
            bands, axes[0] = wide.out, wide._replace(taps=len(wide.reach), stride=1, out=1)
        terms = "taps C" if layout.taps_major else "C taps"
        order = order_of(rank, f"G N out {terms}" if layout.kind == "cells" else f"G {terms} N out")
        counts = (shape[0], shape[1], problem.channels)
        self._columns = Columns(counts, axes, order, dtype, problem.channels_last)
        self._rows = None
        if layout.kind == "rows":
            self._rows = _overlapping(self._columns.bind, wide._replace(size=0, before=0))
        # With one tap and no padding, `x` in this order may be the matrix already.
        self._pointwise = None
        if problem.taps == 1 and not band and self._columns.patch.view is not None:
            without_taps = [axis for axis in order if not 3 <= axis < 3 + rank]
            self._pointwise = [axis if axis < 3 else axis - rank for axis in without_taps]

        self._shape, self._exact_fit = tuple(shape), shape == list(map(len, block))
        spatial, height = range(3, 3 + rank), shape[2] * max(1, band)
        width = prod(shape) // (shape[1] * bands * height)
        sides = (width, -1) if layout.kind == "cells" else (-1, width)
        self._matrix_shape = (shape[1], 1, *sides)
        self._turned = filters_inner(problem, layout)
        steps = self._along.stride, self._along.dilation
        self.form: Hashable = layout[:3], self._turned, steps, dtype
        if self._turned:
            self._order, self._stored = (1, 0, *spatial, 2), (shape[1], 1, width, height)
        else:
            self._order = (1, 3, 2, 0, *spatial[1:]) if self._rows else (1, 2, 0, *spatial)
            self._stored = (shape[1], bands, height, width)

    def _windows(self, x: Array, scratch: Scratch) -> Array:
        """``(terms, windows)``."""
        x, matrix = x[self.index[:2]], None
        if self._pointwise and x.dtype == self._dtype:
            matrix = _view(
                x[self._columns.patch.view].transpose(self._pointwise), self._matrix_shape
            )
        if matrix is None:
            stored = self._columns.gather(x, scratch)
            matrix = scratch.bound(self._rows) if self._rows else stored.reshape(self._matrix_shape)
        return matrix.mT if self.layout.kind == "cells" else matrix

    def _sums(self, y: Array | None, scratch: Scratch) -> tuple[Array, Array]:
        """A block of sums and its view ``(filters, windows)``: `y` itself if that will do."""
        matrix = None
        if y is not None and self._exact_fit and y.dtype == self._dtype:
            sums, matrix = y, _view(y.transpose(self._order), self._stored)
        if matrix is None:
            sums = scratch.array("sums", self._shape, self._dtype, self._order)
            matrix = sums.transpose(self._order).reshape(self._stored)
            sums = sums if self._exact_fit else sums[self._crop]
        return sums, matrix.mT if self._turned else matrix

    def weights(self, weight: Array) -> Array:
        """``(filters, terms)``, a view if possible."""
        groups, filters = weight.shape[:2]
        if self.layout.band:
            matrix, shifted = self._banded(weight.shape)
            shifted[...] = weight[:, None]
            return matrix
        if self.layout.taps_major:
            weight = np.moveaxis(weight, 2, -1)
        if abs(weight.strides[1]) < abs(weight.strides[-1 if self.layout.taps_major else 2]):
            turned = np.ascontiguousarray(np.moveaxis(weight, 1, -1), self._dtype)
            return turned.reshape(groups, 1, -1, filters).mT
        return np.ascontiguousarray(weight, self._dtype).reshape(groups, 1, filters, -1)

    def sums(self, x: Array, weights: Array, y: Array | None, scratch: Scratch) -> Array | None:
        sums, product = self._sums(y, scratch)
        blas.matmul(weights, self._windows(x, scratch), out=product)
        # A band's zeros spread NaN and Inf to every row of their product, the first included.
        return None if self._check and not finite(product[:, :, 0]) else sums

    def add_gradient(self, x: Array, y: Array, target: Array, scratch: Scratch) -> None:
        """Add this block's terms to its groups' and filters' weight gradient."""
        y = y[self.index]
        sums, matrix = self._sums(y, scratch)
        if sums is not y:
            copy(sums, y)
        windows = self._windows(x, scratch)
        product = scratch.array("product", (*matrix.shape[:3], windows.shape[2]), self._dtype)
        blas.matmul(matrix, windows.mT, out=product)
        if self.layout.band:
            matrix, shifted = self._banded(target.shape)
            matrix[...] = product.sum(
                axis=1, keepdims=True, dtype=adding_dtype(product.shape[1], self._dtype)
            )
            target += shifted.sum(axis=1)
        else:
            view = np.moveaxis(target, 2, -1) if self.layout.taps_major else target
            view += product.reshape(view.shape)

    def _banded(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """A matrix of zeros, and the view ``(G, band, K, C, *taps)`` of where the weights go."""
        layout, along = self.layout, self._along
        groups, filters, *terms = shape
        at = 1 + layout.axis % (len(terms) - 1)
        terms[at] = widened(along, layout.band).taps
        inner = [*range(4, 3 + len(terms)), 3] if layout.taps_major else range(3, 3 + len(terms))
        # BLAS is fastest when the product's inner axis is also this matrix's.
        order = (0, *inner, 1, 2) if self._turned else (0, 1, 2, *inner)
        full = (groups, layout.band, filters, *terms)
        stored = np.zeros([full[axis] for axis in order], self._dtype)
        strides = [stored.strides[order.index(axis)] for axis in range(len(full))]
        strides[1] += along.stride * strides[3 + at] * (layout.band > 1)
        strides[3 + at] *= along.dilation
        shifted = np.ndarray((groups, layout.band, *shape[1:]), self._dtype, stored, 0, strides)
        if self._turned:
            return stored.reshape(groups, 1, -1, layout.band * filters).mT, shifted
        return stored.reshape(groups, 1, layout.band * filters, -1), shifted
