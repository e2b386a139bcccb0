// Separable passes along up to three axes, in one trip through memory.
//
// A thread owns a strip (see chain_strips.cuh) in each plane of a segment along z. Each axis has
// its own way for a window to meet its cells:
//
//   y  the thread loads the strip with its halo, and slides over its own registers
//   z  the thread keeps the unfinished windows of the planes before, and adds each new plane to all
//   x  the block exchanges its strips through shared memory
//
// The pass along y comes before that along z, and the one along x at any X_TURN. Python names the
// axes so that this is the filter's own order, on which rounded results depend. Several BRANCHES
// may start from the same cells, as for a gradient's magnitude.
#include "chain_strips.cuh"

constexpr int PLANES = 1 + Z_HALO.cells();  // that a result depends on
constexpr int X_FIRST = 0, X_BETWEEN = 1, X_LAST = 2;
constexpr int SHARED_ROWS = X_TURN == X_FIRST ? TALL : ROWS;
constexpr int PITCH = THREADS + CHANNELS;  // puts the windows of a warp in different banks

struct Params {
  Sum numbers[NUMBERS];
  Line line;
};
static_assert(MATCHES_PYTHON(Params{}));

struct Shared {
  Sum cells[SHARED_ROWS * PITCH + X_REACH];
};
static_assert(X_REACH == 0 || sizeof(Shared) <= SHARED_BYTES);

// The arithmetic of one branch's pass along one axis.
template <int BRANCH, int AXIS>
struct Filter {
  static constexpr Pass PASS = AXIS == Z   ? BRANCHES[BRANCH].z
                               : AXIS == Y ? BRANCHES[BRANCH].y
                                           : BRANCHES[BRANCH].x;
  static constexpr int TAPS = PASS.taps;
  static constexpr Reduce REDUCE = PASS.reduce;
  static constexpr bool ADDS = REDUCE == Reduce::sum || REDUCE == Reduce::mean;
  static constexpr bool IN_ORDER = REDUCE == Reduce::sum || (ADDS && REPRODUCIBLE);
  // The cells at the start of the launch's halo that this window does not reach.
  static constexpr int SKIPPED = (AXIS == Z   ? Z_HALO
                                  : AXIS == Y ? Y_HALO
                                              : X_HALO)
                                     .before -
                                 PASS.before;

  const Params& p;

  // Each pass extends its own input.
  __device__ Sum extended(Sum cell, Index position) const {
    constexpr int CVAL = PASS.numbers;
    return TAPS > 1 && p.line.is_cval(AXIS, position) ? p.numbers[CVAL] : cell;
  }

  __device__ Sum term(Sum cell, int tap) const {
    constexpr int WEIGHTS = PASS.numbers + 1;
    constexpr Sum SCALE = Sum(PASS.scale);
    // Cells are narrow beside weights in fixed point. Saying so saves a multiplication.
    if constexpr (PASS.rounding.fraction > 0)
      cell = Either<same<Sum, uint64_t>, unsigned, int>(cell);
    return REDUCE == Reduce::sum ? cell * p.numbers[WEIGHTS + tap] : ADDS ? cell * SCALE : cell;
  }

  static __device__ Sum merge(Sum a, Sum b) { return ADDS ? a + b : extreme<REDUCE>(a, b); }

  // A window's state after one more tap.
  __device__ Sum step(Sum state, Sum cell, int tap) const {
    if (tap > 0) return merge(state, term(cell, tap));
    return REPRODUCIBLE && ADDS ? Sum(0) + term(cell, 0) : term(cell, 0);
  }

  template <class T>
  static __device__ T mean(T sum) {
    constexpr T DIVISOR = T(TAPS * PASS.scale);
    if constexpr (same<T, int> && !PASS.rounding.negative) {
      return unsigned(sum) / TAPS;
    } else if constexpr (!is_float<T> || REPRODUCIBLE) {
      return sum / DIVISOR;
    } else {
      // Markstein's step rounds the quotient correctly without a division's branch, unless it is
      // infinite. The estimate falls a little short, so that it cannot pass the largest float.
      const T estimate = sum * T((1 - 0x1p-20) / DIVISOR);
      const T quotient = fma(fma(-estimate, DIVISOR, sum), 1 / DIVISOR, estimate);
      return quotient == quotient ? quotient : estimate;
    }
  }

