"""The simulator's conversions and matrix instructions.

A simulator and a kernel by one author share their mistakes, so operands are dealt to lanes by the
layouts of the `tensor-layouts` package, which are CuTe's, and not by the formulas in `ptx.cuh`.
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.simulator import simulated_gpu
from tests.simulator.snippets import kernel

TINY = 2.0**-30


@pytest.fixture
def layouts():
    return pytest.importorskip("tensor_layouts")


@pytest.fixture
def atoms():
    return pytest.importorskip("tensor_layouts.atoms_nv")


def run(source, *inputs, result, **launch):
    """`result` is the first contents of the last argument."""
    with simulated_gpu() as gpu:
        arrays = [gpu.cupy.asarray(np.ascontiguousarray(array)) for array in (*inputs, result)]
        gpu.run(source, *arrays, **launch)
        return arrays[-1].get()


def table(layout, threads=32):
    """A layout's offsets by thread and value."""
    from tensor_layouts import size

    return np.array([layout(i) for i in range(size(layout))]).reshape(-1, threads).T


def deal(matrix, layout, threads=32):
    """Each thread's values. CuTe numbers the cells of a matrix down its columns."""
    return matrix.ravel("F")[table(layout, threads)]


def whole_numbers(seed, shape, dtype):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def mma(name, a, b, c):
    word, b_operand = ("double", "b[t]") if name == "float64" else ("unsigned", "B(b)[t]")
    cell, words = ("double", 2) if name == "float64" else ("float", 4)
    body = f"""
    using A = const {word} (*)[{words}]; using B = const {word} (*)[2]; using C = {cell} (*)[4];
    mma_{name}(C(c)[t], A(a)[t], {b_operand});
    """
    return run(kernel(body, f"const {word}* a, const {word}* b, {cell}* c"), a, b, result=c)


@pytest.mark.parametrize(
    ("name", "dtype", "atom"),
    [
        ("float16", np.float16, "SM80_16x8x16_F32F16F16F32_TN"),
        ("bfloat16", bfloat16, "SM80_16x8x16_F32BF16BF16F32_TN"),
        ("tf32", np.float32, "SM80_16x8x8_F32TF32TF32F32_TN"),
        ("float64", np.float64, "SM90_16x8x4_F64F64F64F64_TN"),
    ],
)
def test_mma_layout(atoms, name, dtype, atom):
    atom = getattr(atoms, atom)
    m, n, k = atom.shape_mnk
    a, b = whole_numbers(0, (m, k), dtype), whole_numbers(1, (n, k), dtype)
    c = whole_numbers(2, (m, n), np.float64 if name == "float64" else np.float32)
    result = mma(name, deal(a, atom.a_layout), deal(b, atom.b_layout), deal(c, atom.c_layout))
    expected = a.astype(float) @ b.astype(float).T + c
    np.testing.assert_array_equal(result, deal(expected, atom.c_layout))


