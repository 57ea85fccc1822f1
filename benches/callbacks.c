/* Times a launch's callbacks, and the other threads' work for it. It prints both in nanoseconds.
 *
 * `callbacks warm` launches as fast as a GPU takes launches. `callbacks cold` first runs through more code and data
 * than a core's caches hold, as a framework does between two kernels. With `hooks` after either, it calls the driver's
 * launch, in front of which the hooks stand. Otherwise the stand-in only makes CUPTI's callbacks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../tests/stand_in/stand_in.h"

enum { KERNELS = 24, STEP = 144, LINE = 64, PAGE = 4096, DATA = 16 << 20, LAUNCH_NANOS = 3000, MAX_LAUNCHES = 1 << 21 };
static const double WARM_UP_NANOS = 0.7e9, MEASURED_NANOS = 1.5e9;

static volatile char data[DATA];
static double samples[MAX_LAUNCHES];
static int calls_driver;

static double nanos(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

/* The processor's counter, since asking the system would warm its clock for the library. */
static double ticks(void) {
  unsigned long count;
#ifdef __x86_64__
  __asm__ volatile("lfence; rdtsc; lfence; shl $32, %%rdx; or %%rdx, %0" : "=a"(count) : : "rdx", "memory");
#else
  __asm__ volatile("isb; mrs %0, cntvct_el0; isb" : "=r"(count) : : "memory");
#endif
  return count;
}

static double nanos_a_tick;

static void time_ticks(void) {
  double began = nanos(CLOCK_MONOTONIC), first = ticks(), now;
  while ((now = nanos(CLOCK_MONOTONIC)) < began + 50e6) {}
  nanos_a_tick = (now - began) / (ticks() - first);
}

static double counted_nanos(void) { return ticks() * nanos_a_tick; }

static double other_threads_nanos(void) { return nanos(CLOCK_PROCESS_CPUTIME_ID) - nanos(CLOCK_THREAD_CPUTIME_ID); }

static void be_a_framework(void) {
  /* Each jump lands on the next line, so these 1.5 MiB also fill the branch predictor. */
#ifdef __x86_64__
  __asm__ volatile(".rept 24576\n jmp 1f\n .balign 64\n1:\n .endr");
#else
  __asm__ volatile(".rept 24576\n b 1f\n .balign 64\n1:\n .endr");
#endif
  for (size_t page = 0; page < DATA / PAGE; page++) data[page * PAGE + page * LINE % PAGE]++;
}

static int ascending(const void *left, const void *right) {
  return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* Returns how many launches it made. */
static size_t launch_for(double duration, Kernel **kernels, int is_cold) {
  size_t count = 0;
  for (double end = counted_nanos() + duration, now = 0; now < end && count < MAX_LAUNCHES; count++) {
    if (count % STEP == 0) cudaDeviceSynchronize();
    if (is_cold) be_a_framework();
    while (counted_nanos() < now + LAUNCH_NANOS) {}
    double began = counted_nanos();
    if (calls_driver) cuLaunchKernel(kernels[count % KERNELS], 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
    else stand_in_pretend_launch(kernels[count % KERNELS]);
    now = counted_nanos();
    samples[count] = now - began;
  }
  return count;
}

int main(int count, char **arguments) {
  int is_cold = count > 1 && !strcmp(arguments[1], "cold");
  calls_driver = count > 2 && !strcmp(arguments[2], "hooks");
  Kernel *kernels[KERNELS];
  time_ticks();
  for (int index = 0; index < KERNELS; index++) {
    char name[32];
    snprintf(name, sizeof name, "kernel_%d", index);
    if (stand_in_launch(kernels[index] = stand_in_kernel(name, 2000))) return 1;
  }
  /* Fast, so that the first launches, which are all recorded, are soon over. */
  launch_for(WARM_UP_NANOS, kernels, 0);
  double before = other_threads_nanos();
  size_t launches = launch_for(MEASURED_NANOS, kernels, is_cold);
  double others = other_threads_nanos() - before, sum = 0;
  /* The slowest hundredth lost their core, or switched the records. */
  qsort(samples, launches, sizeof *samples, ascending);
  size_t kept = launches * 99 / 100;
  for (size_t index = 0; index < kept; index++) sum += samples[index];
  printf("%f %f\n", sum / kept, others / launches);
  return 0;
}
