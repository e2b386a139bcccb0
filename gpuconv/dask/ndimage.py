"""Every function of `gpuconv.ndimage`, lazily, for Dask arrays.

Each takes the arguments of its namesake, and gives its result on the whole array in the chunks of
`input`. `output` can only be a dtype.

Examples
--------
>>> import dask.array as da
>>> y = maximum_filter(da.from_array([5, 1, 0, 2, 0, 0], chunks=2), 3, mode="wrap")
>>> y.chunks, y.compute()
(((2, 2, 2),), array([5, 5, 2, 2, 2, 5]))
"""

# mypy: allow-untyped-calls

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec

from dask.base import tokenize
from dask.delayed import delayed

from gpuconv import ndimage
from gpuconv._core.geometry import Axis, PaddingMode
from gpuconv.ndimage._arguments import is_dtype
from gpuconv.ndimage._probe import cropped, reach

from ._graph import map_windows
from ._halos import Segment
from ._operands import as_given, checked, refuse_destination

__all__ = ndimage.__all__

P = ParamSpec("P")


def _axis(size: int, chunks: int, halo: int, mode: PaddingMode) -> Axis:
    """A block gets real cells only, since every pass of a filter extends its own input.

    One that holds the whole axis also wraps by itself.
    """
    wraps_round = mode == "circular" and chunks > 1 and halo < size
    axis = Axis(size, 2 * halo + 1, before=halo, out=size)
    return axis.with_mode("circular") if wraps_round else axis


def _filter_block(keep: tuple[slice, ...], block: Any, call: Callable[..., Any]) -> Any:
    return call(block, keep)


def _task(block: Sequence[Segment]) -> Callable[..., Any]:
    keep = (slice(b.outputs.start - b.start, b.outputs.stop - b.start) for b in block)
    return partial(_filter_block, tuple(keep))


def _lazy(function: Callable[P, Any]) -> Callable[P, Any]:
    signature = inspect.signature(function)

    @wraps(function, assigned=("__name__", "__qualname__", "__annotations__"))
    def lazy(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        x = checked("input", given.pop("input"))
        if not is_dtype(given.get("output")):
            raise refuse_destination("output")
        options = as_given(given)
        halos, modes, dtype = reach(function, x.shape, x.dtype, **options)
        options["output"] = dtype
        axes = list(map(_axis, x.shape, x.numblocks, halos, modes))
        name = f"{function.__name__}-{tokenize(x, options)}"
        # A key of its own, so that a large footprint is in the graph once.
        call = delayed(partial(cropped, function, **options), f"call-{name}", traverse=False)
        return map_windows(name, x, axes, _task, [dtype], [call])

    lazy.__doc__ = f"`gpuconv.ndimage.{function.__name__}` of a Dask array, lazily."
    return lazy


black_tophat = _lazy(ndimage.black_tophat)
convolve = _lazy(ndimage.convolve)
convolve1d = _lazy(ndimage.convolve1d)
correlate = _lazy(ndimage.correlate)
correlate1d = _lazy(ndimage.correlate1d)
gaussian_filter = _lazy(ndimage.gaussian_filter)
gaussian_filter1d = _lazy(ndimage.gaussian_filter1d)
gaussian_gradient_magnitude = _lazy(ndimage.gaussian_gradient_magnitude)
gaussian_laplace = _lazy(ndimage.gaussian_laplace)
grey_closing = _lazy(ndimage.grey_closing)
grey_dilation = _lazy(ndimage.grey_dilation)
grey_erosion = _lazy(ndimage.grey_erosion)
grey_opening = _lazy(ndimage.grey_opening)
laplace = _lazy(ndimage.laplace)
maximum_filter = _lazy(ndimage.maximum_filter)
maximum_filter1d = _lazy(ndimage.maximum_filter1d)
minimum_filter = _lazy(ndimage.minimum_filter)
minimum_filter1d = _lazy(ndimage.minimum_filter1d)
morphological_gradient = _lazy(ndimage.morphological_gradient)
morphological_laplace = _lazy(ndimage.morphological_laplace)
prewitt = _lazy(ndimage.prewitt)
sobel = _lazy(ndimage.sobel)
uniform_filter = _lazy(ndimage.uniform_filter)
uniform_filter1d = _lazy(ndimage.uniform_filter1d)
white_tophat = _lazy(ndimage.white_tophat)
