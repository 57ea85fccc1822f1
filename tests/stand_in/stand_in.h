/* A stand-in for the CUDA driver, the runtime and libcupti, all in one library, for tests with no GPU.
 *
 * It delivers only what was enabled, copies the traps of the release that it is compiled for (-DCUPTI_VERSION), and
 * aborts on misuse. These variables steer it:
 *
 *   STAND_IN_FAIL=cuptiActivityEnable   that CUPTI call fails
 *   STAND_IN_DRIVER_VERSION=11080       what the driver says that it supports
 *   STAND_IN_TRACED_LOAD=crash|hang     what loading a module does while a tool is subscribed
 *   STAND_IN_SAMPLING_ERROR=35          enabling PC sampling fails with that code
 *   STAND_IN_COUNTERS_HELD=path         another process has the counters while that file exists
 *   STAND_IN_CUBIN=path                 every module is that cubin
 *   STAND_IN_CUBIN_BYTES=1000000        padded with zeros to this size
 *   STAND_IN_MIG=1                      the two devices are slices of one GPU
 *   STAND_IN_OTHER_TOOL=name            that tool has subscribed first */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct Kernel Kernel;
typedef struct Stream Stream;
typedef struct Graph Graph;
typedef struct Event Event;
typedef struct { unsigned x, y, z; } dim3;

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3, INFER_DIRECTION = 4 };
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONFIGURATION = 9, NOT_READY = 600 };
enum { NO_IMAGE = 209, ILLEGAL_ADDRESS = 700 };

/* Every kernel has 32 registers and 1 KiB of static shared memory, in a module of 4 KiB. The name may be null. */
Kernel *stand_in_kernel(const char *name, uint64_t nanos);
/* `cudaLaunchKernel` of one thread on the default stream. */
int stand_in_launch(Kernel *kernel);
/* Such a launch's callbacks, for timing them. It runs only if it gets a record. The thread needs a context. */
void stand_in_pretend_launch(Kernel *kernel);
/* Only the entries, as when the call is left by an exception. */
void stand_in_abandon_launch(void);

/* The kernel has no code for this GPU, so the runtime never passes its launch to the driver. */
void stand_in_remove_image(Kernel *kernel);
/* The stream's capture fails, as after a call that is illegal during one. */
void stand_in_invalidate_capture(Stream *stream);
/* The default pool gives back all that is not in use. */
void stand_in_trim_pool(void);

void stand_in_set_duration(Kernel *kernel, uint64_t nanos);
/* From now on another process keeps the GPU for this long whenever a stream of ours has been idle. */
void stand_in_share_gpu(uint64_t turn_nanos);
/* Other code takes its place, with a name of no greater length at the same address. */
void stand_in_replace_kernel(Kernel *kernel, const char *name);
/* The kernel gets a record, and its launch no callback. */
void stand_in_launch_unannounced(Kernel *kernel);
/* The kernel's records get these times. */
void stand_in_falsify_times(Kernel *kernel, uint64_t start, uint64_t end);
void stand_in_set_next_correlation(uint32_t id);
/* Adds a record of a kind from some later release. */
void stand_in_add_unknown_record(void);
/* CUPTI reports the next records as dropped. */
void stand_in_drop_records(unsigned count);
/* From now on CUPTI's clock counts three ticks a nanosecond, as after `torch.profiler`. */
void stand_in_replace_clock(void);
void stand_in_report_fatal_error(void);
/* The running kernel hits an illegal address. */
void stand_in_fault(void);
/* No call of this CUPTI function returns until another is named, or none. */
void stand_in_hang(const char *function);
int stand_in_has_hung(void);
unsigned stand_in_times_kernels_were_enabled(void);
int stand_in_records_kernels(void);
int stand_in_has_subscriber(void);
unsigned stand_in_times_finalized(void);
/* This thread's next call runs `function` once it has been entered. A call of the runtime has not reached the driver by then. */
void stand_in_interrupt_next_call(void (*function)(void));
/* What 13.0 would have lost by now, in launches on threads that had instantiated a graph. */
uint64_t stand_in_leaked_bytes(void);
/* A launch by a way into the driver that no preloaded library can see. */
int stand_in_launch_past_hooks(Kernel *kernel);
int stand_in_has_runtime_launch_callback(void);
/* Seven of each run's ten PC samples fall at this offset, and the rest at zero. */
void stand_in_sample_at(Kernel *kernel, uint32_t offset);
void stand_in_drop_samples(unsigned count);
/* No samples come until sampling is disabled and enabled. */
void stand_in_fill_sample_buffer(void);
int stand_in_is_sampling(void);
unsigned stand_in_times_sampling_was_enabled(void);

int cudaGetDevice(int *device);
int cudaSetDevice(int device);
int cudaDeviceReset(void);
int cudaDeviceSynchronize(void);
int cudaMalloc(void **memory, size_t bytes);
int cudaMallocHost(void **memory, size_t bytes);
int cudaFree(void *memory);
int cudaMemcpy(void *to, const void *from, size_t bytes, int direction);
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, Stream *stream);
int cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t bytes);
int cudaMemsetAsync(void *memory, int value, size_t bytes, Stream *stream);
int cudaLaunchKernel(Kernel *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, Stream *stream);
int cudaStreamCreate(Stream **stream);
int cudaStreamQuery(Stream *stream);
int cudaStreamSynchronize(Stream *stream);
int cudaStreamBeginCapture(Stream *stream, int mode);
int cudaStreamEndCapture(Stream *stream, Graph **graph);
int cudaGraphInstantiate(Graph **executable, Graph *graph, uint64_t flags);
int cudaGraphLaunch(Graph *executable, Stream *stream);
int cudaProfilerStart(void);
int cudaProfilerStop(void);

/* Its last node then runs only in every second replay. */
void stand_in_make_conditional(Graph *graph);
/* From now on each instantiation takes this long, and aborts if another graph call overlaps it. */
void stand_in_slow_down_instantiation(uint64_t nanos);
int stand_in_is_instantiating(void);
int cuGraphExecUpdate_v2(Graph *executable, Graph *graph, void *outcome);
int cuGraphExecDestroy(Graph *executable);

int cuInit(unsigned flags);
enum { PER_THREAD_DEFAULT_STREAM = 2 };
int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *outcome);
int cuEventCreate(Event **event, unsigned flags);
int cuEventQuery(Event *event);
int cuGreenCtxDestroy(uintptr_t green);
int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *data);
int cuStreamDestroy_v2(Stream *stream);
int cuMemcpyBatchAsync_v2(void **to, void **from, size_t *bytes, size_t count, Stream *stream);
int cuMemAllocAsync(void **memory, size_t bytes, Stream *stream);
int cuMemFreeAsync(void *memory, Stream *stream);
int cuGraphAddMemAllocNode(size_t bytes);
int cuIpcOpenMemHandle_v2(void **memory);
int cuMemCreate(uint64_t *block, size_t bytes, const unsigned *properties, uint64_t flags);
int cuMemRelease(uint64_t block);
int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t block);
int cuMemUnmap(uint64_t address, size_t bytes);
int cuModuleLoadData(void **module, const void *image);
int cuLibraryLoadData(void **library, const void *code);
int cuModuleGetFunction(Kernel **kernel, void *module, const char *name);
int cuLaunchKernel(Kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream *stream, void **arguments,
                   void **extra);
