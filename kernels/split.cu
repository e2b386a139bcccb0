// The weight gradient of depthwise layers, small groups, few channels and filters, as a split sum.
// On swapped geometry it is also a correlation at a few lags.
//
// A block owns a box of the weight: PLANES groups, FILTERS filters, CHANNELS channels and
// Y.taps x X.taps taps. It sums one slice of the output's tiles, staging each as tile.cu does. A
// thread owns all those taps for one channel and THREAD_FILTERS filters, and a swath of each tile.
// Threads that own the same weights merge them at the end, and sum.cu adds the slices.
#include "staging.cuh"
#include "team.cuh"

constexpr int PLANES = SOURCE.extent.plane, CHANNELS = SOURCE.extent.channel;
constexpr int FILTERS = GRADIENT.extent.channel;
constexpr int TEAM = Y.threads * X.threads, SUMS = THREAD_FILTERS * Y.taps * X.taps;
static_assert(PLANES * TEAM * CHANNELS * (FILTERS / THREAD_FILTERS) == THREADS);

struct Params {
  Window window;
  Strides source_strides, gradient_strides, partial_strides;
  Index groups, filters, channels;
  Divisor filter_blocks, channel_blocks, group_blocks;
  Divisor tap_blocks[RANK], tiles[RANK];  // both are one thick along all but the last two axes
  Index all_tiles, slices, slice_stride;
};
static_assert(MATCHES_PYTHON(Params{}));

union Shared {
  struct {
    alignas(16) Source source[SOURCE.cells];
    alignas(16) Gradient gradient[GRADIENT.cells];
  } in;
  Sum scratch[TEAM > 1 ? SUMS * THREADS / 2 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Adds a swath's terms. Only its first `rows` x `columns` cells are outputs; the others must be
// skipped rather than zeroed, because the source under them is real and may be NaN.
__device__ inline void add_swath(Sum (&sums)[SUMS], const Source* source, const Gradient* gradient,
                                 Index rows, Index columns) {
  if (rows <= 0 || columns <= 0) return;
  Sum swath[THREAD_FILTERS][Y.outputs][X.outputs];
#pragma unroll
  for (int n = 0; n < THREAD_FILTERS * Y.outputs; ++n) {
    const int f = n / Y.outputs, y = n % Y.outputs;
    const Row<GRADIENT, X.outputs, Sum> row(gradient + place<GRADIENT>(0, f, y, 0));
#pragma unroll
    for (int x = 0; x < X.outputs; ++x) swath[f][y][x] = row[x];
  }
#pragma unroll
  for (int row = 0; row < window_cells(Y, Y.taps); ++row) {
    const Row<SOURCE, window_cells(X, X.taps), Sum> window(source + place<SOURCE>(0, 0, row, 0));
#pragma unroll
    for (int n = 0; n < Y.outputs * X.outputs; ++n) {
      const int y = n / X.outputs, x = n % X.outputs, tap_y = tap_over(Y, y, row);
      if (!is_tap(Y, tap_y) || !(WHOLE_SWATHS || (y < rows && x < columns))) continue;
#pragma unroll
      for (int i = 0; i < THREAD_FILTERS * X.taps; ++i) {
        const int f = i / X.taps, tap_x = i % X.taps;
        sums[(f * Y.taps + tap_y) * X.taps + tap_x] +=
            swath[f][y][x] * window[cell_under(X, x, tap_x)];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    split_kernel(const int* flag, const Source* __restrict__ source,
                 const Gradient* __restrict__ gradient, Sum* __restrict__ partial,
                 const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  Shared& shared = shared_memory<Shared>();
  const Axis &y_axis = p.window.axes[Y_AXIS], &x_axis = p.window.axes[X_AXIS];

  Index slice = blockIdx.x;
  const Index filter = p.filter_blocks.peel(slice) * FILTERS;
  const Index channel = p.channel_blocks.peel(slice) * CHANNELS;
  Point tap;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) tap[a] = p.tap_blocks[a].peel(slice);
  tap[Y_AXIS] *= Y.taps;
  tap[X_AXIS] *= X.taps;
  const Index group = p.group_blocks.peel(slice) * PLANES;

  unsigned thread = threadIdx.x;
  const int plane = peel(thread, PLANES), x = peel(thread, X.threads), y = peel(thread, Y.threads);
  const int c = peel(thread, CHANNELS), f = thread * THREAD_FILTERS;

  Sum sums[SUMS] = {};
  for (Index n = slice; n < p.all_tiles; n += p.slices) {
    Index sample = n;
    Point out, cell{};
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) out[a] = p.tiles[a].peel(sample);
    const Index out_y = out[Y_AXIS] * GRADIENT.extent.y, out_x = out[X_AXIS] * GRADIENT.extent.x;
    out[Y_AXIS] = out[X_AXIS] = 0;
    bool real = true;
#pragma unroll
    for (int a = 0; a < Y_AXIS; ++a) {
      cell[a] = p.window.axes[a].follow(out[a], tap[a], mode_of(a)).cell;
      real &= cell[a] != NO_CELL;
    }

    if (n > slice) __syncthreads();
    const Strides &from = p.source_strides, &by = p.gradient_strides;
    stage_box<SOURCE, Outside::padding>(
        shared.in.source, source,
        {y_axis.position(out_y, tap[Y_AXIS]), y_axis.size, from.spatial[Y_AXIS], y_axis.end},
        {x_axis.position(out_x, tap[X_AXIS]) - X.shift, x_axis.size, from.spatial[X_AXIS],
         x_axis.end},
        [&](const Box& at) {
          const Index g = group + at.plane, k = channel + at.channel;
          return Plane{from({sample, g, k, cell}), real && g < p.groups && k < p.channels};
        });
    stage_box<GRADIENT, Outside::zeros>(
        shared.in.gradient, gradient, {out_y, y_axis.out, by.spatial[Y_AXIS]},
        {out_x, x_axis.out, by.spatial[X_AXIS]}, [&](const Box& at) {
          const Index g = group + at.plane, k = filter + at.channel;
          return Plane{by({sample, g, k, out}), g < p.groups && k < p.filters};
        });
    finish_staging();
    add_swath(sums,
              shared.in.source + place<SOURCE>(plane, c, y * thread_step(Y), x * thread_step(X)),
              shared.in.gradient + place<GRADIENT>(plane, f, y * Y.outputs, x * X.outputs),
              y_axis.out - out_y - y * Y.outputs, x_axis.out - out_x - x * X.outputs);
  }

  merge_team<PLANES, TEAM>(sums, shared.scratch, [](Sum& mine, Sum theirs) { mine += theirs; });
  if (x > 0 || y > 0 || group + plane >= p.groups || channel + c >= p.channels) return;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    Cell weight{group + plane, filter + f + i / (Y.taps * X.taps), channel + c, tap};
    weight.point[Y_AXIS] += i / X.taps % Y.taps;
    weight.point[X_AXIS] += i % X.taps;
    if (weight.group < p.filters && weight.point[Y_AXIS] < y_axis.taps &&
        weight.point[X_AXIS] < x_axis.taps) {
      partial[slice * p.slice_stride + p.partial_strides(weight)] = sums[i];
    }
  }
}
