"""The named `ndimage` filters on CuPy arrays, and on host arrays that are sent to a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuconv
from gpuconv import ndimage
from gpuconv._core.chain.arithmetic import cells_of, typed_filter
from gpuconv._core.dtypes import DoesNotFit
from gpuconv.ndimage import _cupy
from gpuconv.ndimage._probe import described
from tests.api.test_real_machines import Foreign
from tests.simulator import simulated_gpu
from tests.support.adapters import assert_same, from_gpu, to_gpu
from tests.support.devices import GPU, SIMULATOR, SLOW_SIMULATOR, on, using
from tests.support.filters import LINEAR, MORPHOLOGY, ball, calls, for_all, noise

_HOLES = np.where(noise((9, 11), "?", 1), noise((9, 11), "f4"), np.float32("nan"))
_CALLS = {
    "float32": ("gaussian_filter", noise((9, 11), "f4"), {"sigma": 1}),
    "truncated": ("gaussian_filter", noise((9, 11), "u2"), {"sigma": 1, "mode": "constant"}),
    "complex": ("gaussian_gradient_magnitude", noise((9, 11), "c8"), {"sigma": 1}),
    "omit": ("gaussian_filter", _HOLES, {"sigma": 1, "nan_policy": "omit"}),
    "top-hat": ("white_tophat", noise((9, 11), "u2"), {"footprint": ball(2)}),
    "beyond float64": ("uniform_filter", noise((9, 11), "i8") + 2**62, {}),
    "given weights": ("convolve", _HOLES, {"weights": ball(1), "nan_policy": "omit"}),
}


@on(SLOW_SIMULATOR, GPU)
@pytest.mark.parametrize("case", _CALLS)
def test_cupy_arrays_give_the_cpus_result(device, case):
    name, x, options = _CALLS[case]
    expected = getattr(ndimage, name)(x, **options)
    actual = from_gpu(getattr(ndimage, name)(to_gpu(x), **options))
    if x.dtype.kind in "iu":
        assert_same(actual, expected)
    else:
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("place", [SIMULATOR, GPU])
def test_a_pass_at_a_time_gives_the_reproducible_bits(place):
    """The path for whatever the fused kernels refuse."""

    def compare(call):
        x = call.x.astype(call.x.dtype.newbyteorder("="))
        function, options = (
            getattr(ndimage, call.name),
            call.options | {"precision": "reproducible"},
        )
        typed = typed_filter(described(function, x.shape, x.dtype, **options), cells_of(x.dtype))
        cells = to_gpu(x)
        try:
            expected = function(x, **options)
        except OverflowError:
            with pytest.raises(DoesNotFit):
                _cupy.run(typed, cells, cells)
            expected = x
        else:
            _cupy.run(typed, cells, cells)
        assert_same(from_gpu(cells), expected)

    @for_all(60, calls(LINEAR + MORPHOLOGY, ["u1", "i2", "f4", "f8"], longest=6))
    def check(call):
        # Hypothesis loads every lazy module, which the real `cupyx` does not survive simulated.
        with using(place):
            compare(call)


@on(SLOW_SIMULATOR, GPU)
def test_a_cupy_output_may_be_the_input_and_survives_an_overflow(device):
    x = noise((9, 11), "u2")
    cells, footprint = to_gpu(x), to_gpu(ball(2))
    with pytest.raises(OverflowError, match="output=float"):
        ndimage.sobel(cells, output=cells)
    assert ndimage.white_tophat(cells, footprint=footprint, output=cells) is cells
    assert_same(from_gpu(cells), ndimage.white_tophat(x, footprint=ball(2)))
    with pytest.raises(TypeError, match="both"):
        ndimage.sobel(cells, output=np.empty(x.shape))


def test_the_environment_chooses_the_device(monkeypatch):
    x = noise((9, 11), "u2")
    expected = ndimage.grey_opening(x, footprint=ball(2))
    with simulated_gpu() as gpu:
        assert gpuconv.explain(ndimage.white_tophat, x, 3).device == "cpu"
        monkeypatch.setenv("GPUCONV_DEVICE", "cuda")
        plan = gpuconv.explain(ndimage.minimum_filter, x, 3)
        assert (plan.device, plan.configuration) == ("cuda", "chain:in one sweep")
        assert not gpu.launches
        assert_same(ndimage.grey_opening(x, footprint=ball(2)), expected)
        assert (gpu.uploads, gpu.downloads) == (1, 1)

        monkeypatch.setenv("GPUCONV_DEVICE", "cpu")
        launches = len(gpu.launches)
        assert_same(from_gpu(ndimage.grey_opening(to_gpu(x), footprint=ball(2))), expected)
        assert len(gpu.launches) == launches


@pytest.mark.parametrize("function", [ndimage.maximum_filter1d, ndimage.correlate1d])
def test_another_librarys_arrays_are_done_with_when_the_call_returns(function):
    window = 1 if function is ndimage.maximum_filter1d else [1.0]
    with simulated_gpu() as gpu:
        x, out = gpu.cupy.ones(8, "f4"), gpu.cupy.zeros(8, "f4")
        function(x, window, output=out)
        assert gpu.unfinished, "CuPy's own arrays need no wait"
        function(Foreign(x), window, output=out)
        assert not gpu.unfinished and out.tolist() == [1] * 8
