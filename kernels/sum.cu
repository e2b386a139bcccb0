// The second pass of split-K: adds the partial sums in a fixed order, with no atomics.
//
// A block's threads are `rows` rows of `width` cells. Row r adds splits r, r + rows and so on, and
// row 0 adds the rows in order. Each split holds its cells densely, in the order of `numbering`.
#include "epilogue.cuh"

struct Params {
  Numbering numbering;
  Strides result_strides;
  Epilogue epilogue;
  Divisor width;
  Index rows, splits;
};
static_assert(MATCHES_PYTHON(Params{}));

struct Shared {
  Total totals[THREADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_kernel(const int* flag, const Sum* __restrict__ partial, const Bias* __restrict__ bias,
               Result* __restrict__ result, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  Index row = threadIdx.x;
  const Index column = p.width.peel(row), n = Index(blockIdx.x) * p.width.value + column;
  const bool real = n < p.numbering.cells;

  // Splits beyond the last add zeros, which change no bit of a sum that starts at +0.
  constexpr int BATCH = 8;
  Total total = 0;
  for (Index first = row; real && first < p.splits; first += BATCH * p.rows) {
    Sum batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Index split = first + i * p.rows;
      batch[i] = split < p.splits ? partial[split * p.numbering.cells + n] : Sum(0);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) total += batch[i];
  }
  if (p.rows > 1) {
    auto& totals = shared_memory<Shared>().totals;
    totals[threadIdx.x] = total;
    __syncthreads();
    if (row > 0) return;
    for (Index other = 1; other < p.rows; ++other) total += totals[other * p.width.value + column];
  }
  if (!real) return;
  const Cell cell = p.numbering(n);
  result[p.result_strides(cell)] =
      p.epilogue(Sum(total), p.epilogue.bias_of(bias, cell.group, cell.channel));
}
