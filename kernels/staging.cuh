// Boxes of cells in shared memory, and their way to and from global memory.
//
// A row is cut into words, the unit of a shared-memory access. Neighbouring threads read words
// that are `phases` apart, so words 0, phases, 2 * phases... of all rows are stored first, and then
// words 1, phases + 1... Whatever the stride, threads then read neighbouring words, and Python
// staggers the phases and the planes so that neither reading nor copying has bank conflicts.
// Channels-last arrays keep their planes side by side instead, with words of one cell.
#pragma once
#include "window.cuh"

constexpr int Y_AXIS = RANK - 2, X_AXIS = RANK - 1;

template <Layout L>
__device__ int place(unsigned plane, unsigned channel, unsigned y, unsigned x) {
  const unsigned word = x / L.word;
  return channel * L.channel_pitch + y * L.row_pitch + word % L.phases * L.phase_pitch +
         word / L.phases * L.word_pitch + plane * L.plane_pitch + x % L.word;
}

// Removes the fastest digit from a thread's number, and returns it.
__device__ inline int peel(unsigned& thread, unsigned count) {
  const int digit = thread % count;
  thread /= count;
  return digit;
}

// Visits the first cell of each copy in a box. A thread keeps its place in a small grid that steps
// across the box. `column(Box)` works out what a column of copies shares, with y = 0, and returns
// the function of y that does each.
template <Layout L, class Column>
__device__ void walk(Column column) {
  constexpr int COPIERS = L.spread.plane * L.spread.channel * L.spread.y * L.spread.x;
  if (COPIERS < THREADS && threadIdx.x >= COPIERS) return;
  unsigned thread = threadIdx.x;
  Box first;
  if (L.channels_adjacent) first.channel = peel(thread, L.spread.channel);
  if (L.planes_adjacent) first.plane = peel(thread, L.spread.plane) * L.copy.plane;
  first.x = peel(thread, L.spread.x) * L.copy.x;
  first.y = peel(thread, L.spread.y);
  if (!L.channels_adjacent) first.channel = peel(thread, L.spread.channel);
  if (!L.planes_adjacent) first.plane = peel(thread, L.spread.plane) * L.copy.plane;

  constexpr Box STEP{L.spread.plane * L.copy.plane, L.spread.channel, L.spread.y,
                     L.spread.x * L.copy.x};
  // About 16 copies are unrolled, to keep as many loads in flight.
  constexpr int ROWS = smaller(16, ceil_div(L.extent.y, STEP.y));
  constexpr int CHANNELS = smaller(16 / ROWS, ceil_div(L.extent.channel, STEP.channel));
  constexpr int PLANES = smaller(16 / ROWS / CHANNELS, ceil_div(L.extent.plane, STEP.plane));
  constexpr int COLUMNS = 16 / ROWS / CHANNELS / PLANES;
  const auto inside = [](int at, int step, int extent) {
    return extent % step == 0 || at < extent;
  };
#pragma unroll COLUMNS
  for (int x = 0; x < L.extent.x; x += STEP.x) {
#pragma unroll PLANES
    for (int plane = 0; plane < L.extent.plane; plane += STEP.plane) {
#pragma unroll CHANNELS
      for (int channel = 0; channel < L.extent.channel; channel += STEP.channel) {
        const Box at{first.plane + plane, first.channel + channel, 0, first.x + x};
        const bool in_box = inside(at.plane, STEP.plane, L.extent.plane) &&
                            inside(at.channel, STEP.channel, L.extent.channel) &&
                            inside(at.x, STEP.x, L.extent.x);
        const auto visit = column(at);
#pragma unroll ROWS
        for (int y = 0; y < L.extent.y; y += STEP.y) {
          if (in_box && inside(first.y + y, STEP.y, L.extent.y)) visit(first.y + y);
        }
      }
    }
  }
}

template <Layout L>
__device__ int place(const Box& at) {
  return place<L>(at.plane, at.channel, at.y, at.x);
}

// Where a box lies along one axis of an array. No window reads at `end` or beyond.
struct Span {
  Index origin, size, stride, end = size;

  // Every mode but zeros gives each position a cell.
  template <Mode MODE>
  __device__ Index cell(int at) const {
    return MODE == Mode::zeros ? origin + at : source_cell(min(origin + at, end), size, MODE);
  }
  template <Mode MODE = Mode::zeros>
  __device__ bool has(int at) const {
    return MODE == Mode::zeros ? is_inside(origin + at, size) : origin + at < end;
  }
};

