// The launch in progress, as the host describes it. engine.py has the same structs.
#pragma once
#include <cstddef>
#include <cstdint>

#include "../device/instructions.h"

// The place in the kernel that called the enclosing function.
#define CALL_SITE reinterpret_cast<Address>(__builtin_return_address(0))

namespace simulator {

using Address = std::uintptr_t;

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;
constexpr int MAX_THREADS = 1024;

// An allocation that an argument points into. A kernel may touch no other.
struct Buffer {
  Address start;
  std::size_t bytes;
  std::uint8_t* written;   // One flag a byte, or null when nothing is tracked.
  std::uint32_t* writers;  // For each byte, 1 + the thread of this grid that wrote it, or 0.
  int argument;
  bool writable;
};

struct Fault {
  const char* kind;
  Address site;
  unsigned block, thread;
  char detail[256];
};

struct Launch {
  const Entry* entry;
  void* const* arguments;
  const Buffer* buffers;
  int buffer_count;
  unsigned blocks, blocks_to_run, threads, shared_bytes;
  bool counting;
  double patience;  // The seconds of processor time that one block may take.
  Fault fault;
};

inline Launch launch;
inline unsigned current_block, current_thread;

inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace simulator
