// Stages a slab of halo.cu's source: PLANES chunks of channels at each position of the halo.
//
// The source may have any layout and dtype. Its cells pass through registers, where they are
// gathered into chunks, converted, and rounded or split, once for all taps.
#pragma once
#include "halo_geometry.cuh"

constexpr int PART_PITCH = PLANES * POSITIONS;

struct Halo {
  Words chunks[PARTS * PART_PITCH];  // (part, plane, position)
};

// Neighbouring threads take the pieces that are adjacent in the source: single planes of a site if
// its channels are, and otherwise whole sites. A thread has the loads of BATCH pieces in flight.
class Loader {
  static constexpr int PIECE_PLANES = CHANNELS_LAST && FOLD == 1 ? 1 : PLANES;
  static constexpr unsigned SITE_PIECES = PLANES / PIECE_PLANES;
  static constexpr bool VERBATIM = same<Source, Factor> && PARTS == 1 && !ROUNDED;

  // A site's share of a chunk.
  using Slot = Vector<Either<FOLD == 8, uint16_t, unsigned>, larger(1, 4 / FOLD)>;

  struct Piece {
    Site site;
    int plane;

    __device__ Index channel(Index slab) const { return (slab * PLANES + plane) * TAP_CELLS; }
    __device__ Slot* slot(Halo& halo) const {
      return reinterpret_cast<Slot*>(halo.chunks + plane * POSITIONS) + site.slot % PADDING;
    }
  };

  struct Loaded {
    Piece piece;
    Vector<Source, TAP_CELLS> planes[PIECE_PLANES];
  };

  const Block& block;
  const Params& p = block.p;
  const Tables& tables;
  const Source* source;
  const unsigned pieces = block.slices * p.slice_sites.value * SITE_PIECES;
  Loaded next[BATCH];

 public:
  __device__ Loader(const Block& block, const Tables& tables, const Source* source)
      : block(block), tables(tables), source(source) {}

  // With PREFETCH, a slab's first batch is loaded while the slab before it is multiplied.
  __device__ void prefetch(Index slab) {
    load_batch(next, min(threadIdx.x, pieces - 1), min(slab, block.stop_slab() - 1));
  }

  __device__ void stage(Halo& halo, Index slab) const {
    if (CHANNEL_VECTORS && !p.source_aligned) return stage_slowly<false>(halo, slab);
    if constexpr (CHANNEL_VECTORS && VERBATIM) return copy(halo, slab);
    // A warp takes whole batches while it has enough pieces left, and the rest TAIL at a time.
    constexpr int TAIL = larger(1, BATCH / 3), ENOUGH = smaller(2 * TAIL, BATCH - 1);
    unsigned first = threadIdx.x;
    if constexpr (PREFETCH) {
      if (first < pieces) store_batch(halo, next, slab);
      first += BATCH * THREADS;
    } else if constexpr (BATCH > 1) {
#pragma unroll 1
      for (; (first | 31) + ENOUGH * THREADS < pieces; first += BATCH * THREADS)
        stage_batch<BATCH>(halo, first, slab);
    }
#pragma unroll 1
    for (; first < pieces; first += TAIL * THREADS) stage_batch<TAIL>(halo, first, slab);
  }

  // The path that is quickest to compile. With MARKED, padding is absent rather than zero.
  template <bool MARKED>
  __device__ void stage_slowly(Halo& halo, Index slab) const {
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < pieces; n += THREADS)
      store<MARKED>(halo, slab, load<false>(piece(n), slab));
  }

 private:
  __device__ Piece piece(unsigned n) const {
    return {tables.site(p, n / SITE_PIECES), int(n % SITE_PIECES)};
  }

  __device__ bool exists(Index channel) const { return !RAGGED || channel < p.channels; }

  __device__ void copy(Halo& halo, Index slab) const {
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < pieces; first += BATCH * THREADS) {
      Piece own[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) own[i] = piece(min(first + i * THREADS, pieces - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Index channel = own[i].channel(slab);
        const bool real = own[i].site.is_real() && exists(channel);
        const Source* from = address_if(real, source, own[i].site.offset + channel);
        Source* to = reinterpret_cast<Source*>(own[i].slot(halo));
        if (first + i * THREADS < pieces) stage_cells<16 / sizeof(Source)>(to, from, real);
      }
    }
    commit_stage();
    await_stages<0>();
  }

  // In place of a piece beyond the halo, a thread repeats its first. Given a branch, the compiler
  // would move the loads into it, and wait for each in turn.
  template <int COUNT>
  __device__ void load_batch(Loaded (&batch)[COUNT], unsigned first, Index slab) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const unsigned n = first + i * THREADS;
      batch[i] = load<CHANNEL_VECTORS>(piece(n < pieces ? n : first), slab);
    }
  }

  template <int COUNT>
  __device__ void store_batch(Halo& halo, const Loaded (&batch)[COUNT], Index slab) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) store<false>(halo, slab, batch[i]);
  }

  template <int COUNT>
  __device__ void stage_batch(Halo& halo, unsigned first, Index slab) const {
    Loaded batch[COUNT];
    load_batch(batch, first, slab);
    store_batch(halo, batch, slab);
  }

  // Padding and missing channels load some real cell, which costs fewer instructions than a
  // predicate does, and become zeros in `store`.
  template <bool ALIGNED>
  __device__ Loaded load(const Piece& piece, Index slab) const {
    Loaded loaded{piece};
    const Index first = piece.channel(slab), stride = ALIGNED ? 1 : p.source_strides.channel;
    Index offset = settled(piece.site.offset + (exists(first) ? first * stride : 0));
    if constexpr (ALIGNED) {
      loaded.planes[0] = load_cells<TAP_CELLS>(source + offset);
    } else {
#pragma unroll
      for (int i = 0; i < smaller(PIECE_PLANES * TAP_CELLS, MOST_CHANNELS); ++i) {
        loaded.planes[i / TAP_CELLS][i % TAP_CELLS] = source[offset];
        offset = settled(offset + (exists(first + i + 1) ? stride : 0));
      }
    }
    return loaded;
  }

  template <bool MARKED>
  __device__ void store(Halo& halo, Index slab, const Loaded& loaded) const {
    constexpr bool BY_WORDS = is_half<Factor> && !MARKED;  // Then one choice zeroes two cells.
    const Piece& piece = loaded.piece;
    const bool real = piece.site.is_real();
#pragma unroll
    for (int plane = 0; plane < PIECE_PLANES; ++plane) {
      Vector<Factor, CHUNK> cells{};
#pragma unroll
      for (int i = 0; i < TAP_CELLS; ++i) {
        const int own = plane * TAP_CELLS + i;
        if (own < MOST_CHANNELS && exists(piece.channel(slab) + own) && (real || BY_WORDS))
          cells[i] = convert<Factor>(loaded.planes[plane][i]);
        if (MARKED) cells[i] = present_if(real, cells[i]);
      }
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        Slot& to = piece.slot(halo)[(part * PART_PITCH + plane * POSITIONS) * FOLD];
        store_cells<larger(1, 4 / FOLD)>(
            to.cells, [&](int i) { return real || !BY_WORDS ? encode<true>(cells, part, i) : 0; });
      }
    }
  }
};
