"""The cases that every algorithm is held to, on every device.

A row is a layer, and gives a case for its forward function and for each gradient. `quick` names
the directions that `make test` also runs on the simulator, by the operand that they compute.
"""

from tests.support.case import Case

DIRECTIONS = {
    "conv": {"y": "conv", "x": "conv_grad_input", "w": "conv_grad_weight"},
    "conv_transpose": {"y": "conv_transpose"},
    "max_pool": {"y": "max_pool", "x": "max_pool_grad"},
    "min_pool": {"y": "min_pool"},
    "avg_pool": {"y": "avg_pool", "x": "avg_pool_grad"},
}
_FIELDS = ("layout", "precision", "bias", "out", "batch")
CASES = []


def _rows(function):
    def row(name, shape, window, dtypes="float32", *, quick="", **options):
        fields = {field: options.pop(field) for field in _FIELDS if field in options}
        layer = Case(name, function, shape, window, options, dtypes, **fields)
        for result, direction in DIRECTIONS[function].items():
            CASES.append(layer.with_function(direction).but(quick=result in quick))

    return row


conv, transposed, max_pool, min_pool, avg_pool = map(_rows, DIRECTIONS)
LAST, STORED_LAST = {"layout": "last"}, {"layout": "stored_last"}
FUSED = {"bias": True, "activation": "relu"}
FAST, REPRODUCIBLE = {"precision": "fast"}, {"precision": "reproducible"}
CEIL, INDICES = {"ceil_mode": True}, {"return_indices": True}


def padded(padding, mode):
    return {"padding": padding, "padding_mode": mode}


# fmt: off
# Dense layers. Odd counts leave ragged tiles and unaligned rows; "deep" outlasts a pipeline.
conv("dense", (2, 24, 11, 13), (40, 24, 3, 3), padding=1, quick="yxw", **FUSED)
conv("dense_last", (2, 32, 9, 12), (48, 32, 3, 3), padding="same", **LAST)
conv("dense_odd", (3, 19, 9, 11), (21, 19, 3, 2), stride=(2, 1), padding=[(2, 0), (0, 1)], **LAST)
conv("dense_tiles", (2, 16, 12, 13), (264, 16, 2, 2), padding="same", bias=True)
conv("dense_deep", (1, 328, 6, 6), (24, 328, 2, 2), padding="full")
conv("dense_pointwise", (3, 72, 8, 8), (136, 72, 1, 1), bias=True)
conv("dense_shortcut", (2, 32, 13, 14), (40, 32, 1, 1), stride=2, quick="x", **STORED_LAST)
conv("tap_blocks", (1, 1, 2500), (1, 1, 2100), padding=[(40, 3)], quick="y")
conv("tap_rows", (1, 2, 150, 141), (2, 1, 3, 3), groups=2, dilation=(66, 67), **REPRODUCIBLE)
conv("tap_blocks_strided", (1, 1, 3000), (2, 1, 1300), stride=3, padding=700, **REPRODUCIBLE)
conv("thin_last_axis", (1, 1, 40, 45, 3), (1, 1, 5, 5, 1), padding=(2, 2, 0))
conv("dense_dilated", (1, 16, 17, 16), (32, 16, 3, 3), dilation=(2, 3), **padded(3, "reflect"))
conv("dense_phases", (1, 16, 20, 23), (24, 16, 5, 4), stride=(3, 2), dilation=(2, 2), padding=2)
conv("dense_groups", (2, 48, 9, 9), (72, 16, 3, 3), groups=3, stride=2, padding=1, **FUSED)
conv("dense_cropped", (2, 16, 14, 14), (16, 16, 3, 3), padding=[(-2, 3), (4, -1)])
conv("dense_1d", (2, 24, 301), (40, 24, 5), padding="causal", dilation=4, bias=True)
conv("dense_many_taps", (1, 8, 14, 15), (16, 8, 9, 9), padding=4)
conv("dense_3d", (1, 16, 5, 7, 8), (24, 16, 3, 3, 3), stride=(1, 2, 1), padding=1)
conv("dense_long_sum", (5, 8, 40, 36), (16, 8, 3, 3), padding=1)
conv("dense_one_cell", (5, 32, 4, 4), (40, 32, 4, 4), bias=True)
conv("dense_float16", (2, 72, 9, 9), (40, 72, 3, 3), "float16", padding=1, quick="yw", **LAST,
     **FUSED)
