// Runs a kernel's blocks one after another, and checks all that they do.
//
// The headers beside this file are its parts. They form one translation unit, so that the checks
// inline into the hooks. Its state is global: the host makes one launch at a time.
#include "hooks.h"
#include "warp_matrices.h"

namespace simulator {

static void run_grid() {
  watching_sums = false;
  counter.start_launch();
  global_memory.start_launch();
  for (; current_block < launch.blocks_to_run; ++current_block) {
    shared_memory.start_block();
    for (unsigned thread = 0; thread < launch.threads; ++thread) {
      copies[thread].clear();
      sum_watchers[thread].clear();
    }
    for (auto& tiles : tiles_in_flight) tiles.clear();
    scheduler.run_block();
    global_memory.check_overwrites();
    counter.finish_block();
  }
}

#pragma GCC visibility push(default)

// Sets `request->fault.kind` if the kernel faults.
extern "C" void simulator_launch(Launch* request) {
  launch = *request;
  current_block = current_thread = 0;
  const SignalGuard guard;
  if (sigsetjmp(escape, true) == 0) run_grid();
  request->fault = launch.fault;
  launch = {};
}

// The counts of the last launch, which stay valid until the next call.
extern "C" const Counts* simulator_counts(int* length) {
  static std::vector<Counts> results;
  results = counter.results();
  *length = results.size();
  return results.data();
}

#pragma GCC visibility pop

}  // namespace simulator
