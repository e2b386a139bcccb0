// The arithmetic of halo.cu: sums += A B for one stage of weights.
//
// A warp owns WARP_ROWS rows and every column. Its rows of A are wherever the tables say that they
// are in the halo. A step is two chunks, the depth of one tensor-core instruction.
#pragma once
#include "gemm_sums.cuh"
#include "halo_loader.cuh"

constexpr int WARP_ROWS = ROWS / (THREADS / 32), M = WARP_ROWS / 16, N = COLUMNS / 8;
using Sums = MmaSums<Sum, M, N>;

struct Stage {
  static constexpr int CHUNKS = 2 * STEPS, VECTORS = CHUNKS * PARTS * COLUMNS;
  Words vectors[VECTORS];  // (chunk, part, column)

  __device__ const Words* at(int chunk, int column) const {
    return vectors + chunk * PARTS * COLUMNS + column;
  }
};

// What a core reads. `positions` has those of the stage's chunks.
struct Factors {
  const Halo& halo;
  const Stage& weights;
  const int* positions;
};

template <class T>
struct MmaCore {
  const int lane = threadIdx.x % 32;
  const Words* rows[M];  // those that this lane names to `ldmatrix`

  __device__ static Sums own_sums() { return {int(threadIdx.x / 32 * WARP_ROWS), 0}; }

  __device__ MmaCore(const Tables& tables, const Halo& halo, const Sums& sums) {
#pragma unroll
    for (int m = 0; m < M; ++m)
      rows[m] = halo.chunks + tables.row_positions[sums.top + 16 * m + lane % 16];
  }

  template <class Float>
  __device__ static void multiply_tile(Float (&sum)[4], const unsigned (&a)[PARTS][4],
                                       const unsigned (&b)[PARTS][2]) {
    if constexpr (same<T, double>) {
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const auto cell = [](const auto& words, int i) {
          return decode<T>(words[0][i], words[PARTS - 1][i]);
        };
        const T pair[2] = {cell(a, 2 * chunk), cell(a, 2 * chunk + 1)};
        mma_float64(sum, pair, cell(b, chunk));
      }
    } else if constexpr (TF32X3) {
      mma_tf32x3(sum, a[0], a[PARTS - 1], b[0], b[PARTS - 1]);
    } else {
      mma<T>(sum, a[0], b[0]);
    }
  }

  __device__ void multiply(Sums& sums, const Factors& from) const {
    const int own = opaque(lane / 8 % 2 * PARTS * COLUMNS + lane % 8 + lane / 16 * 8);
    const Words* columns = from.weights.vectors + own;
    // A step of three products is long enough by itself, and unrolling several would spill.
    constexpr int UNROLL = TF32X3 ? 1 : STEPS;
#pragma unroll UNROLL
    for (int step = 0; step < STEPS; ++step) {
      const int tap = from.positions[2 * step + lane / 16];
      unsigned a[M][PARTS][4];
#pragma unroll
      for (int i = 0; i < M * PARTS; ++i) {
        const int m = i / PARTS, part = i % PARTS;
        load_matrices<false>(a[m][part], rows[m] + tap + part * PART_PITCH);
      }
#pragma unroll
      for (int first = 0; first < N; first += 2) {  // One `ldmatrix` serves two tiles of columns.
        const int spare = first + 1 < N ? 0 : lane / 16 * 8;
        unsigned b[2][PARTS][2];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          unsigned words[4];
          load_matrices<false>(words,
                               columns + (2 * step * PARTS + part) * COLUMNS + 8 * first - spare);
#pragma unroll
          for (int i = 0; i < 4; ++i) b[i / 2][part][i % 2] = words[i];
        }
#pragma unroll
        for (int i = 0; i < M * smaller(2, N - first); ++i) {
          multiply_tile(sums.tiles[i % M][first + i / M], a[i % M], b[i / M]);
        }
      }
    }
  }
};

// Ordinary multiply-adds, on the same sums.
template <class T>
struct FmaCore {
  const Words* rows[Sums::OWN_ROWS];

  // A 16-byte load is twice as fast if each lane shares it with lane ^ 1, or each with lane ^ 2.
  // Exchanging two bits of the lane gives the rows one of those, and the columns the other.
  __device__ static Sums own_sums() {
    const int lane = threadIdx.x % 32;
    return {int(threadIdx.x / 32 * WARP_ROWS), 0, (lane & ~6) | (lane & 2) << 1 | (lane & 4) >> 1};
  }

  __device__ FmaCore(const Tables& tables, const Halo& halo, const Sums& sums) {
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r)
      rows[r] = halo.chunks + tables.row_positions[sums.row(r)];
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
  static_assert(THREADS == 128 && COLUMNS % 64 == 0 && PARTS == 1);
  using MmaCore<T>::MmaCore;

  // The address, the vectors to a step's second chunk and to the next 8 columns, and no swizzle.
  __device__ static uint64_t descriptor(const Words* first) {
    return (shared_address(first) & 0x3ffff) >> 4 | uint64_t(COLUMNS) << 16 | 8ull << 32;
  }

  __device__ void multiply(Sums& sums, const Factors& from) const {
    unsigned a[STEPS][M][4];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int tap = from.positions[2 * step + this->lane / 16];
#pragma unroll
      for (int m = 0; m < M; ++m) load_matrices<false>(a[step][m], this->rows[m] + tap);
    }
    const auto pin = [](int, int, float& sum) { pin_register(sum); };
    each_sum(sums, pin);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < STEPS * M * N / 8; ++i) {
      const int m = i % M, first = i / M % (N / 8) * 8, step = i / (M * N / 8);
      auto& tile = reinterpret_cast<float (&)[32]>(sums.tiles[m][first]);
      const uint64_t b = descriptor(from.weights.at(2 * step, 8 * first));
      if constexpr (same<T, float16_t>) wgmma_float16(tile, a[step][m], b);
      if constexpr (same<T, bfloat16_t>) wgmma_bfloat16(tile, a[step][m], b);
      if constexpr (same<T, float>) wgmma_tf32(tile, a[step][m], b);
    }
    wgmma_commit();
    wgmma_wait<0>();
    each_sum(sums, pin);
  }
};

#endif

using Multiplier = Either<CORE == Core::fma, FmaCore<Factor>,
                          Either<CORE == Core::mma, MmaCore<Factor>, WgmmaCore<Factor>>>;

// A stage's terms one by one, in full precision, and without those that the convolution lacks:
// absent weights, and the padding of a transposed one.
__device__ inline void multiply_exactly(Repair<Sums>& repair, const Tables& tables,
                                        const Factors& from) {
  const Sums& sums = repair.sums;
#pragma unroll 1
  for (int term = 0; term < Stage::CHUNKS * CHUNK; ++term) {
    const int chunk = term / CHUNK, cell = term % CHUNK, tap = from.positions[chunk];
    Sum b[Sums::OWN_COLUMNS];
    unsigned present = 0;
#pragma unroll
    for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
      b[c] = convert<Sum>(load_cell(from.weights.at(chunk, sums.column(c)), COLUMNS, cell));
      present |= unsigned(!is_absent(b[c])) << c;
    }
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) {
      const int row = tables.row_positions[sums.row(r)];
      const Sum a = convert<Sum>(load_cell(from.halo.chunks + row + tap, PART_PITCH, cell));
      const bool lands =
          !TRANSPOSED || tables.sources[row + tap % POSITIONS][cell / TAP_CELLS] != PADDING;
      repair.add(r, a, b, lands ? present : 0);
    }
  }
}
