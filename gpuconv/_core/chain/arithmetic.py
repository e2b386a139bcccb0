"""The dtype in which each pass runs, found by following the range of its cells along the chain.

The range shows where a narrow dtype is exact, and whether the result needs checking at all.
"""

from collections.abc import Sequence
from math import inf, isfinite, isnan, trunc
from typing import Any, Literal, NamedTuple

import numpy as np

from ..dtypes import FLOAT32, FLOAT64, DType, is_whole, limits, native, sum_dtype
from ..geometry import round_up
from ..passes import Chain, Filter, Footprint, Halo, Pass, halos

PYTHON_INT = np.dtype(object)
"""For whole numbers that no other dtype holds. Only NumPy has it."""

_DYADIC = 256
"""Weights are *dyadic* if they are whole multiples of one over this."""
_INTEGERS = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "i4", "u4", "i8", "u8")))


class Cells(NamedTuple):
    """What is known of an array: floats, or whole numbers from `low` to `high`."""

    dtype: DType
    """One that holds them exactly."""
    low: float = -inf
    high: float = inf

    @property
    def whole(self) -> bool:
        return self.high < inf

    @property
    def largest(self) -> float:
        """The greatest magnitude."""
        return max(-self.low, self.high)


class TypedPass(NamedTuple):
    """A pass, and how to compute it."""

    window: Pass | Footprint
    dtype: DType
    """Of its arithmetic. The window's `cval` has been made to fit it."""
    source: Cells
    result: Cells
    rounding: Literal["none", "narrow", "truncate", "slack"]
    """What takes the pass from `dtype` to `result`. With slack, truncation follows."""


class Branch(NamedTuple):
    source: Cells
    passes: tuple[TypedPass, ...]
    reads: Literal["cells", "values", "validity"] = "cells"
    """Where the input is NaN, its values and its validity are both 0."""

    @property
    def result(self) -> Cells:
        return self.passes[-1].result if self.passes else self.source

    def split(self, count: int) -> tuple["Branch", "Branch"]:
        """Its first passes, and the rest, which read their result."""
        head = self._replace(passes=self.passes[:count])
        return head, Branch(head.result, self.passes[count:])


class TypedFilter(NamedTuple):
    branches: tuple[Branch, ...]
    combine: Literal["sum", "magnitude", "ratio"]
    signs: tuple[int, ...]
    combined: Cells
    dtype: DType
    """Of the result."""
    omit_nan: bool
    reproducible: bool

    @property
    def checked(self) -> bool:
        """Whether the result may not fit its dtype."""
        if self.dtype.kind not in "iu":
            return False
        low, high = limits(self.dtype)
        return not low <= self.combined.low <= self.combined.high <= high

    @property
    def passes(self) -> list[TypedPass]:
        """Those of every branch."""
        return [step for branch in self.branches for step in branch.passes]

    def only(self, branch: Branch) -> "TypedFilter":
        """The filter whose result is this branch's, in a dtype that holds it exactly."""
        cells = branch.result
        return self._replace(
            branches=(branch,), combine="sum", signs=(1,), combined=cells, dtype=cells.dtype
        )

    def halos(self, rank: int) -> list[Halo]:
        return halos([[step.window for step in branch.passes] for branch in self.branches], rank)

    @property
    def needs_python_ints(self) -> bool:
        return PYTHON_INT in (*(step.dtype for step in self.passes), self.combined.dtype)


def cells_of(dtype: DType) -> Cells:
    return Cells(dtype, *limits(dtype)) if is_whole(dtype) else Cells(dtype)


def must_measure(filter: Filter, dtype: DType) -> bool:
    """Whether the data's own range is needed: sums of all that 64 bits can hold fit no dtype."""
    if not is_whole(dtype) or dtype.itemsize < 8:
        return False
    typed = typed_filter(filter, cells_of(dtype))
    return typed.needs_python_ints or typed.checked


def measured(x: Any) -> Cells:
    """The range of an array of integers, widened so that similar arrays share their programs."""
    least, most = int(x.min()), int(x.max())
    bits = round_up(max(-least, most, 1).bit_length(), 4)
    bound, dtype = (1 << bits) - 1, native(x.dtype)
    low, high = limits(dtype)
    return Cells(dtype, max(low, -bound) if least < 0 else 0, min(high, bound))


