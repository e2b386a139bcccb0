// Small windows over one channel, in registers alone: depthwise layers, filters, pooling, and the
// transposes of them all.
//
// A thread owns one strip (see strip.cuh). It loads each row of the strip's window once, and
// applies every tap that reads it. Blocks own nothing, so no size leaves a tile half empty and one
// kernel serves them all. Unless ANY_ORDER, each cell meets its terms in the reproducible order.
#include "combine.cuh"
#include "convolution.cuh"
#include "strip.cuh"

constexpr bool WEIGHTED = OP == Op::convolve;
// Whether the taps along x are combined first, once for all the outputs that read their row.
constexpr bool BY_ROWS = MAXIMUM || (OP == Op::mean && ANY_ORDER);
// A product is within a rounding of the quotient, which a 16-bit mean rounds away.
constexpr bool BY_RECIPROCAL = ANY_ORDER && (OP == Op::spread || is_half<Result>);

struct Params {
  Convolution convolution;
  Pooling pooling;
  Epilogue epilogue;
  Numbering numbering;  // of the strips
  Point skews;          // how far the first strip starts before the result does
  Point leads;          // and its window before the source
  Strides result_strides;
  Point extents;  // of the result
};
static_assert(MATCHES_PYTHON(Params{}));

// The divisors of a box of windows are products of one factor for each axis.
template <int PLANES, int ROWS, int COLUMNS>
struct Divisors {
  static constexpr int MOST = larger(PLANES, larger(ROWS, COLUMNS));
  Sum factors[3][MOST];  // or their reciprocals

  __device__ Divisors(const Params& p, const Point& first) {
    if (OP != Op::mean && OP != Op::spread) return;
    const auto factor = [](Index count) { return BY_RECIPROCAL ? 1 / Sum(count) : Sum(count); };
    const Sum fixed = factor(p.pooling.divisor ? p.pooling.divisor : 1);
    unrolled<3 * MOST>([&](int n) { factors[n / MOST][n % MOST] = n < MOST ? fixed : 1; });
    if (p.pooling.divisor) return;
    unrolled<RANK * MOST>([&](int n) {
      const int axis = n / MOST, i = n % MOST;
      const Index count = p.pooling.count(p.convolution.window, axis, first[axis] + i);
      // A gradient's window that counts no cell may lie outside the array, and must add zero.
      factors[3 - RANK + axis][i] = factor(max(count, Index(TRANSPOSED)));
    });
  }

  __device__ Sum divide(Sum value, int z, int y, int x) const {
    const Sum product = factors[0][z] * factors[1][y] * factors[2][x];
    return BY_RECIPROCAL ? value * product : value / product;
  }
};

// One row of the window, as `combine` takes it.
struct Operands {
  Operand cells[WIDTH][GROUPS];

  template <class W, class Share>
  __device__ Operands(const Source* source, const W* winners, const Params& p, const Cell& first,
                      Share share) {
    const Padding<!WEIGHTED> padding{p.convolution.window};
    const Row<Source, WIDTH, SOURCE_STEP> row(source, p.convolution.source_strides, padding, first,
                                              neutral());
    const auto fill = [&](auto operand) {
      unrolled<WIDTH>([&](int x) {
        unrolled<GROUPS>([&](int g) { cells[x][g] = operand(convert<Sum>(row[x][g]), x, g); });
      });
    };
    if constexpr (OP == Op::route) {
      const Row<W, WIDTH, WINNER_STEP> won(winners, p.pooling.winner_strides, padding, first);
      fill([&](Sum value, int x, int g) { return Tagged{value, TapNumber(won[x][g])}; });
    } else {
      fill([&](Sum value, int x, int) { return OP == Op::spread ? share(value, x) : value; });
    }
  }
};

struct Strip {
  State cells[Z.outputs][Y.outputs][X.outputs][GROUPS];
  Sum weights[WEIGHTED ? TAPS : 1][GROUPS] = {};  // in the order in which they are met

  __device__ Strip(const Weight* weight, const Params& p, const Cell& output) {
    unrolled<Z.outputs * Y.outputs * X.outputs * GROUPS>([&](int n) {
      const int row = n / GROUPS / X.outputs;
      cells[row / Y.outputs][row % Y.outputs][n / GROUPS % X.outputs][n % GROUPS] = initial_state();
    });
    if (!WEIGHTED) return;
    weight += p.convolution.weight_strides({output.group, output.channel, 0, {}});
    unrolled<WEIGHTED ? TAPS : 0>([&](int n) {
      const int tap = TRANSPOSED ? TAPS - 1 - n : n, row = tap / X.taps;
      const auto lane =
          load_cells<GROUPS>(weight + row / Y.taps * WEIGHT_Z_STEP + row % Y.taps * WEIGHT_Y_STEP +
                             tap % X.taps * WEIGHT_X_STEP);
      unrolled<GROUPS>([&](int g) { weights[n][g] = convert<Sum>(lane[g]); });
    });
  }

