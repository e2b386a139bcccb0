// A block's shared memory, the barrier, and the checks on the order of accesses.
//
// Each byte carries a stamp of its last write and of its last read: the number of barriers that the
// block had passed, and the thread. Two accesses race when their threads differ, one is a write,
// and no barrier lies between them. Nothing else orders threads, not even within a warp.
#pragma once
#include <algorithm>
#include <climits>

#include "scheduler.h"

namespace simulator {

class SharedMemory {
 public:
  static constexpr std::size_t CAPACITY = 256 << 10;
  // A block's memory starts here in the shared address space, after a part that CUDA reserves.
  static constexpr unsigned FIRST_ADDRESS = 1024;
  // `wgmma` reads whole chunks.
  static constexpr int CHUNK = 16;

  void start_block() {
    interval = INTERVAL;
    std::fill_n(writes, launch.shared_bytes, NEVER);
    std::fill_n(reads, launch.shared_bytes, NEVER);
    std::fill_n(fences, launch.threads, 0);
    std::fill_n(fences_at_barrier, launch.threads, 0);
    std::fill_n(holds, launch.shared_bytes / CHUNK + 1, 0);
  }

  unsigned char* data() { return arena + MARGIN; }

  // Whether an address is in shared memory or has strayed from it.
  bool is_near(Address address) { return address - address_of(arena) < sizeof arena; }

  std::size_t offset_of(Address address, std::size_t bytes, Address site) {
    const std::size_t offset = address - address_of(data());
    if (offset >= launch.shared_bytes || bytes > launch.shared_bytes - offset) {
      fail("out of bounds", site, "%zu bytes at offset %ld of %u bytes of shared memory", bytes,
           static_cast<long>(offset), launch.shared_bytes);
    }
    return offset;
  }

  // The loops have no branches so that they vectorise; the `explain` functions find the culprit.
  [[gnu::always_inline]] void read(std::size_t offset, std::size_t bytes, Address site) {
    const Stamp now = interval, self = now + current_thread;
    int wrong = 0;
    for (std::size_t i = 0; i < bytes; ++i) {
      const Stamp write = writes[offset + i], read = reads[offset + i];
      wrong |= (write == NEVER) | ((write >= now) & (write != self));
      reads[offset + i] = (read >= now) & (read != self) ? now + SEVERAL : self;
    }
    if (wrong) explain_read(offset, self, site);
  }

  // A read whose result goes to other lanes, which even the thread's own write must precede by a
  // barrier, and its next write follow by one.
  void read_for_warp(std::size_t offset, std::size_t bytes, Address site) {
    int wrong = 0;
    for (std::size_t i = 0; i < bytes; ++i) {
      wrong |= (writes[offset + i] == NEVER) | (writes[offset + i] >= interval);
    }
    if (wrong) explain_read(offset, NEVER, site);
    std::fill_n(reads + offset, bytes, interval + SEVERAL);
  }

  [[gnu::always_inline]] void write(std::size_t offset, std::size_t bytes, Address site) {
    const Stamp now = interval, self = now + current_thread;
    int wrong = 0;
    for (std::size_t i = 0; i < bytes; ++i) {
      const Stamp write = writes[offset + i], read = reads[offset + i];
      wrong |= ((write >= now) & (write != self)) | ((read >= now) & (read != self));
    }
    for (std::size_t chunk = offset / CHUNK; chunk * CHUNK < offset + bytes; ++chunk) {
      if (holds[chunk]) fail("missing wait", site, "a wgmma is still reading byte %zu", offset);
    }
    if (wrong) explain_write(offset, self, site);
    finish_write(offset, bytes);
  }

  // An asynchronous write begins like any other, and keeps everyone out until `finish_write`.
  void start_write(std::size_t offset, std::size_t bytes, Address site) {
    write(offset, bytes, site);
    std::fill_n(writes + offset, bytes, IN_FLIGHT);
  }

  [[gnu::always_inline]] void finish_write(std::size_t offset, std::size_t bytes) {
    std::fill_n(writes + offset, bytes, interval + current_thread);
    std::fill_n(fences_at_write + offset, bytes, fences[current_thread]);
  }

