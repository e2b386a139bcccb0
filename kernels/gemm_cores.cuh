// The replaceable part of the implicit GEMM: sums += A B for one pair of shared tiles.
//
// A core has `multiply(a, b, refill)`, which calls `refill()` where its instructions cost least,
// `finish()`, and the thread's `sums`, as in gemm_sums.cuh.
// A warp, or for `wgmma` a warpgroup, owns WARP_ROWS x WARP_COLUMNS of them.
// IN_FLIGHT says how many earlier tiles may still be in use when `multiply` returns.
//
// With TF32X3, each float32 is a high and a low TF32 part, and every 16 terms of a tile are the
// high parts of 8 real terms followed by their low parts.
#pragma once
#include "gemm_sums.cuh"
#include "gemm_tile.cuh"
#include "tf32x3.cuh"

constexpr int STEP = 2 * CHUNK;  // terms in one tensor-core instruction: 32 bytes

struct Corner {
  static constexpr int TEAM = CORE == Core::wgmma ? 128 : 32;
  static_assert(ROWS / WARP_ROWS * (COLUMNS / WARP_COLUMNS) * TEAM == THREADS);
  const int top = threadIdx.x / TEAM / (COLUMNS / WARP_COLUMNS) * WARP_ROWS;
  const int left = threadIdx.x / TEAM % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
};

// Ordinary multiply-adds. A warp's lanes form a 4 x 8 grid, and each takes every 4th row and every
// 8th column, a cell at a time or a chunk at a time, so that a warp's loads are adjacent.
template <class T>
struct FmaCore : Corner {
  static constexpr int IN_FLIGHT = 0, M = WARP_ROWS / 4, N = WARP_COLUMNS / 8;

  template <int LANES>
  __device__ static int own(int lane, int i) {
    return TERMS_ADJACENT ? lane + LANES * i : (lane + LANES * (i / CHUNK)) * CHUNK + i % CHUNK;
  }

  struct Sums : Corner {
    static constexpr int OWN_ROWS = M, OWN_COLUMNS = N;
    T cells[M][N] = {};

    __device__ int row(int r) const { return top + own<4>(lane / 8, r); }
    __device__ int column(int c) const { return left + own<8>(lane % 8, c); }
    __device__ T& operator()(int r, int c) { return cells[r][c]; }
  } sums;

  // `cells[i][k]` is term `first + k` of the thread's row i.
  template <int LANES, int COUNT, class AnyTile>
  __device__ static void load(T (&cells)[COUNT][CHUNK], AnyTile& tile, int corner, int lane,
                              int first) {
#pragma unroll
    for (int n = 0; n < COUNT; ++n) {
      const int i = TERMS_ADJACENT ? n : n / CHUNK * CHUNK, k = TERMS_ADJACENT ? 0 : n % CHUNK;
      const auto chunk = load_cells<CHUNK>(
          tile.at({corner + own<LANES>(lane, 0), 0}, {own<LANES>(0, i), first + k}));
#pragma unroll
      for (int e = 0; e < CHUNK; ++e) (TERMS_ADJACENT ? cells[i][e] : cells[i + e][k]) = chunk[e];
    }
  }

  template <class Refill>
  __device__ void multiply(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, Refill refill) {
    refill();
#pragma unroll
    for (int first = 0; first < DEPTH; first += CHUNK) {
      T a[M][CHUNK], b[N][CHUNK];
      load<4>(a, a_tile, top, lane / 8, first);
      load<8>(b, b_tile, left, lane % 8, first);
#pragma unroll
      for (int k = 0; k < CHUNK; ++k) {
#pragma unroll
        for (int n = 0; n < M * N; ++n) sums(n / N, n % N) += a[n / N][k] * b[n % N][k];
      }
    }
  }

  __device__ void finish() {}
};

// `mma.sync` on 16 x 8 tiles, for float16, bfloat16, TF32 and float64. Any order of the terms will
// do if A and B agree, so where `ldmatrix` cannot serve, lanes take the terms that do not conflict.
template <class T>
struct MmaCore : Corner {
  static constexpr int IN_FLIGHT = 0, M = WARP_ROWS / 16, N = WARP_COLUMNS / 8;
  MmaSums<Sum, M, N> sums{top, left};

