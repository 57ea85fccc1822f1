// A CUPTI client that saves its raw activity buffers to $CAPTURE, for tests of our decoder with no GPU.
// It also writes to $CAPTURE.txt what NVIDIA's own structs say that each record holds.
//
// The file is a run of entries: a tag, an address and a length (64 bits each), then that many bytes.
#include <cupti.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string>

namespace {

enum Tag : uint64_t { KERNEL_NAME = 1, NEW_BUFFER = 2, RECORD = 3 };
FILE *raw, *text;
std::mutex files;
std::set<const char *> &saved_names = *new std::set<const char *>;

void save(Tag tag, const void *bytes, size_t length) {
  uint64_t head[] = {tag, tag == KERNEL_NAME ? reinterpret_cast<uint64_t>(bytes) : 0, length};
  fwrite(head, sizeof head, 1, raw);
  fwrite(bytes, 1, length, raw);
}

template <class Record> const Record &describe(const char *kind, const CUpti_Activity *record) {
  auto &r = *reinterpret_cast<const Record *>(record);
  fprintf(text, "%s %u %lu %lu %u %u %u ", kind, r.correlationId, r.start, r.end, r.deviceId, r.streamId, r.graphId);
  return r;
}

void describe(const CUpti_Activity *record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    auto &r = describe<CUpti_ActivityKernel9>("kernel", record);
    fprintf(text, "[%d, %d, %d] [%d, %d, %d] %d %d %s\n", r.gridX, r.gridY, r.gridZ, r.blockX, r.blockY, r.blockZ,
            r.registersPerThread, r.staticSharedMemory + r.dynamicSharedMemory, r.name);
    if (saved_names.insert(r.name).second) save(KERNEL_NAME, r.name, strlen(r.name));
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    auto &r = describe<CUpti_ActivityMemcpy5>("memcpy", record);
    fprintf(text, "%lu %d\n", r.bytes, r.copyKind);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    fprintf(text, "%lu\n", describe<CUpti_ActivityMemset4>("memset", record).bytes);
  }
}

void CUPTIAPI lend(uint8_t **buffer, size_t *size, size_t *most_records) {
  *size = 256 << 10, *most_records = 0, *buffer = static_cast<uint8_t *>(calloc(1, *size));
}

void CUPTIAPI keep(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used) {
  std::lock_guard<std::mutex> held(files);
  save(NEW_BUFFER, buffer, 0);
  CUpti_Activity *next = nullptr;
  for (bool more = cuptiActivityGetNextRecord(buffer, used, &next) == CUPTI_SUCCESS; more;) {
    auto *record = reinterpret_cast<uint8_t *>(next);
    describe(next);
    more = cuptiActivityGetNextRecord(buffer, used, &next) == CUPTI_SUCCESS;
    save(RECORD, record, (more ? reinterpret_cast<uint8_t *>(next) : buffer + used) - record);
  }
  free(buffer);
}

}  // namespace

extern "C" int InitializeInjection() {
  std::string path = getenv("CAPTURE");
  raw = fopen(path.c_str(), "w"), text = fopen((path + ".txt").c_str(), "w");
  if (!raw || !text || cuptiActivityRegisterCallbacks(lend, keep)) abort();
  for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
                    CUPTI_ACTIVITY_KIND_MEMORY2})
    if (cuptiActivityEnable(kind)) abort();
  atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
  return 1;
}
