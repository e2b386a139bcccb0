// All that is convolution in the implicit GEMM: which cells a row and a term stand for.
//
//   rows     (sample, *out)      columns  filters      terms  (channel, *taps)
//
// A weight gradient comes with swapped geometry, so its "samples" are channels and its "taps" are
// pixels. A transposed convolution comes as stride-1 phases, each with its own taps and outputs.
// A source cell's position is the row's plus the term's. Rows are worked out once, and the main
// loop only works out its term, adds, and compares.
#pragma once
#include "epilogue.cuh"
#include "gemm_tile.cuh"
#include "window.cuh"

constexpr int TILE_TERMS = TF32X3 ? DEPTH / 2 : DEPTH;

// One phase of one axis. The offsets are those of its first tap and its first output.
struct Phase {
  Divisor taps, out;
  Index before, weight_offset, result_offset;
};

struct Params {
  Strides source_strides, weight_strides, result_strides;
  Point size, stride, dilation;
  Index samples, channels, columns;
  Divisor adjacent;              // the channels or samples along a line, rounded up to whole chunks
  Index source_low, weight_low;  // TF32X3: from a high part to its low part
  Epilogue epilogue;
  Divisor column_blocks, phase_counts[RANK], row_blocks, groups;
  Index split_terms, split_stride;
  Index result_aligned;  // whether RESULT_VECTOR cells can move at once
  Phase phases[PHASES];  // axis after axis
};
static_assert(MATCHES_PYTHON(Params{}));

// A row or a term as the arrays see it.
struct Place {
  Point position;
  Index source, other;  // offsets: a row's other array is the result, and a term's is the weight
  bool real;
};

// A block's part of the GEMM.
struct Block {
  const Params& p;
  Phase phases[RANK];
  Index row, column, group, split;
  Index rows, first_term, stop_term;

  __device__ explicit Block(const Params& params) : p(params) {
    Index n = blockIdx.x, first = PHASES;
    column = p.column_blocks.peel(n) * COLUMNS;
    rows = TERMS_ADJACENT ? p.samples : p.adjacent.value;
    Index terms = TERMS_ADJACENT ? p.adjacent.value : p.channels;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      first -= p.phase_counts[a].value;
      phases[a] = p.phases[PHASES == RANK ? a : first + p.phase_counts[a].peel(n)];
      rows *= phases[a].out.value;
      terms *= phases[a].taps.value;
    }
    row = p.row_blocks.peel(n) * ROWS;
    group = p.groups.peel(n);
    split = n;
    first_term = split * p.split_terms;
    stop_term = min(terms, first_term + p.split_terms);
  }

  // Takes apart the number of a row or a term, and returns its sample or channel.
  template <bool IS_ROW>
  __device__ Index take_apart(Index n, Point& point) const {
    constexpr bool ADJACENT = IS_ROW != TERMS_ADJACENT;
    const Index lead = ADJACENT ? p.adjacent.peel(n) : 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      point[a] = ADJACENT && a == 0 ? n : (IS_ROW ? phases[a].out : phases[a].taps).peel(n);
    }
    return ADJACENT ? lead : n;
  }

  // A row that does not exist stands in for row 0: what it sums is never stored.
  __device__ Place row_at(Index n) const {
    Point out, position;
    const Index sample = take_apart<true>(n < rows ? n : 0, out);
    Index result = p.result_strides({sample, group, 0, out});
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      position[a] = out[a] * p.stride[a] - phases[a].before;
      result += phases[a].result_offset;
    }
    const Index source = p.source_strides({sample, group, 0, position});
    return {position, source, result, n < rows && sample < p.samples};
  }

  __device__ Place term_at(Index n) const {
    Point tap, position;
    const Index channel = take_apart<false>(n, tap);
#pragma unroll
    for (int a = 0; a < RANK; ++a) position[a] = tap[a] * p.dilation[a];
    return {position, p.source_strides({0, 0, channel, position}),
            p.weight_strides({0, 0, channel, tap}), n < stop_term};
  }

  // Likewise for a column.
  __device__ Index weight_at(Index n) const {
    Index offset = p.weight_strides({group, n < p.columns ? n : 0, 0, {}});
#pragma unroll
    for (int a = 0; a < RANK; ++a) offset += phases[a].weight_offset;
    return offset;
  }

  // Whether a row's term lands on a real cell, and where.
  __device__ bool lands(const Place& row, const Place& term, Index& offset) const {
    offset = row.source + term.source;
    bool real = term.real;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Index position = row.position[a] + term.position[a];
      if (!(PADDED_AXES >> a & 1)) continue;
      if (mode_of(a) == Mode::zeros) {
        real &= is_inside(position, p.size[a]);
      } else {
        offset +=
            (source_cell(position, p.size[a], mode_of(a)) - position) * p.source_strides.spatial[a];
      }
    }
    return real;
  }
};

struct Stage {
  Tile<ROWS> a;
  Tile<COLUMNS> b;
};

// Starts the copies of one stage after another.
struct Loader {
  using A = Share<ROWS, GATHER_SOURCE>;
  using B = Share<COLUMNS, GATHER_WEIGHT>;

  const Block& block;
  Place rows[A::OWN_ROWS];
  Index filters[B::OWN_ROWS];

  __device__ explicit Loader(const Block& block) : block(block) {
#pragma unroll
    for (int i = 0; i < A::OWN_ROWS; ++i) rows[i] = block.row_at(block.row + A::row(i));
#pragma unroll
    for (int i = 0; i < B::OWN_ROWS; ++i) filters[i] = block.weight_at(block.column + B::row(i));
  }

  __device__ Place term_at(Index first, int term) const {
    if (!TF32X3) return block.term_at(first + term);
    Place place = block.term_at(first + term / 16 * 8 + term % 8);
    place.source += term / 8 % 2 * block.p.source_low;
    place.other += term / 8 % 2 * block.p.weight_low;
    return place;
  }

  __device__ void load(Stage& stage, Index first, const Factor* source,
                       const Factor* weight) const {
    const Params& p = block.p;
#pragma unroll
    for (int j = 0; j < A::OWN_TERMS; ++j) {
      const Place term = term_at(first, A::term(j));
#pragma unroll
      for (int i = 0; i < A::OWN_ROWS; ++i) {
        Index offset;
        const bool real = block.lands(rows[i], term, offset);
        const Index step = TERMS_ADJACENT ? p.source_strides.channel : p.source_strides.sample;
        A::copy(stage.a, i, j, source, offset, step, real);
      }
    }
    static_assert(!(GATHER_WEIGHT && TERMS_ADJACENT), "only an output gradient is gathered");
#pragma unroll
    for (int j = 0; j < B::OWN_TERMS; ++j) {
      const Place term = term_at(first, B::term(j));
#pragma unroll
      for (int i = 0; i < B::OWN_ROWS; ++i) {
        B::copy(stage.b, i, j, weight, filters[i] + term.other, p.weight_strides.group, term.real);
      }
    }
  }
};
