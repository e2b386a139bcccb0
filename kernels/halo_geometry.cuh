// All that is convolution in halo.cu, worked out once a block into tables in shared memory.
//
// A slice is a box of outputs across all axes but the first; its shape is a run-time choice. Slices
// follow one another along the first axis and on into the next sample, and a block's rows are a
// stretch of that sequence, which may start and stop anywhere. Its halo is the sites that they
// read. A term's position there is its row's plus its tap's. The pitches leave gaps, so that eight
// rows lie in eight different banks.
//
// Along an axis, the sites are dealt in turn to `phases`, so that neighbouring rows read
// neighbouring positions at any stride. Tap t reads phase t % phases, from t / phases * shift on.
//
// Along the second-last axis, STACK outputs count as one, with a longer window and stride. That is
// a stack. One lane owns all its levels, which read many of the same lines of the halo.
#pragma once
#include "epilogue.cuh"
#include "halo_format.cuh"
#include "window.cuh"

constexpr int STACK_AXIS = RANK - 2, STACKS = ROWS / STACK;
constexpr int STACK_LINES = (STACK - 1) * STACK_STRIDE + STACK_TAPS;
// A strip is the STACK_TAPS chunks that differ only in their tap along that axis.
constexpr int STAGE_STRIPS = 2 * STEPS / STACK_TAPS, SLAB_STRIPS = ROUNDS * STAGE_STRIPS;

// Along the first axis, `box` and `sites` are a whole sample's, and `sites` a single phase's.
struct AxisParams {
  Index size, stride, dilation, before, out;
  Divisor box, boxes;
  Divisor taps, phases, sites;
  Index shift, pitch, phase_pitch;
  Index lead, tail;  // transposed: the first row's remainders start here, and the last row's stop
};

struct Params {
  AxisParams axes[RANK];
  Columns columns;
  Strides source_strides, result_strides;  // their groups are bundles
  Epilogue epilogue;
  Index line_positions[STACK_LINES];  // from a stack's first
  Index stacks, stretch;              // the stacks of all samples' slices, and of a block
  Index window_slices;                // of sites, that one slice of stacks reads
  Divisor slice_stacks, slice_sites;
  Index channels, slabs, split_slabs, split_stride;
  Divisor column_blocks, bundles, stretches;
  Index source_aligned, result_aligned;  // whether 16 bytes of channels can move at once
};
static_assert(MATCHES_PYTHON(Params{}));

// A cell's place in the source and in the halo, or one term of the sums that give them. A slot is
// one of the FOLD shares of a position. Padding has a multiple of PADDING added to its slot, and
// the offset of some real cell.
constexpr unsigned PADDING = 1 << 20;
struct alignas(2 * sizeof(Index)) Site {
  Index offset;
  unsigned slot;

  __device__ bool is_real() const { return slot < PADDING; }
};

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
  Site site_terms[SITE_TERMS];      // of each site within a slice, and then of each slice
  alignas(16) Sum biases[COLUMNS];  // which are read in pairs
  int stack_positions[STACKS];
  int strip_positions[SLAB_STRIPS];  // a tap's, plus POSITIONS for each plane

  __device__ Site site(const Params& p, Index n) const {
    if constexpr (RANK == 1) return load_site(n);
    const Site within = load_site(p.slice_sites.peel(n));
    const Site slice = load_site(p.slice_sites.value + n);
    return {within.offset + slice.offset, within.slot + slice.slot};
  }

  __device__ Site load_site(int n) const { return load_vector<Site>(site_terms + n); }
};

// A block's part of the GEMM.
struct Block {
  const Params& p;
  Index column_block, bundle, sample, split;
  Point corner;
  Index stacks;   // that it owns
  Index skipped;  // stacks of its first slice that earlier blocks own
  Index slices;   // of sites

  __device__ explicit Block(const Params& params) : p(params) {
    Index n = blockIdx.x;
    column_block = p.column_blocks.peel(n);
    bundle = p.bundles.peel(n);
#pragma unroll
    for (int a = RANK - 1; a > 0; --a) corner[a] = p.axes[a].boxes.peel(n) * p.axes[a].box.value;
    Index first = p.stretches.peel(n) * p.stretch;
    split = n;

    const AxisParams& axis = p.axes[0];
    stacks = min(p.stretch, p.stacks - first);
    skipped = p.slice_stacks.peel(first);
    corner[0] = axis.box.peel(first);
    sample = first;
    slices = halo_slice(p.slice_stacks.divide(skipped + stacks - 1)) * axis.phases.value;
    slices += p.window_slices;
  }

  __device__ Index first_slab() const { return split * p.split_slabs; }
  __device__ Index stop_slab() const { return min(p.slabs, first_slab() + p.split_slabs); }

