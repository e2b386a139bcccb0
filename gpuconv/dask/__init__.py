"""Lazy convolution and pooling of Dask arrays, for data beyond one GPU or one machine.

Chunks may be NumPy or CuPy arrays of any sizes. Each block of the result is one call of the core on
a chunk and its halo, so with ``precision="reproducible"`` it has the bits of the whole-array call.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal, Unpack, get_args

import dask.array as da
import numpy as np

from gpuconv import explain
from gpuconv._api import convolution, pooling
from gpuconv._api.arguments import Common, DeviceName, Padding, PerAxis, one_of
from gpuconv._api.arrays import adopt
from gpuconv._api.ranks import ranked
from gpuconv._core.geometry import PaddingMode
from gpuconv._core.problem import Shape
from gpuconv._filters.devices import as_array, module_of, on_host
from gpuconv._plan.plan import Plan

from ._graph import Grid
from ._halos import Block

__all__ = [
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]


def _core(module: Any, name: str, rank: int | None) -> Any:
    return getattr(module, f"{name}{rank}d" if rank else name)


def _lazy(x: Any) -> Any:
    if not isinstance(x, da.Array):
        raise TypeError(
            f"x is a {type(x).__name__}; it must be a Dask array, as from dask.array.from_array(x)"
        )
    if np.isnan(x.shape).any():
        raise ValueError(f"x has chunks of unknown sizes, {x.shape}; call x.compute_chunk_sizes()")
    as_array("x", x._meta)  # Its chunks must not be masked.
    return x


def _hollow(value: Any) -> Any:
    """In place of a Dask array, a NumPy array of that shape and dtype that takes no memory."""
    lazy = isinstance(value, da.Array)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if lazy else value


def _plan(function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> Plan:
    """Check the whole-array call. The device is the workers' affair: a client may have no GPU."""
    if options.get("out") is not None:
        raise TypeError("out cannot go with a lazy result; use its store or to_zarr method")
    one_of("device", options.get("device", "auto"), get_args(DeviceName))
    anywhere = {**options, "device": "cpu", "algorithm": "auto"}
    return explain(function, *map(_hollow, operands), **anywhere)


def _filters(x: Any, weight: Any, bias: Any) -> list[Any]:
    """The weight and any bias, each as one chunk. They travel from the host, as the graph does."""
    if weight is None:
        raise TypeError("weight is None; it must be an array")
    arrays = adopt(("x", "weight", "bias"), [_hollow(value) for value in (x, weight, bias)])
    return [
        value.rechunk(-1) if isinstance(value, da.Array) else da.from_array(on_host(array), -1)
        for value, array in zip((weight, bias), arrays[1:], strict=True)
        if value is not None
    ]


def _convolve_groups(
    function: Callable[..., Any], groups: range, filters: int, x: Any, *parameters: Any
) -> Any:
    own = slice(groups.start * filters, groups.stop * filters)
    return function(x, *(parameter[own] for parameter in parameters), groups=len(groups))


def _conv(
    rank: int | None,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    activation: Literal["relu"] | None = None,
    **common: Unpack[Common],
) -> Any:
    """Cross-correlate a Dask array with a bank of filters, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way. Chunks that split a group of channels are joined.
    weight, bias : array
        NumPy, CuPy or Dask arrays. Each must fit in a worker's memory.
    stride, padding, dilation, groups, padding_mode, activation
        As in `gpuconv.conv`.
    channels_last, precision, device, algorithm
        Likewise. They apply on the workers.

    Returns
    -------
    dask.array.Array
        Each output is in the chunk that holds the centre of its window.

    Examples
    --------
    >>> y = conv1d(da.arange(6.0, chunks=2), [1, 10], padding="same", padding_mode="circular")
    >>> y.chunks, y.compute()
    (((2, 2, 2),), array([10., 21., 32., 43., 54.,  5.]))
    """
    function = _core(convolution, "conv", rank)
    parameters = _filters(_lazy(x), weight, bias)
    options = {"stride": stride, "dilation": dilation, "activation": activation, **common}
    whole = {**options, "padding": padding, "groups": groups, "padding_mode": padding_mode}
    plan = _plan(function, [x, *parameters], whole)
    grid = Grid(x, plan.problem, common.get("channels_last", False))
    bare = parameters[0].ndim == rank

    def task(blocks: Sequence[Block]) -> Callable[..., Any]:
        run = partial(function, padding=grid.padding(blocks), **options)
        if bare:
            return run
        return partial(_convolve_groups, run, blocks[grid.channel].outputs, plan.problem.filters)

    return grid.map("conv", task, whole, parameters)


def _locate(function: Callable[..., Any], starts: Shape, sizes: Shape, axes: slice, x: Any) -> Any:
    """Pool one block, and count its indices over the whole array's spatial `axes` instead."""
    maxima, local = function(x)
    indices, step = module_of(local).zeros_like(local), 1
    for start, size, width in reversed(list(zip(starts, sizes, x.shape[axes], strict=True))):
        indices += (local % width + start) * step
        local, step = local // width, step * size
    return maxima, indices


def _pool(name: str, rank: int | None, x: Any, padding: Padding, options: dict[str, Any]) -> Any:
    function, whole = _core(pooling, name, rank), {**options, "padding": padding}
    problem = _plan(function, [_lazy(x)], whole).problem
    grid = Grid(x, problem, options.get("channels_last", False))

    def task(blocks: Sequence[Block]) -> Callable[..., Any]:
        run = partial(function, padding=grid.padding(blocks), **options)
        if problem.dtypes.indices is None:
            return run
        starts = tuple(block.start for block in blocks[grid.spatial])
        return partial(_locate, run, starts, x.shape[grid.spatial], grid.spatial)

    result = grid.map(name, task, whole)
    if problem.dtypes.indices is None:
        return result
    return tuple(
        result.map_blocks(itemgetter(number), meta=grid.meta(dtype))
        for number, dtype in enumerate((problem.dtype, problem.dtypes.indices))
    )


def _max_pool(
    rank: int | None,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    **common: Unpack[Common],
) -> Any:
    """Keep the largest cell of each window of a Dask array, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way.
    kernel_size, stride, padding, dilation, ceil_mode, return_indices
        As in `gpuconv.max_pool`. Indices count over the whole array's spatial axes.
    channels_last, precision, device, algorithm
        Likewise. They apply on the workers.

    Examples
    --------
    >>> max_pool(da.from_array([3, 1, 4, 1, 5, 9], chunks=3), (2,)).compute()
    array([3, 4, 9])
    """
    window = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    options = {**window, "ceil_mode": ceil_mode, "return_indices": return_indices, **common}
    return _pool("max_pool", rank, x, padding, options)


def _avg_pool(
    rank: int | None,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
    **common: Unpack[Common],
) -> Any:
    """Average each window of a Dask array, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way.
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
        As in `gpuconv.avg_pool`.
    channels_last, precision, device, algorithm
        Likewise. They apply on the workers.

    Examples
    --------
    >>> avg_pool(da.arange(6.0, chunks=3), (2,)).compute()
    array([0.5, 2.5, 4.5])
    """
    window = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    options = {**window, "ceil_mode": ceil_mode, **divisor, **common}
    return _pool("avg_pool", rank, x, padding, options)


conv, conv1d, conv2d, conv3d = ranked(_conv, None, 1, 2, 3)
max_pool, max_pool1d, max_pool2d, max_pool3d = ranked(_max_pool, None, 1, 2, 3)
avg_pool, avg_pool1d, avg_pool2d, avg_pool3d = ranked(_avg_pool, None, 1, 2, 3)
