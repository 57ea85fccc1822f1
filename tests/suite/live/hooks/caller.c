/* Calls functions of `driver.c` both as they are linked and as `dlsym` gives them. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <string.h>

#include "driver.h"

static void *hook(void *function) {
  Dl_info found;
  assert(dladdr(function, &found) && strstr(found.dli_fname, "libcupti_otel_hooks"));
  return function;
}

static void check(__typeof__(&cuLaunchKernel) launch, __typeof__(&cuIpcOpenMemHandle_v2) open_handle,
                  __typeof__(&cuCtxSynchronize) unwind) {
  assert(launch(ALL_WORDS) == LAUNCHED);
  IpcHandle handle;
  char copy[sizeof handle];
  for (unsigned index = 0; index < sizeof handle; index++) handle.bytes[index] = index;
  assert(open_handle(copy, handle, 5) == 5 && !memcmp(copy, &handle, sizeof handle));
  assert(unwind(__builtin_return_address(0)) == 0);
}

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  check(hook(cuLaunchKernel), hook(cuIpcOpenMemHandle_v2), hook(cuCtxSynchronize));
  check(hook(dlsym(driver, "cuLaunchKernel")), hook(dlsym(driver, "cuIpcOpenMemHandle_v2")),
        hook(dlsym(driver, "cuCtxSynchronize")));
  return 0;
}
