// Shared-memory tiles with a halo: depthwise layers, small groups, few channels, filters, pooling,
// and the transposes of them all.
//
// A block owns a tile of the last two axes, for PLANES planes (a plane is one group of one sample)
// and FILTERS result channels. It stages the source CHANNELS channels at a time, once for each tap
// of the other axes. A thread owns Y.outputs x X.outputs cells for THREAD_FILTERS channels; it
// loads each source row into registers once and applies every tap that reads it. Transposed, its
// cells cover all stride phases, and which taps land on which is known at compile time.
//
// With TAP_BLOCKS, a window too long for shared memory is staged X.taps taps at a time. With
// REPAIRS_NANS, the result is already written, and only the tiles that hold a NaN are done again.
//
// Each cell meets its terms in the reproducible order, provided that CHANNELS is 1 or each channel
// is staged once, that Y.taps is 1 under TAP_BLOCKS, and that the sum is one run.
#include "combine.cuh"
#include "convolution.cuh"
#include "staging.cuh"

constexpr bool WEIGHTED = OP == Op::convolve;
constexpr bool GRADIENT = OP == Op::route || OP == Op::spread;
constexpr int PLANES = SOURCE.extent.plane, CHANNELS = SOURCE.extent.channel;
constexpr int FILTERS = RESULT.extent.channel;
constexpr int WORKERS = PLANES * X.threads * Y.threads * (FILTERS / THREAD_FILTERS);
static_assert(WORKERS <= THREADS);  // The rest of the last warp only helps to copy.
static_assert(thread_step(X) == SOURCE.word * SOURCE.phases);
static_assert(CHUNK == X.taps ||
              (CHUNK * X.dilation % (X.outputs * X.stride) == 0 && CHUNK % WEIGHTS.word == 0));

using Staged = Either<WIDEN, Operand, Source>;

struct Params {
  Convolution convolution;
  Pooling pooling;
  Epilogue epilogue;
  Strides result_strides;
  Index planes, channels, filters;
  Divisor groups, filter_blocks;
  Divisor near_plane_blocks;  // those that share cache lines, and so should run together
  Divisor tiles[RANK];        // a tile is one cell thick along the other axes
  Point extents;              // of the result
  Index rounds;               // of staging, for each channel
  Divisor tap_blocks, taps[RANK];
  Index filter_cells;    // the weights of one result channel
  Index wide_stores;     // whether the result is aligned for RESULT's copies
  Index lead_y, lead_x;  // how far the first tile's halo starts before the source does
};
static_assert(MATCHES_PYTHON(Params{}));

