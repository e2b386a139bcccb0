"""The filters and grey morphology of `scipy.ndimage`, for NumPy and CuPy arrays.

They depart from SciPy where it is silently wrong. Above all, an integer result that does not fit
its dtype raises `OverflowError` instead of wrapping. ``docs/scipy.md`` has the whole list.
"""

from typing import TYPE_CHECKING

from . import _elsewhere
from ._correlation import convolve, convolve1d, correlate, correlate1d
from ._morphology import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    morphological_gradient,
    morphological_laplace,
    white_tophat,
)
from ._smoothing import (
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "morphological_laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = _elsewhere.refuse
