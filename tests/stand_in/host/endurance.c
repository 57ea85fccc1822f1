/* Programs that go on for long. */
#include "host.h"

#include <poll.h>

static Kernel *kernel;

static void launch_once(int number) {
  (void)number;
  OK(stand_in_launch(kernel));
}

static size_t heap_after_threads(int count) {
  for (int started = 1; started <= count; started++) {
    on_threads(1, launch_once);
    if (started % 250 == 0) OK(cudaDeviceSynchronize()), flush();
  }
  return heap_bytes();
}

/* From 13.0 each thread takes a buffer, of which up to 32 MiB are kept as spares. */
SCENARIO(short_lived_threads) {
  const size_t spares = strstr(getenv("LD_LIBRARY_PATH"), "V12") ? 0 : 32 << 20;
  kernel = stand_in_kernel("add", MICROSECOND);
  size_t early = heap_after_threads(2000), late = heap_after_threads(8000);
  if (late > early + spares + (6 << 20)) fprintf(stderr, "the heap grew from %zu to %zu bytes\n", early, late);
}

/* Up to 5,000 launches a second until the test closes our stdin. The file `launches` grows by a byte for each 50. */
SCENARIO(steady_launches) {
  struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  FILE *progress = fopen(cupti_otel() ? "launches" : "/dev/null", "w");
  kernel = stand_in_kernel("add", MICROSECOND);
  do {
    for (int count = 0; count < 50; count++) launch_once(count);
    OK(cudaDeviceSynchronize());
    fputc('.', progress);
    fflush(progress);
  } while (!poll(&input, 1, 10));
}

static void storm(void) {
  for (int lap = 0; lap < 14; lap++) launch("add", 20000), OK(cudaDeviceSynchronize()), flush();
}

static void make_graph(int number) {
  (void)number;
  capture_graph();
}

SCENARIO(storm_after_another_threads_graph) {
  on_threads(1, make_graph);
  storm();
}

SCENARIO(storm_after_a_graph) {
  capture_graph();
  storm();
}