union Shared {
  struct {
    alignas(16) Staged source[SOURCE.cells];
    alignas(16) Sum weights[WEIGHTED ? WEIGHTS.cells : 1];
  } in;
  alignas(16) Result result[RESULT.cells];
  alignas(16) Winner winners[OP == Op::argmax ? RESULT.cells : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The block's corner of the result.
struct Tile {
  Index plane, filter;
  Point corner;
  Index source_y, source_x;

  __device__ explicit Tile(const Params& p) {
    Index n = blockIdx.x;
    filter = p.filter_blocks.peel(n) * FILTERS;
    const Index near = p.near_plane_blocks.peel(n);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) corner[a] = p.tiles[a].peel(n);
    plane = (n * p.near_plane_blocks.value + near) * PLANES;
    source_y = corner[Y_AXIS] * (Y.threads * thread_step(Y)) - p.lead_y;
    source_x = corner[X_AXIS] * (X.threads * thread_step(X)) - p.lead_x;
    corner[Y_AXIS] *= RESULT.extent.y;
    corner[X_AXIS] *= RESULT.extent.x;
  }

  // The cell at `at` from a corner of the block's planes. It may be beyond the array.
  __device__ Cell cell(const Params& p, const Box& at, Index channel, Point point) const {
    Index sample = plane + at.plane;
    const Index group = p.groups.peel(sample);
    point[Y_AXIS] += at.y;
    point[X_AXIS] += at.x;
    return {sample, group, channel + at.channel, point};
  }

  __device__ Cell result_cell(const Params& p, const Box& at) const {
    return cell(p, at, filter, corner);
  }

  __device__ bool in_result(const Params& p, const Box& at) const {
    return plane + at.plane < p.planes && filter + at.channel < p.filters &&
           corner[Y_AXIS] + at.y < p.extents[Y_AXIS] && corner[X_AXIS] + at.x < p.extents[X_AXIS];
  }
};

template <class T>
__device__ void stage_source(T* staged, const Source* source, const Winner* winners,
                             const Params& p, const Tile& tile, Index channel, const Term& outer,
                             Index first_tap) {
  const Window& window = p.convolution.window;
  const Strides& strides = p.convolution.source_strides;
  const auto span = [&](int a, Index origin) {
    const Axis& axis = window.axes[a];
    return Span{origin, TRANSPOSED ? axis.out : axis.size, strides.spatial[a], axis.end};
  };
  const Span rows = span(Y_AXIS, tile.source_y),
             columns = span(X_AXIS, tile.source_x + first_tap * X.dilation / X.up);
  const auto has = [&](const Box& at) {
    return outer.real && tile.plane + at.plane < p.planes && channel + at.channel < p.channels;
  };
  if constexpr (GRADIENT) {
    walk<SOURCE>([&](const Box& at) {
      Cell top = tile.cell(p, at, 0, outer.cell);
      top.point[X_AXIS] = columns.cell<Mode::zeros>(at.x);
      return [&, top, at, in_array = has(at) && columns.has(at.x)](int y) {
        Cell cell = top;
        cell.point[Y_AXIS] = rows.cell<Mode::zeros>(y);
        const bool real = in_array && rows.has(y);
        store_vector(staged + place<SOURCE>(at.plane, 0, y, at.x),
                     real ? p.pooling.operand(window, source[strides(cell)], winners, cell) : T{});
      };
    });
  } else {
    constexpr Outside OUTSIDE = !MAXIMUM  ? Outside::padding
                                : MINIMUM ? Outside::largest
                                          : Outside::lowest;
    stage_box<SOURCE, OUTSIDE>(staged, source, rows, columns, [&](const Box& at) {
      return Plane{strides(tile.cell(p, {at.plane, at.channel, 0, 0}, channel, outer.cell)),
                   has(at)};
    });
  }
}

// The box's channel axis runs over filters and, faster, source channels.
__device__ inline void stage_weights(Sum* staged, const Weight* weight, const Params& p,
                                     const Tile& tile, Index channel, Point tap, Index first_tap) {
  const Strides& strides = p.convolution.weight_strides;
  constexpr int DIRECTION = TRANSPOSED ? -1 : 1;
  tap[Y_AXIS] = TRANSPOSED ? Y.taps - 1 : 0;
  const Index taps = TAP_BLOCKS ? p.convolution.window.axes[X_AXIS].taps : X.taps;
  tap[X_AXIS] = TRANSPOSED ? taps - 1 : 0;
  const Span rows{0, Y.taps, DIRECTION * strides.spatial[Y_AXIS]};
  const Span columns{first_tap, taps, DIRECTION * strides.spatial[X_AXIS]};
  stage_box<WEIGHTS, Outside::zeros>(staged, weight, rows, columns, [&](const Box& at) {
    const Index f = tile.filter + unsigned(at.channel) / CHANNELS;
    const Index c = channel + unsigned(at.channel) % CHANNELS;
    const Index group = tile.cell(p, at, 0, {}).group;
    return Plane{strides({group, f, c, tap}), f < p.filters && c < p.channels};
  });
}

// A thread's part of the tile, and the main loop.
struct Swath {
  State cells[THREAD_FILTERS][Y.outputs][X.outputs];
  Sum closed_runs[THREAD_FILTERS][Y.outputs][X.outputs] = {};
  int run = 0;  // No cell has more terms than this in its open run.

  template <class Visit>
  __device__ void each(Visit visit) {
#pragma unroll
    for (int f = 0; f < THREAD_FILTERS; ++f) {
#pragma unroll
      for (int y = 0; y < Y.outputs; ++y) {
#pragma unroll
        for (int x = 0; x < X.outputs; ++x) visit(cells[f][y][x], Box{0, f, y, x});
      }
    }
  }

