// The arithmetic of halo.cu: sums += A B for one stage of weights.
//
// A warp owns M x N tiles. Its rows of A are wherever the tables say that they are in the halo. A
// run is the steps that the tensor cores add up by themselves, before their total joins the sums.
#pragma once
#include "gemm_sums.cuh"
#include "halo_loader.cuh"

constexpr int WARPS_DOWN = THREADS / 32 / WARPS_ACROSS;
constexpr int M = ROWS / WARPS_DOWN / 16, N = COLUMNS / WARPS_ACROSS / 8;
constexpr int LEVEL_TILES = M / STACK;

// Tiles of rows are dealt to the warps in turn, so that a warp has every level of its stacks.
struct Sums : MmaSums<Sum, M, N> {
  __device__ explicit Sums(int place_in_warp) {
    const int warp = threadIdx.x / 32;
    top = warp / WARPS_ACROSS * 16;
    left = warp % WARPS_ACROSS * 8 * N;
    lane = place_in_warp;
  }

  __device__ int tile_row(int m) const { return top + 16 * WARPS_DOWN * m; }
  __device__ int row(int r) const { return tile_row(r / 2) + r % 2 * 8 + lane / 4; }
};

struct Stage {
  static constexpr int CHUNKS = 2 * STEPS, VECTORS = CHUNKS * PARTS * COLUMNS;
  Words vectors[VECTORS];  // (chunk, part, column)

  __device__ const Words* at(int chunk, int column) const {
    return vectors + chunk * PARTS * COLUMNS + column;
  }
};

// What a core reads. `positions` has those of the stage's strips.
struct Factors {
  const Halo& halo;
  const Stage& weights;
  const int* positions;
};

template <class T>
struct MmaCore {
  // Fragments: of A, for one line of this warp's stacks, and of B, for one tile of columns.
  using Line = unsigned[LEVEL_TILES][PARTS][4];
  using Weights = unsigned[PARTS][2];

  const Params& p;
  const int lane = threadIdx.x % 32;
  const Words* stacks[LEVEL_TILES];  // those that this lane names to `ldmatrix`

  __device__ static Sums own_sums() { return Sums(threadIdx.x % 32); }

  __device__ MmaCore(const Params& p, const Tables& tables, const Halo& halo, const Sums& sums)
      : p(p) {
#pragma unroll
    for (int m = 0; m < LEVEL_TILES; ++m)
      stacks[m] = halo.chunks + tables.stack_positions[sums.tile_row(m) + lane % 16];
  }

  __device__ void load_line(Line& line, int position) const {
#pragma unroll
    for (int i = 0; i < LEVEL_TILES * PARTS; ++i) {
      const int m = i / PARTS, part = i % PARTS;
      load_matrices<false>(line[m][part], stacks[m] + position + part * PART_PITCH);
    }
  }

