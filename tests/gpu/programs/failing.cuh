// How a stress test's program fails.
#pragma once
#include <cuda_runtime.h>
#include <execinfo.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#define CHECK(call) \
  if (cudaError_t error = call) fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(error)), _Exit(1)

// A rare crash must say whose it is: ours, CUPTI's or the driver's.
inline void print_stack_at_a_crash() {
  static void *frames[64];
  // The first backtrace loads the unwinder, which a signal handler must not do.
  backtrace(frames, 1);
  struct sigaction action = {};
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int number) { backtrace_symbols_fd(frames, backtrace(frames, 64), STDERR_FILENO), raise(number); };
  for (int number : {SIGSEGV, SIGBUS, SIGABRT}) sigaction(number, &action, nullptr);
}
