// Pooling whose windows are adaptive, or whose winners are given.
//
//   mean, argmax  a window reduces its cells
//   spread        a cell sums the shares of the windows over it
//   route         a cell sums the windows that name it or, with LAST_WINS, takes the last of them
//
// A team of TEAM threads, SPACING apart, owns one cell of the result and deals what that cell meets
// among its members. With a team of one, the order of terms is the reproducible order. Every
// operation gathers: there are no atomics, and a given index is only ever compared.
#include "spans.cuh"
#include "summation.cuh"
#include "team.cuh"

static_assert(TEAM == 1 || !LAST_WINS, "members do not know which of them saw the last window");

struct Params {
  Numbering numbering;
  Spans spans[RANK];    // from the result to the source
  Spans windows[RANK];  // from a window to its cells
  Strides source_strides, result_strides, winner_strides;
  Point index_steps;  // the row-major strides of a plane of the input
  Index visits;
};
static_assert(MATCHES_PYTHON(Params{}));

constexpr Index NO_INDEX = -1;

struct Best {
  Sum value = 0;
  Index index = NO_INDEX;

  // NaN beats every number, and a tie goes to the lower index.
  __device__ void add(const Best& other) {
    const bool better = !(other.value <= value) && value == value;
    const bool worse = !(value <= other.value) && other.value == other.value;
    if (other.index == NO_INDEX) return;
    if (index == NO_INDEX || better || (!worse && other.index < index)) *this = other;
  }
};

template <class T>
struct Shared {
  T scratch[THREADS / 2];
};

// For member 0, the team's. The whole block must call this.
template <class T, class Merge>
__device__ T merged(T mine, Merge merge) {
  T values[1] = {mine};
  if constexpr (TEAM > 1) {
    static_assert(sizeof(Shared<T>) <= SHARED_BYTES || TEAM == 1);
    merge_team<SPACING, TEAM>(values, shared_memory<Shared<T>>().scratch, merge);
  }
  return values[0];
}

// With Op::argmax, `result` or `winners` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
    irregular_kernel(const int* flag, const Source* __restrict__ source,
                     Result* __restrict__ result, Winner* __restrict__ winners,
                     const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const int member = threadIdx.x / SPACING % TEAM;
  const Index n = Index(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / (SPACING * TEAM) * SPACING +
                  threadIdx.x % SPACING;
  const bool writes = n < p.numbering.cells && member == 0;
  const Cell cell = p.numbering(n < p.numbering.cells ? n : 0);
  const Met met(p.spans, cell.point);

  Best best;
  Total total;
#pragma unroll 4
  for (Index visit = member; visit < p.visits; visit += TEAM) {
    const Cell from = {cell.sample, cell.group, 0, met.visited(p.spans, visit)};
    if (!met.holds(from.point)) continue;
    const Sum value = convert<Sum>(source[p.source_strides(from)]);
    if constexpr (OP == Op::argmax) {
      best.add({value, dot(from.point, p.index_steps)});
    } else if constexpr (OP == Op::route) {
      const int64_t named = winners[p.winner_strides(from)];
      if (named != dot(cell.point, p.index_steps)) continue;
      if (LAST_WINS) total.run = value;
      if (!LAST_WINS) total += value;
    } else {
      total += OP == Op::spread ? value / Sum(Met(p.windows, from.point).cells()) : value;
    }
  }

  if constexpr (OP == Op::argmax) {
    best = merged(best, [](Best& mine, const Best& theirs) { mine.add(theirs); });
    if (writes && result) result[p.result_strides(cell)] = convert<Result>(best.value);
    if (writes && winners) winners[p.winner_strides(cell)] = Winner(best.index);
  } else {
    Sum sum = merged(Sum(total), [](Sum& mine, Sum theirs) { mine += theirs; });
    if (OP == Op::mean) sum /= Sum(met.cells());
    if (writes) result[p.result_strides(cell)] = convert<Result>(sum);
  }
}
