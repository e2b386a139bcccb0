"""Each tile of each GEMM core, forced on a layer that leaves it ragged in every direction."""

from contextlib import contextmanager
from itertools import product

import pytest

from gpuconv._api import dispatch
from gpuconv._cuda import runtime
from gpuconv._cuda.algorithms.gemm import gemm
from tests.support.case import Case
from tests.support.checking import check_case
from tests.support.devices import on_each_device

LAYER = Case("", "conv", (1, 72, 17, 18), (264, 72, 2, 2), {"padding": [(1, 0), (0, 0)]}, bias=True)
CASES = [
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


@contextmanager
def favouring(tile):
    """Make every other tile look dear. Gives the set of tiles that are then offered."""
    offered, plans = set(), gemm.plans

    def biased(*arguments):
        for plan in plans(*arguments):
            offered.add(plan.shape[:2])
            yield plan._replace(seconds=plan.seconds + (plan.shape[:2] != tile))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm, "plans", biased)
        dispatch.forget()
        try:
            yield offered
        finally:
            dispatch.forget()


def _tile(program):
    kernels = (step.kernel for step in program.launches if step.kernel.name == "gemm")
    return next(((kernel["ROWS"], kernel["COLUMNS"]) for kernel in kernels), None)


@on_each_device("case", CASES, numpy=False)
def test_every_tile(device, case, only):
    card = runtime.require().card()
    with favouring(None) as tiles:
        case.programs(card)
    for tile in sorted(tiles):
        with favouring(tile):
            names = [name for name, p in case.programs(card).items() if _tile(p) == tile]
            assert names, tile
            check_case(case, device, [name for name in names if only is None or name in only])


@on_each_device("case", CASES[:1], quick=lambda case: True, numpy=False)
def test_the_usual_tile_of_large_layers(device, case):
    with favouring((128, 128)):
        assert check_case(case, device, only=["mma", "wgmma"])
