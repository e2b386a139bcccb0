// Runs the threads of one block as fibers, each until it must wait for others or returns.
#pragma once
#include <algorithm>

#include "counting.h"
#include "fibers.h"

namespace simulator {

// The stack of the running thread: its registers, its local memory and its parameters.
inline Address current_stack;

class Scheduler {
 public:
  void run_block() {
    ready_count = 0;
    for (auto& scope : arrivals) std::fill_n(scope, MAX_THREADS / WARP, 0);
    std::fill_n(resting, MAX_THREADS / WARP, 0);
    for (int index = launch.threads; index-- > 0;) {
      Thread& thread = threads[index];
      if (!thread.stack) thread.stack = allocate_stack();
      // Stacks that all began at one offset would compete for the same cache sets.
      prepare_fiber(thread.fiber, thread.stack, STACK_BYTES - index % 64 * 832, thread_main);
      thread.waiting_at = 0;
      ready[ready_count++] = index;
    }
    resume_next(host);
    check_that_all_returned();
  }

  enum Scope { warp, warpgroup, block };

  // Waits until the whole scope is at the instruction `name`. The last thread to come calls
  // `execute` with an accessor for the operands of each member, and then all go on.
  template <class Operands, class Execute>
  void meet(Scope scope, const char* name, Address site, Operands& operands, Execute execute) {
    const unsigned size = scope == warp ? WARP : scope == warpgroup ? WARPGROUP : launch.threads;
    const unsigned self = current_thread, team = self / size, first = team * size;
    threads[self].waiting_at = site;
    threads[self].instruction = name;
    threads[self].operands = &operands;
    if (scope == block) rest();
    if (++arrivals[scope][team] < size) return resume_next(threads[self].fiber);

    arrivals[scope][team] = 0;
    for (unsigned other = first + size; other-- > first;) {
      if (threads[other].waiting_at != site) {
        fail("divergence", site, "thread %u is not at this %s but at another %s", other, name,
             threads[other].instruction);
      }
      threads[other].waiting_at = 0;
      if (other != self) ready[ready_count++] = other;
    }
    execute([&](int member) -> Operands& {
      return *static_cast<Operands*>(threads[first + member].operands);
    });
  }

 private:
  struct Thread {
    Fiber fiber;
    Address stack;
    Address waiting_at;  // 0 unless the thread is in `meet`.
    const char* instruction;
    void* operands;
  };

  static void thread_main();

  // The newest ready thread goes first, so that a warp runs on while its stacks are in the cache.
  void resume_next(Fiber& suspended) {
    if (ready_count == 0) return switch_fiber(&suspended, &host);
    current_thread = ready[--ready_count];
    current_stack = threads[current_thread].stack;
    switch_fiber(&suspended, &threads[current_thread].fiber);
  }

  // Notes that the running thread has reached a barrier or its end.
  void rest();

  void check_that_all_returned() {
    for (current_thread = 0; current_thread < launch.threads; ++current_thread) {
      const Thread& thread = threads[current_thread];
      if (thread.waiting_at) {
        fail("divergence", thread.waiting_at, "some threads never come to this %s",
             thread.instruction);
      }
    }
  }

  Thread threads[MAX_THREADS];
  Fiber host;
  unsigned ready[MAX_THREADS], ready_count;
  unsigned arrivals[3][MAX_THREADS / WARP];  // By scope and team.
  unsigned resting[MAX_THREADS / WARP];      // By warp.
};

inline Scheduler scheduler;

inline void Scheduler::rest() {
  if (!launch.counting) return;
  const unsigned warp = current_thread / WARP;
  if (++resting[warp] < std::min<unsigned>(WARP, launch.threads - warp * WARP)) return;
  resting[warp] = 0;
  counter.replay(warp);
}

inline void Scheduler::thread_main() {
  launch.entry->run(launch.arguments);
  scheduler.rest();
  scheduler.resume_next(scheduler.threads[current_thread].fiber);
  __builtin_unreachable();
}

unsigned thread_index() { return current_thread; }
unsigned block_index() { return current_block; }
unsigned block_size() { return launch.threads; }
unsigned grid_size() { return launch.blocks; }

}  // namespace simulator
