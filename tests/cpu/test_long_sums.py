"""Float32 sums of more than 8,192 terms: their accuracy, and their reproducible order."""

from functools import partial

import numpy as np
import pytest

import gpuconv
from gpuconv._core.summation import SUM_ROWS, reproducible_slices
from gpuconv._cpu.sums import LongSums
from tests.cpu.test_cpu import every_algorithm

RUN = 8192
tenths = partial(np.full, fill_value=0.1, dtype=np.float32)
ones = partial(np.ones, dtype=np.float32)
exactly = {"precision": "reproducible", "device": "cpu"}


def in_runs(terms):
    """The documented order, for one cell."""
    terms = np.ravel(terms)
    runs = [np.add.accumulate(terms[at : at + RUN])[-1] for at in range(0, len(terms), RUN)]
    return np.float32(sum(map(float, runs)))


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def test_each_cell_closes_its_own_runs():
    terms = noise(30_000, 3)
    absent = noise(3, 30_000).T < [0, 0.3, 0.8]
    expected = [in_runs(terms[~absent[:, cell], cell]) for cell in range(3)]
    stacked, scattered = (LongSums(np.empty(3, np.float32)) for _ in range(2))
    for some in np.split(np.arange(len(terms)), [1, 5000, 8192, 29_000]):
        stacked.add(np.where(absent[some], 0, terms[some]), absent[some])
        scattered.scatter(np.nonzero(~absent[some])[1], terms[some][~absent[some]])
    assert stacked.finish().tolist() == scattered.finish().tolist() == expected


def test_a_convolution_counts_its_padding():
    x, weight = noise(3, 7000), noise(1, 3, 6000)
    y = gpuconv.conv(x, weight, stride=1000, padding=2000, **exactly)
    padded = np.pad(x, [(0, 0), (2000, 2000)])
    assert y[0].tolist() == [in_runs(padded[:, o * 1000 :][:, :6000] * weight) for o in range(6)]


def test_an_input_gradient_counts_the_taps_that_land():
    y, weight = noise(3000, 5), noise(3000, 1, 4)
    x = gpuconv.conv_transpose(y, weight, **exactly)
    for cell, value in enumerate(x[0]):
        outputs = np.arange(max(0, cell - 3), min(5, cell + 1))
        assert value == in_runs(y[:, outputs] * weight[:, 0, cell - outputs])


def test_a_short_sum_under_a_long_window_is_one_run():
    """13,184 taps are tried for each cell, and at most 5,120 of them land."""
    rng = np.random.default_rng(0)
    y, weight = rng.standard_normal((64, 80), "f4"), rng.standard_normal((64, 1, 206), "f4")
    expected = np.zeros(285, "f4")
    for channel, output in np.ndindex(y.shape):
        expected[output : output + 206] += y[channel, output] * weight[channel, 0]
    options = {"precision": "reproducible", "device": "cpu"}
    for name in gpuconv.explain(gpuconv.conv_transpose, y, weight, **options).candidates:
        (found,) = gpuconv.conv_transpose(y, weight, **options, algorithm=name)
        assert found.tobytes() == expected.tobytes(), name


def test_each_slice_of_a_weight_gradient_has_runs(monkeypatch):
    monkeypatch.setattr("gpuconv._core.summation._SLICED_CELLS", 6)  # Or 2**31 products.
    y, x = noise(1, 50_001), noise(1, 50_002)
    call = (y, x, (1, 1, 2))
    count = reproducible_slices(gpuconv.explain(gpuconv.conv_grad_weight, *call).problem)
    assert 1 < count < SUM_ROWS
    for tap, value in enumerate(gpuconv.conv_grad_weight(*call, **exactly).ravel()):
        terms = y[0] * x[0, tap : tap + 50_001]
        assert value == in_runs([in_runs(terms[at::count]) for at in range(count)])


def test_an_average_counts_its_real_cells():
    x = noise(160, 160)
    y = gpuconv.avg_pool2d(x, 140, 40, 70, **exactly)
    for (row, column), value in np.ndenumerate(y):
        window = tuple(slice(max(0, at * 40 - 70), at * 40 + 70) for at in (row, column))
        assert value == in_runs(x[window]) / np.float32(140**2)


def test_pooling_gradients_count_their_windows():
    y, x = noise(9000), np.zeros(17_999, np.float32)
    x[8999] = 1
    assert gpuconv.max_pool_grad(y, x, (9000,), 1, **exactly)[8999] == in_runs(y)
    spread = gpuconv.avg_pool_grad(y, x.shape, (9000,), 1, **exactly)
    for cell in (100, 8191, 8500, 8999, 9500):
        assert spread[cell] == in_runs(y[max(0, cell - 8999) : cell + 1] / np.float32(9000))


def test_folded_padding_has_runs():
    y = noise(2, 20_003)
    options = {"padding": [(20_000, 0)], "padding_mode": "replicate", "groups": 2, **exactly}
    x = gpuconv.conv_grad_input(y, ones((2, 1, 1)), (2, 3), **options)
    assert x.tolist() == [[in_runs(row[:-2]), *row[-2:]] for row in y]


N = 600_000
LONG_SUMS = {
    "taps": (gpuconv.conv, tenths((1, N + 3)), ones((1, 1, N))),
    "channels": (gpuconv.conv, tenths((60_000, 4)), ones((4, 60_000, 1))),
    "transposed": (gpuconv.conv_transpose, tenths((60_000, 1)), ones((60_000, 2, 3))),
    "samples": (gpuconv.conv_grad_weight, tenths((N, 2, 1)), ones((N, 2, 2)), (2, 2, 2)),
    "column": (gpuconv.conv_grad_weight, tenths((1, N, 1)), ones((1, N + 2, 1)), (1, 1, 3, 1)),
}


@pytest.mark.parametrize("precision", ["full", "reproducible"])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_sum_of_one_sign_does_not_drift(name, precision):
    terms = 60_000 if name in ("channels", "transposed") else N
    for algorithm, y in every_algorithm(*LONG_SUMS[name], precision=precision):
        np.testing.assert_allclose(y, terms / 10, rtol=1e-4, err_msg=algorithm)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "window"),
    [((3, 700, 700), 700), ((70, 90, 90), 90), ((2, 100, 1100), (100, 1)), ((1, 60, 60), 60)],
)
def test_an_average_is_as_accurate_as_numpys_mean(shape, window, channels_last):
    x = tenths((*shape[1:], shape[0]) if channels_last else shape)
    for algorithm, y in every_algorithm(gpuconv.avg_pool2d, x, window, channels_last=channels_last):
        np.testing.assert_allclose(y, np.float32(0.1), rtol=5e-7, err_msg=algorithm)
