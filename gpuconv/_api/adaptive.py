"""Pooling to a given size, and its gradients. `_core.spans` says where the windows are."""

from collections.abc import Sequence
from typing import Any, Unpack

from gpuconv._core.call import Call, Planes, Settings, Spec
from gpuconv._core.dtypes import INT64, mean_dtype, result_dtype
from gpuconv._core.problem import Kind, Problem, Shape
from gpuconv._core.spans import adaptive_axis, is_regular

from . import arguments
from .arguments import Common, OutputSize, flag, integer, shape_of
from .describe import check_gradient, ordered, pooling_problem
from .dispatch import Invocation
from .operations import operations


def adaptive_problem(
    kind: Kind, settings: Settings, like: Spec, x_shape: Shape, size: tuple[Any, Any], **fields: Any
) -> tuple[Problem, Shape]:
    """An adaptive pooling or its gradient, with the shape of `y`. It is plain if it can be."""
    rank, output_size = size
    rank = arguments.pooled_rank("output_size", output_size, rank)
    x = Planes.split("the input", x_shape, rank, settings.channels_last, bare=True)
    if 0 in x.spatial:
        raise ValueError(f"the input has shape {x_shape}; an empty spatial axis has no windows")
    entries = zip(x.spatial, arguments.entries("output_size", output_size, rank), strict=True)
    sizes = [(n, n if out is None else integer("output_size", out, 0)) for n, out in entries]
    adaptive = not all(is_regular(*pair) for pair in sizes)
    if adaptive and any(n * out >= 2**62 for n, out in sizes):
        raise ValueError(f"output_size={output_size!r} times the input's size must be below 2**62")
    axes = tuple(adaptive_axis(*pair) for pair in sizes)
    return pooling_problem(kind, settings, like, x, axes, adaptive=adaptive, **fields)


def _call(problem: Problem, roles: tuple[str, ...], shape: Shape, settings: Settings) -> Call:
    return Call(problem, roles, shape, ((0, 0),) * problem.rank, settings.channels_last)


def _describe_average(settings: Settings, x: Spec, *size: Any) -> Call:
    dtypes: dict[str, Any] = {"x_dtype": x.dtype, "y_dtype": mean_dtype(x.dtype)}
    problem, shape = adaptive_problem("avg_pool", settings, x, x.shape, size, **dtypes)
    return _call(problem, ("x",), shape, settings)


def _describe_maximum(settings: Settings, x: Spec, return_indices: Any, *size: Any) -> Call:
    indices = INT64 if flag("return_indices", return_indices) else None
    dtypes = {"x_dtype": ordered("x", x), "y_dtype": x.dtype, "indices_dtype": indices}
    problem, shape = adaptive_problem("max_pool", settings, x, x.shape, size, **dtypes)
    return _call(problem, ("x",), shape, settings)


def _describe_average_grad(settings: Settings, grad: Spec, input_shape: Any, *size: Any) -> Call:
    shape = shape_of("input_shape", input_shape)
    dtypes = {"x_dtype": mean_dtype(grad.dtype), "y_dtype": grad.dtype}
    problem, y_shape = adaptive_problem("avg_pool_grad", settings, grad, shape, size, **dtypes)
    check_gradient(grad, y_shape)
    return _call(problem, ("y",), shape, settings)


def _describe_maximum_grad(settings: Settings, grad: Spec, x: Spec, *size: Any) -> Call:
    dtype = result_dtype(ordered("grad_output", grad), ordered("x", x))
    dtypes = {"x_dtype": dtype, "y_dtype": grad.dtype, "values_dtype": x.dtype}
    problem, y_shape = adaptive_problem("max_pool_grad", settings, x, x.shape, size, **dtypes)
    check_gradient(grad, y_shape)
    return _call(problem, ("y", "values"), x.shape, settings)


def _adaptive_avg_pool(
    rank: int | None, x: Any, output_size: OutputSize, **common: Unpack[Common]
) -> Invocation:
    """Average `x` down, or up, to a given spatial size. Integers give floats.

    Along an axis of `size` cells and `out` windows, window ``o`` holds the cells from
    ``floor(o*size / out)`` up to ``ceil((o + 1)*size / out)``, as in PyTorch.

    Parameters
    ----------
    x : array
        ``(*batch, *spatial)``. No channel axis is needed.
    output_size : sequence of int or None
        None keeps an axis's size. In `adaptive_avg_pool`, the length, 1 to 6, sets the number of
        spatial axes. The ``1d``, ``2d`` and ``3d`` forms also take one int.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> adaptive_avg_pool([0.0, 2, 4, 6, 8], (3,))
    array([1., 4., 7.])
    """
    return Invocation(_describe_average, ("x",), (x,), (rank, output_size), common)


def _adaptive_max_pool(
    rank: int | None,
    x: Any,
    output_size: OutputSize,
    return_indices: bool = False,
    **common: Unpack[Common],
) -> Invocation:
    """Keep the largest cell of each of `adaptive_avg_pool`'s windows.

    NaN wins. Ties go to the first cell in row-major order.

    Parameters
    ----------
    x, output_size
        As in `adaptive_avg_pool`. `x` must be real.
    return_indices : bool
        Whether to also return where each maximum is, as int64, flat over the spatial axes.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Returns
    -------
    array, or (array, array) with `return_indices`

    Examples
    --------
    >>> adaptive_max_pool([3, 1, 4, 1, 5], (3,), return_indices=True)
    (array([3, 4, 5]), array([0, 2, 4]))
    """
    return Invocation(_describe_maximum, ("x",), (x,), (return_indices, rank, output_size), common)


def _adaptive_avg_pool_grad(
    rank: int | None,
    grad_output: Any,
    input_shape: Sequence[int],
    output_size: OutputSize,
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `adaptive_avg_pool`: each window shares its gradient among its cells.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    input_shape : sequence of int
        All of ``x.shape``, which the result has.
    output_size
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> adaptive_avg_pool_grad([2.0, 30, 4], (5,), (3,))
    array([ 1., 11., 10., 12.,  2.])
    """
    options = input_shape, rank, output_size
    return Invocation(_describe_average_grad, ("grad_output",), (grad_output,), options, common)


def _adaptive_max_pool_grad(
    rank: int | None, grad_output: Any, x: Any, output_size: OutputSize, **common: Unpack[Common]
) -> Invocation:
    """The gradient of `adaptive_max_pool`: each window's goes to its first largest cell.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    x, output_size
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> adaptive_max_pool_grad([1, 10, 100], [0, 7, 0, 0, 2], (3,))
    array([  0,  11,   0,   0, 100])
    """
    names, arrays = ("grad_output", "x"), (grad_output, x)
    return Invocation(_describe_maximum_grad, names, arrays, (rank, output_size), common)


adaptive_avg_pool, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = operations(
    _adaptive_avg_pool, None, 1, 2, 3
)
adaptive_max_pool, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = operations(
    _adaptive_max_pool, None, 1, 2, 3
)
(
    adaptive_avg_pool_grad,
    adaptive_avg_pool_grad1d,
    adaptive_avg_pool_grad2d,
    adaptive_avg_pool_grad3d,
) = operations(_adaptive_avg_pool_grad, None, 1, 2, 3)
(
    adaptive_max_pool_grad,
    adaptive_max_pool_grad1d,
    adaptive_max_pool_grad2d,
    adaptive_max_pool_grad3d,
) = operations(_adaptive_max_pool_grad, None, 1, 2, 3)
