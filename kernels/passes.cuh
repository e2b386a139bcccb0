// The vocabulary in which `config.cuh` describes a filter to chain.cu and footprint.cu.
#pragma once
#include "types.cuh"

template <class T, int N>
struct List {
  static constexpr int SIZE = N;
  T items[N];
  constexpr const T& operator[](int i) const { return items[i]; }
};

enum class Reduce { sum, mean, max, min };

// What becomes of a window's result before anything else sees it.
struct Rounding {
  bool narrow;    // to float32
  bool truncate;  // to a whole number, after adding a slack of |sum| * relative within these bounds
  double relative, least, most;
  bool negative;  // whether a sum may be
  int fraction;   // the bits after the point, of integer sums in fixed point
};

// A window that slides along one axis. With one tap, an extreme leaves the cells as they are.
struct Pass {
  Reduce reduce;
  int taps, before;
  int numbers;   // where its `cval` is in `Params::numbers`. Its weights follow
  double scale;  // a power of two by which a mean multiplies its cells, to keep their sum finite
  Rounding rounding;
};

// The values and the validity of a NaN are both 0.
enum class Reads { cells, values, validity };

struct Branch {
  Reads reads;
  Pass z, y, x;
};

// How a cell's terms make its result. `squares` is `magnitude` without the root.
enum class Join { sum, squares, magnitude, ratio };

// The cells that a launch reads before and after each cell, along one axis.
struct Halo {
  int before, after;
  constexpr int cells() const { return before + after; }
};

// Cells of a footprint that follow one another along y, and have one height.
struct Run {
  uint16_t offset;  // of the first in shared memory
  uint16_t height;  // its number in HEIGHTS
};

// The part of a footprint that lies in one plane and fits one tile.
struct Piece {
  int z, y, x;  // from a cell to the tile's first
  int stages;   // how many of LENGTHS its runs need
};
