// How halo.cu marks its weights and numbers its columns. halo_weights.cu packs to match.
#pragma once
#include "chunks.cuh"

// A factor of -0 fills a place where the convolution has no term. Its own zeros become +0.
template <class T>
__device__ T present_if(bool real, T factor) {
  return !real ? convert<T>(__uint_as_float(0x80000000)) : convert<Sum>(factor) == 0 ? T{} : factor;
}

template <class T>
__device__ bool is_absent(T factor) {
  return __double_as_longlong(factor) == __double_as_longlong(-0.0);
}

// A column is a filter and, in a transposed convolution, a remainder of each stride.
struct Column {
  Index group, filter;  // the group counts from the first of its bundle
  Point remainder;
  bool real;
};

// Small groups are multiplied several at a time, as a bundle with a block-diagonal weight.
struct Columns {
  Index count;
  Divisor bundled, filters, upsampling[RANK];

  // In the order of the result's memory.
  __device__ Column operator()(Index n) const {
    Column column{0, 0, {}, n < count};
    const auto peel_filter = [&] {
      column.filter = filters.peel(n);
      column.group = bundled.peel(n);
    };
    if (CHANNELS_LAST) peel_filter();
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a)
      column.remainder[a] = TRANSPOSED ? upsampling[a].peel(n) : 0;
    if (!CHANNELS_LAST) peel_filter();
    return column;
  }
};