def typed_filter(filter: Filter, source: Cells) -> TypedFilter:
    windows = [window for chain in filter.branches for window in chain]
    holes = not source.whole or any(isnan(window.cval) for window in windows)
    omit_nan = filter.omit_nan and holes
    combine: Literal["sum", "magnitude", "ratio"]
    if omit_nan and any(window.op in ("sum", "mean") for window in windows):
        branches, combine, combined = _values_and_validity(filter, source), "ratio", Cells(FLOAT64)
    else:
        branches = tuple(_branch(filter, chain, source) for chain in filter.branches)
        results = [branch.result for branch in branches]
        combine = "magnitude" if filter.magnitude else "sum"
        combined = Cells(filter.sums) if filter.magnitude else _total(results, filter)
    reproducible = filter.precision == "reproducible"
    return TypedFilter(
        branches, combine, filter.signs, combined, filter.dtype, omit_nan, reproducible
    )


def _values_and_validity(filter: Filter, source: Cells) -> tuple[Branch, ...]:
    """The two branches whose ratio omits NaN."""

    def unrounded(fill: float) -> tuple[TypedPass, ...]:
        windows = [window._replace(cval=fill, dtype=FLOAT64) for window in chain]
        return _branch(filter._replace(sums=FLOAT64), (*windows,), Cells(FLOAT64)).passes

    (chain,) = filter.branches
    cval = chain[0].cval
    value, validity = (0, 0) if isnan(cval) else (cval, 1)
    return (
        Branch(source, unrounded(value), "values"),
        Branch(source, unrounded(validity), "validity"),
    )


def _branch(filter: Filter, chain: Chain, source: Cells) -> Branch:
    passes: list[TypedPass] = []
    for window in chain:
        cells = passes[-1].result if passes else source
        if window.mode != "zeros" or not any(map(any, window.padding.values())):
            window = window._replace(cval=0)  # It is never read, so it must not widen the range.
        if isinstance(window, Pass) and window.op in ("sum", "mean"):
            passes.append(_typed_sum(window, cells, filter.sums))
        else:
            passes.append(_typed_extreme(window, cells, filter.omit_nan))
    return Branch(source, tuple(passes))


def _typed_sum(window: Pass, source: Cells, sums: DType) -> TypedPass:
    """A sum or a mean, in the narrowest dtype that is exact, or else in `sums` or float64."""
    weights: Sequence[float] = window.weights or (window.taps,)  # A mean adds before it divides.
    low, high = _with_cval(source, window)
    bounded = source.whole and isfinite(window.cval)
    exact = bounded and _all_whole([*weights, window.cval])
    if exact:
        weights, low, high = [int(weight) for weight in weights], int(low), int(high)
    largest = sum(map(abs, weights)) * max(-low, high)

    if not is_whole(window.dtype):
        dtype = FLOAT32 if exact and largest < 2**23 and window.dtype == FLOAT32 else sums
        return _into_floats(window, dtype, source)

    result = Cells(FLOAT64)
    if bounded and window.op == "sum":
        up, down = sum(w for w in weights if w > 0), sum(w for w in weights if w < 0)
        error = 0 if exact else largest * 2**-40
        ends = up * low + down * high - error, up * high + down * low + error
        result = _whole(*ends, window.dtype)
    elif bounded:
        result = _whole(low, high, window.dtype)
    if exact:
        # With a bit to spare, a quotient that is not whole is not rounded to a whole number.
        if largest >= 2**52:
            return TypedPass(window, PYTHON_INT, source, result, "none")
        dtype = FLOAT32 if largest < 2**23 else FLOAT64
        divides = window.op == "mean"
        return TypedPass(window, dtype, source, result, "truncate" if divides else "none")
    if bounded and is_dyadic(window) and window.cval % 1 == 0 and largest * _DYADIC < 2**24:
        return TypedPass(window, FLOAT32, source, result, "truncate")
    fractional = window.op == "mean" or not _all_whole(weights)
    return TypedPass(window, FLOAT64, source, result, "slack" if fractional else "truncate")


