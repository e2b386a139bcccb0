"""Shapes and data that once cost far more than their work, each beside a fair comparison."""

from functools import partial

import numpy as np

import gpuconv
from benchmarks.pair import Noise, Pair, Suite, torch_function

exactly = {"precision": "reproducible", "device": "cpu", "algorithm": "direct"}


def transposed(name, shape, weight_shape, stride):
    def peer(x, weight):
        return torch_function(f"conv_transpose{x.ndim - 2}d")(x, weight, stride=stride)

    ours = partial(gpuconv.conv_transpose, stride=stride)
    return Pair(name, [Noise(shape), Noise(weight_shape)], ours, {"torch": peer})


def beside_plain(name, shape, window, plain_shape, plain_window):
    """As many cells and taps, without the axis that has one tap."""

    def convolve(x, weight, **options):
        return gpuconv.conv(x[None], weight[None, None], padding="same", **options)

    def plain(x, weight):
        return convolve(x.reshape(plain_shape), weight.reshape(plain_window))

    operands, reference = [Noise(shape), Noise(window)], partial(convolve, **exactly)
    return Pair(name, operands, convolve, {"plain": plain}, reference=reference)


def beside_clean(name, spoil):
    def ours(x, clean, weight, **options):
        return np.nan_to_num(gpuconv.conv2d(x, weight, **options), copy=False)

    operands = [Noise((700, 700), then=spoil), Noise((700, 700)), Noise((31, 31))]
    peers = {"clean": lambda x, clean, weight: ours(clean, clean, weight)}
    return Pair(name, operands, ours, peers, reference=partial(ours, **exactly))


def with_a_nan(x):
    x.flat[x.size // 3] = np.nan
    return x


def wide_max_pool(name, function):
    def forward(x):
        return gpuconv.max_pool2d(x, 31, 1, 15)

    reference = partial(function, **exactly)
    return Pair(name, [Noise((2, 500, 500))], function, {"forward": forward}, reference=reference)


def indices(x, **options):
    return gpuconv.max_pool2d(x, 31, 1, 15, return_indices=True, **options)[1]


def gradient(x, **options):
    return gpuconv.max_pool_grad(x, x, (31, 31), 1, 15, **options)


SUITES = [
    Suite(
        "lopsided",
        [
            transposed("one-cell", (8, 128, 1, 1), (128, 64, 16, 16), 1),
            transposed("stride-16-3d", (1, 32, 4, 4, 4), (32, 4, 16, 16, 16), 16),
            transposed("inverse-stft", (4, 1026, 400), (1026, 1, 1024), 256),
            beside_plain("column", (1 << 21, 1), (15, 1), (1 << 21,), (15,)),
            beside_plain("colour", (900, 700, 3), (7, 7, 1), (900, 2100), (7, 7)),
            beside_clean("one-nan", with_a_nan),
            beside_clean("near-1e14", lambda x: x * 1e14),
            wide_max_pool("max-indices", indices),
            wide_max_pool("max-gradient", gradient),
        ],
        cpu=1 / 3,
        devices=("cpu",),
    ),
]
