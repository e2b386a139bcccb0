"""Each tile of each GEMM core, named on a layer that leaves it ragged, and the kernels' corners."""

import re
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import gpuconv
from tests.api import test_extreme_values as extreme
from tests.simulator import replacing, simulated_gpu
from tests.support.case import Case, whole_numbers
from tests.support.checking import check_algorithms, check_case
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on, on_each_device
from tests.support.gemm_cases import CASES, GEMMS, NAMED, TILINGS, on_kernel, tiling

LAYER = Case("", "conv", (1, 72, 17, 18), (264, 72, 2, 2), {"padding": [(1, 0), (0, 0)]}, bias=True)
LAYERS = [
    LAYER.with_function(function).but(
        name=f"{dtype}-{precision}", dtypes=dtype, precision=precision, layout=layout
    )
    for function, (dtype, precision, layout) in product(
        ["conv", "conv_grad_weight"],
        [
            ("float16", "full", "last"),
            ("float32", "full", "first"),
            ("float32", "fast", "last"),
            ("float64", "full", "first"),
        ],
    )
]


def _tiles(case, device, halo):
    plan = case.explain(case.operands(whole_numbers), device=device, algorithm="tune")
    labels = (one.label for one in plan.choices if one.algorithm in GEMMS)
    return sorted(
        {re.search(r"\d+x\d+", label)[0] for label in labels if ("halo" in label) == halo}
    )


@on_each_device("case", LAYERS, numpy=False)
def test_every_tile(device, case, only):
    tiles = _tiles(case, device, halo=False)
    assert len(tiles) > 2
    for tile in tiles:
        assert check_case(case, device, only or GEMMS, pick=on_kernel(False, tile)) or only


@on_each_device("case", LAYERS[:4], numpy=False)
def test_halo_tiles(device, case, only):
    """The layers take turns."""
    for tile in _tiles(case, device, halo=True)[2 * LAYERS.index(case) :: 7]:
        assert check_case(case, device, only or GEMMS, pick=on_kernel(True, tile)) or only


@on_each_device("case", LAYERS[:1], quick=lambda case: True, numpy=False)
def test_the_usual_tiles_of_large_layers(device, case):
    assert check_case(case, device, ["mma", "wgmma"], pick=on_kernel(False, "128x128"))
    assert check_case(case, device, ["mma"], pick=on_kernel(True, "256x56"))
    assert check_case(case, device, ["wgmma"], pick=on_kernel(True, "128x128"))


@on_each_device("case", CASES, quick=lambda case: case.name in ("bundles", "thirds"), numpy=False)
def test_corners_of_the_halo(device, case):
    """Zeros that stand for no term meet the NaNs and infinities."""
    assert check_case(case, device, GEMMS, pick=on_kernel(True))
    trials = [(kind.__name__, *kind(case)) for kind in extreme.NON_FINITE]
    check_algorithms(case, device, trials, GEMMS, pick=on_kernel(True))


@on_each_device("label", TILINGS, quick=lambda label: label == "stack=3", numpy=False)
def test_tilings_that_small_layers_would_not_pick(device, label):
    case, pick = TILINGS[label], tiling(label)
    assert check_case(case, device, ["mma", "tf32x3"], pick=pick)
    trials = [(kind.__name__, *kind(case)) for kind in extreme.NON_FINITE]
    check_algorithms(case, device, trials, ["mma", "tf32x3"], pick=pick)


