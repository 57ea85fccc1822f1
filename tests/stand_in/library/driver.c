/* The driver API, as far as the runtime, cudarc and cupti-otel use it. */
#include "internal.h"

#include <stdio.h>

enum { MULTIPROCESSOR_COUNT = 16, MOST_THREADS_IN_A_BLOCK = 1024, INVALID_DEVICE = 101 };

static int first_device, is_one_gpu, driver_version = CUPTI_VERSION >= 130000 ? 13000 : 12080;

__attribute__((constructor)) static void read_environment(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *version = getenv("STAND_IN_DRIVER_VERSION");
  first_device = visible && *visible == '1';
  is_one_gpu = getenv("STAND_IN_MIG") != NULL;
  if (version) driver_version = atoi(version);
}

int cuDriverGetVersion(int *version) {
  *version = driver_version;
  return 0;
}

int cuInit(unsigned flags) {
  enum { NO_DEVICE = 100 };
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return CALL(DRIVER, cuInit, visible && (!*visible || *visible == '-') ? NO_DEVICE : 0, flags);
}

int cuDeviceGetCount(int *count) { return CALL(DRIVER, cuDeviceGetCount, (*count = DEVICES, 0), WORD(count)); }

int cuDeviceGet(int *device, int ordinal) {
  return CALL(DRIVER, cuDeviceGet, (*device = ordinal) < DEVICES ? 0 : INVALID_DEVICE, WORD(device), ordinal);
}

int cuDeviceGetName(char *name, int size, int device) {
  return CALL(DRIVER, cuDeviceGetName, (snprintf(name, size, "Stand-in %d", device), 0), WORD(name), size, device);
}

/* GPU-a0a0a0a0-... and GPU-a1a1a1a1-..., which CUDA_VISIBLE_DEVICES=1,0 swaps. */
int cuDeviceGetUuid(char *uuid, int device) {
  int byte = is_one_gpu ? 0xa0 : 0xa0 + (device ^ first_device);
  return CALL(DRIVER, cuDeviceGetUuid, (memset(uuid, byte, 16), 0), WORD(uuid), device);
}

/* This names a slice by itself, as MIG-b0b0b0b0-... or MIG-b1b1b1b1-... */
int cuDeviceGetUuid_v2(char *uuid, int device) {
  return is_one_gpu ? memset(uuid, 0xb0 + device, 16), 0 : cuDeviceGetUuid(uuid, device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == MULTIPROCESSOR_COUNT ? 132 : 0;
  return CALL(DRIVER, cuDeviceGetAttribute, 0, WORD(value), attribute, device);
}

int cuDevicePrimaryCtxRetain(Context **context, int device) { return *context = context_of(device), 0; }

/* The runtime always holds the primary context too, so a release never ends it. */
int cuDevicePrimaryCtxRelease_v2(int device) { return CALL(DRIVER, cuDevicePrimaryCtxRelease_v2, 0, device); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  return *flags = 0, *is_active = 1, device < DEVICES ? 0 : INVALID_DEVICE;
}

int cuCtxGetCurrent(Context **context) { return *context = current_context, 0; }

int cuCtxSetCurrent(Context *context) { return current_context = context, 0; }

static _Thread_local Context *pushed_over;

int cuCtxPushCurrent_v2(Context *context) { return pushed_over = current_context, current_context = context, 0; }

int cuCtxPopCurrent_v2(Context **context) { return *context = current_context, current_context = pushed_over, 0; }

int cuDevicePrimaryCtxReset_v2(int device) { return CALL(DRIVER, cuDevicePrimaryCtxReset_v2, reset_device(), device); }

/* A green context's handle is its device's number plus one, and it stands for that device's only context. */
int cuCtxFromGreenCtx(Context **context, uintptr_t green) { return *context = context_of(green - 1), 0; }

int cuGreenCtxDestroy(uintptr_t green) { return CALL(DRIVER, cuGreenCtxDestroy, reset_device(), green); }

/* Its memory type and its device, and nothing else. */
int cuPointerGetAttributes(unsigned count, const int *attributes, unsigned **answers, const void *memory) {
  if (count != 2 || attributes[0] != 2 || attributes[1] != 9) return INVALID_VALUE;
  *answers[0] = memory_kind(memory) - PAGEABLE, *answers[1] = 0;
  return 0;
}

int cuCtxSynchronize(void) { return CALL(DRIVER, cuCtxSynchronize, wait_for_device(), 0); }

int cuModuleLoadData(void **module, const void *image) {
  const char *fate = stand_in_has_subscriber() ? getenv("STAND_IN_TRACED_LOAD") : NULL;
  if (fate && !strcmp(fate, "crash")) abort();
  while (fate && !strcmp(fate, "hang")) pause();
  *module = (void *)image;
  return CALL(DRIVER, cuModuleLoadData, load_module(), WORD(module), WORD(image));
}

int cuLibraryLoadData(void **library, const void *code) {
  *library = (void *)code;
  return CALL(DRIVER, cuLibraryLoadData, 0, WORD(library), WORD(code));
}

static int unload_module(void) {
  struct { uint32_t id; size_t bytes; const char *code; } module = {1, module_bytes(), module_image()};
  announce_resource(MODULE_UNLOAD_STARTING, &module);
  return 0;
}

int cuModuleUnload(void) { return CALL(DRIVER, cuModuleUnload, unload_module(), 0); }

int cuModuleGetFunction(Kernel **kernel, void *module, const char *name) {
  *kernel = stand_in_kernel(name, 10000);
  (*kernel)->is_loaded = true;
  return module ? 0 : INVALID_VALUE;
}

int cuLibraryGetKernel(Kernel *kernel) {
  return CALL(DRIVER, cuLibraryGetKernel, kernel->has_no_image ? NO_IMAGE : 0, WORD(kernel));
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
  return CALL(DRIVER, cuMemAlloc_v2, allocate(memory, bytes, ON_DEVICE), WORD(memory), bytes);
}

int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  return CALL(DRIVER, cuMemHostAlloc, allocate(memory, bytes, PINNED), WORD(memory), bytes, flags);
}

