// One of wgrad.cu's two arrays in shared memory: all of a block's channels at each position.
//
// The array may have any layout and dtype. Unless its chunks can be copied as they are, their cells
// pass through registers, where they are converted, and rounded or split, once for all taps.
#pragma once
#include "chunks.cuh"

constexpr Index PADDING = -highest<Index>() - 1;

template <class Stored>
struct Array {
  const Stored* __restrict__ cells;
  Index first_channel, channels, channel_stride;
  Index aligned;  // whether 16 bytes of channels can move at once
};

template <class Stored, Staging STAGING, bool IS_INPUT>
class Staged {
 public:
  static constexpr int PLANES = STAGING.channels / CHUNK, POSITIONS = STAGING.positions;
  static constexpr int PART_PITCH = PLANES * POSITIONS;
  Words chunks[PARTS * PART_PITCH];  // (part, plane, position)
  Index offsets[POSITIONS];          // of each position's first channel, or PADDING

  // A rare pass takes the path that is quickest to compile.
  template <bool RARE>
  __device__ void stage(const Array<Stored>& array, unsigned count) {
    if (RARE || (STAGING.vectors && !array.aligned)) {
      gather<1, 1, false>(array, count);
    } else if constexpr (STAGING.vectors && is_half<Factor> && same<Stored, Factor>) {
      copy(array, count);
    } else {
      gather<STAGING.pieces, STAGING.piece_planes, STAGING.vectors>(array, count);
    }
  }

 private:
  // Beyond the last channel come copies of real ones, whose sums are never stored.
  __device__ static Index channel_of(const Array<Stored>& array, int n, int cells = 1) {
    const Index channel = array.first_channel + n;
    return STAGING.ragged ? min(channel, array.channels - cells) : channel;
  }

  __device__ void copy(const Array<Stored>& array, unsigned count) {
    constexpr int STEP = THREADS / PLANES;
    if (threadIdx.x >= STEP * PLANES) return;
    const int plane = threadIdx.x % PLANES;
    const Index channel = channel_of(array, plane * CHUNK, CHUNK);
    Words* to = chunks + plane * POSITIONS;
#pragma unroll 4
    for (unsigned position = threadIdx.x / PLANES; position < count; position += STEP) {
      const Index offset = offsets[position];
      const bool real = offset != PADDING;
      stage_cells<CHUNK>(reinterpret_cast<Stored*>(to + position),
                         address_if(real, array.cells, offset + channel), real);
    }
  }

  using Loaded = Vector<Stored, CHUNK>;

  template <bool ALIGNED>
  __device__ static void load(Loaded& cells, const Array<Stored>& array, Index offset, int plane) {
    if constexpr (ALIGNED) {
      cells = load_cells<CHUNK>(array.cells +
                                settled(offset + channel_of(array, plane * CHUNK, CHUNK)));
    } else {
      const Index first = channel_of(array, plane * CHUNK);
      const Stored* from = array.cells + settled(offset + first * array.channel_stride);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        cells[i] = *from;
        from +=
            settled(STAGING.ragged && first + i + 1 >= array.channels ? 0 : array.channel_stride);
      }
    }
  }

  __device__ void store(const Loaded& loaded, int plane, int position) {
    Vector<Factor, CHUNK> cells;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) cells[i] = convert<Factor>(loaded[i]);
    store_chunk<IS_INPUT>(chunks + plane * POSITIONS + position, PART_PITCH, cells);
  }

  struct Spot {
    unsigned position, plane;
  };

  // Where a lane's i-th piece of a warp's batch starts. Lanes take what is adjacent in the array.
  template <int PIECES, int PIECE_PLANES>
  __device__ static Spot spot(unsigned batch, int i) {
    constexpr unsigned POSITION_PIECES = PLANES / PIECE_PLANES;
    const unsigned lane = threadIdx.x % 32, n = (batch * PIECES + i) * 32 + lane;
    if (CHANNELS_LAST) return {n / POSITION_PIECES, n % POSITION_PIECES * PIECE_PLANES};
    return {(batch / POSITION_PIECES * PIECES + i) * 32 + lane,
            batch % POSITION_PIECES * PIECE_PLANES};
  }

  // A piece is PIECE_PLANES planes of one position. The loads of PIECES pieces are in flight before
  // the first is waited for.
  template <int PIECES, int PIECE_PLANES, bool ALIGNED>
  __device__ void gather(const Array<Stored>& array, unsigned count) {
    static_assert(PLANES % PIECE_PLANES == 0);
#pragma unroll 1
    for (unsigned batch = threadIdx.x / 32; spot<PIECES, PIECE_PLANES>(batch, 0).position < count;
         batch += THREADS / 32) {
      Loaded pieces[PIECES][PIECE_PLANES] = {};
      Index own[PIECES];
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        const unsigned position = spot<PIECES, PIECE_PLANES>(batch, i).position;
        own[i] = position < count ? offsets[position] : PADDING;
      }
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        if (own[i] == PADDING) continue;
#pragma unroll
        for (int j = 0; j < PIECE_PLANES; ++j)
          load<ALIGNED>(pieces[i][j], array, own[i],
                        spot<PIECES, PIECE_PLANES>(batch, i).plane + j);
      }
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        const auto [position, plane] = spot<PIECES, PIECE_PLANES>(batch, i);
        if (position >= count) break;
#pragma unroll
        for (int j = 0; j < PIECE_PLANES; ++j) store(pieces[i][j], plane + j, position);
      }
    }
  }
};
