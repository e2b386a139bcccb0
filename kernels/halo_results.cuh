// How the sums of halo.cu reach the result. A block calls `put`, and then `flush`.
#pragma once
#include "halo_cores.cuh"

template <int WIDTH>
__device__ void store_results(Result* result, Place row, Place column, const Result* from) {
  const auto vector = load_cells<WIDTH>(from);
  Result* to = result + settled(row.offset + column.offset);
  if (!(row.edges & column.edges)) store_vector(to, vector);
}

// Straight from registers, where the eight rows of a tile fill a sector.
struct DirectResults {
  __device__ void put(Sums& sums, const Epilogue& epilogue, const Tables& tables, Result* result) {
    Place rows[Sums::OWN_ROWS];
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) rows[r] = tables.rows[sums.row(r)];
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
      const Place column = tables.columns[sums.column(c)];
      const Sum bias = tables.biases[sums.column(c)];
#pragma unroll
      for (int r = 0; r < Sums::OWN_ROWS; ++r) {
        const Result cell = epilogue(sums(r, c), bias);
        store_results<1>(result, rows[r], column, &cell);
      }
    }
  }

  __device__ void flush(const Tables&, Result*, bool) const {}
};

// By way of shared memory. The pitches stagger the banks.
struct StagedResults {
  static constexpr bool BY_ROWS = INTERLEAVE == 0;
  static constexpr int PITCH = BY_ROWS ? COLUMNS | 8 : ROWS + 16 / sizeof(Result);
  alignas(16) Result cells[(BY_ROWS ? ROWS : COLUMNS) * PITCH];

  __device__ void put(Sums& sums, const Epilogue& epilogue, const Tables& tables, Result*) {
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; c += 2) {
      const int column = sums.column(c);
      const auto biases = load_cells<2>(tables.biases + column);
#pragma unroll
      for (int r = 0; r < Sums::OWN_ROWS; ++r) {
        const auto value = [&](int i) { return epilogue(sums(r, c + i), biases[i]); };
        if constexpr (BY_ROWS) {
          store_cells<2>(cells + sums.row(r) * PITCH + column, value);
        } else {
          cells[column * PITCH + sums.row(r)] = value(0);
          cells[(column + 1) * PITCH + sums.row(r)] = value(1);
        }
      }
    }
  }

  __device__ void flush(const Tables& tables, Result* result, bool aligned) const {
    __syncthreads();
    if constexpr (!BY_ROWS) {
      store_columns(tables, result);
    } else if (aligned) {
      store_rows<smaller(8, 16 / sizeof(Result))>(tables, result);
    } else {
      store_rows<1>(tables, result);
    }
  }

  // Where neighbouring columns are adjacent in the result, WIDTH at a time.
  template <int WIDTH>
  __device__ void store_rows(const Tables& tables, Result* result) const {
    constexpr unsigned ACROSS = COLUMNS / WIDTH, DOWN = THREADS / ACROSS;
    if (threadIdx.x >= ACROSS * DOWN) return;
    const int left = threadIdx.x % ACROSS * WIDTH;
    const Place column = tables.columns[left];
#pragma unroll 8
    for (int row = threadIdx.x / ACROSS; row < ROWS; row += DOWN)
      store_results<WIDTH>(result, tables.rows[row], column, cells + row * PITCH + left);
  }

  // Where neighbouring rows are, each with INTERLEAVE columns.
  __device__ void store_columns(const Tables& tables, Result* result) const {
    constexpr int GROUP = larger(1, INTERLEAVE), ADJACENT = ROWS * GROUP;
    constexpr int OWN = THREADS % GROUP == 0 && ADJACENT % (2 * THREADS) == 0 ? 2 : 1;
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < ADJACENT; n += OWN * THREADS) {
      const int top = n / GROUP, left = n % GROUP;
      Place rows[OWN];
#pragma unroll
      for (int i = 0; i < OWN; ++i) rows[i] = tables.rows[top + i * THREADS / GROUP];
#pragma unroll 8
      for (int step = 0; step < COLUMNS; step += GROUP) {
        const Place column = tables.columns[left + step];
        const Result* from = cells + (left + step) * PITCH + top;
#pragma unroll
        for (int i = 0; i < OWN; ++i)
          store_results<1>(result, rows[i], column, from + i * THREADS / GROUP);
      }
    }
  }
};

using Results = Either<INTERLEAVE == 1 && sizeof(Result) >= 4, DirectResults, StagedResults>;
