"""Calls of the named filters that reach each part of their GPU kernels, and how to check one."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from gpuconv import ndimage
from gpuconv._core.chain.arithmetic import cells_of, typed_filter
from gpuconv._cuda.runtime.tensor import Tensor
from gpuconv._plan import chains
from gpuconv.ndimage import _cupy
from gpuconv.ndimage._probe import described


class Case(NamedTuple):
    function: str
    shape: tuple
    dtype: str
    options: dict
    launches: int = 1
    """On an H100. With 0 the kernels must leave it to the array functions."""
    order: str = "C"
    holes: bool = False

    def data(self, shape=None):
        rng, dtype, shape = np.random.default_rng(0), np.dtype(self.dtype), shape or self.shape
        if dtype.kind == "b":
            return rng.random(shape) < 0.8
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            # Sums over a flat region are whole, or nearly.
            x[..., : shape[-1] // 2] = np.resize(x.flat[:16].repeat(9), shape[-1] // 2)
        else:
            x = (100 + rng.standard_normal(shape)).astype(dtype)
        if self.holes:
            x[rng.random(shape) < 0.01] = np.nan
            x[:9, ..., 20:40] = np.nan
        return np.asarray(x, order=self.order)

    def __call__(self, x, module=ndimage, **more):
        return getattr(module, self.function)(x, **self.options, **more)

    def program(self, card, shape=None):
        shape, dtype = shape or self.shape, np.dtype(self.dtype)
        filter = described(getattr(ndimage, self.function), shape, dtype, **self.options)
        x, out = Tensor.dense(0, shape, dtype), Tensor.dense(1, shape, filter.dtype)
        return chains.program(card, typed_filter(filter, cells_of(dtype)), x, out)


def ball(radius, rank):
    return ((np.indices([2 * radius + 1] * rank) - radius) ** 2).sum(0) <= radius**2


IMAGE, VOLUME = (37, 301), (23, 19, 45)
MIXED = ("wrap", "constant", "mirror")
RAGGED = np.random.default_rng(1).random((5, 4)) < 0.5
DOME = np.sqrt(200 - ((np.indices((19, 19)) - 9) ** 2).sum(0))
OMIT, SAME_BITS = {"nan_policy": "omit"}, {"precision": "reproducible"}

CASES = {
    "gaussian": Case("gaussian_filter", IMAGE, "f4", {"sigma": 2}),
    "gaussian_u16": Case(
        "gaussian_filter", VOLUME, "u2", {"sigma": 0.8, "mode": MIXED, "cval": 7.5}
    ),
    "gaussian_i16": Case("gaussian_filter", IMAGE, "i2", {"sigma": (1, 0.6), "mode": "nearest"}),
    "gaussian_i32": Case("gaussian_filter1d", IMAGE, "i4", {"sigma": 1, "axis": 0, "mode": "wrap"}),
    "gaussian_wide": Case("gaussian_filter", (9, 21, 40), "f4", {"sigma": 5, "mode": "mirror"}, 2),
    "gaussian_colour": Case("gaussian_filter", (21, 70, 3), "u1", {"sigma": (1, 1.5, 0)}),
    "gaussian_bands": Case("gaussian_filter", (9, 11, 37), "f8", {"sigma": 0.7, "axes": (0, 1)}),
    "gaussian_batch": Case("gaussian_filter", (3, 9, 2, 11), "f4", {"sigma": 1, "axes": (1, 3)}),
    "gaussian_line": Case("gaussian_filter", (1001,), "f4", {"sigma": 3, "mode": "constant"}),
    "gaussian_x_first": Case("gaussian_filter", VOLUME, "u1", {"sigma": 0.5, "axes": (2, 0, 1)}),
    "box_x_between": Case("uniform_filter", VOLUME, "u1", {"size": (2, 3, 4), "axes": (1, 2, 0)}),
    "gaussian_fortran": Case("gaussian_filter", IMAGE, "f4", {"sigma": 2}, order="F"),
    "gaussian_same_bits": Case("gaussian_filter", VOLUME, "f4", {"sigma": 0.6, **SAME_BITS}),
    "gaussian_holes": Case("gaussian_filter", IMAGE, "f4", {"sigma": 0.6}, holes=True),
    "gaussian_omit": Case(
        "gaussian_filter",
        IMAGE,
        "f4",
        {"sigma": 0.6, "mode": "constant", "cval": np.nan, **OMIT},
        holes=True,
    ),
    "gaussian_omit_wide": Case(
        "gaussian_filter", VOLUME, "f4", {"sigma": 3, **OMIT}, 4, holes=True
    ),
    "gaussian_too_wide": Case("gaussian_filter1d", (3, 2001), "f4", {"sigma": 200}, 0),
    "box": Case("uniform_filter", VOLUME, "f4", {"size": (5, 4, 7), "origin": (-2, 1, 3)}),
    "box_u16": Case(
        "uniform_filter", IMAGE, "u2", {"size": (21, 19), "mode": "constant", "cval": 9}
    ),
    "box_i16": Case("uniform_filter", IMAGE, "i2", {"size": 3, "mode": "mirror"}),
    "box_u32": Case("uniform_filter", IMAGE, "u4", {"size": 7}),
    "box_f16": Case("uniform_filter1d", IMAGE, "f2", {"size": 3}),
    "box_same_bits": Case("uniform_filter", IMAGE, "f4", {"size": 5, **SAME_BITS}),
    "box_4d": Case("uniform_filter", (4, 5, 6, 7), "f4", {"size": 3}, 2),
    "maximum": Case("maximum_filter", VOLUME, "u2", {"size": 5}),
    "maximum_u64": Case("maximum_filter", IMAGE, "u8", {"size": (2, 3), "mode": "wrap"}),
    "minimum_holes": Case(
        "minimum_filter", IMAGE, "f4", {"size": (3, 6), "origin": (1, -3)}, holes=True
    ),
    "minimum_omit": Case("minimum_filter", IMAGE, "f8", {"size": 3, **OMIT}, holes=True),
    "sobel": Case("sobel", IMAGE, "f4", {"mode": "constant", "cval": 0.1}),
    "sobel_u16": Case("sobel", VOLUME, "u2", {"axis": 1, "output": np.int32}),
    "prewitt_into_integers": Case("prewitt", IMAGE, "f4", {"axis": 0, "output": np.int16}),
    "laplace": Case("laplace", VOLUME, "f4", {"mode": MIXED, "cval": 3}),
    "magnitude": Case("gaussian_gradient_magnitude", IMAGE, "f4", {"sigma": 1}),
    "magnitude_wide": Case("gaussian_gradient_magnitude", (9, 11, 20), "f4", {"sigma": 1.5}, 3),
    "opening": Case(
        "grey_opening", IMAGE, "u1", {"size": (4, 6), "mode": "constant", "cval": 99}, 2
    ),
    "top_hat": Case("white_tophat", IMAGE, "u2", {"footprint": ball(4, 2)}, 2),
    "black_top_hat": Case("black_tophat", IMAGE, "f4", {"size": 5}, 2),
    "top_hat_bool": Case("white_tophat", IMAGE, "?", {"size": 3}, 2),
    "gradient": Case("morphological_gradient", VOLUME, "u2", {"size": 3}),
    "morphological_laplace": Case(
        "morphological_laplace", IMAGE, "u1", {"size": 3, "output": np.int16}
    ),
    "morphological_laplace_disk": Case(
        "morphological_laplace", IMAGE, "f4", {"footprint": ball(1, 2)}, 4
    ),
    "ball": Case(
        "grey_dilation", VOLUME, "f4", {"footprint": ball(2, 3), "mode": "constant", "cval": 101}
    ),
    "ragged": Case(
        "minimum_filter",
        (21, 40, 3),
        "i2",
        {"footprint": RAGGED, "axes": (0, 1), "origin": (1, -2), "mode": "wrap"},
    ),
    "ragged_omit": Case("maximum_filter", IMAGE, "f4", {"footprint": RAGGED, **OMIT}, holes=True),
    "large_disk": Case(
        "grey_erosion", (45, 83), "f8", {"footprint": ball(21, 2), "mode": "mirror"}
    ),
    "structure": Case(
        "grey_erosion", IMAGE, "f4", {"structure": np.float32([[0, 1, 1], [2, 1, 0.5]])}
    ),
    "rolling_ball": Case("grey_opening", (20, 50), "f8", {"structure": DOME}, 2),
    "structure_u8": Case(
        "grey_dilation", IMAGE, "u1", {"structure": np.eye(3) * 5, "output": np.int16}
    ),
}
QUICK = "gaussian", "gaussian_u16", "maximum", "top_hat"


def _must_not_run(*_):
    raise AssertionError("cells are wrong, or the kernels were not used")


def check(case, xp, shape=None, x=None):
    x = case.data(shape) if x is None else x
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUCONV_DEVICE", "cpu")
        expected = case(x)
    with pytest.MonkeyPatch.context() as patch:
        if case.launches:  # A wrong result that does not fit would be mended.
            patch.setattr(_cupy, "evaluate", _must_not_run)
        result = case(xp.asarray(x)).get()
    assert result.dtype == expected.dtype
    rounds = re.search("gauss|uniform", case.function) and expected.dtype.kind == "f"
    if rounds and case.options.get("precision") != "reproducible":
        largest = np.nanmax(np.abs([x, expected], dtype=float))
        tolerance = 8 * np.finfo(expected.dtype).eps * largest
        np.testing.assert_allclose(result, expected, 0, tolerance, err_msg="cells are wrong")
    else:
        np.testing.assert_array_equal(result, expected, err_msg="cells are wrong")
    return x, result
