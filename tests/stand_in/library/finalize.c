/* Detaching CUPTI, the ways in which that crashes a program, and what only it can end. */
#include "internal.h"

enum { LEAKED_BYTES = 32 };

atomic_bool is_finalized;
atomic_uint times_finalized, finalized_after_a_switch;
atomic_bool has_replayed_unrecorded;
static _Atomic uint64_t leaked_bytes;
static void *working_memory;
/* This is one more than `times_finalized` was when the thread last instantiated a graph under a subscriber. */
static _Thread_local unsigned leaks_until;

/* CUPTI takes some 10 MiB of the attaching thread's heap, in which smaller blocks keep it from being trimmed. */
void note_attaching_again(void) {
  enum { WORKING_BYTES = 10 << 20 };
  /* Once so large a block has been freed, `malloc` takes the next from the heap. */
  free(memset(malloc(WORKING_BYTES + 4096), 1, 1));
  working_memory = memset(malloc(WORKING_BYTES), 1, WORKING_BYTES);
}

int cuptiFinalize(void) {
  TRY(refusal(__func__));
  /* A launch that is not held has time to begin. */
  for (int look = 0; look < 10; look++, usleep(20))
    if (launches_and_waits_under_way) misuse("cuptiFinalize crashes a program whose threads are launching");
  if (captures || is_sampling()) misuse("cuptiFinalize was called during a capture or PC sampling");
  if (has_runtime_callbacks()) misuse("cuptiFinalize corrupts the heap under a thread that enters a callback");
  if (atomic_exchange(&has_replayed_unrecorded, false) && CUPTI_VERSION >= 130000) finalized_after_a_switch++;
  free(working_memory), working_memory = NULL;
  forget_activity();
  forget_subscriber();
  times_finalized++;
  is_finalized = true;
  return 0;
}

int cuCheckpointProcessLock(void) {
  enum { NOT_SUPPORTED = 801 };
  return stand_in_has_subscriber() || times_finalized ? NOT_SUPPORTED : 0;
}

unsigned stand_in_times_finalized(void) { return times_finalized; }

void note_instantiation(void) {
  if (CUPTI_VERSION / 100 == 1300 && stand_in_has_subscriber()) leaks_until = times_finalized + 1;
}

void note_launch(void) {
  if (leaks_until > times_finalized) leaked_bytes += LEAKED_BYTES;
}

uint64_t stand_in_leaked_bytes(void) { return leaked_bytes; }
