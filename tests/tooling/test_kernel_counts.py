"""`python -m benchmarks kernels` sees the faults that it is there to see, when they are planted."""

import numpy as np
import pytest

from benchmarks import kernels, sass
from benchmarks.__main__ import main
from tests.support.devices import simulated_gpu

SOURCE = """
#include "config.cuh"
#include "ptx.cuh"

struct Shared { float cells[1024]; };

extern "C" __global__ void __launch_bounds__(THREADS)
    test_kernel(const float* in, float* out, int count) {
  Shared& shared = shared_memory<Shared>();
  for (int i = 0; i < 32; ++i) shared.cells[32 * threadIdx.x + i] = in[STEP * threadIdx.x];
  __syncthreads();

  float sums[64] = {}, history[300] = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    float cell = shared.cells[STEP * threadIdx.x + i];
    if (DIVIDE) cell *= threadIdx.x / (i + 1);
#pragma unroll
    for (int j = 0; j < 64; ++j) sums[j] += cell * (j + 2);
    if (INDEXED) sums[0] += history[(i + threadIdx.x) % 300]++;
  }
#pragma unroll
  for (int j = 0; j < 64; ++j) out[32 * j + threadIdx.x] = sums[j];
}
"""


def finding(role, **planted):
    from tests.simulator.gpu import SourceKernel

    constants = {"THREADS": 32, "STEP": 1, "DIVIDE": False, "INDEXED": False, **planted}
    kernel = SourceKernel("test", tuple(constants.items()), "sm_80", source=SOURCE)
    with simulated_gpu(arch="sm_80", count=True) as gpu:
        arrays = gpu.cupy.zeros(1024, "f4"), gpu.cupy.empty(2048, "f4")
        gpu.compile(SOURCE, **constants)((1,), (32,), (*arrays, np.int32(3)), shared_mem=4096)
        traffic = kernels.Traffic(gpu.launches[0].sites, gpu.launches[0].counts)
        return kernels.Finding(
            "row", "sm_80", "test", kernel, 1, role, sass.inspect(kernel), traffic
        )


def test_a_sound_loop_meets_every_target():
    sound = finding("arithmetic")
    assert sound.compiled.rolled
    assert sound.compiled.mix["FFMA"] == 64
    assert sound.compiled.registers > 64
    assert [*sound.faults(), *sound.misses()] == []
    # The stores before the loop do conflict, and are not held against it.
    assert sound.traffic.counts["shared store"].conflicts > 0


def test_local_memory_in_the_loop_is_a_fault():
    assert "local accesses in the main loop" in next(finding("arithmetic", INDEXED=True).faults())


def test_a_division_in_the_loop_is_a_miss():
    assert "division" in finding("arithmetic", DIVIDE=True).misses()


def test_strided_accesses_conflict_and_waste_sectors():
    strided = finding("memory", STEP=2)
    assert strided.loop_conflicts == 3
    assert strided.traffic.sector_use("load") == 0.5
    assert "bank conflicts" in strided.misses()


@pytest.mark.parametrize(
    "line",
    [
        "ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are",
        "ptxas info    : (C7517) warpgroup.wait is injected in around line 100 by compiler",
        "ptxas info    : (C7519) warpgroup.arrive is injected in around line 100 by compiler",
        "ptxas warning : Value of threads per SM for entry test_kernel is out of range",
    ],
)
def test_warnings_are_found_even_when_called_information(line):
    assert sass.warnings(f"ptxas info    : Used 32 registers\n{line}\n") == [line]


def test_the_command_reports_a_row_on_each_card(capsys):
    assert main(["kernels", "^tiny/tiny-filter", "--check", "--jobs=1"]) == 0
    assert capsys.readouterr().out.count("tiny/tiny-filter") >= 3
