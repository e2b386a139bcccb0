// The narrow formats, and the arithmetic of tensor cores.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "../device/instructions.h"

namespace simulator {

inline float decode_float16(unsigned short bits) {
  const std::uint32_t sign = (bits & 0x8000u) << 16, magnitude = bits & 0x7fffu;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x0400) return std::bit_cast<float>(sign | ((magnitude << 13) + (112 << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(magnitude * 0x1p-24f));
}

float float16_to_float(unsigned short bits) { return decode_float16(bits); }

unsigned short to_float16(double value) {
  if (std::isnan(value)) return 0x7fff;
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  const double magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  // In units of the last place. A carry out of the fraction moves into the exponent by itself.
  const int exponent = magnitude < 0x1p-14 ? -14 : std::ilogb(magnitude);
  const unsigned units = std::rint(std::ldexp(magnitude, 10 - exponent));
  return sign | (((exponent + 14) << 10) + units);
}

unsigned short to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

constexpr std::uint32_t TF32_BITS = 0xffffe000;

float to_tf32(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((std::isnan(value) ? 0x7fffffff : bits + 0x1000) & TF32_BITS);
}

inline float truncate_to_float(double value) {
  const float nearest = value;
  const bool rounded_away = std::fabs(nearest) > std::fabs(value);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) - rounded_away);
}

float round_toward_zero(double value) { return truncate_to_float(value); }

// An instruction's products and its addend are summed in double precision and cut off once. Unlike
// IEEE rounding toward zero, an overflow gives infinity.
inline float round_tensor_sum(double sum) {
  return std::fabs(sum) >= 0x1p128 ? static_cast<float>(sum) : truncate_to_float(sum);
}

constexpr int terms_per_word(Format format) { return format == Format::tf32 ? 1 : 2; }

// Term `index` of a 32-bit word, from the low end. Tensor cores ignore the last 13 bits of tf32.
inline float decode_term(Format format, std::uint32_t word, int index) {
  switch (format) {
    case Format::float16:
      return decode_float16(word >> 16 * index);
    case Format::bfloat16:
      return std::bit_cast<float>(word >> 16 * index << 16);
    default:
      return std::bit_cast<float>(word & TF32_BITS);
  }
}

// The operands of one instruction, which takes 8 words of terms from each row and column.
template <int ROWS, int COLUMNS>
struct Product {
  static constexpr int WORDS = 8;

  explicit Product(Format format) : format(format) {}

  void set_a(int row, int word, std::uint32_t bits) {
    const int count = terms_per_word(format);
    for (int i = 0; i < count; ++i) a[row][word * count + i] = decode_term(format, bits, i);
  }

  void set_b(int column, int word, std::uint32_t bits) {
    const int count = terms_per_word(format);
    for (int i = 0; i < count; ++i) b[word * count + i][column] = decode_term(format, bits, i);
  }

  void multiply() {
    const int terms = WORDS * terms_per_word(format);
    for (int row = 0; row < ROWS; ++row) {
      for (int first = 0; first < COLUMNS; first += 8) {
        double run[8] = {};
        for (int term = 0; term < terms; ++term) {
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) run[i] += a[row][term] * b[term][first + i];
        }
        std::copy_n(run, 8, &result[row][first]);
      }
    }
  }

  Format format;
  double a[ROWS][2 * WORDS], b[2 * WORDS][COLUMNS], result[ROWS][COLUMNS];
};

}  // namespace simulator
