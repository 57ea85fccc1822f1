/* A profiler inside the program, which uses CUPTI as torch.profiler and JAX's do. */
#include "host.h"

enum { DRIVER_DOMAIN = 1, RUNTIME_DOMAIN = 2, MEMCPY = 1, MEMSET = 2, KERNEL = 10, FORCED = 1 };

int cuptiSubscribe(void **handle, void *callback, void *user);
int cuptiUnsubscribe(void *handle);
int cuptiEnableDomain(uint32_t on, void *handle, uint32_t domain);
int cuptiActivityRegisterCallbacks(void *lend, void *take_back);
int cuptiActivityRegisterTimestampCallback(void (*clock)(void));
int cuptiActivityEnable(uint32_t kind);
int cuptiActivityDisable(uint32_t kind);
int cuptiActivityFlushAll(uint32_t flags);
int cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, uint8_t **record);

/* One function is bound when the program loads, one by dlsym, and the others at their first call. */
static int (*const volatile enable)(uint32_t) = cuptiActivityEnable;
static _Atomic int callbacks, records;

static void on_callback(void *counter, uint32_t domain, uint32_t id, const void *data) {
  REQUIRE(domain == RUNTIME_DOMAIN && id && data);
  ++*(_Atomic int *)counter;
}

static void lend(uint8_t **memory, size_t *size, size_t *most_records) {
  *size = 1 << 16, *most_records = 0;
  *memory = memset(malloc(*size), 0xaa, *size);
}

static void take_back(void *context, uint32_t stream, uint8_t *memory, size_t size, size_t used) {
  (void)context, (void)stream, (void)size;
  for (uint8_t *record = NULL; !cuptiActivityGetNextRecord(memory, used, &record);) records++;
  free(memory);
}

static void profile(int subscribes) {
  int (*disable)(uint32_t) = dlsym(RTLD_DEFAULT, "cuptiActivityDisable");
  const uint32_t kinds[] = {KERNEL, MEMCPY, MEMSET};
  void *handle;
  int device;
  if (subscribes) OK(cuptiSubscribe(&handle, on_callback, &callbacks) || cuptiEnableDomain(1, handle, RUNTIME_DOMAIN));
  OK(cuptiActivityRegisterTimestampCallback(stand_in_replace_clock));
  OK(cuptiActivityRegisterCallbacks(lend, take_back));
  for (int index = 0; index < 3; index++) OK(enable(kinds[index]));
  launch("profiled", 1000);
  OK(cudaGetDevice(&device) || cudaDeviceSynchronize());
  for (int index = 0; index < 3; index++) OK(disable(kinds[index]));
  OK(cuptiActivityFlushAll(FORCED));
  if (subscribes) OK(cuptiEnableDomain(0, handle, RUNTIME_DOMAIN) || cuptiUnsubscribe(handle));
  printf("%d callbacks, %d records\n", callbacks, records);
}

static void work_in_span(int number) {
  enter_span(number);
  launch("ours", 10 * number);
  OK(cudaDeviceSynchronize());
}

SCENARIO(profiled_between_bursts) {
  step_until_detached();
  profile(1);
  work_in_span(1);
}

SCENARIO(profiled_twice) {
  work_in_span(1);
  profile(1);
  work_in_span(2);
  profile(1);
  work_in_span(3);
}

static void count_callback(void) { callbacks++; }

/* Memory is freed and allocated while the profiler has the records, and a kernel is launched for the first time. */
SCENARIO(allocations_and_a_new_kernel_under_a_profiler) {
  void *before, *during;
  OK(cudaMalloc(&before, 1000));
  scenario_launch_storm();
  Kernel *rare = stand_in_kernel("rare", MILLISECOND);
  OK(cuptiActivityRegisterCallbacks(lend, take_back) || enable(MEMCPY) || enable(MEMSET) || enable(KERNEL));
  OK(cudaFree(before) || cudaMalloc(&during, 300) || stand_in_launch(rare) || cudaDeviceSynchronize());
  OK(cuptiActivityDisable(KERNEL) || cuptiActivityDisable(MEMCPY) || cuptiActivityDisable(MEMSET));
  OK(cuptiActivityFlushAll(FORCED));
  flush();
  for (int count = 0; count < 3; count++) {
    scenario_launch_storm();
    OK(stand_in_launch(rare) || cudaDeviceSynchronize());
  }
}

static void *v2_handle;

static void take_back_v2(uint8_t *memory, size_t size, size_t used, void *info) {
  int (*next)(void *, uint8_t *, size_t, uint8_t **) = dlsym(RTLD_DEFAULT, "cuptiActivityGetNextRecord_v2");
  REQUIRE(size && info);
  for (uint8_t *record = NULL; !next(v2_handle, memory, used, &record);) records++;
  free(memory);
}

/* JAX's profiler uses these calls where CUPTI has them. */
SCENARIO(profiled_with_v2_calls) {
  const uint32_t kinds[] = {MEMCPY, MEMSET, KERNEL};
  work_in_span(1);
  int (*register_buffers)(void *, void *, void *) = dlsym(RTLD_DEFAULT, "cuptiActivityRegisterCallbacks_v2");
  int (*enable_v2)(void *, uint32_t, void *) = dlsym(RTLD_DEFAULT, "cuptiActivityEnable_v2");
  int (*disable_v2)(void *, uint32_t, void *) = dlsym(RTLD_DEFAULT, "cuptiActivityDisable_v2");
  OK(cuptiSubscribe(&v2_handle, count_callback, NULL) || register_buffers(v2_handle, lend, take_back_v2));
  for (int index = 0; index < 3; index++) OK(enable_v2(v2_handle, kinds[index], NULL));
  launch("profiled", 50);
  OK(cudaDeviceSynchronize());
  for (int index = 0; index < 3; index++) OK(disable_v2(v2_handle, kinds[2 - index], NULL));
  OK(cuptiActivityFlushAll(FORCED) || cuptiUnsubscribe(v2_handle));
  printf("%d records\n", records);
  work_in_span(2);
}

