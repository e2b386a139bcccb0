"""Maximum, minimum and average pooling."""

from typing import Any, Unpack

from . import describe
from .arguments import Common, NanPolicy, Padding, PaddingModes, PerAxis
from .dispatch import Invocation
from .operations import operations


def _max_pool(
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
) -> Invocation:
    """Keep the largest cell of each window, with the same bits on every device.

    NaN wins. Ties go to the first cell in row-major order.

    Parameters
    ----------
    x : array
        ``(*batch, *spatial)``, of any real dtype. No channel axis is needed.
    kernel_size : sequence of int
        The window. In `max_pool`, its length, 1 to 6, sets the number of spatial axes. The
        ``1d``, ``2d`` and ``3d`` forms also take one int.
    stride : int or sequence of int, optional
        The window's size by default.
    padding, dilation
        As in `conv`. Every window must hold a cell of `x`, or a copy of one.
    ceil_mode : bool
        Whether to keep a last window that overhangs the end, unless it starts in the padding.
    return_indices : bool
        Whether to also return where each maximum is, as int64, flat over the spatial axes.
    padding_mode : str or sequence of str
        As in `conv`. Under ``"zeros"`` the padding never wins. Under any other mode it holds
        copies of cells, which can, and an index is that of the cell that was copied.
    nan_policy : {"propagate", "omit"}
        Under ``"omit"``, NaN wins only a window that holds nothing else.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Returns
    -------
    array, or (array, array) with `return_indices`

    Examples
    --------
    >>> max_pool([[1, 2, 5, 6], [3, 4, 8, 7]], (2, 2))
    array([[4, 8]])
    """
    window = rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    options = False, return_indices, nan_policy, *window
    return Invocation(describe.max_pool, ("x",), (x,), options, common)


def _min_pool(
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
) -> Invocation:
    """Keep the smallest cell of each window, with the same bits on every device.

    NaN wins. Ties go to the first cell in row-major order.

    Parameters
    ----------
    x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, padding_mode, nan_policy
        As in `max_pool`.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Returns
    -------
    array, or (array, array) with `return_indices`

    Examples
    --------
    >>> min_pool([[1, 2, 5, 6], [3, 4, 8, 7]], (2, 2))
    array([[1, 5]])
    """
    window = rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    options = True, return_indices, nan_policy, *window
    return Invocation(describe.max_pool, ("x",), (x,), options, common)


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
) -> Invocation:
    """Average each window. Integers give floats.

    Parameters
    ----------
    x, kernel_size, stride, padding, ceil_mode, dilation
        As in `max_pool`. `x` may be complex.
    count_include_pad : bool
        Whether zero padding counts in the divisor. The overhang of `ceil_mode` never does.
    divisor_override : int, optional
        A non-zero divisor to use instead of the count.
    padding_mode : str or sequence of str
        As in `conv`. Padding that holds copies of cells always counts in the divisor.
    nan_policy : {"propagate", "omit"}
        Under ``"omit"``, NaN is neither summed nor counted. A window with nothing to count is NaN.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> avg_pool([2.0, 4, 6, 8], (3,), stride=2, padding=1, count_include_pad=False)
    array([3., 6.])
    """
    window = rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode
    options = (count_include_pad, divisor_override), nan_policy, *window
    return Invocation(describe.avg_pool, ("x",), (x,), options, common)


max_pool, max_pool1d, max_pool2d, max_pool3d = operations(_max_pool, None, 1, 2, 3)
min_pool, min_pool1d, min_pool2d, min_pool3d = operations(_min_pool, None, 1, 2, 3)
avg_pool, avg_pool1d, avg_pool2d, avg_pool3d = operations(_avg_pool, None, 1, 2, 3)
