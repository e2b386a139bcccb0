"""The convolutions and resampling of `scipy.signal`, for NumPy and CuPy arrays.

They depart from SciPy where it is silently wrong. Above all, a NaN stays in its window under every
`method`, and an integer result that does not fit its dtype raises `OverflowError` instead of
wrapping. ``docs/signal.md`` has the whole list.
"""

from ._convolutions import convolve, convolve2d, correlate, correlate2d
from ._fourier import fftconvolve, oaconvolve
from ._resampling import resample_poly, upfirdn

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]
