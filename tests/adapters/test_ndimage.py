"""`gpuconv.ndimage` against SciPy itself, and each place where it departs."""

import inspect
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

import gpuconv
from gpuconv import ndimage
from tests.support.adapters import SEEDS, assert_same, from_gpu, seeded, to_gpu, whole_numbers
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on
from tests.support.filters import without_shortcuts

NAMES = ["convolve", "convolve1d", "correlate", "correlate1d"]
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
ALIASES = ["grid-mirror", "grid-constant", "grid-wrap"]
DTYPES = ["bool", "uint8", "int8", "uint16", "int32", "int64", "uint64", "f4", "f8", "c8", "c16"]
EFFORTS = [150, pytest.param(1500, marks=pytest.mark.slow)]


@pytest.fixture(params=["shortcuts", "general"])
def either_path(request):
    with without_shortcuts() if request.param == "general" else nullcontext():
        yield


@st.composite
def calls(draw):
    """A function's name, its two arrays and its options. Quarters keep every sum exact."""
    name, ndim = draw(st.sampled_from(NAMES)), draw(st.integers(1, 4))
    shape = draw(st.lists(st.integers(1, 6), min_size=ndim, max_size=ndim))
    x = whole_numbers(draw(SEEDS), shape, draw(st.sampled_from(DTYPES)))
    x = draw(st.sampled_from([x, np.asfortranarray(x), x[::-1]]))
    options = {"mode": draw(st.sampled_from(MODES + ALIASES))}
    options["cval"] = draw(st.sampled_from([0.0, 3, -1.5] + [2 - 1j] * (x.dtype.kind == "c")))
    if name.endswith("1d"):
        taps = [draw(st.integers(1, 15))]
        options["axis"] = draw(st.integers(-ndim, ndim - 1))
        options["origin"] = draw(st.integers(-(taps[0] // 2), (taps[0] - 1) // 2))
    else:
        axes = draw(st.lists(st.integers(0, ndim - 1), unique=True))
        axes = sorted(axes) if len(axes) == ndim else axes
        # SciPy reads beyond its array under "reflect" once a kernel is several times as long.
        lengths = {axis: draw(st.integers(1, min(5, 3 * shape[axis]))) for axis in axes}
        taps = [lengths[axis] for axis in sorted(axes)]
        options["origin"] = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in lengths.values()]
        options["axes"] = [axis - ndim * draw(st.booleans()) for axis in axes]
    weights = whole_numbers(draw(SEEDS), taps, draw(st.sampled_from(DTYPES)))
    if draw(st.booleans()):
        weights = weights / 4
    is_complex = "c" in (x.dtype.kind, weights.dtype.kind)
    outputs = ["c8", np.complex128] if is_complex else ["f4", float, np.dtype("i2"), "u1", bool]
    options["output"] = draw(st.sampled_from([None, *outputs]))
    return name, x, weights, options


@pytest.mark.parametrize("examples", EFFORTS)
def test_values_and_dtypes_are_scipys(examples, either_path):
    @seeded(examples)
    @given(calls())
    def check(call):
        name, x, weights, options = call
        ours, theirs = getattr(ndimage, name), getattr(scipy.ndimage, name)
        expected = theirs(x, weights, **options)
        if expected.dtype.kind in "biu":
            exact = np.trunc(theirs(x, weights, **{**options, "output": float}))
            if expected.dtype == bool:
                expected = exact != 0
            elif not np.array_equal(expected, exact):
                with pytest.raises(OverflowError, match="output=float"):
                    ours(x, weights, **options)
                return
        assert_same(ours(x, weights, **options), expected)

    check()


@seeded(80)
@given(calls(), SEEDS, st.sampled_from([0, np.nan, np.inf]))
def test_nan_and_inf_reach_the_cells_that_they_reach_in_scipy(either_path, call, seed, cval):
    name, x, weights, options = call
    x, rng = x.astype(np.result_type(x, np.float32)), np.random.default_rng(seed)
    x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    if name.endswith("1d") or weights.dtype.kind == "c":
        # SciPy's symmetric lines add two cells before they multiply, and so can cancel an Inf.
        x[np.isinf(x)], cval = np.nan, np.nan
    options |= {"output": None, "cval": cval}
    with np.errstate(invalid="ignore"):
        expected = getattr(scipy.ndimage, name)(x, weights, **options)
    assert_same(getattr(ndimage, name)(x, weights, **options), expected)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys(name):
    def summary(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    ours, theirs = summary(ndimage), summary(scipy.ndimage)
    added = ["precision", "nan_policy"]
    if theirs[-1][0] == "kwargs":  # We name what SciPy passes on.
        theirs, added = theirs[:-1], [*added, "truncate", "radius"]
    assert ours[: len(theirs)] == theirs
    for extra, kind, _ in ours[len(theirs) :]:
        assert extra in added and kind == inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-13), ("u1", 0)])
