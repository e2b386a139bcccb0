// Following given indices from their windows into the plane. A thread owns one window.
//
// With CHECK, it sets `stray` if its index is outside its window, and nothing else is touched.
// Otherwise it is the gradient of unpooling: the source cell at the index, or zero if the index is
// stray or a later window names the same cell.
#include "spans.cuh"

struct Params {
  Numbering numbering;
  Spans windows[RANK];  // from a window to its cells
  Spans over[RANK];     // from a cell to the windows over it
  Divisor sizes[RANK];
  Strides source_strides, result_strides, winner_strides;
  Index plane, visits;
};
static_assert(MATCHES_PYTHON(Params{}));

// Whether `window` is the last, in row-major order, of those that name the cell at `point`.
__device__ bool is_last(const Cell& window, const Point& point, const Winner* winners,
                        const Params& p) {
  const Met over(p.over, point);
  for (Index visit = p.visits - 1; visit >= 0; --visit) {
    const Cell other = {window.sample, window.group, 0, over.visited(p.over, visit)};
    bool itself = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) itself &= other.point[a] == window.point[a];
    if (itself) break;
    if (!over.holds(other.point)) continue;
    if (winners[p.winner_strides(other)] == winners[p.winner_strides(window)]) return false;
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    lookup_kernel(const int* flag, const Source* __restrict__ source, Result* __restrict__ result,
                  const Winner* __restrict__ winners, int* stray,
                  const __grid_constant__ Params p) {
  if (unneeded(flag) || thread_number() >= p.numbering.cells) return;
  const Cell window = p.numbering(thread_number());
  const int64_t named = winners[p.winner_strides(window)];
  const bool in_plane = uint64_t(named) < uint64_t(p.plane);

  Cell cell = window;
  Index rest = in_plane ? Index(named) : 0;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) cell.point[a] = p.sizes[a].peel(rest);
  const bool in_window = in_plane && Met(p.windows, window.point).holds(cell.point);

  if constexpr (CHECK) {
    if (!in_window) *stray = 1;
  } else {
    const bool won = in_window && is_last(window, cell.point, winners, p);
    const Source value = won ? source[p.source_strides(cell)] : Source{};
    result[p.result_strides(window)] = convert<Result>(value);
  }
}