  template <class Visit>
  __device__ void each_long_sum(Visit visit) {
    each([&](auto& state, const Box& at) {
      if constexpr (RUN > 0 && same<decltype(state), Sum&>)
        visit(closed_runs[at.channel][at.y][at.x], state);
    });
  }

  // Applies `count` taps along x from `first` on, and at most TAPS, to one row of the window.
  template <int TAPS>
  __device__ void add_row(const Staged* source, const Sum* weights, int row, int first,
                          TapNumber outer, int count = TAPS) {
    const int column = first * X.dilation / X.up;
    const Row<SOURCE, window_cells(X, TAPS), Operand> window(source +
                                                             place<SOURCE>(0, 0, row, column));
#pragma unroll
    for (int y = 0; y < Y.outputs; ++y) {
      const int tap_y = tap_over(Y, y, row);
      if (!is_tap(Y, tap_y)) continue;
#pragma unroll
      for (int f = 0; f < THREAD_FILTERS; ++f) {
        const Row<WEIGHTS, WEIGHTED ? TAPS : 0, Sum> taps(
            weights + place<WEIGHTS>(0, f * CHANNELS, tap_y, first));
#pragma unroll
        for (int t = 0; t < TAPS; ++t) {
          if (t >= count) continue;
          const int visit = tap_y * X.taps + first + t;
          const TapNumber tap = outer + (TRANSPOSED ? Y.taps * X.taps - 1 - visit : visit);
#pragma unroll
          for (int n = 0; n < X.outputs / X.up; ++n) {  // the outputs on which this tap lands
            const int x = n * X.up + (X.up - (t * X.dilation + X.shift) % X.up) % X.up;
            combine(cells[f][y][x], window[cell_under(X, x, t)], WEIGHTED ? taps[t] : 0, tap);
          }
        }
      }
    }
    if (RUN > 0 && (run += TAPS) >= RUN) {
      run = 0;
      each_long_sum([](Sum& closed, Sum& open) { close_run(closed, open); });
    }
  }

  // A last block has fewer `taps` along x than were staged. The zeros after them must meet no Inf.
  __device__ void add_channel(const Staged* source, const Sum* weights, TapNumber outer, int taps) {
    constexpr int ROWS = window_cells(Y, Y.taps), ROW_STEP = Y.outputs == 1 ? Y.dilation : 1;
    constexpr int UNROLL = UNROLL_ROWS ? ROWS : 1, REST = X.taps % CHUNK;
    const int rest = unsigned(taps) % CHUNK;
#pragma unroll UNROLL
    for (int row = 0; row < ROWS; row += ROW_STEP) {
#pragma unroll 1
      for (int first = 0; first < taps - rest; first += CHUNK) {
        add_row<CHUNK>(source, weights, row, first, outer);
      }
      if (rest == 0) continue;
      if (REST > 0 && taps > X.taps - REST) {  // A whole chunk would pass the end of the tile.
        add_row<larger(REST, 1)>(source, weights, row, taps - rest, outer, rest);
      } else if (TAP_BLOCKS) {
        add_row<CHUNK>(source, weights, row, taps - rest, outer, rest);
      }
    }
  }
};

// Copies the block's results from shared memory to their array.
template <Layout L, class T>
__device__ void send(T* array, const Strides& strides, const T* staged, const Params& p,
                     const Tile& tile) {
  constexpr int COPY = L.copy.plane * L.copy.x;
  walk<L>([&](const Box& at) {
    const Index rows = tile.in_result(p, at) ? p.extents[Y_AXIS] - tile.corner[Y_AXIS] : 0;
    return [&, at, rows, top = settled(strides(tile.result_cell(p, at)))](int y) {
      const auto cells = load_cells<COPY>(staged + place<L>(at) + y * L.row_pitch);
      T* to = array + settled(top + y * strides.spatial[Y_AXIS]);
      if (y < rows) store_cells<COPY>(to, [&](int i) { return cells[i]; });
    };
  });
}

// Sends `value(state, at)` for each cell through shared memory, which makes the stores coalesce.
// `repair()` may change them there.
template <class T, class Value, class Repair>
__device__ void emit(T* array, const Strides& strides, T* staged, Swath& swath, const Box& corner,
                     const Params& p, const Tile& tile, Value value, Repair repair) {
  __syncthreads();
  T* mine = staged + place<RESULT>(corner);
  swath.each([&](State&, const Box& at) {
    if (at.x % RESULT.word || (WORKERS < THREADS && threadIdx.x >= WORKERS)) return;
    store_cells<RESULT.word>(mine + place<RESULT>(at), [&](int i) {
      return value(
          swath.cells[at.channel][at.y][at.x + i],
          Box{corner.plane, corner.channel + at.channel, corner.y + at.y, corner.x + at.x + i});
    });
  });
  repair();
  __syncthreads();
  if (RESULT.copy.plane * RESULT.copy.x > 1 && p.wide_stores) {
    send<RESULT>(array, strides, staged, p, tile);
  } else {
    send<RESULT_BY_CELL>(array, strides, staged, p, tile);
  }
}

// Deals the block's cells of the result to its threads, and calls `visit(at)` for each.
template <class Visit>
__device__ void each_result(const Params& p, const Tile& tile, Visit visit) {
  constexpr Box ALL = RESULT.extent;
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < ALL.plane * ALL.channel * ALL.y * ALL.x; n += THREADS) {
    unsigned rest = n;
    const int x = peel(rest, ALL.x), y = peel(rest, ALL.y), channel = peel(rest, ALL.channel);
    const Box at{int(rest), channel, y, x};
    if (tile.in_result(p, at)) visit(at);
  }
}

