// A float32 as two TF32 parts, so that three tensor-core products stand in for one.
#pragma once
#include "cells.cuh"

// Tensor cores drop the last 13 bits, so adding half of their range first makes them round. The
// high part keeps those bits, and with them the whole number.
constexpr unsigned TF32_HALF = 0x1000, TF32_BITS = 0xffffe000;

__device__ inline float quiet_nan() { return __uint_as_float(0x7fc00000); }

__device__ inline float high_part(float value) {
  return __uint_as_float(__float_as_uint(value) + TF32_HALF);
}

__device__ inline float from_high_part(float high) {
  return __uint_as_float(__float_as_uint(high) - TF32_HALF);
}

// NaN where three products would fall short of float32: for Inf and NaN, near either end of the
// range, and for whole numbers that need a low part, since low times low is dropped. That marks
// exactly the sums that must be done again.
//
// It is enough for one factor to mark those. The other is LENIENT: it marks only the 24-bit whole
// numbers, which two parts cannot hold, so that 16-bit pixels stay on the tensor cores.
template <bool LENIENT = false>
__device__ float low_part(float value) {
  const float low = value - __uint_as_float(__float_as_uint(high_part(value)) & TF32_BITS);
  const float size = fabsf(value);
  const bool ordinary = (value == 0) | ((size >= 0x1p-51f) & (size <= 0x1p55f));
  const bool whole =
      LENIENT ? (size >= 0x1p23f) & (size < 0x1p24f) : (low != 0) & (value == rintf(value));
  return ordinary & !whole ? high_part(low) : quiet_nan();
}

// Tensor cores round toward zero, so they only add a short run of products, the small ones first,
// and the long sum is kept in ordinary arithmetic. Templates, for cards without TF32.
template <class Float>
__device__ void mma_low_products(Float (&run)[4], const unsigned (&a_high)[4],
                                 const unsigned (&a_low)[4], const unsigned (&b_high)[2],
                                 const unsigned (&b_low)[2]) {
  mma_tf32(run, a_low, b_high);
  mma_tf32(run, a_high, b_low);
}

__device__ inline void add_run(float (&sum)[4], const float (&run)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum[i] += run[i];
    pin_register(sum[i]);  // Or else the additions are put off, and the runs spill.
  }
}

// sum += A B, as a run of one step.
template <class Float>
__device__ void mma_tf32x3(Float (&sum)[4], const unsigned (&a_high)[4], const unsigned (&a_low)[4],
                           const unsigned (&b_high)[2], const unsigned (&b_low)[2]) {
  Float run[4] = {};
  mma_low_products(run, a_high, a_low, b_high, b_low);
  mma_tf32(run, a_high, b_high);
  add_run(sum, run);
}
