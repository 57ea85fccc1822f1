/* PC sampling. Each run of a kernel gives ten samples, at two instructions. */
#include "internal.h"

#include <stdio.h>

enum { MOST_KERNELS = 256, REASONS = 6, INVALID_OPERATION = 7, BUFFER_FULL = 8, HARDWARE_BUSY = 26, DATA_BUFFER = 8 };
enum { SAMPLE_COUNT, BARRIER, LONG_SCOREBOARD, LONG_SCOREBOARD_NOT_ISSUED, SELECTED, SELECTED_NOT_ISSUED };
static const char *const reasons[REASONS] = {
    "smsp__pcsamp_sample_count",
    "smsp__pcsamp_warps_issue_stalled_barrier",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard_not_issued",
    "smsp__pcsamp_warps_issue_stalled_selected",
    "smsp__pcsamp_warps_issue_stalled_selected_not_issued",
};

typedef struct { uint32_t reason, samples; } Stall;

typedef struct {
  size_t size;
  uint64_t module, offset;
  uint32_t symbol, pad;
  const char *function;
  size_t stall_count;
  Stall *stalls;
  uint32_t correlation;
} Record;

typedef struct {
  size_t size, capacity;
  uint64_t total, dropped;
  size_t count, remaining;
  uint64_t range;
  Record *records;
  uint64_t non_user;
  uint8_t is_full;
} Data;

typedef struct { uint32_t kind, status; uint64_t value[3]; } Attribute;
typedef struct { size_t size; void *reserved; Context *context; uint64_t words[3]; } Parameters;

typedef struct {
  bool is_enabled, is_full;
  Data *kept;
  struct { Kernel *kernel; uint32_t runs; } pending[MOST_KERNELS];
  size_t kernel_count;
  uint64_t non_user, dropped;
} Sampler;

atomic_int launches_and_waits_under_way, captures_under_way;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Sampler samplers[DEVICES];
static atomic_uint enables;

bool is_sampling(void) { return samplers[0].is_enabled || samplers[1].is_enabled; }

int stand_in_is_sampling(void) { return is_sampling(); }

unsigned stand_in_times_sampling_was_enabled(void) { return enables; }

void stand_in_fill_sample_buffer(void) { samplers[0].is_full = samplers[0].is_enabled; }

void stand_in_drop_samples(unsigned count) { samplers[0].dropped += count; }

void stand_in_sample_at(Kernel *kernel, uint32_t offset) { kernel->sampled_offset = offset; }

void end_sampling(const Context *context) {
  pthread_mutex_lock(&lock);
  samplers[context->device] = (Sampler){0};
  pthread_mutex_unlock(&lock);
}

void take_samples(Kernel *kernel, const Context *context) {
  pthread_mutex_lock(&lock);
  Sampler *sampler = &samplers[context->device];
  /* A kernel that first ran while sampling was off is never named. */
  if (!kernel->has_run) kernel->is_known_to_sampling = sampler->kept;
  kernel->has_run = true;
  if (sampler->kept && !kernel->is_known_to_sampling) sampler->non_user += 10;
  if (sampler->kept && kernel->is_known_to_sampling) {
    size_t index = 0;
    while (index < sampler->kernel_count && sampler->pending[index].kernel != kernel) index++;
    if (index == MOST_KERNELS) sampler->dropped += 10;
    else {
      if (index == sampler->kernel_count) sampler->pending[sampler->kernel_count++].runs = 0;
      sampler->pending[index].kernel = kernel;
      sampler->pending[index].runs++;
    }
  }
  pthread_mutex_unlock(&lock);
}

static uint64_t checksum(const char *bytes, size_t count) {
  /* The rest is padding. */
  if (count > 1 << 16) count = 1 << 16;
  uint64_t sum = 1;
  while (count--) sum = sum * 31 + *bytes++;
  return sum;
}

static void add_record(Data *data, const Kernel *kernel, uint32_t offset, const Stall *stalls, size_t count) {
  Record *record = &data->records[data->count++];
  if (record->size != sizeof *record) misuse("a sample record has the wrong size");
  *record = (Record){sizeof *record, checksum(module_image(), module_bytes()), offset, .function = kernel->recorded_name,
                     .stall_count = count, .stalls = memcpy(record->stalls, stalls, count * sizeof *stalls)};
}

