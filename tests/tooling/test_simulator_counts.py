"""Bank conflicts and sectors, on kernels whose answers can be worked out by hand."""

import numpy as np
import pytest

from tests.simulator import Counts, simulated_gpu, total
from tests.simulator.snippets import kernel

CELLS = 4096
FILL_SHARED = """float* s = shared_memory<float[4096]>();
for (int i = t; i < 4096; i += THREADS) s[i] = 0; __syncthreads();"""


def count(body, prelude="", blocks=1, threads=32, **options):
    with simulated_gpu(count=True, **options) as gpu:
        x, y = gpu.cupy.zeros(CELLS, np.float32), gpu.cupy.empty(CELLS, np.float32)
        source = kernel(body, prelude=prelude)
        gpu.run(source, x, y, blocks=blocks, threads=threads, shared_bytes=4 * CELLS)
    return gpu.launches[0]


@pytest.mark.parametrize(
    ("words", "index", "conflicts"),
    [
        (1, "t", 0),
        (1, "0", 0),
        (1, "t / 2", 0),
        (1, "2 * t", 1),
        (1, "32 * t", 31),
        (1, "33 * t", 0),
        (1, "t % 3 * 32", 2),
        (2, "2 * t", 0),
        (2, "4 * t", 2),
        (4, "4 * t", 0),
        (4, "32 * t", 4 * 7),
        (4, "32 * t + t % 8 * 4", 0),
        (4, "t / 8 * 32", 0),
    ],
)
def test_bank_conflicts(words, index, conflicts):
    body = FILL_SHARED + f"y[t] = load_vector<Vector<float, {words}>>(s + ({index})).cells[0];"
    counts = count(body).counts
    assert (counts["shared load"].requests, counts["shared load"].conflicts) == (1, conflicts)
    assert (counts["shared store"].requests, counts["shared store"].conflicts) == (CELLS // 32, 0)


@pytest.mark.parametrize(("swizzle", "conflicts"), [("0", 4 * 7), ("t % 8", 0)])
def test_ldmatrix_conflicts_within_each_matrix(swizzle, conflicts):
    body = FILL_SHARED + f"unsigned f[4]; load_matrices<false>(f, s + 32 * t + 4 * ({swizzle}));"
    assert count(body).counts["shared load"] == Counts(1, conflicts, bytes=512)


@pytest.mark.parametrize(
    ("index", "useful", "sectors"),
    [("t", 128, 4), ("t + 1", 128, 5), ("2 * t", 128, 8), ("8 * t", 128, 32), ("0", 4, 1)],
)
def test_sectors(index, useful, sectors):
    counts = count(f"y[t] = x[{index}];").counts
    assert counts["global load"] == Counts(1, 0, useful, sectors, useful, sectors)
    assert counts["global store"] == Counts(1, 0, 128, 4, 128, 4)


def test_a_block_counts_each_sector_once():
    body = "float sum = 0; for (int i = 0; i < 8; ++i) sum += x[8 * t + i]; y[t] = sum;"
    loads = count(body, blocks=3, threads=64).counts["global load"]
    assert loads == Counts(3 * 2 * 8, 0, 3 * 2048, 3 * 2 * 8 * 32, 3 * 2048, 3 * 64)


@pytest.mark.parametrize(
    "loop",
    [
        "for (int i = 0; i < 32; ++i) if (i != t) sum += x[32 * i + t];",
        "for (int i = 0; i < 32; ++i) { if (i == t) continue; sum += x[32 * i + t]; }",
        "int i = 0; while (i < 32) { sum += i == t ? 0 : x[32 * i + t]; ++i; }",
        "for (int i = 0; i < 4; ++i) for (int j = 0; j < 8; ++j) sum += masked(x, 8 * i + j, t);",
        "for (int i = 0; i < 32; ++i) for (int j = i == t; j < 1; ++j) sum += x[32 * i + t];",
    ],
)
def test_lanes_stay_in_step_when_they_skip_different_turns(loop):
    prelude = """__device__ float masked(const float* x, int i, int t) {
      if (i == t) return 0;
      return x[32 * i + t];
    }"""
    loads = count(f"float sum = 0; {loop} y[t] = sum;", prelude).counts["global load"]
    assert (loads.requests, loads.bytes, loads.sectors) == (32, 32 * 31 * 4, 32 * 4)


def test_copy_async_counts_on_both_sides():
    body = "copy_async<16>(shared_memory<float[128]>() + 4 * t, x + 4 * t, t < 16);"
    counts = count(body).counts
    assert counts["global load"] == Counts(1, 0, 256, 8, 256, 8)
    assert counts["shared store"] == Counts(1, 0, 512)


def test_sites_are_told_apart_by_the_kernels_line():
    prelude = "#line 40\n__device__ float fetch(const float* x, int i) { return x[i]; }"
    launch = count("const float a = fetch(x, t);\ny[t] = a + fetch(x, 8 * t);", prelude)
    loads = [site for site in launch.sites if site.access == "global load"]
    assert {site.calls: site.counts.sectors for site in loads} == {
        ("test.cu:1", "test.cu:40"): 4,
        ("test.cu:2", "test.cu:40"): 32,
    }
    assert total(site for site in launch.sites if site.line == "test.cu:2").requests == 2
    assert launch.counts["global load"].block_sectors == 32


def test_a_struct_that_is_no_single_access_is_uncounted():
    body = "struct Three { float a, b, c; }; ((Three*)y)[t] = ((const Three*)x)[t];"
    assert count(body).counts["global load"] == Counts(uncounted=32)


def test_sampling_runs_the_first_blocks_and_checks_no_flags():
    launch = count("y[32 * blockIdx.x + t] += gridDim.x;", blocks=10**9, sample=3)
    assert (launch.blocks, launch.blocks_run) == (10**9, 3)
    assert launch.counts["global store"].requests == 3
