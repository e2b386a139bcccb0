"""The promises of each precision on the values that shortcuts break, through every algorithm.

Splitting into TF32 parts, tensor cores' truncating sums, banded products, Winograd and FFT each
fail on one of these unless they are guarded.
"""

from math import inf, nan, prod

import ml_dtypes
import numpy as np
import pytest

import gpuconv
from tests.support.case import real_numbers, whole_numbers
from tests.support.checking import assert_same_bits, check_algorithms
from tests.support.devices import on_each_device
from tests.support.matrix import BY_NAME, CASES, select
from tests.support.picks import labelled


def _factors(case, numbers):
    """Operands with a zero bias, which would swamp small sums, and the two that are multiplied."""
    operands = case.operands(numbers)
    if case.bias:
        operands["bias"][...] = 0
    first, second = list(operands.values())[:2]
    return operands, first, second, ml_dtypes.finfo(first.dtype)


def _sprinkle(array, values, seed=0):
    """Into both corners, which masked lanes tend to read, and into random cells."""
    cells = [0, -1, *np.random.default_rng(seed).integers(array.size, size=len(values))]
    array.flat[cells[: len(values)]] = values


def _scale(array, exponent):
    array[...] = np.ldexp(array.astype(float), exponent)


def non_finite_data(case):
    operands, data, _, _ = _factors(case, whole_numbers)
    _sprinkle(data, [nan, inf, -inf, inf, nan])
    return operands, True


def infinite_last_cell(case):
    """Most windows end before it, and taps that a kernel adds to them must not reach it."""
    operands, data, _, _ = _factors(case, whole_numbers)
    data.flat[-1] = inf
    return operands, True


