"""The public minima, maxima and grey morphology. `_extremes` turns their arguments into passes."""

import warnings
from typing import Any

from gpuconv._api.arguments import NanPolicy
from gpuconv._core.problem import Precision

from ._arguments import Ints, Mode, Modes
from ._calls import run
from ._explain import explainable
from ._extremes import extreme1d, morphology


def _size(size: Any, footprint: Any) -> Any:
    if size is None or footprint is None:
        return size
    warnings.warn("ignoring size because footprint is set", stacklevel=3)
    return None


@explainable
def minimum_filter(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The least cell of each window, as in `scipy.ndimage.minimum_filter`.

    Parameters
    ----------
    input : array
        A real NumPy or CuPy array, or anything that NumPy can convert.
    size : int or sequence of int, optional
        A box, along each of `axes`. It costs the logarithm of its side.
    footprint : array, optional
        A window of any shape: its cells that are not zero. A disk costs its diameter.
    output : array or dtype, optional
        Where to put the result, or its dtype; that of `input` by default.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
        How `input` is extended. A box also takes one mode for each of `axes`.
    cval : float
        The value beyond the edges under ``"constant"``.
    origin : int or sequence of int
        Moves the window's centre from ``size // 2``, along each of `axes`.
    axes : int or sequence of int, optional
        The axes to filter; all by default.
    precision : {"full", "reproducible", "fast"}
        All give the same result.
    nan_policy : {"propagate", "omit"}
        Whether a window with a NaN gives NaN, or only one with nothing else.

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
    >>> minimum_filter([3, 1, 4, 5, 9], size=3)
    array([1, 1, 1, 4, 5])
    """
    own = "minimum", _size(size, footprint), footprint, None, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def maximum_filter(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The greatest cell of each window, as in `scipy.ndimage.maximum_filter`.

    Parameters
    ----------
    input, size, footprint, output, mode, cval, origin, axes, precision, nan_policy
        As in `minimum_filter`.

    Examples
    --------
    >>> maximum_filter([3, 1, 4, 5, 9], footprint=[1, 0, 1])
    array([3, 4, 5, 9, 9])
    """
    own = "maximum", _size(size, footprint), footprint, None, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The least cell along one axis, as in `scipy.ndimage.minimum_filter1d`.

    Parameters
    ----------
    axis : int
        The axis along which the lines run.
    input, size, output, mode, cval, origin, precision, nan_policy
        As in `minimum_filter`.

    Examples
    --------
    >>> minimum_filter1d([3, 1, 4, 5], 2)
    array([3, 1, 1, 4])
    """
    own = "min", size, mode, origin, axis
    return run(extreme1d, input, output, precision, nan_policy, cval, *own)


@explainable
def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Mode = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The greatest cell along one axis, as in `scipy.ndimage.maximum_filter1d`.

    Parameters
    ----------
    axis : int
        The axis along which the lines run.
    input, size, output, mode, cval, origin, precision, nan_policy
        As in `minimum_filter`.

    Examples
    --------
    >>> maximum_filter1d([3, 1, 4, 5], 2)
    array([3, 3, 4, 5])
    """
    own = "max", size, mode, origin, axis
    return run(extreme1d, input, output, precision, nan_policy, cval, *own)


@explainable
def grey_erosion(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The least of each window less its heights, as in `scipy.ndimage.grey_erosion`.

    Parameters
    ----------
    structure : array, optional
        The height of each cell of the window, which is flat by default. On integers the heights are
        truncated, as in SciPy.
    input, size, footprint, output, mode, cval, origin, axes, precision, nan_policy
        As in `minimum_filter`.

    Examples
    --------
    >>> grey_erosion([9, 9, 2, 9, 9], structure=[0, 1, 0])
    array([8, 2, 1, 2, 8])
    """
    own = "erosion", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def grey_dilation(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The greatest of each flipped window plus its heights.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.grey_dilation`.

    Examples
    --------
    >>> grey_dilation([0, 0, 7, 0, 0], size=3)
    array([0, 7, 7, 7, 0])
    """
    own = "dilation", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def grey_opening(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """An erosion and then a dilation, which removes narrow peaks.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.grey_opening`.

    Examples
    --------
    >>> grey_opening([1, 9, 1, 5, 5, 5], size=3)
    array([1, 1, 1, 5, 5, 5])
    """
    own = "opening", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def grey_closing(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """A dilation and then an erosion, which fills narrow pits.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.grey_closing`.

    Examples
    --------
    >>> grey_closing([9, 1, 9, 5, 5, 5], size=3)
    array([9, 9, 9, 5, 5, 5])
    """
    own = "closing", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def morphological_gradient(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The dilation less the erosion.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.morphological_gradient`.

    Examples
    --------
    >>> morphological_gradient([1, 1, 1, 5, 5, 5], size=3)
    array([0, 0, 4, 4, 0, 0])
    """
    own = "gradient", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def morphological_laplace(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The dilation plus the erosion, less twice the input.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.morphological_laplace`.

    Examples
    --------
    >>> morphological_laplace([1, 1, 5, 5], size=3)
    array([ 0,  4, -4,  0])
    """
    own = "laplace", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def white_tophat(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The input less its opening: narrow peaks without their background.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.white_tophat`.

    Examples
    --------
    >>> white_tophat([1, 9, 1, 5, 5, 5], size=3)
    array([0, 8, 0, 0, 0, 0])
    """
    own = "white top-hat", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)


@explainable
def black_tophat(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    precision: Precision = "full",
    nan_policy: NanPolicy = "propagate",
) -> Any:
    """The closing less the input: the depth of narrow pits.

    Parameters
    ----------
    input, size, footprint, structure, output, mode, cval, origin, axes, precision, nan_policy
        As in `grey_erosion`, and in `scipy.ndimage.black_tophat`.

    Examples
    --------
    >>> black_tophat([9, 1, 9, 5, 5, 5], size=3)
    array([0, 8, 0, 0, 0, 0])
    """
    own = "black top-hat", _size(size, footprint), footprint, structure, mode, origin, axes
    return run(morphology, input, output, precision, nan_policy, cval, *own)
