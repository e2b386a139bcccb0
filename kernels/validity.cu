// The first step of omitting NaN: an array as its values and its validity, inside a border of valid
// zeros. gpuconv/_core/missing.py has the method. A thread owns one cell of both.
//
// A complex array comes a part at a time, with its `other` part beside it, since a NaN in either
// makes the cell missing. A null part is zeros.
#include "indexing.cuh"

struct Params {
  Numbering numbering;
  Strides source_strides, plane_strides;
  Point border, sizes;  // the source starts at `border`
};
static_assert(MATCHES_PYTHON(Params{}));

extern "C" __global__ void __launch_bounds__(THREADS)
    validity_kernel(const int* flag, const Source* __restrict__ source,
                    const Source* __restrict__ other, Plane* __restrict__ values,
                    Plane* __restrict__ validity, const __grid_constant__ Params p) {
  if (unneeded(flag) || thread_number() >= p.numbering.cells) return;
  const Cell cell = p.numbering(thread_number());
  Cell from = cell;
  bool real = true;
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    from.point[a] -= p.border[a];
    real &= from.point[a] >= 0 && from.point[a] < p.sizes[a];
  }
  const Source value = real && source ? source[p.source_strides(from)] : Source{};
  const bool missing = is_nan(value) || (real && other && is_nan(other[p.source_strides(from)]));
  // SIGN is 1 for a maximum, -1 for a minimum, and 0 for a sum.
  const float blank = SIGN ? -SIGN * __uint_as_float(0x7f800000) : 0;
  values[p.plane_strides(cell)] = missing ? convert<Plane>(blank) : convert<Plane>(value);
  validity[p.plane_strides(cell)] = convert<Plane>(missing ? 0.0f : SIGN < 0 ? -1.0f : 1.0f);
}
