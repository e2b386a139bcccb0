"""Under "auto", a layer compiles few kernels, and a new size of it searches for nothing."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from gpuconv._cuda import algorithms
from gpuconv._cuda.algorithms.strip import shapes
from gpuconv._cuda.algorithms.tile import split_search, tile_search
from gpuconv._cuda.model import REFERENCE_CARDS
from gpuconv._cuda.selfcheck import UNPROVEN
from tests.support.case import Case

SIDES = {
    1: [33, 64, 100, 257, 1000, 1500, 4096, 44101, 480000],
    2: [7, 8, 13, 14, 28, 33, 56, 75, 112, 150, 225, 512, 1001, 2048],
    3: [7, 8, 16, 33, 64, 75, 130],
}


def _layer(name, function, channels, window, dtypes="float32", layout="first", **options):
    rank = len(window) - 2 * (function == "conv")
    case = Case(name, function, (1, channels, *[64] * rank), window, options, dtypes, layout)
    gradients = {"conv": ("conv_grad_input", "conv_grad_weight")}.get(
        function, [f"{function}_grad"]
    )
    return [case, *map(case.with_function, gradients)]


def _depthwise(name, window, *kind, **options):
    return _layer(name, "conv", 48, (48, 1, *window), *kind, groups=48, padding="same", **options)


def _filter(name, window, *kind, **options):
    return _layer(name, "conv", 1, (1, 1, *window), *kind, padding="same", **options)


LAYERS = [
    *_layer("halving", "max_pool", 64, (2, 2)),
    *_layer("overlapping", "max_pool", 64, (3, 3), stride=2, padding=1, ceil_mode=True),
    *_layer("last", "max_pool", 64, (3, 3), "float16", "last", stride=2, padding="same"),
    *_layer("5x5", "max_pool", 16, (5, 5), stride=1, padding=2),
    *_layer("wide", "max_pool", 1, (15, 15), stride=1, padding="same"),
    *_layer("3x3", "avg_pool", 64, (3, 3), stride=2, padding=1, ceil_mode=True),
    *_layer("3d", "avg_pool", 8, (2, 2, 2), "float16"),
    *_depthwise("3x3", (3, 3)),
    *_depthwise("strided", (5, 5), "float16", stride=2),
    *_depthwise("last", (3, 3), "float16", "last"),
    *_depthwise("7x7", (7, 7)),
    *_depthwise("13x13", (13, 13), "bfloat16"),
    *_depthwise("1d", (31,), "float16"),
    *_depthwise("3d", (3, 3, 3)),
    *_filter("reflected", (5, 5), "uint16 float32", padding_mode="reflect"),
    *_filter("15x15", (15, 15)),
    *_filter("z", (9, 1, 1)),
    *_filter("signal", (101,)),
    *_filter("short_signal", (13,), padding_mode="symmetric"),
    *_filter("complex", (7, 7), "complex64")[:1],
]


def _problem(case, samples, extents):
    def empty(_, shape, dtype):
        return np.broadcast_to(np.zeros((), dtype), shape)

    small = case.but(shape=(1, case.shape[1], *extents))
    return small.explain(small.operands(empty), device="cpu").problem.but(batch=samples)


def kernels(case, card):
    """Those of every size and batch, with arrays that are aligned or start one cell further on."""
    rank, found = len(case.shape) - 2, set()
    for side, samples in product(SIDES[rank], (1, 32)):
        if side**rank * case.shape[1] > 1 << 22:
            continue
        problem = _problem(case, samples, [side + axis for axis in range(1 - rank, 1)])
        aligned = algorithms.dense_tensors(problem)
        source = "y" if problem.transposed else "x"
        tensor = getattr(aligned, source)
        skewed = aligned._replace(**{source: replace(tensor, skew=tensor.dtype.itemsize)})
        for tensors in (aligned, skewed):
            job = algorithms.job_of(problem, tensors)
            first = next(
                c for c in algorithms.configurations(card, job) if c.algorithm not in UNPROVEN
            )
            found |= {step.kernel for step in algorithms.record(card, job, first).launches}
    return found


@pytest.mark.slow
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layer_compiles_six_kernels_at_most(case):
    names = sorted(kernel.name for kernel in kernels(case, REFERENCE_CARDS["sm_90"]))
    assert len(names) <= 6, names


@pytest.mark.parametrize("case", [*LAYERS[2:4], *_depthwise("7x7", (7, 7))], ids=str)
def test_a_new_size_searches_for_nothing(case, monkeypatch):
    def plan(side):
        job = algorithms.job_of(_problem(case, side % 5 + 1, (side, side)))
        return algorithms.configurations(REFERENCE_CARDS["sm_90"], job)

    for side in range(64, 72):  # Every alignment, and every overhang of a stride.
        plan(side)
    monkeypatch.delattr(tile_search.Search, "tilings")
    monkeypatch.delattr(split_search.Search, "tilings")
    monkeypatch.delattr(shapes, "strips")
    for side in (9, 30, 97, 200, 333):
        assert plan(side)


def test_a_window_that_is_staged_by_rows_keeps_its_threads_busy():
    case = _filter("201x201", (201, 201))[0]
    problem, card = _problem(case, 1, (2048, 2048)), REFERENCE_CARDS["sm_90"]
    peak = card.multiprocessors * card.clock * card.rates.float32
    assert algorithms.dense_programs(problem, card)["tile"].seconds < 2 * problem.products / peak
