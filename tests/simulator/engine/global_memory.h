// Checks on device memory: bounds, constness, bytes never written, and races within a launch.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "faults.h"

namespace simulator {

class GlobalMemory {
 public:
  void start_launch() { overwritten.clear(); }

  static const Buffer* find(Address address, std::size_t bytes) {
    for (int i = 0; i < launch.buffer_count; ++i) {
      const Buffer& buffer = launch.buffers[i];
      const Address offset = address - buffer.start;
      if (offset < buffer.bytes && bytes <= buffer.bytes - offset) return &buffer;
    }
    return nullptr;
  }

  [[noreturn]] static void fail_outside(Address address, std::size_t bytes, Address site) {
    constexpr long NEAR = 1l << 36;
    const Buffer* nearest = nullptr;
    long least = NEAR;
    for (int i = 0; i < launch.buffer_count; ++i) {
      const Buffer& buffer = launch.buffers[i];
      const long offset = address - buffer.start;
      const long distance = std::max<long>(-offset, offset - buffer.bytes);
      if (distance < least) least = distance, nearest = &buffer;
    }
    if (!nearest) fail("out of bounds", site, "%zu bytes at %#lx, in no buffer", bytes, address);
    fail("out of bounds", site, "%zu bytes at offset %ld of argument %d's %zu-byte allocation",
         bytes, static_cast<long>(address - nearest->start), nearest->argument, nearest->bytes);
  }

  [[gnu::always_inline]] void read(const Buffer& buffer, Address address, std::size_t bytes,
                                   Address site) {
    if (!buffer.written) return;
    const std::size_t start = address - buffer.start;
    std::uint8_t written = 1;
    for (std::size_t i = 0; i < bytes; ++i) written &= buffer.written[start + i];
    if (!written) {
      fail("unwritten read", site, "%zu bytes at offset %zu of argument %d's allocation", bytes,
           start, buffer.argument);
    }
    if (!buffer.writers) return;
    for (std::size_t offset = start; offset < start + bytes; ++offset) {
      const std::uint32_t writer = buffer.writers[offset];
      if (writer && (writer - 1) / launch.threads != current_block) {
        fail("global race", site,
             "reads byte %zu of argument %d's allocation, which block %u wrote", offset,
             buffer.argument, (writer - 1) / launch.threads);
      }
    }
  }

  [[gnu::always_inline]] void write(const Buffer& buffer, Address address, std::size_t bytes,
                                    Address site) {
    if (!buffer.writable) {
      fail("read-only write", site, "argument %d points to const", buffer.argument);
    }
    if (!buffer.written) return;
    check_overwrites();
    const std::size_t start = address - buffer.start;
    const std::uint32_t self = current_block * launch.threads + current_thread + 1;
    for (std::size_t offset = start; offset < start + bytes; ++offset) {
      const std::uint32_t writer = buffer.writers[offset];
      if (writer && writer != self) {
        overwritten.push_back({&buffer, offset, byte_at(buffer, offset), writer, self, site});
      }
      buffer.writers[offset] = self;
      buffer.written[offset] = 1;
    }
  }

  // A hook runs before its store, so the new value is compared at the next store or at the end.
  void check_overwrites() {
    for (const Overwrite& old : overwritten) {
      if (byte_at(*old.buffer, old.offset) == old.value) continue;
      current_block = (old.second - 1) / launch.threads;
      current_thread = (old.second - 1) % launch.threads;
      fail("global race", old.site,
           "block %u, thread %u gave byte %zu of argument %d's allocation another value",
           (old.first - 1) / launch.threads, (old.first - 1) % launch.threads, old.offset,
           old.buffer->argument);
    }
    overwritten.clear();
  }

 private:
  struct Overwrite {
    const Buffer* buffer;
    std::size_t offset;
    std::uint8_t value;
    std::uint32_t first, second;  // As in `Buffer::writers`.
    Address site;
  };

  static std::uint8_t byte_at(const Buffer& buffer, std::size_t offset) {
    return *reinterpret_cast<const std::uint8_t*>(buffer.start + offset);
  }

  std::vector<Overwrite> overwritten;
};

inline GlobalMemory global_memory;

inline void check_alignment(Address address, std::size_t width, Address site) {
  if (address % width) {
    fail("misaligned", site, "an access of %zu bytes is %zu past a multiple", width,
         address % width);
  }
}

}  // namespace simulator