conv("dense_float16_first", (2, 20, 13, 11), (37, 20, 3, 3), "float16", stride=2, bias=True,
     **padded(2, "circular"))
conv("dense_float16_tiles", (2, 16, 12, 12), (272, 16, 1, 3), "float16", padding="same", **LAST)
conv("dense_float16_long_sum", (4, 16, 33, 32), (16, 16, 2, 2), "float16", **LAST)
conv("dense_bfloat16", (2, 24, 13, 12), (40, 24, 3, 3), "bfloat16", stride=2, padding=1, quick="x",
     bias=True)
conv("dense_bfloat16_3d", (1, 32, 4, 6, 7), (32, 32, 2, 3, 3), "bfloat16", **LAST,
     **padded("same", "replicate"))
conv("dense_float64", (2, 20, 10, 9), (36, 20, 3, 3), "float64", padding=1, quick="y", **FUSED)
conv("dense_float64_last", (1, 16, 6, 9, 9), (72, 16, 1, 3, 3), "float64", stride=2, **LAST)
conv("dense_fast", (2, 32, 12, 14), (32, 32, 3, 3), padding=1, quick="y", **FAST, **FUSED)
conv("dense_fast_last", (1, 40, 13, 13), (24, 40, 3, 3), **padded(1, "symmetric"), **FAST, **LAST)
conv("dense_fast_float64", (1, 16, 13, 18), (16, 16, 3, 3), "float64", **FAST)
conv("dense_fast_strided", (2, 16, 15, 15), (32, 16, 3, 3), stride=2, **FAST)
conv("dense_reproducible", (2, 12, 12, 11), (20, 12, 3, 3), stride=(1, 2), padding=1, quick="yxw",
     **REPRODUCIBLE, **FUSED)
conv("dense_mixed", (2, 16, 9, 9), (24, 16, 3, 3), "float16 float32", bias=True)
conv("dense_wide_bias", (1, 160, 6, 7), (24, 160, 3, 3), "float16 float16 float32", bias=True)
conv("dense_mixed_pointwise", (2, 16, 8, 8), (24, 16, 1, 1), "uint8 float32")
conv("dense_out", (2, 16, 9, 10), (24, 16, 3, 3), padding=1, out="int8")
conv("dense_float16_out", (1, 32, 9, 8), (32, 32, 3, 3), "float16", out="float32", **LAST)

# Few channels.
conv("stem", (2, 3, 37, 44), (16, 3, 7, 7), stride=2, padding=3, quick="yx", **FUSED)
conv("stem_last", (1, 3, 45, 39), (24, 3, 11, 11), stride=4, padding=2, **LAST)
conv("stem_float16", (2, 3, 30, 32), (32, 3, 3, 3), "float16", stride=2, padding="same", **LAST)
conv("patches", (2, 3, 32, 48), (24, 3, 16, 16), stride=16, bias=True)
conv("bank_uint8", (1, 3, 41, 75), (5, 3, 5, 5), "uint8 float32", stride=2, quick="y", out="uint8",
     **LAST, **padded("same", "replicate"))
conv("bank_uint16", (1, 1, 40, 144), (6, 1, 3, 3), "uint16 float32", **padded(1, "symmetric"))
conv("one_filter", (2, 24, 17, 20), (1, 24, 3, 3), padding=1, bias=True)

# Depthwise layers and small groups. "planes" has many small ones; "tiles" has interior tiles.
conv("depthwise_planes", (5, 13, 7, 7), (13, 1, 3, 3), groups=13, padding=1, quick="yw", **FUSED)
conv("depthwise_tiles", (1, 2, 100, 272), (2, 1, 3, 3), groups=2, padding=1, quick="y")
conv("depthwise_strided", (2, 5, 57, 70), (5, 1, 3, 3), groups=5, stride=2, padding=1, quick="x")
conv("depthwise_7x7", (3, 6, 14, 28), (6, 1, 7, 7), groups=6, padding=3, bias=True)
conv("depthwise_31x31", (1, 2, 14, 16), (2, 1, 31, 31), groups=2, padding=15)
conv("depthwise_last", (2, 40, 19, 21), (40, 1, 3, 3), groups=40, padding=1, quick="yw", **LAST,
     **FUSED)
