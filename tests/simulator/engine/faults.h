// Abandoning a launch: for a check that fails, for a signal, and for a block that never ends.
#pragma once
#include <setjmp.h>
#include <signal.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>

#include "launch.h"

namespace simulator {

inline sigjmp_buf escape;

[[noreturn, gnu::cold, gnu::format(printf, 3, 4)]]
inline void fail(const char* kind, Address site, const char* format, ...) {
  launch.fault = {kind, site, current_block, current_thread, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(launch.fault.detail, sizeof launch.fault.detail, format, values);
  va_end(values);
  siglongjmp(escape, 1);
}

// While it lives, this host thread's signals become faults instead of ending the process.
class SignalGuard {
 public:
  SignalGuard() {
    owner = gettid();
    block_at_last_tick = 0;
    const stack_t stack = {.ss_sp = handler_stack, .ss_flags = 0, .ss_size = sizeof handler_stack};
    sigaltstack(&stack, &previous_stack);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : SIGNALS) sigaction(signal, &action, &previous[signal]);
    start_watchdog();
  }

  ~SignalGuard() {
    if (has_watchdog) timer_delete(watchdog);
    for (int signal : SIGNALS) sigaction(signal, &previous[signal], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  void start_watchdog() {
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = owner;
    has_watchdog = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &watchdog) == 0;
    const time_t seconds = launch.patience;
    const timespec period = {seconds, static_cast<long>((launch.patience - seconds) * 1e9)};
    const itimerspec ticks = {period, period};
    if (has_watchdog) timer_settime(watchdog, 0, &ticks, nullptr);
  }

  // One past the start of the interrupted instruction, as a return address would be.
  static Address interrupted_site([[maybe_unused]] const ucontext_t& context) {
#if defined(__x86_64__)
    return context.uc_mcontext.gregs[REG_RIP] + 1;
#elif defined(__aarch64__)
    return context.uc_mcontext.pc + 1;
#else
    return 0;
#endif
  }

  static void handle(int signal, siginfo_t*, void* context) {
    if (gettid() != owner) {  // Another thread's crash repeats under the handler that it expects.
      sigaction(signal, &previous[signal], nullptr);
      return;
    }
    const Address site = interrupted_site(*static_cast<ucontext_t*>(context));
    switch (signal) {
      case SIGVTALRM:
        if (current_block == block_at_last_tick) {
          fail("hang", site, "the block has run for %g seconds", launch.patience);
        }
        block_at_last_tick = current_block;
        return;
      case SIGILL:
      case SIGTRAP:  // How -fsanitize=bounds reports.
        fail("out of bounds", site, "an index is outside its array");
      case SIGFPE:
        fail("crash", site, "an integer is divided by zero");
      default:
        fail("crash", site, "signal %d, as from an overflowing stack", signal);
    }
  }

  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
  static inline struct sigaction previous[NSIG];
  static inline char handler_stack[1 << 17];
  static inline pid_t owner;
  static inline unsigned block_at_last_tick;
  stack_t previous_stack;
  timer_t watchdog;
  bool has_watchdog;
};

}  // namespace simulator
