"""Prepared point-spread functions beside the FFT loop that their users would write by hand."""

from functools import cache
from importlib import import_module

import numpy as np

import gpuconv
from benchmarks.pair import Noise, Pair, Suite
from benchmarks.row import random


def point_spread(shape, taps, mode, adjoint=False):
    """Each contender keeps what it derives from the weight, so that is not timed."""
    kept = {}

    @cache
    def psf():
        return random(taps, np.dtype(np.float32))

    def ours(x):
        if type(x) not in kept:
            options = {"padding": "same", "padding_mode": mode, "precision": "fast"}
            kept[type(x)] = gpuconv.prepare(gpuconv.conv3d, x, psf(), **options)
        return kept[type(x)].adjoint(x) if adjoint else kept[type(x)](x)

    def by_hand(package, x):
        fft = import_module(f"{package}.fft")
        xp, cores = (np, {"workers": -1}) if package == "scipy" else (import_module("cupy"), {})
        if package not in kept:
            padded = [fft.next_fast_len(n + t // 2, True) for n, t in zip(shape, taps, strict=True)]
            kernel = np.zeros(shape if mode == "circular" else padded, np.float32)
            kernel[tuple(map(slice, taps))] = psf()
            centred = np.roll(kernel, [-((t - 1) // 2) for t in taps], (0, 1, 2))
            spectrum = fft.rfftn(xp.asarray(centred))
            kept[package] = kernel.shape, spectrum if adjoint else spectrum.conj()
        lengths, spectrum = kept[package]
        product = fft.rfftn(x, lengths, **cores)
        product *= spectrum
        return fft.irfftn(product, lengths, **cores)[tuple(map(slice, shape))]

    name = f"{'x'.join(map(str, taps))}:{mode}" + ":adjoint" * adjoint
    return Pair(name, [Noise(shape)], ours, {"scipy.fft": by_hand})


def holed(name, value, scale=1):
    """Beside the same call on ordinary data."""

    def spoil(x):
        x *= scale
        x[tuple(n // 3 for n in x.shape)] = value
        return x

    def blur(x, weight):
        return gpuconv.conv2d(x, weight, padding="same", precision="fast")

    def ours(x, _, weight):
        return blur(x, weight)[-200:]  # Beyond the reach of the hole, so that it can be checked.

    def reference(x, _, weight):
        return blur(np.nan_to_num(x, posinf=0), weight)[-200:]

    operands = [Noise((1201, 1303), then=spoil), Noise((1201, 1303)), Noise((101, 101))]
    clean = {"clean data": lambda _, x, weight: blur(x, weight)[-200:]}
    return Pair(name, operands, ours, clean, reference=reference)


SUITES = [
    Suite(
        "prepared",
        [
            point_spread(shape, taps, mode, adjoint)
            for shape, taps in (((64, 128, 128), (15, 31, 31)), ((61, 201, 203), (33, 65, 65)))
            for mode in ("zeros", "circular")
            for adjoint in (False, True)
        ],
        cpu=1 / 1.3,
    ),
    Suite(
        "fft-holes",
        [holed("nan", np.nan), holed("inf", np.inf), holed("1e14", 0, 1e14)],
        cpu=1 / 3,
        devices=("cpu",),
    ),
]
