// Convolution as a GEMM whose input is staged once for all taps, straight from the caller's array.
//
//   rows  a box of (sample, *out)      columns  filters      terms  (channel, *taps)
//
// A block owns ROWS x COLUMNS sums of one bundle of groups, over one split of the channels. It
// stages the box's halo a slab of channels at a time, and each tap reads that at its own offset.
// Meanwhile the weights, packed by halo_weights.cu, stream through a ring of STAGES stages. The
// sums leave in the caller's layout, with the bias.
//
// A transposed convolution comes as a stride-1 one with a column for each filter and each remainder
// of the strides, so that a block writes adjacent cells of the result.
//
//   site   a place in the source that a block reads     position  its place in the halo
//   chunk  16 bytes of a site's channels                plane     one chunk of every site
//   slab   the PLANES planes that are staged together   step      two chunks, one `mma` deep
//   stage  the weights of STEPS steps                   round     one of a slab's ROUNDS stages
#include "halo_results.cuh"

constexpr int AHEAD = STAGES - 1;  // stages being copied at any time

struct Shared {
  Tables tables;
  union {
    struct {
      Halo halo;
      Stage stages[STAGES];
    } factors;
    Results results;
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Stages all of the block's terms in turn, and calls `multiply(factors)` for each stage.
template <bool RARE, class Multiply>
__device__ void sweep(Shared& shared, const Block& block, const Source* source,
                      const Words* weights, Multiply multiply) {
  const Params& p = block.p;
  Loader loader(block, shared.tables, source);
  auto& [halo, stages] = shared.factors;

  const Index panel = block.bundle * p.column_blocks.value + block.column_block;
  const Index first_stage = (panel * p.slabs + block.first_slab()) * ROUNDS;
  const Index stop_stage = (panel * p.slabs + block.stop_slab()) * ROUNDS;
  const auto fill = [&](Index n) {
    const Words* from = weights + n * Stage::VECTORS + threadIdx.x;
    Words* to = stages[unsigned(n) % STAGES].vectors + threadIdx.x;
#pragma unroll
    for (int first = 0; first < Stage::VECTORS; first += THREADS) {
      const bool inside = first + THREADS <= Stage::VECTORS || first + threadIdx.x < Stage::VECTORS;
      if (inside && n < stop_stage) stage_cells<4>(to[first].cells, from[first].cells, true);
    }
    commit_stage();
  };

#pragma unroll
  for (int i = 0; i < AHEAD; ++i) fill(first_stage + i);
  Index stage = first_stage;
  const auto multiply_round = [&](int round, auto meanwhile) {
    await_stages<AHEAD - 1>();
    publish_tiles();
    __syncthreads();  // This stage has landed, and nothing reads the one that is written next.
    fill(stage + AHEAD);
    meanwhile();
    const int* strips = shared.tables.strip_positions + round * STAGE_STRIPS;
    multiply(Factors{halo, stages[unsigned(stage++) % STAGES], strips});
  };

  constexpr bool PREFETCHES = PREFETCH && !RARE;
  if constexpr (PREFETCHES) loader.prefetch(block.first_slab());
#pragma unroll 1
  for (Index slab = block.first_slab(); slab < block.stop_slab(); ++slab) {
    if constexpr (RARE) {
      loader.stage_slowly<TRANSPOSED>(halo, slab);
    } else {
      loader.stage(halo, slab);
    }
    // Within a round, the loads are issued between the products.
    if constexpr (PREFETCHES) multiply_round(0, [&] { loader.prefetch(slab + 1); });
#pragma unroll 1
    for (int round = PREFETCHES; round < ROUNDS; ++round) multiply_round(round, [] {});
    __syncthreads();  // Nothing reads the halo any more.
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    halo_kernel(const int* flag, const Source* __restrict__ source,
                const Words* __restrict__ weights, const Bias* __restrict__ bias,
                Result* __restrict__ result, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  Shared& shared = shared_memory<Shared>();
  const Tables& tables = shared.tables;
  const Block block(p);
  block.tabulate(shared.tables, bias);
  __syncthreads();

  Sums sums = Multiplier::own_sums();
  const Multiplier core(p, tables, shared.factors.halo, sums);
  sweep<false>(shared, block, source, weights,
               [&](const Factors& from) { core.multiply(sums, from); });

  // A NaN may come from a zero that stands for no term, or mark a factor that cannot be split.
  if constexpr (REPAIR) {
    if (block_has_nan(sums)) {
      Repair repair(sums);
      sweep<true>(shared, block, source, weights,
                  [&](const Factors& from) { multiply_exactly(repair, p, tables, from); });
    }
  }

  Results& results = shared.results;
  if (p.epilogue.relu) {
    results.put(sums, p.epilogue, tables, result);
  } else {
    results.put(sums, Epilogue{}, tables, result);  // Half the instructions.
  }
  results.flush(tables, result, p.result_aligned);
}
