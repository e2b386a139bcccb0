// What a kernel asks of the engine: the one header that both sides include.
#pragma once

#pragma GCC visibility push(default)
namespace simulator {

[[gnu::const]] unsigned thread_index();
[[gnu::const]] unsigned block_index();
[[gnu::const]] unsigned block_size();
[[gnu::const]] unsigned grid_size();
[[gnu::const]] void* shared_base();
unsigned shared_address(const void* pointer);

// Returns whether any thread's vote was true.
bool barrier(bool vote);

[[gnu::const]] float float16_to_float(unsigned short bits);
[[gnu::const]] unsigned short to_float16(double value);
[[gnu::const]] unsigned short to_bfloat16(float value);
[[gnu::const]] float to_tf32(float value);
[[gnu::const]] float round_toward_zero(double value);

void copy_async(void* shared, const void* global, int bytes, bool real);
void commit_async();
void wait_async(int pending);

enum class Format { float16, bfloat16, tf32 };

void load_matrices(unsigned* fragment, int count, const void* row, bool transpose);
void mma(Format format, float* sum, const unsigned* a, const unsigned* b);
void mma_float64(double* sum, const double* a, double b);

void fence_async_proxy();
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);
void wgmma(Format format, float* sum, unsigned long long a, unsigned long long b, bool add);
void wgmma_from_registers(Format format, float* sum, const unsigned* a, unsigned long long b);

// What the host needs to know of a kernel. engine.py has the same fields.
struct Entry {
  struct Parameter {
    int bytes;
    bool pointer, writable;
  };
  void (*run)(void* const* arguments);
  const char *image, *image_end;  // The library in memory, which holds the constant tables.
  int launch_bound;
  int parameter_count;
  Parameter parameters[32];
};

}  // namespace simulator
#pragma GCC visibility pop
