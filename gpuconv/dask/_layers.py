"""The lazy forms of the core's convolution and pooling."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Unpack, get_args

import dask.array as da
import numpy as np
from dask.base import tokenize

import gpuconv
from gpuconv._api.arguments import (
    Common,
    DeviceName,
    NanPolicy,
    Padding,
    PaddingModes,
    PerAxis,
    one_of,
)
from gpuconv._api.arrays import adopt
from gpuconv._api.ranks import ranked
from gpuconv._core.geometry import Axis, sources
from gpuconv._core.problem import Pairs, Shape
from gpuconv._filters.devices import device_of, module_of, on_host

from ._graph import BlockFunctions, map_windows
from ._halos import Segment
from ._operands import as_given, checked, plain_chunk, refuse_destination


def _hollow(value: Any) -> Any:
    """In place of a Dask array, a NumPy array of that shape and dtype that takes no memory."""
    lazy = isinstance(value, da.Array)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if lazy else value


class _LazyCall:
    """A checked call of the core on all of a Dask array, and where its axes are in that array."""

    def __init__(self, name: str, rank: int | None, x: Any, *filters: Any, **options: Any) -> None:
        if options.pop("out", None) is not None:
            raise refuse_destination("out")
        self._name, self._x, self._options = name, x, as_given(options)
        self._function = getattr(gpuconv, f"{name}{rank}d" if rank else name)
        # The device is the workers' affair: a client may have no GPU.
        one_of("device", options.get("device", "auto"), get_args(DeviceName))
        anywhere = {**self._options, "device": "cpu", "algorithm": "auto"}
        plan = gpuconv.explain(self._function, *map(_hollow, (x, *filters)), **anywhere)
        self.problem = plan.problem

        last = int(options.get("channels_last", False) and x.ndim > self.problem.rank)
        self.spatial = slice(x.ndim - last - self.problem.rank, x.ndim - last)
        self.channel = x.ndim - 1 if last else self.spatial.start - 1
        """The channel axis, or -1 for a bare image."""

    def on_block(self, block: Sequence[Segment]) -> Callable[..., Any]:
        """The call for one block, which already holds any padding that is not zeros."""
        padding: Pairs = tuple(along.padding for along in block[self.spatial])
        options = {**self._options, "padding": padding}
        options.pop("padding_mode", None)
        return partial(self._function, **options)

    def map(self, task: BlockFunctions, filters: Sequence[Any] = ()) -> Any:
        x, problem = self._x, self.problem
        axes, widths = [Axis(size, 1, out=size) for size in x.shape], [1] * x.ndim
        axes[self.spatial] = problem.axes
        if self.channel >= 0:
            group = max(problem.channels, 1)
            axes[self.channel] = Axis(x.shape[self.channel], group, group, out=problem.groups)
            widths[self.channel] = problem.filters
        name = f"{self._name}-{tokenize(x, problem, self._options, *filters)}"
        dtypes = [dtype for dtype in (problem.dtype, problem.dtypes.indices) if dtype is not None]
        return map_windows(name, x, axes, task, dtypes, filters, widths)


def _filters(x: Any, weight: Any, bias: Any) -> list[Any]:
    """The weight and any bias: lazy, or on the host, from where the graph travels."""
    if weight is None:
        raise TypeError("weight is None; it must be an array")
    arrays = adopt(("x", "weight", "bias"), [_hollow(value) for value in (x, weight, bias)])
    return [
        checked(name, value) if isinstance(value, da.Array) else on_host(array)
        for name, value, array in zip(("weight", "bias"), (weight, bias), arrays[1:], strict=True)
        if value is not None
    ]


def _one_chunk(array: Any) -> Any:
    if isinstance(array, da.Array):
        return array.map_blocks(plain_chunk, meta=array._meta).rechunk(-1)
    return da.from_array(array, -1)  # This copies.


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
    padding_mode: PaddingModes = "zeros",
    activation: Literal["relu"] | None = None,
    nan_policy: NanPolicy = "propagate",
    **common: Unpack[Common],
) -> Any:
    """Cross-correlate a Dask array with a bank of filters, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way. Chunks that split a group of channels are joined.
    weight, bias : array
        NumPy, CuPy or Dask arrays. Each must fit in a worker's memory.
    stride, padding, dilation, groups, padding_mode, activation, nan_policy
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
    filters = _filters(checked("x", x), weight, bias)
    options: dict[str, Any] = {"stride": stride, "dilation": dilation, "groups": groups}
    options |= {"padding": padding, "padding_mode": padding_mode}
    options |= {"activation": activation, "nan_policy": nan_policy}
    call = _LazyCall("conv", rank, x, *filters, **options, **common)
    bare = filters[0].ndim == rank

    def task(block: Sequence[Segment]) -> Callable[..., Any]:
        if bare:
            return call.on_block(block)
        own = block[call.channel].outputs
        return partial(_convolve_groups, call.on_block(block), own, call.problem.filters)

    return call.map(task, [_one_chunk(array) for array in filters])


