"""The corners of ``wgrad.cu``, and faults planted in it."""

import numpy as np
import pytest

import gpuconv
from gpuconv._cuda import runtime, selfcheck
from tests.api import test_extreme_values as extreme
from tests.cuda.test_gemm_faults import RACE
from tests.cuda.test_planted_faults import WRONG, Planted
from tests.simulator import replacing, simulated_gpu
from tests.support.case import Case, real_numbers, whole_numbers
from tests.support.checking import check_algorithms, check_case
from tests.support.devices import GPU, SLOW_SIMULATOR, on, on_each_device
from tests.support.gemm_cases import on_kernel

CORES = ["mma", "tf32x3"]


def _case(name, shape, window, dtypes="float16", layout="first", precision="full", **options):
    return Case(name, "conv_grad_weight", shape, window, options, dtypes, layout, precision)


# fmt: off
CASES = {case.name: case for case in [
    # Boxes cross the ends of lines, the last is partly beyond them, and channels are ragged.
    _case("odd", (3, 21, 11, 13), (19, 21, 3, 3), padding=1),
    _case("last", (3, 24, 11, 13), (40, 24, 3, 3), "bfloat16", "last", padding=1),
    _case("last_odd", (2, 13, 9, 10), (18, 13, 2, 3), layout="last", padding=2,
          padding_mode="reflect"),
    _case("split", (3, 12, 11, 13), (20, 12, 3, 3), "float32", padding=1),
    _case("split_last", (2, 16, 9, 10), (16, 16, 3, 3), "uint8 float32", "last", stride=2),
    _case("tf32", (2, 10, 12, 9), (16, 5, 3, 2), "float32", precision="fast", groups=2),
    # Phases, and taps so far apart that each has its own.
    _case("strided", (2, 8, 23, 29), (16, 8, 5, 4), stride=(2, 3), padding=[(3, 0), (-1, 2)]),
    _case("dilated", (2, 8, 30, 75), (16, 8, 3, 2), dilation=(2, 60), stride=(1, 2)),
    # Blocks share out the taps, unevenly.
    _case("many_taps", (1, 8, 14, 15), (16, 8, 9, 11), padding=4, padding_mode="circular"),
    _case("volume", (2, 8, 4, 5, 7), (16, 8, 2, 3, 3), padding=1, stride=(2, 1, 1)),
    _case("signal", (3, 16, 301), (16, 16, 5), padding="causal"),
    _case("short_lines", (37, 8, 5, 3), (16, 8, 3, 3), padding=(1, 0)),
    # A block sums several boxes.
    _case("many_boxes", (4, 64, 40, 50), (64, 4, 2, 2), groups=16),
]}
# fmt: on


def infinite_corner(case):
    """The zeros that stand for no term lie beside these cells, and must not meet them."""
    operands = case.operands(whole_numbers)
    operands["grad_output"] = abs(operands["grad_output"]) + 1
    operands["x"][(..., *[-1] * (len(case.shape) - 2))] = np.inf
    return operands, True


@on_each_device("case", CASES.values(), quick=lambda case: case.name == "odd", numpy=False)
def test_corners(device, case):
    assert check_case(case, device, CORES, pick=on_kernel(True))
    if "uint8" not in case.dtypes:
        kinds = *extreme.NON_FINITE, infinite_corner
        trials = [(kind.__name__, *kind(case)) for kind in kinds]
        check_algorithms(case, device, trials, CORES, pick=on_kernel(True))


@on(SLOW_SIMULATOR, GPU)
def test_cells_that_tf32_parts_cannot_hold(device):
    kinds = extreme.barely_normal_data, extreme.large_whole_factors, extreme.largest_data
    trials = [(kind.__name__, *kind(CASES["split"])) for kind in kinds]
    assert check_algorithms(CASES["split"], device, trials, ["tf32x3"], pick=on_kernel(True))


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("name", ["odd", "last"])
def test_every_tiling_that_is_timed(device, name):
    def every(explain, _):
        return [one.name for one in explain(algorithm="tune").choices if "halo" in one.label]

    assert len(check_case(CASES[name], device, CORES, pick=every)) > 2