  // One step of 16 rows: A's four registers, or two registers for each of two B's.
  template <bool IS_A, class AnyTile>
  __device__ void load(unsigned (&words)[4], AnyTile& tile, int first, int step) const {
    const int corner = IS_A ? top : left;
    const auto row_of = [](int word) { return 8 * (IS_A ? word % 2 : word / 2); };
    const auto half_of = [](int word) { return IS_A ? word / 2 : word % 2; };
    if constexpr (TERMS_ADJACENT || is_half<T>) {
      Spot line{corner + row_of(lane / 8), half_of(lane / 8) * CHUNK};
      (TERMS_ADJACENT ? line.row : line.term) += lane % 8;
      load_matrices<!TERMS_ADJACENT>(words, tile.at(line, {first, step * STEP}));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Spot word{first + row_of(i), step * STEP + half_of(i)};
        words[i] = __float_as_uint(*tile.at({corner + g, 2 * t}, word));
      }
    }
    if constexpr (same<T, float> && !TF32X3) {
      // Tensor cores truncate to TF32. Growing each cell by what that takes away on average rounds
      // without bias in one instruction, and keeps Inf, NaN and every value that TF32 holds.
      // Rounding the product toward zero keeps the largest floats finite.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = __float_as_uint(__fmul_rz(__uint_as_float(words[i]), 0x1.0017p0f));
    }
  }

  struct Fragments {
    unsigned a[M][4], b[N][2];
  };

  __device__ Fragments load(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, int step) const {
    Fragments f;
#pragma unroll
    for (int m = 0; m < M; ++m) load<true>(f.a[m], a_tile, 16 * m, step);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      unsigned words[4];
      load<false>(words, b_tile, 8 * n, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) f.b[n + i / 2][i % 2] = words[i];
    }
    return f;
  }

  template <class Refill>
  __device__ void multiply(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, Refill refill) {
    if constexpr (same<T, double>) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int own = TERMS_ADJACENT ? t % 2 + t / 2 * 8 : 2 * t;
        const int term = TERMS_ADJACENT ? 2 * step : step % 2 + step / 2 * 8;
        T a[M][2], b[N];
#pragma unroll
        for (int m = 0; m < 2 * M; ++m) a[m / 2][m % 2] = *a_tile.at({top + g, own}, {8 * m, term});
#pragma unroll
        for (int n = 0; n < N; ++n) b[n] = *b_tile.at({left + g, own}, {8 * n, term});
#pragma unroll
        for (int i = 0; i < M * N; ++i) mma_float64(sums.tiles[i / N][i % N], a[i / N], b[i % N]);
        if (step == 0) refill();
      }
    } else if constexpr (TF32X3) {
#pragma unroll
      for (int step = 0; step < 4; step += 2) {
        const Fragments high = load(a_tile, b_tile, step), low = load(a_tile, b_tile, step + 1);
#pragma unroll
        for (int i = 0; i < M * N; ++i) {
          const int m = i / N, n = i % N;
          mma_tf32x3(sums.tiles[m][n], high.a[m], low.a[m], high.b[n], low.b[n]);
        }
        if (step == 0) refill();
      }
    } else {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const Fragments f = load(a_tile, b_tile, step);
#pragma unroll
        for (int i = 0; i < M * N; ++i) mma<T>(sums.tiles[i / N][i % N], f.a[i / N], f.b[i % N]);
        if (step == 0) refill();
      }
    }
  }

  __device__ void finish() {}
};

template <class T>
struct WgmmaCore;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Hopper's `wgmma` on 64 x 128 tiles, straight from shared memory. One tile's instructions stay in
// flight while the block waits for, and starts copying, later tiles.
template <class T>
struct WgmmaCore : Corner {
  static_assert(TERMS_ADJACENT && WARP_ROWS == 64);
  static constexpr int IN_FLIGHT = 1, N = WARP_COLUMNS / 128;
  MmaSums<float, 1, 16 * N> sums{top + int(threadIdx.x % 128 / 32 * 16), left};
  float run[64] = {};  // TF32X3: the sums of the last tile alone

  // The address, 8 lines between groups of rows, and the 128-byte swizzle.
  __device__ static uint64_t descriptor(const T* line, int step) {
    const uint64_t address = (shared_address(line) + 32 * step) & 0x3ffff;
    return address >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
  }

  // The sums of one instruction.
  __device__ auto& tile(int n) { return reinterpret_cast<float (&)[64]>(sums.tiles[0][16 * n]); }

  __device__ static void pin(float (&cells)[64]) {
#pragma unroll
    for (int i = 0; i < 64; ++i) pin_register(cells[i]);
  }

  template <class Refill>
  __device__ void multiply(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, Refill refill) {
    const auto start = [&](float (&into)[64], int n, int a_step, int b_step, bool add) {
      const uint64_t a = descriptor(a_tile.cells + top * DEPTH, a_step);
      const uint64_t b = descriptor(b_tile.cells + (left + 128 * n) * DEPTH, b_step);
      if constexpr (same<T, float16_t>) wgmma_float16(into, a, b, add);
      if constexpr (same<T, bfloat16_t>) wgmma_bfloat16(into, a, b, add);
      if constexpr (same<T, float>) wgmma_tf32(into, a, b, add);
    };
    if constexpr (TF32X3) finish();
    wgmma_fence();
    if constexpr (TF32X3) {
#pragma unroll
      for (int step = 0; step < 4; ++step) start(run, 0, step, step ^ 1, step > 0);
      start(run, 0, 0, 0, true);
      start(run, 0, 2, 2, true);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) start(tile(i % N), i % N, i / N, i / N, true);
    }
    wgmma_commit();
    refill();
    wgmma_wait<IN_FLIGHT>();
  }

  __device__ void finish() {
    wgmma_wait<0>();
    if constexpr (TF32X3) {
      pin(run);
#pragma unroll
      for (int i = 0; i < 64; ++i) tile(0)[i] += run[i];
      pin(tile(0));
    } else {
#pragma unroll
      for (int n = 0; n < N; ++n) pin(tile(n));
    }
  }
};

#endif

using Multiplier = Either<CORE == Core::fma, FmaCore<Factor>,
                          Either<CORE == Core::mma, MmaCore<Factor>, WgmmaCore<Factor>>>;
