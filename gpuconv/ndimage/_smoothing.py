"""The public Gaussians, boxes and derivatives. `_linear` turns their arguments into passes."""

from collections.abc import Sequence
from typing import Any

from gpuconv._api.arguments import NanPolicy
from gpuconv._core.problem import Precision

from . import _linear
from ._arguments import Ints, Mode, Modes
from ._calls import run
from ._explain import explainable


@explainable
def gaussian_filter(
    input: Any,
    sigma: float | Sequence[float],
    order: Ints = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Ints | None = None,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """Blur with a Gaussian, or take its derivatives, as `scipy.ndimage.gaussian_filter` does.

    Parameters
    ----------
    input : array
        A NumPy or CuPy array, or anything that NumPy can convert.
    sigma : float or sequence of float
        The standard deviation in cells, along each of `axes`. Zero leaves an axis alone.
    order : int or sequence of int
        Which derivative to take along each of `axes`.
    output : array or dtype, optional
        Where to put the result, or its dtype; that of `input` by default. The pass along each axis
        is rounded to it, and into integers truncated.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}, or one for each of `axes`
        How each pass extends its input. ``"reflect"`` repeats the edge and ``"mirror"`` does not.
    cval : scalar
        The value beyond the edges under ``"constant"``.
    truncate : float
        Where the Gaussian is cut off, in standard deviations.
    radius : int or sequence of int, optional
        The same in cells. It outranks `truncate`.
    axes : int or sequence of int, optional
        The axes to filter, in order; all by default.
    precision : {"full", "reproducible", "fast"}
        ``"full"`` keeps SciPy's accuracy. ``"reproducible"`` gives the same bits on every device.
        ``"fast"`` sums the derivatives of float32 data in float32.
    nan_policy : {"propagate", "omit"}
        ``"omit"`` takes NaN for a missing cell, and rescales by the weight that is left. A window
        with no valid cell gives NaN. It needs ``order=0``.

    Returns
    -------
    array
        Shaped like `input`, and on its device.

    Raises
    ------
    OverflowError
        If the result does not fit an integer `output`.

    Examples
    --------
    >>> gaussian_filter([0, 0, 100, 0, 0], sigma=1)
    array([ 5, 24, 39, 24,  5])
    >>> gaussian_filter([2.0, float("nan"), 2.0], sigma=1, nan_policy="omit")
    array([2., 2., 2.])
    """
    own = sigma, order, mode, truncate, radius, axes
    return run(_linear.gaussian, input, output, precision, nan_policy, cval, *own)


@explainable
def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """A Gaussian along one axis, as in `scipy.ndimage.gaussian_filter1d`.

    Parameters
    ----------
    axis : int
        The axis along which the lines run.
    input, sigma, order, output, mode, cval, truncate, radius, precision, nan_policy
        As in `gaussian_filter`.

    Examples
    --------
    >>> gaussian_filter1d([[0, 100, 0], [9, 9, 9]], sigma=0.5)
    array([[10, 78, 10],
           [ 9,  9,  9]])
    """
    own = sigma, order, mode, truncate, radius, axis
    return run(_linear.gaussian1d, input, output, precision, nan_policy, cval, *own)


@explainable
def gaussian_laplace(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Ints | None = None,
    precision: Precision = "full",
) -> Any:
    """The sum of second Gaussian derivatives, as in `scipy.ndimage.gaussian_laplace`.

    Parameters
    ----------
    mode : str or sequence of str
        The mode of each of `axes` serves every pass of the derivative along that axis.
    input, sigma, output, cval, axes, truncate, radius, precision
        As in `gaussian_filter`.

    Examples
    --------
    >>> gaussian_laplace([0, 0, 0, 100, 0, 0, 0], sigma=1)
    array([  3,  16,   0, -39,   0,  16,   3])
    """
    own = 2, sigma, mode, truncate, radius, axes
    return run(_linear.gaussian_derivatives, input, output, precision, "propagate", cval, *own)


@explainable
def gaussian_gradient_magnitude(
    input: Any,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Ints | None = None,
    precision: Precision = "full",
) -> Any:
    """The length of the Gaussian gradient, as in `scipy.ndimage.gaussian_gradient_magnitude`.

    Parameters
    ----------
    sigma : float or sequence of float
        As in SciPy, one number smooths along every axis, even those that `axes` leaves out. A
        sequence may have one for every axis, or one for each of `axes`.
    axes : int or sequence of int, optional
        The axes along which derivatives are taken; all by default.
    input, output, mode, cval, truncate, radius, precision
        As in `gaussian_laplace`.

    Examples
    --------
    >>> gaussian_gradient_magnitude([100, 100, 0, 0], sigma=1)
    array([10, 36, 36, 10])
    """
    own = 1, sigma, mode, truncate, radius, axes
    return run(_linear.gaussian_derivatives, input, output, precision, "propagate", cval, *own)


@explainable
def uniform_filter(
    input: Any,
    size: Ints = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The mean over a box, as in `scipy.ndimage.uniform_filter`.

    Parameters
    ----------
    size : int or sequence of int
        The box, along each of `axes`.
    origin : int or sequence of int
        Moves the box's centre from ``size // 2``, along each of `axes`.
    input, output, mode, cval, axes, precision, nan_policy
        As in `gaussian_filter`.

    Examples
    --------
    >>> uniform_filter([0.0, 3, 6, 0])
    array([1., 3., 3., 2.])
    """
    return run(
        _linear.uniform, input, output, precision, nan_policy, cval, size, mode, origin, axes
    )


@explainable
def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The mean along one axis, as in `scipy.ndimage.uniform_filter1d`.

    Parameters
    ----------
    axis : int
        The axis along which the lines run.
    input, size, output, mode, cval, origin, precision, nan_policy
        As in `uniform_filter`.

    Examples
    --------
    >>> uniform_filter1d([2, 4, 8], 2)
    array([2, 3, 6])
    """
    own = size, mode, origin, axis
    return run(_linear.uniform1d, input, output, precision, nan_policy, cval, *own)


@explainable
def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    precision: Precision = "full",
) -> Any:
    """``[-1, 0, 1]`` along one axis and ``[1, 2, 1]`` along the rest, as in `scipy.ndimage.sobel`.

    Parameters
    ----------
    axis : int
        The axis of the difference.
    input, output, mode, cval, precision
        As in `gaussian_filter`. Unsigned images need a signed or float `output`.

    Examples
    --------
    >>> sobel([[0, 0, 1, 1]])
    array([[0, 4, 4, 0]])
    """
    return run(_linear.edges, input, output, precision, "propagate", cval, 2, axis, mode)


@explainable
def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    precision: Precision = "full",
) -> Any:
    """As `sobel`, but with ``[1, 1, 1]``, as in `scipy.ndimage.prewitt`.

    Parameters
    ----------
    input, axis, output, mode, cval, precision
        As in `sobel`.

    Examples
    --------
    >>> prewitt([[0, 0, 1, 1]])
    array([[0, 3, 3, 0]])
    """
    return run(_linear.edges, input, output, precision, "propagate", cval, 1, axis, mode)


@explainable
def laplace(
    input: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
) -> Any:
    """The sum of ``[1, -2, 1]`` along each axis, as in `scipy.ndimage.laplace`.

    Parameters
    ----------
    input, output, mode, cval, axes, precision
        As in `gaussian_filter`. Unsigned images need a signed or float `output`.

    Examples
    --------
    >>> laplace([0, 1, 4, 9, 16], mode="nearest")
    array([ 1,  2,  2,  2, -7])
    """
    return run(_linear.laplace, input, output, precision, "propagate", cval, mode, axes)
