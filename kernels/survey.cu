// The range of dense, aligned integers: each block reports the least and the greatest that it met.
//
// A filter launches this before the host has seen its weights, so that one wait serves for both.
// The range would settle nothing if a weight is negative, or if they sum to no more than
// `headroom`. Then the cells are not read, and the least is reported as greater than the greatest.
#include "team.cuh"

struct Params {
  Index cells, taps, headroom;
};
static_assert(MATCHES_PYTHON(Params{}));

using Whole = Either<same<Source, uint32_t>, uint32_t, int32_t>;
struct Range {
  Whole least, most;

  __device__ void take(Range other) { *this = {min(least, other.least), max(most, other.most)}; }
};

union Shared {
  Range ranges[THREADS / 2];
  float totals[THREADS / 2];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// There is at most one weight for each thread.
__device__ inline bool range_matters(const Weight* weights, const Params& p) {
  const Index tap = threadIdx.x;
  const float weight = tap < p.taps ? convert<float>(weights[tap]) : 0;
  float total[1] = {weight};
  merge_team<1, THREADS>(total, shared_memory<Shared>().totals, [](float& a, float b) { a += b; });
  const bool large = __syncthreads_or(tap == 0 && total[0] > p.headroom * (1 + 0x1p-18f));
  return large && !__syncthreads_or(weight < 0);
}

__device__ inline Range own_range(const Source* cells, const Params& p) {
  constexpr int WIDTH = 16 / sizeof(Source), BATCH = 4;
  const Index vectors = p.cells / WIDTH, threads = Index(gridDim.x) * THREADS;
  // One of the cells after the last whole vector, or else the last cell.
  const Whole last = cells[min(vectors * WIDTH + Index(threadIdx.x), p.cells - 1)];
  Range range{last, last};
  for (Index first = thread_number(); first < vectors; first += BATCH * threads) {
    Vector<Source, WIDTH> batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      batch[i] = load_cells<WIDTH>(cells + min(first + i * threads, vectors - 1) * WIDTH);
#pragma unroll
    for (int i = 0; i < BATCH * WIDTH; ++i) {
      const Whole cell = batch[i / WIDTH][i % WIDTH];
      range.take({cell, cell});
    }
  }
  return range;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    survey_kernel(const int* flag, const Source* __restrict__ cells,
                  const Weight* __restrict__ weights, int64_t* __restrict__ report,
                  const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const bool wanted = !weights || range_matters(weights, p);
  Range range[1] = {wanted ? own_range(cells, p) : Range{1, 0}};
  merge_team<1, THREADS>(range, shared_memory<Shared>().ranges,
                         [](Range& a, Range b) { a.take(b); });
  if (threadIdx.x > 0) return;
  report[2 * blockIdx.x] = range[0].least;
  report[2 * blockIdx.x + 1] = range[0].most;
}
