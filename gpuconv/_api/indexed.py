"""Operations that are given max pooling's indices: unpooling, and gradients that need no `x`."""

from collections.abc import Sequence
from typing import Any, Unpack

from gpuconv._core.call import Call, Planes, Settings, Spec
from gpuconv._core.dtypes import result_dtype
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Kind, Pairs, Shape
from gpuconv._plan.guards import vetted

from . import arguments, describe
from .adaptive import adaptive_problem
from .arguments import Common, OutputSize, Padding, PerAxis, shape_of
from .dispatch import Invocation
from .operations import operations


def _check_indices(indices: Spec, shape: Shape) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices has dtype {indices.dtype}; it must hold integers")
    if indices.shape != shape:
        raise ValueError(f"indices has shape {indices.shape}; it must be the pooled shape, {shape}")


def _unpooled_sizes(output_size: Any, y: Planes, channels_last: bool) -> Shape:
    """The spatial sizes, from themselves or from the result's whole shape."""
    shape, rank = shape_of("output_size", output_size), len(y.spatial)
    if len(shape) == rank:
        return shape
    if len(shape) == len(y.shape(channels_last)):
        whole = Planes.split("output_size", shape, rank, channels_last, bare=True)
        if whole._replace(spatial=y.spatial) == y:
            return whole.spatial
    raise ValueError(
        f"output_size={output_size!r} must be the {rank} spatial sizes, or a whole shape whose "
        f"other axes are those of x, which is {y.shape(channels_last)}"
    )


def _unpooled_axes(
    outs: Shape, sizes: Shape | None, taps: Shape, stride: Any, padding: Any
) -> tuple[tuple[Axis, ...], Pairs]:
    """The axes of the pooling that is undone. It may have been in ceil mode or not."""
    stride = arguments.pooling_stride(stride, taps)
    if sizes is None:
        return arguments.transposed_axes(outs, taps, stride, padding, 1, 0)
    axes, pairs = arguments.fit_axes(sizes, taps, stride, padding, 1, ceil_mode=True)
    for number, (axis, pair, out) in enumerate(zip(axes, pairs, outs, strict=True)):
        exact = (out - 1) * axis.stride + axis.taps - sum(pair)
        if abs(axis.size - exact) >= axis.stride or not out:
            raise ValueError(
                f"along spatial axis {number}, {axis.size} cells do not pool to {out}; the "
                f"unpooled size must be from {exact - axis.stride + 1} to {exact + axis.stride - 1}"
            )
    fitted = zip(axes, outs, strict=True)
    return tuple(axis._replace(out=out, overhang=0) for axis, out in fitted), pairs


def _describe_unpool(
    settings: Settings,
    x: Spec,
    indices: Spec,
    output_size: Any,
    rank: int | None,
    kernel_size: Any,
    *steps: Any,
) -> Call:
    last, taps = settings.channels_last, arguments.pooling_window(kernel_size, rank)
    y = Planes.split("x", x.shape, len(taps), last, bare=True)
    _check_indices(indices, x.shape)
    sizes = None if output_size is None else _unpooled_sizes(output_size, y, last)
    axes, pairs = _unpooled_axes(y.spatial, sizes, taps, *steps)
    dtypes = {"x_dtype": x.dtype, "y_dtype": x.dtype, "winners_dtype": indices.dtype}
    problem, _ = describe.pooling_problem("max_unpool", settings, x, y, axes, **dtypes)
    shape = y._replace(spatial=tuple(axis.size for axis in axes)).shape(last)
    return Call(problem, ("y", "winners"), shape, pairs, last)


def _describe_unpool_grad(
    settings: Settings, grad: Spec, indices: Spec, rank: int | None, kernel_size: Any, *steps: Any
) -> Call:
    last, taps = settings.channels_last, arguments.pooling_window(kernel_size, rank)
    x = Planes.split("grad_output", grad.shape, len(taps), last, bare=True)
    y = Planes.split("indices", indices.shape, len(taps), last, bare=True)
    axes, pairs = _unpooled_axes(y.spatial, x.spatial, taps, *steps)
    dtypes = {"x_dtype": grad.dtype, "y_dtype": grad.dtype, "winners_dtype": indices.dtype}
    problem, shape = describe.pooling_problem("max_unpool_grad", settings, grad, x, axes, **dtypes)
    _check_indices(indices, shape)
    return Call(problem, ("x", "winners"), shape, pairs, last)


