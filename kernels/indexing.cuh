// From flat numbers to coordinates, and from coordinates to offsets.
//
// Every field of a kernel's `Params` is made of `Index`, which is int32_t unless an array is too
// large for that. Python names the same fields, and MATCHES_PYTHON holds the two to one layout.
#pragma once
#include "cells.cuh"
#include "config.cuh"

// Division of a non-negative number by a multiplication and a shift.
struct Divisor {
  Index value, multiplier, shift;

  __device__ Index divide(Index n) const {
    if constexpr (sizeof(Index) == 4) {
      return Index((__umulhi(unsigned(n), unsigned(multiplier)) + unsigned(n)) >> shift);
    } else {
      return Index((__umul64hi(uint64_t(n), uint64_t(multiplier)) + uint64_t(n)) >> shift);
    }
  }

  // Removes the fastest digit from a flat number, and returns it.
  __device__ Index peel(Index& n) const {
    const Index rest = divide(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

// One coordinate for each spatial axis.
struct Point {
  Index at[RANK];
  __device__ Index& operator[](int axis) { return at[axis]; }
  __device__ Index operator[](int axis) const { return at[axis]; }
};

__device__ inline Index dot(const Point& a, const Point& b) {
  Index sum = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) sum += a[axis] * b[axis];
  return sum;
}

// A cell of an (N, G, C, *spatial) array. For a weight, read (group, filter, channel, *taps).
struct Cell {
  Index sample, group, channel;
  Point point;
};

// In cells.
struct Strides {
  Index sample, group, channel;
  Point spatial;

  __device__ Index operator()(const Cell& cell) const {
    return cell.sample * sample + cell.group * group + cell.channel * channel +
           dot(cell.point, spatial);
  }
};

// Numbers an array's cells in the order of its memory, so that neighbouring threads coalesce.
struct Numbering {
  Index cells, channels_last;
  Divisor groups, channels, extents[RANK];

  __device__ Cell operator()(Index n) const {
    Cell cell;
    const auto peel_channels = [&] {
      cell.channel = channels.peel(n);
      cell.group = groups.peel(n);
    };
    if (channels_last) peel_channels();
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) cell.point[axis] = extents[axis].peel(n);
    if (!channels_last) peel_channels();
    cell.sample = n;
    return cell;
  }
};

// An offset that the compiler must keep, rather than work out again or take apart.
__device__ inline Index settled(Index offset) {
  return sizeof(Index) == 4 ? opaque(int(offset)) : offset;
}

// The address of a cell if it is `real`, and otherwise just a valid one.
template <class T>
__device__ const T* address_if(bool real, const T* array, Index offset) {
  return array + settled(real ? offset : 0);
}

__device__ inline Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// Every kernel's first argument is null or points to a flag, which an earlier launch sets if this
// one is needed. That lets an exact kernel take over from a fast one with no word to the host.
__device__ inline bool unneeded(const int* flag) { return flag && !*flag; }
