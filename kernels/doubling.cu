// A complex weight as the real one with twice the filters and channels: each cell becomes the
// matrix [[re, im], [im, re]], with the `im` of one row negated. A thread owns one real cell.
#include "indexing.cuh"

struct Params {
  Numbering numbering;  // of the result, which is dense
  Strides strides;      // of the real parts
  Index negated_row;
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    doubling_kernel(const int* flag, const Weight* __restrict__ parts, Result* __restrict__ result,
                    const __grid_constant__ Params p) {
  const Index n = thread_number();
  if (unneeded(flag) || n >= p.numbering.cells) return;
  const auto [group, filter, channel, tap] = p.numbering(n);
  const Index row = filter % 2, imaginary = row != channel % 2;
  const Result part = parts[p.strides({group, filter / 2, channel / 2, tap}) + imaginary];
  result[n] = imaginary && row == p.negated_row ? -part : part;
}
