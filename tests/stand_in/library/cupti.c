/* CUPTI's version, clock and failures. */
#include "internal.h"

#include <stdio.h>
#include <time.h>

atomic_bool has_given_up, has_faulted;
static _Atomic uint64_t clock_replaced_at;
static const char *failing_function, *other_tool;
static const char *_Atomic hanging_function;
static atomic_bool has_hung;

__attribute__((constructor)) static void read_environment(void) {
  failing_function = getenv("STAND_IN_FAIL");
  other_tool = getenv("STAND_IN_OTHER_TOOL");
}

void misuse(const char *what) {
  fprintf(stderr, "stand-in: MISUSE: %s\n", what);
  abort();
}

int scripted_failure(const char *function) {
  if (is_forked) misuse("a forked child called CUPTI");
  if (is_finalized) misuse("any call of CUPTI attaches it again");
  return failing_function && !strcmp(failing_function, function) ? CUPTI_UNKNOWN : 0;
}

void stand_in_hang(const char *function) { hanging_function = function; }

int stand_in_has_hung(void) { return has_hung; }

void scripted_hang(const char *function) {
  for (const char *hanging; (hanging = hanging_function) && !strcmp(hanging, function); usleep(1000)) has_hung = true;
}

int refusal(const char *function) {
  if (other_tool) misuse("another tool's CUPTI settings were touched");
  scripted_hang(function);
  return has_given_up ? CUPTI_NOT_INITIALIZED : scripted_failure(function);
}

uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

uint64_t ticks_at(uint64_t time) {
  const uint64_t ticks_since_boot = 1ull << 50;
  return clock_replaced_at ? ticks_since_boot + 3 * (time - clock_replaced_at) : time;
}

void stand_in_replace_clock(void) { clock_replaced_at = now(); }

void stand_in_fault(void) { has_faulted = true; }

int cuptiGetLastError(void) { return 0; }

int cuptiGetVersion(uint32_t *version) {
  TRY(scripted_failure(__func__));
  *version = CUPTI_VERSION;
  return 0;
}

int cuptiGetTimestamp(uint64_t *ticks) {
  TRY(scripted_failure(__func__));
  *ticks = ticks_at(now());
  return 0;
}

int cuptiGetContextId(const Context *context, uint32_t *id) {
  TRY(context ? scripted_failure(__func__) : CUPTI_INVALID_PARAMETER);
  *id = context->id;
  return 0;
}

int cuptiGetDeviceId(const Context *context, uint32_t *id) {
  TRY(context ? scripted_failure(__func__) : CUPTI_INVALID_PARAMETER);
  *id = context->device;
  return 0;
}

int cuptiGetStreamIdEx(const Context *context, Stream *stream, uint8_t is_per_thread, uint32_t *id) {
  TRY(context && !is_per_thread ? scripted_failure(__func__) : CUPTI_INVALID_PARAMETER);
  *id = or_default(stream)->id;
  return 0;
}

/* A profiler passes `stand_in_replace_clock`, which stands for its own clock. */
int cuptiActivityRegisterTimestampCallback(void (*clock)(void)) {
  if (clock != stand_in_replace_clock) misuse("a timestamp callback corrupts kernel times");
  for (int kind = 0; kind < KINDS; kind++)
    if (kind_is_enabled[kind]) misuse("the clock was replaced while records were on");
  if (!clock_replaced_at) clock();
  return 0;
}
