"""`gpuconv.dask` beside `map_overlap` of SciPy's filter: building the graph, and computing it."""

from importlib import import_module

import numpy as np

from benchmarks.pair import Noise, Pair, Suite


def chunked(x, chunks):
    return import_module("dask.array").from_array(x, chunks, name=False)


def box(name, shape, chunks, window):
    weight = np.full(window, 1 / np.prod(window), "f4")

    def ours(x):
        conv = getattr(import_module("gpuconv.dask"), f"conv{x.ndim}d")
        return conv(chunked(x, chunks), weight, padding="same", padding_mode="symmetric").compute()

    def map_overlap(x):
        correlate, depth = import_module("scipy.ndimage").correlate, tuple(n // 2 for n in window)
        lazy = chunked(x, chunks).map_overlap(correlate, depth, "reflect", weights=weight, meta=x)
        return lazy.compute()

    return Pair(name, [Noise(shape)], ours, {"map_overlap": map_overlap})


def named(name, function, image, chunks, depth, *args):
    def ours(x):
        lazy = getattr(import_module("gpuconv.dask.ndimage"), function)
        return lazy(chunked(x, chunks), *args).compute()

    def map_overlap(x):
        eager = getattr(import_module("scipy.ndimage"), function)
        lazy = chunked(x, chunks).map_overlap(
            lambda cells: eager(cells, *args), depth, "none", meta=x
        )
        return lazy.compute()

    return Pair(name, [image], ours, {"map_overlap": map_overlap})


SUITES = [
    Suite(
        "dask",
        [
            box("thin-chunks", (600, 64), (1, 64), (401, 1)),
            box("volume", (96, 97, 99), 32, (3, 3, 3)),
            named("gaussian", "gaussian_filter", Noise((129, 255, 257)), 128, 8, 2),
            named("tophat:u16", "white_tophat", Noise((2047, 2049), "u2"), 512, 30, 31),
        ],
        cpu=1 / 3,
        devices=("cpu",),
    ),
]
