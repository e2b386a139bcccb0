"""Random calls of the named `ndimage` filters."""

from typing import NamedTuple
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.adapters import SEEDS, seeded

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]
GAUSSIANS = [
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_laplace",
    "gaussian_gradient_magnitude",
]
BOXES = ["uniform_filter", "uniform_filter1d"]
DIFFERENCES = ["sobel", "prewitt", "laplace"]
LINEAR = GAUSSIANS + BOXES + DIFFERENCES
EXTREMES = ["minimum_filter", "maximum_filter", "minimum_filter1d", "maximum_filter1d"]
GREY = [
    *("grey_erosion", "grey_dilation", "grey_opening", "grey_closing"),
    *("morphological_gradient", "morphological_laplace", "white_tophat", "black_tophat"),
]
MORPHOLOGY = EXTREMES + GREY


class Call(NamedTuple):
    name: str
    x: np.ndarray
    options: dict

    def through(self, module, **changes):
        return getattr(module, self.name)(changes.pop("input", self.x), **self.options | changes)


def noise(shape, dtype, seed=0):
    """Of both signs where the dtype allows, and far from its ends."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    real, imag = rng.uniform(20 if dtype.kind == "u" else -50, 50, (2, *shape))
    return np.asarray({"c": real + 1j * imag, "b": real > 0}.get(dtype.kind, real)).astype(dtype)


def ball(radius, rank=2):
    return ((np.indices([2 * radius + 1] * rank) - radius) ** 2).sum(0) <= radius**2


def without_shortcuts():
    """A context in which small correlations on the host take the general path too."""
    return mock.patch("gpuconv.ndimage._correlation._shortcut", return_value=None)


def for_all(examples, *strategies):
    """Run the decorated check at once, on so many seeded examples."""
    return lambda check: seeded(examples)(given(*strategies)(check))()


@st.composite
def calls(draw, names, dtypes, longest=12):
    name, ndim = draw(st.sampled_from(names)), draw(st.integers(1, 3))
    shape = [draw(st.integers(1, longest)) for _ in range(ndim)]
    x = noise(shape, draw(st.sampled_from(dtypes)), draw(SEEDS))
    x = draw(st.sampled_from([x, np.asfortranarray(x), x[::-1], x.astype(x.dtype.newbyteorder())]))
    one_axis = name.endswith("1d")
    options = {"cval": draw(st.sampled_from([0.0, 30, 25.5]))}
    if one_axis or name in ("sobel", "prewitt"):
        options["axis"] = draw(st.integers(-ndim, ndim - 1))
        axes = [options["axis"]] if one_axis else list(range(ndim))
    elif draw(st.booleans()):
        axes = list(range(ndim))
    else:
        axes = draw(st.lists(st.integers(0, ndim - 1), unique=True, min_size=1))
        # SciPy pairs a footprint's axes with the wrong origins unless they are in order.
        options["axes"] = axes = sorted(axes) if name in MORPHOLOGY else axes

    def each(strategy, count=len(axes)):  # noqa: B008
        alike = one_axis or draw(st.booleans())
        return draw(strategy) if alike else [draw(strategy) for _ in range(count)]

    options["mode"] = each(st.sampled_from(MODES))
    if name in GAUSSIANS:
        sigmas = st.sampled_from([0.4, 1, 1.7, 3.0] + [0] * (not one_axis))
        options["sigma"] = each(sigmas, ndim if name.endswith("magnitude") else len(axes))
        options |= draw(st.sampled_from([{}, {"truncate": 1.5}, {"radius": 2}]))
        if name.startswith("gaussian_filter"):
            options["order"] = each(st.sampled_from([0, 0, 0, 1, 2, 3]))
    elif name not in DIFFERENCES:
        options |= _window(draw, name, [shape[axis] for axis in axes], options["mode"])
    return Call(name, x, options)


def _window(draw, name, lengths, mode):
    takes_footprint = name in MORPHOLOGY and not name.endswith("1d")
    kinds = ["size"] + ["footprint"] * takes_footprint + ["structure", "both"] * (name in GREY)
    kind = draw(st.sampled_from(kinds))
    # SciPy reads beyond its array under "reflect" once a footprint is several times as long.
    sizes = [draw(st.integers(1, 15 if kind == "size" else min(6, 2 * n))) for n in lengths]
    origins = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in sizes]
    if name.endswith("1d"):
        return {"size": sizes[0], "origin": origins[0]}
    if kind == "size":
        return {"size": sizes, "origin": origins}
    rng = np.random.default_rng(draw(SEEDS))
    window = {"origin": origins, "mode": mode if isinstance(mode, str) else mode[0]}
    if kind != "structure":
        window["footprint"] = rng.random(sizes) < 0.7
        window["footprint"].flat[rng.integers(np.prod(sizes))] = True
    if kind != "footprint":
        window["structure"] = rng.integers(-4, 5, sizes) / draw(st.sampled_from([1, 2]))
    return window
