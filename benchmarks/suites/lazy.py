"""`gpuconv.dask` beside `map_overlap` of SciPy's filter: building the graph, and computing it."""

from importlib import import_module

import numpy as np

from benchmarks.pair import Noise, Pair, Suite


def box(name, shape, chunks, window):
    weight = np.full(window, 1 / np.prod(window), "f4")

    def chunked(x):
        return import_module("dask.array").from_array(x, chunks, name=False)

    def ours(x):
        conv = getattr(import_module("gpuconv.dask"), f"conv{x.ndim}d")
        return conv(chunked(x), weight, padding="same", padding_mode="symmetric").compute()

    def map_overlap(x):
        correlate, depth = import_module("scipy.ndimage").correlate, tuple(n // 2 for n in window)
        lazy = chunked(x).map_overlap(correlate, depth, "reflect", weights=weight, meta=x)
        return lazy.compute()

    return Pair(name, [Noise(shape)], ours, {"map_overlap": map_overlap})


SUITES = [
    Suite(
        "dask",
        [
            box("thin-chunks", (600, 64), (1, 64), (401, 1)),
            box("volume", (96, 97, 99), 32, (3, 3, 3)),
        ],
        cpu=1 / 3,
        devices=("cpu",),
    ),
]