conv("depthwise_last_odd", (2, 13, 18, 23), (13, 1, 5, 5), groups=13, stride=2, **LAST,
     **padded(2, "reflect"))
conv("depthwise_float16", (1, 72, 9, 14), (72, 1, 7, 7), "float16", groups=72, padding=3, **LAST)
conv("depthwise_bfloat16", (2, 4, 35, 72), (4, 1, 5, 5), "bfloat16", groups=4, bias=True,
     **padded("same", "circular"))
conv("depthwise_float64", (2, 3, 37, 41), (3, 1, 4, 2), "float64", groups=3, padding="same")
conv("depthwise_causal", (2, 6, 2500), (6, 1, 4), groups=6, padding="causal", bias=True)
conv("depthwise_causal_last", (2, 24, 333), (24, 1, 4), "bfloat16", groups=24, padding="causal",
     **LAST)
conv("depthwise_3d", (1, 3, 11, 18, 36), (3, 1, 3, 3, 3), groups=3, padding=1, stride=(2, 1, 1))
conv("depthwise_3d_last", (1, 16, 7, 9, 10), (16, 1, 3, 3, 3), groups=16, padding=1, **LAST)
conv("depthwise_dilated", (1, 4, 40, 45), (4, 1, 3, 3), groups=4, dilation=(6, 4), padding="same")
conv("depthwise_multiplier", (2, 4, 21, 24), (12, 1, 3, 3), groups=4, padding="full", **STORED_LAST)
conv("depthwise_long_sum", (9, 2, 64, 68), (2, 1, 3, 3), groups=2, padding=1)
conv("depthwise_many_tiles", (3000, 1, 3, 4), (1, 1, 2, 2))
conv("depthwise_reproducible", (3, 4, 30, 33), (4, 1, 3, 5), "float16", groups=4, bias=True,
     **padded(2, "reflect"), **REPRODUCIBLE)
conv("small_groups", (2, 24, 14, 14), (24, 4, 3, 3), groups=6, padding=1, bias=True)
conv("small_groups_last", (1, 32, 15, 17), (32, 8, 3, 3), "float16", groups=4, stride=2, **LAST)

conv("depthwise_strips", (3, 5, 37, 35), (5, 1, 3, 3), "float16", groups=5, padding=1, quick="x")
conv("depthwise_colours", (2, 1, 19, 22, 4), (1, 1, 3, 4, 1), "uint8 float32", out="uint8",
     bias=True, **padded([(1, 1), (2, 1), (0, 0)], "symmetric"))
conv("depthwise_complex", (2, 3, 19, 22), (3, 1, 3, 4), "complex64", groups=3, padding=1, bias=True)
conv("depthwise_z", (1, 2, 21, 1, 6, 7), (2, 1, 5, 1, 1, 1), groups=2, **padded("same", "reflect"))

# One-channel filters. A GEMM wastes most of its tile on these, which the simulator pays for, so
# the largest are "reproducible", which no GEMM accepts.
conv("filter_reflect", (1, 1, 53, 141), (1, 1, 4, 5), quick="yx", **padded("same", "reflect"))
conv("filter_tiles", (1, 1, 99, 395), (1, 1, 4, 3), padding=(2, 1), bias=True)
conv("filter_tiles_uint16", (1, 1, 99, 395), (1, 1, 3, 3), "uint16 float64", out="int16",
     **padded(1, "symmetric"))