def _locate(
    function: Callable[..., Any], starts: Shape, axes: Sequence[Axis], spatial: slice, x: Any
) -> Any:
    """Pool one block, and count its indices over the whole array's spatial axes instead."""
    extremes, local = function(x)
    xp, step = module_of(local), 1
    with device_of(local):
        indices = xp.zeros_like(local)
        for start, axis, width in reversed(list(zip(starts, axes, x.shape[spatial], strict=True))):
            cells = xp.asarray(sources(range(start, start + width), axis.size, axis.mode))
            indices += cells[local % width] * step
            local, step = local // width, step * axis.size
    return extremes, indices


def _pool(name: str, rank: int | None, x: Any, **options: Any) -> Any:
    call = _LazyCall(name, rank, checked("x", x), **options)

    def with_indices(block: Sequence[Segment]) -> Callable[..., Any]:
        starts = tuple(along.start for along in block[call.spatial])
        return partial(_locate, call.on_block(block), starts, call.problem.axes, call.spatial)

    return call.map(call.on_block if call.problem.dtypes.indices is None else with_indices)


def _extreme_pool(name: str, extreme: str, example: str) -> Callable[..., Any]:
    """The definition of `max_pool` or `min_pool`."""

    def pool(
        rank: int | None,
        x: Any,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        padding_mode: PaddingModes = "zeros",
        nan_policy: NanPolicy = "propagate",
        **common: Unpack[Common],
    ) -> Any:
        window = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        border = {"padding": padding, "padding_mode": padding_mode, "ceil_mode": ceil_mode}
        choice = {"return_indices": return_indices, "nan_policy": nan_policy}
        return _pool(name, rank, x, **window, **border, **choice, **common)

    pool.__name__ = f"_{name}"
    pool.__doc__ = f"""Keep the {extreme} cell of each window of a Dask array, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way.
    kernel_size, stride, padding, dilation, ceil_mode, return_indices, padding_mode, nan_policy
        As in `gpuconv.{name}`. Indices count over the whole array's spatial axes.
    channels_last, precision, device, algorithm
        Likewise. They apply on the workers.

    Examples
    --------
    >>> {name}(da.from_array([3, 1, 4, 1, 5, 9], chunks=3), (2,)).compute()
    array({example})
    """
    return pool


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
    padding_mode: PaddingModes = "zeros",
    nan_policy: NanPolicy = "propagate",
    **common: Unpack[Common],
) -> Any:
    """Average each window of a Dask array, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Chunked in any way.
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation
        As in `gpuconv.avg_pool`.
    padding_mode, nan_policy, channels_last, precision, device, algorithm
        Likewise. They apply on the workers.

    Examples
    --------
    >>> avg_pool(da.arange(6.0, chunks=3), (2,)).compute()
    array([0.5, 2.5, 4.5])
    """
    window = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    border = {"padding": padding, "padding_mode": padding_mode, "ceil_mode": ceil_mode}
    return _pool(
        "avg_pool", rank, x, **window, **border, **divisor, nan_policy=nan_policy, **common
    )


_max_pool = _extreme_pool("max_pool", "largest", "[3, 4, 9]")
_min_pool = _extreme_pool("min_pool", "smallest", "[1, 1, 5]")

conv, conv1d, conv2d, conv3d = ranked(_conv, None, 1, 2, 3)
max_pool, max_pool1d, max_pool2d, max_pool3d = ranked(_max_pool, None, 1, 2, 3)
min_pool, min_pool1d, min_pool2d, min_pool3d = ranked(_min_pool, None, 1, 2, 3)
avg_pool, avg_pool1d, avg_pool2d, avg_pool3d = ranked(_avg_pool, None, 1, 2, 3)
