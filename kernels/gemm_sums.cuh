// What both GEMMs share: a thread's sums, and the second pass over those that came out as NaN.
//
// `Sums` has OWN_ROWS x OWN_COLUMNS of them: `sums(r, c)` is at `row(r)`, `column(c)` of the block.
#pragma once
#include "cells.cuh"

// As the tensor cores lay them out: M x N tiles of 16 x 8, from a warp's corner.
template <class T, int M, int N>
struct MmaSums {
  static constexpr int OWN_ROWS = 2 * M, OWN_COLUMNS = 2 * N;
  int top, left;
  int lane = threadIdx.x % 32;
  T tiles[M][N][4] = {};

  __device__ int row(int r) const { return top + 8 * r + lane / 4; }
  __device__ int column(int c) const { return left + c / 2 * 8 + lane % 4 * 2 + c % 2; }
  __device__ T& operator()(int r, int c) { return tiles[r / 2][c / 2][r % 2 * 2 + c % 2]; }
};

// sum += A B, for factors of 16 bits or in TF32.
template <class T, class Float>
__device__ void mma(Float (&sum)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (same<T, float16_t>) mma_float16(sum, a, b);
  if constexpr (same<T, bfloat16_t>) mma_bfloat16(sum, a, b);
  if constexpr (same<T, float>) mma_tf32(sum, a, b);
}

// `wgmma` reads shared memory by another path than the one that wrote it.
__device__ inline void publish_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_async_proxy();
#endif
}

template <class Sums, class Visit>
__device__ void each_sum(Sums& sums, Visit visit) {
#pragma unroll
  for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) visit(r, c, sums(r, c));
  }
}

// The whole block must call this.
template <class Sums>
__device__ bool block_has_nan(Sums& sums) {
  bool found = false;
  each_sum(sums, [&](int, int, auto sum) { found |= is_nan(sum); });
  return __syncthreads_or(found);
}

// Starts the NaN sums again from zero, and leaves the others as they are, to the bit.
template <class Sums>
struct Repair {
  static_assert(Sums::OWN_COLUMNS <= 32);
  Sums& sums;
  unsigned marks[Sums::OWN_ROWS] = {};  // a bit for each column

  __device__ explicit Repair(Sums& sums) : sums(sums) {
    each_sum(sums, [&](int r, int c, auto& sum) {
      marks[r] |= unsigned(is_nan(sum)) << c;
      if (is_nan(sum)) sum = 0;
    });
  }

  // Adds one term to row r's, in the columns whose bits are set in `present`.
  template <class T>
  __device__ void add(int r, T a, const T (&b)[Sums::OWN_COLUMNS], unsigned present) {
    const unsigned wanted = opaque(marks[r] & present);
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
      if (wanted >> c & 1) sums(r, c) += a * b[c];
    }
  }
};
