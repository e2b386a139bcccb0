// The second pass of a split sum: adds the slices' partial sums in a fixed order, with no atomics.
//
// A block owns THREADS / ROWS cells. Row r of its threads sums slices r, r + ROWS and so on, and
// row 0 adds the rows in order. Each slice holds its cells densely, in the order of `numbering`.
#include "epilogue.cuh"

constexpr int CELLS = THREADS / ROWS;

struct Params {
  Numbering numbering;
  Strides result_strides;
  Epilogue epilogue;
  Index slices;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

struct Shared {
  Sum rows[ROWS][CELLS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_kernel(const int* flag, const Sum* __restrict__ partial, const Bias* __restrict__ bias,
               Result* __restrict__ result, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const int row = threadIdx.x / CELLS, column = threadIdx.x % CELLS;
  const Index n = Index(blockIdx.x) * CELLS + column;
  const bool real = n < p.numbering.cells;

  Sum sum = 0;
#pragma unroll 8
  for (Index slice = row; real && slice < p.slices; slice += ROWS) {
    sum += partial[slice * p.numbering.cells + n];
  }
  if constexpr (ROWS > 1) {
    auto& rows = shared_memory<Shared>().rows;
    rows[row][column] = sum;
    __syncthreads();
    if (row > 0) return;
    for (int other = 1; other < ROWS; ++other) sum += rows[other][column];
  }
  if (!real) return;
  const Cell cell = p.numbering(n);
  const Result value = p.epilogue(sum, p.epilogue.bias_of(bias, cell.group, cell.channel));
  p.epilogue.store<1>(result + p.result_strides(cell), {value});
}
