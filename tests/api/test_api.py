"""What the public functions mean: textbook facts, shapes, argument forms, dtypes and `Plan`."""

import inspect
from itertools import product
from math import inf, nan

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import gpuconv as gc
from tests.support.case import whole_numbers
from tests.support.reference import NUMPY_MODES


def numbers(*shape, dtype=np.float32):
    return whole_numbers(np.random.default_rng(shape), shape, np.dtype(dtype))


def assert_equal(got, expected):
    assert_array_equal(got, expected, strict=True)


class TestTextbookFacts:
    @pytest.mark.parametrize(("name", "size"), [("valid", 7), ("same", 9), ("full", 11)])
    def test_nine_cells_and_three_taps(self, name, size):
        x, weight = numbers(9), np.float32([1, 10, 100])
        assert gc.output_size(9, 3, padding=name) == size
        assert_equal(gc.conv1d(x, weight, padding=name), np.correlate(x, weight, name))

    def test_a_strided_result_is_the_plain_one_subsampled(self):
        x, weight = numbers(2, 3, 11, 12), numbers(4, 3, 3, 2)
        plain = gc.conv(x, weight, padding=2)
        assert_equal(gc.conv(x, weight, stride=(2, 3), padding=2), plain[..., ::2, ::3])

    def test_skipped_outputs_are_not_computed(self):
        x = np.broadcast_to(np.float32(1), (10**12,))
        assert gc.conv1d(x, np.ones(3, np.float32), stride=10**9, device="cpu").sum() == 3000

    def test_an_rgb_filter_is_the_sum_of_its_planes(self):
        image, weight = numbers(3, 6, 6), numbers(1, 3, 3, 3)
        planes = sum(gc.conv2d(image[c], weight[0, c]) for c in range(3))
        assert_equal(gc.conv2d(image, weight)[0], planes)

    def test_max_pooling_keeps_the_largest_of_each_block(self):
        image = numbers(6, 8)
        assert_equal(gc.max_pool2d(image, 2), image.reshape(3, 2, 4, 2).max(axis=(1, 3)))


class TestSignatures:
    @pytest.mark.parametrize(
        ("name", "positional"),
        {
            "conv": "x weight bias stride padding dilation groups",
            "conv_transpose": "x weight bias stride padding output_padding groups dilation",
            "conv_grad_input": "grad_output weight input_shape stride padding dilation groups",
            "conv_grad_weight": "grad_output x weight_shape stride padding dilation groups",
            "max_pool": "x kernel_size stride padding dilation ceil_mode return_indices",
            "avg_pool": "x kernel_size stride padding ceil_mode count_include_pad divisor_override",
            "max_pool_grad": "grad_output x kernel_size stride padding dilation ceil_mode",
            "avg_pool_grad": "grad_output input_shape kernel_size stride padding ceil_mode "
            "count_include_pad divisor_override",
            "output_size": "size kernel_size stride padding dilation",
        }.items(),
    )
    def test_positional_order(self, name, positional):
        parameters = inspect.signature(getattr(gc, name)).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert names == positional.split()

    @pytest.mark.parametrize("rank", [1, 2, 3])
    @pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool"])
    def test_fixed_rank_forms(self, name, rank):
        general, fixed = getattr(gc, name), getattr(gc, f"{name}{rank}d")
        x, weight = numbers(2, 2, *[5] * rank), numbers(2, 2, *[2] * rank)
        window, short = ((2,) * rank, 2) if "pool" in name else (weight, weight)
        assert_equal(fixed(x, short, stride=2), general(x, window, stride=(2,) * rank))
        assert inspect.signature(fixed) == inspect.signature(general)
        assert fixed.__name__ == f"{name}{rank}d"

    def test_output_size_keeps_the_form_of_its_argument(self):
        assert type(gc.output_size(np.int64(9), 3)) is int
        assert gc.output_size((9,), 3) == (7,)
        assert gc.output_size([9, 10], (3, 2), (2, 1), [(1, 0), (0, -1)], (1, 4)) == (4, 5)


