// All that is convolution in wgrad.cu: which cells a box of terms reads.
//
// The terms are the positions of grad_output, seen as one wide image. Its y is the last axis but
// one. Along its x, the lines of the last axis lie end to end, over all samples and outer axes, so
// a box wastes nothing on an odd width.
//
// In the input's halo of a box, a line has a place for each term, and X_REACH more. Along either
// axis a place holds `phases` positions, so that neighbouring terms read neighbouring positions at
// any stride.
#pragma once
#include "wgrad_loader.cuh"
#include "window.cuh"

constexpr int Y = RANK - 2, X = RANK - 1;
constexpr int reach(Taps taps) { return (taps.count - 1) / taps.phases * taps.shift; }
constexpr int Y_REACH = reach(Y_TAPS), X_REACH = reach(X_TAPS);

struct TermAxis {
  Index size, taps, stride, dilation, before;
  Divisor out, tap_blocks;
};

struct ArrayParams {
  Strides strides;
  Index channels, aligned;
  Divisor blocks;  // of channels
};

struct Params {
  TermAxis axes[RANK];
  ArrayParams input, gradient;
  Strides result_strides;  // as (group, channel, filter, *taps)
  Divisor groups, boxes_across;
  Divisor box_width, row_places, line_places;
  Index box_height, width;  // the latter is that of the wide image
  Index boxes, splits, split_stride;
};
static_assert(MATCHES_PYTHON(Params{}));

// A block's part of the weight, and its split of the boxes.
struct Block {
  Index channel, filter, group, split;
  Point tap;

  __device__ explicit Block(const Params& p) {
    Index n = blockIdx.x;
    channel = p.input.blocks.peel(n) * INPUT.channels;
    filter = p.gradient.blocks.peel(n) * GRADIENT.channels;
#pragma unroll
    for (int a = X; a >= 0; --a)
      tap[a] = p.axes[a].tap_blocks.peel(n) * (a == X ? X_TAPS.count : a == Y ? Y_TAPS.count : 1);
    group = p.groups.peel(n);
    split = n;
  }
};

class TermBox {
  const Params& p;
  Index top, line, start;  // of its first term: y, the line, and the output along that

 public:
  int height, width;  // without what lies beyond the wide image

  __device__ TermBox(const Params& params, Index number) : p(params) {
    line = p.boxes_across.peel(number) * p.box_width.value;
    top = number * p.box_height;
    height = min(p.box_height, p.axes[Y].out.value - top);
    width = min(p.box_width.value, p.width - line);
    start = p.axes[X].out.peel(line);
  }

  __device__ int gradient_pitch() const { return p.box_width.value; }
  __device__ int gradient_positions() const { return height * gradient_pitch(); }
  __device__ int input_positions() const { return y_step(height + Y_REACH); }

  // The input's position for a term's first tap. Terms beyond the width read the zeros that follow
  // the last real place: a zero in grad_output alone would make a NaN of an Inf.
  __device__ int place(int x) const { return x < width ? real_place(x) : real_places(); }

  // From there to another tap, and to the same x further down.
  __device__ int x_step(int tap) const {
    return tap % X_TAPS.phases * p.row_places.value + tap / X_TAPS.phases * X_TAPS.shift;
  }
  __device__ int y_step(int y, int tap = 0) const {
    const int row = (y + tap / Y_TAPS.phases * Y_TAPS.shift) * Y_TAPS.phases + tap % Y_TAPS.phases;
    return row * X_TAPS.phases * p.row_places.value;
  }

  // The offset of a position's first channel, or PADDING.
  __device__ Index gradient_offset(const Block& block, Index position) const {
    const Index x = p.box_width.peel(position);
    const Cell cell = output(block, position, x < width ? x : 0, p.axes[X].out);
    return x < width ? p.gradient.strides(cell) : PADDING;
  }

  __device__ Index input_offset(const Block& block, Index position) const {
    const Index place = p.row_places.peel(position);
    const unsigned run = position;
    Point tap = block.tap;
    tap[X] += run % X_TAPS.phases;
    tap[Y] += run / X_TAPS.phases % Y_TAPS.phases;
    bool real = place < real_places();
    Cell cell =
        output(block, run / (X_TAPS.phases * Y_TAPS.phases), real ? place : 0, p.line_places);
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const TermAxis& axis = p.axes[a];
      const Index at = cell.point[a] * axis.stride + tap[a] * axis.dilation - axis.before;
      cell.point[a] = source_cell(at, axis.size, mode_of(a));
      real &= cell.point[a] != NO_CELL;
    }
    return real ? p.input.strides(cell) : PADDING;
  }

 private:
  __device__ int real_place(int x) const { return x + p.axes[X].out.divide(start + x) * X_REACH; }
  __device__ int real_places() const { return real_place(width - 1) + 1 + X_REACH; }

  // The output at (y, x) of the box, if its lines are so long.
  __device__ Cell output(const Block& block, Index y, Index x, const Divisor& length) const {
    Index lines = start + x;
    Point at;
    at[Y] = top + y;
    at[X] = length.peel(lines);
    lines += line;
#pragma unroll
    for (int a = Y - 1; a >= 0; --a) at[a] = p.axes[a].out.peel(lines);
    return {lines, block.group, 0, at};
  }
};
