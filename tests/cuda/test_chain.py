"""The named filters' own kernels, against SciPy and the CPU."""

import re
from math import prod

import numpy as np
import pytest
import scipy.ndimage

from gpuconv import ndimage
from gpuconv._cuda import runtime
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime import compiler
from gpuconv.ndimage import _calls, _linear
from tests.simulator import replacing, simulated_gpu
from tests.support.chains import CASES, IMAGE, QUICK, Case, ball, check
from tests.support.devices import GPU, SIMULATOR, SLOW_GPU, SLOW_SIMULATOR, on, on_each_device


@on_each_device("name", CASES, quick=QUICK.__contains__, numpy=False)
def test_the_result_is_that_of_the_cpu_and_of_scipy(xp, name):
    case = CASES[name]
    x, result = check(case, xp)
    if case.holes or "precision" in case.options or case.dtype in ("f2", "u8"):
        return  # SciPy lacks these, or is wrong about them.
    widens = x.dtype.kind in "iu" and result.dtype.kind == "i"  # SciPy would wrap on the way.
    expected = case(x.astype(result.dtype) if widens else x, scipy.ndimage)
    if result.dtype.kind == "f":
        tolerance = 16 * np.finfo(result.dtype).eps * abs(expected).max()
    else:  # SciPy may fall short of a whole sum in each pass.
        tolerance = x.ndim * bool(re.search("gauss|uniform", case.function))
    np.testing.assert_allclose(result.astype(float), expected.astype(float), 0, tolerance)


def test_the_passes_are_fused():
    programs = {name: case.program(REFERENCE_CARDS["sm_90"]) for name, case in CASES.items()}
    launches = {name: len(each.launches) if each else 0 for name, each in programs.items()}
    assert launches == {name: case.launches for name, case in CASES.items()}


@on(SLOW_SIMULATOR, SLOW_GPU)
@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "nearest", "constant"])
def test_arrays_of_any_size(xp, mode):
    """Sizes below the window's, around a strip's and a block's, and with several segments."""
    options = {"mode": mode, "cval": 40_000, "origin": (1, -2, 2)}
    box = Case("uniform_filter", (), "u2", {"size": (3, 5, 6), **options})
    footprint = Case("maximum_filter", (), "u2", {"footprint": ball(2, 3), **options})
    sizes = (1, 1, 1), (2, 3, 2), (3, 1, 4), (15, 2, 3), (16, 5, 123), (17, 4, 513), (35, 70, 9)
    for shape in sizes:
        check(box, xp, shape)
        check(footprint, xp, shape)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_other_cards(arch):
    with simulated_gpu(arch) as gpu:
        for name in "gaussian_u16", "minimum_holes", "large_disk":
            check(CASES[name], gpu.cupy)


@pytest.mark.parametrize(
    ("dtype", "options", "sums"),
    [
        ("u2", {"sigma": 1.2, "mode": "constant", "cval": 65_535}, "u8"),
        ("i2", {"sigma": 1.2}, "i8"),
        ("u1", {"sigma": 1, "order": (0, 1), "output": np.int16}, "i8"),
        ("u2", {"sigma": 0.5, "mode": "constant", "cval": 0.5}, "f8"),
        ("i4", {"sigma": 0.5}, "f8"),
    ],
)
def test_integers_are_summed_in_fixed_point_where_float64_is_slow(dtype, options, sums):
    case, limits = Case("gaussian_filter", IMAGE, dtype, options), np.iinfo(dtype)
    x = case.data()
    x[:12, 200:], x[-12:, 200:] = limits.min, limits.max
    x[12:25, 200:] = np.arange(101)  # A ramp's sums are whole, as a flat region's are.
    with simulated_gpu("sm_120") as gpu:
        check(case, gpu.cupy, x=x)
    assert {each.kernel["Sum"] for each in gpu.launches} == {np.dtype(sums)}


@on(SIMULATOR, GPU)
def test_binary_fractions_of_bytes_are_exact_in_float32(xp):
    """Only `correlate1d` of a large host array comes here with such weights."""
    x, weights = CASES["opening"].data(), (0.25, 0.5, 0.25)
    options = "full", "propagate", 0, 1, weights, 1, "symmetric"
    result = _calls.run(_linear.weighted, xp.asarray(x), None, *options)
    np.testing.assert_array_equal(result.get(), scipy.ndimage.correlate1d(x, weights))


def test_whole_sums_of_decimal_weights_stay_whole_where_float64_is_slow():
    """Where neighbours differ by the whole range, fixed point errs by more than the slack."""
    mask, taps = np.random.default_rng(0).integers(0, 2, 3000), 100
    options = "full", "propagate", 0, 0, (1 / taps,) * taps, taps // 2, "symmetric"
    with simulated_gpu("sm_120") as gpu:
        x = gpu.cupy.asarray((mask * 65_500).astype(np.uint16))
        result = _calls.run(_linear.weighted, x, None, *options).get()
    counts = scipy.ndimage.correlate1d(mask, np.ones(taps))
    np.testing.assert_array_equal(result, counts * 655)