int cuMemFree_v2(void *memory) { return CALL(DRIVER, cuMemFree_v2, release(memory), WORD(memory)); }

static Work copy(int kind, void *to, const void *from, size_t bytes) {
  return (Work){kind, .to = to, .from = from, .bytes = bytes,
                .to_kind = memory_kind(to), .from_kind = memory_kind(from)};
}

#define COPY(name) \
  int name(void *to, const void *from, size_t bytes, Stream *stream) { \
    Work work = copy(MEMCPY, to, from, bytes); \
    return CALL(DRIVER, name, submit(work, stream), WORD(to), WORD(from), bytes, WORD(stream)); \
  }
COPY(cuMemcpyAsync)
COPY(cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2)

/* The batch's pieces must lie end to end. They are merged into one copy, which has one record. */
int cuMemcpyBatchAsync_v2(void **to, void **from, size_t *bytes, size_t count, Stream *stream) {
  Work work = copy(MEMCPY, *to, *from, 0);
  for (; work.copies < count; work.copies++) work.bytes += bytes[work.copies];
  return CALL(DRIVER, cuMemcpyBatchAsync_v2, submit(work, stream), WORD(to), WORD(from), WORD(bytes), count, 0, 0, 0,
              WORD(stream));
}

int cuMemcpyPeer(void *to, Context *to_context, const void *from, Context *from_context, size_t bytes) {
  Work work = copy(PEER_MEMCPY, to, from, bytes);
  work.to_device = to_context->device;
  work.from_device = from_context->device;
  return CALL(DRIVER, cuMemcpyPeer, submit(work, NULL), WORD(to), WORD(to_context), WORD(from),
              WORD(from_context), bytes);
}

int cuMemsetD8Async(void *memory, unsigned char value, size_t bytes, Stream *stream) {
  Work work = {MEMSET, .to = memory, .value = value, .bytes = bytes};
  return CALL(DRIVER, cuMemsetD8Async, submit(work, stream), WORD(memory), value, bytes, WORD(stream));
}