// Where a plane of one channel starts, if the array has it.
struct Plane {
  Index offset;
  bool real;
};

// What a box holds where its array has no cell: zeros, or the padding mode's cells and then zeros,
// or the padding mode's cells and then a value that never wins.
enum class Outside { zeros, padding, lowest, largest };

// Starts copying a box into `tile`, converting if the types differ. `plane(Box)` gives a `Plane`.
// The padding mode is applied here, once, so that the loops that read the tile need not know it.
template <Layout L, Outside OUTSIDE, class To, class From, class Locate>
__device__ void stage_box(To* tile, const From* array, Span rows, Span columns, Locate plane) {
  constexpr int COPY = L.copy.plane * L.copy.x;
  constexpr Mode Y_MODE = OUTSIDE == Outside::zeros ? Mode::zeros : mode_of(RANK - 2);
  constexpr Mode X_MODE = OUTSIDE == Outside::zeros ? Mode::zeros : mode_of(RANK - 1);
  constexpr bool ZEROS = OUTSIDE == Outside::zeros || OUTSIDE == Outside::padding;
  const From absent = ZEROS                        ? From{}
                      : OUTSIDE == Outside::lowest ? lowest<From>()
                                                   : largest<From>();
  walk<L>([&](const Box& at) {
    const Plane start = plane(at);
    const Index x = columns.cell<X_MODE>(at.x), top = settled(start.offset + x * columns.stride);
    const bool in_array = start.real && columns.has<X_MODE>(at.x);
    // A copy is wholly inside the array or wholly outside: its width divides the array's.
    const bool scattered = X_MODE != Mode::zeros && L.copy.x > 1 && !columns.has(at.x);
    return [=, first = tile + place<L>(at)](int row) {
      const Index y = rows.cell<Y_MODE>(row), offset = top + y * rows.stride;
      const bool real = in_array && rows.has<Y_MODE>(row);
      const From* from = address_if(real, array, offset);
      To* to = first + row * L.row_pitch;
      if (scattered && real) {
#pragma unroll 1
        for (int i = 0; i < COPY; ++i)
          to[i] = convert<To>(from[columns.cell<X_MODE>(at.x + i) - x]);
      } else if (!ZEROS && !real) {
        store_cells<COPY>(to, [&](int) { return convert<To>(absent); });
      } else if constexpr (same<To, From>) {
        stage_cells<COPY>(to, from, real);
      } else {
        const auto cells = real ? load_cells<COPY>(from) : Vector<From, COPY>{};
        store_cells<COPY>(to, [&](int i) { return convert<To>(cells[i]); });
      }
    };
  });
}

// Makes everything that the block has staged visible to all its threads.
__device__ inline void finish_staging() {
  commit_stage();
  await_stages<0>();
  __syncthreads();
}

// The cells that a thread's outputs read under TAPS taps, and the cells between threads.
constexpr int window_cells(Slide s, int taps) {
  return ((s.outputs - 1) * s.stride + (taps - 1) * s.dilation + s.shift) / s.up + 1;
}
constexpr int thread_step(Slide s) { return s.outputs * s.stride / s.up; }

// The cell that an output reads with a tap that lands.
constexpr int cell_under(Slide s, int output, int tap) {
  return (output * s.stride + tap * s.dilation + s.shift) / s.up;
}

// The tap with which an output reads a cell, or -1.
constexpr int tap_over(Slide s, int output, int cell) {
  const int distance = cell * s.up - output * s.stride - s.shift;
  return distance < 0 || distance % s.dilation || distance / s.dilation >= s.taps
             ? -1
             : distance / s.dilation;
}

// N cells of a row in registers. Those that nothing uses are never loaded.
template <Layout L, int N, class To>
struct Row {
  To cells[N + L.word];

  // `first` must be a whole number of `phases` words into its row.
  template <class From>
  __device__ explicit Row(const From* first) {
#pragma unroll
    for (int x = 0; x < N; x += L.word) {
      const auto word = load_cells<L.word>(first + place<L>(0, 0, 0, x));
#pragma unroll
      for (int i = 0; i < L.word; ++i) cells[x + i] = convert<To>(word[i]);
    }
  }
  __device__ To operator[](int x) const { return cells[x]; }
};
