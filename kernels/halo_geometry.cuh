// All that is convolution in halo.cu, worked out once a block into tables in shared memory.
//
// A block's rows are a box of outputs, (sample, *out), whose shape is a run-time choice. Its halo
// is the positions that they read, and a term's position is its row's plus its tap's.
//
// Along an axis, the halo holds `phases` runs of `length` positions, each a stride apart, so that
// neighbouring rows read neighbouring positions at any stride. Tap t reads run t % phases, moved on
// by t / phases * shift.
#pragma once
#include "epilogue.cuh"
#include "halo_format.cuh"
#include "window.cuh"

constexpr int SLAB_CHUNKS = ROUNDS * STEPS * 2;

struct HaloAxis {
  Index size, stride, dilation, before, out;
  Divisor box, boxes;
  Divisor taps, phases, length;
  Index shift, pitch;
  Index lead, tail;  // transposed: the first row's remainders start here, and the last row's stop
};

struct Params {
  HaloAxis axes[RANK];
  Columns columns;
  Strides source_strides, result_strides;  // their groups are bundles
  Epilogue epilogue;
  Index samples, box_samples, sample_pitch, positions;
  Index channels, slabs, split_slabs, split_stride;
  Divisor column_blocks, bundles, sample_boxes;
  Index source_aligned, result_aligned;  // whether 16 bytes of channels can move at once
};
static_assert(MATCHES_PYTHON(Params{}));

constexpr Index PADDING = -highest<Index>() - 1;

// A row's or a column's share of an offset into the result. The cell exists unless both are beyond
// the same edge.
struct alignas(2 * sizeof(Index)) Place {
  Index offset, edges;
};
constexpr int NO_ROW = 1, NO_COLUMN = 2;
constexpr int edge_bits(int axis, bool first, bool last) {
  return (4 * first + 8 * last) << 2 * axis;
}

struct Tables {
  Place rows[ROWS], columns[COLUMNS];
  Sum biases[COLUMNS];
  Index sources[POSITIONS][FOLD];  // of each position's first channel, or PADDING
  int row_positions[ROWS];
  int chunk_positions[SLAB_CHUNKS];  // a tap's, plus POSITIONS for each plane
};

// A block's part of the GEMM.
struct Block {
  const Params& p;
  Index column_block, bundle, sample, split;
  Point corner;

  __device__ explicit Block(const Params& params) : p(params) {
    Index n = blockIdx.x;
    column_block = p.column_blocks.peel(n);
    bundle = p.bundles.peel(n);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) corner[a] = p.axes[a].boxes.peel(n) * p.axes[a].box.value;
    sample = p.sample_boxes.peel(n) * p.box_samples;
    split = n;
  }

  __device__ Index first_slab() const { return split * p.split_slabs; }
  __device__ Index stop_slab() const { return min(p.slabs, first_slab() + p.split_slabs); }

  __device__ void tabulate(Tables& tables, const Bias* bias) const {
    deal<COLUMNS>([&](int n) { locate_column(tables, n, bias); });
    deal<POSITIONS>([&](int n) { locate_position(tables, n); });
    deal<ROWS>([&](int n) { locate_row(tables, n); });
    deal<SLAB_CHUNKS>([&](int n) { tables.chunk_positions[n] = chunk_position(n); });
  }

 private:
  template <int COUNT, class Visit>
  __device__ static void deal(Visit visit) {
#pragma unroll 4
    for (int n = 0; n < COUNT / THREADS; ++n) visit(n * THREADS + threadIdx.x);
    if (int(threadIdx.x) < COUNT % THREADS) visit(COUNT / THREADS * THREADS + threadIdx.x);
  }

  __device__ void locate_position(Tables& tables, int position) const {
    Index n = position, offset = bundle * p.source_strides.group, last = 0;
    bool real = true;
    const auto step = [&](int a, Index at, Index& offset, bool& real) {
      const Index cell = source_cell(at, p.axes[a].size, mode_of(a));
      real &= cell != NO_CELL;
      offset += cell * p.source_strides.spatial[a];
    };
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const HaloAxis& axis = p.axes[a];
      Index at = (corner[a] + axis.length.peel(n)) * axis.stride - axis.before;
      if (PHASED_AXES >> a & 1)
        at += axis.phases.peel(n) * axis.dilation * (a == RANK - 1 ? FOLD : 1);
      if (a == RANK - 1) {
        last = at;
      } else {
        step(a, at, offset, real);
      }
    }
    real &= n < p.box_samples && sample + n < p.samples;
    offset += (real ? sample + n : 0) * p.source_strides.sample;
#pragma unroll
    for (int tap = 0; tap < FOLD; ++tap) {
      Index whole = offset;
      bool inside = real;
      step(RANK - 1, last + tap * p.axes[RANK - 1].dilation, whole, inside);
      tables.sources[position][tap] = inside ? whole : PADDING;
    }
  }

  // A row beyond the box reads what row 0 does, and is never stored.
  __device__ void locate_row(Tables& tables, int row) const {
    Index n = row, position = 0, edges = NO_COLUMN;
    Cell cell{0, bundle, 0, {}};
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const HaloAxis& axis = p.axes[a];
      const Index own = axis.box.peel(n), at = corner[a] + own;
      position += own * axis.pitch;
      cell.point[a] = TRANSPOSED ? at * p.columns.upsampling[a].value - axis.lead : at;
      if (at >= axis.out) edges |= NO_ROW;
      if (TRANSPOSED) edges |= edge_bits(a, at == 0, at == axis.out - 1);
    }
    if (n >= p.box_samples || sample + n >= p.samples) edges |= NO_ROW;
    cell.sample = min(sample + n, p.samples - 1);
    tables.rows[row] = {p.result_strides(cell) + split * p.split_stride, edges};
    tables.row_positions[row] = n < p.box_samples ? position + n * p.sample_pitch : 0;
  }

  __device__ void locate_column(Tables& tables, int n, const Bias* bias) const {
    const Column column = p.columns(column_block * COLUMNS + n);
    Index edges = NO_ROW | (column.real ? 0 : NO_COLUMN);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Index remainder = column.remainder[a];
      if (TRANSPOSED)
        edges |= edge_bits(a, remainder < p.axes[a].lead, remainder >= p.axes[a].tail);
    }
    const Index channel = column.group * p.columns.filters.value + column.filter;
    const Index group = bundle * p.columns.bundled.value + column.group;
    tables.columns[n] = {p.result_strides({0, 0, channel, column.remainder}), edges};
    tables.biases[n] = p.epilogue.bias_of(bias, group, column.filter);
  }

  // Filler chunks read some plane again, against absent weights.
  __device__ int chunk_position(Index n) const {
    Index position = 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const HaloAxis& axis = p.axes[a];
      Index tap = axis.taps.peel(n);
      const Index phase = axis.phases.peel(tap);
      position += (phase * axis.length.value + tap * axis.shift) * axis.pitch;
    }
    return position + min(n, Index(PLANES - 1)) * POSITIONS;
  }
};
