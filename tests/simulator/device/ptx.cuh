// Stands in for kernels/ptx.cuh: the same functions on the same architectures, run by the engine.
#pragma once
#include "instructions.h"

template <class Shared>
Shared& shared_memory() {
  return *static_cast<Shared*>(simulator::shared_base());
}

inline int opaque(int value) { return value; }
inline void pin_register(float&) {}

inline unsigned shared_address(const void* pointer) { return simulator::shared_address(pointer); }

inline float float16_to_float(unsigned short bits) { return simulator::float16_to_float(bits); }
inline unsigned short to_float16(float value) { return simulator::to_float16(value); }
inline unsigned short to_float16(double value) { return simulator::to_float16(value); }

template <bool TRANSPOSE, int COUNT>
void load_matrices(unsigned (&fragment)[COUNT], const void* row) {
  simulator::load_matrices(fragment, COUNT, row, TRANSPOSE);
}

inline void mma_float16(float (&sum)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  simulator::mma(simulator::Format::float16, sum, a, b);
}

#if __CUDA_ARCH__ >= 800

inline unsigned short to_bfloat16(float value) { return simulator::to_bfloat16(value); }
inline float to_tf32(float value) { return simulator::to_tf32(value); }

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

template <int BYTES>
void copy_async(void* shared, const void* global, bool real) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  simulator::copy_async(shared, global, BYTES, real);
}

inline void commit_async() { simulator::commit_async(); }

template <int PENDING>
void wait_async() {
  static_assert(PENDING >= 0);
  simulator::wait_async(PENDING);
}

inline void mma_bfloat16(float (&sum)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  simulator::mma(simulator::Format::bfloat16, sum, a, b);
}

inline void mma_tf32(float (&sum)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  simulator::mma(simulator::Format::tf32, sum, a, b);
}

inline void mma_float64(double (&sum)[4], const double (&a)[2], double b) {
  simulator::mma_float64(sum, a, b);
}

#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

inline void fence_async_proxy() { simulator::fence_async_proxy(); }
inline void wgmma_fence() { simulator::wgmma_fence(); }
inline void wgmma_commit() { simulator::wgmma_commit(); }

template <int PENDING>
void wgmma_wait() {
  static_assert(PENDING >= 0);
  simulator::wgmma_wait(PENDING);
}

inline void wgmma_float16(float (&sum)[64], unsigned long long a, unsigned long long b, bool add) {
  simulator::wgmma(simulator::Format::float16, sum, a, b, add);
}

inline void wgmma_bfloat16(float (&sum)[64], unsigned long long a, unsigned long long b, bool add) {
  simulator::wgmma(simulator::Format::bfloat16, sum, a, b, add);
}

inline void wgmma_tf32(float (&sum)[64], unsigned long long a, unsigned long long b, bool add) {
  simulator::wgmma(simulator::Format::tf32, sum, a, b, add);
}

inline void wgmma_float16(float (&sum)[32], const unsigned (&a)[4], unsigned long long b) {
  simulator::wgmma_from_registers(simulator::Format::float16, sum, a, b);
}

inline void wgmma_bfloat16(float (&sum)[32], const unsigned (&a)[4], unsigned long long b) {
  simulator::wgmma_from_registers(simulator::Format::bfloat16, sum, a, b);
}

inline void wgmma_tf32(float (&sum)[32], const unsigned (&a)[4], unsigned long long b) {
  simulator::wgmma_from_registers(simulator::Format::tf32, sum, a, b);
}

#endif

// g++ reports a copy of a struct that is aligned to its size as one access of that width.

template <class Vector>
Vector load_vector(const void* from) {
  static_assert(sizeof(Vector) <= 16 && alignof(Vector) == sizeof(Vector), "not one instruction");
  return *static_cast<const Vector*>(from);
}

template <class Vector>
void store_vector(void* to, const Vector& vector) {
  static_assert(sizeof(Vector) <= 16 && alignof(Vector) == sizeof(Vector), "not one instruction");
  *static_cast<Vector*>(to) = vector;
}
