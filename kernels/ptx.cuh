// Every line of inline assembly, each wrapped in a function that says what it does.
//
// In the fragment layouts below, g = lane / 4, t = lane % 4, and i counts a lane's elements.
#pragma once

// The block's dynamic shared memory. The alignment is that of a 128-byte swizzle's period.
template <class Shared>
__device__ Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Hides where a number came from, so that the compiler cannot take an offset apart and end up with
// more instructions or registers than the one addition to its pointer needs.
__device__ inline int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

// Emits nothing, but keeps the compiler from moving work on `value` across this point.
__device__ inline void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// ---- Conversions. Those that narrow round to nearest, ties to even, unless they say otherwise.

__device__ inline float float16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short to_float16(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800

__device__ inline unsigned short to_bfloat16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Rounds to 10 fraction bits, ties away from zero. Tensor cores would truncate.
__device__ inline float to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// ---- Extremes in which a NaN wins.

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// ---- Asynchronous copies from global to shared memory.

// Copies 4, 8 or 16 aligned bytes or, unless `real`, writes zeros. `global` is valid either way.
template <int BYTES>
__device__ void copy_async(void* shared, const void* global, bool real) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(real ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global)), "n"(BYTES), "r"(real ? BYTES : 0)
                 : "memory");
  }
}

// Closes a group of this thread's copies. A group may be empty.
__device__ inline void commit_async() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's PENDING newest groups. Other threads also need a barrier.
template <int PENDING>
__device__ void wait_async() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif

// ---- Warp-wide matrix instructions.

// Loads four 8x8 matrices of 16-bit cells. Lane 8j + r names row r of matrix j, and receives in
// `fragment[j]` the cells (g, 2t) and (g, 2t + 1) of matrix j, or of its transpose.
template <bool TRANSPOSE>
__device__ void load_matrices(unsigned (&fragment)[4], const void* row) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// The same for two matrices, which the first 16 lanes name.
template <bool TRANSPOSE>
__device__ void load_matrices(unsigned (&fragment)[2], const void* row) {
  static_assert(TRANSPOSE);
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragment[0]), "=r"(fragment[1])
               : "r"(shared_address(row))
               : "memory");
}

// Each `mma_*` is sum += A B, with `sum[i]` at row g + 8 (i / 2), column 2t + i % 2 of a 16x8 tile.
// Register i of A holds row g + 8 (i % 2), and each register of B holds column g. Along the sum,
// A's register i and B's register j hold the 32-bit words t + 4 (i / 2) and t + 4j.
#define MMA_32_BYTES(instruction)                                                    \
  asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ inline void mma_float16(float (&sum)[4], const unsigned (&a)[4],
                                   const unsigned (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  MMA_32_BYTES("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

#if __CUDA_ARCH__ >= 800

__device__ inline void mma_bfloat16(float (&sum)[4], const unsigned (&a)[4],
                                    const unsigned (&b)[2]) {
  MMA_32_BYTES("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32");
}

__device__ inline void mma_tf32(float (&sum)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  MMA_32_BYTES("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32");
}

// Four terms: `a[i]` is at (g + 8i, t) and `b` at (t, g).
__device__ inline void mma_float64(double (&sum)[4], const double (&a)[2], double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sum[2 * half]), "+d"(sum[2 * half + 1])
        : "d"(a[half]), "d"(b));
  }
#endif
}

#endif

// ---- Hopper's asynchronous matrix instructions, each issued by a warpgroup of 128 threads.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Makes this thread's finished writes to shared memory visible to `wgmma`, after a barrier.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders earlier accesses to the sums before the `wgmma` calls that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the PENDING newest groups. Until then their sums and tiles are off limits.
template <int PENDING>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define WGMMA(shape_and_types, transposes)                                                      \
  asm volatile(                                                                                 \
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;"                                              \
      "wgmma.mma_async.sync.aligned." shape_and_types                                           \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "   \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "   \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, add, 1, 1" transposes  \
      "; }"                                                                                     \
      : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)                                       \
      : "l"(a), "l"(b), "r"(static_cast<int>(add))                                              \
      : "memory")

// Each `wgmma_*` starts sum = A B + (add ? sum : 0) for a 64x128 tile and 32 bytes of terms. `a`
// and `b` are descriptors of shared tiles whose terms are adjacent. In warp w of the four, `sum[i]`
// is at row 16w + g + 8 (i / 2 % 2), column 8 (i / 4) + 2t + i % 2.
__device__ inline void wgmma_float16(float (&sum)[64], unsigned long long a, unsigned long long b,
                                     bool add) {
  WGMMA("m64n128k16.f32.f16.f16", ", 0, 0");
}

__device__ inline void wgmma_bfloat16(float (&sum)[64], unsigned long long a, unsigned long long b,
                                      bool add) {
  WGMMA("m64n128k16.f32.bf16.bf16", ", 0, 0");
}

__device__ inline void wgmma_tf32(float (&sum)[64], unsigned long long a, unsigned long long b,
                                  bool add) {
  WGMMA("m64n128k8.f32.tf32.tf32", "");
}

#define WGMMA_FROM_REGISTERS(shape_and_types, transposes)                                       \
  asm volatile(                                                                                 \
      "{ .reg .pred add; setp.ne.b32 add, 1, 0;"                                                \
      "wgmma.mma_async.sync.aligned." shape_and_types                                           \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                      \
      "{%32, %33, %34, %35}, %36, add, 1, 1" transposes "; }"                                   \
      : SUMS_16(0), SUMS_16(16)                                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)                                      \
      : "memory")

// These start sum += A B for a 64x64 tile. Each warp holds its 16 rows of A as it would for `mma`,
// and those registers too are off limits until the wait.
__device__ inline void wgmma_float16(float (&sum)[32], const unsigned (&a)[4],
                                     unsigned long long b) {
  WGMMA_FROM_REGISTERS("m64n64k16.f32.f16.f16", ", 0");
}

__device__ inline void wgmma_bfloat16(float (&sum)[32], const unsigned (&a)[4],
                                      unsigned long long b) {
  WGMMA_FROM_REGISTERS("m64n64k16.f32.bf16.bf16", ", 0");
}

__device__ inline void wgmma_tf32(float (&sum)[32], const unsigned (&a)[4], unsigned long long b) {
  WGMMA_FROM_REGISTERS("m64n64k8.f32.tf32.tf32", "");
}

#endif

// ---- Vector accesses: one instruction for an aligned struct of 1, 2, 4, 8 or 16 bytes.

template <class Vector>
__device__ Vector load_vector(const void* from) {
  return *static_cast<const Vector*>(from);
}

template <class Vector>
__device__ void store_vector(void* to, const Vector& vector) {
  *static_cast<Vector*>(to) = vector;
}
