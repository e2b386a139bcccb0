// The arithmetic of wgrad.cu: sums += the products of one staged box.
//
// A warp owns M tiles of 16 filters and N strands. A strand is 8 channels at one tap along x, with
// all of the block's taps along y. The warp walks down the box, DEPTH terms abreast, so what one
// tap has read stays in registers for the tap above it.
#pragma once
#include "gemm_sums.cuh"
#include "wgrad_geometry.cuh"

constexpr int DEPTH = 2 * CHUNK;  // the terms of one instruction
constexpr int FILTER_WARPS = GRADIENT.channels / (16 * M);
static_assert(INPUT.channels / 8 * X_TAPS.count * FILTER_WARPS == THREADS / 32 * N);

// Its tiles of columns are (tap along y, strand).
using Sums = MmaSums<Sum, M, Y_TAPS.count * N>;

struct Shared {
  Staged<Input, INPUT, true> input;
  Staged<Gradient, GRADIENT, false> gradient;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Strand {
  int channel, x_tap;

  // A warp's n-th. Where every warp has whole planes, its strands are a constant apart.
  __device__ explicit Strand(int n) {
    const unsigned first = threadIdx.x / 32 / FILTER_WARPS * N;
    const unsigned rest = N % X_TAPS.count ? first % X_TAPS.count + n : n;
    channel = (first / X_TAPS.count + rest / X_TAPS.count) * 8;
    x_tap = rest % X_TAPS.count;
  }
};

// DEPTH terms of 8 * COUNT channels, as `mma` takes them.
template <int COUNT>
struct Fragment {
  unsigned words[PARTS][2 * COUNT];
};

// Reads the fragments of DEPTH terms, which start at the positions `place(term)`.
template <int COUNT, class Staged>
class Reader {
  static constexpr int ROWS = is_half<Factor> ? 1 : 2;
  const Words* rows[ROWS];

 public:
  // Cells of 16 bits come by `ldmatrix`, to which each lane names one chunk. For those of 32 bits a
  // lane takes terms 2t and 2t + 1, so that an odd pitch keeps two planes out of each other's
  // banks.
  template <class Place>
  __device__ Reader(const Staged& staged, Place place) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int plane = is_half<Factor> ? lane / 8 % COUNT : lane / 16;
      const int term = is_half<Factor> ? lane / (8 * COUNT) % 2 * 8 + lane % 8 : lane % 4 * 2 + i;
      rows[i] = staged.chunks + plane * Staged::POSITIONS + place(term);
    }
  }

  __device__ void advance(int positions) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] += positions;
  }

  __device__ Fragment<COUNT> read(unsigned channel, int step = 0) const {
    Fragment<COUNT> fragment;
    step += channel / CHUNK * Staged::POSITIONS;
    if constexpr (is_half<Factor>) {
      load_matrices<true>(fragment.words[0], rows[0] + step);
    } else {
#pragma unroll
      for (int n = 0; n < PARTS * 2 * COUNT; ++n) {
        const int part = n / (2 * COUNT), i = n % (2 * COUNT);
        const Words* chunk = rows[i / COUNT] + step + i % COUNT * 2 * Staged::POSITIONS;
        fragment.words[part][i] = chunk[part * Staged::PART_PITCH][threadIdx.x / 4 % 4];
      }
    }
    return fragment;
  }
};

template <class Float>
__device__ void multiply_tile(Float (&sum)[4], const Fragment<2>& a, const Fragment<1>& b) {
  if constexpr (TF32X3) {
    mma_tf32x3(sum, a.words[0], a.words[PARTS - 1], b.words[0], b.words[PARTS - 1]);
  } else {
    mma<Factor>(sum, a.words[0], b.words[0]);
  }
}

// The DEPTH terms from `left` on, at every y of the box.
__device__ inline void walk_down(Sums& sums, const Shared& shared, const TermBox& box, int left) {
  // Tap t reads what tap t + FRESH read one step before. After PERIOD steps, every fragment is back
  // in its first register. A step of three products is long enough to move them instead.
  constexpr int FRESH = Y_TAPS.shift == 1 ? Y_TAPS.phases : Y_TAPS.count;
  constexpr int PERIOD = TF32X3 ? 1 : ceil_div(Y_TAPS.count, FRESH);
  Reader<2, decltype(Shared::gradient)> gradient(shared.gradient,
                                                 [&](int term) { return left + term; });
  Reader<1, decltype(Shared::input)> input(shared.input,
                                           [&](int term) { return box.place(left + term); });
  const auto read = [&](int tap, int n) {
    const Strand strand(n);
    return input.read(strand.channel, box.x_step(strand.x_tap) + box.y_step(0, tap));
  };

  Fragment<1> b[Y_TAPS.count * N];
#pragma unroll
  for (int i = FRESH * N; i < Y_TAPS.count * N; ++i) b[i] = read(i / N - FRESH, i % N);
  const auto step = [&] {
#pragma unroll
    for (int i = 0; i < Y_TAPS.count * N; ++i)
      b[i] = i / N + FRESH < Y_TAPS.count ? b[i + FRESH * N] : read(i / N, i % N);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const auto a = gradient.read(sums.top + 16 * m);
#pragma unroll
      for (int i = 0; i < Y_TAPS.count * N; ++i) multiply_tile(sums.tiles[m][i], a, b[i]);
    }
    gradient.advance(box.gradient_pitch());
    input.advance(box.y_step(1));
  };
  int rows = box.height;
#pragma unroll 1
  for (; rows >= PERIOD; rows -= PERIOD) {
#pragma unroll
    for (int i = 0; i < PERIOD; ++i) step();
  }
#pragma unroll 1
  for (; PERIOD > 1 && rows > 0; --rows) step();
}

__device__ inline void multiply(Sums& sums, const Shared& shared, const TermBox& box) {
#pragma unroll 1
  for (int left = 0; left < box.width; left += DEPTH) walk_down(sums, shared, box, left);
}

// A box's terms one by one, in full precision.
template <class Repair>
__device__ void multiply_exactly(Repair& repair, const Shared& shared, const TermBox& box) {
  const auto cell = [](const auto& staged, int channel, int position) {
    const Words* chunk = staged.chunks + channel / CHUNK * staged.POSITIONS + position;
    return convert<Sum>(load_cell(chunk, staged.PART_PITCH, channel % CHUNK));
  };
#pragma unroll 1
  for (int term = 0; term < box.height * box.width; ++term) {
    const int y = term / box.width, x = term % box.width;
    Sum b[Sums::OWN_COLUMNS];
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
      const Strand strand(c / 2 % N);
      b[c] = cell(shared.input, strand.channel + repair.sums.column(c % 2),
                  box.place(x) + box.x_step(strand.x_tap) + box.y_step(y, c / 2 / N));
    }
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) {
      const Sum a = cell(shared.gradient, repair.sums.row(r), y * box.gradient_pitch() + x);
      repair.add(r, a, b, ~0u);
    }
  }
}
