// What chain.cu and footprint.cu share: which cells a thread owns, how it loads and stores them.
//
// A thread owns a strip: ROWS cells that follow one another along y. Neighbouring threads own
// neighbouring strips along x, the fastest axis in memory, so every access coalesces whatever the
// array's width or alignment. CHANNELS unfiltered cells may lie between two places along x.
//
// All strips are laid end to end in one line, each row of them with its halo along x. A block takes
// THREADS consecutive strips of that line and stores the USEFUL ones whose neighbours it holds.
// So there is no partly filled tile at the end of each row, and small planes share a block.
#pragma once
#include "passes.cuh"  // Before `config.cuh`, which speaks its words.
#include "window.cuh"

constexpr int Z = 0, Y = 1, X = 2;
constexpr int TALL = ROWS + Y_HALO.cells();  // the cells that a strip is computed from
constexpr int LEAD = X_HALO.before * CHANNELS, X_REACH = X_HALO.cells() * CHANNELS;
static_assert(USEFUL > 0 && USEFUL + X_REACH <= THREADS);

// An array's strides, in cells.
struct Steps {
  Point along;
  Index channel, batch[BATCH_AXES];
};

// A strip's first cell.
struct StripStart {
  Index y, x, channel, batch[BATCH_AXES];
  int rows;  // to store: fewer at the array's end, and none in a halo

  // Without the parts along z, y and x.
  __device__ Index origin(const Steps& steps) const {
    Index offset = channel * steps.channel;
#pragma unroll
    for (int axis = 0; axis < BATCH_AXES; ++axis) offset += batch[axis] * steps.batch[axis];
    return offset;
  }

  __device__ Index offset(const Steps& steps, Index z) const {
    return origin(steps) + z * steps.along[Z] + y * steps.along[Y] + x * steps.along[X];
  }
};

struct Line {
  Point sizes;
  Index length;
  Divisor blocks, width, strips, batch[BATCH_AXES];
  Steps source, prior, result;
  Index segment;  // planes for one block

  // This thread's strip, in the line's `block`-th block.
  __device__ StripStart strip_start(Index block) const {
    const int lane = threadIdx.x;
    const Index number = block * USEFUL + lane;
    Index rest = min(number, length - 1);
    const Index column = width.peel(rest);
    StripStart at;
    at.channel = column % CHANNELS;
    at.x = column / CHANNELS - X_HALO.before;
    at.y = strips.peel(rest) * ROWS;
#pragma unroll
    for (int axis = 0; axis < BATCH_AXES; ++axis) at.batch[axis] = batch[axis].peel(rest);
    const bool useful = lane >= LEAD && lane < LEAD + USEFUL && number < length;
    at.rows = useful && is_inside(at.x, sizes[X]) ? int(min(sizes[Y] - at.y, Index(ROWS))) : 0;
    return at;
  }

  // The offset of the source cell that a position stands for. Where that is `cval`, of any cell.
  __device__ Index source_offset(int axis, Index position) const {
    const Mode mode = mode_of(axis) == Mode::zeros ? Mode::replicate : mode_of(axis);
    return source_cell(position, sizes[axis], mode) * source.along[axis];
  }

  __device__ bool is_cval(int axis, Index position) const {
    return mode_of(axis) == Mode::zeros && !is_inside(position, sizes[axis]);
  }

  // `source_offset` for the rows from `first` on, with one division at most.
  __device__ void find_rows(Index (&rows)[TALL], Index first) const {
    constexpr Mode MODE = mode_of(Y);
    const Index size = sizes[Y], step = source.along[Y];
    if (first >= 0 && first + TALL <= size) {
#pragma unroll
      for (int i = 0; i < TALL; ++i) rows[i] = (first + i) * step;
    } else if constexpr (MODE == Mode::zeros || MODE == Mode::replicate) {
#pragma unroll
      for (int i = 0; i < TALL; ++i) rows[i] = source_offset(Y, first + i);
    } else {
      constexpr Index REPEAT = MODE == Mode::symmetric;
      const Index period = MODE == Mode::circular ? size : max(2 * (size - 1 + REPEAT), Index(1));
      Index phase = source_cell(first, period, Mode::circular);
#pragma unroll
      for (int i = 0; i < TALL; ++i) {
        rows[i] = (MODE == Mode::circular ? phase : min(phase, period - REPEAT - phase)) * step;
        phase = phase + 1 == period ? 0 : phase + 1;
      }
    }
  }
};