  void fence_async_proxy() { ++fences[current_thread]; }

  // A `wgmma` may read what was written, then fenced by its writer, then put behind a barrier.
  void hold_chunk(std::size_t offset, Address site) {
    for (std::size_t byte = offset; byte < offset + CHUNK; ++byte) {
      if (writes[byte] == NEVER || writes[byte] >= interval) explain_read(byte, NEVER, site);
      const int writer = writes[byte] % INTERVAL;
      if (fences_at_barrier[writer] <= fences_at_write[byte]) {
        fail("missing fence", site,
             "thread %d wrote byte %zu, with no fence_async_proxy between that and a barrier",
             writer, byte);
      }
    }
    ++holds[offset / CHUNK];
  }

  // The read counts as made now, so the next write needs a barrier after the wait.
  void release_chunk(std::size_t offset) {
    --holds[offset / CHUNK];
    std::fill_n(reads + offset, CHUNK, interval + SEVERAL);
  }

  void pass_barrier(Address site) {
    if (interval > IN_FLIGHT - 2 * INTERVAL) fail("hang", site, "a million barriers in one block");
    interval += INTERVAL;
    std::copy_n(fences, launch.threads, fences_at_barrier);
  }

 private:
  using Stamp = int;
  static constexpr Stamp INTERVAL = 2 * MAX_THREADS;  // From one barrier's stamps to the next's.
  static constexpr Stamp SEVERAL = MAX_THREADS;       // In place of a thread.
  static constexpr Stamp NEVER = 0, IN_FLIGHT = INT_MAX;
  static constexpr std::size_t MARGIN = 1 << 20;

  void check_last_write(std::size_t byte, Stamp self, const char* verb, Address site) {
    if (writes[byte] == IN_FLIGHT) {
      fail("missing wait", site, "%s byte %zu while a copy_async to it is in flight", verb, byte);
    }
    if (writes[byte] >= interval && writes[byte] != self) {
      fail("shared race", site, "%s byte %zu, which thread %d wrote since the last barrier", verb,
           byte, writes[byte] - interval);
    }
  }

  [[noreturn, gnu::cold]] void explain_read(std::size_t byte, Stamp self, Address site) {
    for (;; ++byte) {
      check_last_write(byte, self, "reads", site);
      if (writes[byte] == NEVER) {
        fail("unwritten read", site, "byte %zu of shared memory: no write comes before", byte);
      }
    }
  }

  [[noreturn, gnu::cold]] void explain_write(std::size_t byte, Stamp self, Address site) {
    for (;; ++byte) {
      check_last_write(byte, self, "writes", site);
      if (reads[byte] >= interval && reads[byte] != self) {
        fail("shared race", site,
             "writes byte %zu, which another thread read since the last barrier", byte);
      }
    }
  }

  alignas(1024) unsigned char arena[MARGIN + CAPACITY + MARGIN];
  Stamp interval;
  Stamp writes[CAPACITY], reads[CAPACITY];
  // Proxy fences are counted for each thread, and the count is noted at its writes and barriers.
  int fences[MAX_THREADS], fences_at_barrier[MAX_THREADS], fences_at_write[CAPACITY];
  int holds[CAPACITY / CHUNK + 1];  // The `wgmma` operations in flight on each chunk.
};

inline SharedMemory shared_memory;

void* shared_base() { return shared_memory.data(); }

unsigned shared_address(const void* pointer) {
  if (!shared_memory.is_near(address_of(pointer))) {
    fail("out of bounds", CALL_SITE, "shared_address of a pointer to other memory");
  }
  return address_of(pointer) - address_of(shared_memory.data()) + SharedMemory::FIRST_ADDRESS;
}

void fence_async_proxy() { shared_memory.fence_async_proxy(); }

bool barrier(bool vote) {
  const Address site = CALL_SITE;
  scheduler.meet(Scheduler::block, "barrier", site, vote, [&](auto votes) {
    bool any = false;
    for (unsigned thread = 0; thread < launch.threads; ++thread) any |= votes(thread);
    for (unsigned thread = 0; thread < launch.threads; ++thread) votes(thread) = any;
    shared_memory.pass_barrier(site);
  });
  return vote;
}

}  // namespace simulator
