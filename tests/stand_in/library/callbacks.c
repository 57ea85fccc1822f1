/* The injection, the one subscriber, and the callbacks that it gets. */
#include "internal.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

enum { MULTIPLE_SUBSCRIBERS = 39, FATAL_ERROR = 1, DOMAINS = 7, IDS = 64 };
enum { ENTER, EXIT };

typedef void (*Callback)(void *user, uint32_t domain, uint32_t id, const void *data);

typedef struct {
  uint32_t site;
  const char *function;
  const void *arguments;
  const int *result;
  const char *symbol;
  Context *context;
  uint32_t context_id;
  uint64_t *correlation_data;
  uint32_t correlation;
} CallbackData;

#define AS_NAME(name) #name,
static const char *const names[DOMAINS][IDS] = {
    [DRIVER] = {NULL, DRIVER_FUNCTIONS(AS_NAME)},
    [RUNTIME] = {NULL, RUNTIME_FUNCTIONS(AS_NAME)},
};

atomic_bool is_forked;
_Thread_local uint32_t correlation;
static _Thread_local int depth;
static _Thread_local void (*interruption)(void);
static atomic_int launches_under_way, graph_calls_under_way;
static _Atomic uint64_t instantiation_nanos;
static atomic_bool is_instantiating;
static _Atomic uint32_t next_correlation = 1;
static _Atomic Callback subscriber;
static void *user_data;
static atomic_bool is_enabled[DOMAINS][IDS];
static atomic_int calls_under_way[DOMAINS][IDS];

static void note_fork(void) { is_forked = true; }

static void start_driver(void) {
  int kept = errno;
  const char *path = getenv("CUDA_INJECTION64_PATH");
  void *library = path ? dlopen(path, RTLD_NOW) : NULL;
  if (path && !library) misuse(dlerror());
  errno = kept;
  if (library && ((int (*)(void))dlsym(library, "InitializeInjection"))() != 1) misuse("the injection failed");
  pthread_atfork(NULL, NULL, note_fork);
}

static void deliver(uint32_t domain, uint32_t id, const void *data) {
  Callback callback = subscriber;
  if (callback && is_enabled[domain][id] && !has_given_up) callback(user_data, domain, id, data);
}

static void deliver_call(const Call *call, uint32_t site, const int *result) {
  uint64_t scratch = 0;
  /* CUPTI sets the symbol for launches only, and promises nothing about it otherwise. */
  bool is_launch = strstr(names[call->domain][call->id], "LaunchKernel");
  CallbackData data = {site, names[call->domain][call->id], call->arguments, result,
                       is_launch ? call->symbol : (const char *)1, current_context,
                       current_context ? current_context->id : 0, &scratch, correlation};
  deliver(call->domain, call->id, &data);
}

static bool launches_or_waits(const Call *call) {
  const char *name = names[call->domain][call->id];
  return call->domain == DRIVER && (strstr(name, "Launch") || strstr(name, "Synchronize"));
}

static bool launches(const Call *call) { return call->domain == DRIVER && strstr(names[DRIVER][call->id], "Launch"); }

void check_conditional_launch_is_alone(void) {
  if (CUPTI_VERSION < 130500 || !subscriber) return;
  usleep(50);
  if (launches_under_way > 1) misuse("launching a conditional graph deadlocks with a launch on another thread");
}

static bool uses_graph(const Call *call) {
  const char *name = names[call->domain][call->id];
  return call->domain == DRIVER && strstr(name, "cuGraph") && !strstr(name, "Destroy");
}

void stand_in_slow_down_instantiation(uint64_t nanos) { instantiation_nanos = nanos; }

int stand_in_is_instantiating(void) { return is_instantiating; }

void check_instantiation_is_alone(void) {
  if (!instantiation_nanos) return;
  is_instantiating = true;
  usleep(instantiation_nanos / 1000);
  if (subscriber && graph_calls_under_way > 1) misuse("instantiating a graph crashes beside another thread's graph call");
  is_instantiating = false;
}

void stand_in_interrupt_next_call(void (*function)(void)) { interruption = function; }

/* A driver call has the id of the runtime's call around it, unless CUPTI was finalized in between. CUPTI numbers calls
 * anew from then on, so the old id would be given out twice. */
static void number_call(void) {
  static _Thread_local unsigned finalized_before;
  unsigned finalized = stand_in_times_finalized();
  if (depth++ == 0 || finalized != finalized_before) correlation = next_correlation++;
  finalized_before = finalized;
}

int enter(const Call *call) {
  static pthread_once_t started = PTHREAD_ONCE_INIT;
  pthread_once(&started, start_driver);
  number_call();
  calls_under_way[call->domain][call->id]++;
  deliver_call(call, ENTER, NULL);
  launches_and_waits_under_way += launches_or_waits(call);
  launches_under_way += launches(call);
  graph_calls_under_way += uses_graph(call);
  if (interruption) {
    void (*function)(void) = interruption;
    interruption = NULL;
    function();
  }
  return is_forked ? NOT_INITIALIZED : 0;
}

int leave(const Call *call, int result) {
  launches_and_waits_under_way -= launches_or_waits(call);
  launches_under_way -= launches(call);
  graph_calls_under_way -= uses_graph(call);
  calls_under_way[call->domain][call->id]--;
  deliver_call(call, EXIT, &result);
  depth--;
  return result;
}

