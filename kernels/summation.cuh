// Long float32 sums, cut into runs of RUN terms so that rounding cannot build up. RUN is 0 where
// one run will do. gpuconv/_core/summation.py defines the reproducible order, which `Total` keeps.
#pragma once
#include "indexing.cuh"

// A sum whose runs are added in float64.
struct Total {
  Sum run = 0;
  double closed_runs = 0;
  int count = 0;

  __device__ void operator+=(Sum term) {
    run += term;
    if (RUN > 0 && ++count == RUN) {
      closed_runs += run;
      run = count = 0;
    }
  }
  __device__ operator Sum() const { return RUN > 0 ? Sum(closed_runs + run) : run; }
};

// Closes a run without float64, which most cards ration. What `total` cannot hold starts the next.
__device__ inline void close_run(Sum& total, Sum& run) {
  const Sum sum = total + run, lost = run - (sum - total);
  total = sum;
  run = sum - sum == 0 ? lost : 0;  // Inf would make it NaN.
}
