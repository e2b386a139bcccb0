// The indices of a maximum that took two passes. A thread owns one output.
//
// The second pass names a cell of the array between them, for which the first has named a cell of
// the input. `indices` holds the former, and is left with the latter.
#include "indexing.cuh"

struct Params {
  Numbering numbering;
  Divisor extents[RANK];  // of the array between the passes
  Strides first_strides, index_strides;
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    gather_kernel(const int* flag, const int64_t* __restrict__ first, int64_t* __restrict__ indices,
                  const __grid_constant__ Params p) {
  if (unneeded(flag) || thread_number() >= p.numbering.cells) return;
  Cell cell = p.numbering(thread_number());
  int64_t& index = indices[p.index_strides(cell)];
  Index between = Index(index);
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) cell.point[axis] = p.extents[axis].peel(between);
  index = first[p.first_strides(cell)];
}
