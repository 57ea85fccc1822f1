/* Programs that notice what a guest does to their process. */
#include "host.h"

#include <errno.h>
#include <glob.h>
#include <signal.h>

#include "nvtx.h"

SCENARIO(closed_stderr) {
  int ends[2];
  OK(pipe(ends));
  OK(close(ends[0]));
  REQUIRE(dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
  launch("add", 3);
}

SCENARIO(errno_is_kept) {
  Nvtx nvtx = load_nvtx();
  cupti_otel();
  errno = EDOM;
  nvtx.push_a("range");
  launch("add", 3);
  nvtx.pop();
  cupti_otel_pause();
  cupti_otel_resume();
  flush();
  REQUIRE(errno == EDOM);
}

/* A mask of the standard signals from a `status` file of /proc. */
static unsigned signals_in(const char *path, const char *format) {
  char line[256];
  unsigned long long mask = 0;
  FILE *status = fopen(path, "r");
  if (!status) return ~0u;
  while (fgets(line, sizeof line, status) && sscanf(line, format, &mask) != 1) {}
  fclose(status);
  return mask & 0x7fffffff;
}

SCENARIO(signals_are_left_alone) {
  const unsigned unblockable = 1u << 31 | 1u << (SIGKILL - 1) | 1u << (SIGSTOP - 1);
  launch("add", 3);
  OK(cudaDeviceSynchronize());
  flush();
  glob_t threads;
  size_t listening = 0;
  OK(glob("/proc/self/task/*/status", 0, NULL, &threads));
  for (size_t index = 0; index < threads.gl_pathc; index++)
    listening += (signals_in(threads.gl_pathv[index], "SigBlk: %llx") | unblockable) != ~0u;
  REQUIRE(threads.gl_pathc > 1 || !cupti_otel());
  printf("threads that take signals: %zu\n", listening);
  const char *self = "/proc/self/status";
  printf("blocked %x, ignored %x, caught %x\n", signals_in(self, "SigBlk: %llx"), signals_in(self, "SigIgn: %llx"),
         signals_in(self, "SigCgt: %llx"));
}

static pthread_barrier_t barrier;

static void launch_together(int number) {
  pthread_barrier_wait(&barrier);
  launch("add", 10);
  pthread_barrier_wait(&barrier);
  /* From 13.0 each thread holds a buffer of 256 KiB, which is 64 MiB in all. */
  if (number == 1) REQUIRE(heap_bytes() < 96 << 20);
  OK(cudaDeviceSynchronize());
}

SCENARIO(many_threads) {
  pthread_barrier_init(&barrier, NULL, 256);
  on_threads(256, launch_together);
}

SCENARIO(many_launches) {
  launch("add", 5000);
  OK(cudaDeviceSynchronize());
}

SCENARIO(until_tracing_stops) {
  launch("add", 3);
  while (stand_in_has_subscriber()) usleep(10000);
}

SCENARIO(fatal_error) {
  launch("before", 1);
  OK(cudaDeviceSynchronize());
  flush();
  stand_in_report_fatal_error();
  launch("after", 1);
}
