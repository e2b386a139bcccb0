// The shared-memory tiles of the implicit GEMM, and each thread's share in filling them.
//
// A tile has some rows and DEPTH terms. It is made of 128-byte lines of eight 16-byte chunks, and
// chunk c of line l is stored at c ^ (l % 8): the swizzle that `ldmatrix` and `wgmma` both read
// without bank conflicts. A line always holds the channels of one pixel. Those are terms in a
// convolution (TERMS_ADJACENT) and rows in a weight gradient, which sums over pixels.
#pragma once
#include "indexing.cuh"

constexpr int CHUNK = 16 / sizeof(Factor);  // cells
constexpr int DEPTH = 8 * CHUNK;

template <int ROWS>
struct Tile {
  static_assert(ROWS % (TERMS_ADJACENT ? 8 : DEPTH) == 0);
  Factor cells[ROWS * DEPTH];

  static constexpr unsigned offset(unsigned row, unsigned term) {
    const unsigned line = TERMS_ADJACENT ? row : row / DEPTH * DEPTH + term;
    const unsigned cell = TERMS_ADJACENT ? term : row % DEPTH;
    return line * DEPTH + ((cell / CHUNK) ^ (line % 8)) * CHUNK + cell % CHUNK;
  }
  __device__ Factor* at(unsigned row, unsigned term) { return cells + offset(row, term); }
  __device__ const Factor* at(unsigned row, unsigned term) const {
    return cells + offset(row, term);
  }
};

// A thread copies one chunk for each pair of its OWN_ROWS rows and OWN_TERMS terms.
//
// Normally eight threads copy a line. To GATHER, they copy single cells from an array whose
// channels are far apart, and neighbouring threads take neighbouring lines, that is, pixels.
template <int ROWS, bool GATHER>
struct Share {
  static constexpr int LINES = THREADS / 8;  // in one pass of the block
  static constexpr int OWN_TERMS = TERMS_ADJACENT ? 1 : larger(1, DEPTH / LINES);
  static constexpr int OWN_ROWS = ROWS / LINES / OWN_TERMS;
  static_assert(OWN_ROWS * OWN_TERMS * LINES == ROWS);

  __device__ static unsigned line() { return GATHER ? threadIdx.x % LINES : threadIdx.x / 8; }
  __device__ static unsigned cell() {
    return (GATHER ? threadIdx.x / LINES : threadIdx.x % 8) * CHUNK;
  }
  __device__ static unsigned row(int i) {
    if (TERMS_ADJACENT) return line() + i * LINES;
    return (line() / DEPTH + i * larger(1, LINES / DEPTH)) * DEPTH + cell();
  }
  __device__ static unsigned term(int j) {
    return TERMS_ADJACENT ? cell() : line() % DEPTH + j * LINES;
  }

  // Starts copying the chunk at `array + offset`, whose first `real` cells exist, `step` apart.
  __device__ static void copy(Tile<ROWS>& tile, int i, int j, const Factor* array, Index offset,
                              Index step, Index real) {
    Factor* to = tile.at(row(i), term(j));
    if constexpr (!GATHER) {
      stage_cells<CHUNK>(to, array + (real > 0 ? offset : 0), real > 0);
    } else {
#pragma unroll
      for (int n = 0; n < CHUNK; ++n) {
        // Lines 8 apart share their banks, so they start on different cells of the chunk.
        const int cell = (n + threadIdx.x / 8) % CHUNK;
        stage_cells<1>(to + cell, array + (cell < real ? offset + cell * step : 0), cell < real);
      }
    }
  }
};
