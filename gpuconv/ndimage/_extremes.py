"""Minima and maxima over boxes and footprints, and the grey morphology that is made of them."""

from math import isfinite, trunc
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuconv._api.arrays import as_array
from gpuconv._core.dtypes import Array, DType, is_whole, sum_dtype
from gpuconv._core.passes import Chain, Filter, Footprint, FootprintRun, Pass
from gpuconv._filters.devices import on_host

from ._arguments import cells_before, chosen_axes, is_per_axis, padding_mode, per_axis, window_size
from ._calls import Context

Op = Literal["min", "max"]

_FORMULAS: dict[str, tuple[tuple[int, tuple[str, ...]], ...]] = {
    "minimum": ((1, ("erode",)),),
    "maximum": ((1, ("maximise",)),),
    "erosion": ((1, ("erode",)),),
    "dilation": ((1, ("dilate",)),),
    "opening": ((1, ("erode", "dilate")),),
    "closing": ((1, ("dilate", "erode")),),
    "gradient": ((1, ("dilate",)), (-1, ("erode",))),
    "laplace": ((1, ("dilate",)), (1, ("erode",)), (-1, ()), (-1, ())),
    "white top-hat": ((1, ()), (-1, ("erode", "dilate"))),
    "black top-hat": ((1, ("dilate", "erode")), (-1, ())),
}
"""Each term's sign, and what it does to the input. Only a dilation flips its window."""


def _filter(call: Context, branches: list[Chain], signs: tuple[int, ...] = (1,)) -> Filter:
    if call.is_complex:
        raise TypeError("input is complex, and complex numbers have no minimum or maximum")
    return Filter(
        tuple(branches), call.result, signs, omit_nan=call.omit_nan, precision=call.precision
    )


def extreme1d(call: Context, op: Op, size: Any, mode: Any, origin: Any, axis: Any) -> Filter:
    axis, taps = normalize_axis_index(axis, call.ndim), window_size(size)
    before = cells_before(taps, origin)
    window = Pass(op, axis, taps, before, padding_mode(mode), call.cval, call.between)
    return _filter(call, [(window,)])


def morphology(
    call: Context,
    formula: str,
    size: Any,
    footprint: Any,
    structure: Any,
    mode: Any,
    origin: Any,
    axes: Any,
) -> Filter:
    if size is None and footprint is None and structure is None:
        if formula in ("minimum", "maximum"):
            raise RuntimeError("there is no window; pass size or footprint")
        raise ValueError("there is no window; pass size, footprint or structure")
    chosen = chosen_axes(axes, call.ndim)
    cells, heights = _element(footprint, structure, len(chosen))
    origins = dict(zip(chosen, per_axis("origin", origin, len(chosen)), strict=True))

    def chain(verb: str, dtype: DType) -> Chain:
        op: Op = "min" if verb == "erode" else "max"
        flip = verb == "dilate"
        if cells is not None and (heights is not None or not cells.all()):
            return (_footprint(call, op, flip, dtype, cells, heights, mode, origins),)
        sizes = per_axis("size", size if cells is None else cells.shape, len(chosen))
        along = zip(chosen, sizes, per_axis("mode", mode, len(chosen)), strict=True)
        passes = []
        for axis, length, its_mode in along:
            if length > 1:
                taps = int(length)
                before = cells_before(taps, origins[axis], flip)
                passes.append(
                    Pass(op, axis, taps, before, padding_mode(its_mode), call.cval, dtype)
                )
        return tuple(passes)

    # As in SciPy, all but the last operation keep the input's dtype. A difference is rounded once.
    terms, source = _FORMULAS[formula], sum_dtype(call.source)
    widens = is_whole(source) and not is_whole(call.result)
    last = call.between if len(terms) == 1 or widens else source
    branches = []
    for _, verbs in terms:
        dtypes = [*[source] * (len(verbs) - 1), last]
        branches.append(tuple(window for each in map(chain, verbs, dtypes) for window in each))
    filter = _filter(call, branches, tuple(sign for sign, _ in terms))
    if len(terms) == 2 and heights is None:
        windows = [window for branch in branches for window in branch]
        return filter._replace(ordered=_is_ordered(formula, windows, cells))
    return filter


