/* Starts the injected library as the driver would, in a process where no driver can be loaded. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  const char *path = getenv("CUDA_INJECTION64_PATH");
  if (path && !((int (*)(void))dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))()) return 1;
  return puts("done") < 0;
}
