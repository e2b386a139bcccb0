"""A result is rounded once, from its sum to the dtype of `out`, whatever the caller's settings."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuconv
from tests.support.case import Case, dtype_named, on_host
from tests.support.checking import check_case
from tests.support.devices import NUMPY, SLOW_GPU, SLOW_SIMULATOR, on, on_each_device

BFLOAT16 = dtype_named("bfloat16")
LAYER = Case(
    "half", "conv", (2, 16, 9, 9), (16, 16, 3, 3), {"padding": 1}, "float16", out="float32"
)
POOL = Case("half", "avg_pool", (1, 2, 12, 13), (3, 3), {"stride": 1}, "bfloat16", out="float64")
CASES = [
    LAYER,
    LAYER.but(name="fast", precision="fast", out="bfloat16"),
    LAYER.with_function("conv_grad_input").but(options={"padding": 1, "padding_mode": "reflect"}),
    LAYER.with_function("conv_grad_weight").but(out="int32"),
    POOL,
    POOL.with_function("avg_pool_grad"),
    POOL.with_function("max_pool_grad"),
]


@on_each_device("case", CASES)
def test_every_algorithm_rounds_once(device, case):
    assert check_case(case, device)


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize(
    ("x", "dtype", "out", "expected"),
    [
        ([60000, 60000], "float16", "float32", 120000),
        ([2048, 1], "float16", "int32", 2049),
        ([256, 1], "bfloat16", "float16", 257),
        # Each of these is just above a tie, and would land on it on the way through another dtype.
        ([2.5, 2**-12], "float16", "uint8", 3),
        ([1 + 2**-8, 2**-12], "float16", "bfloat16", 1 + 2**-7),
        ([1 + 2**-11, 2**-40], "float64", "float16", 1 + 2**-10),
        ([1 + 2**-8, 2**-40], "float64", "bfloat16", 1 + 2**-7),
        ([-1 - 3 * 2**-8, 2**-40], "float64", "bfloat16", -1 - 2**-7),
        ([2**30 + 2**22, 1], "int64", "bfloat16", 2**30 + 2**23),
        ([-(2**60) - 2**52, -1], "int64", "bfloat16", -(2**60) - 2**53),
        ([2**60 + 2**36, 1], "int64", "float32", 2**60 + 2**37),
        ([1e300, 0], "float64", "bfloat16", np.inf),
    ],
)
def test_a_sum_goes_straight_to_out(device, xp, x, dtype, out, expected):
    x, ones = (xp.asarray(np.array(cells, dtype_named(dtype))) for cells in (x, [1, 1]))
    result = gpuconv.conv1d(x, ones, out=xp.empty(1, dtype_named(out)), algorithm="direct")
    assert on_host(result).astype(np.float64).tolist() == [expected]


HOLDERS = {
    "fortran": lambda xp, shape: xp.ones(shape[::-1], np.float32).T,
    "reversed": lambda xp, shape: xp.ones(shape, np.float32)[(slice(None, None, -1),) * len(shape)],
    "cropped": lambda xp, shape: xp.ones([n + 1 for n in shape], np.float32)[
        tuple(map(slice, shape))
    ],
}
WRITERS = [
    Case("views", function, (6, 4, 5), window, options, batch=(2, 3), layout=layout)
    for function, window, options in [
        ("conv_grad_input", (6, 2, 3), {"groups": 2}),
        ("conv_grad_weight", (6, 2, 3), {"groups": 2}),
        ("max_pool", (2,), {"nan_policy": "omit"}),
        ("adaptive_avg_pool", (3,), {}),
    ]
    for layout in ("first", "last")
]


@on(NUMPY, SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("case", WRITERS, ids=str)
def test_an_out_whose_axes_do_not_merge_is_written(device, xp, case):
    for holder in HOLDERS.values():
        hold_out = lambda out, holder=holder: holder(xp, out.shape)  # noqa: E731
        assert check_case(case.but(out="float32"), device, ["direct"], hold_out=hold_out)


def test_the_caller_s_errstate_does_not_reach_inside():
    cells = np.float32([1e-38, 3e38, 3e38, np.inf, -np.inf, np.nan, 1e-45, 0] * 5)
    x, weight = np.tile(cells, (2, 9, 1)), np.float32([[1e-30, 1e30, 0], [1, 2, 0.3], [1, 1, 1]])
    outs = [np.empty((2, 7, 38), dtype) for dtype in (np.float16, BFLOAT16, np.uint8, np.complex64)]
    calls = [
        *((gpuconv.conv2d, (x, weight), {"out": out, "precision": "fast"}) for out in outs),
        (gpuconv.conv2d, (x + 0j, weight * 1j), {}),
        (gpuconv.conv2d, (x, weight), {"nan_policy": "omit", "precision": "fast"}),
        (gpuconv.conv_grad_input2d, (x, weight, x.shape, 1, 1), {"padding_mode": "reflect"}),
        (gpuconv.conv_grad_weight2d, (x, x, (3, 3), 1, 1), {}),
        (gpuconv.avg_pool2d, (x, 3), {"nan_policy": "omit"}),
        (gpuconv.avg_pool_grad2d, (x, x.shape, 3, 1, 1), {}),
        (gpuconv.max_pool_grad2d, (x, x, 3, 1, 1), {}),
        (gpuconv.adaptive_avg_pool2d, (x, 7), {}),
    ]
    for function, arguments, options in calls:
        options["device"] = "cpu"
        for name in gpuconv.explain(function, *arguments, **options).candidates:
            gpuconv._api.dispatch.forget()
            with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
                strict = function(*arguments, algorithm=name, **options).astype(np.complex128)
                assert np.geterr()["under"] == "raise"
            lenient = function(*arguments, algorithm=name, **options)
            assert_array_equal(strict, lenient.astype(np.complex128))
