/* Another library that stands in front of the driver, as one that limits a container's share of a GPU does. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <string.h>

#include "stand_in.h"

static __typeof__(&cuLaunchKernel) next;

int cuLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments,
                   void **extra) {
  if (!next) next = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
  return next(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra);
}

/* A test would prove nothing unless the launches came here, and went on to a hook. */
__attribute__((destructor)) static void check_the_way(void) {
  Dl_info found;
  assert(next && dladdr(next, &found) && strstr(found.dli_fname, "libcupti_otel_hooks"));
}