@pytest.mark.parametrize("mode", MODES)
def test_a_real_image_agrees_to_rounding(mode, dtype, tolerance):
    rng = np.random.default_rng(0)
    image, kernel = rng.uniform(0, 255, (150, 210)).astype(dtype), rng.random((7, 6)) / 42
    expected = scipy.ndimage.convolve(image, kernel, mode=mode)
    actual = ndimage.convolve(image, kernel, mode=mode)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, strict=True)


def test_a_wider_output_widens_the_sums():
    x = np.float32([2**24, 1, -(2**24)])
    assert ndimage.correlate(x, [1, 1, 1], output=float)[1] == 1


@pytest.mark.parametrize(
    ("x", "weights", "options"),
    [
        (np.ones((0, 3)), np.ones((2, 2)), {}),
        (np.array(3.0), np.array(2.0), {}),
        (np.arange(6, dtype=">f4"), [1, 2], {}),
        (np.arange(6.0).reshape(2, 3), [1, 2], {"axes": 0}),
        (np.arange(2.0**8).reshape((2,) * 8), [[1, 2], [3, 4]], {"axes": (0, 6)}),
        (np.arange(6.0), np.longdouble([1, 2]), {}),
        (np.arange(6.0), [1, 2], {"mode": "constant", "cval": np.float32(2)}),
    ],
)
def test_unusual_operands(x, weights, options):
    assert_same(
        ndimage.convolve(x, weights, **options), scipy.ndimage.convolve(x, weights, **options)
    )


@pytest.mark.parametrize("weights", [[[1, 2], [3, 4]], [[0, 1], [2, 0]]])
def test_output_may_be_the_input(weights):
    x = np.arange(20.0).reshape(4, 5)
    x[1, 1] = np.nan
    expected = scipy.ndimage.correlate(x, weights)
    assert ndimage.correlate(x, weights, output=x) is x
    assert_same(x, expected)


def test_a_real_dtype_for_a_complex_result_is_promoted_with_a_warning():
    with pytest.warns(UserWarning, match="promoting") as caught:
        assert_same(ndimage.convolve([1.0], [1j], output=np.float32), np.complex64([1j]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[
            (name, changes)
            for name in ("convolve", "correlate1d")
            for changes in (
                {"mode": "symmetric"},
                {"mode": ["wrap"]},
                {"origin": 2},
                {"origin": -2},
                {"origin": 0.0},
                {"weights": []},
                {"weights": [[1.0]]},
                {"output": np.empty(5)},
                {"output": complex},
                {"output": "nonsense"},
                {"output": np.broadcast_to(0.0, 4)},
                {"output": "f8", "weights": [1j]},
                {"output": np.empty(4), "weights": [1j]},
                {"cval": 1j},
                {"cval": 1j, "weights": [1j]},
                {"cval": "a"},
                {"cval": None},
                {"input": np.ones(4, object)},
            )
        ],
        ("correlate", {"origin": [0, 0]}),
        ("correlate", {"axes": (1,)}),
        ("correlate", {"axes": (0, 0)}),
        ("correlate", {"axes": (0.0,)}),
        ("correlate", {"axes": object()}),
        ("convolve1d", {"axis": 1}),
    ],
)
def test_errors_have_scipys_types(name, changes):
    arguments = {"input": np.ones(4), "weights": [1.0, 2, 3], **changes}
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        getattr(scipy.ndimage, name)(**arguments)
    with pytest.raises(expected.type):
        getattr(ndimage, name)(**arguments)


