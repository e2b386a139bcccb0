// Dense convolution and both its gradients as an implicit GEMM: no patch matrix is ever stored.
//
// A block owns ROWS x COLUMNS cells of one group's result, for one stride phase and one slice of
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
  static constexpr int RUN = FILTERS_ADJACENT ? COLUMNS : ROWS * INTERLEAVE;
  static constexpr int PITCH = RUN + 16 / sizeof(Result);
  Result cells[ROWS * COLUMNS / RUN * PITCH];
  Index offsets[ROWS];
  bool real[ROWS];

  __device__ Result& at(int row, int column) {
    if (FILTERS_ADJACENT) return cells[row * PITCH + column];
    return cells[column / INTERLEAVE * PITCH + row * INTERLEAVE + column % INTERLEAVE];
  }

  __device__ void locate_rows(const Block& block) {
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
      const Place place = block.row_at(block.row + row);
      offsets[row] = place.other + block.slice * block.p.slice_stride;
      real[row] = place.real;
    }
  }

  // Where a cell goes in the result.
  __device__ Index offset(const Block& block, int row, int column) const {
    const Strides& strides = block.p.result_strides;
    return offsets[row] + (block.column + column) / INTERLEAVE * strides.channel +
           column % INTERLEAVE * (strides.spatial[RANK - 1] / INTERLEAVE);
  }

  // Deals the cells to the threads, N at a time, and calls `visit(row, column)` for the real ones.
  template <int N, int UNROLL, class Visit>
  __device__ void deal(const Block& block, Visit visit) {
#pragma unroll UNROLL
    for (unsigned n = threadIdx.x * N; n < ROWS * COLUMNS; n += THREADS * N) {
      const int row = FILTERS_ADJACENT ? n / RUN : n % RUN / INTERLEAVE;
      const int column = FILTERS_ADJACENT ? n % RUN : n / RUN * INTERLEAVE + n % INTERLEAVE;
      if (real[row] && block.column + Index(column) < block.p.columns) visit(row, column);
    }
  }
};

union alignas(1024) Shared {
  Stage stages[STAGES];
  Results results;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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
    sum +=
        convert<Sum>(source[offset]) * convert<Sum>(weight[block.weight_at(column) + term.other]);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_kernel(const int* flag, const Factor* __restrict__ source,
                const Factor* __restrict__ weight, const Bias* __restrict__ bias,
                Result* __restrict__ result, const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const Block block(p);
  if (unneeded(flag) || block.row >= block.rows) return;

  Results& results = shared.results;
  if (CORE == Core::fma && p.epilogue.only_nans) {  // Most blocks have nothing to mend.
    bool marked = false;
    results.locate_rows(block);
    __syncthreads();
    results.deal<1, 4>(block, [&](int row, int column) {
      marked |= is_nan(result[results.offset(block, row, column)]);
    });
    if (!__syncthreads_or(marked)) return;
  }

  const Loader loader(block);
  Multiplier core;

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
    core.multiply(shared.stages[reading].a, shared.stages[reading].b,
                  [&] { fill(writing, term + AHEAD * TILE_TERMS); });
    reading = reading + 1 == STAGES ? 0 : reading + 1;
    writing = writing + 1 == STAGES ? 0 : writing + 1;
  }
  core.finish();
  await_stages<0>();
  __syncthreads();

  results.locate_rows(block);
  const auto finished = [&](Sum sum, int column) {
    const Index filter = min(block.column + Index(column), p.columns - 1) / INTERLEAVE;
    return p.epilogue(sum, p.epilogue.bias_of(bias, block.group, filter));
  };
  bool saw_nan = false;
  core.each([&](int row, int column, Sum sum) {
    saw_nan |= is_nan(sum);
    results.at(row, column) = finished(sum, column);
  });
  if (TRANSPOSED && PADDED_AXES && !SPLIT && is_float<Sum> && __syncthreads_or(saw_nan)) {
    results.deal<1, 1>(block, [&](int row, int column) {
      if (!is_nan(results.at(row, column))) return;
      const Sum sum = recompute(block, block.row + row, block.column + column, source, weight);
      results.at(row, column) = finished(sum, column);
    });
  }
  __syncthreads();
  results.deal<RESULT_COPY, 4>(block, [&](int row, int column) {
    const auto cells = load_cells<RESULT_COPY>(&results.at(row, column));
    p.epilogue.store(result + results.offset(block, row, column), cells);
  });
}