@on(SLOW_SIMULATOR, GPU)
def test_channels_last_arrays_that_are_not_aligned(device):
    cupy, rng = runtime.require().cupy, np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, (2, n, n + 1, 17)).astype("f2") for n in (5, 7)]
    options = {"weight_shape": (16, 16, 3, 3), "channels_last": True}
    found = gpuconv.conv_grad_weight(
        *(cupy.asarray(array)[..., 1:] for array in arrays), algorithm="mma", **options
    )
    expected = gpuconv.conv_grad_weight(*(a[..., 1:] for a in arrays), device="cpu", **options)
    np.testing.assert_array_equal(found.get(), expected)


# fmt: off
FAULTS = {
    "restages_without_a_barrier": Planted(
        "wgrad.cu", "__syncthreads();  // The offsets", "// The offsets", "odd", "mma", RACE),
    "multiplies_without_a_barrier": Planted(
        "wgrad.cu", "__syncthreads();  // The box", "// The box", "odd", "mma", RACE),
    "does_not_wait_for_its_copies": Planted(
        "wgrad.cu", "await_stages<0>();", "", "last", "mma", "missing wait"),
    "skips_the_repair": Planted(
        "wgrad.cu", "!block_has_nan(sums)", "true", "split", "tf32x3", WRONG,
        extreme.large_whole_factors),
    "stores_a_tap_that_is_not_there": Planted(
        "wgrad.cu", "tap[X] < p.axes[X].taps", "true", "many_taps", "mma",
        f"{WRONG}|out of bounds|race"),
    "takes_a_real_cell_for_no_term": Planted(
        "wgrad_geometry.cuh", "real_place(x) : real_places()", "real_place(x) : real_places() - 2",
        "odd", "mma", WRONG, infinite_corner),
    "forgets_the_reach_of_a_line": Planted(
        "wgrad_geometry.cuh", "divide(start + x) * X_REACH", "divide(x) * X_REACH",
        "odd", "mma", WRONG),
    "keeps_rows_of_another_phase": Planted(
        "wgrad_core.cuh", "Y_TAPS.shift == 1 ? Y_TAPS.phases", "Y_TAPS.shift == 1 ? 1",
        "strided", "mma", WRONG),
    "reads_beyond_the_last_channel": Planted(
        "wgrad_loader.cuh", "first + i + 1 >= array.channels", "first + i >= array.channels",
        "odd", "mma", "out of bounds"),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_case_catches(name, monkeypatch):
    monkeypatch.setattr(selfcheck, "verdict", lambda *_, **__: True)
    fault = FAULTS[name]
    case = CASES[fault.case]
    values = fault.values(case) if fault.values else (case.operands(real_numbers), False)
    with (
        simulated_gpu(mutate=replacing(fault.file, fault.old, fault.new)),
        pytest.raises(AssertionError, match=fault.symptom),
    ):
        trials = [("planted", *values)]
        check_algorithms(case, "cuda", trials, [fault.algorithm], pick=on_kernel(True))


@pytest.mark.slow
def test_the_first_use_finds_lanes_that_are_not_as_the_kernel_believes():
    case = CASES["odd"]
    swapped = replacing("wgrad_core.cuh", "lane / 8 % COUNT", "lane / 16 % COUNT")
    with (
        simulated_gpu(mutate=swapped),
        pytest.warns(RuntimeWarning, match="does not match"),
        pytest.raises(ValueError, match="algorithm='mma' cannot run"),
    ):
        case.run(case.operands(whole_numbers), device="cuda", algorithm="mma")


@pytest.mark.slow
def test_the_first_use_on_channels_last_arrays_tries_the_background_copies():
    case = CASES["last"]
    shifted = replacing("wgrad_loader.cuh", "offset + channel), real)", "offset), real)")
    with (
        simulated_gpu(mutate=shifted),
        pytest.warns(RuntimeWarning, match="does not match"),
        pytest.raises(ValueError, match="algorithm='mma' cannot run"),
    ):
        case.run(case.operands(whole_numbers), device="cuda", algorithm="mma")


@on(SLOW_SIMULATOR, GPU)
def test_a_stride_far_beyond_the_array(device):
    case = _case("far", (2, 16, 5, 5, 5), (16, 16, 2, 2, 2), stride=2**20)
    assert check_case(case, device)