def infinite_weights(case):
    """Real zero padding turns them into NaN. Absent padding and added taps or cells must not."""
    operands, data, weight, _ = _factors(case, whole_numbers)
    data[...] = abs(data) + 1
    _sprinkle(weight, [inf, -inf, inf][: 1 + weight.size // 50])
    return operands, True


def hot_pixels(case):
    operands, data, _, facts = _factors(case, real_numbers)
    _sprinkle(data, [2.0 ** (facts.maxexp - 8)] * 3)
    return operands, False


def subnormal_data(case):
    operands, data, _, facts = _factors(case, whole_numbers)
    _scale(data, facts.minexp - facts.nmant)
    return operands, True


def subnormal_weights(case):
    operands, data, weight, facts = _factors(case, whole_numbers)
    _scale(weight, facts.minexp - facts.nmant)
    _scale(data, facts.maxexp // 4)
    return operands, True


def subnormal_products(case):
    operands, data, weight, facts = _factors(case, whole_numbers)
    for factor in (data, weight):
        _scale(factor, (facts.minexp - facts.nmant) // 2 + 1)
    return operands, True


def barely_normal_data(case):
    """The low part of a split would be subnormal."""
    operands, data, _, facts = _factors(case, real_numbers)
    _scale(data, facts.minexp + 3)
    return operands, False


def largest_data(case):
    """Rounding it to fewer bits would overflow."""
    operands, data, weight, facts = _factors(case, real_numbers)
    _sprinkle(data, [facts.max, -facts.max, facts.max])
    _scale(weight, -10)
    return operands, False


def wide_range(case):
    """Mostly downwards: large floats are whole numbers, which may be spared the shortcut."""
    operands, data, weight, facts = _factors(case, real_numbers)
    rng, reach = np.random.default_rng(0), facts.maxexp // 3
    for factor in (data, weight):
        _scale(factor, rng.integers(-reach, 4, factor.shape))
    return operands, False


def _few_large_products(case, share):
    """About one product in each sum. The data takes `share` of the mantissa's bits."""
    operands, data, weight, facts = _factors(case, whole_numbers)
    rng, bits = np.random.default_rng(0), round((facts.nmant + 1) * share)
    terms = case.explain(operands, device="cpu").problem.products / prod(case.result_shape)
    data[...] = rng.integers(-(2**bits), 2**bits, data.shape)
    weight[...] = rng.integers(1, 2 ** (facts.nmant + 1 - bits), weight.shape, endpoint=True)
    weight[rng.random(weight.shape) > 1.5 / terms] = 0
    return operands, True


def large_whole_data(case):
    return _few_large_products(case, 1)


def large_whole_factors(case):
    """The product of the two low parts counts."""
    return _few_large_products(case, 1 / 2)


def positive_sums(case):
    """Rounding toward zero drifts on these."""
    operands, data, weight, _ = _factors(case, real_numbers)
    for factor in (data, weight):
        factor[...] = abs(factor) / 4 + 0.5
    return operands, False


NON_FINITE = (non_finite_data, infinite_weights)
SMALL = (subnormal_data, subnormal_weights, subnormal_products, barely_normal_data)
LARGE = (hot_pixels, largest_data, wide_range, large_whole_data, large_whole_factors)


def _check(case, device, kinds, only):
    trials = [(kind.__name__, *kind(case)) for kind in kinds]
    if not check_algorithms(case, device, trials, only):
        pytest.skip(f"{only} cannot run this case")


LAYERS = select(
    *("dense", "dense_odd", "dense_phases", "dense_float16", "dense_bfloat16", "dense_float64"),
    *("dense_reproducible", "stem", "decoder", "upsample", "gaps", "small_groups"),
    *("depthwise_planes", "depthwise_strided", "depthwise_last", "filter_reflect", "filter_1d"),
    *("conv-filter_3d", "conv-filter_31x33", "conv-dense_pointwise", "conv-dense_1d"),
)


QUICK = select("dense", "decoder", "conv_grad_input-depthwise_strided", "depthwise_planes")


@on_each_device("case", LAYERS, quick=lambda case: case.quick and case in QUICK)
def test_nan_and_infinity(device, case, only):
    _check(case, device, NON_FINITE, only)


@on_each_device("case", select("conv-tap_blocks"), quick=lambda _: True, numpy=False)
def test_the_taps_that_fill_a_last_block_reach_no_infinite_cell(device, case):
    trials = [("an infinite last cell", *infinite_last_cell(case))]
    assert check_algorithms(case, device, trials, ["tile"], labelled("taps=1024"))


@on_each_device("case", LAYERS, quick=lambda case: str(case) == "conv-dense")
def test_small_and_large_values(device, case, only):
    _check(case, device, SMALL + LARGE, only)


@on_each_device(
    "case",
    select(
        *("conv-dense_deep", "conv_grad_input-dense_tiles", "conv_grad_weight-dense_long_sum"),
        *("conv_grad_weight-dense_float16_long_sum", "conv_grad_weight-depthwise_long_sum"),
        "conv-dense_wide_bias",
    ),
)
def test_long_positive_sums(device, case, only):
    _check(case, device, [positive_sums], only)


FAST = [c for c in CASES if c.precision == "fast" and c.dtypes.startswith("float")]


@on_each_device("case", FAST, quick=lambda case: case.quick)
def test_nan_and_infinity_stay_in_their_windows_under_fast(device, case, only):
    _check(case, device, NON_FINITE, only)


POOLS = [c for c in CASES if c.pooling and "float" in c.dtypes.split()[0]]


@on_each_device("case", POOLS, quick=lambda case: case.quick)
def test_pooling(device, case, only):
    def non_finite(case):
        operands = case.operands(whole_numbers)
        for seed, array in enumerate(operands.values()):
            _sprinkle(array, [nan, inf, -inf, inf, nan, nan], seed)
        return operands, True

    def lowest(case):
        """Padding must not win even against these, and zeros of either sign tie."""
        operands = case.operands(whole_numbers)
        data = next(iter(operands.values()))
        data[...] = np.select([data > 2, data > 0], [0.0, -0.0], -inf)
        return operands, True

    def subnormal(case):
        operands = case.operands(whole_numbers)
        for array in operands.values():
            _scale(array, ml_dtypes.finfo(array.dtype).minexp - 3)
        return operands, "max" in case.function

    def hot(case):
        operands = case.operands(real_numbers)
        for array in operands.values():
            _sprinkle(array, [2.0 ** (ml_dtypes.finfo(array.dtype).maxexp - 8)] * 3)
        return operands, False

    _check(case, device, [non_finite, lowest, subnormal, hot], only)


def test_an_infinite_weight_over_zero_padding_gives_nan():
    result = gpuconv.conv1d([1.0, 2, 3], [inf, 1.0], padding="causal")
    np.testing.assert_array_equal(result, [nan, inf, inf])


def test_a_transposed_convolution_has_no_padding_for_an_infinite_weight_to_meet():
    result = gpuconv.conv_transpose1d([1.0, 2], [inf, 1.0], stride=3, output_padding=1)
    np.testing.assert_array_equal(result, [inf, 1, 0, inf, 2, 0])


REPEATED = select("dense", "conv_grad_weight-depthwise_planes", "avg_pool_grad-overlapping")


@on_each_device("case", REPEATED, quick=lambda case: case.quick)
def test_the_same_call_gives_the_same_bits(device, case):
    operands = case.operands(real_numbers)
    for algorithm in case.explain(operands, device=device).candidates:
        first, second = (case.run(operands, device=device, algorithm=algorithm) for _ in range(2))
        assert_same_bits(first, second)


PINNED = [c for c in CASES if c.precision == "reproducible" and c.out is None]


@on_each_device("case", PINNED)
def test_reproducible_bits_do_not_depend_on_layout_or_batch(device, case):
    operands = case.operands(real_numbers)
    expected = case.run(operands, device="cpu")
    for layout in ("last", "stored_last"):
        assert_same_bits(case.but(layout=layout).run(operands, device=device), expected)
    if case.function != "conv_grad_weight":
        last = {n: a if n in ("weight", "bias") else a[-1:] for n, a in operands.items()}
        alone = case.but(shape=(1, *case.shape[1:]), batch=())
        assert_same_bits(alone.run(last, device=device), [array[-1:] for array in expected])


def test_reproducible_bits_do_not_depend_on_the_chunk(device):
    case = BY_NAME["conv-dense_reproducible"]
    operands = case.operands(real_numbers)
    chunk = {**operands, "x": operands["x"][:, :, 3:9]}
    (part,) = case.but(shape=chunk["x"].shape).run(chunk, device=device)
    (whole,) = case.run(operands, device="cpu")
    assert_same_bits([part[:, :, 1:-1]], [whole[:, :, 4:8]])
