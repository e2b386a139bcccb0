// The end of every convolution: the bias, ReLU, and the one rounding to the result's dtype.
#pragma once
#include "indexing.cuh"

struct Epilogue {
  Index group_stride, filter_stride, relu;
  Index only_nans;  // whether to replace just the NaNs that an earlier launch left in the result

  __device__ Sum bias_of(const Bias* bias, Index group, Index filter) const {
    return bias ? convert<Sum>(bias[group * group_stride + filter * filter_stride]) : Sum(0);
  }

  __device__ Result operator()(Sum sum, Sum bias) const {
    const Sum total = sum + bias, floor = relu ? Sum(0) : lowest<Sum>();
    return convert<Result>(total < floor ? floor : total);  // NaN is below nothing.
  }

  template <int N>
  __device__ void store(Result* to, Vector<Result, N> cells) const {
    if (only_nans) {
      const auto old = load_cells<N>(to);
#pragma unroll
      for (int i = 0; i < N; ++i) cells[i] = is_nan(old[i]) ? cells[i] : old[i];
    }
    store_vector(to, cells);
  }
};