@pytest.mark.parametrize(("shape", "route"), [((30, 40), "stencil"), ((90, 100), "chain")])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("weights", [[0.25, 0.5], [1, 0, 3], [0.5, 0, 1, -0.25, 2], [2]])
def test_short_kernels_take_shortcuts_to_the_same_result(shape, route, dtype, weights):
    x = whole_numbers(0, shape, dtype)
    if x.dtype.kind == "f":
        x[3, 4], x[20, 21] = np.nan, -np.inf
    assert gpuconv.explain(ndimage.convolve1d, x, weights).algorithm == route
    for axis, mode in enumerate(["mirror", "constant"]):
        options = {"axis": axis, "mode": mode, "cval": 2, "origin": -(len(weights) // 2)}
        output = "i2" if dtype == "u1" else None
        expected = scipy.ndimage.convolve1d(x, weights, **options, output=output)
        out = np.empty_like(expected)
        assert ndimage.convolve1d(x, weights, **options, output=out) is out
        assert_same(out, expected)


# ---- Departures from SciPy.


@pytest.mark.parametrize(
    ("x", "weights", "dtype"),
    [
        (np.uint8([200, 100]), [1, 1], None),
        (np.uint8([1, 0]), [-1, 1], None),
        (np.uint8([255]), [1.004], None),
        (np.int64([2**62, 2**62]), [1, 1], None),
        (np.int64([2**62]), [4], None),
        (np.uint64([2**63]), [2], None),
        (np.uint64([2**63]), [1], "i8"),
        (np.int64([2**62]), [-1], "u8"),
        (np.float64([np.nan]), [1], "i4"),
        (np.float64([2.0**63]), [1], "i8"),
    ],
)
def test_an_integer_result_never_wraps(x, weights, dtype, either_path):
    out = np.full(x.shape, 7, dtype or x.dtype)
    with pytest.raises(OverflowError, match=f"does not fit {out.dtype}; pass output=float"):
        ndimage.correlate(x, weights, output=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("x", "weights", "expected"),
    [
        (np.int64([2**60 + 1]), [1], [2**60 + 1]),
        (np.int64([2**63 - 1, 2**63 - 2]), [5, -5], [0, 5]),
        (np.int64([-(2**62)]), [2], [-(2**63)]),
        (np.uint64([2**63 - 1]), [1, 1], [2**64 - 2]),
        (np.uint16([65535, 65534]), [-1001, 1001, 1], [65534, 64533]),
    ],
)
def test_whole_numbers_are_exact_to_the_ends_of_their_dtype(x, weights, expected, either_path):
    assert_same(ndimage.correlate(x, weights), np.array(expected, x.dtype))


@pytest.mark.parametrize("levels", [np.arange(256, dtype="u1"), np.arange(-128, 128, dtype="i1")])
def test_averaging_a_flat_image_does_not_darken_it(levels, either_path):
    flat, box = np.tile(levels[:, None, None], (3, 3)), np.full((3, 3), 1 / 9)
    assert_same(ndimage.convolve(flat, box, axes=(1, 2)), flat)


def test_tiny_and_nan_weights_count(either_path):
    assert_same(ndimage.correlate([1.0, 2], [1e-17]), np.array([1e-17, 2e-17]))
    assert np.isnan(ndimage.correlate([1.0, 2], [np.nan, 1, 0])).all()


def test_a_long_kernel_is_reflected_as_often_as_it_takes():
    x, weights = np.array([1.0, 10]), np.arange(41.0)
    expected = np.correlate(np.pad(x, 20, "symmetric"), weights)
    assert_same(ndimage.correlate(x, weights), expected)


def test_origins_follow_the_order_of_axes():
    x, weights = whole_numbers(0, (4, 5), "f8"), whole_numbers(1, (3, 3), "f8")
    actual = ndimage.correlate(x, weights, origin=(1, 0), axes=(1, 0))
    assert_same(actual, scipy.ndimage.correlate(x, weights, origin=(0, 1)))


def test_a_bool_result_does_not_wrap_at_256():
    assert ndimage.correlate([True], np.ones(256)).all()


def test_float16_and_a_negative_axis_work():
    x = np.float16([[1, 2, 3]])
    assert_same(ndimage.correlate(x, [1, 1], axes=-1), np.float16([[2, 3, 5]]))


def test_a_mask_is_not_ignored():
    with pytest.raises(TypeError, match="masked"):
        ndimage.convolve(np.ma.masked_equal([1.0, 2], 2), [1])


# ---- CuPy arrays.

_HOLES = np.float32([[1, 2, np.nan], [4, -np.inf, 6], [7, 8, 9]])
_GPU_CALLS = {
    "float32": (whole_numbers(0, (5, 6), "f4"), [[1.0, 2], [3, 4]], {}),
    "truncated": (whole_numbers(1, (5, 6), "i2"), [[0.25, 1.5]], {"mode": "constant", "cval": 2}),
    "whole": (whole_numbers(2, (5, 6), "u1"), [[1, 2], [3, 4]], {"mode": "wrap"}),
    "complex": (whole_numbers(3, (5, 6), "c8"), [1j, 2], {"axes": 0, "origin": -1}),
    "holes": (_HOLES, [[0.0, 1], [-1, 0]], {"mode": "constant", "cval": np.nan}),
}


def _check_on_gpu(case):
    x, weights, options = _GPU_CALLS[case]
    expected = scipy.ndimage.convolve(x, weights, **options)
    for kernel in (weights, to_gpu(weights)):
        assert_same(from_gpu(ndimage.convolve(to_gpu(x), kernel, **options)), expected)


@on(SIMULATOR, GPU)
def test_cupy_arrays(device):
    _check_on_gpu("float32")
    with pytest.raises(TypeError, match="both"):
        ndimage.convolve(to_gpu([1.0]), [1], output=np.empty(1))


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("case", _GPU_CALLS)
def test_cupy_arrays_on_each_path(device, case):
    _check_on_gpu(case)


@on(SLOW_SIMULATOR, GPU)
def test_cupy_integers_never_wrap(device):
    for x in (np.uint8([200, 100]), np.int64([2**62, 2**62])):
        with pytest.raises(OverflowError, match="output=float"):
            ndimage.correlate(to_gpu(x), [1, 1])