  template <class Cells>
  __device__ void add(const Cells& operands, int plane, int row) {
    unrolled<X.outputs * GROUPS>([&](int n) {
      const int x = n / GROUPS, g = n % GROUPS;
      if constexpr (BY_ROWS) {
        State line = only_cell(operands.cells[cell_under(X, x, 0)][g]);
        unrolled<X.taps - 1>(
            [&](int t) { combine(line, operands.cells[cell_under(X, x, t + 1)][g], 0, t + 1); });
        each_reader(plane, row, [&](int z, int y, int before) {
          combine_row(cells[z][y][x][g], line, before);
        });
      } else {
        each_reader(plane, row, [&](int z, int y, int before) {
          unrolled<X.taps>([&](int t) {
            if ((x * X.stride + t * X.dilation) % X.up) return;  // This tap lands on another phase.
            const int visit = before + t;
            combine(cells[z][y][x][g], operands.cells[cell_under(X, x, t)][g],
                    weights[WEIGHTED ? visit : 0][g], TRANSPOSED ? TAPS - 1 - visit : visit);
          });
        });
      }
    });
  }

  __device__ bool has_finite_weights() const {
    Sum zero = 0;
    unrolled<WEIGHTED ? TAPS * GROUPS : 0>(
        [&](int n) { zero += weights[n / GROUPS][n % GROUPS] * 0; });
    return zero == 0;
  }

  // Stores `value(state, z, y, x, group)` for each cell that the array has.
  template <int STEP, class T, class Value>
  __device__ void store(T* array, const Strides& strides, const Params& p, const Cell& output,
                        Value value) const {
    unrolled<Z.outputs * Y.outputs>([&](int row) {
      const int z = row / Y.outputs, y = row % Y.outputs;
      const Cell first = moved(output, z, y);
      along_row<X.outputs, STEP>(
          array, strides, Bounds{p.extents}, first, [&](int x, T* to, bool real) {
            Lane<T> lane;
            unrolled<GROUPS>([&](int g) { lane[g] = value(cells[z][y][x][g], z, y, x, g); });
            if (real) store_cells<GROUPS>(to, [&](int g) { return lane[g]; });
          });
    });
  }
};

// A transposed strip has zeros where no window is, which a weight of Inf would turn into NaN.
__device__ inline void store_by_definition(Result* result, const Source* source,
                                           const Weight* weight, const Bias* bias, const Params& p,
                                           const Cell& output) {
#pragma unroll 1
  for (unsigned n = 0; n < Z.outputs * Y.outputs * X.outputs * GROUPS; ++n) {
    const unsigned row = n / GROUPS / X.outputs;
    Cell cell = moved(output, row / Y.outputs, row % Y.outputs, n / GROUPS % X.outputs);
    cell.group += n % GROUPS;
    bool real = true;
    unrolled<RANK>([&](int axis) { real &= is_inside(cell.point[axis], p.extents[axis]); });
    if (!real) continue;
    result[p.result_strides(cell)] = p.epilogue(p.convolution.sum<true>(source, weight, cell),
                                                p.epilogue.bias_of(bias, cell.group, cell.channel));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    strip_kernel(const int* flag, const Source* __restrict__ source,
                 const Weight* __restrict__ weight, const Bias* __restrict__ bias,
                 Result* __restrict__ result, Winner* __restrict__ winners,
                 const __grid_constant__ Params p) {
  const Index n = thread_number();
  if (unneeded(flag) || n >= p.numbering.cells) return;
  // The strip's first output, and the first position of its window.
  Cell output = p.numbering(n);
  output.group *= GROUPS;
  Cell window{output.sample, output.group, 0, {}};
  unrolled<RANK>([&](int axis) {
    const Slide slide = axis == X_AXIS ? X : axis == Y_AXIS ? Y : Z;
    window.point[axis] = output.point[axis] * thread_step(slide) - p.leads[axis];
    output.point[axis] = output.point[axis] * slide.outputs - (slide.up > 1 ? p.skews[axis] : 0);
  });

  Strip strip(weight, p, output);
  Sum biases[GROUPS];
  unrolled<GROUPS>([&](int g) {
    biases[g] = BIAS_OR_RELU ? p.epilogue.bias_of(bias, output.group + g, output.channel) : 0;
  });
  const Divisors<DEPTH, HEIGHT, WIDTH> sources(p, window.point);
  unrolled<DEPTH>([&](int plane) {
    unrolled<HEIGHT>([&](int row) {
      const auto share = [&](Sum value, int x) { return sources.divide(value, plane, row, x); };
      strip.add(Operands(source, winners, p, moved(window, plane, row), share), plane, row);
    });
  });

  const Divisors<Z.outputs, Y.outputs, X.outputs> results(p, output.point);
  const auto result_of = [&](State state, int z, int y, int x, int g) {
    const Sum value = value_of(state);
    if (BIAS_OR_RELU) return p.epilogue(value, biases[g]);
    if (WEIGHTED) return saturate<Result>(value);
    return convert<Result>(OP == Op::mean ? results.divide(value, z, y, x) : value);
  };
  const auto winner_of = [&](State state, int z, int y, int x, int) {
    return p.pooling.winner(p.convolution.window, state, moved(output, z, y, x).point);
  };
  if (OP != Op::argmax || FLAT_INDICES)
    strip.store<RESULT_STEP>(result, p.result_strides, p, output, result_of);
  if (OP == Op::argmax)
    strip.store<WINNER_STEP>(winners, p.pooling.winner_strides, p, output, winner_of);
  if constexpr (WEIGHTED && TRANSPOSED && is_float<Sum>) {
    if (!strip.has_finite_weights()) store_by_definition(result, source, weight, bias, p, output);
  }
}