// Whether all the weights of the block's results are finite.
__device__ inline bool has_finite_weights(const Weight* weight, const Params& p, const Tile& tile) {
  Sum zero = 0;
#pragma unroll 1
  for (unsigned n = 0; n < PLANES * FILTERS; ++n) {
    const Box at{int(n / FILTERS), int(n % FILTERS), 0, 0};
    if (!tile.in_result(p, at)) continue;
    const Cell cell = tile.result_cell(p, at);
#pragma unroll 1
    for (Index term = threadIdx.x; term < p.filter_cells; term += THREADS) {
      Cell one{cell.group, cell.channel, term, {}};
#pragma unroll
      for (int a = RANK - 1; a >= 0; --a) one.point[a] = p.taps[a].peel(one.channel);
      zero += convert<Sum>(weight[p.convolution.weight_strides(one)]) * 0;
    }
  }
  return !__syncthreads_or(zero != 0);
}

// A transposed tile has zeros where no window is, which a weight of Inf turns into NaN. Then each
// NaN is worked out again by the definition.
__device__ inline void recompute_nans(Result* staged, const Source* source, const Weight* weight,
                                      const Bias* bias, const Params& p, const Tile& tile) {
  each_result(p, tile, [&](const Box& at) {
    if (!is_nan(staged[place<RESULT>(at)])) return;
    const Cell cell = tile.result_cell(p, at);
    staged[place<RESULT>(at)] = p.epilogue(p.convolution.sum<true>(source, weight, cell),
                                           p.epilogue.bias_of(bias, cell.group, cell.channel));
  });
}

// Whether an earlier launch has left a NaN among the block's results.
__device__ inline bool holds_nan(const Result* result, const Params& p, const Tile& tile) {
  bool found = false;
  each_result(p, tile, [&](const Box& at) {
    found |= is_nan(result[p.result_strides(tile.result_cell(p, at))]);
  });
  return __syncthreads_or(found);
}

