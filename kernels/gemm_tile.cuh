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

struct Spot {
  int row, term;
};

template <int ROWS>
struct Tile {
  static_assert(ROWS % (TERMS_ADJACENT ? 8 : DEPTH) == 0);
  Factor cells[ROWS * DEPTH];

  static constexpr int offset(Spot spot) {
    const int line = TERMS_ADJACENT ? spot.row : (spot.row & -DEPTH) + spot.term;
    const int cell = TERMS_ADJACENT ? spot.term : spot.row & (DEPTH - 1);
    return line * DEPTH + (cell ^ (line & 7) * CHUNK);
  }

  // The cell at a thread's own spot plus a constant one. The two must have no bit in common. Then
  // their offsets combine by XOR, which outside the swizzled bits is an addition that the
  // instruction does for free, so a thread keeps at most eight addresses for a tile.
  __device__ Factor* at(Spot own, Spot constant) {
    constexpr int SWIZZLED = 7 * CHUNK;
    const int step = offset(constant);
    return cells + opaque(offset(own) ^ (step & SWIZZLED)) + (step & ~SWIZZLED);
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
  static constexpr int ROW_STEP = TERMS_ADJACENT ? LINES : larger(DEPTH, LINES);
  static_assert(OWN_ROWS * OWN_TERMS * LINES == ROWS);

  __device__ static int line() { return GATHER ? threadIdx.x % LINES : threadIdx.x / 8; }
  __device__ static int cell() { return (GATHER ? threadIdx.x / LINES : threadIdx.x % 8) * CHUNK; }
  __device__ static int row(int i) {
    return (TERMS_ADJACENT ? line() : (line() & -DEPTH) + cell()) + i * ROW_STEP;
  }
  __device__ static int term(int j) { return TERMS_ADJACENT ? cell() : line() % DEPTH + j * LINES; }

  // Starts copying the chunk at `array + offset`, whose cells are `step` apart, or else zeros.
  __device__ static void copy(Tile<ROWS>& tile, int i, int j, const Factor* array, Index offset,
                              Index step, bool real) {
    Factor* to = tile.at({row(0), term(0)}, {i * ROW_STEP, j * LINES});
    if constexpr (!GATHER) {
      stage_cells<CHUNK>(to, address_if(real, array, offset), real);
    } else {
#pragma unroll
      for (int n = 0; n < CHUNK; ++n) {
        // Lines 8 apart share their banks, so they start on different cells of the chunk.
        const int cell = (n + threadIdx.x / 8) % CHUNK;
        stage_cells<1>(to + cell, address_if(real, array + cell * step, offset), real);
      }
    }
  }
};
