// The replaceable part of the implicit GEMM: sums += A B for one pair of shared tiles.
//
// A core has `multiply(a, b, refill)`, which calls `refill()` where its instructions cost least,
// `finish()`, and `each(visit)`, which calls `visit(row, column, sum)` for the thread's sums.
// A warp, or for `wgmma` a warpgroup, owns WARP_ROWS x WARP_COLUMNS of them.
// IN_FLIGHT says how many earlier tiles may still be in use when `multiply` returns.
//
// With SPLIT, each float32 is a high and a low TF32 part, and every 16 terms of a tile are the high
// parts of 8 real terms followed by their low parts. Tensor cores round their sums toward zero, so
// only short runs are summed there, small products first, and then added up in float32.
#pragma once
#include "gemm_tile.cuh"

constexpr int STEP = 2 * CHUNK;  // terms in one tensor-core instruction: 32 bytes

struct Corner {
  static constexpr int TEAM = CORE == Core::wgmma ? 128 : 32;
  static_assert(ROWS / WARP_ROWS * (COLUMNS / WARP_COLUMNS) * TEAM == THREADS);
  const int row = threadIdx.x / TEAM / (COLUMNS / WARP_COLUMNS) * WARP_ROWS;
  const int column = threadIdx.x / TEAM % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
};

// Ordinary multiply-adds. A warp's lanes form a 4 x 8 grid, and each takes every 4th row and every
// 8th column, a cell at a time or a chunk at a time, so that a warp's loads are adjacent.
template <class T>
struct FmaCore : Corner {
  static constexpr int IN_FLIGHT = 0, M = WARP_ROWS / 4, N = WARP_COLUMNS / 8;
  T sums[M][N] = {};

  template <int LANES>
  __device__ static int own(int lane, int i) {
    return TERMS_ADJACENT ? lane + LANES * i : (lane + LANES * (i / CHUNK)) * CHUNK + i % CHUNK;
  }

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
      load<4>(a, a_tile, row, lane / 8, first);
      load<8>(b, b_tile, column, lane % 8, first);
#pragma unroll
      for (int k = 0; k < CHUNK; ++k) {
#pragma unroll
        for (int n = 0; n < M * N; ++n) sums[n / N][n % N] += a[n / N][k] * b[n % N][k];
      }
    }
  }

  __device__ void finish() {}

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int n = 0; n < M * N; ++n) {
      visit(row + own<4>(lane / 8, n / N), column + own<8>(lane % 8, n % N), sums[n / N][n % N]);
    }
  }
};

// `mma.sync` on 16 x 8 tiles, for float16, bfloat16, TF32 and float64. Any order of the terms will
// do if A and B agree, so where `ldmatrix` cannot serve, lanes take the terms that do not conflict.
template <class T>
struct MmaCore : Corner {
  static constexpr int IN_FLIGHT = 0, M = WARP_ROWS / 16, N = WARP_COLUMNS / 8;
  Either<same<T, double>, double, float> sums[M][N][4] = {};

  // One step of 16 rows: A's four registers, or two registers for each of two B's.
  template <bool IS_A, class AnyTile>
  __device__ void load(unsigned (&words)[4], AnyTile& tile, int first, int step) const {
    const int corner = IS_A ? row : column;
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
    if constexpr (same<T, float> && !SPLIT) {
      // Tensor cores truncate to TF32. Growing each cell by what that takes away on average rounds
      // without bias in one instruction, and keeps Inf, NaN and every value that TF32 holds.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = __float_as_uint(__uint_as_float(words[i]) * 0x1.0017p0f);
    }
  }

  struct Fragments {
    unsigned a[M][4], b[N / 2][4];
  };

  __device__ Fragments load(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, int step) const {
    Fragments f;
#pragma unroll
    for (int m = 0; m < M; ++m) load<true>(f.a[m], a_tile, 16 * m, step);
#pragma unroll
    for (int n = 0; n < N / 2; ++n) load<false>(f.b[n], b_tile, 16 * n, step);
    return f;
  }