class TestShapes:
    @pytest.mark.parametrize("batch", [(), (1,), (2, 3), (2, 1, 3)])
    def test_any_number_of_batch_axes(self, batch):
        x, weight = numbers(*batch, 2, 5, 6), numbers(4, 2, 3, 3)
        result = gc.conv(x, weight)
        assert result.shape == (*batch, 4, 3, 4)
        for sample in np.ndindex(batch):
            assert_equal(result[sample], gc.conv(x[sample], weight))

    @pytest.mark.parametrize("channels_last", [False, True])
    def test_equal_sizes_do_not_confuse_the_layout(self, channels_last):
        x, weight = numbers(4, 4, 4, 4), numbers(4, 4, 1, 1)
        formula = "nhwc,kc->nhwk" if channels_last else "nchw,kc->nkhw"
        for array in (x, x.transpose(0, 3, 1, 2), x.transpose(0, 2, 3, 1)):
            expected = np.einsum(formula, array, weight[..., 0, 0])
            assert_equal(gc.conv(array, weight, channels_last=channels_last), expected)

    def test_channels_last_memory_is_recognised(self):
        x, weight = numbers(2, 6, 7, 8).transpose(0, 3, 1, 2), numbers(5, 8, 3, 3)
        assert gc.explain(gc.conv, x, weight).problem.channels_last
        assert gc.conv(x, weight).transpose(0, 2, 3, 1).flags.c_contiguous

    def test_a_bare_filter_is_applied_to_every_plane(self):
        x, weight = numbers(2, 3, 6, 6), numbers(3, 3)
        result = gc.conv2d(x, weight)
        assert_equal(result, gc.conv2d(x, np.tile(weight, (3, 1, 1, 1)), groups=3))
        assert_equal(gc.conv2d(x[0, 0], weight), result[0, 0])
        assert result[0, 0].shape == (4, 4)
        last = gc.conv2d(np.moveaxis(x, 1, -1), weight, channels_last=True)
        assert_equal(last, np.moveaxis(result, 1, -1))

    @pytest.mark.parametrize("pool", [gc.max_pool2d, gc.avg_pool2d])
    def test_pooling_needs_no_channel_axis(self, pool):
        image = numbers(6, 8)
        assert_equal(pool(image, 2), pool(image[None, None], 2)[0, 0])


class TestArgumentForms:
    @pytest.mark.parametrize(
        "two", [[2], (2, 2), range(2, 3), np.int8(2), np.array(2), np.uint64([2, 2]), [np.int32(2)]]
    )
    @pytest.mark.parametrize("name", ["stride", "padding", "dilation"])
    def test_per_axis_values(self, name, two):
        x, weight = numbers(1, 200, 9), numbers(1, 1, 3, 3)
        assert_equal(gc.conv(x, weight, **{name: two}), gc.conv(x, weight, **{name: 2}))

    def test_numpy_scalars_elsewhere(self):
        x, weight, n = numbers(2, 8), numbers(2, 1, 3), np.uint8
        y = gc.conv(x, weight, groups=n(2))
        assert gc.conv_grad_input(y, weight, n([2, 8]), groups=n(2)).shape == (2, 8)
        pooled = gc.avg_pool1d(x, n(3), ceil_mode=np.True_, divisor_override=n(1))
        assert_equal(pooled, np.add.reduceat(x, [0, 3, 6], axis=1))

    def test_an_array_argument_is_read_afresh(self):
        x, stride = numbers(12), np.array([2])
        assert gc.conv1d(x, x[:1], stride=stride).shape == (6,)
        stride[0] = 3
        assert gc.conv1d(x, x[:1], stride=stride).shape == (4,)

    @pytest.mark.parametrize("stride", [None, (), []])
    def test_pooling_strides_by_its_window(self, stride):
        x = numbers(6, 9)
        assert_equal(gc.max_pool(x, (2, 3), stride), gc.max_pool(x, (2, 3), (2, 3)))