@on_each_device(
    "case",
    [NAMED[name] for name in ("conv-dense", "conv_transpose-decoder", "conv-dense_dilated")],
    numpy=False,
)
def test_extreme_values_tap_by_tap(device, case):
    kinds = (*extreme.NON_FINITE, extreme.barely_normal_data, extreme.large_whole_factors)
    trials = [(kind.__name__, *kind(case)) for kind in kinds]
    assert check_algorithms(case, device, trials, GEMMS, pick=on_kernel(False))


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("label", ["halo,256x32", "128x128,stages=2"])
def test_16_bit_factors_have_room_for_the_float32_sums_that_are_folded(device, label):
    options = {"padding": 1, "padding_mode": "reflect"}
    case = Case("", "conv_grad_input", (2, 32, 9, 7), (8, 32, 3, 3), options, "float16", "last")
    pick = on_kernel("halo" in label, "waves=0", *label.split(","))
    assert check_case(case, device, ["mma"], pick=pick)


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("halo", [True, False])
def test_the_largest_floats_stay_finite_in_tf32(device, halo):
    case = NAMED["conv-dense"].but(precision="fast")
    trials = [("largest data", *extreme.largest_data(case))]
    assert check_algorithms(case, device, trials, ["mma", "wgmma"], pick=on_kernel(halo))


@pytest.mark.slow
@pytest.mark.parametrize("function", ["conv", "conv_grad_weight"])
def test_16_bit_pixels_are_exact_with_no_repair(function):
    case = Case(
        "pixels", "conv", (1, 16, 6, 7), (16, 16, 3, 3), {}, "uint16 float32"
    ).with_function(function)
    operands = case.but(dtypes="float32").operands(whole_numbers)
    operands["x"] = np.random.default_rng(0).integers(2**16, size=case.shape, dtype="u2")
    no_repair = replacing(
        "gemm_sums.cuh", "return __syncthreads_or(found);", "return __syncthreads_or(false);"
    )
    with simulated_gpu(mutate=no_repair):
        (result,) = case.run(operands, device="cuda", algorithm="tf32x3")
    np.testing.assert_array_equal(result, case.run(operands, device="cpu")[0])


@on(SIMULATOR, GPU)
def test_a_marked_cell_changes_no_bit_outside_its_windows(device):
    x, weight = (
        np.random.default_rng(0).standard_normal(s, "f4") for s in [(1, 24, 11, 13), (40, 24, 3, 3)]
    )
    clean = gpuconv.conv2d(x, weight, device=device, algorithm="tf32x3")
    x[0, 5, 0, 0] = 2.0**70
    marked = gpuconv.conv2d(x, weight, device=device, algorithm="tf32x3")
    np.testing.assert_allclose(marked[0, :, 0, 0], x[0, 5, 0, 0] * weight[:, 5, 0, 0], rtol=1e-6)
    marked[0, :, 0, 0] = clean[0, :, 0, 0]
    np.testing.assert_array_equal(marked, clean)


@on(SIMULATOR, GPU)
def test_channels_last_data_that_is_not_aligned(device):
    from gpuconv._cuda import runtime

    cupy, rng = runtime.require().cupy, np.random.default_rng(0)
    x, weight = (rng.integers(-3, 4, s).astype("f2") for s in [(1, 6, 7, 17), (16, 16, 3, 3)])
    out = cupy.zeros((1, 4, 5, 17), "f2")
    arguments = cupy.asarray(x)[..., 1:], cupy.asarray(weight)
    gpuconv.conv2d(*arguments, channels_last=True, out=out[..., 1:], algorithm="mma")
    expected = gpuconv.conv2d(x[..., 1:], weight, channels_last=True, device="cpu")
    np.testing.assert_array_equal(out.get(), np.pad(expected, [(0, 0)] * 3 + [(1, 0)]))


@on("simulator:sm_75")
@pytest.mark.parametrize("algorithm", ["direct", "gemm"])
def test_bfloat16_ties_round_to_even_without_the_instruction(device, algorithm):
    """From 256 on, bfloat16 holds only even numbers."""
    x = np.array([[[256] * 4, [1, 3, 5, 7]]], ml_dtypes.bfloat16)
    weight = np.array([[[1], [1]], [[-1], [-1]]], ml_dtypes.bfloat16)
    y = gpuconv.conv1d(x, weight, device=device, algorithm=algorithm)
    assert y.astype(float).tolist() == [[[256, 260, 260, 264], [-256, -260, -260, -264]]]