  template <class Float>
  __device__ static void mma(Float (&sum)[4], const Fragments& left, const Fragments& right, int m,
                             int n) {
    const unsigned b[2] = {right.b[n / 2][n % 2 * 2], right.b[n / 2][n % 2 * 2 + 1]};
    if constexpr (same<T, float16_t>) mma_float16(sum, left.a[m], b);
    if constexpr (same<T, bfloat16_t>) mma_bfloat16(sum, left.a[m], b);
    if constexpr (same<T, float>) mma_tf32(sum, left.a[m], b);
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
        for (int m = 0; m < 2 * M; ++m) a[m / 2][m % 2] = *a_tile.at({row + g, own}, {8 * m, term});
#pragma unroll
        for (int n = 0; n < N; ++n) b[n] = *b_tile.at({column + g, own}, {8 * n, term});
#pragma unroll
        for (int i = 0; i < M * N; ++i) mma_float64(sums[i / N][i % N], a[i / N], b[i % N]);
        if (step == 0) refill();
      }
    } else if constexpr (SPLIT) {
#pragma unroll
      for (int step = 0; step < 4; step += 2) {
        const Fragments high = load(a_tile, b_tile, step), low = load(a_tile, b_tile, step + 1);
#pragma unroll
        for (int i = 0; i < M * N; ++i) {
          T run[4] = {};
          mma(run, low, high, i / N, i % N);
          mma(run, high, low, i / N, i % N);
          mma(run, high, high, i / N, i % N);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[i / N][i % N][e] += run[e];
        }
        if (step == 0) refill();
      }
    } else {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const Fragments f = load(a_tile, b_tile, step);
#pragma unroll
        for (int i = 0; i < M * N; ++i) mma(sums[i / N][i % N], f, f, i / N, i % N);
        if (step == 0) refill();
      }
    }
  }

  __device__ void finish() {}

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < M * N * 4; ++i) {
      const int m = i / (4 * N), n = i / 4 % N, e = i % 4;
      visit(row + 16 * m + g + 8 * (e / 2), column + 8 * n + 2 * t + e % 2, sums[m][n][e]);
    }
  }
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
  float sums[N][64] = {};
  float run[64] = {};  // SPLIT: the sums of the last tile alone

  // The address, 8 lines between groups of rows, and the 128-byte swizzle.
  __device__ static uint64_t descriptor(const T* line, int step) {
    const uint64_t address = (shared_address(line) + 32 * step) & 0x3ffff;
    return address >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
  }

  __device__ static void pin(float (&cells)[64]) {
#pragma unroll
    for (int i = 0; i < 64; ++i) pin_register(cells[i]);
  }

  template <class Refill>
  __device__ void multiply(Tile<ROWS>& a_tile, Tile<COLUMNS>& b_tile, Refill refill) {
    const auto start = [&](float (&into)[64], int n, int a_step, int b_step, bool add) {
      const uint64_t a = descriptor(a_tile.cells + row * DEPTH, a_step);
      const uint64_t b = descriptor(b_tile.cells + (column + 128 * n) * DEPTH, b_step);
      if constexpr (same<T, float16_t>) wgmma_float16(into, a, b, add);
      if constexpr (same<T, bfloat16_t>) wgmma_bfloat16(into, a, b, add);
      if constexpr (same<T, float>) wgmma_tf32(into, a, b, add);
    };
    if constexpr (SPLIT) finish();
    wgmma_fence();
    if constexpr (SPLIT) {
#pragma unroll
      for (int step = 0; step < 4; ++step) start(run, 0, step, step ^ 1, step > 0);
      start(run, 0, 0, 0, true);
      start(run, 0, 2, 2, true);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) start(sums[i % N], i % N, i / N, i / N, true);
    }
    wgmma_commit();
    refill();
    wgmma_wait<IN_FLIGHT>();
  }

  __device__ void finish() {
    wgmma_wait<0>();
    if constexpr (SPLIT) {
      pin(run);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[0][i] += run[i];
      pin(sums[0]);
    } else {
#pragma unroll
      for (int n = 0; n < N; ++n) pin(sums[n]);
    }
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
    const int top = row + threadIdx.x % 128 / 32 * 16 + g;
#pragma unroll
    for (int i = 0; i < 64 * N; ++i) {
      visit(top + 8 * (i / 2 % 2), column + 8 * (i / 4) + 2 * t + i % 2, sums[i / 64][i % 64]);
    }
  }
};

#endif

using Multiplier = Either<CORE == Core::fma, FmaCore<Factor>,
                          Either<CORE == Core::mma, MmaCore<Factor>, WgmmaCore<Factor>>>;

// `wgmma` reads shared memory by another path than the one that wrote it.
__device__ inline void publish_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_async_proxy();
#endif
}