  // sum += A B over the steps of a run. Only three TF32 products have more than one.
  template <class Float>
  __device__ static void multiply_tile(Float (&sum)[4], const Line* a, int m, const Weights* b,
                                       int steps) {
    if constexpr (TF32X3) {
      Float run[4] = {};
#pragma unroll
      for (int i = 0; i < steps; ++i)
        mma_low_products(run, a[i][m][0], a[i][m][PARTS - 1], b[i][0], b[i][PARTS - 1]);
#pragma unroll
      for (int i = 0; i < steps; ++i) mma<T>(run, a[i][m][0], b[i][0]);
      add_run(sum, run);
    } else if constexpr (same<T, double>) {
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const auto cell = [](const auto& words, int i) {
          return decode<T>(words[0][i], words[PARTS - 1][i]);
        };
        const T pair[2] = {cell(a[0][m], 2 * chunk), cell(a[0][m], 2 * chunk + 1)};
        mma_float64(sum, pair, cell(b[0], chunk));
      }
    } else {
      mma<T>(sum, a[0][m][0], b[0][0]);
    }
  }

  // In step i, level l multiplies `lines[l * STACK_STRIDE + i]`.
  __device__ void multiply_run(Sums& sums, const Line* lines, const Words* columns,
                               int steps) const {
#pragma unroll
    for (int first = 0; first < N; first += 2) {  // One `ldmatrix` serves two tiles of columns.
      // This skips hardly anything. But given no branch, ptxas puts off the additions of many
      // runs, and then spills.
      if (RUN_STEPS > 1 && first > 0 && 8 * first >= p.columns.count) continue;
      const bool lone_tile = first + 1 == N;  // Then both halves of the warp name its columns.
      const Words* own = columns + 8 * first - (lone_tile ? lane / 16 * 8 : 0);
      Weights b[2][RUN_STEPS];
#pragma unroll
      for (int i = 0; i < steps * PARTS; ++i) {
        const int step = i / PARTS, part = i % PARTS;
        unsigned words[4];
        load_matrices<false>(words, own + (2 * step * PARTS + part) * COLUMNS);
#pragma unroll
        for (int j = 0; j < 4; ++j) b[j / 2][step][part][j % 2] = words[j];
      }
#pragma unroll
      for (int i = 0; i < M * smaller(2, N - first); ++i) {
        const int m = i % M, n = i / M;
        const Line* a = lines + m / LEVEL_TILES * STACK_STRIDE;
        multiply_tile(sums.tiles[m][first + n], a, m % LEVEL_TILES, b[n], steps);
      }
    }
  }

  // Lines are held for the steps of a pair of strips or, without stacks, for those of a run.
  __device__ void multiply(Sums& sums, const Factors& from) const {
    constexpr int HELD = STACK > 1 ? STACK_TAPS : RUN_STEPS;
    constexpr int UNROLL = TF32X3 ? 1 : STEPS;  // Several times three products would spill.
    // The weights that this lane names to `ldmatrix`, among a step's first two tiles of columns.
    const int chunk = lane / 8 % 2, column = sums.left + lane / 16 * 8 + lane % 8;
    const int own = opaque(chunk * PARTS * COLUMNS + column);
#pragma unroll UNROLL
    for (int start = 0; start < STEPS; start += HELD) {
      const int* strips = from.positions + 2 * (start / STACK_TAPS) + lane / 16;
      const int strip = strips[0];
      const auto position = [&](int line) {
        if (line == 0) return strip;
        return STACK > 1 ? int(strip + p.line_positions[line]) : strips[2 * line];
      };
      Line lines[(STACK - 1) * STACK_STRIDE + HELD];
#pragma unroll
      for (int step = 0; step < HELD; ++step) {
        // After the first steps, a level's line is one that the next level has already loaded.
#pragma unroll
        for (int level = step < STACK_STRIDE ? 0 : STACK - 1; level < STACK; ++level) {
          const int line = level * STACK_STRIDE + step;
          load_line(lines[line], position(line));
        }
        const int first = step / RUN_STEPS * RUN_STEPS, steps = smaller(RUN_STEPS, HELD - first);
        if (step == first + steps - 1)
          multiply_run(sums, lines + first, from.weights.at(2 * (start + first), 0) + own, steps);
      }
    }
  }
};

// Ordinary multiply-adds, on the same sums.
template <class T>
struct FmaCore {
  static_assert(STACK == 1 || CORE != Core::fma);
  const Words* rows[Sums::OWN_ROWS];

  // A 16-byte load is twice as fast if each lane shares it with lane ^ 1, or each with lane ^ 2.
  // Exchanging two bits of the lane gives the rows one of those, and the columns the other.
  __device__ static Sums own_sums() {
    const int lane = threadIdx.x % 32;
    return Sums((lane & ~6) | (lane & 2) << 1 | (lane & 4) >> 1);
  }

  __device__ FmaCore(const Params&, const Tables& tables, const Halo& halo, const Sums& sums) {
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r)
      rows[r] = halo.chunks + tables.stack_positions[sums.row(r)];
  }

  __device__ static Vector<T, CHUNK> load(const Words* chunk, int pitch) {
    const auto first = load_vector<Words>(chunk),
               last = load_vector<Words>(chunk + (PARTS - 1) * pitch);
    Vector<T, CHUNK> cells;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) cells[i] = decode<T>(first[i], last[i]);
    return cells;
  }

  __device__ void multiply(Sums& sums, const Factors& from) const {
#pragma unroll 2
    for (int chunk = 0; chunk < Stage::CHUNKS; ++chunk) {
      const int tap = from.positions[chunk];
      Vector<T, CHUNK> a[Sums::OWN_ROWS];
#pragma unroll
      for (int r = 0; r < Sums::OWN_ROWS; ++r) a[r] = load(rows[r] + tap, PART_PITCH);
#pragma unroll
      for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
        const auto b = load(from.weights.at(chunk, sums.column(c)), COLUMNS);
#pragma unroll
        for (int i = 0; i < CHUNK * Sums::OWN_ROWS; ++i) {
          const int r = i % Sums::OWN_ROWS, cell = i / Sums::OWN_ROWS;
          sums(r, c) += a[r][cell] * b[cell];
        }
      }
    }
  }
};

