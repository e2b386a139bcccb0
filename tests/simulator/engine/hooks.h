// The functions that `g++ -fsanitize=thread` calls before each access. No sanitizer is linked.
#pragma once
#include "global_memory.h"
#include "shared_memory.h"
#include "wgmma.h"

namespace simulator {

// WIDTH is that of one instruction, or 0 for a struct of `range` bytes that is not aligned as one.
template <int WIDTH, bool WRITE>
[[gnu::noinline]] void access_memory(Address address, std::size_t range, Address site) {
  const std::size_t bytes = WIDTH ? WIDTH : range;
  Access access;
  if (shared_memory.is_near(address)) {
    const std::size_t offset = shared_memory.offset_of(address, bytes, site);
    if (WIDTH) check_alignment(address, WIDTH, site);
    WRITE ? shared_memory.write(offset, bytes, site) : shared_memory.read(offset, bytes, site);
    access = WRITE ? Access::shared_store : Access::shared_load;
  } else if (const Buffer* buffer = global_memory.find(address, bytes)) {
    if (WIDTH) check_alignment(address, WIDTH, site);
    WRITE ? global_memory.write(*buffer, address, bytes, site)
          : global_memory.read(*buffer, address, bytes, site);
    access = WRITE ? Access::global_store : Access::global_load;
  } else if (address >= address_of(launch.entry->image) &&
             address < address_of(launch.entry->image_end)) {
    if (WRITE) fail("read-only write", site, "a constant or a static variable");
    return;
  } else {
    global_memory.fail_outside(address, bytes, site);
  }
  WIDTH ? counter.record(site, access, address, WIDTH) : counter.record_uncounted(site, access);
}

[[gnu::noinline]] inline void access_stack(Address address, std::size_t bytes, Address site) {
  sum_watchers[current_thread].note_access(address, bytes, site);
}

template <int WIDTH, bool WRITE>
[[gnu::always_inline]] inline void hook(Address address, std::size_t bytes, Address site) {
  if (address - current_stack >= STACK_BYTES) {
    access_memory<WIDTH, WRITE>(address, bytes, site);
  } else if (watching_sums) {
    access_stack(address, bytes, site);
  }
}

#pragma GCC visibility push(default)
extern "C" {

#define HOOKS(WIDTH)                                                                \
  void __tsan_read##WIDTH(Address at) { hook<WIDTH, false>(at, WIDTH, CALL_SITE); } \
  void __tsan_write##WIDTH(Address at) { hook<WIDTH, true>(at, WIDTH, CALL_SITE); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(Address at, std::size_t bytes) { hook<0, false>(at, bytes, CALL_SITE); }
void __tsan_write_range(Address at, std::size_t bytes) { hook<0, true>(at, bytes, CALL_SITE); }
void __tsan_init() {}

// Called in each basic block of a kernel that is built for counting, and once as it is loaded.
void __sanitizer_cov_trace_pc() {
  if (launch.counting) counter.record_basic_block(CALL_SITE);
}
}
#pragma GCC visibility pop

}  // namespace simulator
