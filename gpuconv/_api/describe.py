"""The checks of each operation: shapes and arguments in, a `Call` out."""

from math import prod
from typing import Any

from gpuconv._core.call import Call, Planes, Settings, Spec, stored_channels_last
from gpuconv._core.dtypes import INT64, DType, is_whole, mean_dtype, result_dtype
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Kind, Operands, Pairs, Problem, Shape

from . import arguments
from .arguments import checked_rank, fit_axes, flag, integer, omits_nan, one_of, shape_of

_CHECKED_WINDOWS = 1 << 20
"""At a time, to bound scratch."""


def _weight_shape(name: str, shape: Shape, rank: int | None) -> tuple[Shape, bool]:
    """A weight's shape with both channel axes, and whether it was one bare filter."""
    if rank is None:
        if len(shape) < 3:
            raise ValueError(
                f"{name} is {shape}; it must be (filters, channels / groups, *taps). "
                "For one bare filter, use conv1d, conv2d or conv3d"
            )
        checked_rank(len(shape) - 2, f"{name} {shape}")
    elif len(shape) == rank:
        return (1, 1, *shape), True
    elif len(shape) == rank + 1:
        raise ValueError(
            f"{name} is {shape}, which is ambiguous with {rank} spatial axes: write "
            f"weight[:, None] for a bank of {shape[0]} one-channel filters, or weight[None] for "
            f"one filter over a volume of {shape[0]} channels"
        )
    elif len(shape) != rank + 2:
        raise ValueError(
            f"{name} is {shape}; with {rank} spatial axes it must have {rank + 2} axes, "
            f"(filters, channels / groups, *taps), or {rank} for one bare filter"
        )
    return shape, False


def _groups(groups: Any, planes: Planes, weight: Shape, bare: bool, transposed: bool) -> int:
    """Check the channel counts. A bare filter makes each plane a group."""
    count = integer("groups", groups)
    if bare:
        if count != 1:
            raise ValueError(f"groups={count} cannot go with one bare filter; leave groups out")
        return 1 if planes.channels is None else planes.channels
    if weight[0] % count:
        raise ValueError(f"groups={count} must divide the first axis of weight, shaped {weight}")
    expected = weight[0] if transposed else weight[1] * count
    if planes.channels != expected:
        raise ValueError(
            f"the input has {planes.channels} channels, but a weight of shape {weight} with "
            f"groups={count} takes {expected}; if the channel axis is elsewhere, set channels_last"
        )
    return count