template <class T>
struct WgmmaCore;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Hopper's `wgmma`, with A from the halo by way of registers, and B straight from the stage. The
// block is one warpgroup. It waits for each stage's products, while another block issues its own.
template <class T>
struct WgmmaCore : MmaCore<T> {
  static_assert(THREADS == 128 && WARPS_ACROSS == 1 && COLUMNS % 64 == 0 && STACK == 1);
  using MmaCore<T>::MmaCore;
  using Line = MmaCore<T>::Line;

  // Starts `into` += A B, from one part of each.
  __device__ static void start(Sums& into, const Line& a, int a_part, const Words* b) {
#pragma unroll
    for (int i = 0; i < M * N / 8; ++i) {
      const int m = i % M, first = i / M * 8;
      auto& tile = reinterpret_cast<float (&)[32]>(into.tiles[m][first]);
      // The address, the vectors to a step's second chunk and to the next 8 columns, and no
      // swizzle.
      const uint64_t descriptor = (shared_address(b + 8 * first) & 0x3ffff) >> 4 |
                                  uint64_t(PARTS * COLUMNS) << 16 | 8ull << 32;
      if constexpr (same<T, float16_t>) wgmma_float16(tile, a[m][a_part], descriptor);
      if constexpr (same<T, bfloat16_t>) wgmma_bfloat16(tile, a[m][a_part], descriptor);
      if constexpr (same<T, float>) wgmma_tf32(tile, a[m][a_part], descriptor);
    }
  }

  __device__ void multiply(Sums& sums, const Factors& from) const {
    Line a[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      this->load_line(a[step], from.positions[2 * step + this->lane / 16]);
    Sums run = this->own_sums();  // With three products, a stage is one run.
    Sums& into = TF32X3 ? run : sums;
    const auto pin = [](int, int, float& sum) { pin_register(sum); };
    each_sum(into, pin);
    wgmma_fence();
#pragma unroll
    for (int step = 0; TF32X3 && step < STEPS; ++step) {
      start(into, a[step], PARTS - 1, from.weights.at(2 * step, 0));
      start(into, a[step], 0, from.weights.at(2 * step, 0) + COLUMNS);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) start(into, a[step], 0, from.weights.at(2 * step, 0));
    wgmma_commit();
    wgmma_wait<0>();
    each_sum(into, pin);
    if constexpr (TF32X3) each_sum(sums, [&](int r, int c, float& sum) { sum += run(r, c); });
  }
};

#endif

using Multiplier = Either<CORE == Core::fma, FmaCore<Factor>,
                          Either<CORE == Core::mma, MmaCore<Factor>, WgmmaCore<Factor>>>;

// A stage's terms one by one, in full precision, and without those that the convolution lacks:
// absent weights, and the padding of a transposed one.
__device__ inline void multiply_exactly(Repair<Sums>& repair, const Params& p, const Tables& tables,
                                        const Factors& from) {
  const Sums& sums = repair.sums;
#pragma unroll 1
  for (int term = 0; term < Stage::CHUNKS * CHUNK; ++term) {
    const int chunk = term / CHUNK, cell = term % CHUNK;
    const int step = chunk / 2, tap = step % STACK_TAPS;
    const Words* strip = from.halo.chunks + from.positions[step / STACK_TAPS * 2 + chunk % 2];
    Sum b[Sums::OWN_COLUMNS];
    unsigned present = 0;
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
      b[c] = convert<Sum>(load_cell(from.weights.at(chunk, sums.column(c)), COLUMNS, cell));
      present |= unsigned(!is_absent(b[c])) << c;
    }
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) {
      const int line = r / 2 / LEVEL_TILES * STACK_STRIDE + tap;
      const int stack = tables.stack_positions[sums.row(r % (2 * LEVEL_TILES))];
      const Sum a =
          convert<Sum>(load_cell(strip + stack + p.line_positions[line], PART_PITCH, cell));
      repair.add(r, a, b, TRANSPOSED && is_absent(a) ? 0 : present);
    }
  }
}
