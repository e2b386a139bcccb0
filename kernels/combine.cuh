// What each operation does with the cells of a window. pool.cu, strip.cu and tile.cu share it.
//
//   convolve  sums cell * weight
//   max       keeps the first largest cell, or with MINIMUM the first smallest
//   argmax    also keeps its tap
//   mean      sums cells and divides
//   route     the gradient of max: sums the gradients of the windows that this cell won
//   spread    the gradient of mean: sums the shares of the windows that hold this cell
#pragma once
#include "window.cuh"

constexpr bool MAXIMUM = OP == Op::max || OP == Op::argmax;

struct alignas(2 * larger(sizeof(Sum), sizeof(TapNumber))) Tagged {
  Sum value;
  TapNumber tap;
};

// A source cell as `combine` takes it, and the running result.
using Operand = Either<OP == Op::route, Tagged, Sum>;
using State = Either<OP == Op::argmax, Tagged, Sum>;

constexpr TapNumber NO_TAP = -1;

__device__ inline Sum value_of(Sum sum) { return sum; }
__device__ inline Sum value_of(Tagged tagged) { return tagged.value; }
__device__ inline TapNumber tap_of(Sum) { return NO_TAP; }
__device__ inline TapNumber tap_of(Tagged tagged) { return tagged.tap; }

// The cell that changes no result, which stands in where the source has none.
__device__ inline Source neutral() {
  return !MAXIMUM ? Source{} : MINIMUM ? largest<Source>() : lowest<Source>();
}

template <class S = State>
__device__ S initial_state() {
  if constexpr (OP == Op::argmax) {
    return S{convert<Sum>(neutral()), NO_TAP};
  } else {
    return MAXIMUM ? convert<S>(neutral()) : S(0);
  }
}

// NaN beats every number, and a tie keeps the earlier cell.
__device__ inline bool beats(Sum later, Sum best) {
  return !(MINIMUM ? later >= best : later <= best) && best == best;
}

// The one that `beats` the other, or the earlier. A NaN may lose its payload.
template <class T>
__device__ T better(T best, T later) {
#if __CUDA_ARCH__ >= 800
  if constexpr (same<T, float>) {  // The instruction alone would put one zero above the other.
    return later == best ? best : MINIMUM ? min_or_nan(best, later) : max_or_nan(best, later);
  }
#endif
  return beats(later, best) ? later : best;
}

template <class S, class O>
__device__ void combine(S& state, O cell, Sum weight, TapNumber tap) {
  if constexpr (OP == Op::convolve) {
    state += cell * weight;
  } else if constexpr (OP == Op::max) {
    state = better(state, cell);
  } else if constexpr (OP == Op::argmax) {
    if (beats(cell, state.value)) state = {cell, tap};
  } else if constexpr (OP == Op::route) {
    if (cell.tap == tap) state += cell.value;
  } else {
    state += cell;
  }
}

// A row of a window on its own starts as its first cell.
template <class O, class S = State>
__device__ S only_cell(O cell) {
  if constexpr (OP == Op::argmax) {
    return S{cell, 0};
  } else {
    return value_of(cell);
  }
}

// Takes in a whole row of the window, which has `before` taps before it.
template <class S>
__device__ void combine_row(S& state, S row, TapNumber before) {
  if constexpr (OP == Op::argmax) {
    combine(state, row.value, 0, before + row.tap);
  } else if constexpr (OP == Op::max) {
    state = before == 0 ? row : better(state, row);
  } else {
    state += row;
  }
}

// What pooling needs to know besides its window.
struct Pooling {
  Index divisor;      // if it is 0, count the taps from `low` up to `high`
  Point low, high;    // positions
  Point index_steps;  // the row-major strides of a plane of the input
  Strides winner_strides;

  __device__ Index count(const Window& window, int a, Index at) const {
    return window.axes[a].taps_before(at, high[a]) - window.axes[a].taps_before(at, low[a]);
  }

  __device__ Sum divisor_of(const Window& window, const Point& at) const {
    if (divisor) return Sum(divisor);
    Index cells = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) cells *= count(window, a, at[a]);
    return Sum(cells);
  }

  // The source cell `cell`, which holds `value`. The gradients look up more about its window.
  template <class O = Operand>
  __device__ O operand(const Window& window, Source value, const Winner* winners,
                       const Cell& cell) const {
    if constexpr (OP == Op::route) {
      return O{convert<Sum>(value), TapNumber(winners[winner_strides(cell)])};
    } else if constexpr (OP == Op::spread) {
      return convert<O>(value) / divisor_of(window, cell.point);
    } else {
      return convert<O>(value);
    }
  }

  __device__ Result result(const Window& window, State state, const Point& at) const {
    const Sum value = value_of(state);
    return convert<Result>(OP == Op::mean ? value / divisor_of(window, at) : value);
  }

  // The winning tap's number, for a gradient, or else the flat index of its cell.
  __device__ Winner winner(const Window& window, State state, const Point& at) const {
    TapNumber tap = tap_of(state);
    if (tap == NO_TAP) {  // Nothing beat the neutral value, so the first real cell wins.
      Point first;
#pragma unroll
      for (int a = 0; a < RANK; ++a) {
        first[a] = mode_of(a) == Mode::zeros ? window.axes[a].taps_before(at[a], 0) : 0;
      }
      tap = window.number(first);
    }
    return Winner(FLAT_INDICES ? dot(window.follow(at, tap).cell, index_steps) : tap);
  }
};
