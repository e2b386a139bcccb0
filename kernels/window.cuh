// The stride and padding index map: from an output cell and a tap to an input cell.
#pragma once
#include "indexing.cuh"

constexpr Index NO_CELL = -1;

// One comparison: a negative position wraps to a large one.
__device__ inline bool is_inside(Index position, Index size) {
  using Unsigned = Either<sizeof(Index) == 4, uint32_t, uint64_t>;
  return Unsigned(position) < Unsigned(size);
}

// MODES has one octal digit for each axis, the first axis's lowest.
constexpr Mode mode_of(int axis) { return Mode(MODES >> 3 * axis & 7); }

// The real cell that a position stands for, provided that the padding is narrower than the array.
__device__ inline Index near_cell(Index position, Index size, Mode mode) {
  if (mode == Mode::replicate) return min(max(position, Index(0)), size - 1);
  if (mode == Mode::circular) return position + (position < 0 ? size : position < size ? 0 : -size);
  const Index repeat = mode == Mode::symmetric;
  position = max(position, -position - repeat);
  return min(position, 2 * (size - 1) + repeat - position);
}

// The real cell that a position stands for, or NO_CELL for a zero. Any width of padding works.
__device__ inline Index source_cell(Index position, Index size, Mode mode) {
  if (is_inside(position, size)) return position;
  if (mode == Mode::zeros) return NO_CELL;
  if (mode == Mode::replicate || (position > -size && position < 2 * size - 1)) {
    return near_cell(position, size, mode);
  }
  if (size == 1) return 0;
  const Index repeat = mode == Mode::symmetric;
  const Index period = mode == Mode::circular ? size : 2 * (size - 1 + repeat);
  position %= period;
  if (position < 0) position += period;
  return position < size ? position : period - repeat - position;
}

struct Axis {
  Index size, taps, before, out;
  Index end;  // of the padded input. Ceil mode's last window may pass it
  Divisor stride, dilation;
  Divisor visits;  // taps to try for each cell of the result
  Divisor skip;    // transposed: the distance between them

  struct Step {
    Index tap, cell;
  };

  __device__ Index position(Index at, Index tap) const {
    return at * stride.value + tap * dilation.value - before;
  }

  // The `visit`-th term of the result's cell `at`. Both directions meet cells in ascending order.
  __device__ Step follow(Index at, Index visit, Mode mode) const {
    if constexpr (!TRANSPOSED) {
      const Index place = position(at, visit);
      return {visit,
              mode != Mode::zeros && place >= end ? NO_CELL : source_cell(place, size, mode)};
    } else {
      // Solve window * stride + tap * dilation - before = at for the window.
      Index reach = max(at + before, Index(0));
      const Index tap = skip.peel(reach) + (visits.value - 1 - visit) * skip.value;
      Index window = at + before - tap * dilation.value;
      const bool lands = at < size && tap < taps && window >= 0 && stride.peel(window) == 0;
      return {tap, lands && window < out ? window : NO_CELL};
    }
  }

  // How many of window `at`'s taps lie before a position.
  __device__ Index taps_before(Index at, Index limit) const {
    const Index distance = limit - position(at, 0);
    return distance <= 0 ? 0 : min(taps, dilation.divide(distance - 1) + 1);
  }
};

struct Term {
  Point tap, cell;
  bool real;  // false over zero padding, or where a transposed tap lands on no window
};

struct Window {
  Axis axes[RANK];

  // The `visit`-th term, in row-major order over the first AXES axes. The others are left at 0.
  template <int AXES = RANK>
  __device__ Term follow(const Point& at, Index visit) const {
    Term term{{}, {}, true};
#pragma unroll
    for (int a = AXES - 1; a >= 0; --a) {
      const auto [tap, cell] =
          axes[a].follow(at[a], a ? axes[a].visits.peel(visit) : visit, mode_of(a));
      term.tap[a] = tap;
      term.cell[a] = cell;
      term.real &= cell != NO_CELL;
    }
    return term;
  }

  // A tap's row-major number within the window.
  __device__ Index number(const Point& tap) const {
    Index flat = 0;
#pragma unroll
    for (int a = 0; a < RANK; ++a) flat = flat * axes[a].taps + tap[a];
    return flat;
  }
};
