/* A driver that only checks how it was called. */
#include <execinfo.h>
#include <stdint.h>
#include <string.h>

#include "driver.h"

int cuLaunchKernel(W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k, W l, W m, W n, W o, W p) {
  const W words[] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p};
  for (W place = 0; place < 16; place++)
    if (words[place] != WORD(place)) return 1;
  return LAUNCHED;
}

int cuIpcOpenMemHandle_v2(char *copy, IpcHandle handle, unsigned flags) {
  memcpy(copy, &handle, sizeof handle);
  return flags;
}

int cuCtxSynchronize(void *return_address) {
  void *frames[16];
  for (int count = backtrace(frames, 16); count--;)
    if (frames[count] == return_address) return 0;
  return 1;
}

int starts;

int cuProfilerStart(void) {
  starts++;
  return 0;
}