SCENARIO(profiled_through_a_second_copy) {
  void *handle;
  work_in_span(1);
  void *copy = dlopen(getenv("SECOND_CUPTI"), RTLD_NOW | RTLD_LOCAL);
  if (cupti_otel()) cupti_otel()->share_cupti();
  int (*subscribe)(void **, void *, void *) = dlsym(copy, "cuptiSubscribe");
  OK(subscribe(&handle, count_callback, NULL) || cuptiEnableDomain(1, handle, DRIVER_DOMAIN));
  launch("profiled", 50);
  OK(cuptiUnsubscribe(handle));
  printf("%d callbacks\n", callbacks);
  work_in_span(2);
}

SCENARIO(driver_calls_watched_after_a_storm) {
  void *handle;
  scenario_launch_storm();
  Kernel *kernel = stand_in_kernel("plain", MICROSECOND);
  /* After these, the next launch is expected to be only counted too. */
  for (int count = 0; count < 3; count++) OK(stand_in_launch(kernel));
  OK(cuptiSubscribe(&handle, count_callback, NULL) || cuptiEnableDomain(1, handle, DRIVER_DOMAIN));
  for (int count = 0; count < 2000; count++) OK(stand_in_launch(kernel));
  OK(cuptiUnsubscribe(handle));
  printf("%d callbacks\n", callbacks);
}

static void unsubscribe(void **handle) {
  callbacks++;
  OK(cuptiUnsubscribe(*handle));
}

/* The next subscriber hears of no call that it did not ask for, though what the first enabled stays on. */
SCENARIO(unsubscribed_during_a_launch) {
  void *handle;
  launch("ours", 1);
  OK(cuptiSubscribe(&handle, unsubscribe, &handle) || cuptiEnableDomain(1, handle, RUNTIME_DOMAIN));
  launch("ours", 2);
  OK(cuptiSubscribe(&handle, count_callback, NULL));
  launch("ours", 2);
  OK(cuptiEnableDomain(0, handle, RUNTIME_DOMAIN));
  REQUIRE(!cupti_otel() || stand_in_has_runtime_launch_callback());
  printf("%d callbacks\n", callbacks);
}

SCENARIO(profiled_on_a_busy_gpu) {
  work_in_span(1);
  OK(stand_in_launch(stand_in_kernel("long", 2500ull * MILLISECOND)));
  profile(1);
}

/* Returns the stream, which is still being captured. */
static Stream *profile_in_a_capture(uint32_t kind) {
  Stream *stream;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, 0));
  OK(cuptiActivityRegisterCallbacks(lend, take_back) || enable(kind));
  return stream;
}

/* Sampling cannot be switched off before this thread ends its capture. The wait for queued work would last 10 s. */
SCENARIO(profiler_started_in_a_capture) {
  Graph *graph;
  work_in_span(1);
  time_t began = time(NULL);
  Stream *stream = profile_in_a_capture(MEMCPY);
  REQUIRE(time(NULL) - began < 10);
  OK(cudaStreamEndCapture(stream, &graph) || cuptiActivityDisable(MEMCPY));
  flush();
  work_in_span(2);
}

static void copy_bytes(int times) {
  char *memory, byte = 0;
  OK(cudaMalloc((void **)&memory, 1));
  while (times--) OK(cudaMemcpyAsync(memory, &byte, 1, HOST_TO_DEVICE, NULL));
}

/* The capture keeps our records on. Then the GPU is too busy for PC sampling to go off, which keeps them as they are. */
static void profile_from_a_capture(uint32_t kind, uint32_t tidied, uint64_t busy) {
  Graph *graph;
  work_in_span(1);
  Kernel *slow = stand_in_kernel("long", stand_in_has_subscriber() ? busy : 1);
  /* The stand-in allows no launch with kernel records alone. */
  if (kind == KERNEL) OK(stand_in_launch(slow));
  Stream *stream = profile_in_a_capture(kind);
  if (kind != KERNEL) OK(stand_in_launch(slow));
  OK(cudaStreamEndCapture(stream, &graph) || cuptiActivityDisable(kind) || cuptiActivityDisable(tidied));
  launch("between", 5);
  OK(cuptiActivityFlushAll(FORCED));
  flush();
  copy_bytes(100);
  OK(cudaDeviceSynchronize());
  flush();
  work_in_span(2);
}

SCENARIO(copies_profiled_from_a_capture) { profile_from_a_capture(MEMCPY, MEMSET, 8000ull * MILLISECOND); }

SCENARIO(copies_profiled_and_kernels_tidied) { profile_from_a_capture(MEMCPY, KERNEL, 8000ull * MILLISECOND); }

SCENARIO(kernels_profiled_from_a_capture) { profile_from_a_capture(KERNEL, KERNEL, 12000ull * MILLISECOND); }

SCENARIO(profiled_from_the_start) { profile(1); }

SCENARIO(recorded_from_the_start) { profile(0); }

SCENARIO(profiled_during_a_stuck_flush) {
  work_in_span(1);
  int (*disable)(uint32_t) = dlsym(RTLD_DEFAULT, "cuptiActivityDisable");
  flush();
  stand_in_hang("cuptiActivityFlushAll");
  while (cupti_otel() && !stand_in_has_hung()) usleep(1000);
  OK(cuptiActivityRegisterCallbacks(lend, take_back) || enable(KERNEL) || disable(KERNEL));
  stand_in_hang(NULL);
  flush();
  work_in_span(2);
}
