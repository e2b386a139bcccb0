// A strided copy that converts: the cast into `out`, and the packing pass before a GEMM.
//
// Columns run along the target's fastest axis; the RANK other axes are flattened into rows, the
// source's fastest last. A thread owns VECTOR columns of one row, and LANES threads share a row.
// With few LANES a warp reads and writes whole sectors even while it transposes, so no shared
// memory is needed. Columns that the source lacks are zeros, as is all of a null source.
#include "indexing.cuh"

struct Params {
  Divisor column_blocks, extents[RANK];
  Index rows, columns, source_columns;
  Point source_strides, target_strides;
  Index source_step, target_step;  // between columns
  Index low_offset;                // split_tf32: from a high part to its low part
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// Whether three TF32 products would fall short of float32: for Inf and NaN, near either end of the
// range, and for whole numbers that need a low part, since low times low is dropped.
__device__ inline bool needs_float32(float value, float low) {
  const float size = fabsf(value);
  const bool ordinary = (value == 0) | ((size >= 0x1p-51f) & (size <= 0x1p55f));
  return !ordinary | ((low != 0) & (value == rintf(value)));
}

// A cell that needs float32 becomes NaN, which marks exactly the outputs that must be done again.
template <class T>
__device__ void split(T* target, Index low_offset, const Vector<Source, VECTOR>& cells,
                      int* alarm) {
  Vector<T, VECTOR> high, low;
  bool marked = false;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const T cell = convert<T>(cells[i]), rounded = tf32(cell);
    const bool mark = needs_float32(cell, cell - rounded);
    high[i] = mark ? __uint_as_float(0x7fc00000) : rounded;
    low[i] = tf32(cell - rounded);
    marked |= mark;
  }
  store_vector(target, high);
  store_vector(target + low_offset, low);
  if (marked) *alarm = 1;
}

template <Transform HOW, class T>
__device__ void write(T* target, Index low_offset, const Vector<Source, VECTOR>& cells,
                      int* alarm) {
  if constexpr (HOW == Transform::split_tf32) {
    split(target, low_offset, cells, alarm);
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
    copy_kernel(const int* flag, const Source* source, Target* target, int* alarm,
                const __grid_constant__ Params p) {
  Index row = blockIdx.x;
  const Index column = (p.column_blocks.peel(row) * LANES + threadIdx.x % LANES) * VECTOR;
  row = row * (THREADS / LANES) + threadIdx.x / LANES;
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
  write<TRANSFORM>(to, p.low_offset, cells, alarm);
}
