/* Counts a launching thread's allocations and futex calls, by standing in front of libc's functions. */
#include "host.h"

#include <stdarg.h>
#include <sys/syscall.h>

#include "nvtx.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static _Thread_local long allocations, futex_calls;

void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }

void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }

void *realloc(void *memory, size_t bytes) { return allocations++, __libc_realloc(memory, bytes); }

int posix_memalign(void **memory, size_t alignment, size_t bytes) {
  allocations++;
  return !(*memory = __libc_memalign(alignment, bytes));
}

static long (*real_syscall)(long, ...);

__attribute__((constructor)) static void find_syscall(void) { real_syscall = dlsym(RTLD_NEXT, "syscall"); }

/* Rust's locks wait through this. The stand-in's do not. */
long syscall(long number, ...) {
  long words[6];
  va_list arguments;
  va_start(arguments, number);
  for (int index = 0; index < 6; index++) words[index] = va_arg(arguments, long);
  va_end(arguments);
  futex_calls += number == SYS_futex;
  return real_syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

SCENARIO(steady_state) {
  Nvtx nvtx = load_nvtx();
  Kernel *kernel = stand_in_kernel("add", 1);
  Graph *graph = capture_graph();
  for (int round = 0; round < 8; round++) {
    allocations = futex_calls = 0;
    for (int count = 0; count < 400; count++) {
      enter_span(round + 1);
      nvtx.push_a("range");
      OK(stand_in_launch(kernel));
      OK(cudaGraphLaunch(graph, NULL));
      nvtx.pop();
    }
    OK(cudaDeviceSynchronize());
    /* A name's first use allocates, and a flush waits, which shows that both are counted. */
    if (round > 0) printf("%ld allocations, %ld futex calls\n", allocations, futex_calls);
    flush();
    REQUIRE(round > 0 || !cupti_otel() || (allocations > 0 && futex_calls > 0));
  }
}
