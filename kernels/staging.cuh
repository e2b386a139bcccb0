// Boxes of cells in shared memory, and their way to and from global memory.
//
// A row is cut into words, the unit of a shared-memory access. Neighbouring threads read words
// that are `phases` apart, so words 0, phases, 2 * phases... of all rows are stored first, and then
// words 1, phases + 1... Whatever the stride, threads then read neighbouring words, and Python
// staggers the phases and the planes so that neither reading nor copying has bank conflicts.
// Channels-last arrays keep their planes side by side instead, with words of one cell.
#pragma once
#include "slide.cuh"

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

// Deals a box's copies to the threads. Each keeps its place in a small grid that steps across it.
template <Layout L>
struct Copier {
  static constexpr Box STEP{L.spread.plane * L.copy.plane, L.spread.channel, L.spread.y,
                            L.spread.x * L.copy.x};
  static constexpr Box TRIPS{ceil_div(L.extent.plane, STEP.plane),
                             ceil_div(L.extent.channel, STEP.channel), ceil_div(L.extent.y, STEP.y),
                             ceil_div(L.extent.x, STEP.x)};
  static constexpr int COLUMNS = TRIPS.x * TRIPS.plane * TRIPS.channel;
  static constexpr int COPIERS = L.spread.plane * L.spread.channel * L.spread.y * L.spread.x;
  Box first;

  __device__ Copier() {
    unsigned thread = threadIdx.x;
    if (L.channels_adjacent) first.channel = peel(thread, L.spread.channel);
    if (L.planes_adjacent) first.plane = peel(thread, L.spread.plane) * L.copy.plane;
    first.x = peel(thread, L.spread.x) * L.copy.x;
    first.y = peel(thread, L.spread.y);
    if (!L.channels_adjacent) first.channel = peel(thread, L.spread.channel);
    if (!L.planes_adjacent) first.plane = peel(thread, L.spread.plane) * L.copy.plane;
  }

  __device__ static bool is_idle() { return COPIERS < THREADS && threadIdx.x >= COPIERS; }

  // The top of this thread's `n`-th column of copies, and their rows.
  __device__ Box column(unsigned n) const {
    const int channel = peel(n, TRIPS.channel), plane = peel(n, TRIPS.plane);
    return {first.plane + plane * STEP.plane, first.channel + channel * STEP.channel, 0,
            first.x + int(n) * STEP.x};
  }
  __device__ int row(int n) const { return first.y + n * STEP.y; }

  __device__ static bool has(const Box& top, int y) {
    const auto inside = [](int at, int step, int extent) {
      return extent % step == 0 || at < extent;
    };
    return inside(top.plane, STEP.plane, L.extent.plane) &&
           inside(top.channel, STEP.channel, L.extent.channel) &&
           inside(top.x, STEP.x, L.extent.x) && inside(y, STEP.y, L.extent.y);
  }
};

// Visits the first cell of each copy in a box. `column(Box)` works out what a column of copies
// shares, and returns the function of y that does each. About 32 copies are unrolled.
template <Layout L, class Column>
__device__ void walk(Column column) {
  using Grid = Copier<L>;
  if (Grid::is_idle()) return;
  const Grid copier;
  constexpr int ROWS = smaller(32, Grid::TRIPS.y), COLUMNS = 32 / ROWS;
#pragma unroll COLUMNS
  for (int n = 0; n < Grid::COLUMNS; ++n) {
    const Box top = copier.column(n);
    const auto visit = column(top);
#pragma unroll ROWS
    for (int row = 0; row < Grid::TRIPS.y; ++row) {
      if (copier.has(top, copier.row(row))) visit(copier.row(row));
    }
  }
}

