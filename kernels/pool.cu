// Pooling and its gradients straight from the index map. It accepts every problem.
//
// A team of TEAM threads, SPACING apart, owns one cell of the result and deals its window among
// its members. With a team of one, the order of terms is the reproducible order. Larger teams are
// for wide and global windows. The gradients gather, so there are no atomics.
//
// The team owns that cell in each of STACK groups, which share the work of finding its terms.
#include "combine.cuh"
#include "slide.cuh"
#include "summation.cuh"
#include "team.cuh"

static_assert(TEAM == 1 || OP != Op::max, "only a tap's number can settle a tie between members");

struct Params {
  Window window;
  Pooling pooling;
  Numbering numbering;  // of the stacks, whose groups are `numbering.groups` apart
  Strides source_strides, result_strides;
  Index visits, groups;
};
static_assert(MATCHES_PYTHON(Params{}));

struct Shared {
  State scratch[THREADS / 2];
};
static_assert(TEAM == 1 || STACK == 1);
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

  const auto group_of = [&](int i) { return cell.group + i * p.numbering.groups.value; };

  decltype(first_state()) mine[STACK];
  unrolled<STACK>([&](int i) { mine[i] = first_state(); });
  // A stack that passes the last group reads that one again.
  const auto under = [&](const Term& term, int i) {
    return Cell{cell.sample, i ? min(group_of(i), p.groups - 1) : cell.group, 0, term.cell};
  };
  constexpr int BATCH = TRANSPOSED && TEAM == 1 ? 1 : 4;  // terms whose loads are in flight
#pragma unroll 1
  for (Index first = member; first < p.visits; first += BATCH * TEAM) {
    Term terms[BATCH];
    Source values[BATCH][STACK];
    unrolled<BATCH>([&](int t) {
      terms[t] = p.window.follow(cell.point, first + t * TEAM);
      terms[t].real &= first + t * TEAM < p.visits;
      unrolled<STACK>([&](int i) {
        values[t][i] = terms[t].real ? source[p.source_strides(under(terms[t], i))] : Source{};
      });
    });
    unrolled<BATCH>([&](int t) {
      if (!terms[t].real) return;
      const TapNumber tap = TRANSPOSED ? p.window.number(terms[t].tap) : first + t * TEAM;
      unrolled<STACK>([&](int i) {
        const auto operand = p.pooling.operand(p.window, values[t][i], winners, under(terms[t], i));
        combine(mine[i], operand, 0, tap);
      });
    });
  }
  State states[STACK];
  unrolled<STACK>([&](int i) { states[i] = mine[i]; });
  if constexpr (TEAM > 1) {
    merge_team<SPACING, TEAM>(states, shared_memory<Shared>().scratch, merge<State>);
  }
  if (!real || member > 0) return;
  unrolled<STACK>([&](int i) {
    const Cell to{cell.sample, group_of(i), cell.channel, cell.point};
    if (i > 0 && to.group >= p.groups) return;
    // With Op::argmax, `result` or `winners` may be null.
    if (result) result[p.result_strides(to)] = p.pooling.result(p.window, states[i], to.point);
    if (OP == Op::argmax && winners) {
      winners[p.pooling.winner_strides(to)] = p.pooling.winner(p.window, states[i], to.point);
    }
  });
}
