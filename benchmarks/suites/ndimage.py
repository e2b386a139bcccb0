"""The named filters of `gpuconv.ndimage`, on images and volumes of odd sizes."""

from importlib import import_module

import numpy as np

from benchmarks.pair import Noise, Pair, Suite, stand_in
from gpuconv import ndimage

_IMAGE, _VOLUME, _COLOUR = (1001, 1203), (67, 131, 149), (601, 803, 3)
_NAMES = {"u2": "u16", "i2": "i16", "f4": "f32"}


def _ball(radius, rank=2):
    return ((np.indices([2 * radius + 1] * rank) - radius) ** 2).sum(axis=0) <= radius**2


def _rows(name, function, shape, dtypes=("u2", "f4"), **options):
    """SciPy's truncated sums may be a count too dark, and the noise is at most 255."""
    return [
        stand_in(
            f"{name}:{_NAMES[dtype]}",
            f"ndimage.{function}",
            [Noise(shape, dtype)],
            tolerance=2e-4 if dtype == "f4" else 2e-2,
            **options,
        )
        for dtype in dtypes
    ]


def _with_window(name, function, shape, keyword, window, dtypes=("u2", "f4")):
    """cupyx needs the window on its device, so it is an operand."""

    def pair(dtype):
        def ours(x, _):
            return getattr(ndimage, function)(x, **{keyword: window})

        def theirs(package, x, window):
            module = import_module(f"{package}.ndimage")
            return getattr(module, function)(x, **{keyword: window})

        operands = [Noise(shape, dtype), Noise(window.shape, then=lambda _: window)]
        tolerance = 2e-2 if keyword == "weights" and dtype != "f4" else 2e-4
        return Pair(f"{name}:{_NAMES[dtype]}", operands, ours, {"scipy.ndimage": theirs}, tolerance)

    return [pair(dtype) for dtype in dtypes]


_SIGNED = ("i2", "f4")
_SMALL = (33, 47)

SUITES = [
    Suite(
        "gaussians",
        cpu=5,
        cuda=8,
        pairs=[
            *_rows("image-sigma-1", "gaussian_filter", _IMAGE, sigma=1),
            *_rows("image-sigma-5", "gaussian_filter", _IMAGE, sigma=5),
            *_rows("volume-sigma-2", "gaussian_filter", _VOLUME, sigma=2),
            *_rows("volume-anisotropic", "gaussian_filter", _VOLUME, sigma=(1, 3, 3)),
            *_rows("colour-sigma-2", "gaussian_filter", _COLOUR, sigma=(2, 2, 0)),
            *_rows("laplacian-sigma-2", "gaussian_laplace", _IMAGE, ["f4"], sigma=2),
            *_rows("gradient-sigma-2", "gaussian_gradient_magnitude", _IMAGE, ["f4"], sigma=2),
        ],
    ),
    Suite(
        "morphology",
        cpu=10,
        cuda=8,
        pairs=[
            *_rows("maximum-3x3", "maximum_filter", _IMAGE, size=3),
            *_rows("opening-7x7x7", "grey_opening", _VOLUME, size=7),
            *_with_window(
                "gradient-cross", "morphological_gradient", _IMAGE, "footprint", _ball(1)
            ),
            *_with_window("top-hat-disk-5", "white_tophat", (501, 603), "footprint", _ball(5)),
            *_with_window(
                "dilation-ball-3", "grey_dilation", (41, 91, 99), "footprint", _ball(3, 3)
            ),
            *_with_window("dilation-heights", "grey_dilation", _IMAGE, "structure", _ball(2) * 3.0),
        ],
    ),
    Suite(
        "boxes-and-edges",
        cpu=1,
        cuda=8,
        pairs=[
            *_rows("box-5x5", "uniform_filter", _IMAGE, size=5),
            *_rows("box-15x15x15", "uniform_filter", _VOLUME, size=15),
            *_rows("sobel", "sobel", _IMAGE, _SIGNED),
            *_rows("laplace", "laplace", _VOLUME, _SIGNED),
        ],
    ),
    Suite(
        "small-images",
        cpu=1,
        devices=("cpu",),
        pairs=[
            *_with_window("convolve-3x3", "convolve", _SMALL, "weights", np.full((3, 3), 1 / 9)),
            *_rows("maximum-3x3", "maximum_filter", _SMALL, size=3),
            *_rows("box-3x3", "uniform_filter", _SMALL, size=3),
            *_rows("sobel", "sobel", _SMALL, _SIGNED),
            *_rows("gaussian-sigma-1", "gaussian_filter", _SMALL, sigma=1),
        ],
    ),
]
