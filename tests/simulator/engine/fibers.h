// Stacks for a block's threads, and the switch from one to another.
#pragma once
#include <sys/mman.h>
#include <ucontext.h>

#include "faults.h"

namespace simulator {

constexpr std::size_t STACK_BYTES = 512 << 10;
constexpr std::size_t STACK_GUARD_BYTES = 64 << 10;

// The lowest address of a new stack, above pages that fault.
inline Address allocate_stack() {
  void* pages = mmap(nullptr, STACK_GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("crash", 0, "the host has no memory for a thread's stack");
  mprotect(pages, STACK_GUARD_BYTES, PROT_NONE);
  return address_of(pages) + STACK_GUARD_BYTES;
}

#if defined(__x86_64__) && !defined(SIMULATOR_PORTABLE_FIBERS)

// A suspended fiber keeps its callee-saved registers on its stack. `swapcontext` would also make a
// system call, which costs more than most threads do between two switches.
struct Fiber {
  void** top;
};

extern "C" void switch_fiber(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
  .type switch_fiber, @function
switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

inline void prepare_fiber(Fiber& fiber, Address stack, std::size_t bytes, void (*body)()) {
  // Six registers, the address to resume at, and a slot that aligns the stack as a call would.
  fiber.top = reinterpret_cast<void**>(stack + bytes) - 8;
  fiber.top[6] = reinterpret_cast<void*>(body);
}

#else

using Fiber = ucontext_t;

inline void switch_fiber(Fiber* from, Fiber* to) { swapcontext(from, to); }

inline void prepare_fiber(Fiber& fiber, Address stack, std::size_t bytes, void (*body)()) {
  getcontext(&fiber);
  fiber.uc_stack = {.ss_sp = reinterpret_cast<void*>(stack), .ss_flags = 0, .ss_size = bytes};
  fiber.uc_link = nullptr;
  makecontext(&fiber, body, 0);
}

#endif

}  // namespace simulator
