"""Adaptive pooling and unpooling beside PyTorch, and omitting NaN beside SciPy's way to."""

from importlib import import_module

import numpy as np

import gpuconv
from benchmarks.pair import Noise, Pair, Suite, torch_function

SIZES = {
    "global": ((32, 1024, 7, 7), (1, 1)),
    "pyramid": ((4, 256, 65, 65), (6, 6)),
    "thumbnail": ((4, 3, 999, 1001), (224, 224)),
    "signal": ((16, 64, 4001), (300,)),
    "volume": ((2, 8, 61, 67, 71), (8, 8, 8)),
}


def aten(name):
    return getattr(import_module("torch").ops.aten, name)


def forward(kind, name, shape, size):
    function = f"adaptive_{kind}_pool{len(size)}d"
    peers = {"torch": lambda x: torch_function(function)(x, size)}
    return Pair(
        f"{kind}-{name}", [Noise(shape)], lambda x: getattr(gpuconv, function)(x, size), peers
    )


def gradients(name, shape, size):
    operands = [Noise(shape), Noise((*shape[:2], *size))]

    def search_and_route(x, dy):
        return aten("adaptive_max_pool2d_backward")(dy, x, aten("adaptive_max_pool2d")(x, size)[1])

    yield Pair(
        f"avg-grad-{name}",
        operands,
        lambda _, dy: gpuconv.adaptive_avg_pool_grad2d(dy, shape, size),
        {"torch": lambda x, dy: aten("_adaptive_avg_pool2d_backward")(dy, x)},
    )
    yield Pair(
        f"max-grad-{name}",
        operands,
        lambda x, dy: gpuconv.adaptive_max_pool_grad2d(dy, x, size),
        {"torch": search_and_route},
    )


def unpooling(shape):
    def winners(x):
        return gpuconv.max_pool2d(x, 2, return_indices=True, device="cpu")[1]

    pooled, indices = Noise((*shape[:2], shape[2] // 2, shape[3] // 2)), Noise(shape, then=winners)
    yield Pair(
        "unpool",
        [pooled, indices],
        lambda y, at: gpuconv.max_unpool2d(y, at, 2),
        {"torch": lambda y, at: torch_function("max_unpool2d")(y, at, 2)},
    )
    yield Pair(
        "unpool-grad",
        [Noise(shape), indices],
        lambda dx, at: gpuconv.max_unpool_grad2d(dx, at, 2),
        {"torch": lambda dx, at: dx.flatten(2).gather(2, at.flatten(2)).view_as(at)},
    )


def with_holes(x):
    x[x > 0.49] = np.nan
    return x


def omitting(side):
    """SciPy has no such option, so its users filter the values and their validity, and divide."""

    def ours(x, weight):
        return gpuconv.conv2d(
            x, weight, padding="same", padding_mode="symmetric", nan_policy="omit"
        )

    def twice(package, x, weight):
        correlate, valid = import_module(f"{package}.ndimage").correlate, ~np.isnan(x)
        values = correlate(np.where(valid, x, 0), weight)
        return values / correlate(valid.astype(x.dtype), weight) * weight.sum()

    operands = [Noise((999, 1001), then=with_holes), Noise((side, side), then=np.abs)]
    return Pair(f"{side}x{side}", operands, ours, {"scipy.ndimage": twice})


ADAPTIVE = [forward(kind, name, *row) for name, row in SIZES.items() for kind in ("avg", "max")]
ADAPTIVE += [pair for name in ("pyramid", "thumbnail") for pair in gradients(name, *SIZES[name])]

SUITES = [
    Suite("adaptive", [*ADAPTIVE, *unpooling((8, 64, 112, 112))]),
    Suite("holes", [omitting(3), omitting(11)]),
]
