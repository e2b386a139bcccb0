"""What the GEMMs launch for a layer: how many kernels, how long a sum, how wide an index."""

import random

import numpy as np
import pytest

from benchmarks import sass
from gpuconv._core.geometry import Axis
from gpuconv._core.problem import Operands, Problem
from gpuconv._core.summation import LONGEST_RUN
from gpuconv._cuda import algorithms
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.runtime.program import Program
from gpuconv._cuda.runtime.tensor import Tensor
from gpuconv._cuda.selfcheck import UNPROVEN
from tests.support.case import Case
from tests.support.devices import on_each_device
from tests.support.gemm_cases import GEMMS, on_kernel

H100 = REFERENCE_CARDS["sm_90"]
LAYERS = {
    "float32": ("conv", "f4", 64, 64, 3, 1, False),
    "float16_last": ("conv", "f2", 256, 256, 3, 1, True),
    "float64": ("conv", "f8", 64, 64, 3, 1, False),
    "pointwise": ("conv", "f2", 256, 512, 1, 1, False),
    "stem": ("conv", "f2", 3, 64, 7, 2, True),
    "decoder": ("grad_input", "f4", 64, 128, 4, 2, False),
    "strided_gradient": ("grad_input", "f2", 256, 256, 3, 2, True),
    "shortcut_gradient": ("grad_input", "f2", 256, 512, 1, 2, True),
    "weight_gradient": ("grad_weight", "f4", 64, 64, 3, 1, False),
    "weight_gradient_float16": ("grad_weight", "f2", 96, 96, 3, 1, False),
    "weight_gradient_pointwise": ("grad_weight", "f2", 64, 256, 1, 1, False),
    "weight_gradient_last": ("grad_weight", "f2", 64, 128, 3, 2, True),
}


def layer(kind, dtype, channels, filters, taps, stride, last, sizes=(75, 75), batch=64):
    axes = tuple(Axis(size, taps, stride).fit(taps // 2, taps // 2) for size in sizes)
    dtypes = Operands.of(**dict.fromkeys(("x", "y", "weight"), np.dtype(dtype)))
    return Problem(kind, axes, batch, 1, channels, filters, dtypes, last)


def automatic(problem, card=H100, skew=0):
    """The program of "auto", for images that start `skew` cells past an aligned address."""
    tensors = algorithms.dense_tensors(problem)
    x = tensors.x
    x = Tensor(x.slot, x.shape, x.strides, x.dtype, skew=skew * x.dtype.itemsize % 16)
    job = algorithms.job_of(problem, tensors._replace(x=x))
    found = algorithms.configurations(card, job)
    return algorithms.record(card, job, next(c for c in found if c.algorithm not in UNPROVEN))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_compiles_at_most_six_kernels_over_sizes_and_alignments(name):
    rng, kernels = random.Random(0), set()
    for _ in range(30):
        sizes = [round(2 ** rng.uniform(2, 8)) for _ in range(2)]
        problem = layer(*LAYERS[name], sizes, rng.choice([1, 3, 32]))
        kernels |= {
            one.kernel for one in automatic(problem, skew=rng.choice([0, 0, 1, 2])).launches
        }
    assert len(kernels) <= 6, [kernel.name for kernel in kernels]


@pytest.mark.parametrize(
    "name", ["float32", "float16_last", "stem", "decoder", "shortcut_gradient"]
)
def test_one_launch_is_left_once_the_weight_is_prepared(name):
    launches = automatic(layer(*LAYERS[name])).launches
    assert sum(not one.derives for one in launches) == 1


@pytest.mark.parametrize(("side", "kernel"), [(28, "gemm"), (37, "halo")])
def test_a_pointwise_layer_never_packs_its_source(side, kernel):
    launches = automatic(layer(*LAYERS["pointwise"], (side, side))).launches
    assert [one.kernel.name for one in launches if not one.derives] == [kernel]


def test_listing_offers_records_nothing(monkeypatch):
    monkeypatch.delattr(Program, "launch")
    for values in LAYERS.values():
        problem = layer(*values)
        task = algorithms.Task(Program(H100), problem, algorithms.dense_tensors(problem))
        assert algorithms.ALGORITHMS["gemm"].offers(task, True)


@pytest.mark.parametrize("kind", ["conv", "grad_weight"])
def test_indices_stay_narrow_below_a_billion_cells(kind):
    problem = layer(kind, "f2", 64, 64, 3, 1, False, (1024, 1024), 12)
    assert {one.kernel["Index"] for one in automatic(problem).launches} == {np.dtype("i4")}


def test_a_huge_transposed_stride_multiplies_no_more_than_its_taps():
    problem = layer("grad_input", "f4", 4, 32, 16, 16, False, (80,) * 3, 2)
    kernel, blocks = automatic(problem).launches[-1][:2]
    assert kernel.name == "halo"
    assert blocks * kernel["ROWS"] * kernel["COLUMNS"] * 32 < 2 * problem.products


LONG = 5 * LONGEST_RUN + 8
LONG_SUMS = [
    Case("channels", "conv", (1, LONG // 2, 3), (4, LONG // 2, 2)),
    Case("filters", "conv_grad_input", (1, 4, 1), (LONG, 4, 1)),
    Case("pixels", "conv_grad_weight", (1, 2, LONG), (2, 2, 2)),
]


@on_each_device("case", LONG_SUMS, numpy=False)
def test_a_long_sum_does_not_drift_even_when_no_split_is_asked_for(device, case):
    """Between 2**15 and 2**16, float32 rounds away the last term of each product."""
    operands = case.operands(lambda _, shape, dtype: np.ones(shape, dtype))
    next(iter(operands.values()))[...] = 1 + 2.0**-9 - 2.0**-23
    (expected,) = case.run({n: a.astype(float) for n, a in operands.items()}, device="cpu")
    pick = on_kernel(case.function != "conv_grad_weight", "waves=0")
    (name,) = pick(lambda **more: case.explain(operands, device=device, **more), ["gemm"])
    np.testing.assert_allclose(case.run(operands, device=device, algorithm=name)[0], expected, 2e-4)


@pytest.mark.parametrize("case", LONG_SUMS, ids=str)
def test_every_configuration_splits_a_long_sum(case):
    problem = case.explain(case.operands(lambda _, *a: np.ones(*a)), device="cpu").problem
    task = algorithms.Task(Program(H100), problem, algorithms.dense_tensors(problem))
    for name in set(GEMMS) - {"mma", "wgmma"}:
        for offer in algorithms.ALGORITHMS[name].offers(task, True):
            assert offer.variant[-1].splits * LONGEST_RUN >= LONG - 1, offer.label


@pytest.mark.slow
@pytest.mark.parametrize("arch", REFERENCE_CARDS)
def test_large_layers_compile_with_no_spill_in_a_main_loop(arch):
    for name in (
        "float32",
        "float16_last",
        "stem",
        "decoder",
        "weight_gradient",
        "weight_gradient_float16",
    ):
        for launch in automatic(layer(*LAYERS[name]), REFERENCE_CARDS[arch]).launches:
            compiled = sass.inspect(launch.kernel)
            assert not compiled.warnings and not compiled.count({"LDL", "STL"}), (
                name,
                launch.kernel,
            )