class TestPadding:
    @pytest.mark.parametrize(
        ("name", "size", "taps", "stride", "dilation", "pair"),
        [
            ("valid", 9, 3, 1, 1, (0, 0)),
            ("full", 9, 3, 2, 2, (4, 4)),
            ("causal", 9, 3, 1, 3, (6, 0)),
            ("same", 9, 4, 1, 1, (1, 2)),
            ("same", 6, 3, 2, 1, (0, 1)),
            ("same", 7, 3, 2, 1, (1, 1)),
            ("same", 8, 1, 4, 1, (0, 0)),
        ],
    )
    def test_names(self, name, size, taps, stride, dilation, pair):
        x, weight = numbers(size), numbers(taps)
        for function, window in ((gc.conv1d, weight), (gc.max_pool1d, taps), (gc.avg_pool1d, taps)):
            steps = {"stride": stride, "dilation": dilation}
            assert gc.explain(function, x, window, padding=name, **steps).padding == (pair,)
            expected = function(x, window, padding=[pair], **steps)
            assert_equal(function(x, window, padding=name, **steps), expected)

    def test_two_ints_are_one_for_each_axis(self):
        assert gc.explain(gc.conv2d, numbers(5, 5), [[1]], padding=(1, 2)).padding == (
            (1, 1),
            (2, 2),
        )

    @pytest.mark.parametrize(("mode", "theirs"), [("zeros", "constant"), *NUMPY_MODES.items()])
    def test_modes_equal_np_pad_at_any_width(self, mode, theirs):
        for size, before, after in product([1, 2, 3, 5], [0, 1, 4, 17], [0, 2, 13]):
            x = np.arange(1, size + 1)
            padded = gc.conv1d(x, [1], padding=[(before, after)], padding_mode=mode)
            assert_equal(padded, np.pad(x, (before, after), theirs))

    def test_a_negative_side_crops_after_the_other_is_padded(self):
        result = gc.conv1d([1, 2, 3, 4], [1], padding=[(-2, 2)], padding_mode="circular")
        assert result.tolist() == [3, 4, 1, 2]


class TestTransposed:
    def test_size(self):
        for stride, dilation, extra in product([1, 2, 3], [1, 2], [0, 1, 7]):
            y = gc.conv_transpose1d(
                numbers(5), numbers(3), None, stride, [(2, 1)], extra, dilation=dilation
            )
            assert y.shape == (4 * stride + 2 * dilation + 1 - 3 + extra,)

    def test_same_multiplies_the_size_by_the_stride(self):
        for taps, stride in product([1, 2, 3, 7], [1, 2, 5]):
            y = gc.conv_transpose1d(numbers(4), numbers(taps), stride=stride, padding="same")
            assert y.shape == (4 * stride,)

    def test_cells_that_no_tap_reaches_hold_the_bias(self):
        y = gc.conv_transpose([[1, 2]], [[[10]]], [5], stride=2, output_padding=2)
        assert y.tolist() == [[15, 5, 25, 5, 5]]


class TestPooling:
    @pytest.mark.parametrize("x", [np.float32([-inf, -inf]), np.int8([-128, -128])])
    def test_padding_never_wins(self, x):
        values, indices = gc.max_pool1d(x, 2, padding=1, return_indices=True)
        assert_equal(values, x)
        assert_equal(indices, np.int64([0, 1]))

    def test_ties_go_to_the_first_cell_and_indices_are_flat(self):
        planes = np.array([[[0, 1, 0, 0], [1, 0, 0, 2]]] * 2)
        assert gc.max_pool2d(planes, 2, return_indices=True)[1].tolist() == [[[1, 7]]] * 2

    def test_the_first_nan_wins(self):
        values, indices = gc.max_pool1d([inf, nan, nan], 3, return_indices=True)
        assert np.isnan(values).all() and indices.tolist() == [1]

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, [6, 18, 12]),
            ({"count_include_pad": False}, [9, 18, 24]),
            ({"divisor_override": -2}, [-9, -27, -12]),
        ],
    )
    def test_divisors(self, options, expected):
        assert gc.avg_pool1d([6, 12, 18, 24], 3, 2, 1, True, **options).tolist() == expected

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_the_average_of_equal_whole_numbers_is_that_number(self, dtype):
        for taps in range(1, 110):
            assert_equal(gc.avg_pool1d(np.ones(taps, dtype), taps), np.ones(1, dtype))


