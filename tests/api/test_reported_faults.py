"""Small inputs that show a kind of fault that another library shipped, each with its report.

Each is run as it is, and again inside problems that are large enough for the tuned algorithms.
"""

from math import nan
from typing import Any, NamedTuple

import numpy as np
import pytest

from tests.support import reference
from tests.support.case import Case, whole_numbers
from tests.support.checking import check_algorithms
from tests.support.devices import on_each_device
from tests.support.matrix import select


class Fault(NamedTuple):
    name: str
    report: str
    case: Case
    operands: dict
    expected: Any
    """The results, or the error."""

    def __str__(self):
        return self.name


FAULTS = []


def _planes(values, dtype=np.float32):
    """One sample. Channels and filters that are left out are 1."""
    array = np.asarray(values, getattr(values, "dtype", dtype))
    return array.reshape((1,) * (3 - array.ndim) + array.shape)


def fault(name, report, function, expected, *, window=None, shape=None, **arguments):
    names = [name for name in ("x", "grad_output", "weight") if name in arguments]
    operands = {name: _planes(arguments.pop(name)) for name in names}
    dtypes = " ".join(array.dtype.name for array in operands.values())
    shapes = shape or operands["x"].shape, window or operands["weight"].shape
    if expected is not ValueError:
        expected = [_planes(e) for e in (expected if isinstance(expected, tuple) else [expected])]
    case = Case(name, function, *shapes, arguments, dtypes)
    FAULTS.append(Fault(name, report, case, operands, expected))


SUBNORMAL = 2.0**-127

# fmt: off
fault("same_with_an_even_kernel", "https://github.com/scipy/scipy/issues/1968",
      "conv", [21, 32, 43, 54, 5], x=[1, 2, 3, 4, 5], weight=[1, 10], padding="same")
fault("same_with_a_stride", "https://github.com/root-project/root/pull/21793",
      "conv", [321, 543, 65], x=[1, 2, 3, 4, 5, 6], weight=[1, 10, 100], padding="same", stride=2)
fault("kernel_longer_than_the_input", "https://github.com/pytorch/pytorch/issues/17247",
      "conv", ValueError, x=[1, 2], weight=[1, 10, 100])
fault("same_with_a_kernel_longer_than_the_input", "https://github.com/scipy/scipy/issues/11973",
      "conv", [210, 21], x=[1, 2], weight=[1, 10, 100], padding="same")
fault("reflection_wider_than_the_input", "https://github.com/scipy/scipy/issues/12686",
      "conv", np.int64([123212321, 232123212, 321232123]), x=np.int64([1, 2, 3]),
      weight=10 ** np.int64(range(8, -1, -1)), padding=4, padding_mode="reflect")
fault("circular_on_one_axis", "https://github.com/pytorch/pytorch/issues/37844",
      "conv", [[[[213, 321, 132], [546, 654, 465]]]], x=[[[[1, 2, 3], [4, 5, 6]]]],
      weight=[[[[1, 10, 100]]]], padding=[0, 1], padding_mode="circular")
fault("output_padding_holds_real_values", "https://github.com/apache/tvm/issues/19524",
      "conv_transpose", [10, 102, 20, 203, 30, 300], x=[1, 2, 3], weight=[1, 10, 100], stride=2,
      padding=1, output_padding=1)
fault("grouped_strided_input_gradient", "https://github.com/ml-explore/mlx/pull/3800",
      "conv_grad_input", [[1, 10, 2, 20, 0], [100, 1000, 200, 2000, 0]], shape=(1, 2, 5),
      grad_output=[[1, 2], [1, 2]], weight=[[[1, 10]], [[100, 1000]]], stride=2, groups=2)
fault("grouped_strided_weight_gradient", "https://github.com/ml-explore/mlx/issues/2184",
      "conv_grad_weight", [[[7, 10]], [[22, 25]]], window=(2, 1, 2), grad_output=[[1, 2], [1, 2]],
      x=[[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]], stride=2, groups=2)
fault("ceil_window_that_starts_in_padding", "https://github.com/onnx/onnx/issues/4958",
      "max_pool", ([1, 3, 5], np.int64([0, 2, 4])), x=[1, 2, 3, 4, 5], window=(2,), stride=2,
      padding=1, ceil_mode=True, return_indices=True)
fault("ceil_overhang_in_the_divisor", "https://github.com/microsoft/onnxruntime/issues/16203",
      "avg_pool", [2, 6, 4], x=[2, 4, 6, 8], window=(3,), stride=2, padding=1, ceil_mode=True)
fault("nan_wins_a_maximum", "https://github.com/pytorch/pytorch/issues/7645",
      "max_pool", [nan, nan, nan, 4], x=[nan, 1, 2, nan, nan, nan, 3, 4], window=(2,), stride=2)
fault("dilated_window_misses_every_cell", "https://github.com/pytorch/pytorch/issues/114216",
      "max_pool", ValueError, x=[3, 4], window=(2,), stride=1, padding=1, dilation=3)
fault("tied_maxima", "https://github.com/Theano/Theano/issues/5404",
      "max_pool_grad", [1, 10, 100, 0], grad_output=[1, 10, 100], x=[4, 4, 4, 1], window=(2,),
      stride=1)
fault("float32_keeps_its_bits", "https://github.com/pytorch/pytorch/issues/107514",
      "conv", [2049, 4097], x=[2049, 4097], weight=[1])
