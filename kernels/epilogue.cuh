// The end of every convolution: the bias, ReLU, and the one rounding to the result's dtype.
#pragma once
#include "indexing.cuh"

struct Epilogue {
  Index group_stride, filter_stride, relu;

  __device__ Sum bias_of(const Bias* bias, Index group, Index filter) const {
    return bias ? convert<Sum>(bias[group * group_stride + filter * filter_stride]) : Sum(0);
  }

  __device__ Result operator()(Sum sum, Sum bias) const {
    const Sum total = sum + bias, floor = relu ? Sum(0) : lowest<Sum>();
    return saturate<Result>(total < floor ? floor : total);  // NaN is below nothing.
  }
};
