// Bank conflicts and sectors, for each access in the kernel's code.
//
// Lanes run one after another, so each leaves a trace of its basic blocks and accesses. Replaying
// a warp's traces, always advancing the lanes at the lowest address, puts them back in step: code
// lies in source order, so lanes that skip a branch or leave a loop wait for the others after it.
#pragma once
#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <vector>

#include "launch.h"

namespace simulator {

enum class Access : int { none, shared_load, shared_store, global_load, global_store };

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

  // A lane that takes part in an instruction but moves nothing has a width of 0.
  void record(Address site, Access access, Address address, int width) {
    if (launch.counting) traces[current_thread].push_back({site, address, access, width});
  }

  // For a copy of a struct that nvcc may split as it likes.
  void record_uncounted(Address site, Access access) {
    if (!launch.counting) return;
    for (Address key : {site, Address{0}}) ++tallies[{key, access}].counts.uncounted;
  }

  // Call when every lane of the warp has reached a barrier or the end.
  void replay(int warp) {
    std::vector<Step>* lanes = &traces[warp * WARP];
    std::size_t next[WARP] = {};
    while (true) {
      const Step* heads[WARP];
      const Step* first = nullptr;
      for (int lane = 0; lane < WARP; ++lane) {
        heads[lane] = next[lane] < lanes[lane].size() ? &lanes[lane][next[lane]] : nullptr;
        if (heads[lane] && (!first || heads[lane]->site < first->site)) first = heads[lane];
      }
      if (!first) break;
      Step request[WARP] = {};
      for (int lane = 0; lane < WARP; ++lane) {
        if (heads[lane] && heads[lane]->site == first->site &&
            heads[lane]->access == first->access) {
          request[lane] = lanes[lane][next[lane]++];
        }
      }
      if (first->access != Access::none) add(first->site, first->access, request);
    }
    for (int lane = 0; lane < WARP; ++lane) lanes[lane].clear();
  }

  void finish_block() {
    for (auto& [key, tally] : tallies) {
      tally.counts.block_sectors += tally.touched.size();
      tally.counts.block_bytes += bytes_in(tally.touched);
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
  using Sectors = std::unordered_map<Address, std::uint32_t>;  // With a mask of the bytes used.
  struct Tally {
    Counts counts;
    Sectors touched;  // By the current block.
  };

  static int bytes_in(const Sectors& sectors) {
    int bytes = 0;
    for (auto [sector, mask] : sectors) bytes += std::popcount(mask);
    return bytes;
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
    int width = 0;
    Sectors sectors;
    for (const Step& step : request) {
      if (!step.width) continue;
      width = step.width;
      sectors[step.address / SECTOR_BYTES] |= ((1u << width) - 1) << step.address % SECTOR_BYTES;
    }
    if (!width) return;
    const int conflicts = global ? 0 : extra_wavefronts(request, width);
    for (Address key : {site, Address{0}}) {
      Tally& tally = tallies[{key, access}];
      tally.counts.requests += 1;
      tally.counts.conflicts += conflicts;
      tally.counts.bytes += bytes_in(sectors);
      if (!global) continue;
      tally.counts.sectors += sectors.size();
      for (auto [sector, mask] : sectors) tally.touched[sector] |= mask;
    }
  }

  std::vector<Step> traces[MAX_THREADS];
  std::map<std::pair<Address, Access>, Tally> tallies;
};

inline Counter counter;

}  // namespace simulator
