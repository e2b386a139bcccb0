// The names that the generated `config.cuh` may use, and conversions between the cell types.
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

enum class Mode { zeros, reflect, symmetric, replicate, circular };

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
