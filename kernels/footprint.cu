// The maximum or minimum over a footprint of any shape, at one shared load for each of its runs.
//
// A thread owns a strip (see chain_strips.cuh) in one plane. The footprint is cut into PIECES, and
// those into runs along y. For each piece the thread loads a column, and turns it, in its own
// registers, into the extremes over ever more rows: each of LENGTHS is at most twice the one
// before. Where the piece has runs of that length, the block shares its columns, and each run is a
// look-up. So a disk costs its diameter, and not its area.
#include "chain_strips.cuh"

static_assert(X_HALO.before == 0 && Y_HALO.before == 0, "each piece has its own offset");
static_assert(LENGTHS[0] == 1 && LENGTHS[LENGTHS.SIZE - 1] <= 1 + Y_HALO.after);

struct Params {
  Sum numbers[NUMBERS];  // cval
  Line line;
};
static_assert(MATCHES_PYTHON(Params{}));

struct Shared {
  Sum cells[TALL * THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The runs are sorted by piece and then by length. Those of one piece and one length begin at
// FIRSTS[piece * LENGTHS.SIZE + stage].
__constant__ const auto pieces = PIECES;
__constant__ const auto firsts = FIRSTS;
__constant__ const auto runs = RUNS;
__constant__ const auto heights = [] {
  List<Sum, HEIGHTS.SIZE> converted = {};
  for (int n = 0; n < HEIGHTS.SIZE; ++n) converted.items[n] = Sum(HEIGHTS[n]);
  return converted;
}();

// What loses to every cell.
template <class T>
__device__ T loser() {
  if constexpr (is_float<T> && OMIT_NAN) return T(__uint_as_float(0x7fffffff));
  return REDUCE == Reduce::max ? lowest<T>() : largest<T>();
}

// Takes a piece's runs, from this stage's length on. `column` has the extremes of the stage before.
template <int STAGE = 0>
__device__ void take_runs(Sum (&best)[ROWS], Sum (&column)[TALL], int piece, bool stores) {
  constexpr int LENGTH = LENGTHS[STAGE], STARTS = TALL - LENGTH + 1;
  if constexpr (STAGE > 0) {
    constexpr int GROWTH = LENGTH - LENGTHS[STAGE - 1];
#pragma unroll
    for (int i = 0; i < STARTS; ++i) column[i] = extreme<REDUCE>(column[i], column[i + GROWTH]);
  }
  const int group = piece * LENGTHS.SIZE + STAGE, first = firsts[group], stop = firsts[group + 1];
  if (first < stop) {
    Sum* const own = shared_memory<Shared>().cells + threadIdx.x;
    __syncthreads();  // Nobody still reads the columns that were shared last.
#pragma unroll
    for (int i = 0; i < STARTS; ++i) own[i * THREADS] = column[i];
    __syncthreads();
#pragma unroll 1
    for (int run = first; run < stop && stores; ++run) {
      const Sum* const cells = own + runs[run].offset;
      const Sum height = heights[runs[run].height];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const Sum cell = cells[i * THREADS];
        best[i] = extreme<REDUCE>(best[i], FLAT ? cell : Sum(cell + height));
      }
    }
  }
  if constexpr (STAGE + 1 < LENGTHS.SIZE) {
    if (STAGE + 1 < pieces[piece].stages) take_runs<STAGE + 1>(best, column, piece, stores);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    footprint_kernel(const int* flag, const Source* __restrict__ source,
                     const Prior* __restrict__ prior, Result* __restrict__ result, int* misfit,
                     const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const Line& line = p.line;
  Index z = blockIdx.x;
  const StripStart at = line.strip_start(line.blocks.peel(z));

  Sum best[1][ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) best[0][i] = loser<Sum>();
#pragma unroll 1
  for (int piece = 0; piece < PIECES.SIZE; ++piece) {
    const Index plane = z + pieces[piece].z, y = at.y + pieces[piece].y, x = at.x + pieces[piece].x;
    const Index offset = line.source_offset(Z, plane) + line.source_offset(X, x);
    Index rows[TALL];
    line.find_rows(rows, y);
    Source cells[TALL];
    load_rows(cells, source + at.origin(line.source) + offset, rows);

    const bool beside = line.is_cval(Z, plane) || line.is_cval(X, x);
    Sum column[TALL];
#pragma unroll
    for (int i = 0; i < TALL; ++i) {
      column[i] = beside || line.is_cval(Y, y + i) ? p.numbers[0] : convert<Sum>(cells[i]);
    }
    take_runs(best[0], column, piece, at.rows > 0);
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i) best[0][i] = rounded(best[0][i], ROUNDING);
  store_strip(result, misfit, load_prior(prior, at, z, line), best, at, z, line);
}
