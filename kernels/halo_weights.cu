// Packs a weight in the order in which halo.cu streams it. A thread owns one chunk of
//
//   (bundle, column block, slab, chunk of the slab, part, column of the block)
//
// A slab's strips run over its planes and, within one, over the taps; any more are filler. Its
// chunks run over (pair of strips, tap of the stacks' axis, strip of the pair).
#include "halo_format.cuh"

// Along one axis, tap t of the GEMM and remainder r stand for the weight's tap
// (first + t * step + r) / spacing, if that is whole and below `count`.
struct TapMap {
  Divisor taps, spacing;
  Index first, step, count;
};

struct Params {
  Columns columns;
  TapMap axes[RANK];
  Strides weight_strides;
  Index channels;  // of a group
  Divisor stack_taps, chunks, slabs, column_pairs, column_blocks;
  Index planes, threads;
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    halo_weights_kernel(const int* flag, const Weight* __restrict__ weight,
                        Words* __restrict__ packed, const __grid_constant__ Params p) {
  Index n = thread_number();
  if (unneeded(flag) || n >= p.threads) return;
  // Two neighbouring threads fill a sector, and the pairs run along the taps, as a weight does.
  const Index parity = n & 1;
  n >>= 1;
  const Index chunk = p.chunks.peel(n), slab = p.slabs.peel(n);
  const Index own = 2 * p.column_pairs.peel(n) + parity, width = 2 * p.column_pairs.value;
  const Index row = (n * p.slabs.value + slab) * p.chunks.value + chunk;
  const Column column = p.columns(p.column_blocks.peel(n) * width + own);
  const Index group = n * p.columns.bundled.value + column.group;

  Index pair = chunk / 2;
  const Index stack_tap = p.stack_taps.peel(pair);
  Index plane = 2 * pair + chunk % 2;
  Point taps;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a)
    taps[a] = p.axes[a].taps.peel(plane) + (a == RANK - 2 ? stack_tap : 0);

  const Index first_channel = (slab * p.planes + plane) * TAP_CELLS - column.group * p.channels;
  Weight loaded[CHUNK];
  unsigned present = 0;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    const Index channel = first_channel + i % TAP_CELLS;
    Cell cell{group, column.filter, channel, {}};
    bool real = column.real && plane < p.planes && channel >= 0 && channel < p.channels;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const TapMap& axis = p.axes[a];
      const Index tap = a == RANK - 1 ? taps[a] * FOLD + i / TAP_CELLS : taps[a];
      const Index reach = axis.first + tap * axis.step + column.remainder[a];
      cell.point[a] = max(reach, Index(0));
      if (TRANSPOSED) real &= reach >= 0 && axis.spacing.peel(cell.point[a]) == 0;
      real &= cell.point[a] < axis.count;
    }
    loaded[i] = *address_if(real, weight, p.weight_strides(cell));
    present |= real << i;
  }
  present = opaque(present);  // Or else there are too few predicates to load all at once.
  Vector<Factor, CHUNK> cells;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i)
    cells[i] = present_if(present >> i & 1, convert<Factor>(loaded[i]));
  store_chunk<false>(packed + row * PARTS * width + own, width, cells);
}
