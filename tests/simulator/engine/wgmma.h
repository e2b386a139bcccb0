// Hopper's `wgmma`. The product is formed at once, but its sums and tiles stay off limits until the
// warpgroup has waited for it.
#pragma once
#include <cstring>
#include <vector>

#include "async_copies.h"
#include "numbers.h"

namespace simulator {

constexpr int WGMMA_ROWS = 64;

// A K-major operand in shared memory, with 32 bytes of each row. The rows come in eights, `stride`
// apart: either of 128 swizzled bytes each, or of 16 plain ones, with the second 16 `leading` on.
class Descriptor {
 public:
  Descriptor(unsigned long long bits, int rows, Address site)
      : rows(rows),
        start((bits & FIELD) << 4),
        leading((bits >> 16 & FIELD) << 4),
        stride((bits >> 32 & FIELD) << 4),
        swizzled(bits >> 62) {
    if ((bits & ~(FIELD | FIELD << 16 | FIELD << 32 | 1ull << 62)) != 0) {
      fail("descriptor", site, "%#llx has a base offset, or a swizzle of under 128 bytes", bits);
    }
    if (swizzled && (start % 1024 > 128 - 32 || start % 32 || stride % 1024)) {
      fail("descriptor", site, "start %u and stride %u do not fit the swizzle's 1024-byte period",
           start, stride);
    }
  }

  // Calls `visit(row, half, offset)` for the two 16-byte chunks of each row.
  void for_each_chunk(auto visit) const {
    for (int row = 0; row < rows; ++row) {
      for (int half = 0; half < 2; ++half) {
        const long eight = start + row / 8 * stride, line = eight + row % 8 * 128 + half * 16;
        const long address =
            swizzled ? line ^ (line >> 7 & 7) << 4 : eight + row % 8 * 16 + half * leading;
        visit(row, half, address - SharedMemory::FIRST_ADDRESS);
      }
    }
  }

 private:
  static constexpr unsigned long long FIELD = 0x3fff;
  int rows;
  unsigned start, leading, stride;
  bool swizzled;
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
  void start(const float* sum, int count, Address site) {
    const Range sums = {address_of(sum), count * sizeof(float)};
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

inline SumWatcher sum_watchers[MAX_THREADS];
inline InFlight<Descriptor> tiles_in_flight[MAX_THREADS / WARPGROUP];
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
    tiles.wait(pending, [](const Descriptor& done) {
      done.for_each_chunk([](int, int, long offset) { shared_memory.release_chunk(offset); });
    });
  });
}

// Holds an operand's chunks, and calls `set(row, word, bits)` for its contents.
inline void read_operand(const Descriptor& tile, Address site, auto set) {
  tiles_in_flight[current_thread / WARPGROUP].add(tile);
  tile.for_each_chunk([&](int row, int half, long offset) {
    std::uint32_t words[4];
    const Address address = address_of(shared_memory.data()) + offset;
    shared_memory.hold_chunk(shared_memory.offset_of(address, sizeof words, site), site);
    std::memcpy(words, shared_memory.data() + offset, sizeof words);
    for (int i = 0; i < 4; ++i) set(row, 4 * half + i, words[i]);
  });
}

// A is in each thread's `fragment` or, if that is null, where the descriptor `a` says.
template <int COLUMNS>
void multiply_for_warpgroup(Format format, float* sum, const unsigned* fragment,
                            unsigned long long a, unsigned long long b, bool add, Address site) {
  constexpr int SUMS = WGMMA_ROWS * COLUMNS / WARPGROUP;
  sum_watchers[current_thread].start(sum, SUMS, site);
  struct {
    float* sum;
    const unsigned* fragment;
    unsigned long long a, b;
    bool add;
  } operands = {sum, fragment, a, b, add};
  scheduler.meet(Scheduler::warpgroup, "wgmma", site, operands, [&](auto threads) {
    static Product<WGMMA_ROWS, COLUMNS> product(format);  // Too large for a fiber's stack.
    product.format = format;
    for (int thread = 0; thread < WARPGROUP; ++thread) {
      if (threads(thread).a != a || threads(thread).b != b || threads(thread).add != add) {
        fail("divergence", site, "thread %d of the warpgroup gives wgmma other operands", thread);
      }
      const int top = thread / WARP * 16 + thread % WARP / 4, t = thread % 4;
      for (int i = 0; fragment && i < 4; ++i) {
        product.set_a(top + 8 * (i % 2), t + 4 * (i / 2), threads(thread).fragment[i]);
      }
    }
    if (!fragment)
      read_operand({a, WGMMA_ROWS, site}, site, [](auto... word) { product.set_a(word...); });
    read_operand({b, COLUMNS, site}, site, [](auto... word) { product.set_b(word...); });
    product.multiply();
    for (int thread = 0; thread < WARPGROUP; ++thread) {
      const int warp = thread / WARP, g = thread % WARP / 4, t = thread % 4;
      for (int i = 0; i < SUMS; ++i) {
        const int row = 16 * warp + g + 8 * (i / 2 % 2), column = 8 * (i / 4) + 2 * t + i % 2;
        float& cell = threads(thread).sum[i];
        cell = round_tensor_sum(product.result[row][column] + (add ? cell : 0));
      }
    }
  });
}

void wgmma(Format format, float* sum, unsigned long long a, unsigned long long b, bool add) {
  multiply_for_warpgroup<128>(format, sum, nullptr, a, b, add, CALL_SITE);
}

void wgmma_from_registers(Format format, float* sum, const unsigned* a, unsigned long long b) {
  multiply_for_warpgroup<64>(format, sum, a, 0, b, true, CALL_SITE);
}

}  // namespace simulator
