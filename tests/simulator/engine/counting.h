// Bank conflicts and sectors, for each access in the kernel's code.
//
// Lanes run one after another, so each leaves a trace of its basic blocks and accesses. Replaying
// a warp's traces, always advancing the lanes at the lowest address, puts them back in step: code
// lies in source order, so lanes that skip a branch or leave a loop wait for the others after it.
// The exception is a jump to a loop's top from its middle, as by `continue` in `while (true)`.
#pragma once
#include <algorithm>
#include <bit>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "launch.h"

namespace simulator {

enum class Access : int { shared_load, shared_store, global_load, global_store };

// counts.py has the same fields, and says what they mean.
struct Counts {
  Address site;  // 0 for all sites together.
  Access access;
  std::uint64_t requests, conflicts, bytes, sectors, block_bytes, block_sectors, uncounted;
};

class Counter {
 public:
  void start_launch() {
    tallies.clear();
    for (auto& trace : traces) trace.clear();
  }

  void record_basic_block(Address site) { traces[current_thread].path.push_back(mark(site)); }

  // A lane that takes part in an instruction but moves nothing has a width of 0.
  void record(Address site, Access access, Address address, int width) {
    if (!launch.counting) return;
    traces[current_thread].path.push_back(mark(site) | IS_ACCESS);
    traces[current_thread].steps.push_back({site, address, access, width});
  }

  // For a copy of a struct that nvcc may split as it likes.
  void record_uncounted(Address site, Access access) {
    if (!launch.counting) return;
    for (Address key : {site, Address{0}}) ++tallies[{key, access}].counts.uncounted;
  }

  // Call when every lane of the warp has reached a barrier or the end.
  void replay(int warp) {
    const std::span lanes(traces + warp * WARP, WARP);
    while (true) {
      Mark lowest = END, waiting = END;
      for (const Trace& lane : lanes) lowest = std::min(lowest, lane.head());
      if (lowest == END) break;
      int active[WARP], count = 0;
      for (int lane = 0; lane < WARP; ++lane) {
        const Mark head = lanes[lane].head();
        if (head == lowest) {
          active[count++] = lane;
        } else {
          waiting = std::min(waiting, head);
        }
      }
      advance(lanes, std::span(active, count), waiting);
    }
    for (Trace& lane : lanes) lane.clear();
  }

  void finish_block() {
    for (auto& [key, tally] : tallies) {
      tally.counts.block_sectors += tally.touched.size();
      for (auto [sector, mask] : tally.touched) tally.counts.block_bytes += std::popcount(mask);
      tally.touched.clear();
    }
  }

  std::vector<Counts> results() const {
    std::vector<Counts> all;
    for (const auto& [key, tally] : tallies) {
      all.push_back(tally.counts);
      all.back().site = key.first;
      all.back().access = key.second;
    }
    return all;
  }

 private:
  static constexpr int BANKS = 32, BANK_BYTES = 4, SECTOR_BYTES = 32;

  struct Step {
    Address site, address;
    Access access;
    int width;
  };
  using Mark = std::uint32_t;  // Twice an offset into the kernel's library, and IS_ACCESS.
  static constexpr Mark IS_ACCESS = 1, END = -1;
  struct Trace {
    std::vector<Mark> path;
    std::vector<Step> steps;  // One for each access on the path.
    std::size_t next_mark, next_step;

    Mark head() const { return next_mark < path.size() ? path[next_mark] : END; }
    std::span<const Mark> ahead() const { return std::span(path).subspan(next_mark); }
    void clear() { path.clear(), steps.clear(), next_mark = next_step = 0; }
  };
  struct Tally {
    Counts counts;
    std::unordered_map<Address, std::uint32_t> touched;  // This block's sectors, and their bytes.
  };

  static Mark mark(Address site) { return 2 * (site - address_of(launch.entry->image)); }

  // Moves the active lanes on, until they part or come to where others are `waiting`.
  void advance(std::span<Trace> lanes, std::span<int> active, Mark waiting) {
    constexpr std::size_t LOOKAHEAD = 128;  // Bounds the work that an early parting wastes.
    std::span<const Mark> run = lanes[active[0]].ahead();
    std::size_t length = 0;
    while (length < std::min(LOOKAHEAD, run.size()) && run[length] < waiting) ++length;
    run = run.first(length);
    for (int lane : active) {
      run = {run.begin(), std::ranges::mismatch(run, lanes[lane].ahead()).in1};
    }
    for (int lane : active) lanes[lane].next_mark += run.size();
    for (Mark mark : run) {
      if (!(mark & IS_ACCESS)) continue;
      Step request[WARP] = {};
      for (int lane : active) request[lane] = lanes[lane].steps[lanes[lane].next_step++];
      add(request[active[0]].site, request[active[0]].access, request);
    }
  }

  // Shared memory serves 128 bytes' worth of lanes at a time, and one word from each bank.
  static int extra_wavefronts(const Step (&request)[WARP], int width) {
    const int together = std::min(WARP, BANKS * BANK_BYTES / width);
    int extra = 0;
    for (int first = 0; first < WARP; first += together) {
      // Aligned accesses of one width meet in all of their banks or none, so the first word tells.
      Address words[WARP];
      int distinct = 0, depths[BANKS] = {}, deepest = 1;
      for (int lane = first; lane < first + together; ++lane) {
        const Address word = request[lane].address / BANK_BYTES;
        if (!request[lane].width || std::count(words, words + distinct, word)) continue;
        words[distinct++] = word;
        deepest = std::max(deepest, ++depths[word % BANKS]);
      }
      extra += deepest - 1;
    }
    return extra;
  }

  void add(Address site, Access access, const Step (&request)[WARP]) {
    const bool global = access == Access::global_load || access == Access::global_store;
    int width = 0, bytes = 0, count = 0;
    std::pair<Address, std::uint32_t> sectors[WARP];
    for (const Step& step : request) {
      if (!step.width) continue;
      width = step.width;
      const Address sector = step.address / SECTOR_BYTES;
      int i = 0;
      while (i < count && sectors[i].first != sector) ++i;
      if (i == count) sectors[count++] = {sector, 0};
      const std::uint32_t mask = ((1u << width) - 1) << step.address % SECTOR_BYTES;
      if (!(sectors[i].second & mask)) bytes += width;
      sectors[i].second |= mask;
    }
    if (!width) return;
    const int conflicts = global ? 0 : extra_wavefronts(request, width);
    for (Address key : {site, Address{0}}) {
      Tally& tally = tallies[{key, access}];
      tally.counts.requests += 1;
      tally.counts.conflicts += conflicts;
      tally.counts.bytes += bytes;
      if (!global) continue;
      tally.counts.sectors += count;
      for (auto [sector, mask] : std::span(sectors, count)) tally.touched[sector] |= mask;
    }
  }

  Trace traces[MAX_THREADS];
  std::map<std::pair<Address, Access>, Tally> tallies;
};

inline Counter counter;

}  // namespace simulator
