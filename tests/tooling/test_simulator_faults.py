"""Each fault that a kernel can commit, planted in a small kernel whose twin passes."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from gpuconv._cuda.runtime.compiler import CompileError
from tests.simulator import SimulatorFault, simulated_gpu
from tests.simulator.snippets import kernel

CELLS = 64
PRELUDE = """
constexpr int TABLE[] = {3, 1, 4, 1};
struct Shared { float cells[64]; };
__device__ float widen(float16_t cell) { return float16_to_float(cell.bits); }
__device__ float16_t narrow(float value) { return {to_float16(value)}; }
"""
SHARED = "auto& s = shared_memory<Shared>().cells;"


class Plant(NamedTuple):
    """`body` has «right|wrong» where the twins differ. x and y have one cell for each thread."""

    kind: str
    body: str
    blocks: int = 1

    def source(self, wrong: bool) -> str:
        body = re.sub(r"«(.*?)\|(.*?)»", r"\2" if wrong else r"\1", self.body)
        return kernel(body, prelude=PRELUDE)


PLANTS = {
    "read past the end": Plant("out of bounds", "y[t] = x[t «|+ 1»];"),
    "read before the start": Plant("out of bounds", "y[t] = x[t «|- 1»];"),
    "read far away": Plant("out of bounds", "y[t] = x[t «|+ (1ll << 40)»];"),
    "write past the end": Plant("out of bounds", "y[t] = 0; y[t «|+ 1»] = 0;"),
    "null pointer": Plant("out of bounds", "const float* p = «x|nullptr»; y[t] = p[t];"),
    "unused read": Plant("out of bounds", "const float unused = x[t «|+ 1»]; y[t] = 0;"),
    "struct as an argument": Plant(
        "out of bounds", "y[t] = widen(reinterpret_cast<const float16_t*>(x)[2 * t + «1|2»]);"
    ),
    "struct as a result": Plant(
        "out of bounds", "y[t] = 0; reinterpret_cast<float16_t*>(y)[2 * t + «1|128»] = narrow(0);"
    ),
    "register array": Plant("out of bounds", "float r[4] = {}; r[t % «4|5»] = 1; y[t] = r[0];"),
    "constant table": Plant("out of bounds", "y[t] = TABLE[t % «4|5»];"),
    "past shared memory": Plant("out of bounds", SHARED + "*(s + t «|+ 1») = y[t] = 0;"),
    "vector over the end": Plant(
        "out of bounds", "y[t] = load_vector<Vector<float, 4>>(x + «60|62»).cells[0];"
    ),
    "global vector load": Plant(
        "misaligned", "y[t] = load_vector<Vector<float, 4>>(x + «4|2»).cells[0];"
    ),
    "shared vector store": Plant(
        "misaligned", SHARED + "y[t] = 0; if (!t) store_vector(s + «2|1», Vector<float, 2>{});"
    ),
    "write to an input": Plant("read-only write", "y[t] = 0; «|const_cast<float*>(x)[t] = 0;»"),
    "write to a static": Plant("read-only write", "«|static» float kept[64]; y[t] = kept[t] = 1;"),
    "unwritten global": Plant("unwritten read", "«y[t] = 0;|» y[t] += x[t];"),
    "unwritten shared": Plant(
        "unwritten read", SHARED + "if (t < «64|63») s[t] = 1; __syncthreads(); y[t] = s[t];"
    ),
    "shared of the block before": Plant(
        "unwritten read", SHARED + "if («true|!blockIdx.x») s[t] = 1; y[t] = s[t];", blocks=2
    ),
    "cell left out": Plant("unwritten output", "if (t < «64|63») y[t] = x[t];"),
    "half a cell left out": Plant(
        "unwritten output", "reinterpret_cast<«int|short»*>(y + t)[0] = 0;"
    ),
    "read after write": Plant(
        "shared race", SHARED + "s[t] = x[t]; «__syncthreads();|» y[t] = s[t / 2];"
    ),
    "write after read": Plant(
        "shared race",
        SHARED + "s[t] = 0; __syncthreads(); y[t] = s[t | 1]; «__syncthreads();|» s[t] = 1;",
    ),
    "write after write": Plant("shared race", SHARED + "s[t «|/ 2»] = y[t] = t;"),
    "two values for a cell": Plant("global race", "y[t] = «1|blockIdx.x»;", blocks=2),
    "read of another block's cell": Plant(
        "global race", "y[t] = blockIdx.x ? «x|y»[t] : x[t];", blocks=2
    ),
    "skipped barrier": Plant("divergence", "y[t] = 0; if (t < «64|32») __syncthreads();"),
    "return before a barrier": Plant(
        "divergence", "y[t] = 0; if («blockIdx.x|t» == 1) return; __syncthreads();", blocks=2
    ),
    "two barriers": Plant(
        "divergence", "if (t < «64|32») { __syncthreads(); y[t] = 0; } else { __syncthreads(); }"
    ),
    "part of a warp in mma": Plant(
        "divergence",
        "float sum[4] = {}; if (t < «32|16») mma_float16(sum, {0, 0, 0, 0}, {0, 0}); y[t] = 0;",
    ),
    "copy not waited for": Plant(
        "missing wait",
        SHARED + "copy_async<4>(s + t, x + t, true); commit_async(); «wait_async<0>();|»"
        "__syncthreads(); y[t] = s[t];",
    ),
    "copy not committed": Plant(
        "missing wait",
        SHARED + "copy_async<4>(s + t, x + t, true); «commit_async();|» wait_async<0>();"
        "y[t] = s[t];",
    ),
    "one group too few": Plant(
        "missing wait",
        SHARED + "copy_async<4>(s + t, x + t, true); commit_async(); commit_async();"
        "wait_async<«1|2»>(); y[t] = s[t];",
    ),
    "barrier before the wait": Plant(
        "shared race",
        SHARED + "copy_async<4>(s + t, x + t, true); commit_async(); __syncthreads();"
        "wait_async<0>(); «__syncthreads();|» y[t] = s[63];",
    ),
    "masked copy from nowhere": Plant(
        "out of bounds", SHARED + "copy_async<4>(s + t, x «|- 1», false); y[t] = 0;"
    ),
    "misaligned copy": Plant(
        "misaligned", SHARED + "if (!t) copy_async<16>(s, x + «4|2», true); y[t] = 0;"
    ),
    "misaligned ldmatrix": Plant(
        "misaligned",
        SHARED + "s[t] = y[t] = 0; __syncthreads(); unsigned f[4];"
        "load_matrices<false>(f, s + «4|2»);",
    ),
    "ldmatrix with no barrier": Plant(
        "shared race",
        SHARED + "y[t] = 0; if (t < 16) store_vector(s + 4 * t, Vector<float, 4>{});"
        "«__syncthreads();|» unsigned f[4]; load_matrices<false>(f, s + t % 16 * 4);",
    ),
    "division by zero": Plant("crash", "y[t] = 64 / (t «+ 1|»);"),
    "stack overflow": Plant("crash", "float r[«1 << 10|1 << 20»] = {}; r[t] = 1; y[t] = r[t / 2];"),
    "endless loop": Plant("hang", "y[t] = 0; for (volatile int i = 0; i < 9; i = i + «1|0») {}"),
}


def run(source, blocks=1, threads=CELLS, shared_bytes=4 * CELLS, patience=30):
    with simulated_gpu(patience=patience) as gpu:
        x = gpu.cupy.asarray(np.arange(threads, dtype=np.float32))
        y = gpu.cupy.empty(threads, np.float32)
        gpu.run(source, x, y, blocks=blocks, threads=threads, shared_bytes=shared_bytes)
        return y.get()


@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_planted_fault(plant):
    with pytest.raises(SimulatorFault) as caught:
        run(plant.source(wrong=True), plant.blocks, patience=0.2 if plant.kind == "hang" else 30)
    assert caught.value.kind == plant.kind
    run(plant.source(wrong=False), plant.blocks)


WGMMA_PRELUDE = """
struct alignas(16) Chunk { int words[4]; };
struct Shared { Chunk chunks[192 * 8]; };
__device__ unsigned long long describe(const void* tile) {
  return shared_address(tile) >> 4 | 64ull << 32 | 1ull << 62;
}
"""
WGMMA_STEPS = """
auto& s = shared_memory<Shared>().chunks;
float sum[64] = {};
const auto a = describe(s), b = describe(s + 64 * 8);
for (int round = 0; round < 2; ++round) {
  for (int i = t; i < 192 * 8; i += THREADS) s[i] = {};
  fence_async_proxy(); __syncthreads();
  wgmma_fence();
  wgmma_float16(sum, a, b, true);
  wgmma_float16(sum, a + 2, b + 2, true);
  wgmma_commit();
  wgmma_wait<0>();
  __syncthreads();
  sum[0] += 1;
}
y[t] = sum[0];
"""
WGMMA_PLANTS = {
    "no proxy fence": ("missing fence", "fence_async_proxy();", ""),
    "proxy fence after the barrier": (
        "missing fence",
        "fence_async_proxy(); __syncthreads();",
        "__syncthreads(); fence_async_proxy();",
    ),
    "proxy fence only once": ("missing fence", "fence_async", "if (!round) fence_async"),
    "no barrier before": ("shared race", "proxy(); __syncthreads();", "proxy();"),
    "no fence": ("missing fence", "wgmma_fence();", ""),
    "fence only once": ("missing fence", "wgmma_fence();", "if (!round) wgmma_fence();"),
    "sums set after the fence": ("missing fence", "wgmma_fence();", "wgmma_fence(); sum[63] = 0;"),
    "no commit": ("missing wait", "wgmma_commit();", ""),
    "sums read in flight": ("missing wait", "wait<0>", "wait<1>"),
    "tile written in flight": (
        "missing wait",
        "wgmma_wait",
        "__syncthreads(); s[t] = {}; wgmma_wait",
    ),
    "no barrier after": ("shared race", "__syncthreads();\n  sum", "sum"),
    "unwritten rows": ("unwritten read", "i < 192 * 8", "i < 191 * 8"),
    "tile past the end": ("out of bounds", "s + 64 * 8", "s + 72 * 8"),
    "tile off the swizzle's period": ("descriptor", "describe(s)", "describe(s + 8)"),
    "another swizzle": ("descriptor", "describe(s)", "describe(s) ^ 3ull << 62"),
    "descriptors that differ": ("divergence", "describe(s)", "describe(s) + t / 64 * 2"),
    "part of a warpgroup": ("divergence", "wgmma_commit", "if (t < 96) wgmma_commit"),
}


def run_wgmma(body):
    return run(kernel(body, prelude=WGMMA_PRELUDE), threads=128, shared_bytes=192 * 128)


@pytest.mark.parametrize(("kind", "right", "wrong"), WGMMA_PLANTS.values(), ids=WGMMA_PLANTS)
def test_planted_wgmma_fault(kind, right, wrong):
    assert WGMMA_STEPS.count(right) == 1
    with pytest.raises(SimulatorFault) as caught:
        run_wgmma(WGMMA_STEPS.replace(right, wrong))
    assert caught.value.kind == kind
    assert (run_wgmma(WGMMA_STEPS) == 2).all()


def test_fault_names_block_thread_and_calls():
    prelude = "#line 40\n__device__ float fetch(const float* x, int i) { return x[i]; }"
    source = kernel("y[t] = 0;\nfetch(x, blockIdx.x * 59 + t);", prelude=prelude)
    with pytest.raises(SimulatorFault, match=r"block 1, thread 5, at test.cu:2 > test.cu:40"):
        run(source, blocks=2)


def test_registers_start_as_garbage():
    y = run(kernel("float sum[2]; sum[t % 2] += x[t]; y[t] = sum[t % 2];"))
    assert (abs(y) > 1e30).all()


def test_barrier_vote():
    body = "y[t] = __syncthreads_or(t == 40) + 2 * __syncthreads_or(t == 64);"
    assert (run(kernel(body)) == 1).all()


@pytest.mark.parametrize(
    ("arch", "target", "call"),
    [
        ("sm_75", "sm_75", "commit_async"),
        ("sm_90", "sm_90", "wgmma_fence"),
        ("sm_120", "sm_120", "wgmma_fence"),
    ],
)
def test_missing_feature_does_not_compile(arch, target, call):
    with simulated_gpu(arch) as gpu, pytest.raises(CompileError, match=call):
        gpu.compile(kernel(f"{call}();"), target=target, THREADS=128)