// All the loads are issued before any cell is used, so that they wait together.
__device__ inline void load_rows(Source (&cells)[TALL], const Source* column,
                                 const Index (&rows)[TALL]) {
#pragma unroll
  for (int i = 0; i < TALL; ++i) cells[i] = column[rows[i]];
}

// A NaN wins, or under OMIT_NAN loses.
template <Reduce REDUCE, class T>
__device__ T extreme(T a, T b) {
  constexpr bool MAXIMUM = REDUCE == Reduce::max;
  if constexpr (!is_float<T> || OMIT_NAN) return MAXIMUM ? max(a, b) : min(a, b);
#if __CUDA_ARCH__ >= 800
  if constexpr (same<T, float> && !OMIT_NAN) return MAXIMUM ? max_or_nan(a, b) : min_or_nan(a, b);
#endif
  return (MAXIMUM ? a > b : a < b) || a != a ? a : b;
}

template <class T>
__device__ T rounded(T sum, const Rounding how) {
  if constexpr (same<T, double>) {
    if (how.narrow) return float(sum);
    double slack = how.least;
    if (how.relative > 0) slack = min(max(fabs(sum) * how.relative, how.least), how.most);
    if (how.least > 0) sum += how.negative ? copysign(slack, sum) : slack;
  }
  if constexpr (sizeof(T) == 8 && !is_float<T>) {
    const T one = T(1) << how.fraction, slack = T(how.least * double(one));
    if (how.fraction > 0)
      return (how.negative && int64_t(sum) < 0 ? sum - slack : sum + slack) / one;
  }
  if constexpr (is_float<T>) sum = how.truncate ? trunc(sum) : sum;
  return sum;
}

// Whether an integer dtype holds a whole number, which may be an infinite float or a NaN.
template <class Whole, class T>
__device__ bool holds(T number) {
  if constexpr (is_float<T>) {
    constexpr T BEYOND = 2 * T(highest<Whole>() / 2 + 1);  // exact, as the highest may not be
    return number >= T(lowest<Whole>()) && number < BEYOND;
  } else {
    return T(saturate<Whole>(number)) == number;
  }
}

// With a PRIOR_SIGN, the array `prior` holds a term that comes before the launch's own.
__device__ inline List<Prior, ROWS> load_prior(const Prior* prior, const StripStart& at, Index z,
                                               const Line& line) {
  List<Prior, ROWS> strip = {};
  if constexpr (PRIOR_SIGN != 0) {
    const Index first = at.offset(line.prior, z);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (i < at.rows) strip.items[i] = prior[first + i * line.prior.along[Y]];
    }
  }
  return strip;
}

template <class T>
__device__ T joined(T total, T term, int sign, bool first) {
  if constexpr (JOIN == Join::ratio) return first ? term : total / term;
  if constexpr (JOIN != Join::sum) term *= term;
  if (first) return sign > 0 ? term : T(-term);
  return sign > 0 ? total + term : total - term;
}

// Joins each cell's terms, and stores the strip in plane `z`. If CHECKED, a result that is beyond
// its dtype sets `misfit`.
template <class T = Total>
__device__ void store_strip(Result* result, int* misfit, const List<Prior, ROWS>& prior,
                            const Sum (&terms)[SIGNS.SIZE][ROWS], const StripStart& at, Index z,
                            const Line& line) {
  if (at.rows == 0) return;
  result += at.offset(line.result, z);
  bool fits = true;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    T total = convert<T>(prior[i]);
    if (PRIOR_SIGN < 0) total = -total;
#pragma unroll
    for (int n = 0; n < SIGNS.SIZE; ++n) {
      total = joined(total, T(terms[n][i]), SIGNS[n], n == 0 && PRIOR_SIGN == 0);
    }
    if constexpr (JOIN == Join::magnitude && is_float<T>) total = sqrt(total);
    total = rounded(total, TOTAL_ROUNDING);
    if constexpr (CHECKED) fits &= i >= at.rows || holds<Result>(total);
    const Result cell = convert<Result>(total);
    if (i < at.rows) result[i * line.result.along[Y]] = cell;
  }
  if (!fits) *misfit = 1;
}