def _is_ordered(formula: str, windows: list[Pass | Footprint], cells: Array | None) -> bool:
    """Whether a flat gradient or top-hat is sure not to be negative, even at the edges."""
    modes = {window.mode for window in windows}
    if formula == "gradient":
        return all(isinstance(window, Pass) or window.holds_centre for window in windows)
    # An opening lies below its input if the extended erosion is the erosion of the extended input.
    centred = all(a == b for window in windows for a, b in window.padding.values())
    mirrored = cells is None or all((cells == np.flip(cells, a)).all() for a in range(cells.ndim))
    return modes <= ({"circular", "reflect", "symmetric"} if centred and mirrored else {"circular"})


@np.errstate(all="ignore")
def _element(footprint: Any, structure: Any, rank: int) -> tuple[Array | None, Array | None]:
    """Which cells are in the window, and their heights."""
    heights = cells = None
    if structure is not None:
        heights = on_host(as_array("structure", structure)).astype(float)
        cells = np.ones(heights.shape, bool)
    if footprint is not None:
        cells = on_host(as_array("footprint", footprint)).astype(bool)
    if cells is None:
        return None, None
    if not cells.any():
        raise ValueError("the footprint has no cell that is not zero")
    if cells.ndim != rank:
        raise RuntimeError(
            f"the window has shape {cells.shape}; it needs {rank} axes, one for each filtered axis"
        )
    if heights is not None and heights.shape != cells.shape:
        raise RuntimeError(
            f"structure has shape {heights.shape}; it must have footprint's, {cells.shape}"
        )
    return cells, heights


def _footprint(
    call: Context,
    op: Op,
    flip: bool,
    dtype: DType,
    cells: Array,
    heights: Array | None,
    mode: Any,
    origins: dict[int, Any],
) -> Footprint:
    if is_per_axis(mode):
        raise RuntimeError(f"mode={mode!r} must be one mode, unless the window is a flat box")
    if heights is None:
        heights = np.zeros(cells.shape)
    elif op == "min":
        heights = -heights
    step = slice(None, None, -1 if flip else 1)
    index: Any = (*(step if axis in origins else None for axis in range(call.ndim)), ...)
    cells, heights, cval = np.atleast_1d(cells[index]), np.atleast_1d(heights[index]), call.cval
    if is_whole(call.source):  # SciPy casts to the input's dtype, but for the first cell's height.
        first = np.unravel_index(cells.argmax(), cells.shape)
        fractional, heights = heights[first], np.trunc(heights)
        heights[first] = fractional
        cval = trunc(cval) if isfinite(cval) else cval
    before = tuple(
        cells_before(n, origins.get(axis, 0), flip) for axis, n in enumerate(cells.shape)
    )
    along = {axis: _runs(cells, heights, axis) for axis in reversed(range(cells.ndim))}
    axis = min(along, key=lambda axis: len(along[axis]))  # That with the fewest runs.
    return Footprint(op, axis, cells.shape, before, padding_mode(mode), cval, dtype, along[axis])


def _runs(cells: Array, heights: Array, axis: int) -> tuple[FootprintRun, ...]:
    """Stretches of one height along an axis."""
    cells, heights = np.moveaxis(cells, axis, -1), np.moveaxis(heights, axis, -1)
    joined = cells[..., 1:] & cells[..., :-1] & (heights[..., 1:] == heights[..., :-1])
    starts, ends = cells.copy(), cells.copy()
    starts[..., 1:] &= ~joined
    ends[..., :-1] &= ~joined
    *across, along = starts.nonzero()
    lengths = ends.nonzero()[-1] - along + 1
    across.insert(axis, along)
    firsts = map(tuple, np.transpose(across).tolist())
    levels = heights[starts] + 0.0  # Which turns -0 into 0.
    return tuple(map(FootprintRun, firsts, lengths.tolist(), levels.tolist()))
