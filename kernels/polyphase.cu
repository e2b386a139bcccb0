// Filtering between two rates: output m is the sum over k of x[k] * h[first + m*down - k*up].
//
// Outputs that are `period` apart meet the same taps. A thread owns PERIODS of them, so it loads
// each tap once for all. Neighbouring threads own neighbouring outputs or, if that is nearer in
// memory, the same output of neighbouring signals. Complex cells are two adjacent real parts.
// Unless RUN is 0, a sum is cut into runs of that many terms, which are added up in float64.
#include "indexing.cuh"

struct Params {
  // Threads are numbered over the signals and the outputs, in the order of the result's memory.
  Divisor extents[RANK];  // along AXIS: `period` for each batch of PERIODS periods
  Point source_strides, result_strides;
  Divisor period, up;
  Index down, stride;           // `stride` cells go by in a period
  Index first_cell, first_tap;  // first = first_cell * up + first_tap
  Index taps, terms, tap_stride, size, outputs, threads;
};
static_assert(MATCHES_PYTHON(Params{}));

// One real sum for each pair of a cell's part and a tap's.
constexpr int PAIRS = SOURCE_PARTS * TAP_PARTS;
using Sums = Sum[PERIODS][PAIRS];

// Adds the terms `from` to `to` by ascending cell. Term 0 is `cell` times `tap`.
template <bool INSIDE>
__device__ void add_terms(Sums& sums, const Source* x, const Sum* h, Index cell, Index tap,
                          Index from, Index to, const Params& p) {
  const Index step = ADJACENT ? SOURCE_PARTS : p.source_strides[AXIS];
#pragma unroll 4
  for (Index term = from; term < to; ++term) {
    const Sum* weight = h + (tap - term * p.up.value) * p.tap_stride;
#pragma unroll
    for (int i = 0; i < PERIODS; ++i) {
      const Index at = cell + term + i * p.stride;
      if (!INSIDE && (at < 0 || at >= p.size)) continue;
#pragma unroll
      for (int a = 0; a < SOURCE_PARTS; ++a) {
        const Sum part = convert<Sum>((x + (cell + i * p.stride) * step)[term * step + a]);
#pragma unroll
        for (int b = 0; b < TAP_PARTS; ++b) sums[i][a * TAP_PARTS + b] += part * weight[b];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    polyphase_kernel(const int* flag, const Source* __restrict__ x, const Sum* __restrict__ h,
                     Sum* __restrict__ result, const __grid_constant__ Params p) {
  Index n = thread_number();
  if (unneeded(flag) || n >= p.threads) return;
  Point at;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) at[axis] = axis ? p.extents[axis].peel(n) : n;
  Index batch = at[AXIS];
  const Index within = p.period.peel(batch), output = batch * PERIODS * p.period.value + within;
  at[AXIS] = 0;
  x += dot(at, p.source_strides);
  result += dot(at, p.result_strides);

  // The newest cell meets tap `phase`, and each older one the tap that is `up` further on.
  Index newest = p.first_tap + within * p.down;
  const Index phase = p.up.peel(newest);
  const Index oldest = p.first_cell + newest + batch * PERIODS * p.stride - (p.terms - 1);
  const Index last_tap = phase + (p.terms - 1) * p.up.value;
  const bool inside = oldest >= 0 && oldest + p.terms + (PERIODS - 1) * p.stride <= p.size;

  Either<RUN != 0, double, Sum> totals[PERIODS][PAIRS] = {};
  for (Index from = 0; from < p.terms; from += RUN ? RUN : p.terms) {
    Sums sums = {};
    const Index first = from == 0 && last_tap >= p.taps ? 1 : from;  // Some phases are one short.
    const Index to = RUN ? min(p.terms, from + RUN) : p.terms;
    if (inside) {
      add_terms<true>(sums, x, h, oldest, last_tap, first, to, p);
    } else {
      const Index first_real = -oldest - (PERIODS - 1) * p.stride, end = p.size - oldest;
      add_terms<false>(sums, x, h, oldest, last_tap, max(first, first_real), min(to, end), p);
    }
#pragma unroll
    for (int i = 0; i < PERIODS * PAIRS; ++i)
      totals[i / PAIRS][i % PAIRS] += sums[i / PAIRS][i % PAIRS];
    if (!RUN) break;
  }

#pragma unroll
  for (int i = 0; i < PERIODS; ++i) {
    const Index m = output + i * p.period.value;
    Sum parts[2] = {};
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const int a = pair / TAP_PARTS, b = pair % TAP_PARTS;
      parts[(a + b) % 2] += Sum(a && b ? -totals[i][pair] : totals[i][pair]);
    }
#pragma unroll
    for (int part = 0; part < larger(SOURCE_PARTS, TAP_PARTS); ++part) {
      if (m < p.outputs) result[m * p.result_strides[AXIS] + part] = parts[part];
    }
  }
}
