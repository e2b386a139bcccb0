"""What a call would do, without its data: for `gpuconv.dask` and the tests."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuconv._core.dtypes import DoesNotFit, DType, check_range
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.passes import Filter, Halo, halos
from gpuconv._core.problem import Shape

from ._arguments import with_cure
from ._calls import Probe
from ._devices import FilterCall
from ._shortcuts import Correlation

Function = Callable[..., Any]


class Reach(NamedTuple):
    """What each result depends on, so that an array can be filtered in parts."""

    halos: Shape
    """Along each axis. A part has the whole array's result for the cells this far inside it, and
    for those towards an end of the array that does not wrap."""
    modes: tuple[PaddingMode, ...]
    dtype: DType
    """The result's."""


def described(function: Function, shape: Shape, dtype: Any, /, *args: Any, **kwargs: Any) -> Filter:
    """The passes of a named filter, given all its arguments but `input`."""
    call: FilterCall = function(Probe(shape, np.dtype(dtype)), *args, **kwargs)
    return call.parts[0]


def reach(function: Function, shape: Shape, dtype: Any, /, *args: Any, **kwargs: Any) -> Reach:
    """Check a call, given all its arguments but `input`, and say what its cells depend on."""
    call: FilterCall | Correlation = function(Probe(shape, np.dtype(dtype)), *args, **kwargs)
    if isinstance(call, Correlation):
        along = [Halo(max(sides), frozenset([call.border.mode])) for sides in call.border.padding]
    else:
        along = halos(call.parts[0].branches, len(shape))
    cells = []
    modes: list[PaddingMode] = []
    for size, (far, used) in zip(shape, along, strict=True):
        if len(used) > 1 and "circular" in used:  # Only the whole axis serves both.
            far, used = size, used - {"circular"}
        cells.append(far)
        modes.append(min(used, default="symmetric"))
    return Reach(tuple(cells), tuple(modes), call.dtype)


def cropped(
    function: Function, x: Any, keep: tuple[slice, ...], /, *args: Any, **kwargs: Any
) -> Any:
    """``function(x, ...)[keep]``, in which the cells that are not kept need not fit the dtype."""
    try:
        return function(x, *args, **kwargs)[keep]
    except OverflowError:
        dtype = reach(function, x.shape, x.dtype, *args, **kwargs).dtype
    call = inspect.signature(function).bind(x, *args, **kwargs)
    call.arguments["output"] = np.int64
    wide = function(*call.args, **call.kwargs)[keep]
    try:
        check_range(int(wide.min()), int(wide.max()), dtype)
    except DoesNotFit as error:
        raise with_cure(error) from None
    return wide.astype(dtype)