  static __device__ Sum finish(Sum state) {
    constexpr Rounding ROUNDING = PASS.rounding;
    if constexpr (REDUCE == Reduce::mean) state = mean(state);
    return rounded(state, ROUNDING);
  }

  // N consecutive windows. The first starts at `cell(0)`.
  template <int N, class Cells>
  __device__ void slide(Sum (&out)[N], Cells cell) const {
    if constexpr (IN_ORDER) {
      Sum cells[N + TAPS - 1];
#pragma unroll
      for (int i = 0; i < N - 1; ++i) cells[i] = cell(i);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        cells[tap + N - 1] = cell(tap + N - 1);
#pragma unroll
        for (int i = 0; i < N; ++i) out[i] = step(tap ? out[i] : Sum(0), cells[tap + i], tap);
      }
    } else {
      // Van Herk's method. Up to TAPS windows all hold the cell `pivot`, so each is a running
      // result from there backwards, merged with one forwards: three merges a cell at any width.
#pragma unroll
      for (int first = 0; first < N; first += TAPS) {
        const int pivot = smaller(first + TAPS, N) - 1;
        out[pivot] = term(cell(pivot), 0);
#pragma unroll
        for (int back = 1; back < smaller(TAPS, N); ++back) {
          const int i = pivot - back;
          if (i >= first) out[i] = merge(term(cell(i), 0), out[i + 1]);
        }
        Sum ahead = 0;
#pragma unroll
        for (int on = 1; on < TAPS; ++on) {
          ahead = step(ahead, cell(pivot + on), on - 1);
          const int i = pivot + on - (TAPS - 1);
          if (i >= first) out[i] = merge(out[i], ahead);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = finish(out[i]);
  }
};

template <int BRANCH>
__device__ void along_y(Sum (&strip)[ROWS], const Sum (&tall)[TALL], Index y, const Params& p) {
  const Filter<BRANCH, Y> filter{p};
  filter.slide(strip, [&](int k) {
    const int row = filter.SKIPPED + k;
    return filter.extended(tall[row], y - Y_HALO.before + row);
  });
}

// Takes the strip of plane `z`, and gives that of plane `z - Z_HALO.after`. `pending[n]` has seen
// the first n + 1 planes of its halo. Each step moves it up by one, so the queue shifts for free.
template <int BRANCH>
__device__ void along_z(Sum (&strip)[ROWS], Sum (&pending)[PLANES][ROWS], Index z,
                        const Params& p) {
  const Filter<BRANCH, Z> filter{p};
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const Sum cell = filter.extended(strip[i], z);
#pragma unroll
    for (int n = PLANES - 1; n >= filter.SKIPPED; --n) {
      const int tap = n - filter.SKIPPED;
      const Sum state = pending[larger(n - 1, 0)][i];
      pending[n][i] = tap < filter.TAPS ? filter.step(state, cell, tap) : state;
    }
    strip[i] = filter.finish(pending[PLANES - 1][i]);
  }
}

// Each thread writes its N cells as a column, slides over N windows of one row, and reads its
// column back. Windows that run off a row's end go on into the next, and land in a halo's columns.
template <int BRANCH, int N>
__device__ void along_x(Sum (&strip)[N], Index x, const Params& p) {
  const Filter<BRANCH, X> filter{p};
  if constexpr (filter.TAPS == 1) {
    filter.slide(strip, [&](int i) { return strip[i]; });
  } else {
    constexpr int TEAM = N * CHANNELS;  // threads for as many columns
    constexpr int SLIDERS = ceil_div(USEFUL, TEAM) * TEAM;
    static_assert(SLIDERS <= THREADS);
    const int lane = threadIdx.x;
    Sum* const cells = shared_memory<Shared>().cells;
    Sum* const run = cells + lane % TEAM / CHANNELS * PITCH + lane / TEAM * TEAM + lane % CHANNELS;
    const bool slides = SLIDERS == THREADS || lane < SLIDERS;
#pragma unroll
    for (int i = 0; i < N; ++i) cells[i * PITCH + lane] = filter.extended(strip[i], x);
    __syncthreads();
    if (slides) filter.slide(strip, [&](int k) { return run[(filter.SKIPPED + k) * CHANNELS]; });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (slides) run[LEAD + i * CHANNELS] = strip[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) strip[i] = cells[i * PITCH + lane];
  }
}

// The cells between and after the rows. Only windows whose results are dropped read them.
__device__ inline void clear_gaps() {
  Sum* const cells = shared_memory<Shared>().cells;
  const int lane = threadIdx.x;
  if (lane < SHARED_ROWS * CHANNELS) cells[lane / CHANNELS * PITCH + THREADS + lane % CHANNELS] = 0;
  if (lane < X_REACH) cells[SHARED_ROWS * PITCH + lane] = 0;
}

template <Reads READS>
__device__ Sum read(Source cell) {
  if constexpr (READS == Reads::validity) return is_nan(cell) ? 0 : 1;
  return convert<Sum>(READS == Reads::values && is_nan(cell) ? Source{} : cell);
}

// Calls `body.operator()<BRANCH>()` for each branch.
template <int BRANCH = 0, class Body>
__device__ void for_each_branch(Body body) {
  body.template operator()<BRANCH>();
  if constexpr (BRANCH + 1 < BRANCHES.SIZE) for_each_branch<BRANCH + 1>(body);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    chain_kernel(const int* flag, const Source* __restrict__ source,
                 const Prior* __restrict__ prior, Result* __restrict__ result, int* misfit,
                 const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  const Line& line = p.line;
  Index segment = blockIdx.x;
  const StripStart at = line.strip_start(line.blocks.peel(segment));
  const Index start = PLANES > 1 ? segment * line.segment : 0;
  const Index stop = PLANES > 1 ? min(start + line.segment, line.sizes[Z]) : 1;
  if constexpr (X_REACH > 0) clear_gaps();

  const Source* const column = source + at.origin(line.source) + line.source_offset(X, at.x);
  Index rows[TALL];
  line.find_rows(rows, at.y - Y_HALO.before);
  Source cells[TALL];
  const auto load = [&](Index z) {
    load_rows(cells, column + (PLANES > 1 ? line.source_offset(Z, z) : 0), rows);
  };
  load(start - Z_HALO.before);

  Sum pending[BRANCHES.SIZE][PLANES][ROWS] = {};
#pragma unroll 1
  for (Index z = start - Z_HALO.before; z < stop + Z_HALO.after; ++z) {
    Sum strips[BRANCHES.SIZE][ROWS];
    for_each_branch([&]<int BRANCH>() {
      Sum tall[TALL];
#pragma unroll
      for (int i = 0; i < TALL; ++i) tall[i] = read<BRANCHES[BRANCH].reads>(cells[i]);
      if constexpr (X_TURN == X_FIRST) along_x<BRANCH>(tall, at.x, p);
      along_y<BRANCH>(strips[BRANCH], tall, at.y, p);
    });
    // The next plane travels while this one is finished.
    if (z + 1 < stop + Z_HALO.after) load(z + 1);
    for_each_branch([&]<int BRANCH>() {
      if constexpr (X_TURN == X_BETWEEN) along_x<BRANCH>(strips[BRANCH], at.x, p);
      along_z<BRANCH>(strips[BRANCH], pending[BRANCH], z, p);
    });
    const Index finished = z - Z_HALO.after;
    if (finished < start) continue;
    const auto earlier = load_prior(prior, at, finished, line);
    for_each_branch([&]<int BRANCH>() {
      if constexpr (X_TURN == X_LAST) along_x<BRANCH>(strips[BRANCH], at.x, p);
    });
    store_strip(result, misfit, earlier, strips, at, finished, line);
  }
}
