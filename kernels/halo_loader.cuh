// Stages a slab of halo.cu's source: PLANES chunks of channels at each position of the halo.
//
// The source may have any layout and dtype. Its cells pass through registers, where they are
// gathered into chunks, converted, and rounded or split, once for all taps.
#pragma once
#include "halo_geometry.cuh"

constexpr int PART_PITCH = PLANES * POSITIONS;

struct Halo {
  Words chunks[PARTS * PART_PITCH];  // (part, plane, position)

  __device__ Words* at(int plane, int position) { return chunks + plane * POSITIONS + position; }
};

struct Loader {
  const Params& p;
  const Tables& tables;
  const Source* source;

  // A rare pass takes the path that is quickest to compile.
  template <bool RARE>
  __device__ void stage(Halo& halo, Index slab) const {
    constexpr bool VERBATIM = same<Source, Factor> && PARTS == 1 && !ROUNDED;
    const Index channel = slab * PLANES * CHUNK;
    if constexpr (RARE) {
      gather_slowly(halo, channel);
    } else if constexpr (!CHANNEL_VECTORS) {
      gather<false>(halo, channel);
    } else if (!p.source_aligned) {
      gather_slowly(halo, channel);
    } else if constexpr (VERBATIM) {
      copy(halo, channel);
    } else {
      gather<true>(halo, channel);
    }
  }

 private:
  struct Spot {
    unsigned position, plane;
  };

  // A thread's i-th chunk. In a pass, the block takes all planes of THREADS positions, and
  // neighbouring threads take what is adjacent in the source.
  __device__ static Spot spot(unsigned first, int i) {
    if (!CHANNELS_LAST) return {first + i / PLANES * THREADS + threadIdx.x, unsigned(i % PLANES)};
    if (THREADS % PLANES == 0)
      return {first + i * THREADS / PLANES + threadIdx.x / PLANES, threadIdx.x % PLANES};
    const unsigned n = i * THREADS + threadIdx.x;
    return {first + n / PLANES, n % PLANES};
  }

  __device__ bool is_staged(Spot spot) const { return spot.position < unsigned(p.positions); }

  // In place of a chunk beyond the halo, a thread repeats one of its first pass. Given a branch,
  // the compiler would move the loads into it, and wait for each in turn.
  __device__ Spot staged_spot(unsigned first, int i) const {
    const Spot own = spot(first, i);
    return is_staged(own) ? own : spot(first, CHANNELS_LAST ? 0 : i % PLANES);
  }

  __device__ bool exists(Index channel) const { return !RAGGED || channel < p.channels; }

  __device__ void copy(Halo& halo, Index first_channel) const {
#pragma unroll 1
    for (unsigned first = 0; is_staged(spot(first, 0)); first += THREADS) {
      Index offsets[PLANES];
#pragma unroll
      for (int i = 0; i < PLANES; ++i)
        offsets[i] = tables.sources[staged_spot(first, i).position][0];
#pragma unroll
      for (int i = 0; i < PLANES; ++i) {
        const Spot own = spot(first, i);
        const Index channel = first_channel + own.plane * CHUNK;
        const bool real = offsets[i] != PADDING && exists(channel);
        const Source* from = address_if(real, source, offsets[i] + channel);
        if (is_staged(own))
          stage_cells<16 / sizeof(Source)>(
              reinterpret_cast<Source*>(halo.at(own.plane, own.position)), from, real);
      }
    }
    commit_stage();
    await_stages<0>();
  }

  // A chunk on its way. Padding and missing channels load some real cell, which costs fewer
  // instructions than a predicate does, and become zeros afterwards.
  struct Loaded {
    Vector<Source, CHUNK> cells;
    bool inside[FOLD];
  };

  template <bool ALIGNED>
  __device__ Loaded load(Spot spot, Index first_channel) const {
    Loaded loaded;
    const Index first = first_channel + spot.plane * CHUNK;
#pragma unroll
    for (int tap = 0; tap < FOLD; ++tap) {
      const Index offset = tables.sources[spot.position][tap];
      loaded.inside[tap] = offset != PADDING;
      const Index start = loaded.inside[tap] ? offset : 0;
      if constexpr (ALIGNED) {
        loaded.cells = load_cells<CHUNK>(source + settled(start + (exists(first) ? first : 0)));
      } else {
#pragma unroll
        for (int i = 0; i < smaller(TAP_CELLS, MOST_CHANNELS); ++i) {
          const Index channel = RAGGED ? min(first + i, p.channels - 1) : first + i;
          loaded.cells[tap * TAP_CELLS + i] =
              source[settled(start + channel * p.source_strides.channel)];
        }
      }
    }
    return loaded;
  }

  __device__ void store(Halo& halo, Spot spot, Index first_channel, const Loaded& loaded) const {
    Vector<Factor, CHUNK> cells;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      const Index channel = first_channel + spot.plane * CHUNK + i % TAP_CELLS;
      const bool real =
          i % TAP_CELLS < MOST_CHANNELS && loaded.inside[i / TAP_CELLS] && exists(channel);
      cells[i] = real ? convert<Factor>(loaded.cells[i]) : Factor{};
    }
    store_chunk<true>(halo.at(spot.plane, spot.position), PART_PITCH, cells);
  }

  __device__ void gather_slowly(Halo& halo, Index first_channel) const {
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < unsigned(p.positions) * PLANES; n += THREADS) {
      const Spot own{n / PLANES, n % PLANES};
      store(halo, own, first_channel, load<false>(own, first_channel));
    }
  }

  // All the loads of PASSES passes are in flight before the first is waited for.
  template <bool ALIGNED>
  __device__ void gather(Halo& halo, Index first_channel) const {
#pragma unroll 1
    for (unsigned first = 0; is_staged(spot(first, 0)); first += PASSES * THREADS) {
      Loaded batch[PASSES * PLANES];
#pragma unroll
      for (int i = 0; i < PASSES * PLANES; ++i)
        batch[i] = load<ALIGNED>(staged_spot(first, i), first_channel);
#pragma unroll
      for (int i = 0; i < PASSES * PLANES; ++i)
        store(halo, staged_spot(first, i), first_channel, batch[i]);
    }
  }
};
