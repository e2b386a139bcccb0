// How halo.cu and wgrad.cu hold their factors in shared memory.
//
// A chunk is CHUNK channels of one position, as PARTS vectors of 16 bytes: one row of a matrix
// that `ldmatrix` reads. There are two parts for the high and low halves of a split float32, and
// for the two words of 64-bit cells. With very few channels, a chunk holds those of FOLD
// neighbouring taps of the last axis instead.
#pragma once
#include "indexing.cuh"
#include "tf32x3.cuh"

constexpr int CHUNK = is_half<Factor> ? 8 : 4;
constexpr int PARTS = TF32X3 || sizeof(Factor) == 8 ? 2 : 1;
constexpr int TAP_CELLS = CHUNK / FOLD;
constexpr bool ROUNDED = CORE != Core::fma && same<Factor, float> && !TF32X3;

using Words = Vector<unsigned, 4>;

// Word i of a part.
template <bool IS_SOURCE, class T>
__device__ unsigned encode(const Vector<T, CHUNK>& cells, int part, int i) {
  if constexpr (is_half<T>) {
    return cells[2 * i].bits | unsigned(cells[2 * i + 1].bits) << 16;
  } else if constexpr (same<T, double>) {
    return unsigned(__double_as_longlong(cells[i]) >> 32 * part);
  } else if constexpr (!same<T, float>) {
    return unsigned(cells[i] >> 32 * part);
  } else if constexpr (TF32X3) {
    return __float_as_uint(part ? low_part<IS_SOURCE>(cells[i]) : high_part(cells[i]));
  } else if constexpr (ROUNDED) {
    return __float_as_uint(tf32(cells[i]));
  } else {
    return __float_as_uint(cells[i]);
  }
}

// A chunk's parts are `pitch` apart.
template <bool IS_SOURCE>
__device__ void store_chunk(Words* to, Index pitch, const Vector<Factor, CHUNK>& cells) {
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    store_cells<4>(to[part * pitch].cells,
                   [&](int i) { return encode<IS_SOURCE>(cells, part, i); });
  }
}

// A 32-bit or 64-bit cell, from its word in the first part and in the last.
template <class T = Factor>
__device__ T decode(unsigned first, unsigned last) {
  const int64_t both = int64_t(uint64_t(last) << 32 | first);
  if constexpr (same<T, float>) {
    return TF32X3 ? from_high_part(__uint_as_float(first)) : __uint_as_float(first);
  } else if constexpr (same<T, double>) {
    return __longlong_as_double(both);
  } else {
    return both;
  }
}

template <class T = Factor>
__device__ T load_cell(const Words* chunk, int pitch, int cell) {
  if constexpr (is_half<T>) {
    return reinterpret_cast<const T*>(chunk)[cell];
  } else {
    return decode<T>(chunk[0][cell], chunk[(PARTS - 1) * pitch][cell]);
  }
}
