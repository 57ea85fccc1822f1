/* Calls the functions of `driver.c` from coroutines, whose stacks can end just above a call's arguments. */
#include <assert.h>
#include <errno.h>
#include <stddef.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "driver.h"

enum { STACK_BYTES = 1 << 18, PAGE_BYTES = 4096, STACK_ALIGNMENT = 16 };

static void run_on(char *stack, size_t bytes, void (*function)(void)) {
  ucontext_t caller, coroutine;
  assert(!getcontext(&coroutine));
  coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = bytes};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, function, 0);
  errno = ENOTTY;
  assert(!swapcontext(&caller, &coroutine) && errno == ENOTTY);
}

static void launch(void) { assert(cuLaunchKernel(ALL_WORDS) == LAUNCHED); }

int main(void) {
  /* The upper half stands for the guard page of the next coroutine's stack. */
  char *stack = mmap(NULL, 2 * STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(!mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE));
  /* The calls start against that page, and move down until the arguments have lain across a boundary in every way. */
  for (size_t unused = 0; unused < PAGE_BYTES; unused += STACK_ALIGNMENT) {
    run_on(stack, STACK_BYTES - unused, (void (*)(void))cuProfilerStart);
    run_on(stack, STACK_BYTES - unused, launch);
  }
  assert(starts == PAGE_BYTES / STACK_ALIGNMENT);
  return 0;
}