def _typed_extreme(window: Pass | Footprint, source: Cells, omit_nan: bool) -> TypedPass:
    heights = [run.height for run in window.runs] if isinstance(window, Footprint) else [0]
    if source.whole:
        window = window._replace(cval=_whole_cval(window, source, omit_nan))
    if source.whole and _all_whole([*heights, window.cval]):
        low, high = map(int, _with_cval(source, window))
        lowest, highest = int(min(heights)), int(max(heights))
        ends = low, high, lowest, highest, low + lowest, high + highest
        cells = _whole(min(ends), max(ends), source.dtype)
        return TypedPass(window, cells.dtype, source, cells, "none")

    dtype = FLOAT64 if source.whole else sum_dtype(source.dtype)
    if is_whole(window.dtype):
        return TypedPass(window, dtype, source, Cells(dtype), "truncate")
    return _into_floats(window, np.promote_types(dtype, window.dtype), source)


def _into_floats(window: Pass | Footprint, dtype: DType, source: Cells) -> TypedPass:
    """A pass that is computed in `dtype` and has a float result."""
    if dtype.itemsize <= window.dtype.itemsize:
        return TypedPass(window, dtype, source, Cells(dtype), "none")
    return TypedPass(window, dtype, source, Cells(window.dtype), "narrow")


def _whole_cval(window: Pass | Footprint, source: Cells, omit_nan: bool) -> float:
    """A `cval` with the same effect on whole numbers, which is one of them if it can be."""
    cval = window.cval
    if isinstance(window, Footprint) and not (window.flat and window.holds_centre):
        return cval
    if omit_nan and isnan(cval):
        return source.low if window.op == "max" else source.high
    # One that never wins, as infinity in an erosion, may as well tie.
    cval = max(cval, source.low) if window.op == "max" else min(cval, source.high)
    return trunc(cval) if is_whole(window.dtype) and isfinite(cval) else cval


def _total(terms: Sequence[Cells], filter: Filter) -> Cells:
    """What holds the signed sum of the branches' results, and every step on the way to it."""
    if len(terms) == 1:
        return terms[0]
    if not all(term.whole for term in terms):
        dtypes = [FLOAT32 if term.whole else term.dtype for term in terms]
        wide = is_whole(filter.dtype) or any(t.whole and t.dtype.itemsize > 2 for t in terms)
        return Cells(np.result_type(*map(sum_dtype, [*dtypes, FLOAT64 if wide else filter.dtype])))
    if filter.ordered:
        low, high = min(term.low for term in terms), max(term.high for term in terms)
        return _whole(min(low, 0), max(high, high - low), _INTEGERS[0])
    low, high, ends = 0, 0, []
    for term, sign in zip(terms, filter.signs, strict=True):
        least, most = sorted((sign * int(term.low), sign * int(term.high)))
        low, high = low + least, high + most
        ends += [term.low, term.high, low, high]
    return _whole(min(ends), max(ends), _INTEGERS[0])


def is_dyadic(window: Pass) -> bool:
    """Whether a sum's weights have few enough binary places for exact products, as binomials do."""
    return window.op == "sum" and _all_whole([weight * _DYADIC for weight in window.weights])


def _with_cval(source: Cells, window: Pass | Footprint) -> tuple[float, float]:
    return min(source.low, window.cval), max(source.high, window.cval)


def _all_whole(values: Sequence[float]) -> bool:
    return all(isfinite(value) and value == trunc(value) for value in values)


def _whole(low: float, high: float, preferred: DType) -> Cells:
    """The whole numbers that this range is truncated to, in `preferred` or the narrowest dtype."""
    if not (isfinite(low) and isfinite(high)):
        return Cells(FLOAT64)
    low, high = trunc(low), trunc(high)
    for dtype in (preferred, *_INTEGERS):
        if is_whole(dtype) and limits(dtype)[0] <= low and high <= limits(dtype)[1]:
            return Cells(dtype, low, high)
    return Cells(PYTHON_INT, low, high)
