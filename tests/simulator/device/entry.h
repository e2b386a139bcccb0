// Follows a kernel's source, and describes its function SIMULATOR_KERNEL to the host.
#pragma once
#include "instructions.h"

// The linker marks where this library starts and where its code and constants end.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace simulator {

template <class T>
constexpr Entry::Parameter parameter = {sizeof(T), false, false};
template <class T>
constexpr Entry::Parameter parameter<T*> = {sizeof(T*), true, true};
template <class T>
constexpr Entry::Parameter parameter<const T*> = {sizeof(T*), true, false};

template <class... T>
struct Call {
  template <int... I>
  [[gnu::no_sanitize_thread]] static void run(void* const* arguments) {
    SIMULATOR_KERNEL(*static_cast<T*>(arguments[I])...);
  }
};

template <class... T>
constexpr Entry describe(void (*)(T...)) {
  constexpr int COUNT = sizeof...(T);
  constexpr auto run = Call<T...>::template run<__integer_pack(COUNT)...>;
  return {run, __ehdr_start, _end, SIMULATOR_LAUNCH_BOUND, COUNT, {parameter<T>...}};
}

extern "C" [[gnu::visibility("default")]] constexpr Entry simulator_entry =
    describe(SIMULATOR_KERNEL);

}  // namespace simulator
