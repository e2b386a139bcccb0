// Convolution as a GEMM whose input is staged once for all taps, straight from the caller's array.
//
//   rows  a box of (sample, *out)      columns  filters      terms  (channel, *taps)
//
// A block owns ROWS x COLUMNS sums of one bundle of groups, over one split of the channels. It
// stages the box's halo a slab of channels at a time, and each tap reads that at its own offset.
// Meanwhile the weights, packed by halo_weights.cu, stream through a ring of STAGES stages. The
// sums leave through shared memory in the caller's layout, with the bias.
//
// A transposed convolution comes as a stride-1 one with a column for each filter and each remainder
// of the strides, so that a block writes whole runs of the result.
#include "halo_cores.cuh"

constexpr int AHEAD = STAGES - 1;  // stages being copied at any time

// The block's results. The pitches stagger the banks.
struct Results {
  static constexpr bool BY_ROWS = INTERLEAVE == 0;
  static constexpr int PITCH = BY_ROWS ? COLUMNS | 8 : ROWS + 16 / sizeof(Result);
  alignas(16) Result cells[(BY_ROWS ? ROWS : COLUMNS) * PITCH];

  __device__ void put(Sums& sums, const Tables& tables, const Epilogue& epilogue) {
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

  template <int WIDTH>
  __device__ static void store(Result* result, Place row, Place column, const Result* from) {
    const auto vector = load_cells<WIDTH>(from);
    Result* to = result + settled(row.offset + column.offset);
    if (!(row.edges & column.edges)) store_vector(to, vector);
  }

  // Where neighbouring columns are adjacent in the result, WIDTH at a time.
  template <int WIDTH>
  __device__ void store_rows(Result* result, const Tables& tables) const {
#pragma unroll 4
    for (unsigned n = threadIdx.x * WIDTH; n < ROWS * COLUMNS; n += THREADS * WIDTH) {
      const int row = n / COLUMNS, column = n % COLUMNS;
      store<WIDTH>(result, tables.rows[row], tables.columns[column], cells + row * PITCH + column);
    }
  }

  // Where neighbouring rows are, each with INTERLEAVE columns.
  __device__ void store_columns(Result* result, const Tables& tables) const {
    constexpr int GROUP = larger(1, INTERLEAVE), RUN = ROWS * GROUP;
    constexpr int OWN = THREADS % GROUP == 0 && RUN % (2 * THREADS) == 0 ? 2 : 1;
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < RUN; n += OWN * THREADS) {
      const int top = n / GROUP, left = n % GROUP;
      Place rows[OWN];
#pragma unroll
      for (int i = 0; i < OWN; ++i) rows[i] = tables.rows[top + i * THREADS / GROUP];
#pragma unroll 8
      for (int step = 0; step < COLUMNS; step += GROUP) {
        const Place column = tables.columns[left + step];
        const Result* from = cells + (left + step) * PITCH + top;
#pragma unroll
        for (int i = 0; i < OWN; ++i) store<1>(result, rows[i], column, from + i * THREADS / GROUP);
      }
    }
  }
};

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
  const Loader loader{p, shared.tables, source};
  auto& [halo, stages] = shared.factors;

  const Index panel = block.bundle * p.column_blocks.value + block.column_block;
  const Words* next =
      weights + (panel * p.slabs + block.first_slab()) * ROUNDS * Stage::VECTORS + threadIdx.x;
  int left = (block.stop_slab() - block.first_slab()) * ROUNDS;
  const auto fill = [&](Stage& stage) {
    if (left > 0) {
#pragma unroll
      for (int first = 0; first < Stage::VECTORS; first += THREADS) {
        if (first + THREADS > Stage::VECTORS && first + threadIdx.x >= Stage::VECTORS) break;
        stage_cells<4>((stage.vectors + threadIdx.x)[first].cells, next[first].cells, true);
      }
    }
    commit_stage();
    next += Stage::VECTORS;
    --left;
  };

#pragma unroll
  for (int i = 0; i < AHEAD; ++i) fill(stages[i]);
  int reading = 0, writing = AHEAD;
#pragma unroll 1
  for (Index slab = block.first_slab(); slab < block.stop_slab(); ++slab) {
    loader.template stage<RARE>(halo, slab);
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      await_stages<AHEAD - 1>();
      publish_tiles();
      __syncthreads();  // This stage has landed, and nothing reads the one that is written next.
      fill(stages[writing]);
      multiply(
          Factors{halo, stages[reading], shared.tables.chunk_positions + round * Stage::CHUNKS});
      writing = reading;
      reading = reading + 1 == STAGES ? 0 : reading + 1;
    }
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
  const Multiplier core(tables, shared.factors.halo, sums);
  sweep<false>(shared, block, source, weights,
               [&](const Factors& from) { core.multiply(sums, from); });

  // A NaN may come from a zero that stands for no term, or mark a factor that cannot be split.
  if constexpr (REPAIR) {
    if (block_has_nan(sums)) {
      Repair repair(sums);
      sweep<true>(shared, block, source, weights,
                  [&](const Factors& from) { multiply_exactly(repair, tables, from); });
    }
  }

  Results& results = shared.results;
  if (p.epilogue.relu) {
    results.put(sums, tables, p.epilogue);
  } else {
    results.put(sums, tables, Epilogue{});  // Half the instructions.
  }
  __syncthreads();
  if constexpr (!Results::BY_ROWS) {
    results.store_columns(result, tables);
  } else if (p.result_aligned) {
    results.store_rows<smaller(8, 16 / sizeof(Result))>(result, tables);
  } else {
    results.store_rows<1>(result, tables);
  }
}
