/* A library with kernels of its own, which a program opens and closes. */
#include <unistd.h>

#include "../stand_in.h"

int cuModuleUnload(void);

void work(void) { stand_in_launch(stand_in_kernel("plugin", 1000)); }

__attribute__((destructor)) static void unload_modules(void) {
  cuModuleUnload();
  usleep(1000);
  cuModuleUnload();
}
