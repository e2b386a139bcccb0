// The vocabulary of `config.cuh`, which Python generates for each specialisation of a kernel.
#pragma once
#include "ptx.cuh"

// NumPy's names for its dtypes.
using bool_t = bool;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using float32_t = float;
using float64_t = double;
struct float16_t {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choose<FIRST, A, B>::Type;

enum class Mode { zeros, reflect, symmetric, replicate, circular };

// What a window does with its cells; see combine.cuh.
enum class Op { convolve, max, argmax, mean, route, spread };

// What copy.cu does to each cell.
enum class Transform { convert, negate, saturate, round_tf32, split_tf32 };

// How gemm.cu multiplies.
enum class Core { fma, mma, wgmma };

// Four numbers, one for each axis of a shared-memory tile.
struct Box {
  int plane, channel, y, x;
};

// Where a tile's cells are in shared memory, and how they travel; see staging.cuh.
struct Layout {
  Box extent;  // cells along each axis
  Box spread;  // threads along each axis while copying
  Box copy;    // cells in one copy: more than 1 along `plane` or `x`, or along neither
  bool channels_adjacent, planes_adjacent;  // in global memory
  int word;                                 // cells along x in one shared-memory access
  int phases;                               // words along x between neighbouring threads
  int plane_pitch, channel_pitch, phase_pitch, row_pitch, word_pitch, cells;
};

// A window sliding along one of a tile's two axes. Output r's tap t reads the tile's cell
// (r * stride + t * dilation + shift) / up, if that is whole. Going forward, `up` is 1. A
// transposed operation has its stride in `up`, 1 in `stride`, and counts taps from the last.
struct Slide {
  int taps, stride, dilation, up, shift;
  int outputs;  // of one thread
  int threads;
};

// The taps that a block of wgrad.cu owns along one axis. Tap t reads phase t % phases of the halo,
// moved on by t / phases * shift places.
struct Taps {
  int count, phases, shift;
};

// One of wgrad.cu's two arrays in shared memory; see wgrad_loader.cuh.
struct Staging {
  int channels, positions;
  int pieces, piece_planes;  // whose loads a thread has in flight
  bool vectors;              // whether the array has whole chunks of adjacent channels
  bool ragged;               // whether the last block has channels that the array lacks
};
