"""Layers that reach the corners of the two GEMM kernels, and picks that name either kernel."""

from tests.support.case import Case
from tests.support.matrix import BY_NAME

GEMMS = ("gemm", "mma", "tf32x3", "wgmma")


def _conv(name, shape, window, dtypes="float32", function="conv", **options):
    fields = {key: options.pop(key) for key in ("layout", "precision", "bias") if key in options}
    return Case(name, function, shape, window, options, dtypes, **fields)


def _transposed(name, *arguments, **options):
    return _conv(name, *arguments, function="conv_transpose", **options)


# fmt: off
CASES = [
    # Bundles of groups, and taps folded into a chunk, in both directions.
    _conv("bundles", (2, 32, 9, 11), (32, 8, 3, 3), "float16", groups=4, padding=1, layout="last",
          bias=True),
    _conv("bundles_first", (1, 12, 9, 11), (18, 2, 3, 2), groups=6, stride=(1, 2), bias=True),
    _conv("folded", (2, 3, 17, 21), (24, 3, 3, 5), "bfloat16", stride=2, dilation=(1, 2), padding=3,
          padding_mode="reflect"),
    _transposed("folded", (2, 1, 9, 8), (1, 6, 3, 7), stride=(2, 2), padding=(0, 3), bias=True),
    # Stride remainders as columns: interleaved by 3, too many to interleave, and of one window.
    _transposed("thirds", (2, 8, 5, 7), (8, 5, 4, 5), stride=(2, 3), padding=(1, 2), bias=True,
                output_padding=(1, 2), precision="fast"),
    _transposed("overlap_add", (2, 20, 9), (20, 1, 500), stride=125, padding=70),
    _transposed("wide_strides", (1, 8, 2, 1, 2), (8, 2, 9, 3, 16), "float16", stride=(9, 4, 16),
                layout="last"),
    _transposed("one_window", (3, 24, 1, 1), (24, 5, 7, 6), padding=(1, 0), bias=True),
    # 16-bit factors stay on tensor cores for a float32 result.
    _conv("wide_result", (1, 16, 7, 9), (16, 16, 3, 3), "float16 float16 float32", bias=True,
          precision="fast"),
    # Taps so far apart that each has a phase of its own in the halo.
    _conv("far_taps", (1, 8, 40, 45), (8, 8, 3, 2), dilation=(17, 33), stride=(1, 2), padding=2),
    # Folded taps in several planes, a channel to each.
    _conv("folded_planes", (2, 3, 19, 30), (64, 3, 5, 11), stride=(2, 4), padding=2, bias=True,
          precision="fast"),
    _conv("folded_signals", (5, 3, 90), (64, 3, 16), "float16", stride=8, padding=5, layout="last",
          padding_mode="circular"),
    # Blocks that run through many samples, and through so many that their halos do not fit.
    _conv("short_signals", (40, 16, 7), (16, 16, 3), "float16", padding=1, padding_mode="reflect"),
    _conv("single_windows", (70, 8, 3, 4), (16, 8, 3, 4)),
]
# Each with the parts of a label that pick its tiling.
TILINGS = {
    "stack=2,128x48": _conv("stacks", (3, 12, 13, 19), (48, 12, 5, 2), padding=(2, 1), bias=True),
    "stack=4": _conv("strided_stacks", (2, 16, 3, 21, 9), (24, 16, 2, 3, 2), "float16", stride=2,
                     padding=1, padding_mode="symmetric", layout="last"),
    "stack=3": _transposed("stacks", (3, 8, 7, 6), (8, 8, 4, 3), stride=2, padding=1),
    "96x64,planes=2": _conv("prefetched", (3, 40, 9, 11), (64, 40, 3, 3), "float16", padding=1),
    "512x8": _conv("tall", (3, 16, 15, 17), (16, 4, 3, 3), "float16", groups=4, padding=1),
    "160x96": _transposed("five_tiles", (2, 16, 9, 10), (16, 24, 2, 2), "float16", stride=2),
    "256x96,planes=2": _conv("most_sums", (2, 16, 12, 13), (96, 16, 2, 3), "bfloat16", bias=True),
}
# fmt: on
NAMED = {**BY_NAME, **{str(case): case for case in (*CASES, *TILINGS.values())}}


def on_kernel(halo, *parts):
    """For each algorithm, its cheapest configuration of one kernel whose label has these parts."""

    def pick(explain, names):
        found = {}
        for one in explain(algorithm="tune").choices:
            label = set(one.label.split(","))
            if one.algorithm in names and ("halo" in label) == halo and label.issuperset(parts):
                found.setdefault(one.algorithm, one.name)
        return list(found.values())

    return pick


def tiling(label):
    """The pick of an unsplit tiling of ``halo.cu``, by a key of TILINGS."""
    return on_kernel(True, "waves=0", *label.split(","))
