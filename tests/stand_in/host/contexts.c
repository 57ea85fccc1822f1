/* Programs that say which span they are in. */
#include "host.h"

#include <sched.h>

static pthread_barrier_t barrier;

static void serve_request(int number) {
  enter_span(number);
  pthread_barrier_wait(&barrier);
  for (int count = 0; count < number; count++) {
    launch("add", 1);
    sched_yield();
  }
  cupti_otel_clear_span();
  launch("add", 1);
  OK(cudaDeviceSynchronize());
}

SCENARIO(requests_on_threads) {
  pthread_barrier_init(&barrier, NULL, 64);
  on_threads(64, serve_request);
}

SCENARIO(sampled_and_not) {
  cupti_otel_context unsampled = span(2);
  launch("add", 1);
  enter_span(1);
  launch("add", 2);
  cupti_otel_set_span(unsampled.trace_id, unsampled.span_id, 0);
  launch("add", 4);
  OK(cudaDeviceSynchronize());
}

static void run_step(const char *name, const cupti_otel_member *members, size_t count) {
  const cupti_otel_api *api = cupti_otel();
  uint32_t step = api ? (api->thread_context()->step = api->start_step(name, strlen(name), members, count)) : 0;
  launch("add", 4);
  OK(cudaDeviceSynchronize());
  if (!api) return;
  api->thread_context()->step = 0;
  api->end_step(step);
}

SCENARIO(steps) {
  cupti_otel_member members[] = {{span(1), 1}, {span(2), 3}};
  run_step("prefill", members, 2);
  run_step("decode", members, 1);
  for (int index = 0; index < 2 && cupti_otel(); index++) cupti_otel()->end_request(&members[index].request);
}

static void backward(int starts) {
  if (cupti_otel()) cupti_otel()->backward(starts);
}

static const char *gradient_kernel;

static void compute_gradients(int number) {
  pthread_setname_np(pthread_self(), number == 1 ? "pt_autograd_0" : "loader");
  launch(number == 1 ? gradient_kernel : "unrelated", 1);
}

static void train(int number) {
  enter_span(number + 1);
  backward(1);
  gradient_kernel = "ambiguous";
  on_threads(1, compute_gradients);
  backward(0);
}

SCENARIO(backward) {
  enter_span(1);
  launch("forward", 1);
  backward(1);
  gradient_kernel = "gradient";
  on_threads(2, compute_gradients);
  on_threads(1, train);
  backward(0);
  gradient_kernel = "afterwards";
  on_threads(1, compute_gradients);
  OK(cudaDeviceSynchronize());
}

static void (*publish)(const void *record);

static void launch_under_thread_context(int number) {
  cupti_otel_context record = span(number);
  launch("add", 1);
  publish(&record);
  launch("add", number);
  record.valid = 0;
  launch("add", 1);
  publish(NULL);
  OK(cudaDeviceSynchronize());
}

/* From the library that VARIABLE_LIBRARY names, or else from the executable. */
SCENARIO(thread_context) {
  publish = dlsym(dlopen(getenv("VARIABLE_LIBRARY"), RTLD_NOW | RTLD_LOCAL), "publish_thread_context");
  REQUIRE(publish);
  on_threads(3, launch_under_thread_context);
}

SCENARIO(thread_context_loaded_late) {
  OK(cuInit(0));
  flush();
  REQUIRE(dlopen(getenv("VARIABLE_LIBRARY"), RTLD_NOW | RTLD_LOCAL));
  /* New libraries are looked at after each flush, so before the second one ends. */
  flush();
  flush();
  scenario_thread_context();
}
