// A strided copy that converts: the cast into `out`, and the packing pass before a GEMM.
//
// Columns run along the target's fastest axis; the RANK other axes are flattened into rows, the
// source's fastest last. A thread owns VECTOR columns of one row, and `lanes` threads share a row.
// With few lanes a warp reads and writes whole sectors even while it transposes, so no shared
// memory is needed. Columns that the source lacks are zeros, as is all of a null source.
#include "indexing.cuh"
#include "tf32x3.cuh"

struct Params {
  Divisor lanes, column_blocks, extents[RANK];
  Index block_rows, rows, columns, source_columns;
  Point source_strides, target_strides;
  Index source_step, target_step;  // between columns
  Index low_offset;                // split_tf32: from a high part to its low part
  Index lenient;                   // split_tf32: see `low_part`
};
static_assert(MATCHES_PYTHON(Params{}));

template <Transform HOW, class T>
__device__ void write(T* target, const Params& p, const Vector<Source, VECTOR>& cells) {
  if constexpr (HOW == Transform::split_tf32) {
    // One of the NaNs has a high part of no bits, which gemm.cu would take for padding.
    const auto cell = [&](int i) { return is_nan(cells[i]) ? quiet_nan() : convert<T>(cells[i]); };
    store_cells<VECTOR>(target, [&](int i) { return high_part(cell(i)); });
    store_cells<VECTOR>(target + p.low_offset, [&](int i) {
      return p.lenient ? low_part<true>(cell(i)) : low_part(cell(i));
    });
  } else {
    store_cells<VECTOR>(target, [&](int i) {
      T cell = HOW == Transform::saturate ? saturate<T>(cells[i]) : convert<T>(cells[i]);
      if constexpr (HOW == Transform::negate) cell = -cell;
      if constexpr (HOW == Transform::round_tf32) cell = tf32(cell);
      if constexpr (ADD && !is_half<T>) cell += target[i];
      return cell;
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_kernel(const int* flag, const Source* source, Target* target,
                const __grid_constant__ Params p) {
  Index row = blockIdx.x, own_row = threadIdx.x;
  const Index column = (p.column_blocks.peel(row) * p.lanes.value + p.lanes.peel(own_row)) * VECTOR;
  row = row * p.block_rows + own_row;
  if (unneeded(flag) || row >= p.rows || column >= p.columns) return;

  Point at;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) at[axis] = axis ? p.extents[axis].peel(row) : row;
  const Index from = dot(at, p.source_strides) + column * p.source_step;
  Vector<Source, VECTOR> cells;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    cells[i] = column + i < p.source_columns ? source[from + i * p.source_step] : Source{};
  }
  Target* to = target + dot(at, p.target_strides) + column * p.target_step;
  write<TRANSFORM>(to, p, cells);
}