fault("narrow_integers_do_not_wrap", "https://github.com/scipy/scipy/issues/8757",
      "conv", np.int64([300, 350]), x=np.uint8([200, 100, 250]), weight=np.uint8([1, 1]))
fault("integer_image_with_float_weights", "https://github.com/scipy/scipy/issues/10527",
      "conv", [5, -3.5, 98.5], x=np.uint8([10, 3, 200]), weight=[-0.5, 0.5], padding=[(1, 0)])
fault("nan_stays_in_its_window", "https://github.com/scipy/scipy/issues/15927",
      "conv", [2, nan, nan, 2, 2, 2, 2], x=[1, 1, nan, 1, 1, 1, 1, 1], weight=[1, 1])
fault("hot_pixel_stays_in_its_window", "https://github.com/pytorch/pytorch/issues/30934",
      "conv", [1e8, 0, 0, 0, 1, 2], x=[1e8, 0, 0, 0, 0, 0, 1, 0], weight=[1, 2, 1])
fault("subnormals_survive", "https://github.com/cupy/cupy/issues/8382",
      "conv", [SUBNORMAL], x=[2 * SUBNORMAL], weight=[0.5])
fault("stride_of_zero", "https://github.com/chainer/chainer/issues/6025",
      "conv", ValueError, x=[1, 2, 3], weight=[1], stride=0)
# fmt: on

POSSIBLE = [fault for fault in FAULTS if fault.expected is not ValueError]
IMPOSSIBLE = [fault for fault in FAULTS if fault.expected is ValueError]


def _quick(fault):
    return fault.name in ("subnormals_survive", "nan_wins_a_maximum")


@on_each_device("fault", POSSIBLE, _quick)
def test_as_reported(device, fault):
    for algorithm in fault.case.explain(fault.operands, device=device).candidates:
        results = fault.case.run(fault.operands, device=device, algorithm=algorithm)
        for result, expected in zip(results, fault.expected, strict=True):
            np.testing.assert_array_equal(result, expected, algorithm, strict=True)


def _enlarged(fault, rank, width, repeats):
    """A layer with the fault's geometry on its last axis, and `width` channels in each group.

    A new leading axis, more channels, more samples and `repeats` copies of the row make it large.
    """
    case, groups = fault.case, fault.case.options.get("groups", 1)
    small = len(case.shape) - 2
    rows, taps = (14,) * (rank - small), (3,) * (rank - small)
    options = dict(case.options)
    for name, plain in {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}.items():
        if name in options and not isinstance(options[name], str):
            options[name] = [plain] * len(rows) + reference.each(options[name], small)
    if case.pooling:
        window, groups = (*taps, *case.window), 16
    else:
        groups = options["groups"] = groups * (16 if width == 1 else 1)
        window = (groups * width, width, *taps, *case.window[2:])
    spatial = (*rows, *case.shape[2:-1], case.shape[-1] * repeats)
    batch = 3 if rows or repeats > 1 else 70
    return case.but(shape=(batch, groups * width, *spatial), window=window, options=options)


def _planted(fault, case):
    """The fault's values throughout the weight and the outer samples, and filler between."""
    operands, rng = case.operands(whole_numbers), np.random.default_rng(0)
    for name, array in operands.items():
        small = fault.operands[name]
        small = small.reshape(*small.shape[:2], *[1] * (array.ndim - small.ndim), *small.shape[2:])
        sizes = zip(array.shape, small.shape, strict=True)
        tiled = small[np.ix_(*(np.arange(size) % period for size, period in sizes))]
        if name == "weight":
            array[...] = tiled * rng.integers(1, 3, (*array.shape[:-1], 1))
        else:
            array[[0, -1]] = tiled[[0, -1]]
    return operands


def _layers(fault):
    """Depthwise and dense, in 1-D and 2-D, with rows as short as reported and with long ones."""
    for rank in range(len(fault.case.shape) - 2, 3):
        for width in (1,) if fault.case.pooling else (1, 16):
            for repeats in (1, 151 if rank == 1 else 9):
                yield _enlarged(fault, rank, width, repeats)


@on_each_device("fault", POSSIBLE)
def test_inside_large_problems(device, fault):
    reached = set()
    for case in _layers(fault):
        reached.update(check_algorithms(case, device, [("planted", _planted(fault, case), True)]))
    for ordinary in select("dense", "depthwise_planes", "decoder", "overlapping"):
        if ordinary.function == fault.case.function:
            mode = {
                key: value for key, value in fault.case.options.items() if key == "padding_mode"
            }
            ordinary = ordinary.but(dtypes=fault.case.dtypes, options=ordinary.options | mode)
            plan = ordinary.explain(ordinary.operands(whole_numbers), device=device)
            assert reached.issuperset(plan.candidates)


@on_each_device("fault", [fault for fault in POSSIBLE if not fault.case.pooling])
def test_inside_large_problems_under_fast(device, fault):
    for case in list(_layers(fault))[-3::2]:
        case = case.but(precision="fast")
        assert check_algorithms(case, device, [("planted", _planted(fault, case), True)])


@on_each_device("fault", IMPOSSIBLE, quick=lambda fault: True)
def test_impossible_calls_are_refused_at_any_size(device, fault):
    large = _enlarged(fault, rank=2, width=1 if fault.case.pooling else 16, repeats=1)
    for case in (fault.case, large):
        shapes = {"x": case.shape, "weight": case.window}
        operands = {name: np.ones(shapes[name], np.float32) for name in fault.operands}
        with pytest.raises(ValueError, match="stride" if "zero" in fault.name else "padding"):
            case.run(operands, device=device)
