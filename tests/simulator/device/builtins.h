// CUDA's keywords and built-in functions, for g++. Like NVRTC, it knows no standard header.
#pragma once
#include "instructions.h"

#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

// This stands between a kernel's `void` and its name, so it ends that declaration and starts anew.
// `flatten` inlines every call. The hooks would miss a struct that a call takes from memory or
// returns into it, and each chain of calls gets an address of its own to be counted under.
#define __launch_bounds__(threads, ...)             \
  simulator_unused();                               \
  constexpr int SIMULATOR_LAUNCH_BOUND = (threads); \
  extern "C" __attribute__((flatten, noinline)) void

namespace simulator {
struct Dimension {
  unsigned x;
};
}  // namespace simulator

#define threadIdx (simulator::Dimension{simulator::thread_index()})
#define blockIdx (simulator::Dimension{simulator::block_index()})
#define blockDim (simulator::Dimension{simulator::block_size()})
#define gridDim (simulator::Dimension{simulator::grid_size()})

inline void __syncthreads() { simulator::barrier(false); }
inline int __syncthreads_or(int vote) { return simulator::barrier(vote != 0); }

// Mixed operands convert as in arithmetic, and a NaN loses.
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a || a != a ? b : a;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float __double2float_rz(double x) { return simulator::round_toward_zero(x); }

// These saturate. A NaN becomes the lowest int from a double, and 0 from a float.
inline int __double2int_rn(double x) {
  if (x >= 0x1p31 - 1) return 0x7fffffff;
  return x > -0x1p31 ? int(__builtin_rint(x)) : -0x7fffffff - 1;
}
inline int __float2int_rn(float x) { return x == x ? __double2int_rn(x) : 0; }

inline float __fmul_rz(float a, float b) {
  const double exact = double(a) * b;
  const float nearest = float(exact);
  const bool beyond = __builtin_fabs(nearest) > __builtin_fabs(exact);
  return beyond ? __builtin_nextafterf(nearest, 0) : nearest;
}
inline float rintf(float x) { return __builtin_rintf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline double rint(double x) { return __builtin_rint(x); }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline float trunc(float x) { return __builtin_truncf(x); }
inline double trunc(double x) { return __builtin_trunc(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double copysign(double size, double sign) { return __builtin_copysign(size, sign); }
