// Hopper's `wgmma`. The product is formed at once, but its sums and tiles stay off limits until the
// warpgroup has waited for it.
#pragma once
#include <cstring>
#include <vector>

#include "async_copies.h"
#include "numbers.h"

namespace simulator {

constexpr int WGMMA_ROWS = 64, WGMMA_COLUMNS = 128;
constexpr int WGMMA_SUMS = WGMMA_ROWS * WGMMA_COLUMNS / WARPGROUP;

// A K-major operand in shared memory: rows of 128 swizzled bytes, of which 32 are used.
class Descriptor {
 public:
  Descriptor(unsigned long long bits, Address site)
      : start((bits & FIELD) << 4), stride((bits >> 32 & FIELD) << 4) {
    // The leading offset, in bits 16 to 29, has no meaning for this layout.
    if ((bits & ~(FIELD | FIELD << 16 | FIELD << 32)) != 1ull << 62) {
      fail("descriptor", site, "%#llx is not a 128-byte swizzle with no base offset", bits);
    }
    if (start % 1024 > 128 - 32 || start % 32 || stride % 1024) {
      fail("descriptor", site, "start %u and stride %u do not fit the swizzle's 1024-byte period",
           start, stride);
    }
  }

  // Calls `visit(row, half, offset)` for the two 16-byte chunks of each row.
  void for_each_chunk(int rows, auto visit) const {
    for (int row = 0; row < rows; ++row) {
      for (int half = 0; half < 2; ++half) {
        const long address = start + row / 8 * stride + row % 8 * 128 + half * 16;
        visit(row, half, (address ^ (address >> 7 & 7) << 4) - SharedMemory::FIRST_ADDRESS);
      }
    }
  }

 private:
  static constexpr unsigned long long FIELD = 0x3fff;
  unsigned start, stride;
};

// One thread's view of the rules for sums, which live on its stack.
class SumWatcher {
 public:
  void clear() { fenced = false, touched.clear(), in_flight.clear(); }
  void fence() { fenced = true, touched.clear(); }

  void note_access(Address address, std::size_t bytes, Address site) {
    if (!fenced) return;
    const Range range = {address, bytes};
    for (const auto& item : in_flight.all()) {
      if (range.overlaps(item.operation)) {
        fail("missing wait", site, "touches the sums of a wgmma that is in flight");
      }
    }
    touched.push_back(range);
  }

  // One `wgmma` may follow another on the same sums. Any other use needs a fence in between.
  void start(const float* sum, Address site) {
    const Range sums = {address_of(sum), WGMMA_SUMS * sizeof(float)};
    if (!fenced) fail("missing fence", site, "no wgmma_fence comes before the first wgmma");
    for (const Range& range : touched) {
      if (range.overlaps(sums)) fail("missing fence", site, "the sums were used since wgmma_fence");
    }
    in_flight.add(sums);
  }

  void commit() { in_flight.commit(); }
  void wait(int pending) {
    in_flight.wait(pending, [](const Range&) {});
  }

 private:
  struct Range {
    Address start;
    std::size_t bytes;
    bool overlaps(const Range& other) const {
      return start < other.start + other.bytes && other.start < start + bytes;
    }
  };

  bool fenced;
  std::vector<Range> touched;  // Since the last fence.
  InFlight<Range> in_flight;
};

struct Tiles {
  Descriptor a, b;
};

inline SumWatcher sum_watchers[MAX_THREADS];
inline InFlight<Tiles> tiles_in_flight[MAX_THREADS / WARPGROUP];
// Spares kernels with no `wgmma` the cost of watching their stacks.
inline bool watching_sums;

inline void meet_warpgroup(const char* name, Address site, auto execute) {
  struct {
  } nothing;
  scheduler.meet(Scheduler::warpgroup, name, site, nothing,
                 [&](auto) { execute(tiles_in_flight[current_thread / WARPGROUP]); });
}

void wgmma_fence() {
  watching_sums = true;
  sum_watchers[current_thread].fence();
  meet_warpgroup("wgmma_fence", CALL_SITE, [](auto&) {});
}

void wgmma_commit() {
  sum_watchers[current_thread].commit();
  meet_warpgroup("wgmma_commit", CALL_SITE, [](auto& tiles) { tiles.commit(); });
}

void wgmma_wait(int pending) {
  sum_watchers[current_thread].wait(pending);
  meet_warpgroup("wgmma_wait", CALL_SITE, [&](auto& tiles) {
    tiles.wait(pending, [](const Tiles& done) {
      const auto release = [](int, int, long offset) { shared_memory.release_chunk(offset); };
      done.a.for_each_chunk(WGMMA_ROWS, release);
      done.b.for_each_chunk(WGMMA_COLUMNS, release);
    });
  });
}

// Holds an operand's chunks, and calls `set(row, word, bits)` for its contents.
inline void read_operand(const Descriptor& tile, int rows, Address site, auto set) {
  tile.for_each_chunk(rows, [&](int row, int half, long offset) {
    std::uint32_t words[4];
    const Address address = address_of(shared_memory.data()) + offset;
    shared_memory.hold_chunk(shared_memory.offset_of(address, sizeof words, site), site);
    std::memcpy(words, shared_memory.data() + offset, sizeof words);
    for (int i = 0; i < 4; ++i) set(row, 4 * half + i, words[i]);
  });
}

void wgmma(Format format, float* sum, unsigned long long a, unsigned long long b, bool add) {
  const Address site = CALL_SITE;
  sum_watchers[current_thread].start(sum, site);
  struct {
    float* sum;
    unsigned long long a, b;
    bool add;
  } operands = {sum, a, b, add};
  scheduler.meet(Scheduler::warpgroup, "wgmma", site, operands, [&](auto threads) {
    for (int thread = 0; thread < WARPGROUP; ++thread) {
      if (threads(thread).a != a || threads(thread).b != b || threads(thread).add != add) {
        fail("divergence", site, "thread %d of the warpgroup gives wgmma other operands", thread);
      }
    }
    const Tiles tiles = {{a, site}, {b, site}};
    tiles_in_flight[current_thread / WARPGROUP].add(tiles);

    static Product<WGMMA_ROWS, WGMMA_COLUMNS> product(format);  // Too large for a fiber's stack.
    product.format = format;
    read_operand(tiles.a, WGMMA_ROWS, site, [](auto... word) { product.set_a(word...); });
    read_operand(tiles.b, WGMMA_COLUMNS, site, [](auto... word) { product.set_b(word...); });
    product.multiply();
    for (int thread = 0; thread < WARPGROUP; ++thread) {
      const int warp = thread / WARP, g = thread % WARP / 4, t = thread % 4;
      for (int i = 0; i < WGMMA_SUMS; ++i) {
        const int row = 16 * warp + g + 8 * (i / 2 % 2), column = 8 * (i / 4) + 2 * t + i % 2;
        float& cell = threads(thread).sum[i];
        cell = round_tensor_sum(product.result[row][column] + (add ? cell : 0));
      }
    }
  });
}

}  // namespace simulator
