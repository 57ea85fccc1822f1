// A CUPTI client that counts records and throws them away: the least that any CUPTI tool can cost.
// Load it with CUDA_INJECTION64_PATH. FLOOR lists what to switch on, with commas. With none, it is attached and idle.
//   gpu        kernel, memcpy and memset records
//   launches   runtime and driver API records, for launches only
//   graph      one record for each graph launch, in place of its nodes'
//   callback   an empty callback on each runtime and driver launch
#include <cupti.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

namespace {

constexpr size_t BUFFER_BYTES = 1 << 20;
constexpr CUpti_CallbackId DRIVER_LAUNCHES[] = {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
                                                CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
                                                CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch};
constexpr CUpti_CallbackId RUNTIME_LAUNCHES[] = {CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000,
                                                 CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060,
                                                 CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000};
std::atomic<long> kernels, copies, memsets, graphs;
std::mutex spare_lock;
std::vector<uint8_t *> &spare = *new std::vector<uint8_t *>;  // Never destroyed: CUPTI calls back during exit.

#define CHECK(call) \
  if (CUptiResult result = call) fprintf(stderr, "floor: %s gave %d\n", #call, result), abort()

void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *most_records) {
  std::lock_guard<std::mutex> held(spare_lock);
  if (spare.empty()) spare.push_back(static_cast<uint8_t *>(calloc(1, BUFFER_BYTES)));
  *buffer = spare.back(), *size = BUFFER_BYTES, *most_records = 0;
  spare.pop_back();
}

void CUPTIAPI count(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used) {
  for (CUpti_Activity *record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) kernels++;
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) copies++;
    if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) memsets++;
    if (record->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE) graphs++;
  }
  memset(buffer, 0, used);
  std::lock_guard<std::mutex> held(spare_lock);
  spare.push_back(buffer);
}

void finish() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  fprintf(stderr, "floor: kernels=%ld memcpy=%ld memset=%ld graphs=%ld\n", kernels.load(), copies.load(), memsets.load(),
          graphs.load());
}

bool wanted(const char *word) { return getenv("FLOOR") && strstr(getenv("FLOOR"), word); }

}  // namespace

extern "C" int InitializeInjection() {
  CUpti_SubscriberHandle subscriber;
  uint8_t yes = 1;
  size_t size = sizeof yes;
  CHECK(cuptiSubscribe(&subscriber, [](void *, CUpti_CallbackDomain, CUpti_CallbackId, const void *) {}, nullptr));
  CHECK(cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER, &size, &yes));
  CHECK(cuptiActivityRegisterCallbacks(lend, count));
  if (wanted("gpu"))
    for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET})
      CHECK(cuptiActivityEnable(kind));
  if (wanted("graph")) CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_GRAPH_TRACE));
  if (wanted("launches")) {
    for (auto id : DRIVER_LAUNCHES) CHECK(cuptiActivityEnableDriverApi(id, 1));
    for (auto id : RUNTIME_LAUNCHES) CHECK(cuptiActivityEnableRuntimeApi(id, 1));
  }
  if (wanted("callback")) {
    for (auto id : DRIVER_LAUNCHES) CHECK(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, id));
    for (auto id : RUNTIME_LAUNCHES) CHECK(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API, id));
  }
  atexit(finish);
  return 1;
}
