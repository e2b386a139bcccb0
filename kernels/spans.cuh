// Irregular pooling's index map: along an axis, each cell meets a run of cells on the other side.
// gpuconv/_core/spans.py derives it, from windows to cells and from cells to windows.
#pragma once
#include "indexing.cuh"

struct Spans {
  Index scale, low, high;
  Divisor divisor;
  Index limit;
  Divisor widest;  // no span is longer

  __device__ Index end(Index at, Index offset) const {
    return min(limit, divisor.divide(max(at * scale + offset, Index(0))));
  }
};

// The box of cells that one cell meets.
struct Met {
  Point start, stop;

  __device__ Met(const Spans (&spans)[RANK], const Point& at) {
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      start[a] = spans[a].end(at[a], spans[a].low);
      stop[a] = spans[a].end(at[a], spans[a].high);
    }
  }

  __device__ Index cells() const {
    Index count = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) count *= stop[a] - start[a];
    return count;
  }

  __device__ bool holds(const Point& point) const {
    bool inside = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) inside &= point[a] >= start[a] && point[a] < stop[a];
    return inside;
  }

  // The `visit`-th cell, in row-major order, of the widest box with this corner.
  __device__ Point visited(const Spans (&spans)[RANK], Index visit) const {
    Point point;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      point[a] = start[a] + (a ? spans[a].widest.peel(visit) : visit);
    }
    return point;
  }
};
