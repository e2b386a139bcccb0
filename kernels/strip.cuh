// A strip is a thread's Z.outputs x Y.outputs x X.outputs cells of GROUPS adjacent groups. This
// reads the cells under it straight from global memory, so that nothing needs to be aligned but
// the groups. Neighbouring threads read neighbouring cells, and L1 serves what they share.
//
// RANK is 2 or 3. Padding that stands for real cells must be narrower than the array.
#pragma once
#include "slide.cuh"

constexpr int DEPTH = window_cells(Z, Z.taps), HEIGHT = window_cells(Y, Y.taps);
constexpr int WIDTH = window_cells(X, X.taps), TAPS = Z.taps * Y.taps * X.taps;

template <class T>
using Lane = Vector<T, GROUPS>;

// A corner, moved by a few cells.
__device__ inline Cell moved(Cell corner, int z, int y, int x = 0) {
  if (RANK == 3) corner.point[0] += z;
  corner.point[Y_AXIS] += y;
  corner.point[X_AXIS] += x;
  return corner;
}

// Where a position along one axis is in memory, if it is anywhere.
struct AxisCell {
  Index cell;
  bool real;
};

// The positions of an array with no padding.
struct Bounds {
  const Point& extents;

  static constexpr bool maps(int) { return false; }
  __device__ AxisCell operator()(int axis, Index position) const {
    return {position, is_inside(position, extents[axis])};
  }
};

// The positions of the source. Past the `end`, only pooling must tell that there is no cell.
template <bool OVERHANG>
struct Padding {
  const Window& window;

  static constexpr bool maps(int axis) { return mode_of(axis) != Mode::zeros; }
  __device__ AxisCell operator()(int a, Index position) const {
    const Axis& axis = window.axes[a];
    if (!maps(a)) return {position, is_inside(position, TRANSPOSED ? axis.out : axis.size)};
    const Index cell = near_cell(min(position, axis.end - 1), axis.size, mode_of(a));
    return {cell, !OVERHANG || position < axis.end};
  }
};

// Calls `visit(x, address, real)` for N cells of the row that starts at `first`. STEP is the stride
// along x if it is known, which makes the addresses one pointer and constants.
template <int N, int STEP, class T, class Positions, class Visit>
__device__ void along_row(T* array, const Strides& strides, Positions positions, Cell first,
                          Visit visit) {
  bool real = true;
  unrolled<X_AXIS>([&](int axis) {
    const AxisCell found = positions(axis, first.point[axis]);
    first.point[axis] = found.cell;
    real &= found.real;
  });
  const Index start = first.point[X_AXIS], step = STEP ? STEP : strides.spatial[X_AXIS];
  first.point[X_AXIS] = 0;
  T* row = array + settled(strides(first) + (Positions::maps(X_AXIS) ? 0 : start * step));
  unrolled<N>([&](int x) {
    const AxisCell found = positions(X_AXIS, start + x);
    const Index offset = Positions::maps(X_AXIS) ? settled(found.cell * step) : x * step;
    visit(x, row + offset, real && found.real);
  });
}

// N cells of a row in registers. Those that nothing uses are never loaded.
template <class T, int N, int STEP>
struct Row {
  Lane<T> cells[N];

  template <class Positions>
  __device__ Row(const T* array, const Strides& strides, Positions positions, const Cell& first,
                 T absent = {}) {
    along_row<N, STEP>(array, strides, positions, first, [&](int x, const T* from, bool real) {
      cells[x] = load_cells_if<GROUPS>(real, from, absent);
    });
  }
  __device__ const Lane<T>& operator[](int x) const { return cells[x]; }
};

// Calls `visit(z, y, taps)` for each row of outputs that reads a row of the window. `taps` counts
// those before that row's, in row-major order.
template <class Visit>
__device__ void each_reader(int plane, int row, Visit visit) {
  unrolled<Z.outputs>([&](int z) {
    const int tap_z = tap_over(Z, z, plane);
    if (!is_tap(Z, tap_z)) return;
    unrolled<Y.outputs>([&](int y) {
      const int tap_y = tap_over(Y, y, row);
      if (is_tap(Y, tap_y)) visit(z, y, (tap_z * Y.taps + tap_y) * X.taps);
    });
  });
}
