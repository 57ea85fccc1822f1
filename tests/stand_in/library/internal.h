/* What the stand-in's parts share. */
#pragma once
#define _GNU_SOURCE

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../stand_in.h"

#pragma GCC visibility push(hidden)

/* cupti.c */

enum { CUPTI_INVALID_PARAMETER = 1, CUPTI_MAX_LIMIT_REACHED = 12, CUPTI_NOT_INITIALIZED = 15, CUPTI_UNKNOWN = 999 };

extern atomic_bool has_given_up;
_Noreturn void misuse(const char *what);
uint64_t now(void);
uint64_t ticks_at(uint64_t time);
int scripted_failure(const char *function);
void scripted_hang(const char *function);
/* For calls that change CUPTI's state, which is the subscriber's alone. */
int refusal(const char *function);
#define TRY(call) do { int code_ = (call); if (code_) return code_; } while (0)

/* callbacks.c */

#define DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetUuid) X(cuDeviceGetAttribute) \
  X(cuCtxSynchronize) X(cuModuleLoadData) X(cuModuleUnload) \
  X(cuMemAlloc_v2) X(cuMemHostAlloc) X(cuMemFree_v2) X(cuMemcpyAsync) \
  X(cuMemcpyHtoDAsync_v2) X(cuMemcpyDtoHAsync_v2) X(cuMemcpyDtoDAsync_v2) X(cuMemcpyPeer) X(cuMemsetD8Async) \
  X(cuLaunchKernel) X(cuStreamCreate) X(cuStreamQuery) X(cuStreamSynchronize) X(cuStreamBeginCapture_v2) \
  X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuProfilerStart) X(cuProfilerStop) \
  X(cuGraphExecUpdate_v2) X(cuGraphExecDestroy) X(cuDevicePrimaryCtxReset_v2) X(cuEventQuery) X(cuLibraryGetKernel) \
  X(cuStreamDestroy_v2) X(cuMemcpyBatchAsync_v2) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuGraphAddMemAllocNode) \
  X(cuIpcOpenMemHandle_v2) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuLaunchKernel_ptsz) \
  X(cuDevicePrimaryCtxRelease_v2) X(cuGreenCtxDestroy) X(cuLaunchHostFunc) X(cuLibraryLoadData)
#define RUNTIME_FUNCTIONS(X) \
  X(cudaGetDevice_v3020) X(cudaSetDevice_v3020) X(cudaDeviceReset_v3020) X(cudaDeviceSynchronize_v3020) \
  X(cudaMalloc_v3020) X(cudaMallocHost_v3020) X(cudaFree_v3020) X(cudaMemcpy_v3020) X(cudaMemcpyAsync_v3020) \
  X(cudaMemcpyPeer_v4000) X(cudaMemsetAsync_v3020) X(cudaLaunchKernel_v7000) X(cudaStreamCreate_v3020) \
  X(cudaStreamQuery_v3020) X(cudaStreamSynchronize_v3020) X(cudaStreamBeginCapture_v10000) \
  X(cudaStreamEndCapture_v10000) X(cudaGraphInstantiate_v12000) X(cudaGraphLaunch_v10000) \
  X(cudaProfilerStart_v4000) X(cudaProfilerStop_v4000)

#define AS_ID(name) ID_##name,
enum { NO_DRIVER_FUNCTION, DRIVER_FUNCTIONS(AS_ID) };
enum { NO_RUNTIME_FUNCTION, RUNTIME_FUNCTIONS(AS_ID) };
enum { DRIVER = 1, RUNTIME = 2, RESOURCE = 3, STATE = 6 };
enum { CONTEXT_CREATED = 1, CONTEXT_DESTROY_STARTING = 2, MODULE_LOADED = 6, MODULE_UNLOAD_STARTING = 7, GRAPH_NODE_CREATED = 13 };

typedef struct {
  uint32_t domain, id;
  const uint64_t *arguments;
  const char *symbol;
} Call;

extern atomic_bool is_forked;
/* Of the calling thread's outermost API call. */
extern _Thread_local uint32_t correlation;
/* Nonzero is the error with which the call fails at once. */
int enter(const Call *call);
int leave(const Call *call, int result);
void announce_resource(uint32_t id, const void *descriptor);
void check_conditional_launch_is_alone(void);
void check_instantiation_is_alone(void);

/* Runs `body` between the call's two callbacks. Each argument fills a word, as in CUPTI's parameter structs. */
#define LAUNCH_CALL(domain, name, symbol, body, ...) ({ \
  const Call call_ = {domain, ID_##name, (const uint64_t[]){__VA_ARGS__}, symbol}; \
  int early_ = enter(&call_); \
  leave(&call_, early_ ? early_ : (body)); })
#define CALL(domain, name, body, ...) LAUNCH_CALL(domain, name, NULL, body, __VA_ARGS__)
#define PAIR(low, high) ((low) | (uint64_t)(high) << 32)
#define WORD(pointer) ((uint64_t)(uintptr_t)(pointer))

/* device.c */