def _random_case(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    rank = pick(1, 2, 2, 3, 3, 4)
    shape = tuple(pick(1, 2, 3, 7, 18, 35 if rank > 2 else 290) for _ in range(rank))
    axes = tuple(rng.permutation(rank)[: rng.integers(1, min(rank, 3) + 1)].tolist())
    sizes = tuple(pick(1, 2, 3, 6, 11) for _ in axes)
    modes = "reflect", "mirror", "wrap", "nearest", "constant", "constant"
    each = {"mode": [pick(*modes) for _ in axes]}
    window = {"size": sizes, "origin": [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in sizes]}
    footprint = rng.random(sizes) < 0.7
    footprint.flat[0] = True
    sigmas = {"sigma": [n / 8 for n in sizes]}
    function, options = pick(
        ("gaussian_filter", sigmas | each),
        ("gaussian_laplace", sigmas | each | {"output": float}),
        ("uniform_filter", window | each),
        ("minimum_filter", window | each),
        ("grey_closing", window),
        ("morphological_gradient", window | {"output": float}),
        (
            "maximum_filter",
            {"footprint": footprint, "origin": window["origin"], "axes": sorted(axes)},
        ),
        ("black_tophat", {"footprint": footprint, "output": float}),
        ("grey_dilation", {"structure": rng.integers(0, 3, sizes) / 2, "output": np.float32}),
    )
    options = {"mode": pick(*modes), "cval": pick(0, 5, 99.5), "axes": axes, **options}
    return Case(function, shape, pick("u1", "u2", "i2", "i4", "f4", "f8"), options, 1, pick(*"CCF"))


@on(SLOW_SIMULATOR, pytest.param("simulator:sm_75", marks=pytest.mark.slow), SLOW_GPU)
@pytest.mark.parametrize("seed", range(4))
def test_random_filters(xp, seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        check(_random_case(rng), xp)


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("name", ["gaussian", "top_hat"])
def test_views_and_outputs_that_overlap(xp, name):
    case = CASES[name]
    x = case.data((2 * IMAGE[0], IMAGE[1]))
    expected = case(xp.asarray(x[::-2, ::-1].copy())).get()
    np.testing.assert_array_equal(case(xp.asarray(x)[::-2, ::-1]).get(), expected)
    both = xp.asarray(x[::-1, ::-1].copy())
    case(both[::2], output=both[3 : 3 + IMAGE[0]])
    np.testing.assert_array_equal(both[3 : 3 + IMAGE[0]].get(), expected)


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("culprit", [32_768, -32_769, np.inf, np.nan])
def test_one_cell_that_does_not_fit_raises_and_leaves_the_output(xp, culprit):
    x, out = np.zeros(IMAGE, np.float32), xp.zeros(IMAGE, np.int16)
    x[0, :2] = 32_767.9, -32_768.9
    assert ndimage.minimum_filter1d(xp.asarray(x), 2, 0, np.int16, "nearest").get().min() == -32_768
    x[-2:, -1] = culprit
    with pytest.raises(OverflowError, match="does not fit int16"):
        ndimage.minimum_filter1d(xp.asarray(x), 2, 0, out, "nearest")
    assert not out.get().any()


@on(SIMULATOR, GPU)
def test_a_box_keeps_the_level_of_extreme_floats(xp):
    levels = np.float32([3e38, np.inf, -np.inf, 1, 12_345, 2**-140])
    x = np.repeat(levels, 20)[:, None] * np.ones(50, np.float32)
    result = ndimage.uniform_filter(xp.asarray(x), 7).get()[10::20]
    np.testing.assert_allclose(result[0], levels[0], rtol=1e-6)
    np.testing.assert_array_equal(result[1:], x[10::20][1:])


@on(SIMULATOR, GPU)
def test_a_box_over_the_lowest_float_is_finite(xp):
    """Rasters mark their missing cells with it."""
    x = np.full(40, np.finfo(np.float32).min)
    result = ndimage.uniform_filter1d(xp.asarray(x), 7).get()
    np.testing.assert_allclose(result, x, rtol=1e-6)


@on(SIMULATOR, GPU)
@pytest.mark.parametrize("name", QUICK)
def test_a_result_that_must_fit_can_be_captured(xp, name):
    case = CASES[name]
    x, expected = check(case, xp)
    cells, stream = xp.zeros(x.shape, x.dtype), xp.cuda.Stream(non_blocking=True)
    xp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        result = case(cells)
        graph = stream.end_capture()
        cells.set(x)
        graph.launch()
        stream.synchronize()
    np.testing.assert_array_equal(result.get(), expected)


@pytest.mark.parametrize("mode", ["wrap", "mirror"])
def test_a_host_array_that_is_too_large_for_the_card(mode, monkeypatch):
    x = CASES["maximum"].data((61, 50, 70))
    options = {"size": (4, 3, 5), "mode": mode}
    expected = scipy.ndimage.grey_opening(x, **options)
    monkeypatch.setenv("GPUCONV_DEVICE", "cuda")
    with simulated_gpu(memory=x.nbytes) as gpu:
        ndimage.grey_opening(x, output=x, **options)
    np.testing.assert_array_equal(x, expected)
    assert len(gpu.launches) > 2 and {each.kernel.name for each in gpu.launches} == {"chain"}


def test_a_card_with_no_room_for_a_block_says_so(monkeypatch):
    monkeypatch.setenv("GPUCONV_DEVICE", "cuda")
    with simulated_gpu(memory=2048), pytest.raises(MemoryError, match="use the CPU"):
        CASES["gaussian"](CASES["gaussian"].data())


def test_a_host_array_travels_once(monkeypatch):
    case, trips = CASES["top_hat"], []
    monkeypatch.setenv("GPUCONV_DEVICE", "cuda")
    for name in "upload", "download":
        move = getattr(runtime.Runtime, name)
        counted = lambda *args, move=move: trips.append(move.__name__) or move(*args)  # noqa: E731
        monkeypatch.setattr(runtime.Runtime, name, counted)
    with simulated_gpu():
        result = case(case.data())
    np.testing.assert_array_equal(result, case(case.data(), scipy.ndimage))
    assert trips == ["upload", "download"]


@pytest.mark.parametrize("name", ["gaussian", "box", "top_hat"])
def test_sizes_share_their_kernels(name):
    case, sizes = CASES[name], (2, 3, 17, 100, 301, 1024, 40_000)
    shapes = np.random.default_rng(0).choice(sizes, (20, len(case.shape))).tolist()
    programs = [case.program(REFERENCE_CARDS["sm_90"], tuple(s)) for s in shapes if prod(s) < 2**30]
    assert len({launch.kernel for each in programs for launch in each.launches}) <= 6


def _check_compiles(case, card, shape=None):
    """chain.cu and footprint.cu build without a warning or a spill."""
    program = case.program(card, shape)
    for launch in program.launches if program else ():
        _, log = compiler.compile_kernel(launch.kernel)
        assert "warning" not in log and " 0 bytes stack frame, 0 bytes spill" in log, log


def test_arrays_beyond_32_bit_indices_compile():
    for name in "gaussian", "top_hat":
        _check_compiles(CASES[name], REFERENCE_CARDS["sm_90"], (50_001, 50_001))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_compile(name):
    """The cards take turns, but for the usual filters."""
    cards = list(REFERENCE_CARDS.values())
    for card in cards if name in QUICK else [cards[list(CASES).index(name) % len(cards)]]:
        _check_compiles(CASES[name], card)


@pytest.mark.slow
@pytest.mark.parametrize("arch", REFERENCE_CARDS)
@pytest.mark.parametrize(("dtype", "sigma"), [("f4", 17), ("u2", 15), ("f8", 8)])
def test_the_widest_windows_compile(arch, dtype, sigma):
    case = Case("gaussian_filter1d", (999, 1001), dtype, {"sigma": sigma, "axis": 0})
    assert case.program(REFERENCE_CARDS[arch])
    _check_compiles(case, REFERENCE_CARDS[arch])


WRONG = "cells are wrong"
FAULTS = {
    "slides_without_a_barrier": (
        "chain.cu",
        "__syncthreads();\n    if (slides)",
        "if (slides)",
        "gaussian",
        "race|unwritten",
    ),
    "overwrites_without_a_barrier": (
        "chain.cu",
        "CHANNELS]; });\n    __syncthreads();",
        "CHANNELS]; });",
        "gaussian",
        "race",
    ),
    "leaves_the_gaps": ("chain.cu", "clear_gaps();", ";", "maximum", "unwritten read"),
    "stores_a_plane_too_early": (
        "chain.cu",
        "finished < start)",
        "finished < start - 1)",
        "maximum",
        "out of bounds|race",
    ),
    "forgets_cval": ("chain.cu", "TAPS > 1 && p.line", "false && p.line", "gaussian_u16", WRONG),
    "forgets_the_slack": ("chain_strips.cuh", "how.least > 0", "false", "gaussian_i16", WRONG),
    "keeps_fractions": ("chain_strips.cuh", "trunc(sum)", "sum", "gaussian_u16", WRONG),
    "stores_past_the_last_row": (
        "chain_strips.cuh",
        "if (i < at.rows) result",
        "result",
        "gaussian",
        "out of bounds",
    ),
    "mirrors_one_row_off": (
        "chain_strips.cuh",
        "period - REPEAT",
        "period - 0",
        "gaussian",
        WRONG + "|out of",
    ),
    "shares_without_a_barrier": (
        "footprint.cu",
        "__syncthreads();  // Nobody",
        "// Nobody",
        "top_hat",
        "race",
    ),
    "grows_too_little": ("footprint.cu", "i + GROWTH]", "i + 1]", "top_hat", WRONG),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(fault):
    *change, name, symptom = fault
    with (
        simulated_gpu(mutate=replacing(*change)) as gpu,
        pytest.raises(AssertionError, match=symptom),
    ):
        check(CASES[name], gpu.cupy)
