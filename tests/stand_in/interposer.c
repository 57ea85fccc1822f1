/* Another library that stands in front of the driver, as one that limits a container's share of a GPU does. */
#include <dlfcn.h>

#include "stand_in.h"

int cuLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments,
                   void **extra) {
  static __typeof__(&cuLaunchKernel) next;
  if (!next) next = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
  return next(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra);
}
