// `ldmatrix` and `mma`. As in the PTX manual, a lane is member t = lane % 4 of group g = lane / 4.
#pragma once
#include <cstring>

#include "global_memory.h"
#include "numbers.h"
#include "shared_memory.h"

namespace simulator {

void load_matrices(unsigned* fragment, int count, const void* row, bool transpose) {
  constexpr int ROW_BYTES = 16;
  const Address site = CALL_SITE, address = address_of(row);
  const std::size_t offset = shared_memory.offset_of(address, ROW_BYTES, site);
  check_alignment(address, ROW_BYTES, site);
  shared_memory.read_for_warp(offset, ROW_BYTES, site);
  counter.record(site, Access::shared_load, address, ROW_BYTES);

  struct {
    unsigned* fragment;
    std::uint16_t row[8];
  } operands = {fragment, {}};
  std::memcpy(operands.row, row, ROW_BYTES);
  scheduler.meet(Scheduler::warp, "load_matrices", site, operands, [&](auto lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      const int g = lane / 4, t = lane % 4;
      for (int matrix = 0; matrix < count; ++matrix) {
        const auto cell = [&](int column) -> unsigned {
          return transpose ? lanes(8 * matrix + column).row[g] : lanes(8 * matrix + g).row[column];
        };
        lanes(lane).fragment[matrix] = cell(2 * t) | cell(2 * t + 1) << 16;
      }
    }
  });
}

void mma(Format format, float* sum, const unsigned* a, const unsigned* b) {
  struct {
    float* sum;
    const unsigned *a, *b;
  } operands = {sum, a, b};
  scheduler.meet(Scheduler::warp, "mma", CALL_SITE, operands, [&](auto lanes) {
    Product<16, 8> product(format);
    for (int lane = 0; lane < WARP; ++lane) {
      const int g = lane / 4, t = lane % 4;
      for (int i = 0; i < 4; ++i) product.set_a(g + 8 * (i % 2), t + 4 * (i / 2), lanes(lane).a[i]);
      for (int i = 0; i < 2; ++i) product.set_b(g, t + 4 * i, lanes(lane).b[i]);
    }
    product.multiply();
    for (int lane = 0; lane < WARP; ++lane) {
      const int g = lane / 4, t = lane % 4;
      for (int i = 0; i < 4; ++i) {
        float& cell = lanes(lane).sum[i];
        cell = round_tensor_sum(cell + product.result[g + 8 * (i / 2)][2 * t + i % 2]);
      }
    }
  });
}

// Double precision is a chain of ordinary fused multiply-adds, rounded to nearest.
void mma_float64(double* sum, const double* a, double b) {
  struct {
    double* sum;
    const double* a;
    double b;
  } operands = {sum, a, b};
  scheduler.meet(Scheduler::warp, "mma", CALL_SITE, operands, [&](auto lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      const int g = lane / 4, t = lane % 4;
      for (int i = 0; i < 4; ++i) {
        const int column = 2 * t + i % 2;
        double& cell = lanes(lane).sum[i];
        for (int term = 0; term < 4; ++term) {
          cell = std::fma(lanes(4 * g + term).a[i / 2], lanes(4 * column + term).b, cell);
        }
      }
    }
  });
}

}  // namespace simulator