enum { DEVICES = 2, MODULE_BYTES = 4096 };
enum { PAGEABLE = 1, PINNED = 2, ON_DEVICE = 3 };
enum { MEMCPY = 1, MEMSET = 2, KERNEL = 10, PEER_MEMCPY = 22, KINDS = 64 };

typedef struct { uint32_t id, device; } Context;

struct Kernel {
  /* The same text at two addresses, as in CUPTI. */
  char *symbol, *recorded_name;
  uint64_t nanos, false_start, false_end;
  bool has_false_times, has_no_image;
  atomic_bool is_loaded;
  bool has_run, is_known_to_sampling;
  uint32_t sampled_offset;
};

typedef struct {
  int kind;
  Kernel *kernel;
  dim3 grid, block;
  uint32_t shared_bytes;
  void *to;
  const void *from;
  size_t bytes;
  int value;
  uint8_t to_kind, from_kind;
  uint32_t to_device, from_device;
  /* This is zero unless the copy stands for a batch. */
  uint64_t copies;
} Work;

/* Where and when work ran. */
typedef struct {
  Context context;
  uint32_t stream, graph;
  uint64_t start, end;
} Run;

enum { MOST_NODES = 256 };

struct Graph {
  Work nodes[MOST_NODES];
  size_t node_count;
  uint32_t id;
  /* If set, the last node runs only in every second replay. */
  bool is_conditional;
  uint64_t flags;
  unsigned replays;
  /* Of its last replay that had records. */
  uint32_t recorded;
  /* What `finalized_after_a_switch` was at its last replay. */
  unsigned harmful_detachments;
  /* How often CUPTI had been finalized when it was instantiated. */
  unsigned born;
};

struct Stream {
  uint32_t id;
  _Atomic uint64_t busy_until;
  Graph *capture;
  bool is_invalidated;
  Context *context;
};

extern _Atomic uint64_t device_busy_until[DEVICES];
extern atomic_int captures, replays_under_way;
Stream *or_default(Stream *stream);
/* Null until the thread has used a device. */
extern _Thread_local Context *current_context;
Context *context_of(int device);
Context *use_context(void);
int reset_device(void);
int allocate(void **memory, size_t bytes, int kind);
int release(void *memory);
int memory_kind(const void *memory);
int load_module(void);
int create_stream(Stream **stream);
int submit(Work work, Stream *stream);
int query_stream(Stream *stream);
int wait_for_stream(Stream *stream);
int wait_for_device(void);
int begin_capture(Stream *stream);
int end_capture(Stream *stream, Graph **graph);
int instantiate(Graph **executable, Graph *graph, uint64_t flags);
int launch_graph(Graph *executable, Stream *stream);

/* activity.c */

extern atomic_bool kind_is_enabled[KINDS];
/* On 13.0, if kernel records are on when a context is made, its graphs are traced until they have gone off twice. */
extern atomic_int switches_owed;
/* Copies the record into the calling thread's buffer. It counts as unfinished until `finish`. */
void place_record(const uint8_t *record, uint64_t finish);

/* sampling.c */

extern atomic_int launches_and_waits_under_way, captures_under_way;
bool is_sampling(void);
void take_samples(Kernel *kernel, const Context *context);
void end_sampling(const Context *context);
const char *module_image(void);
size_t module_bytes(void);

/* Gives this call's records that CUPTI still holds this end time. */
void overwrite_ends(uint32_t call, uint64_t end);

/* records.c */

size_t record_bytes(const uint8_t *record);
void overwrite_end(uint8_t *record, uint32_t call, uint64_t ticks);
void erase_times_after(uint8_t *record, uint64_t ticks);
void record_work(const Work *work, const Run *run, bool even_if_disabled);

/* finalize.c */

extern atomic_bool is_finalized, has_replayed_unrecorded;
extern atomic_uint finalized_after_a_switch;
void note_attaching_again(void);
void note_instantiation(void);
void note_launch(void);
/* These are in activity.c and callbacks.c. */
void forget_activity(void);
void forget_subscriber(void);
bool has_runtime_callbacks(void);

/* events.c */

void check_query_spares_captures(void);

#pragma GCC visibility pop

/* driver.c, for the runtime */

int cuCtxSynchronize(void);
int cuLibraryGetKernel(Kernel *kernel);
int cuMemAlloc_v2(void **memory, size_t bytes);
int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags);
int cuMemFree_v2(void *memory);
int cuMemcpyAsync(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyPeer(void *to, Context *to_context, const void *from, Context *from_context, size_t bytes);
int cuMemsetD8Async(void *memory, unsigned char value, size_t bytes, Stream *stream);
int cuStreamCreate(Stream **stream, unsigned flags);
int cuStreamQuery(Stream *stream);
int cuStreamSynchronize(Stream *stream);
int cuStreamBeginCapture_v2(Stream *stream, int mode);
int cuStreamEndCapture(Stream *stream, Graph **graph);
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags);
int cuGraphLaunch(Graph *executable, Stream *stream);
int cuDevicePrimaryCtxReset_v2(int device);
int cuProfilerStart(void);
int cuProfilerStop(void);
/* After a device fault, only a forced flush returns anything. */
extern atomic_bool has_faulted;
