#include "host.h"

#include <malloc.h>

void fail(const char *condition, const char *file, int line) {
  fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  _exit(99);
}

void launch(const char *name, int times) {
  Kernel *kernel = stand_in_kernel(name, 10 * MICROSECOND);
  while (times--) OK(stand_in_launch(kernel));
}

typedef struct {
  pthread_t thread;
  void (*work)(int);
  int number;
} Job;

static void *do_job(void *job) {
  ((Job *)job)->work(((Job *)job)->number);
  return NULL;
}

void on_threads(int count, void (*work)(int)) {
  Job jobs[count];
  for (int index = 0; index < count; index++) {
    jobs[index] = (Job){.work = work, .number = index + 1};
    OK(pthread_create(&jobs[index].thread, NULL, do_job, &jobs[index]));
  }
  for (int index = 0; index < count; index++) OK(pthread_join(jobs[index].thread, NULL));
}

size_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

void wait_for_test(void) {
  while (getchar() != EOF) {}
}

void flush(void) {
  if (cupti_otel()) REQUIRE(cupti_otel()->flush(40000));
}

cupti_otel_context span(int number) {
  cupti_otel_context context = {.valid = 1, .flags = 1};
  memset(context.trace_id, number, sizeof context.trace_id);
  memset(context.span_id, number, sizeof context.span_id);
  return context;
}

void enter_span(int number) {
  cupti_otel_context context = span(number);
  cupti_otel_set_span(context.trace_id, context.span_id, context.flags);
}

int main(int count, char **arguments) {
  char name[128];
  REQUIRE(count == 2);
  snprintf(name, sizeof name, "scenario_%s", arguments[1]);
  void (*scenario)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, name);
  REQUIRE(scenario);
  setvbuf(stdout, NULL, _IOLBF, 0);
  scenario();
  puts("done");
  return 0;
}
