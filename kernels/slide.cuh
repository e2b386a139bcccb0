// What a `Slide` says at compile time: which of a thread's cells meet which taps.
#pragma once
#include "window.cuh"

constexpr int Y_AXIS = RANK - 2, X_AXIS = RANK - 1;

// The cells that a thread's outputs read under `taps` taps, and the cells between threads.
constexpr int window_cells(Slide s, int taps) {
  return ((s.outputs - 1) * s.stride + (taps - 1) * s.dilation + s.shift) / s.up + 1;
}
constexpr int thread_step(Slide s) { return s.outputs * s.stride / s.up; }

// The cell that an output reads with a tap that lands.
constexpr int cell_under(Slide s, int output, int tap) {
  return (output * s.stride + tap * s.dilation + s.shift) / s.up;
}

// The tap with which an output would read a cell, and whether the window has such a tap.
constexpr int tap_over(Slide s, int output, int cell) {
  const int distance = cell * s.up - output * s.stride - s.shift;
  return distance % s.dilation ? -1 : distance / s.dilation;
}
constexpr bool is_tap(Slide s, int tap) { return unsigned(tap) < unsigned(s.taps); }

// Calls `visit(0)` to `visit(N - 1)`, unrolled, so that arrays indexed by it stay in registers.
template <int N, class Visit>
__device__ void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < N; ++i) visit(i);
}
