// One cell of a convolution, by the definition. Its order of terms is the reproducible order:
// channel by channel, and within a channel by ascending source cell.
#pragma once
#include "epilogue.cuh"
#include "summation.cuh"
#include "window.cuh"

struct Convolution {
  Window window;
  Divisor visits;  // for each channel
  Index terms;     // channels * visits
  Strides source_strides, weight_strides;

  // The sum of terms `first`, `first + step` and so on. UNTIL_NAN cuts a lost sum short, at the
  // price of one load in flight at a time.
  template <bool UNTIL_NAN = false>
  __device__ Sum sum(const Source* source, const Weight* weight, const Cell& cell, Index first = 0,
                     Index step = 1) const {
    Total sum;
    for (Index n = first; n < terms; n += step) {
      Index channel = n;
      const Term term = window.follow(cell.point, visits.peel(channel));
      // The caller's padding is real zeros. A transposed tap that finds no window is no term.
      if (TRANSPOSED && !term.real) continue;
      const Source x = term.real
                           ? source[source_strides({cell.sample, cell.group, channel, term.cell})]
                           : Source{};
      const Weight w = weight[weight_strides({cell.group, cell.channel, channel, term.tap})];
      sum += convert<Sum>(x) * convert<Sum>(w);
      if (UNTIL_NAN && is_nan(sum.run)) break;
    }
    return sum;
  }
};
