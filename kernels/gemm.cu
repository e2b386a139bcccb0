// An implicit GEMM that gathers each tap's cells by itself: for weight gradients, and for the
// windows that do not suit halo.cu. No patch matrix is ever stored.
//
// A block owns ROWS x COLUMNS cells of one group's result, for one stride phase and one split of
// the terms. Tiles of terms pass through a ring of STAGES shared-memory stages: gemm_loader.cuh
// fills them, a core from gemm_cores.cuh multiplies them, and the sums leave through shared memory
// in the caller's layout, with the bias.
//
// Unless an array is gathered, its channels are adjacent and come in whole, aligned chunks.
#include "gemm_cores.cuh"
#include "gemm_loader.cuh"

constexpr int AHEAD = STAGES - 1 - Multiplier::IN_FLIGHT;  // tiles being copied at any time
static_assert(AHEAD >= 1);

// The block's results, in the order of the result's memory. A spare chunk staggers the banks.
struct Results {
  static constexpr int RUN = FILTERS_ADJACENT ? COLUMNS : ROWS;
  static constexpr int PITCH = RUN + 16 / sizeof(Result);
  Result cells[ROWS * COLUMNS / RUN * PITCH];
  Index offsets[ROWS];
  bool real[ROWS];

  __device__ Result& at(int row, int column) {
    return cells[FILTERS_ADJACENT ? row * PITCH + column : column * PITCH + row];
  }

  __device__ void locate_rows(const Block& block) {
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
      const Place place = block.row_at(block.row + row);
      offsets[row] = place.other + block.split * block.p.split_stride;
      real[row] = place.real;
    }
  }

  // Deals the cells to the threads, N at a time, and calls `visit(row, column)` for the real ones.
  template <int N, int UNROLL, class Visit>
  __device__ void deal(const Block& block, Visit visit) {
#pragma unroll UNROLL
    for (unsigned n = threadIdx.x * N; n < ROWS * COLUMNS; n += THREADS * N) {
      const int row = FILTERS_ADJACENT ? n / RUN : n % RUN;
      const int column = FILTERS_ADJACENT ? n % RUN : n / RUN;
      if (real[row] && block.column + Index(column) < block.p.columns) visit(row, column);
    }
  }

  template <int N>
  __device__ void store(const Block& block, Result* result) {
    deal<N, 4>(block, [&](int row, int column) {
      const Index offset = offsets[row] + (block.column + column) * block.p.result_strides.channel;
      store_vector(result + offset, load_cells<N>(&at(row, column)));
    });
  }
};

union alignas(1024) Shared {
  Stage stages[STAGES];
  Results results;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The number that a staged cell stands for. A high part of no bits is a zero that was filled in.
__device__ inline Sum value_of(Factor cell) {
  const Sum value = convert<Sum>(cell);
  if (!TF32X3 || __float_as_uint(value) == 0) return value;
  return from_high_part(value);
}

// A transposed tile has zeros where no window is, and an infinite weight turns them into NaN. So a
// NaN, which is rare, is worked out again from the terms that exist.
__device__ inline Sum recompute(const Block& block, Index row, Index column, const Factor* source,
                                const Factor* weight) {
  const Place place = block.row_at(row);
  Sum sum = 0;
#pragma unroll 1
  for (Index n = block.first_term; n < block.stop_term && !is_nan(sum); ++n) {
    const Place term = block.term_at(n);
    Index offset;
    if (!block.lands(place, term, offset)) continue;
    sum += value_of(source[offset]) * value_of(weight[block.weight_at(column) + term.other]);
  }
  return sum;
}

// Stages all of the block's terms in turn, and calls `multiply(stage, refill)` for each tile.
template <class Multiply>
__device__ void sweep(Shared& shared, const Block& block, const Factor* source,
                      const Factor* weight, Multiply multiply) {
  const Loader loader(block);
  // Terms beyond the block's last are staged as zeros, so the loop has no branch.
  const auto fill = [&](int stage, Index first) {
    loader.load(shared.stages[stage], first, source, weight);
    commit_stage();
  };
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) fill(i, block.first_term + i * TILE_TERMS);
  int reading = 0, writing = AHEAD;
#pragma unroll 1
  for (Index term = block.first_term; term < block.stop_term; term += TILE_TERMS) {
    await_stages<AHEAD - 1>();
    publish_tiles();
    __syncthreads();  // This tile has landed, and nothing reads the stage that is written next.
    multiply(shared.stages[reading], [&] { fill(writing, term + AHEAD * TILE_TERMS); });
    reading = reading + 1 == STAGES ? 0 : reading + 1;
    writing = writing + 1 == STAGES ? 0 : writing + 1;
  }
  await_stages<0>();
}

// A factor that TF32 parts cannot serve has made its sums NaN. Multiply-adds do those again.
template <class Sums>
__device__ void repair_tf32x3(Sums& sums, Shared& shared, const Block& block, const Factor* source,
                              const Factor* weight) {
  if constexpr (TF32X3) {
    if (!block_has_nan(sums)) return;
    Repair repair(sums);
    sweep(shared, block, source, weight, [&](Stage& stage, auto refill) {
      refill();
#pragma unroll 1
      for (int n = 0; n < TILE_TERMS; ++n) {
        const int high = n / 8 * 16 + n % 8;
        const auto cell = [&](auto& tile, int row) {
          return value_of(tile.cells[tile.offset({row, high})]);
        };
        Sum b[Sums::OWN_COLUMNS];
#pragma unroll
        for (int c = 0; c < Sums::OWN_COLUMNS; ++c) b[c] = cell(stage.b, sums.column(c));
#pragma unroll
        for (int r = 0; r < Sums::OWN_ROWS; ++r) repair.add(r, cell(stage.a, sums.row(r)), b, ~0u);
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_kernel(const int* flag, const Factor* __restrict__ source,
                const Factor* __restrict__ weight, const Bias* __restrict__ bias,
                Result* __restrict__ result, const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const Block block(p);
  if (unneeded(flag) || block.row >= block.rows) return;

  Multiplier core;
  sweep(shared, block, source, weight,
        [&](Stage& stage, auto refill) { core.multiply(stage.a, stage.b, refill); });
  core.finish();
  auto& sums = core.sums;
  repair_tf32x3(sums, shared, block, source, weight);
  __syncthreads();

  Results& results = shared.results;
  results.locate_rows(block);
  const auto finished = [&](Sum sum, int column) {
    const Index filter = min(block.column + Index(column), p.columns - 1);
    return p.epilogue(sum, p.epilogue.bias_of(bias, block.group, filter));
  };
  each_sum(sums, [&](int r, int c, Sum sum) {
    results.at(sums.row(r), sums.column(c)) = finished(sum, sums.column(c));
  });
  if (TRANSPOSED && PADDED_AXES && is_float<Sum> && block_has_nan(sums)) {
    results.deal<1, 1>(block, [&](int row, int column) {
      if (!is_nan(results.at(row, column))) return;
      const Sum sum = recompute(block, block.row + row, block.column + column, source, weight);
      results.at(row, column) = finished(sum, column);
    });
  }
  __syncthreads();
  if (p.result_aligned) {
    results.store<RESULT_VECTOR>(block, result);
  } else {
    results.store<1>(block, result);
  }
}