@pytest.mark.parametrize(
    ("transpose", "atom"), [("false", "SM75_U32x4_LDSM_N"), ("true", "SM75_U16x8_LDSM_T")]
)
def test_ldmatrix_layout(atoms, transpose, atom):
    body = f"""
    auto& rows = shared_memory<Vector<unsigned, 4>[32]>();
    rows[t] = load_vector<Vector<unsigned, 4>>(x + 4 * t);
    __syncthreads();
    load_matrices<{transpose}>(reinterpret_cast<unsigned(*)[4]>(y)[t], rows + t);
    """
    atom = getattr(atoms, atom)
    # Each 16-bit cell holds its own number.
    given, expected = (
        (table(layout)[:, ::16] // 16).astype(np.uint16)
        for layout in (atom.src_layout_bits, atom.dst_layout_bits)
    )
    source = kernel(body, "const unsigned* x, unsigned* y")
    result = run(source, given, result=np.zeros_like(given), shared_bytes=512)
    np.testing.assert_array_equal(result, expected)


def wgmma(name, tiles, sums, add=True):
    """`tiles` is the image in shared memory of A's 64 rows, then B's 128, each of 128 bytes."""
    body = f"""
    auto& chunks = shared_memory<Vector<int, 4>[192 * 8]>();
    for (int i = t; i < 192 * 8; i += THREADS) copy_async<16>(chunks + i, tiles + 4 * i, true);
    float sum[64];
    for (int i = 0; i < 64; ++i) sum[i] = sums[64 * t + i];
    commit_async(), wait_async<0>(), fence_async_proxy(), __syncthreads();
    const auto a = shared_address(chunks) >> 4 | 1 << 16 | 64ull << 32 | 1ull << 62, b = a + 512;
    wgmma_fence();
    for (int k = 0; k < 4; ++k) wgmma_{name}(sum, a + 2 * k, b + 2 * k, k || ADD);
    wgmma_commit(), wgmma_wait<0>();
    for (int i = 0; i < 64; ++i) sums[64 * t + i] = sum[i];
    """
    source = kernel(body, "const int* tiles, float* sums")
    return run(source, tiles, result=sums, threads=128, shared_bytes=192 * 128, ADD=add)


@pytest.mark.parametrize(
    ("name", "dtype", "atom", "add"),
    [
        ("float16", np.float16, "SM90_64x128x16_F32F16F16_SS", True),
        ("bfloat16", bfloat16, "SM90_64x128x16_F32BF16BF16_SS", False),
        ("tf32", np.float32, "SM90_64x128x8_F32TF32TF32_SS", True),
    ],
)
def test_wgmma_layout_and_swizzle(layouts, atoms, name, dtype, atom, add):
    c_layout = getattr(atoms, atom).c_layout
    rows = whole_numbers(0, (192, 128 // np.dtype(dtype).itemsize), dtype)
    swizzle = layouts.Swizzle(3, 4, 3)  # CuTe's K-major SW128 atom, on byte offsets.
    tiles = np.empty(rows.nbytes, np.uint8)
    tiles[[swizzle(byte) for byte in range(rows.nbytes)]] = rows.view(np.uint8).ravel()
    c = whole_numbers(1, (64, 128), np.float32)
    expected = rows[:64].astype(float) @ rows[64:].astype(float).T + add * c
    result = wgmma(name, tiles, deal(c, c_layout, 128), add)
    np.testing.assert_array_equal(result, deal(expected, c_layout, 128))


def uniform_mma(name, dtype, a, b, c):
    """The one value of a product whose operands each hold one value."""
    cells = 4 // np.dtype(dtype).itemsize
    operands = np.full((32, 4 * cells), a, dtype), np.full((32, 2 * cells), b, dtype)
    (value,) = np.unique(mma(name, *operands, np.full((32, 4), c, np.float32)))
    return float(value)


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", bfloat16), ("tf32", np.float32)])
@pytest.mark.parametrize("sign", [1, -1])
def test_tensor_sums_round_toward_zero(name, dtype, sign):
    assert uniform_mma(name, dtype, -sign * TINY, 1, sign) == sign * (1 - 2.0**-24)
    assert uniform_mma(name, dtype, sign * 3 * TINY, 2, sign) == sign
    assert uniform_mma(name, dtype, sign * 2.0**100, 2.0**100, 0) == sign * np.inf


def test_wgmma_sums_round_toward_zero():
    tiles = np.repeat(np.float32([-TINY, 1]), [64 * 32, 128 * 32])
    result = wgmma("tf32", tiles, np.ones((128, 64), np.float32))
    assert (result == 1 - 4 * 2.0**-24).all()


def test_tf32_inputs_are_truncated():
    assert uniform_mma("tf32", np.float32, 1 + 2.0**-10 - 2.0**-23, 1, 0) == 8


def convert(expression, x, source_type, result_type, dtype):
    body = f"for (int i = t; i < CELLS; i += THREADS) y[i] = {expression}(x[i]);"
    source = kernel(body, f"const {source_type}* x, {result_type}* y")
    return run(source, x, result=np.zeros(x.shape, dtype), CELLS=x.size)


def around_ties(dtype, wide):
    """Every finite value of a 16-bit dtype, the ties between them, and each tie's neighbours."""
    positive = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16)
    values = positive.view(dtype).astype(wide)
    steps = np.diff(values)
    ties = values + np.append(steps, steps[-1]) / 2
    near = [values, ties, np.nextafter(ties, wide(0)), np.nextafter(ties, wide(np.inf))]
    return np.concatenate([*near, -np.concatenate(near), [np.inf, -np.inf, np.nan]], dtype=wide)


@pytest.mark.parametrize(
    ("function", "dtype", "wide", "name"),
    [
        ("to_float16", np.float16, np.float32, "float"),
        ("to_float16", np.float16, np.float64, "double"),
        ("to_bfloat16", bfloat16, np.float32, "float"),
    ],
)
def test_narrowing_rounds_to_nearest_even(function, dtype, wide, name):
    x = around_ties(dtype, wide)
    result = convert(function, x, name, "uint16_t", dtype)
    with np.errstate(over="ignore"):
        expected = x.astype(dtype)
    np.testing.assert_array_equal(result[:-1].view(np.uint16), expected[:-1].view(np.uint16))
    assert np.isnan(result[-1])


def test_every_float16_widens_exactly():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    result = convert("float16_to_float", x, "uint16_t", "float", np.float32)
    np.testing.assert_array_equal(result, x.astype(np.float32))


def test_tf32_rounds_ties_away_from_zero():
    step = 2.0**-10
    x = np.float32([1 + step / 2, -1 - step / 2, 1 + step / 2 - 2.0**-23, np.inf, np.nan])
    result = convert("to_tf32", x, "float", "float", np.float32)
    np.testing.assert_array_equal(result, [1 + step, -1 - step, 1, np.inf, np.nan])


def test_double_to_float_toward_zero():
    x = np.array([1 - TINY, TINY - 1, 1 + TINY, 1e300, np.inf, 1e-60])
    result = convert("__double2float_rz", x, "double", "float", np.float32)
    below_one, largest = 1 - 2.0**-24, np.finfo(np.float32).max
    np.testing.assert_array_equal(result, [below_one, -below_one, 1, largest, np.inf, 0])


def test_products_and_sums_round_separately():
    x = np.float32([1 + 2.0**-12, -1 - 2.0**-11])
    assert run(kernel("y[0] = x[0] * x[0] + x[1];"), x, result=np.ones(1, np.float32)) == 0