/* At most 16 kernels at a time, so that a client must ask again. */
static void fill(Data *data, Sampler *sampler, size_t most_kernels) {
  if (data->size != sizeof *data || data->capacity < 2 * most_kernels) misuse("a sample buffer has the wrong size");
  pthread_mutex_lock(&lock);
  data->count = 0;
  data->total = (data->non_user = sampler->non_user) + (data->dropped = sampler->dropped);
  sampler->non_user = sampler->dropped = 0;
  while (sampler->kernel_count && most_kernels--) {
    const Kernel *kernel = sampler->pending[--sampler->kernel_count].kernel;
    uint32_t runs = sampler->pending[sampler->kernel_count].runs;
    Stall load[] = {{SAMPLE_COUNT, 7 * runs}, {LONG_SCOREBOARD, 6 * runs}, {LONG_SCOREBOARD_NOT_ISSUED, 5 * runs},
                    {SELECTED, runs}};
    add_record(data, kernel, kernel->sampled_offset ? kernel->sampled_offset : 0x10, load, 4);
    add_record(data, kernel, 0, (Stall[]){{BARRIER, 3 * runs}}, 1);
    data->total += 10 * runs;
  }
  data->remaining = 2 * sampler->kernel_count;
  pthread_mutex_unlock(&lock);
}

static Sampler *sampler_of(const Parameters *parameters, size_t words) {
  if (parameters->size != 24 + 8 * words || parameters->reserved) misuse("sampling's parameters have the wrong size");
  return &samplers[parameters->context->device];
}

int cuptiPCSamplingEnable(Parameters *parameters) {
  TRY(refusal(__func__));
  const char *code = getenv("STAND_IN_SAMPLING_ERROR");
  if (code) return atoi(code);
  const char *holder = getenv("STAND_IN_COUNTERS_HELD");
  if (holder && !access(holder, F_OK)) return HARDWARE_BUSY;
  Sampler *sampler = sampler_of(parameters, 0);
  if (sampler->is_enabled) misuse("sampling was enabled twice");
  if (captures_under_way) misuse("sampling was enabled during a capture");
  sampler->is_enabled = true;
  enables++;
  return 0;
}

int cuptiPCSamplingDisable(Parameters *parameters) {
  TRY(refusal(__func__));
  Sampler *sampler = sampler_of(parameters, 0);
  if (!sampler->is_enabled) misuse("sampling was disabled while it was off");
  if (captures_under_way) misuse("sampling was disabled during a capture");
  for (uint64_t began = now(); now() < began + 2000000;)
    if (launches_and_waits_under_way) misuse("disabling sampling deadlocks with a launch or a wait");
  if (sampler->kept && !sampler->is_full) fill(sampler->kept, sampler, MOST_KERNELS);
  end_sampling(parameters->context);
  return 0;
}

int cuptiPCSamplingGetNumStallReasons(Parameters *parameters) {
  TRY(refusal(__func__));
  sampler_of(parameters, 1);
  *(size_t *)parameters->words[0] = REASONS;
  return 0;
}

int cuptiPCSamplingGetStallReasons(Parameters *parameters) {
  sampler_of(parameters, 3);
  for (uint32_t index = 0; index < parameters->words[0]; index++) {
    ((uint32_t *)parameters->words[1])[index] = index;
    snprintf(((char **)parameters->words[2])[index], 128, "%s", reasons[index]);
  }
  return 0;
}

int cuptiPCSamplingSetConfigurationAttribute(Parameters *parameters) {
  TRY(refusal(__func__));
  Sampler *sampler = sampler_of(parameters, 2);
  const Attribute *attributes = (Attribute *)parameters->words[1];
  for (size_t index = 0; index < parameters->words[0]; index++)
    if (attributes[index].kind == DATA_BUFFER) sampler->kept = (Data *)attributes[index].value[0];
  return sampler->is_enabled ? 0 : INVALID_OPERATION;
}

int cuptiPCSamplingGetData(Parameters *parameters) {
  TRY(refusal(__func__));
  Sampler *sampler = sampler_of(parameters, 1);
  if (!sampler->kept) misuse("samples were asked of a context that is not sampled, or is gone");
  if (sampler->is_full) return BUFFER_FULL;
  fill((Data *)parameters->words[0], sampler, 16);
  return 0;
}

int cuptiGetCubinCrc(uint64_t *words) {
  words[3] = checksum((const char *)words[2], words[1]);
  return 0;
}

/* Every module is the cubin that STAND_IN_CUBIN names, or else zeros. */
static char image[1 << 16], *padded;
static size_t image_bytes = MODULE_BYTES;

__attribute__((constructor)) static void read_cubin(void) {
  FILE *file = getenv("STAND_IN_CUBIN") ? fopen(getenv("STAND_IN_CUBIN"), "r") : NULL;
  if (file) image_bytes = fread(image, 1, sizeof image, file), fclose(file);
  if (getenv("STAND_IN_CUBIN_BYTES")) {
    image_bytes = atol(getenv("STAND_IN_CUBIN_BYTES"));
    padded = memcpy(calloc(1, image_bytes), image, sizeof image);
  }
}

const char *module_image(void) { return padded ? padded : image; }

size_t module_bytes(void) { return image_bytes; }
