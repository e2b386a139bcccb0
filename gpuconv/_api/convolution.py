"""Convolution and transposed convolution."""

from typing import Any, Literal, Unpack

from . import describe
from .arguments import Common, NanPolicy, Padding, PaddingModes, PerAxis
from .dispatch import Invocation
from .operations import operations

_OPERANDS = ("x", "weight", "bias")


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
) -> Invocation:
    """Cross-correlate `x` with a bank of filters, over 1 to 6 spatial axes.

    Along each axis, with no flip and no conjugation::

        y[n, k, o] = bias[k] + sum over c, t of
                     x[n, c, o*stride + t*dilation - before] * weight[k, c, t]

    Parameters
    ----------
    x : array
        ``(*batch, C, *spatial)``, with any number of batch axes and any strides.
    weight : array
        ``(K, C / groups, *taps)``. In `conv`, it sets the number of spatial axes. In `conv1d`,
        `conv2d` and `conv3d`, a weight with only spatial axes is one filter for every plane.
    bias : array, optional
        ``(K,)``, added last.
    stride, dilation : int or sequence of int
        One value, or one for each spatial axis.
    padding : int, sequence or str
        One int, one for each axis, or one ``(before, after)`` pair for each axis; negative
        values crop. Or ``"valid"``, ``"same"``, ``"full"`` or ``"causal"``.
    groups : int
        Channels and filters are cut into this many independent groups.
    padding_mode : {"zeros", "reflect", "symmetric", "replicate", "circular"}, or a sequence
        What the padding holds, along every axis or along each. ``"reflect"`` does not repeat the
        edge; ``"symmetric"`` does.
    activation : {None, "relu"}
        Applied after the bias. ReLU keeps NaN.
    nan_policy : {"propagate", "omit"}
        ``"omit"`` takes NaN in `x` for a missing cell, and rescales each sum by the weight that is
        left. Zero padding is not missing. A window with no weight left gives NaN. It needs one
        channel a group and no negative weight.
    channels_last : bool, default False
        Whether `x` and the result are ``(*batch, *spatial, C)``.
    precision : {"full", "reproducible", "fast"}, default "full"
        ``"reproducible"`` gives the same bits on every device. ``"fast"`` allows TF32,
        Winograd and FFT, whose error is relative to the whole array.
    out : array, optional
        Receives the sums, rounded once to its dtype, and is returned.
        It may overlap an input.
    device : {"auto", "cpu", "cuda"}, default "auto"
        Where to compute. The variable ``GPUCONV_DEVICE`` sets what ``"auto"`` means.
    algorithm : str, default "auto"
        Or ``"tune"``, or one of the `candidates` or `configurations` that `explain` lists.

    Returns
    -------
    array
        ``(*batch, K, *out)``: a CuPy array if `x` is on a GPU, and otherwise a NumPy array.

    Raises
    ------
    OverflowError
        If a sum of integers passes int64.

    Examples
    --------
    >>> conv([[1.0, 2, 3, 4, 5]], [[[1.0, 10]]], padding="same")
    array([[21., 32., 43., 54.,  5.]])
    >>> conv1d([1.0, float("nan"), 3, 5], [0.5, 0.5], nan_policy="omit")
    array([1., 3., 4.])
    """
    options = rank, activation, nan_policy, stride, padding, dilation, groups, padding_mode
    return Invocation(describe.conv, _OPERANDS, (x, weight, bias), options, common)


def _conv_transpose(
    rank: int | None,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: Literal["relu"] | None = None,
    **common: Unpack[Common],
) -> Invocation:
    """Apply the transpose of a convolution. It never conjugates: see `conv_grad_input`.

    Each axis of the result has ``(size - 1)*stride + span - before - after + output_padding``
    cells, where ``span = (taps - 1)*dilation + 1``.

    Parameters
    ----------
    x : array
        ``(*batch, C, *spatial)``.
    weight : array
        ``(C, K / groups, *taps)``.
    bias : array, optional
        ``(K,)``.
    stride, padding, groups, dilation
        Those of the convolution that is transposed. ``"same"`` gives ``size * stride`` cells.
    output_padding : int or sequence of int
        Extends the far end with real values. It cannot go with named padding.
    activation, channels_last, precision, out, device, algorithm
        As in `conv`.

    Examples
    --------
    >>> x, w = [[1.0, 2, 3]], [[[1.0, 10]]]
    >>> conv_transpose(x, w, stride=2)
    array([[ 1., 10.,  2., 20.,  3., 30.]])

    Its gradients are `conv`, and `conv_grad_weight` with the operands swapped. (For complex
    data, conjugate `w` in the first.)

    >>> from gpuconv import conv, conv_grad_weight
    >>> grad = [[1.0, 0, 0, 0, 0, 1]]
    >>> conv(grad, w, stride=2)
    array([[ 1.,  0., 10.]])
    >>> conv_grad_weight(x, grad, (1, 1, 2), stride=2)
    array([[[1., 3.]]])
    """
    options = rank, activation, groups, stride, padding, dilation, output_padding
    return Invocation(describe.conv_transpose, _OPERANDS, (x, weight, bias), options, common)


conv, conv1d, conv2d, conv3d = operations(_conv, None, 1, 2, 3)
conv_transpose, conv_transpose1d, conv_transpose2d, conv_transpose3d = operations(
    _conv_transpose, None, 1, 2, 3
)