class TestDtypes:
    @pytest.mark.parametrize(
        ("operands", "result"),
        [
            ((np.float16, np.float16), np.float16),
            ((bfloat16, bfloat16, bfloat16), bfloat16),
            ((np.float16, bfloat16), np.float32),
            ((np.float16, np.float16, np.float32), np.float32),
            ((np.float32, np.float64), np.float64),
            ((np.float64, np.complex64), np.complex128),
            ((np.float32, np.float32, np.complex64), np.complex64),
            ((np.uint8, np.float16), np.float32),
            ((np.bool_, bfloat16), np.float32),
            ((np.uint16, np.float32), np.float32),
            ((np.int32, np.float32), np.float64),
            ((np.int8, np.int8, np.float32), np.float32),
            ((np.uint8, np.uint8), np.int64),
            ((np.uint64, np.int64), np.int64),
            ((np.bool_, np.bool_), np.int64),
        ],
    )
    def test_convolution(self, operands, result):
        shapes = (1, 3), (1, 1, 3), (1,)
        arrays = [np.ones(shape, dtype) for shape, dtype in zip(shapes, operands, strict=False)]
        assert_equal(gc.conv(*arrays), np.full((1, 1), len(operands) + 1, result))

    @pytest.mark.parametrize(
        ("dtype", "average"),
        [
            (np.bool_, np.float32),
            (np.uint8, np.float32),
            (np.int16, np.float32),
            (np.int32, np.float64),
            (np.uint64, np.float64),
            (np.float16, np.float16),
            (bfloat16, bfloat16),
        ],
    )
    def test_pooling(self, dtype, average):
        x = np.array([0, 1], dtype)
        assert_equal(gc.max_pool1d(x, 2), np.array([1], dtype))
        assert_equal(gc.avg_pool1d(x, 2), np.array([0.5], average))

    @pytest.mark.parametrize(
        ("dtype", "values", "result"),
        [
            (np.float16, [0.5], np.float16),
            (bfloat16, [2], bfloat16),
            (np.float32, [0.1], np.float32),
            (np.float32, [1j], np.complex64),
            (np.complex64, [0.1], np.complex64),
            (np.uint8, [2], np.int64),
            (np.uint8, [0.1], np.float64),
        ],
    )
    def test_only_a_list_of_weights_takes_on_the_other_s_precision(self, dtype, values, result):
        assert_equal(gc.conv1d(np.ones(1, dtype), values), np.array(values, result))
        assert_equal(
            gc.conv1d(values, np.ones(1, dtype)), gc.conv1d(np.array(values), np.ones(1, dtype))
        )

    @pytest.mark.parametrize(("dtype", "large"), [(np.float16, 2048), (bfloat16, 256)])
    def test_halves_sum_in_float32_and_round_once_after_the_bias(self, dtype, large):
        x, weight, bias = (np.array(v, dtype) for v in ([[large, 1, 1, 1]], [[[1] * 4]], [-1]))
        assert gc.conv(x, weight, bias).item() == large + 2

    def test_the_bias_is_added_last(self):
        x, weight = np.float32([[1e8, -1e8]]), np.float32([[[1, 1]]])
        assert gc.conv(x, weight, np.float32([1])).item() == 1

    @pytest.mark.parametrize("precision", ["full", "reproducible", "fast"])
    def test_integers_are_exact_beyond_float64(self, precision):
        assert gc.conv1d([2**60, 1], [3, 1], precision=precision).item() == 3 * 2**60 + 1

    def test_relu_follows_the_bias_and_keeps_nan(self):
        y = gc.conv([[-3, -1, nan, -inf]], [[[1]]], [2], activation="relu")
        assert_array_equal(y, [[0, 1, nan, 0]])


class TestPlan:
    def test_it_describes_the_call(self, device):
        x, weight = numbers(2, 3, 8, 8), numbers(5, 3, 3, 3)
        plan = gc.explain(gc.conv2d, x, weight, stride=2, padding="same", device=device)
        assert (plan.device, plan.shape) == (device, (2, 5, 4, 4))
        assert plan.algorithm in plan.candidates
        flops, nbytes = 2 * 160 * 27, 4 * (x.size + weight.size + 160)
        for text in ("(0, 1), (0, 1)", f"{flops:,} FLOPs", f"{nbytes:,} bytes", plan.reason):
            assert text in str(plan)
        assert len(str(plan).splitlines()) < 12

    def test_it_follows_a_named_algorithm(self, device):
        call = gc.conv2d, numbers(2, 16, 8, 8), numbers(16, 16, 3, 3)
        for name in gc.explain(*call, device=device).candidates:
            assert gc.explain(*call, device=device, algorithm=name).algorithm == name

    def test_it_computes_nothing(self, device):
        huge = np.broadcast_to(np.float32(1), (10**4, 8, 10**3, 10**3))
        plan = gc.explain(gc.conv2d, huge, numbers(8, 8, 3, 3), device=device)
        assert plan.shape == (10**4, 8, 998, 998)
        out = np.zeros(2)
        gc.explain(gc.conv1d, [1.0, 2], [1.0], out=out, device=device)
        assert not out.any()

    def test_it_leaves_later_calls_alone(self):
        x = numbers(4)
        assert isinstance(gc.explain(gc.max_pool1d, x, 2), gc.Plan)
        assert isinstance(gc.max_pool1d(x, 2), np.ndarray)
        assert isinstance(gc.explain(gc.max_pool1d, x, 2), gc.Plan)