__device__ inline Result result_of(const Params& p, State state, const Cell& cell, Sum bias) {
  if (RELU) return p.epilogue(value_of(state), bias);
  if (WEIGHTED) return saturate<Result>(BIASED ? value_of(state) + bias : value_of(state));
  return p.pooling.result(p.convolution.window, state, cell.point);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    tile_kernel(const int* flag, const Source* __restrict__ source,
                const Weight* __restrict__ weight, const Bias* __restrict__ bias,
                Result* __restrict__ result, Winner* __restrict__ winners,
                const __grid_constant__ Params p) {
  Shared& shared = shared_memory<Shared>();
  const Window& window = p.convolution.window;
  const Tile tile(p);
  if (unneeded(flag) || tile.plane >= p.planes) return;
  if (REPAIRS_NANS && !holds_nan(result, p, tile)) return;

  unsigned thread = threadIdx.x % WORKERS;
  const int plane = peel(thread, PLANES), x = peel(thread, X.threads), y = peel(thread, Y.threads);
  const Box corner{plane, int(thread) * THREAD_FILTERS, y * Y.outputs, x * X.outputs};
  const Staged* my_source =
      shared.in.source + place<SOURCE>(plane, 0, y * thread_step(Y), x * thread_step(X));
  const Sum* my_weights =
      shared.in.weights + place<WEIGHTS>(plane, corner.channel * CHANNELS, 0, 0);

  Swath swath;
  swath.each([](State& state, Box) { state = initial_state(); });
  for (Index channel = 0; channel < (ALL_CHANNELS ? 1 : p.channels); channel += CHANNELS) {
    for (Index round = 0; round < (RANK > 2 || TAP_BLOCKS ? p.rounds : 1); ++round) {
      Index visit = round;
      const Index first_tap = TAP_BLOCKS ? p.tap_blocks.peel(visit) * X.taps : 0;
      const Term outer = window.follow<RANK - 2>(tile.corner, visit);
      if (!outer.real && (TRANSPOSED || !WEIGHTED)) continue;  // Only real zeros are multiplied.
      if (channel > 0 || round > 0) __syncthreads();
      stage_source(shared.in.source, source, winners, p, tile, channel, outer, first_tap);
      if (WEIGHTED)
        stage_weights(shared.in.weights, weight, p, tile, channel, outer.tap, first_tap);
      finish_staging();
      const int taps = TAP_BLOCKS ? min(p.taps[X_AXIS].value - first_tap, Index(X.taps)) : X.taps;
      constexpr int UNROLL = UNROLL_ROWS && sizeof(swath.cells) * Y.taps * X.taps < 1024 ? 2 : 1;
#pragma unroll UNROLL
      for (int c = 0; c < CHANNELS; ++c) {
        swath.add_channel(my_source + place<SOURCE>(0, c, 0, 0),
                          my_weights + place<WEIGHTS>(0, c, 0, 0), window.number(outer.tap), taps);
      }
    }
  }

  swath.each_long_sum([](Sum& closed, Sum& open) { open += closed; });

  if (OP != Op::argmax || FLAT_INDICES) {
    Sum biases[THREAD_FILTERS];
#pragma unroll
    for (int f = 0; f < THREAD_FILTERS; ++f) {
      const Cell cell = tile.result_cell(p, corner);
      const Index filter = min(cell.channel + f, p.filters - 1);
      biases[f] = BIASED ? p.epilogue.bias_of(bias, cell.group, filter) : 0;
    }
    bool saw_nan = false;
    emit(
        result, p.result_strides, shared.result, swath, corner, p, tile,
        [&](State state, const Box& at) {
          const Result value =
              result_of(p, state, tile.result_cell(p, at), biases[at.channel - corner.channel]);
          saw_nan |= is_nan(value);
          return value;
        },
        [&] {
          constexpr bool ADDS_ZEROS = WEIGHTED && is_float<Sum> && TRANSPOSED;
          if (!ADDS_ZEROS || !__syncthreads_or(saw_nan) || has_finite_weights(weight, p, tile))
            return;
          recompute_nans(shared.result, source, weight, bias, p, tile);
        });
  }
  if (OP == Op::argmax) {
    emit(
        winners, p.pooling.winner_strides, shared.winners, swath, corner, p, tile,
        [&](State state, const Box& at) {
          return p.pooling.winner(window, state, tile.result_cell(p, at).point);
        },
        [] {});
  }
}