  __device__ void tabulate(Tables& tables, const Bias* bias) const {
    deal<COLUMNS>([&](int n) { locate_column(tables, n, bias); });
    deal<ROWS>([&](int n) { locate_row(tables, n); });
    deal<SLAB_STRIPS>([&](int n) { tables.strip_positions[n] = strip_position(n); });
    const int within = RANK > 1 ? p.slice_sites.value : 0;
#pragma unroll 1
    for (int n = threadIdx.x; n < within; n += THREADS) tables.site_terms[n] = site_in_slice(n);
#pragma unroll 1
    for (int n = THREADS - 1 - threadIdx.x; n < slices * (RANK > 1 ? 1 : FOLD); n += THREADS)
      tables.site_terms[within + n] = slice_of_sites(n);
  }

 private:
  template <int COUNT, class Visit>
  __device__ static void deal(Visit visit) {
#pragma unroll 4
    for (int n = 0; n < COUNT / THREADS; ++n) visit(n * THREADS + threadIdx.x);
    if (int(threadIdx.x) < COUNT % THREADS) visit(COUNT / THREADS * THREADS + threadIdx.x);
  }

  // Where in a phase of the first axis the block's n-th slice starts. Each sample has its own halo.
  __device__ Index halo_slice(Index n) const {
    const AxisParams& axis = p.axes[0];
    return n + axis.box.divide(corner[0] + n) * (axis.sites.value - axis.box.value);
  }

  // Moves `site` along an axis to place `own` of a phase, which output `at` reads first.
  __device__ void move(Site& site, int a, Index at, Index own, Index phase, Index fold) const {
    const AxisParams& axis = p.axes[a];
    const Index tap = a == RANK - 1 ? phase * FOLD + fold : phase;
    const Index place = at * axis.stride + tap * axis.dilation - axis.before;
    const Index cell = source_cell(place, axis.size, mode_of(a));
    site.offset += max(cell, Index(0)) * p.source_strides.spatial[a];
    site.slot += (own * axis.pitch + phase * axis.phase_pitch) * FOLD + (cell == NO_CELL) * PADDING;
  }

  __device__ Index peel_phase(int a, Index& n) const {
    return PHASED_AXES >> a & 1 ? p.axes[a].phases.peel(n) : 0;
  }

  __device__ Site site_in_slice(unsigned number) const {
    Index n = number / FOLD;
    Site site{0, number % FOLD};
#pragma unroll
    for (int a = RANK - 1; a > 0; --a) {
      Index own = p.axes[a].sites.peel(n);
      const Index phase = peel_phase(a, own);
      move(site, a, corner[a] + own, own, phase, number % FOLD);
    }
    return site;
  }

  // With one axis, a slice is a single position, and each of its slots has a term.
  __device__ Site slice_of_sites(unsigned number) const {
    constexpr unsigned SLOTS = RANK == 1 ? FOLD : 1;
    Index own = number / SLOTS;
    const Index phase = peel_phase(0, own);
    Index samples = corner[0] + own;
    const Index at = p.axes[0].sites.peel(samples);
    Site site{p.source_strides({sample + samples, bundle, 0, {}}), number % SLOTS};
    move(site, 0, at, own, phase, number % SLOTS);
    return site;
  }

  // Rows run over (level, stack). A stack beyond the block's reads what its first does, and is
  // never stored.
  __device__ void locate_row(Tables& tables, unsigned row) const {
    const Index level = row / STACKS, stack = row % STACKS;
    Index n = skipped + (stack < stacks ? stack : 0), position = 0;
    Index edges = NO_COLUMN | (stack < stacks ? 0 : NO_ROW);
    Cell cell{0, bundle, 0, {}};
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const AxisParams& axis = p.axes[a];
      Index at;
      if (a > 0) {
        const Index in_slice = axis.box.peel(n);
        position += in_slice * axis.pitch;
        at = corner[a] + in_slice;
      } else {  // What is left of n counts slices, and then samples.
        position += halo_slice(n) * axis.pitch;
        n += corner[0];
        at = axis.box.peel(n);
      }
      if (a == STACK_AXIS) at = at * STACK + level;
      cell.point[a] = TRANSPOSED ? at * p.columns.upsampling[a].value - axis.lead : at;
      if (at >= axis.out) edges |= NO_ROW;
      if (TRANSPOSED) edges |= edge_bits(a, at == 0, at == axis.out - 1);
    }
    cell.sample = sample + n;
    tables.rows[row] = {p.result_strides(cell) + split * p.split_stride, edges};
    if (level == 0) tables.stack_positions[stack] = position;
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

  // Filler strips read some plane again, against absent weights.
  __device__ int strip_position(Index n) const {
    Index position = 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const AxisParams& axis = p.axes[a];
      Index tap = axis.taps.peel(n);
      const Index phase = axis.phases.peel(tap);
      position += phase * axis.phase_pitch + tap * axis.shift * axis.pitch;
    }
    return position + min(n, Index(PLANES - 1)) * POSITIONS;
  }
};