conv("filter_31x33", (1, 1, 11, 20), (1, 1, 31, 33), **padded("same", "symmetric"))
conv("filter_31x33_tiles", (1, 1, 70, 140), (1, 1, 31, 33), padding=3, **REPRODUCIBLE)
conv("filter_row", (1, 1, 20, 300), (1, 1, 1, 41), **padded("same", "replicate"))
conv("filter_column", (1, 1, 150, 36), (1, 1, 35, 1), **padded("same", "circular"))
conv("filter_1d", (1, 1, 700), (1, 1, 201), padding="full")
conv("filter_1d_tiles", (1, 1, 9001), (1, 1, 301), padding="full", quick="y", **REPRODUCIBLE)
conv("filter_1d_decimating", (2, 1, 3000), (1, 1, 127), "float64", stride=5, padding="same")
conv("filter_3d", (1, 1, 6, 11, 37), (1, 1, 5, 4, 7), **padded("same", "reflect"))
conv("filter_cropped", (1, 1, 60, 80), (1, 1, 3, 3), **padded([(-7, 9), (5, -13)], "circular"))
conv("filter_wide_padding", (2, 1, 3, 5), (1, 1, 9, 13), **padded([(11, 7), (8, 21)], "reflect"))
conv("filter_one_cell", (2, 2, 1, 2), (2, 2, 3, 6), **padded("full", "symmetric"))
conv("filter_only_padding", (1, 2, 5, 6), (3, 2, 2, 2), stride=3, padding=7, bias=True)
conv("filter_sparse", (1, 1, 70, 90), (1, 1, 2, 3), stride=(5, 7), dilation=(3, 14))
conv("filter_fast", (1, 1, 24, 31), (1, 1, 13, 12), quick="y", **padded("same", "reflect"), **FAST)
conv("filter_fast_1d", (1, 2, 900), (4, 1, 129), "float64", groups=2, padding="causal", **FAST,
     **FUSED)
conv("filter_fast_3d", (1, 2, 7, 10, 13), (2, 2, 7, 6, 5), stride=(1, 2, 1), dilation=(1, 1, 2),
     padding=3, **FAST, **LAST)

# High ranks, and batch axes.
conv("rank4", (2, 4, 5, 6, 4, 9), (6, 2, 2, 3, 1, 3), groups=2, stride=(1, 2, 1, 2), batch=(2, 1),
     **padded(1, "circular"))
conv("rank5", (1, 8, 3, 4, 3, 5, 4), (16, 8, 2, 1, 2, 3, 2), padding="same", batch=(), **LAST)
conv("rank6", (6, 2, 3, 2, 4, 3, 2, 5), (3, 2, 2, 1, 3, 2, 2, 2), "float64", batch=(2, 3),
     dilation=(1, 1, 1, 2, 1, 3), padding=(0, 1, 1, 0, 1, 1), stride=(1, 2, 2, 1, 1, 1), quick="y")

# Integers and complex numbers.
conv("int64", (2, 9, 12, 13), (10, 9, 3, 3), "int64", padding=1, quick="y", **FUSED)
conv("int64_fast", (1, 1, 40, 40), (1, 1, 15, 15), "int64 int32", **FAST)
conv("uint8", (1, 3, 20, 33), (3, 1, 3, 3), "uint8", groups=3, out="int16", **LAST)
conv("int8", (1, 16, 9, 9), (16, 16, 3, 3), "int8 int8 int32", stride=2, bias=True)
conv("bool", (1, 1, 30, 35), (1, 1, 3, 3), "bool", **padded(1, "circular"))
conv("int16_uint32", (2, 2, 50), (2, 2, 5), "int16 uint32", out="float32")
conv("uint64_float32", (2, 2, 50), (2, 2, 5), "uint64 float32")
conv("int32_float16", (1, 2, 12, 12), (2, 2, 3, 3), "int32 float16", bias=True)
conv("uint8_bfloat16", (1, 2, 12, 12), (2, 2, 3, 3), "uint8 bfloat16")
conv("float64_bias", (1, 2, 12, 12), (2, 2, 3, 3), "float32 float32 float64", bias=True)
conv("complex64", (2, 8, 10, 11), (12, 8, 3, 3), "complex64", stride=(2, 1), padding=1, bias=True,
     quick="x")
conv("complex128", (1, 4, 6, 7, 8), (4, 1, 3, 2, 3), "complex128", groups=4, **LAST,
     **padded("same", "circular"))
