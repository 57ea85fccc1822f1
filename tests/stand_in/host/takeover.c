/* Another tool in the process registers its own buffer callbacks, by a pointer that it got before CUDA started. */
#include "host.h"

#include <sys/mman.h>

enum { BUFFER_BYTES = 1 << 20 };

static _Atomic size_t bytes_received;

/* Not from `malloc`, so that freeing it crashes. */
static void lend(uint8_t **memory, size_t *size, size_t *most_records) {
  *memory = mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *size = BUFFER_BYTES;
  *most_records = 0;
}

static void take_back(void *context, uint32_t stream, uint8_t *memory, size_t size, size_t used) {
  (void)context, (void)stream, (void)memory, (void)size;
  bytes_received += used;
}

static void take_over(int is_buffer_lent, int launches) {
  int (*register_callbacks)(void *, void *) =
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuptiActivityRegisterCallbacks");
  launch("before", 1);
  OK(cudaDeviceSynchronize());
  flush();
  if (is_buffer_lent) OK(stand_in_launch(stand_in_kernel("during", 300 * MILLISECOND)));
  OK(register_callbacks(lend, take_back));
  launch("after", launches);
  OK(cudaDeviceSynchronize());
  wait_for_test();
  REQUIRE(bytes_received || !cupti_otel());
}

SCENARIO(takeover) { take_over(0, 100); }

SCENARIO(takeover_with_our_buffer_lent) { take_over(1, 10000); }
