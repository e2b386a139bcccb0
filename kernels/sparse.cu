// A one-channel filter that sums in float64, tap by tap in row-major order. With SKIP, a weight of
// zero is no part of the window.
//
// A thread owns CELLS outputs, THREADS apart, and blocks take turns at the result. It does one of
// two jobs:
//  - Given the `numbers` of a few taps, it computes every output from those.
//  - Otherwise it follows a dense launch, whose weights the host has not seen. Each block looks at
//    them, and then computes every output again if that launch's float32 sums were not good enough
//    (NARROW), or else only the NaNs that a weight of zero may have spread. Mostly it just returns.
#include "window.cuh"

struct Params {
  Divisor extents[RANK], window[RANK];  // of the result and of the weights
  Point sizes, before;
  Point source_strides, weight_strides, result_strides;
  Index cells, taps;
};
static_assert(MATCHES_PYTHON(Params{}));

constexpr Mode MODE = mode_of(0);  // Every axis has the same.

__device__ inline Point unravel(Index n, const Divisor (&extents)[RANK]) {
  Point at;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) at[axis] = axis ? extents[axis].peel(n) : n;
  return at;
}

enum class Redo { nothing, nans, everything };

// The twin of `Weights.suit_float32`.
__device__ inline Redo inspect(const Weight* weights, const Params& p) {
  bool positive = false, negative = false, zero = false, extreme = false;
  for (Index tap = threadIdx.x; tap < p.taps; tap += THREADS) {
    const double weight = convert<double>(weights[dot(unravel(tap, p.window), p.weight_strides)]);
    positive |= weight > 0;
    negative |= weight < 0;
    zero |= weight == 0;
    extreme |= weight != 0 && !(fabs(weight) >= 0x1p-126 && fabs(weight) < 0x1p127);
  }
  const bool cancels = __syncthreads_or(positive) && __syncthreads_or(negative);
  if (NARROW && (cancels || __syncthreads_or(extreme))) return Redo::everything;
  return SKIP && __syncthreads_or(zero) ? Redo::nans : Redo::nothing;
}

// One cell of a window that may leave the array.
__device__ inline double padded_cell(const Source* source, const Point& at, const Point& tap,
                                     const Params& p) {
  Index offset = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const Index cell = source_cell(at[axis] + tap[axis] - p.before[axis], p.sizes[axis], MODE);
    if (cell == NO_CELL) return 0;
    offset += cell * p.source_strides[axis];
  }
  return convert<double>(source[offset]);
}

// Calls `add(tap, weight)` for each tap of the window.
template <class Add>
__device__ void each_tap(const Weight* weights, const int64_t* numbers, const Params& p, Add add) {
  for (Index i = 0; i < p.taps; ++i) {
    const Point tap = unravel(numbers ? Index(numbers[i]) : i, p.window);
    const double weight = convert<double>(weights[dot(tap, p.weight_strides)]);
    if (!SKIP || weight != 0) add(tap, weight);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sparse_kernel(const int* flag, const Source* __restrict__ source,
                  const Weight* __restrict__ weights, Result* __restrict__ result,
                  const int64_t* __restrict__ numbers, const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const Redo redo = numbers ? Redo::everything : inspect(weights, p);
  if (redo == Redo::nothing) return;

  for (Index first = Index(blockIdx.x) * THREADS * CELLS + threadIdx.x; first < p.cells;
       first += Index(gridDim.x) * THREADS * CELLS) {
    Point at[CELLS];
    bool wanted[CELLS], any_wanted = false;
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      at[i] = unravel(min(first + i * THREADS, p.cells - 1), p.extents);
      wanted[i] = first + i * THREADS < p.cells;
      if (redo == Redo::nans && wanted[i]) wanted[i] = is_nan(result[dot(at[i], p.result_strides)]);
      any_wanted |= wanted[i];
    }
    if (!any_wanted) continue;

    // Outputs whose windows are all real cells go through the taps together.
    Index corners[CELLS];
    bool inside[CELLS], any_inside = false;
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      inside[i] = wanted[i];
      Point corner;
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) {
        corner[axis] = at[i][axis] - p.before[axis];
        inside[i] &= corner[axis] >= 0 && corner[axis] + p.window[axis].value <= p.sizes[axis];
      }
      corners[i] = inside[i] ? dot(corner, p.source_strides) : 0;
      any_inside |= inside[i];
    }
    double sums[CELLS] = {};
    if (any_inside) {  // Then the window at corner 0, which the others read, is real too.
      each_tap(weights, numbers, p, [&](const Point& tap, double weight) {
        const Source* cells = source + dot(tap, p.source_strides);
#pragma unroll
        for (int i = 0; i < CELLS; ++i) sums[i] += weight * convert<double>(cells[corners[i]]);
      });
    }
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      if (wanted[i] && !inside[i]) {
        sums[i] = 0;
        each_tap(weights, numbers, p, [&](const Point& tap, double weight) {
          sums[i] += weight * padded_cell(source, at[i], tap, p);
        });
      }
      if (wanted[i]) result[dot(at[i], p.result_strides)] = convert<Result>(sums[i]);
    }
  }
}
