// Merging the partial results of a team of threads, in a fixed order.
#pragma once
#include "indexing.cuh"

// A team's MEMBERS threads are SPACING apart; both are powers of two. Member 0 is left with all N
// values merged. `scratch` holds N * THREADS / 2 of them, and the whole block must call this.
template <int SPACING, int MEMBERS, class T, int N, class Merge>
__device__ void merge_team(T (&values)[N], T* scratch, Merge merge) {
  const int member = threadIdx.x / SPACING % MEMBERS;
  T* team =
      scratch + threadIdx.x / (SPACING * MEMBERS) * (SPACING * MEMBERS / 2) + threadIdx.x % SPACING;
#pragma unroll 1
  for (int half = MEMBERS / 2; half > 0; half /= 2) {
    T* slot = team + (member & (half - 1)) * SPACING;
    __syncthreads();
    if (member >= half && member < 2 * half) {
#pragma unroll
      for (int i = 0; i < N; ++i) slot[i * (THREADS / 2)] = values[i];
    }
    __syncthreads();
    if (member < half) {
#pragma unroll
      for (int i = 0; i < N; ++i) merge(values[i], slot[i * (THREADS / 2)]);
    }
  }
}
