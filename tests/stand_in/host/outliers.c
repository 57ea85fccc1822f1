/* A server with one slow request of each cause. Each of those has a span of its own, whose number is below. */
#include "host.h"

#include "../nvml/steer.h"

enum { USUAL = 1, SLOW_KERNEL, SLOW_KERNEL_AGAIN, HUGE_INPUT, COMPILE, QUEUED, NEIGHBOUR, COLLECTION, HOST_CODE, COMPILE_LIBRARY, HOST_CODE_BEFORE_CUBLAS };
enum { ROUNDS = 30, PLANTED_MICROSECONDS = 600000 };

static Kernel *gemm, *filter, *reindex;

static void launch_long(Kernel *kernel, unsigned blocks) {
  stand_in_set_duration(kernel, PLANTED_MICROSECONDS * MICROSECOND);
  OK(cudaLaunchKernel(kernel, (dim3){blocks, 1, 1}, (dim3){1, 1, 1}, NULL, 0, NULL));
  stand_in_set_duration(kernel, 10 * MICROSECOND);
}

static void reindex_in_the_background(int number) {
  (void)number;
  launch_long(reindex, 1);
}

static void collect_garbage(int starts) {
  if (cupti_otel()) cupti_otel()->garbage_collection(starts, 2);
}

static void plant(int kind) {
  void *module;
  switch (kind) {
    case SLOW_KERNEL: case SLOW_KERNEL_AGAIN: return launch_long(filter, 1);
    case HUGE_INPUT: return launch_long(gemm, 100000);
    case QUEUED: return on_threads(1, reindex_in_the_background);
    case COMPILE: return usleep(PLANTED_MICROSECONDS), OK(cuModuleLoadData(&module, "code"));
    case COLLECTION: return collect_garbage(1), usleep(PLANTED_MICROSECONDS), collect_garbage(0);
    /* The runtime happens to load a fat binary, which does not make the time before it a compile. */
    case HOST_CODE: return usleep(PLANTED_MICROSECONDS), OK(cuLibraryLoadData(&module, "\xb1" "CbF"));
    case COMPILE_LIBRARY: return usleep(PLANTED_MICROSECONDS), OK(cuLibraryLoadData(&module, "\177ELF"));
    case HOST_CODE_BEFORE_CUBLAS: return plant(COMPILE_LIBRARY), OK(stand_in_launch(stand_in_kernel("nvjet_tst", MICROSECOND)));
    default: OK(stand_in_launch(filter));
  }
}

static void serve(int kind) {
  static uint64_t served;
  cupti_otel_context context = span(kind);
  if (kind == USUAL) ++served, memcpy(context.span_id, &served, sizeof served);
  cupti_otel_set_span(context.trace_id, context.span_id, kind != USUAL);
  for (int round = 0; round < ROUNDS; round++) {
    if (round == ROUNDS / 2) plant(kind);
    OK(stand_in_launch(gemm) || cudaStreamSynchronize(NULL));
  }
  cupti_otel_clear_span();
}

SCENARIO(slow_requests) {
  gemm = stand_in_kernel("gemm", 10 * MICROSECOND), filter = stand_in_kernel("filter", 10 * MICROSECOND);
  reindex = stand_in_kernel("reindex", 10 * MICROSECOND);
  OK(stand_in_launch(gemm) || stand_in_launch(filter) || stand_in_launch(reindex));
  /* This spends the starting credit, so that most of what follows has no records. */
  scenario_launch_storm();
  nvml_set_use(1, 0);
  for (int kind = SLOW_KERNEL; kind <= HOST_CODE_BEFORE_CUBLAS; kind++) {
    for (int count = 0; count < 40; count++) serve(USUAL);
    if (kind == NEIGHBOUR) nvml_set_use(1, 100), stand_in_share_gpu(PLANTED_MICROSECONDS * MICROSECOND / ROUNDS);
    serve(kind);
    stand_in_share_gpu(0);
    /* NVML must have reported on the request before the flush has it judged. */
    if (kind == NEIGHBOUR) usleep(1000000), nvml_set_use(1, 0);
    if (kind == SLOW_KERNEL || kind == NEIGHBOUR) flush();
  }
}
