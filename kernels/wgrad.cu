// The weight gradient on tensor cores, with both arrays staged once for all taps, straight from
// the caller's memory.
//
//   rows  filters      columns  (channel, *taps)      terms  (sample, *out)
//
// A block owns the sums of some filters, channels and taps of one group, over every `splits`-th box
// of terms. It stages a box's cells of grad_output and of the input, and multiplies them while
// another block stages its own. The sums leave with their filters adjacent, for sum.cu to add.
#include "wgrad_core.cuh"

template <class Stored>
__device__ Array<Stored> array_of(const Stored* cells, const ArrayParams& p, Index first_channel) {
  return {cells, first_channel, p.channels, p.strides.channel, p.aligned};
}

// Stages each of the block's boxes in turn, and calls `multiply(box)`.
template <bool RARE, class Multiply>
__device__ void sweep(Shared& shared, const Params& p, const Block& block, const Input* input,
                      const Gradient* gradient, Multiply multiply) {
#pragma unroll 1
  for (Index number = block.split; number < p.boxes; number += p.splits) {
    const TermBox box(p, number);
#pragma unroll 1
    for (int n = threadIdx.x; n < box.input_positions(); n += THREADS)
      shared.input.offsets[n] = box.input_offset(block, n);
#pragma unroll 1
    for (int n = threadIdx.x; n < box.gradient_positions(); n += THREADS)
      shared.gradient.offsets[n] = box.gradient_offset(block, n);
    __syncthreads();  // The offsets are written, and nothing reads the last box any more.
    shared.input.stage<RARE>(array_of(input, p.input, block.channel), box.input_positions());
    shared.gradient.stage<RARE>(array_of(gradient, p.gradient, block.filter),
                                box.gradient_positions());
    commit_stage();
    await_stages<0>();
    __syncthreads();  // The box has landed.
    multiply(box);
  }
}

// A factor that TF32 parts cannot serve has made its sums NaN. Multiply-adds do those again.
template <class Sums>
__device__ void repair_tf32x3(Sums& sums, Shared& shared, const Params& p, const Block& block,
                              const Input* input, const Gradient* gradient) {
  if constexpr (TF32X3) {
    if (!block_has_nan(sums)) return;
    Repair repair(sums);
    sweep<true>(shared, p, block, input, gradient,
                [&](const TermBox& box) { multiply_exactly(repair, shared, box); });
  }
}

__device__ inline void store(Sums& sums, const Params& p, const Block& block, Sum* result) {
#pragma unroll
  for (int c = 0; c < Sums::OWN_COLUMNS; ++c) {
    const Strand strand(c / 2 % N);
    const Index channel = block.channel + strand.channel + sums.column(c % 2);
    Point tap = block.tap;
    tap[X] += strand.x_tap;
    tap[Y] += c / 2 / N;
    const bool real =
        channel < p.input.channels && tap[X] < p.axes[X].taps && tap[Y] < p.axes[Y].taps;
    Sum* to =
        result + (block.split * p.split_stride + p.result_strides({block.group, channel, 0, tap}));
#pragma unroll
    for (int r = 0; r < Sums::OWN_ROWS; ++r) {
      const Index filter = block.filter + sums.row(r);
      if (real && filter < p.gradient.channels) to[filter] = sums(r, c);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    wgrad_kernel(const int* flag, const Input* __restrict__ input,
                 const Gradient* __restrict__ gradient, Sum* __restrict__ result,
                 const __grid_constant__ Params p) {
  if (unneeded(flag)) return;
  Shared& shared = shared_memory<Shared>();
  const Block block(p);
  Sums sums{int(threadIdx.x / 32 % FILTER_WARPS * 16 * M), 0};
  sweep<false>(shared, p, block, input, gradient,
               [&](const TermBox& box) { multiply(sums, shared, box); });
  repair_tf32x3(sums, shared, p, block, input, gradient);
  store(sums, p, block, result);
}
