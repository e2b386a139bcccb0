// `cp.async`. The bytes move at once, but nobody may touch them until their thread has waited.
#pragma once
#include <cstring>
#include <vector>

#include "global_memory.h"
#include "shared_memory.h"

namespace simulator {

// Asynchronous operations, oldest first, in the groups that `commit` closes.
template <class Operation>
class InFlight {
 public:
  struct Item {
    Operation operation;
    int group;
  };

  void clear() { items.clear(), open_group = 0; }
  void add(const Operation& operation) { items.push_back({operation, open_group}); }
  void commit() { ++open_group; }
  const std::vector<Item>& all() const { return items; }

  // Finishes all but the `pending` newest groups. A group that is still open is never waited for.
  void wait(int pending, auto finish) {
    auto item = items.begin();
    for (; item != items.end() && item->group < open_group - pending; ++item) {
      finish(item->operation);
    }
    items.erase(items.begin(), item);
  }

 private:
  std::vector<Item> items;
  int open_group = 0;
};

struct Copy {
  std::size_t offset, bytes;
};

inline InFlight<Copy> copies[MAX_THREADS];

void copy_async(void* shared, const void* global, int bytes, bool real) {
  const Address site = CALL_SITE, to = address_of(shared), from = address_of(global);
  const std::size_t offset = shared_memory.offset_of(to, bytes, site);
  const std::size_t must_exist = real ? bytes : 1;
  const Buffer* buffer = global_memory.find(from, must_exist);
  if (!buffer) global_memory.fail_outside(from, bytes, site);
  check_alignment(to, bytes, site);
  check_alignment(from, bytes, site);
  if (real) global_memory.read(*buffer, from, bytes, site);
  shared_memory.start_write(offset, bytes, site);
  real ? std::memcpy(shared, global, bytes) : std::memset(shared, 0, bytes);
  copies[current_thread].add({offset, static_cast<std::size_t>(bytes)});
  counter.record(site, Access::global_load, from, real ? bytes : 0);
  counter.record(site, Access::shared_store, to, bytes);
}

void commit_async() { copies[current_thread].commit(); }

void wait_async(int pending) {
  copies[current_thread].wait(
      pending, [](const Copy& copy) { shared_memory.finish_write(copy.offset, copy.bytes); });
}

}  // namespace simulator