// The same for copies that pass through registers. `load(y)`, which `column(Box)` returns, fetches
// one and `store(Box, y, fetched)` puts it away. A batch of loads waits for memory together.
template <Layout L, class Column, class Store>
__device__ void walk_in_batches(Column column, Store store) {
  using Grid = Copier<L>;
  using Fetched = decltype(column(Box{})(0));
  if (Grid::is_idle()) return;
  const Grid copier;
  constexpr int MOST = 32 / ceil_div(sizeof(Fetched), 4), ALL_ROWS = Grid::TRIPS.y;
  constexpr int ROWS = ceil_div(ALL_ROWS, ceil_div(ALL_ROWS, MOST));
  constexpr int COLUMNS = ceil_div(Grid::COLUMNS, ceil_div(Grid::COLUMNS, MOST / ROWS));
#pragma unroll 1
  for (int first = 0; first < Grid::COLUMNS; first += COLUMNS) {
#pragma unroll 1
    for (int first_row = 0; first_row < ALL_ROWS; first_row += ROWS) {
      Fetched batch[COLUMNS][ROWS];
      unrolled<COLUMNS>([&](int n) {
        const auto load = column(copier.column(first + n));
        unrolled<ROWS>([&](int row) { batch[n][row] = load(copier.row(first_row + row)); });
      });
      unrolled<COLUMNS * ROWS>([&](int i) {
        const int n = first + i / ROWS, row = first_row + i % ROWS;
        const Box top = copier.column(n);
        const bool wanted = n < Grid::COLUMNS && row < ALL_ROWS && copier.has(top, copier.row(row));
        if (wanted) store(top, copier.row(row), batch[i / ROWS][i % ROWS]);
      });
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

  // Whether all of the padding is narrower than the array, as `cell` needs.
  __device__ bool is_near(Mode mode) const {
    return mode == Mode::zeros || (origin > -size && end < 2 * size);
  }
  __device__ bool holds(int cells) const { return origin >= 0 && origin + cells <= min(size, end); }
  template <Mode MODE>
  __device__ Index cell(int at) const {
    return MODE == Mode::zeros ? origin + at : near_cell(origin + at, size, MODE);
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

// Copies the columns before `left`, and those from `right` up to `stop`, one cell at a time.
template <Layout L, Mode Y_MODE, Mode X_MODE, class To, class From, class Locate>
__device__ void stage_columns(To* tile, const From* array, Span rows, Span columns, Locate plane,
                              From absent, int left, int right, int stop) {
  constexpr int LINES = L.extent.plane * L.extent.channel * L.extent.y;
  const unsigned width = left + stop - right;
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < width * LINES; n += THREADS) {
    unsigned rest = n;
    const int x = peel(rest, width), y = peel(rest, L.extent.y);
    const int channel = peel(rest, L.extent.channel);
    const Box at{int(rest), channel, y, x < left ? x : x - left + right};
    const Plane start = plane(at);
    const bool real = start.real && rows.has<Y_MODE>(y) && columns.has<X_MODE>(at.x);
    if (!real) {
      tile[place<L>(at)] = convert<To>(absent);
      continue;
    }
    const From* from = array + start.offset +
                       source_cell(rows.origin + y, rows.size, Y_MODE) * rows.stride +
                       source_cell(columns.origin + at.x, columns.size, X_MODE) * columns.stride;
    if constexpr (same<To, From>) {
      stage_cells<1>(tile + place<L>(at), from, true);
    } else {
      tile[place<L>(at)] = convert<To>(*from);
    }
  }
}

// Whether copies pass through registers. Then a batch may also ask for some beyond the box.
template <Layout L, class To, class From>
constexpr bool BATCHED = !same<To, From> || !in_background<L.copy.plane * L.copy.x, From>;

// Starts the copies that lie wherever `column(Box)(y)` says, except for the columns `skipped(x)`.
template <Layout L, bool ZEROS, class To, class From, class Column, class Skipped>
__device__ void stage_copies(To* tile, const From* array, From absent, Column column,
                             Skipped skipped) {
  constexpr int COPY = L.copy.plane * L.copy.x;
  // From a thread's first row, the others are a constant away.
  const auto target = [tile, first = Copier<L>().row(0)](const Box& top, int y) {
    return tile + opaque(place<L>(top) + first * L.row_pitch) + (y - first) * L.row_pitch;
  };
  if constexpr (BATCHED<L, To, From>) {
    const auto load = [&](const Box& top) {
      return [&, find = column(top)](int y) {
        const auto [offset, real] = find(y);
        return load_cells_if<COPY>(real, array + settled(offset), absent);
      };
    };
    walk_in_batches<L>(load, [&](const Box& top, int y, const Vector<From, COPY>& cells) {
      if (skipped(top.x)) return;
      store_cells<COPY>(target(top, y), [&](int i) { return convert<To>(cells[i]); });
    });
  } else {
    walk<L>([&](const Box& top) {
      return [&, top, find = column(top)](int y) {
        const auto [offset, real] = find(y);
        if (skipped(top.x)) return;
        if (ZEROS || real) {
          stage_cells<COPY>(target(top, y), address_if(real, array, offset), real);
        } else {
          store_cells<COPY>(target(top, y), [&](int) { return absent; });
        }
      };
    });
  }
}

// Starts copying a box into `tile`, converting if the types differ. `plane(Box)` gives a `Plane`.
// The padding mode is applied here, once, so that the loops that read the tile need not know it.
template <Layout L, Outside OUTSIDE, class To, class From, class Locate>
__device__ void stage_box(To* tile, const From* array, Span rows, Span columns, Locate plane) {
  constexpr Mode Y_MODE = OUTSIDE == Outside::zeros ? Mode::zeros : mode_of(Y_AXIS);
  constexpr Mode X_MODE = OUTSIDE == Outside::zeros ? Mode::zeros : mode_of(X_AXIS);
  constexpr bool ZEROS = OUTSIDE == Outside::zeros || OUTSIDE == Outside::padding;
  // A copy is wholly inside the array or wholly outside: its width divides the array's. Outside,
  // a padding mode scatters its cells, so those are fetched one by one afterwards.
  constexpr bool SCATTERS = X_MODE != Mode::zeros && L.copy.x > 1;
  const From absent = ZEROS                        ? From{}
                      : OUTSIDE == Outside::lowest ? lowest<From>()
                                                   : largest<From>();

  // Most boxes of a large image are clear of its edges, where many narrow copies need no checks.
  constexpr bool MANY_COPIES = L.extent.plane == 1 && Copier<L>::COLUMNS * Copier<L>::TRIPS.y > 16;
  if (MANY_COPIES && rows.holds(L.extent.y) && columns.holds(L.extent.x) &&
      plane(Box{0, L.extent.channel - 1, 0, 0}).real) {
    const auto column = [&](const Box& top) {
      const Index offset =
          plane(top).offset + (columns.origin + top.x) * columns.stride + rows.origin * rows.stride;
      return [=, offset = settled(offset)](int y) {
        return Plane{offset + y * rows.stride,
                     !BATCHED<L, To, From> ||
                         (top.x < L.extent.x && top.channel < L.extent.channel && y < L.extent.y)};
      };
    };
    return stage_copies<L, ZEROS>(tile, array, absent, column, [](int) { return false; });
  }

  const auto is_scattered = [&](int x) {
    return SCATTERS && columns.has<X_MODE>(x) && !columns.has(x);
  };
  const auto column = [&](const Box& top) {
    const Plane start = plane(top);
    const Index x = SCATTERS ? columns.origin + top.x : columns.cell<X_MODE>(top.x);
    const bool in_array =
        start.real && (SCATTERS ? columns.has(top.x) : columns.has<X_MODE>(top.x));
    return [=, offset = settled(start.offset + x * columns.stride)](int y) {
      return Plane{offset + rows.cell<Y_MODE>(y) * rows.stride, in_array && rows.has<Y_MODE>(y)};
    };
  };
  const bool near = rows.is_near(Y_MODE) && columns.is_near(X_MODE);
  if (near) stage_copies<L, ZEROS>(tile, array, absent, column, is_scattered);

  if constexpr (X_MODE != Mode::zeros || Y_MODE != Mode::zeros) {
    const auto copy_from = [&](Index position) {  // The first copy from there on.
      const int x = min(max(position - columns.origin, Index(0)), Index(L.extent.x));
      return ceil_div(x, L.copy.x) * L.copy.x;
    };
    const int stop = near ? SCATTERS * copy_from(columns.end) : L.extent.x;
    const int left = near ? min(copy_from(0), stop) : stop;
    const int right = near ? min(copy_from(columns.size), stop) : stop;
    stage_columns<L, Y_MODE, X_MODE>(tile, array, rows, columns, plane, absent, left, right, stop);
  }
}

// Makes everything that the block has staged visible to all its threads.
__device__ inline void finish_staging() {
  commit_stage();
  await_stages<0>();
  __syncthreads();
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
