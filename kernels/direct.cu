// Convolution with one thread for each output cell. It accepts every problem.
//
// The input gradient is this kernel with TRANSPOSED set. The weight gradient is this kernel on
// swapped geometry; its few cells have long sums, so each is dealt to several slices, whose partial
// sums sum.cu adds up.
#include "convolution.cuh"

struct Params {
  Convolution convolution;
  Numbering numbering;
  Strides result_strides;
  Epilogue epilogue;
  Divisor slices;
  Index slice_stride;
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    direct_kernel(const int* flag, const Source* __restrict__ source,
                  const Weight* __restrict__ weight, const Bias* __restrict__ bias,
                  Result* __restrict__ result, const __grid_constant__ Params p) {
  Index n = thread_number();
  const Index slice = p.slices.peel(n);
  if (unneeded(flag) || n >= p.numbering.cells) return;

  const Cell cell = p.numbering(n);
  const Sum sum = p.convolution.sum(source, weight, cell, slice, p.slices.value);
  result[slice * p.slice_stride + p.result_strides(cell)] =
      p.epilogue(sum, p.epilogue.bias_of(bias, cell.group, cell.channel));
}
