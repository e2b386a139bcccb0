// The adjoint of a padding mode: adds the gradient of each padded position to the real cell that
// it stands for.
//
// A thread owns one real cell and gathers. Sums nest with the last axis innermost, each over
// ascending positions, which is part of the reproducible order.
#include "summation.cuh"
#include "window.cuh"

struct Params {
  Numbering numbering;
  Strides padded_strides, result_strides;
  Point start, stop;         // the positions that `padded` holds
  Point safe_from, safe_to;  // cells that no padding stands for
};
static_assert(MATCHES_PYTHON(Params{}));

template <int AXIS>
__device__ Sum fold(const Sum* padded, const Point& at, const Params& p) {
  if constexpr (AXIS == RANK) {
    return *padded;
  } else {
    const Index cell = at[AXIS], size = p.numbering.extents[AXIS].value;
    const Index start = p.start[AXIS], stop = p.stop[AXIS];
    const bool alone = cell >= p.safe_from[AXIS] && cell < p.safe_to[AXIS];
    Total sum;
    // Try the padding before the cells, the cell itself, and the padding after them.
    Index position = alone ? cell : start;
    while (position < stop) {
      if (position >= 0 && position < cell) position = cell;
      if (position >= start && position < stop &&
          source_cell(position, size, mode_of(AXIS)) == cell) {
        const Index offset = (position - start) * p.padded_strides.spatial[AXIS];
        const Sum term = fold<AXIS + 1>(padded + offset, at, p);
        if (RUN == 0 || term != 0) sum += term;  // Zeros do not count towards a run.
      }
      if (alone) break;
      position = position >= cell ? max(position + 1, size) : position + 1;
    }
    return sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fold_kernel(const int* flag, const Sum* __restrict__ padded, Result* __restrict__ result,
                const __grid_constant__ Params p) {
  const Index n = thread_number();
  if (unneeded(flag) || n >= p.numbering.cells) return;
  const Cell cell = p.numbering(n);
  const Sum* plane = padded + p.padded_strides({cell.sample, cell.group, cell.channel, {}});
  result[p.result_strides(cell)] = convert<Result>(fold<0>(plane, cell.point, p));
}
