// The last step of omitting NaN: each result from its window's value and validity.
// gpuconv/_core/missing.py has the method. A thread owns one cell of the result.
//
// The validity's samples follow the values' samples, in `planes`, `pooled` and `found` alike.
#include "convolution.cuh"

struct Params {
  Convolution convolution;  // of `planes`, for summing a doubtful window again
  Numbering numbering;
  Strides pooled_strides, result_strides, index_strides;
  Epilogue epilogue;
  Index samples, filters;
  Index divisor;  // of an average, or 0 to count
};
static_assert(MATCHES_PYTHON(Params{}));

constexpr Sum SMALLEST_NORMAL = same<Sum, float> ? 0x1p-126 : 0x1p-1022;

// `totals`, `weight` and `bias` are a convolution's. `found` and `indices` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    rescale_kernel(const int* flag, const Source* __restrict__ pooled,
                   const Source* __restrict__ planes, const Weight* __restrict__ weight,
                   const Sum* __restrict__ totals, const Bias* __restrict__ bias,
                   const int64_t* __restrict__ found, Result* __restrict__ result,
                   int64_t* __restrict__ indices, const __grid_constant__ Params p) {
  if (unneeded(flag) || thread_number() >= p.numbering.cells) return;
  const Cell cell = p.numbering(thread_number());
  const Cell twin = {cell.sample + p.samples, cell.group, cell.channel, cell.point};
  Sum value = convert<Sum>(pooled[p.pooled_strides(cell)]);
  Sum valid = convert<Sum>(pooled[p.pooled_strides(twin)]);
  const Sum nan = __uint_as_float(0x7fc00000);

  if constexpr (OP == Op::convolve) {
    const Sum total = totals[cell.group * p.filters + cell.channel];
    if (DOUBTFUL_SHARE > 0 && valid < Sum(DOUBTFUL_SHARE) * total) {
      valid = p.convolution.sum(planes, weight, twin);
      if (valid > 0) value = p.convolution.sum(planes, weight, cell);
    }
    // A window that has all of its weight keeps its sum. A subnormal weight has too few digits.
    if (valid != total || total == 0) value = valid < SMALLEST_NORMAL ? nan : value / valid * total;
    result[p.result_strides(cell)] =
        p.epilogue(value, p.epilogue.bias_of(bias, cell.group, cell.channel));
  } else {
    if (OP == Op::mean) value /= p.divisor ? Sum(p.divisor) : valid;
    result[p.result_strides(cell)] = convert<Result>(valid == 0 ? nan : value);
    // A valid cell that is as low as a blank must still beat it.
    const bool blank = value == -SIGN * Sum(__uint_as_float(0x7f800000));
    if (indices) indices[p.index_strides(cell)] = found[p.pooled_strides(blank ? twin : cell)];
  }
}
