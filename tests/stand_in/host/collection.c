/* Programs that start, pause and resume collection. */
#include "host.h"

#include "nvtx.h"

SCENARIO(profiler_calls) {
  launch("before", 1);
  OK(cudaProfilerStart());
  launch("during", 2);
  OK(cudaProfilerStop());
  launch("after", 3);
  OK(cudaDeviceSynchronize());
}

SCENARIO(five_epochs) {
  Nvtx nvtx = load_nvtx();
  for (int epoch = 1; epoch <= 5; epoch++) {
    nvtx.push_a("epoch");
    nvtx.push_a("batch");
    launch("add", epoch);
    nvtx.pop();
    nvtx.pop();
  }
  OK(cudaDeviceSynchronize());
}

SCENARIO(early_and_late) {
  launch("early", 1);
  while (cupti_otel() && !stand_in_times_kernels_were_enabled()) usleep(10000);
  flush();
  launch("late", 1);
  OK(cudaDeviceSynchronize());
}

SCENARIO(pause_and_resume) {
  Graph *graph = capture_graph();
  launch("before", 1);
  cupti_otel_pause();
  launch("paused", 1);
  OK(cudaGraphLaunch(graph, NULL));
  cupti_otel_resume();
  launch("after", 1);
  OK(cudaGraphLaunch(graph, NULL));
  OK(cudaDeviceSynchronize());
}

/* CUPTI 12 cannot switch the records off beside the long kernel, so they keep coming. */
SCENARIO(long_pause_beside_a_long_kernel) {
  Stream *stream;
  Kernel *paused = stand_in_kernel("paused", MICROSECOND);
  OK(cudaStreamCreate(&stream));
  OK(cudaLaunchKernel(stand_in_kernel("long", 500 * MILLISECOND), (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
  cupti_otel_pause();
  OK(cudaDeviceSynchronize());
  for (int count = 1; count <= 80000; count++) {
    OK(stand_in_launch(paused));
    if (count % 100 == 0) usleep(1000);
    if (count % 20000 == 0) flush();
  }
  OK(cudaDeviceSynchronize());
}

SCENARIO(paused_before_cuda) {
  cupti_otel_pause();
  launch("paused", 1);
  cupti_otel_resume();
  launch("after", 1);
  OK(cudaDeviceSynchronize());
}

static pthread_barrier_t barrier;

static void resume_and_launch(int number) {
  (void)number;
  pthread_barrier_wait(&barrier);
  cupti_otel_resume();
  launch("after", 1);
}

SCENARIO(race_to_resume) {
  launch("before", 1);
  pthread_barrier_init(&barrier, NULL, 32);
  on_threads(32, resume_and_launch);
  OK(cudaDeviceSynchronize());
  REQUIRE(stand_in_times_kernels_were_enabled() == (cupti_otel() ? 1 : 0));
}
