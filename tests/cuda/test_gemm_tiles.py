"""Each tile of each GEMM core, named on a layer that leaves it ragged in every direction."""

import re
from itertools import product

from gpuconv._cuda.algorithms.gemm import gemm
from tests.support.case import Case, whole_numbers
from tests.support.checking import check_case
from tests.support.devices import on_each_device
from tests.support.picks import labelled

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


@on_each_device("case", CASES, numpy=False)
def test_every_tile(device, case, only):
    plan = case.explain(case.operands(whole_numbers), device=device, algorithm="tune")
    labels = (one.label for one in plan.choices if one.algorithm in gemm.ALGORITHMS)
    tiles = {re.search(r"\d+x\d+", label)[0] for label in labels}
    assert len(tiles) > 2
    for tile in sorted(tiles):
        assert check_case(case, device, only or gemm.ALGORITHMS, pick=labelled(tile)) or only


@on_each_device("case", CASES[:1], quick=lambda case: True, numpy=False)
def test_the_usual_tile_of_large_layers(device, case):
    assert check_case(case, device, ["mma", "wgmma"], pick=labelled("128x128"))
