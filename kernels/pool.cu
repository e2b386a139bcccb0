// Pooling and its gradients straight from the index map. It accepts every problem.
//
// A team of TEAM threads, SPACING apart, owns one cell of the result and deals its window among
// its members. With a team of one, the order of terms is the reproducible order. Larger teams are
// for wide and global windows. The gradients gather, so there are no atomics.
#include "combine.cuh"
#include "summation.cuh"
#include "team.cuh"

static_assert(TEAM == 1 || OP != Op::max, "only a tap's number can settle a tie between members");

struct Params {
  Window window;
  Pooling pooling;
  Numbering numbering;
  Strides source_strides, result_strides;
  Index visits;
};
static_assert(MATCHES_PYTHON(Params{}));

struct Shared {
  State scratch[THREADS / 2];
};
static_assert(TEAM == 1 || sizeof(Shared) <= SHARED_BYTES);

__device__ inline auto first_state() {
  if constexpr (MAXIMUM) {
    return initial_state();
  } else {
    return Total{};
  }
}

template <class S>
__device__ void merge(S& mine, S theirs) {
  if constexpr (OP == Op::argmax) {
    const bool tie = !beats(mine.value, theirs.value);
    if (beats(theirs.value, mine.value) || (tie && theirs.tap < mine.tap)) mine = theirs;
  } else {
    mine += theirs;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    pool_kernel(const int* flag, const Source* __restrict__ source, Result* __restrict__ result,
                Winner* __restrict__ winners, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const int member = threadIdx.x / SPACING % TEAM;
  const Index n = Index(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / (SPACING * TEAM) * SPACING +
                  threadIdx.x % SPACING;
  const bool real = n < p.numbering.cells;
  const Cell cell = p.numbering(real ? n : 0);

  auto mine = first_state();
#pragma unroll 4
  for (Index visit = member; visit < p.visits; visit += TEAM) {
    const Term term = p.window.follow(cell.point, visit);
    const Cell from = {cell.sample, cell.group, 0, term.cell};
    // Loading apart from combining lets several loads be in flight.
    const Source value = term.real ? source[p.source_strides(from)] : Source{};
    if (!term.real) continue;
    combine(mine, p.pooling.operand(p.window, value, winners, from), 0,
            TRANSPOSED ? p.window.number(term.tap) : visit);
  }
  State state[1] = {mine};
  if constexpr (TEAM > 1) {
    merge_team<SPACING, TEAM>(state, shared_memory<Shared>().scratch, merge<State>);
  }
  if (!real || member > 0) return;
  // With Op::argmax, `result` or `winners` may be null.
  if (result) result[p.result_strides(cell)] = p.pooling.result(p.window, state[0], cell.point);
  if (OP == Op::argmax && winners) {
    winners[p.pooling.winner_strides(cell)] = p.pooling.winner(p.window, state[0], cell.point);
  }
}
