// Arithmetic on single cells: conversions, limits, and moving several cells at once.
#pragma once
#include "types.cuh"

template <class T>
constexpr bool is_half = same<T, float16_t> || same<T, bfloat16_t>;
template <class T>
constexpr bool is_float = is_half<T> || same<T, float> || same<T, double>;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

__device__ inline bfloat16_t round_to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  return {to_bfloat16(value)};
#else
  const unsigned bits = __float_as_uint(value);
  return {uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

// To float, such that rounding on to bfloat16 amounts to one rounding. An inexact result takes the
// neighbour whose last bit is set, so it is never a tie afterwards.
template <class From>
__device__ float round_to_odd(From value) {
  if constexpr (same<From, float> || sizeof(From) < 4) {
    return float(value);
  } else {
    double wide = double(value);
    if constexpr (!same<From, double>) {  // Low bits that a double may drop only leave a trace.
      if (wide >= 0x1p53 || wide <= -0x1p53)
        wide = double(value >> 12 << 12 | (value & 4095 ? 2048 : 0));
    }
    const float rounded = float(wide);
    const bool above = rounded > wide, below = rounded < wide, beyond = wide > 0 ? above : below;
    return __uint_as_float((__float_as_uint(rounded) - beyond) | (above || below));
  }
}

// A template, so that cards without TF32 compile kernels that do not use it.
template <class Float>
__device__ Float tf32(Float value) {
#if __CUDA_ARCH__ >= 800
  const Float rounded = to_tf32(value);
  return fabsf(value) < 0x1.ffcp127f ? rounded : value;  // The largest would round to Inf.
#else
  static_assert(!same<Float, float>, "TF32 needs sm_80");
#endif
}

// A cast that knows the 16-bit floats.
template <class To, class From>
__device__ To convert(From value) {
  if constexpr (same<To, From>) {
    return value;
  } else if constexpr (same<From, float16_t>) {
    return convert<To>(float16_to_float(value.bits));
  } else if constexpr (same<From, bfloat16_t>) {
    return convert<To>(__uint_as_float(unsigned(value.bits) << 16));
  } else if constexpr (same<To, float> && (same<From, uint8_t> || same<From, uint16_t>)) {
    // The low bits of 2^23 count in ones. The conversion instruction is four times as slow.
    return __uint_as_float(0x4b000000 | value) - 0x1p23f;
  } else if constexpr (same<To, float16_t>) {
    return {to_float16(Either<same<From, double>, double, float>(value))};
  } else if constexpr (same<To, bfloat16_t>) {
    return round_to_bfloat16(round_to_odd(value));
  } else {
    return To(value);
  }
}

template <class T>
__device__ bool is_nan(T value) {
  const auto wide = convert<Either<is_half<T>, float, T>>(value);
  return wide != wide;
}

template <class Whole>
constexpr Whole highest() {
  constexpr bool is_signed = int64_t(Whole(-1)) < 0 && !same<Whole, uint64_t>;
  return Whole(~0ull >> (64 - 8 * sizeof(Whole) + is_signed));
}

// The value that wins no maximum.
template <class T>
__device__ T lowest() {
  if constexpr (is_float<T>) {
    return convert<T>(__uint_as_float(0xff800000));
  } else {
    return T(-1) == highest<T>() ? T(0) : T(-1 - int64_t(highest<T>()));
  }
}

// The value that wins no minimum.
template <class T>
__device__ T largest() {
  if constexpr (is_float<T>) {
    return convert<T>(__uint_as_float(0x7f800000));
  } else {
    return highest<T>();
  }
}

// The cast into `out`. Into integers, ties round to even, values saturate and NaN becomes 0.
template <class To, class From>
__device__ To saturate(From value) {
  if constexpr (is_float<To> || same<To, From>) {
    return convert<To>(value);
  } else if constexpr (is_float<From> && sizeof(To) <= 2) {
    // These saturate too. They make a NaN 0 or the lowest int, and either will do without a sign.
    const auto wide = convert<Either<is_half<From>, float, From>>(value);
    const int whole = same<From, double> ? __double2int_rn(wide) : __float2int_rn(wide);
    if (lowest<To>() < 0 && wide != wide) return To(0);
    return To(min(max(whole, int(lowest<To>())), int(highest<To>())));
  } else if constexpr (is_float<From>) {
    const double whole = rint(convert<double>(value));
    if (whole != whole) return To(0);
    if (whole <= double(lowest<To>())) return lowest<To>();
    return whole >= double(highest<To>()) ? highest<To>() : To(whole);
  } else {
    if (!same<From, uint64_t> && int64_t(value) < 0) {
      return int64_t(value) < int64_t(lowest<To>()) ? lowest<To>() : To(value);
    }
    return uint64_t(value) > uint64_t(highest<To>()) ? highest<To>() : To(value);
  }
}

// N adjacent cells, aligned so that each 16 bytes of them move in one instruction.
template <class T, int N>
struct alignas(smaller(16, N * sizeof(T))) Vector {
  T cells[N];
  __device__ T& operator[](int i) { return cells[i]; }
  __device__ const T& operator[](int i) const { return cells[i]; }
};

template <int N, class T>
__device__ Vector<T, N> load_cells(const T* from) {
  constexpr int PIECE = smaller(N, 16 / sizeof(T));
  Vector<T, N> all;
#pragma unroll
  for (int first = 0; first < N; first += PIECE) {
    const auto piece = load_vector<Vector<T, PIECE>>(from + first);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) all[first + i] = piece[i];
  }
  return all;
}