conv("complex_real", (1, 2, 20, 24), (3, 2, 5, 5), "complex64 float32", padding=2, bias=True)
conv("real_complex", (1, 2, 20, 24), (3, 2, 5, 5), "float64 complex64", out="complex64", bias=True)
conv("complex_bias", (1, 2, 30), (3, 2, 5), "float32 float32 complex64", bias=True)
conv("complex_fast", (1, 1, 30, 34), (1, 1, 13, 13), "complex64", padding="same", **FAST)
conv("complex_reproducible", (2, 3, 25), (4, 3, 4), "complex64", bias=True, **REPRODUCIBLE,
     **padded(3, "replicate"))

transposed("decoder", (2, 32, 7, 9), (32, 24, 4, 4), stride=2, padding=1, quick="y", **FUSED)
transposed("decoder_float16", (1, 40, 9, 8), (40, 32, 3, 3), "float16", stride=2, padding=1,
           output_padding=1, bias=True, **LAST)
transposed("decoder_3d", (1, 16, 4, 5, 6), (16, 16, 2, 2, 2), "float64", stride=2, bias=True)
transposed("decoder_mixed", (2, 16, 8, 8), (16, 24, 1, 1), "uint8 float32", bias=True)
transposed("decoder_fast", (1, 24, 9, 10), (24, 16, 3, 3), padding="same", **FAST)
transposed("upsample", (2, 3, 30, 41), (3, 1, 4, 4), groups=3, stride=2, padding="same")
transposed("upsample_last", (1, 16, 11, 12), (16, 1, 3, 5), "bfloat16", groups=16, stride=(2, 3),
           **LAST, **FUSED)
transposed("gaps", (2, 16, 6, 7), (16, 8, 2, 1), groups=2, stride=(4, 3), dilation=(2, 1),
           output_padding=(5, 2), padding=[(-2, 1), (1, -1)], bias=True)
transposed("gaps_same", (1, 2, 9), (2, 3, 2), "int32", stride=5, padding="same", bias=True)
transposed("interpolating", (1, 1, 900), (1, 1, 161), stride=4, padding="causal", out="float16")
transposed("complex", (2, 6, 7, 8), (6, 5, 3, 2), "complex64", stride=2, padding="full", bias=True)
transposed("complex_weight", (1, 2, 9), (2, 2, 3), "float64 complex128", stride=2, batch=())
transposed("rank5", (1, 2, 2, 3, 2, 3, 4), (2, 2, 2, 2, 3, 1, 2), stride=(2, 1, 2, 1, 3),
           bias=True, **REPRODUCIBLE)

max_pool("halving", (2, 3, 68, 264), (2, 2), quick="y")
max_pool("overlapping", (2, 5, 57, 71), (3, 3), stride=2, padding=1, quick="yx", **INDICES, **CEIL)
max_pool("planes", (7, 11, 7, 7), (3, 3), stride=1, padding=1)
max_pool("last", (2, 40, 17, 19), (3, 3), "float16", stride=2, padding="same", quick="y", **LAST)
max_pool("last_odd", (2, 7, 17, 19), (2, 3), "bfloat16", stride=(1, 2), **LAST, **INDICES)
max_pool("wide", (1, 1, 40, 135), (31, 33), stride=1, padding="same", quick="y")
max_pool("wide_indices", (1, 2, 40, 45), (13, 9), "float64", stride=1, padding=4, **INDICES)
max_pool("wide_1d", (1, 2, 5000), (301,), "int16 float32", stride=1, padding="causal")
max_pool("separable", (1, 2, 15, 21), (5, 6), stride=(1, 2), padding=2, quick="y", **CEIL,
         **INDICES)
