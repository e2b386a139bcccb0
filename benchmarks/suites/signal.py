"""`gpuconv.signal`, and the shapes on which the one-kernel filters could fall far behind SciPy."""

from benchmarks.pair import Noise, Suite, stand_in

SUITES = [
    Suite(
        "lopsided-filters",
        [
            stand_in("small-first", "signal.convolve2d", [Noise((5, 5)), Noise((301, 303))]),
        ],
        cpu=1,
    ),
]