// N cells if they are `real`, or else N times `absent`. They stay packed in words until after the
// choice, so that nothing waits for the load before their first use.
template <int N, class T>
__device__ Vector<T, N> load_cells_if(bool real, const T* from, T absent) {
  constexpr int BYTES = N * sizeof(T);
  using Word = Either<BYTES % 4 == 0, uint32_t, Either<BYTES == 2, uint16_t, uint8_t>>;
  using Words = Either<N == 1 || sizeof(T) >= 4, Vector<T, N>, Vector<Word, BYTES / sizeof(Word)>>;
  Vector<T, N> cells;
#pragma unroll
  for (int i = 0; i < N; ++i) cells[i] = absent;
  Words words = __builtin_bit_cast(Words, cells);
  if (real) words = load_vector<Words>(from);
  return __builtin_bit_cast(decltype(cells), words);
}

// Stores `cell(0)` to `cell(N - 1)`.
template <int N, class T, class Cell>
__device__ void store_cells(T* to, Cell cell) {
  constexpr int PIECE = smaller(N, 16 / sizeof(T));
#pragma unroll
  for (int first = 0; first < N; first += PIECE) {
    Vector<T, PIECE> piece;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) piece[i] = cell(first + i);
    store_vector(to + first, piece);
  }
}

// Whether the hardware can copy N cells to shared memory in the background.
template <int N, class T>
constexpr bool in_background = __CUDA_ARCH__ >= 800 && N * sizeof(T) >= 4;

// Starts copying N cells to shared memory or, unless `real`, zeros. `from` is valid either way.
// Where the hardware cannot do that in the background, it is done at once.
template <int N, class T>
__device__ void stage_cells(T* to, const T* from, bool real) {
#if __CUDA_ARCH__ >= 800
  if constexpr (in_background<N, T>) return copy_async<N * sizeof(T)>(to, from, real);
#endif
  store_vector(to, real ? load_cells<N>(from) : Vector<T, N>{});
}

// Closes a group of `stage_cells` calls.
__device__ inline void commit_stage() {
#if __CUDA_ARCH__ >= 800
  commit_async();
#endif
}

// Waits for all but this thread's PENDING newest groups.
template <int PENDING>
__device__ void await_stages() {
#if __CUDA_ARCH__ >= 800
  wait_async<PENDING>();
#endif
}