static int launch_kernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                         unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments,
                         void **extra) {
  Work work = {KERNEL, kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, .shared_bytes = shared_bytes};
  /* The one kernel that computes: vector_add(float *sum, const float *addend, unsigned length). */
  if (arguments && !strcmp(kernel->symbol, "vector_add")) {
    work.to = *(void **)arguments[0];
    work.from = *(void **)arguments[1];
    work.bytes = *(unsigned *)arguments[2] * sizeof(float);
  }
  bool is_valid = !extra && block_x * block_y * block_z <= MOST_THREADS_IN_A_BLOCK;
  return LAUNCH_CALL(DRIVER, cuLaunchKernel, kernel->symbol, is_valid ? submit(work, stream) : INVALID_VALUE,
                     WORD(kernel), PAIR(grid_x, grid_y), PAIR(grid_z, block_x), PAIR(block_y, block_z), shared_bytes,
                     WORD(stream));
}

__typeof__(launch_kernel) cuLaunchKernel __attribute__((alias("launch_kernel")));

static int launch_per_thread(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream) {
  Work work = {KERNEL, kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, .shared_bytes = shared_bytes};
  return LAUNCH_CALL(DRIVER, cuLaunchKernel_ptsz, kernel->symbol, submit(work, stream), WORD(kernel), PAIR(grid_x, grid_y),
                     PAIR(grid_z, block_x), PAIR(block_y, block_z), shared_bytes, WORD(stream));
}

__typeof__(launch_per_thread) cuLaunchKernel_ptsz __attribute__((alias("launch_per_thread")));

int stand_in_launch_past_hooks(Kernel *kernel) { return launch_kernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL); }

static int get_address(const char *name, void **found, int version, uint64_t flags, int *outcome) {
  if (version < 12000 || outcome) return INVALID_VALUE;
  if (!strcmp(name, "cuGetProcAddress")) return *found = get_address, 0;
  if (strcmp(name, "cuLaunchKernel")) return INVALID_VALUE;
  return *found = flags == PER_THREAD_DEFAULT_STREAM ? (void *)launch_per_thread : launch_kernel, 0;
}

__typeof__(get_address) cuGetProcAddress_v2 __attribute__((alias("get_address")));

/* Every kernel here is a `CUfunction`. */
int cuKernelGetName(void) { return INVALID_VALUE; }

int cuFuncGetName(const char **name, Kernel *kernel) { return kernel ? *name = kernel->symbol, 0 : INVALID_VALUE; }

int cuCtxGetDevice(int *device) { return current_context ? *device = current_context->device, 0 : INVALID_VALUE; }

int cuStreamCreate(Stream **stream, unsigned flags) {
  return CALL(DRIVER, cuStreamCreate, create_stream(stream), WORD(stream), flags);
}

int cuStreamDestroy_v2(Stream *stream) {
  return CALL(DRIVER, cuStreamDestroy_v2, (stand_in_invalidate_capture(stream), 0), WORD(stream));
}

int cuStreamGetCtx(Stream *stream, Context **context) { return *context = or_default(stream)->context, 0; }

int cuStreamQuery(Stream *stream) { return CALL(DRIVER, cuStreamQuery, query_stream(stream), WORD(stream)); }

int cuStreamSynchronize(Stream *stream) {
  return CALL(DRIVER, cuStreamSynchronize, wait_for_stream(stream), WORD(stream));
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
  return CALL(DRIVER, cuStreamBeginCapture_v2, begin_capture(stream), WORD(stream), mode);
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
  return CALL(DRIVER, cuStreamEndCapture, end_capture(stream, graph), WORD(stream), WORD(graph));
}

/* The stand-in makes the callbacks, and never runs the host function. */
int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *data) {
  return CALL(DRIVER, cuLaunchHostFunc, 0, WORD(stream), WORD(function), WORD(data));
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) {
  return CALL(DRIVER, cuGraphInstantiateWithFlags, instantiate(executable, graph, flags), WORD(executable),
              WORD(graph), flags);
}

int cuGraphLaunch(Graph *executable, Stream *stream) {
  return CALL(DRIVER, cuGraphLaunch, launch_graph(executable, stream), WORD(executable), WORD(stream));
}

int cuProfilerStart(void) { return CALL(DRIVER, cuProfilerStart, 0, 0); }

int cuProfilerStop(void) { return CALL(DRIVER, cuProfilerStop, 0, 0); }

/* cudarc's destructors call this. */
int cuGraphDestroy(void) { return 0; }
