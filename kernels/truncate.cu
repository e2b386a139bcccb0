// Rounds dense float sums towards zero into dense integers, and sets `misfit` if one is NaN or out
// of range. Each sum first moves away from zero by 2^-slack_bits, unless that is 0.
//
// A thread owns CELLS cells, THREADS apart.
#include "indexing.cuh"

struct Params {
  Index cells, slack_bits;
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    truncate_kernel(const int* flag, const Sum* __restrict__ sums, Result* __restrict__ result,
                    int* misfit, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const double slack = p.slack_bits ? __longlong_as_double(int64_t(1023 - p.slack_bits) << 52) : 0;
  const Index first = Index(blockIdx.x) * THREADS * CELLS + threadIdx.x;
  double cells[CELLS];
#pragma unroll
  for (int i = 0; i < CELLS; ++i) cells[i] = sums[min(first + i * THREADS, p.cells - 1)];
#pragma unroll
  for (int i = 0; i < CELLS; ++i) {
    const double sum = cells[i] + (cells[i] < 0 ? -slack : slack);
    // Written so that it holds for 64 bits too, where a float64 cannot step by one.
    const bool fits = sum - double(lowest<Result>()) > -1 && sum < double(highest<Result>()) + 1;
    if (!fits) *misfit = 1;
    if (first + i * THREADS < p.cells) result[first + i * THREADS] = fits ? Result(sum) : 0;
  }
}
