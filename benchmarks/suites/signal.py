"""`gpuconv.signal`, and the shapes on which the one-kernel filters could fall far behind."""

from contextlib import suppress
from functools import partial
from importlib import import_module

import numpy as np

from benchmarks.pair import Noise, Pair, Suite, stand_in
from gpuconv import signal

_IMAGE = (1001, 1203)
_SECOND = 44_100


def _mostly_zeros(weights, step):
    kept = np.zeros_like(weights)
    kept.flat[::step] = weights.flat[::step]
    return kept


def _with_holes(weights, step):
    kept = np.zeros_like(weights)
    kept[::step, ::step] = weights[::step, ::step]
    return kept


def _averaging(weights):
    return abs(weights) / abs(weights).sum()


def _disk(weights):
    rows, columns = np.indices(weights.shape) - len(weights) // 2
    return _averaging(weights * (np.hypot(rows, columns) <= len(weights) / 2))


def _one_nan(image):
    image[500, 600] = np.nan
    return image


def _loud(cells):
    return (cells - 128) << 23


def _correlate(name, x, weights, **options):
    return stand_in(name, "ndimage.correlate", [x, weights], **options)


def _small_first(name, **border):
    """The yardstick is the other order, whose result is the same only under zeros."""

    def right(small, large):
        convolve2d = import_module("scipy.signal").convolve2d
        if not border:
            return convolve2d(large, small)
        padding = [(size - 1, size - 1) for size in large.shape]
        wide = np.pad(small.astype(float), padding, **border["numpy"])
        return import_module("scipy.signal").fftconvolve(wide, large.astype(float), "valid")

    ours = partial(signal.convolve2d, **border.get("scipy", {}))
    other_order = {"other order": lambda small, large: ours(large, small)}
    return Pair(name, [Noise((5, 5)), Noise(_IMAGE)], ours, other_order, reference=right)


def _overflow(audio, echo):
    with suppress(OverflowError):
        return signal.convolve(audio, echo)
    return audio[:1]


def _resample(name, shape, dtype, up, down, **options):
    return stand_in(name, "signal.resample_poly", [Noise(shape, dtype)], up, down, **options)


def _fourier(name, first, second, dtype="f4", **options):
    """Against the quicker of SciPy's two."""
    operands = [Noise(first, dtype), Noise(second, dtype)]
    both = [
        stand_in(name, f"signal.{f}", operands, **options) for f in ("fftconvolve", "oaconvolve")
    ]
    peers = {
        f"scipy.signal.{f}": pair.peers["scipy.signal"]
        for f, pair in zip(("fftconvolve", "oaconvolve"), both, strict=True)
    }
    return Pair(name, operands, both[0].ours, peers)


SUITES = [
    Suite(
        "resampling",
        [
            _resample("44.1-to-48:f32", (30 * _SECOND + 1,), "f4", 160, 147),
            _resample("48-to-44.1-stereo:i16", (10 * _SECOND + 1, 2), "i2", 147, 160),
            _resample("44.1-to-16-short:f64", (_SECOND // 10,), "f8", 160, 441),
            _resample("double:f32", (10 * _SECOND,), "f4", 2, 1),
            _resample("decimate-8:c64", (1_000_003,), "c8", 1, 8),
            _resample("64-channels-2-to-3:f64", (64, 20_011), "f8", 2, 3, axis=1, padtype="line"),
            _resample("image-rows-3-to-2:f32", _IMAGE, "f4", 3, 2),
            _resample("drift:f32", (10 * _SECOND,), "f4", 1001, 1000),
            stand_in("pulse-shaping:f32", "signal.upfirdn", [Noise((65,)), Noise((200_003,))], 8),
        ],
        cpu=2,
    ),
    Suite(
        "fftconvolve",
        [
            _fourier("reverb:f32", (20 * _SECOND,), (_SECOND,)),
            _fourier("fir-255:f64", (1_000_003,), (255,), "f8", mode="same"),
            _fourier("equal-lengths:f64", (100_003,), (100_003,), "f8"),
            _fourier("psf-63x63:f32", _IMAGE, (63, 63), mode="same"),
            _fourier("a-filter-for-each-row:f32", (64, 20_011), (64, 501), axes=1),
            _fourier("a-bank-on-one-signal:c64", (1, 50_021), (32, 301), "c8", axes=1),
            _fourier("short:f64", (1001,), (51,), "f8"),
        ],
        cpu=1,
    ),
    Suite(
        "lopsided-filters",
        [
            _correlate(
                "scattered-taps",
                Noise(_IMAGE),
                Noise((61, 61), then=partial(_mostly_zeros, step=401)),
            ),
            _correlate(
                "a-trous", Noise(_IMAGE), Noise((65, 65), then=partial(_with_holes, step=16))
            ),
            _correlate(
                "colour:u8",
                Noise((*_IMAGE, 3), "u1"),
                Noise((5, 5, 1), "f8", _averaging),
                tolerance=1e-2,
            ),
            _correlate("axes-of-one", Noise((1, *_IMAGE, 1, 1)), Noise((1, 5, 5, 1, 1))),
            _correlate("column", Noise((1_000_003, 1)), Noise((25, 1))),
            _correlate("cval", Noise(_IMAGE), Noise((5, 5)), mode="constant", cval=1.0),
            _correlate("disk-and-a-nan", Noise(_IMAGE, then=_one_nan), Noise((11, 11), then=_disk)),
            _correlate(
                "fractions:i32", Noise(_IMAGE, "i4", _loud), Noise((5, 5), "f8", _averaging)
            ),
            _correlate("small-3x3", Noise((63, 65)), Noise((3, 3))),
        ],
        cpu=1,
    ),
    Suite(
        "signal-cliffs",
        [
            _small_first("small-first"),
            _small_first("small-first-fill", scipy={"fillvalue": 1}, numpy={"constant_values": 1}),
            _small_first(
                "small-first-symm", scipy={"boundary": "symm"}, numpy={"mode": "symmetric"}
            ),
            Pair(
                "overflow:i32",
                [Noise((20 * _SECOND,), "i4", _loud), Noise((4001,), "i4", _loud)],
                _overflow,
                {
                    "in floats": lambda audio, echo: signal.convolve(
                        audio.astype(float), echo.astype(float)
                    )
                },
                reference=lambda audio, echo: audio[:1],
            ),
        ],
        cpu=1 / 3,
        cuda=1 / 3,
    ),
]