def _check_bias(bias: Spec | None, filters: int) -> None:
    if bias is not None and bias.shape == ():
        raise ValueError(
            f"bias is a scalar; it must have shape ({filters},). Did you mean stride=?"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias has shape {bias.shape}; it must have shape ({filters},)")


def _relu(activation: Any, dtype: DType) -> bool:
    relu: bool = one_of("activation", activation, (None, "relu")) == "relu"
    if relu and dtype.kind == "c":
        raise TypeError(f"activation='relu' needs real data, not {dtype}; leave activation out")
    return relu


def check_gradient(grad_output: Spec, shape: Shape) -> None:
    if grad_output.shape != shape:
        raise ValueError(
            f"grad_output has shape {grad_output.shape}; "
            f"the forward call with these arguments gives {shape}"
        )


def _problem(
    kind: Kind, settings: Settings, like: Spec, x: Planes, axes: tuple[Axis, ...], **fields: Any
) -> Problem:
    """It is laid out `like` that array. Fields such as `x_dtype` give the operands' dtypes."""
    dtypes = {role: fields.pop(f"{role}_dtype", None) for role in Operands._fields}
    return Problem(
        kind,
        axes,
        prod(x.batch),
        dtypes=Operands(**dtypes),
        channels_last=stored_channels_last(like, len(axes), settings.channels_last),
        precision=settings.precision,
        **fields,
    )


def _convolution(
    kind: Kind,
    settings: Settings,
    like: Spec,
    x_shape: Shape,
    weight_shape: Shape,
    options: tuple[Any, ...],
    rank: int | None = None,
    **fields: Any,
) -> tuple[Problem, Shape, Pairs]:
    """A convolution or one of its gradients, with the shape of `y` and the padding."""
    stride, padding, dilation, groups, padding_mode = options
    name = "weight_shape" if kind == "grad_weight" else "the shape of weight"
    weight, bare = _weight_shape(name, weight_shape, rank)
    name = "input_shape" if kind == "grad_input" else "x"
    x = Planes.split(name, x_shape, len(weight) - 2, settings.channels_last, bare)
    groups = _groups(groups, x, weight, bare, transposed=False)
    axes, pairs = fit_axes(x.spatial, weight[2:], stride, padding, dilation)
    problem = _problem(
        kind,
        settings,
        like,
        x,
        arguments.with_modes(axes, padding_mode),
        groups=groups,
        channels=weight[1],
        filters=1 if bare else weight[0] // groups,
        **fields,
    )
    y = Planes(x.batch, x.channels if bare else weight[0], tuple(axis.out for axis in axes))
    return problem, y.shape(settings.channels_last), pairs


def _check_rescalable(problem: Problem) -> None:
    """What ``nan_policy="omit"`` needs of a weight, apart from its values."""
    if problem.channels != 1:
        raise ValueError(
            f"nan_policy='omit' needs one channel a group, and weight has {problem.channels}; "
            "filter each channel apart, with one bare filter or with groups"
        )
    if problem.dtypes.weight.kind == "c":
        raise TypeError(f"nan_policy='omit' needs a real weight, not {problem.dtypes.weight}")


def _summed(source: Spec, weight: Spec, bias: Spec | None, activation: Any) -> tuple[DType, Any]:
    """The result's dtype, and the fields that the weight, the bias and the activation decide."""
    dtype = result_dtype(*(spec.dtype for spec in (source, weight, bias) if spec))
    fields = {"weight_dtype": weight.dtype, "bias_dtype": bias.dtype if bias else None}
    return dtype, {**fields, "relu": _relu(activation, dtype)}


def conv(
    settings: Settings,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    rank: int | None,
    activation: Any,
    nan_policy: Any,
    *options: Any,
) -> Call:
    dtype, fields = _summed(x, weight, bias, activation)
    fields |= {"x_dtype": x.dtype, "y_dtype": dtype}
    problem, shape, pairs = _convolution(
        "conv", settings, x, x.shape, weight.shape, options, rank, **fields
    )
    _check_bias(bias, 1 if len(weight.shape) == rank else weight.shape[0])
    if omits := omits_nan(nan_policy):
        _check_rescalable(problem)
        problem = problem.but(omit_nan=not is_whole(x.dtype))
    roles = ("x", "weight", "bias")[: 3 if bias else 2]
    return Call(problem, roles, shape, pairs, settings.channels_last, rescales=omits)


def conv_transpose(
    settings: Settings,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    rank: int | None,
    activation: Any,
    groups: Any,
    *geometry: Any,
) -> Call:
    dtype, fields = _summed(x, weight, bias, activation)
    shape, bare = _weight_shape("the shape of weight", weight.shape, rank)
    y = Planes.split("x", x.shape, len(shape) - 2, settings.channels_last, bare)
    groups = _groups(groups, y, shape, bare, transposed=True)
    _check_bias(bias, 1 if bare else shape[1] * groups)
    axes, pairs = arguments.transposed_axes(y.spatial, shape[2:], *geometry)
    fields |= {"groups": groups, "channels": shape[1], "filters": 1 if bare else shape[0] // groups}
    problem = _problem("grad_input", settings, x, y, axes, x_dtype=dtype, y_dtype=x.dtype, **fields)
    sizes = tuple(axis.size for axis in axes)
    result = Planes(y.batch, y.channels if bare else shape[1] * groups, sizes)
    roles = ("y", "weight", "bias")[: 3 if bias else 2]
    return Call(problem, roles, result.shape(settings.channels_last), pairs, settings.channels_last)


def conv_grad_input(
    settings: Settings,
    grad_output: Spec,
    weight: Spec,
    rank: int | None,
    input_shape: Any,
    *options: Any,
) -> Call:
    shape = shape_of("input_shape", input_shape)
    dtype, fields = _summed(grad_output, weight, None, None)
    fields |= {"x_dtype": dtype, "y_dtype": grad_output.dtype, "conjugate": dtype.kind == "c"}
    problem, y_shape, pairs = _convolution(
        "grad_input", settings, grad_output, shape, weight.shape, options, rank, **fields
    )
    check_gradient(grad_output, y_shape)
    return Call(problem, ("y", "weight"), shape, pairs, settings.channels_last)


def conv_grad_weight(
    settings: Settings,
    grad_output: Spec,
    x: Spec,
    rank: int | None,
    weight_shape: Any,
    *options: Any,
) -> Call:
    shape = shape_of("weight_shape", weight_shape)
    dtype = result_dtype(grad_output.dtype, x.dtype)
    fields: dict[str, Any] = {"x_dtype": x.dtype, "y_dtype": grad_output.dtype}
    fields |= {"weight_dtype": dtype, "conjugate": dtype.kind == "c"}
    problem, y_shape, pairs = _convolution(
        "grad_weight", settings, x, x.shape, shape, options, rank, **fields
    )
    check_gradient(grad_output, y_shape)
    if len(shape) == rank:  # All planes share one bare filter, so they all are its samples.
        problem = problem.but(batch=problem.batch * problem.groups, groups=1, channels_last=False)
    return Call(problem, ("y", "x"), shape, pairs, settings.channels_last)


def _check_windows(axis: Axis, number: int) -> None:
    """Every window must hold a real cell."""
    # Between the first and last windows, only gaps wider than the input can miss it, and such
    # misses repeat every `dilation` windows.
    gaps = min(axis.out, axis.dilation) if axis.dilation > axis.real_end else 1
    first = (range(gaps)[at : at + _CHECKED_WINDOWS] for at in range(0, gaps, _CHECKED_WINDOWS))
    last = range(axis.out - 1, axis.out)
    if not all(axis.counts(False, outputs).all() for outputs in (last, *first)):
        raise ValueError(
            f"along spatial axis {number}, a window of {axis.taps} taps with dilation "
            f"{axis.dilation} holds only padding and none of the {axis.size} real cells; "
            "use less padding or less dilation"
        )


def pooling_problem(
    kind: Kind, settings: Settings, like: Spec, x: Planes, axes: tuple[Axis, ...], **fields: Any
) -> tuple[Problem, Shape]:
    """The problem whose groups are the channels of `x`, and the shape of `y`."""
    groups = 1 if x.channels is None else x.channels
    problem = _problem(
        kind, settings, like, x, axes, groups=groups, channels=1, filters=1, **fields
    )
    y = x._replace(spatial=tuple(axis.out for axis in axes))
    return problem, y.shape(settings.channels_last)


def pooling(
    kind: Kind,
    settings: Settings,
    like: Spec,
    x_shape: Shape,
    window: tuple[Any, ...],
    **fields: Any,
) -> tuple[Problem, Shape, Pairs]:
    """A pooling or its gradient, with the shape of `y` and the padding."""
    rank, kernel_size, stride, padding, dilation, ceil_mode, padding_mode = window
    taps = arguments.pooling_window(kernel_size, rank)
    name = "input_shape" if kind == "avg_pool_grad" else "x"
    x = Planes.split(name, x_shape, len(taps), settings.channels_last, bare=True)
    stride = arguments.pooling_stride(stride, taps)
    axes, pairs = fit_axes(x.spatial, taps, stride, padding, dilation, flag("ceil_mode", ceil_mode))
    axes = arguments.with_modes(axes, padding_mode)
    for number, axis in enumerate(axes):
        if axis.mode == "zeros":
            _check_windows(axis, number)
    return *pooling_problem(kind, settings, like, x, axes, **fields), pairs


def ordered(name: str, array: Spec) -> DType:
    """The dtype of an array whose cells can be compared."""
    if array.dtype.kind == "c":
        raise TypeError(f"{name} is {array.dtype}, which has no order; pool abs({name}) instead")
    return array.dtype


def _averaging(count_include_pad: Any, divisor_override: Any) -> dict[str, Any]:
    divisor = None
    if divisor_override is not None:
        divisor = integer("divisor_override", divisor_override, -(2**63), 2**63)
    if divisor == 0:
        raise ValueError("divisor_override=0 would divide by zero; give a non-zero int or None")
    return {"count_include_pad": flag("count_include_pad", count_include_pad), "divisor": divisor}


def max_pool(
    settings: Settings, x: Spec, minimum: bool, return_indices: Any, nan_policy: Any, *window: Any
) -> Call:
    dtype, indices = ordered("x", x), INT64 if flag("return_indices", return_indices) else None
    problem, shape, pairs = pooling(
        "max_pool",
        settings,
        x,
        x.shape,
        window,
        x_dtype=dtype,
        y_dtype=dtype,
        indices_dtype=indices,
        minimum=minimum,
        omit_nan=omits_nan(nan_policy) and not is_whole(dtype),
    )
    return Call(problem, ("x",), shape, pairs, settings.channels_last)


def avg_pool(
    settings: Settings, x: Spec, averaging: tuple[Any, Any], nan_policy: Any, *window: Any
) -> Call:
    fields = {"x_dtype": x.dtype, "y_dtype": mean_dtype(x.dtype), **_averaging(*averaging)}
    fields["omit_nan"] = omits_nan(nan_policy) and not is_whole(x.dtype)
    problem, shape, pairs = pooling("avg_pool", settings, x, x.shape, window, **fields)
    return Call(problem, ("x",), shape, pairs, settings.channels_last)


def max_pool_grad(settings: Settings, grad_output: Spec, x: Spec, *window: Any) -> Call:
    dtype = result_dtype(ordered("grad_output", grad_output), ordered("x", x))
    fields = {"x_dtype": dtype, "y_dtype": grad_output.dtype, "values_dtype": x.dtype}
    problem, y_shape, pairs = pooling("max_pool_grad", settings, x, x.shape, window, **fields)
    check_gradient(grad_output, y_shape)
    return Call(problem, ("y", "values"), x.shape, pairs, settings.channels_last)


def avg_pool_grad(
    settings: Settings,
    grad_output: Spec,
    input_shape: Any,
    averaging: tuple[Any, Any],
    *window: Any,
) -> Call:
    shape, dtype = shape_of("input_shape", input_shape), grad_output.dtype
    fields = {"x_dtype": mean_dtype(dtype), "y_dtype": dtype, **_averaging(*averaging)}
    problem, y_shape, pairs = pooling(
        "avg_pool_grad", settings, grad_output, shape, window, **fields
    )
    check_gradient(grad_output, y_shape)
    return Call(problem, ("y",), shape, pairs, settings.channels_last)