max_pool("global", (3, 10, 28, 30), (28, 30), **INDICES)
max_pool("dilated", (1, 3, 30, 37), (3, 2), "uint8", stride=(1, 3), dilation=(4, 2), padding=1)
max_pool("cropped", (1, 2, 21, 22), (3, 4), "int8", stride=3, padding=[(-2, 1), (2, -3)], **CEIL)
max_pool("3d", (1, 3, 9, 18, 35), (3, 3, 3), stride=2, padding=1, **STORED_LAST, **INDICES)
max_pool("rank4", (2, 1, 4, 5, 6, 7), (2, 3, 1, 2), "uint64", padding="full", batch=(1, 2))
max_pool("rank6", (1, 2, 3, 4, 2, 3, 4, 5), (2, 2, 1, 2, 3, 2), "int64", stride=1, **INDICES)
max_pool("bool", (1, 1, 30, 41), (3, 3), "bool", stride=1, padding=1)
max_pool("out", (1, 4, 20, 20), (2, 2), "int32", out="uint16", **REPRODUCIBLE)

avg_pool("halving", (2, 3, 68, 264), (2, 2))
avg_pool("overlapping", (2, 5, 58, 71), (3, 3), stride=2, padding=1, quick="yx", **CEIL)
avg_pool("planes", (7, 11, 7, 7), (3, 3), stride=1, padding=1, count_include_pad=False)
avg_pool("last", (2, 40, 17, 19), (3, 3), "bfloat16", stride=2, padding="same", **LAST,
         count_include_pad=False)
avg_pool("last_odd", (2, 7, 17, 19), (2, 3), "float16", divisor_override=-3, **LAST, **CEIL)
avg_pool("wide", (1, 1, 40, 135), (31, 33), stride=1, padding="same", count_include_pad=False)
avg_pool("wide_1d", (1, 2, 5000), (301,), "float64", stride=3, padding="full")
avg_pool("global", (3, 10, 28, 30), (28, 30), quick="y")
max_pool("global_long", (1, 2, 20000), (20000,))
avg_pool("global_long", (1, 2, 3, 9001), (3, 9001))
avg_pool("global_last", (2, 72, 7, 7), (7, 7), "float16", **LAST)
avg_pool("dilated", (1, 3, 30, 37), (3, 2), "uint8", stride=(1, 3), dilation=(4, 2), padding=1,
         out="uint8")
avg_pool("cropped", (1, 2, 21, 22), (3, 4), "int32", stride=3, padding=[(-2, 1), (2, -3)], **CEIL)
avg_pool("3d", (1, 3, 9, 18, 35), (3, 3, 3), stride=2, padding=1, **STORED_LAST)
avg_pool("rank5", (1, 2, 3, 4, 5, 4, 6), (2, 1, 3, 2, 2), "bool", padding="causal", batch=())
avg_pool("complex", (1, 2, 20, 21), (3, 2), "complex64", padding=1, count_include_pad=False)
avg_pool("reproducible", (2, 3, 25, 31), (5, 4), stride=(2, 1), padding=2, quick="y", **CEIL,
         **REPRODUCIBLE)

# Pooling under padding modes. Ceil mode's overhang stays absent.
max_pool("reflected", (2, 3, 18, 24), (3, 4), stride=2, quick="x", **padded(1, "reflect"), **CEIL,
         **INDICES)
max_pool("globe", (1, 2, 20, 36), (9, 11), stride=1, **padded("same", ("zeros", "circular")))
min_pool("padded", (2, 3, 19, 22), (3, 3), stride=2, padding=1, quick="y", **CEIL, **INDICES)
min_pool("wide", (1, 1, 30, 45), (11, 13), "uint16", stride=1, **padded("same", "symmetric"))
min_pool("last", (1, 16, 9, 10), (2, 2), "float16", padding=1, **LAST)
avg_pool("replicated", (2, 3, 18, 25), (3, 4), stride=2, count_include_pad=False, **CEIL,
         **padded(1, ("zeros", "replicate")))
avg_pool("wide_padding", (1, 2, 3, 4), (2, 3), stride=1, **padded((7, 9), "symmetric"))
# fmt: on

BY_NAME = {str(case): case for case in CASES}
assert len(BY_NAME) == len(CASES), "two cases share a name"


def select(*names):
    """The cases with these names: "dense" for each direction of a layer, "conv-dense" for one."""
    known = {*BY_NAME, *(case.name for case in CASES)}
    assert known.issuperset(names), set(names) - known
    return [case for case in CASES if case.name in names or str(case) in names]