void stand_in_pretend_launch(Kernel *kernel) {
  const uint64_t arguments[] = {WORD(kernel), PAIR(1, 1), 1, 0, 0, 0, 0};
  const int result = 0;
  CallbackData data = {ENTER, NULL, arguments, &result, kernel->symbol, current_context, current_context->id,
                       NULL, next_correlation++};
  deliver(RUNTIME, ID_cudaLaunchKernel_v7000, &data);
  deliver(DRIVER, ID_cuLaunchKernel, &data);
  if (kind_is_enabled[KERNEL]) {
    correlation = data.correlation;
    submit((Work){KERNEL, kernel, {1, 1, 1}, {1, 1, 1}, .shared_bytes = 0}, NULL);
  }
  data.site = EXIT;
  deliver(DRIVER, ID_cuLaunchKernel, &data);
  deliver(RUNTIME, ID_cudaLaunchKernel_v7000, &data);
}

void stand_in_abandon_launch(void) {
  CallbackData data = {ENTER, NULL, NULL, NULL, NULL, current_context, current_context->id, NULL, next_correlation++};
  deliver(RUNTIME, ID_cudaLaunchKernel_v7000, &data);
  deliver(DRIVER, ID_cuLaunchKernel, &data);
}

void stand_in_launch_unannounced(Kernel *kernel) {
  correlation = next_correlation++;
  submit((Work){KERNEL, kernel, {1, 1, 1}, {1, 1, 1}, .shared_bytes = 0}, NULL);
}

void announce_resource(uint32_t id, const void *descriptor) {
  struct { Context *context; void *handle; const void *descriptor; } data = {current_context, NULL, descriptor};
  deliver(RESOURCE, id, &data);
}

void stand_in_report_fatal_error(void) {
  struct { uint32_t result; const char *message; } data = {CUPTI_UNKNOWN, "as scripted"};
  deliver(STATE, FATAL_ERROR, &data);
  has_given_up = true;
}

void stand_in_set_next_correlation(uint32_t id) { next_correlation = id; }

int stand_in_has_runtime_launch_callback(void) { return is_enabled[RUNTIME][ID_cudaLaunchKernel_v7000]; }

int stand_in_has_subscriber(void) { return subscriber != NULL; }

int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char **name) {
  TRY(scripted_failure(__func__));
  if (domain >= DOMAINS || id >= IDS || !names[domain][id]) return CUPTI_INVALID_PARAMETER;
  *name = names[domain][id];
  return 0;
}

int cuptiSubscribe(void **handle, Callback callback, void *user) {
  if (is_finalized && launches_under_way) misuse("attaching again crashes a program whose threads are launching");
  if (is_finalized) note_attaching_again();
  is_finalized = false;
  scripted_hang(__func__);
  TRY(scripted_failure(__func__));
  if (subscriber || getenv("STAND_IN_OTHER_TOOL")) return MULTIPLE_SUBSCRIBERS;
  user_data = user;
  subscriber = callback;
  *handle = &user_data;
  return 0;
}

#if CUPTI_VERSION >= 130000
typedef struct {
  size_t size;
  const char *name;
  char *holder;
  size_t holder_size;
} SubscriberParams;

int cuptiSubscribe_v2(void **handle, Callback callback, void *user, SubscriberParams *params) {
  if (params->size != sizeof *params) misuse("the subscriber's parameters have the wrong size");
  const char *holder = getenv("STAND_IN_OTHER_TOOL");
  if (holder) snprintf(params->holder, params->holder_size, "%s", holder);
  return cuptiSubscribe(handle, callback, user);
}
#endif

static void check_handle(void *handle) {
  if (handle != &user_data || !subscriber) misuse("that is not the subscriber's handle");
}

static void remove_subscriber(void) {
  subscriber = NULL;
  for (int index = 0; index < DOMAINS * IDS; index++) is_enabled[index / IDS][index % IDS] = false;
}

bool has_runtime_callbacks(void) {
  for (int id = 0; id < IDS; id++)
    if (is_enabled[RUNTIME][id]) return true;
  return false;
}

void forget_subscriber(void) {
  remove_subscriber();
  next_correlation = 1;
}

int cuptiUnsubscribe(void *handle) {
  TRY(refusal(__func__));
  check_handle(handle);
  remove_subscriber();
  return 0;
}

int cuptiEnableCallback(uint32_t on, void *handle, uint32_t domain, uint32_t id) {
  TRY(refusal(__func__));
  check_handle(handle);
  if (domain >= DOMAINS || id >= IDS) return CUPTI_INVALID_PARAMETER;
  if (!on && is_enabled[domain][id] && calls_under_way[domain][id] && CUPTI_VERSION / 100 == 1300)
    misuse("switching a callback off under a running call can crash");
  is_enabled[domain][id] = on;
  return 0;
}

int cuptiEnableDomain(uint32_t on, void *handle, uint32_t domain) {
  for (uint32_t id = 1; id < IDS; id++) TRY(cuptiEnableCallback(on, handle, domain, id));
  return 0;
}

int cuptiEnableAllDomains(uint32_t on, void *handle) {
  for (uint32_t domain = 1; domain < DOMAINS; domain++) TRY(cuptiEnableDomain(on, handle, domain));
  return 0;
}

int cuptiGetCallbackState(uint32_t *on, void *handle, uint32_t domain, uint32_t id) {
  check_handle(handle);
  *on = is_enabled[domain][id];
  return 0;
}
