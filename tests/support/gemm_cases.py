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
    # Taps so far apart that each has a run of its own in the halo.
    _conv("far_taps", (1, 8, 40, 45), (8, 8, 3, 2), dilation=(17, 33), stride=(1, 2), padding=2),
]
# fmt: on
NAMED = {**BY_NAME, **{str(case): case for case in CASES}}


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