def _describe_grad_from_indices(
    settings: Settings, grad: Spec, indices: Spec, input_shape: Any, adaptive: bool, *window: Any
) -> Call:
    """The gradient of a maximum whose indices are known."""
    shape, dtype = shape_of("input_shape", input_shape), describe.ordered("grad_output", grad)
    dtypes = {"x_dtype": result_dtype(dtype), "y_dtype": dtype, "winners_dtype": indices.dtype}
    kind: Kind = "max_pool_grad"
    if adaptive:
        problem, y_shape = adaptive_problem(kind, settings, grad, shape, window, **dtypes)
        pairs: Pairs = ((0, 0),) * problem.rank
    else:
        problem, y_shape, pairs = describe.pooling(kind, settings, grad, shape, window, **dtypes)
    describe.check_gradient(grad, y_shape)
    _check_indices(indices, y_shape)
    return Call(problem, ("y", "winners"), shape, pairs, settings.channels_last)


def _max_unpool(
    rank: int | None,
    x: Any,
    indices: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: Sequence[int] | None = None,
    **common: Unpack[Common],
) -> Invocation:
    """Put pooled cells back where `max_pool` found them, among zeros.

    Where windows overlap and name the same cell, the last in row-major order wins.

    Parameters
    ----------
    x : array
        ``(*batch, *spatial)``, of any dtype, which the result keeps.
    indices : array of int
        Shaped like `x`, as `max_pool` returns them. One outside its own window is a `ValueError`.
        A GPU is waited for to learn that, except in a captured graph, which ignores such a cell.
    kernel_size, stride, padding
        As in the call of `max_pool`.
    output_size : sequence of int, optional
        The spatial sizes of what was pooled, or its whole shape. It is needed when the windows
        left cells over.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> max_unpool([7, 9], [1, 2], (2,), output_size=(5,))
    array([0, 7, 9, 0, 0])
    """
    options = output_size, rank, kernel_size, stride, padding
    return Invocation(_describe_unpool, ("x", "indices"), (x, indices), options, common)


def _max_unpool_grad(
    rank: int | None,
    grad_output: Any,
    indices: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    **common: Unpack[Common],
) -> Invocation:
    """The gradient of `max_unpool`: `grad_output` at each index, or 0 where a later window won.

    Parameters
    ----------
    grad_output : array
        Shaped like the forward result.
    indices, kernel_size, stride, padding
        As in the forward call.
    channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> max_unpool_grad([1, 10, 100, 1000], [1, 1, 3], (2,), stride=1)
    array([   0,   10, 1000])
    """
    names, arrays = ("grad_output", "indices"), (grad_output, indices)
    options = rank, kernel_size, stride, padding
    return Invocation(_describe_unpool_grad, names, arrays, options, common)


def _max_unpool_grad_unchecked(rank: None, *args: Any, **kwargs: Any) -> Invocation:
    """`max_unpool_grad`, for indices that the forward call has checked, so that nothing waits."""
    invocation = _max_unpool_grad(rank, *args, **kwargs)
    return invocation._replace(describe=vetted(invocation.describe))


def _max_pool_grad_from_indices(
    rank: None,
    grad_output: Any,
    indices: Any,
    input_shape: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    **common: Unpack[Common],
) -> Invocation:
    """`max_pool_grad`, from the forward call's own indices. They are trusted, so nothing waits."""
    options = input_shape, False, rank, kernel_size, stride, padding, dilation, ceil_mode, "zeros"
    names, arrays = ("grad_output", "indices"), (grad_output, indices)
    return Invocation(_describe_grad_from_indices, names, arrays, options, common)


def _adaptive_max_pool_grad_from_indices(
    rank: None,
    grad_output: Any,
    indices: Any,
    input_shape: Sequence[int],
    output_size: OutputSize,
    **common: Unpack[Common],
) -> Invocation:
    """`adaptive_max_pool_grad`, as `max_pool_grad_from_indices`."""
    options = input_shape, True, rank, output_size
    names, arrays = ("grad_output", "indices"), (grad_output, indices)
    return Invocation(_describe_grad_from_indices, names, arrays, options, common)


max_unpool, max_unpool1d, max_unpool2d, max_unpool3d = operations(_max_unpool, None, 1, 2, 3)
max_unpool_grad, max_unpool_grad1d, max_unpool_grad2d, max_unpool_grad3d = operations(
    _max_unpool_grad, None, 1, 2, 3
)
[max_unpool_grad_unchecked] = operations(_max_unpool_grad_unchecked, None)
[max_pool_grad_from_indices] = operations(_max_pool_grad_from_indices, None)
[adaptive_max_pool_grad_from_indices] = operations(_adaptive_max_pool_grad_from_indices, None)
