/* Stands in front of the CUDA driver, so that the program's calls can be seen with no CUPTI.
 *
 * The CUDA runtime looks up the driver's functions before it starts the driver, and so before cupti-otel is injected.
 * This small library is therefore preloaded. It hands out a hook in place of each function, whether the program asks
 * `dlsym`, asks `cuGetProcAddress`, or links to the driver. A hook only calls the driver until an observer is set.
 *
 * It is loaded into every child process too, so it has no constructor, thread, lock or allocation. */
#define _GNU_SOURCE
#include "hooks.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define CALLED_FROM_ASSEMBLY __attribute__((used, visibility("hidden")))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define TEXT(number) #number
#define TEXT_OF(macro) TEXT(macro)

/* The driver for CUDA 13 has about 600 functions to hook. Past this many, the program gets the driver's own. */
#define MAX_HOOKS 1536
enum { STUB_BYTES = 16, SMALLEST_PAGE = 4096, CUDA_ERROR_NOT_FOUND = 500 };
_Static_assert(sizeof(struct hook) == 64, "the stubs count on this size");

/* Each processor has its entry points in assembly:
 *
 * - `dlsym` asks `look_up`. The C library finds the caller by the return address, which says what `RTLD_NEXT` and
 *   `RTLD_DEFAULT` mean. So a call that we do not answer must be passed on by a jump, which only assembly can promise.
 * - `STUB` is what the program calls in place of a driver function. It puts its hook's address in a scratch register.
 * - `GATHER`, to which every stub jumps, makes an array for the arguments and fills in the `REGISTER_WORDS` that came in
 *   registers. It gives `take_call` the array, and the address of the arguments that came on the stack.
 *
 * `FIRST_GLIBC` is the oldest version of glibc's symbols on that processor, which `dlsym` has in every release. */
#if defined __x86_64__
#include "hooks_x86_64.h"
#elif defined __aarch64__
#include "hooks_aarch64.h"
#else
#error "CUDA runs only on x86-64 and aarch64"
#endif

/* Before glibc 2.34 these are in libdl, which a process that never calls us may not have. */
#pragma weak dladdr
#pragma weak dlopen
#pragma weak dlvsym

typedef void *(*Dlsym)(void *, const char *);

CALLED_FROM_ASSEMBLY struct hook hooks[MAX_HOOKS];
extern const char stubs[] __attribute__((visibility("hidden")));
static unsigned hook_count;
static hook_observer observer;

/* Some libraries look a function up before each launch. Most prefixes differ by the third letter, sooner than `strlen` ends. */
static bool starts_with(const char *text, const char *prefix) {
  while (*prefix && *prefix == *text) prefix++, text++;
  return !*prefix;
}

EXPORTED void cupti_otel_hooks_observe(hook_observer new_observer) { STORE(observer, new_observer); }

/* Whether the function with this name gets a hook. The exceptions only ask, and come many times for each launch. */
EXPORTED bool cupti_otel_hooks_cover(const char *name) {
  static const char *const families[] = {
      "cuGetProcAddress", "cuLaunch", "cuGraph", "cuMem", "cuStream", "cuEvent", "cuCtx", "cuDevicePrimaryCtx",
      "cuGreenCtx", "cuModule", "cuLibrary", "cuFunc", "cuKernel", "cuOccupancy", "cuIpc", "cuArray",
      "cuMipmappedArray", "cuMulticast", "cuTexObject", "cuSurfObject", "cuUserObject", "cuSignalExternal",
      "cuWaitExternal", "cuDeviceGetDefaultMemPool", "cuDeviceGraphMemTrim", "cuProfiler",
  };
  static const char *const exceptions[] = {
      "cuCtxGet", "cuCtxSetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuDevicePrimaryCtxGet", "cuStreamGet",
      "cuStreamIsCapturing", "cuKernelGetName", "cuFuncGetName",
  };
  for (size_t index = 0; index < sizeof exceptions / sizeof *exceptions; index++)
    if (starts_with(name, exceptions[index])) return false;
  for (size_t index = 0; index < sizeof families / sizeof *families; index++)
    if (starts_with(name, families[index])) return true;
  return false;
}

/* Looks for `dlsym` in one module's table of symbols, unless that is ours. Returns true once `answer` is set. */
static int find_dlsym_in(struct dl_phdr_info *module, size_t size, void *answer) {
  enum { GNU_HASH_OF_DLSYM = 0x0f4dc4ae };
  (void)size;
  const ElfW(Dyn) *entry = NULL;
  for (int index = 0; index < module->dlpi_phnum; index++)
    if (module->dlpi_phdr[index].p_type == PT_DYNAMIC) entry = (void *)(module->dlpi_addr + module->dlpi_phdr[index].p_vaddr);
  if (!entry || entry == _DYNAMIC) return false;
  const uint32_t *table = NULL;
  const ElfW(Sym) *symbols = NULL;
  const char *names = NULL;
  for (; entry->d_tag != DT_NULL; entry++) {
    /* glibc makes these addresses absolute, and musl does not. */
    void *address = (void *)(entry->d_un.d_ptr + (entry->d_un.d_ptr < module->dlpi_addr ? module->dlpi_addr : 0));
    if (entry->d_tag == DT_GNU_HASH) table = address;
    if (entry->d_tag == DT_SYMTAB) symbols = address;
    if (entry->d_tag == DT_STRTAB) names = address;
  }
  if (!table || !table[0]) return false;
  /* The table begins with its count of buckets, its first symbol, and the length of a filter that comes next. */
  const uint32_t *buckets = table + 4 + 2 * table[2], *hashes = buckets + table[0] - table[1];
  for (uint32_t index = buckets[GNU_HASH_OF_DLSYM % table[0]]; index; index = hashes[index] & 1 ? 0 : index + 1)
    if (symbols[index].st_shndx != SHN_UNDEF && !strcmp(names + symbols[index].st_name, "dlsym"))
      return *(Dlsym *)answer = (Dlsym)(module->dlpi_addr + symbols[index].st_value), true;
  return false;
}

/* This is the C library's, or that of another tool that stands in front of it too. musl has no `dlvsym`, and nor has a
 * program on an older glibc in which only a plugin uses libdl. Sanitizers call this before `dl_iterate_phdr` works. */
CALLED_FROM_ASSEMBLY Dlsym next_dlsym(void) {
  static Dlsym next;
  Dlsym found = LOAD(next);
  if (found) return found;
  if (dlvsym) found = (Dlsym)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
  else dl_iterate_phdr(find_dlsym_in, &found);
  STORE(next, found);
  return found;
}

static bool is_in_file(const void *address, const char *prefix) {
  Dl_info found;
  if (!dladdr(address, &found) || !found.dli_fname) return false;
  const char *slash = strrchr(found.dli_fname, '/');
  return starts_with(slash ? slash + 1 : found.dli_fname, prefix);
}

static bool is_in_this_library(const void *address) {
  Dl_info found, ours;
  return dladdr(address, &found) && dladdr(stubs, &ours) && found.dli_fbase == ours.dli_fbase;
}

/* Two threads that ask for a new function at once each get a hook of their own, which does no harm. */
static void *hook_for(const char *asked_name, void *real) {
  Dl_info found;
  if (!cupti_otel_hooks_cover(asked_name) || !is_in_file(real, "libcuda.so")) return real;
  /* Only the exported name says which version of the function this is, and so what its arguments are. */
  if (!dladdr(real, &found) || found.dli_saddr != real || !cupti_otel_hooks_cover(found.dli_sname)) return real;
  unsigned count = LOAD(hook_count), index = 0;
  while (index < count && index < MAX_HOOKS && LOAD(hooks[index].real) != real) index++;
  if (index == count && count < MAX_HOOKS && (index = __atomic_fetch_add(&hook_count, 1, __ATOMIC_RELAXED)) < MAX_HOOKS) {
    strncpy(hooks[index].name, found.dli_sname, sizeof hooks[index].name - 1);
    STORE(hooks[index].real, real);
  }
  return index < MAX_HOOKS ? (void *)(stubs + index * STUB_BYTES) : real;
}

/* Finds what a linked caller would have found without us. The driver need not be in the global scope. */
static void *behind_us(const char *name) {
  void *found = next_dlsym()(RTLD_NEXT, name);
  if (found) return found;
  /* With no driver the look-up fails once more, so that `dlerror` has something to say. */
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  found = next_dlsym()(driver ? driver : RTLD_NEXT, name);
  /* This keeps the call from becoming a jump, in which `RTLD_NEXT` would mean what it does to our caller. */
  __asm__ volatile("");
  return found;
}

/* Answers a call of `dlsym`, or returns false to have it passed on untouched. */
CALLED_FROM_ASSEMBLY bool look_up(void *handle, const char *name, const void *caller, void **answer) {
  /* A process with no `dlvsym` may lack the other functions of libdl too, and cannot have loaded the driver. */
  if (!dlvsym || handle == RTLD_NEXT) return false;
  if (!name || name[0] != 'c' || name[1] != 'u' || !cupti_otel_hooks_cover(name)) return false;
  void *found = next_dlsym()(handle, name);
  if (!found) return false;
  /* A program that asks whether the driver is there must not find our own functions for linked callers. */
  if (is_in_this_library(found)) found = behind_us(name);
  else if (!is_in_file(found, "libcuda.so")) return false;
  /* CUPTI's own threads must never be held while it is being finalized. */
  *answer = found && !is_in_file(caller, "libcupti") ? hook_for(name, found) : found;
  return true;
}

/* Asks Linux whether an address can be read, with no risk of a fault. `rt_sigprocmask` reads its new mask before it
 * rejects an unknown operation, so the call changes nothing. Any answer but `EFAULT`, such as a sandbox's refusal, counts
 * as readable, because an argument must never be left out. */
static bool is_readable(uintptr_t address) {
  enum { NO_OPERATION = -1, MASK_BYTES = 8 };
  int kept = errno;
  bool faults = syscall(SYS_rt_sigprocmask, (long)NO_OPERATION, address, NULL, (long)MASK_BYTES) && errno == EFAULT;
  errno = kept;
  return !faults;
}

/* A hook does not know how many arguments its driver function takes, so it copies the most that any takes. Near the top of
 * a coroutine's stack, that can reach into the guard page of the stack above. No argument can be there, so the copy stops
 * short of it. `volatile` keeps the compiler from reading any word that is not copied. */
static void copy_stack_arguments(uint64_t *to, const volatile uint64_t *from) {
  enum { STACK_WORDS = HOOK_WORDS - REGISTER_WORDS };
  size_t in_this_page = -(uintptr_t)from % SMALLEST_PAGE / sizeof *from;
  bool can_read_all = in_this_page >= STACK_WORDS || is_readable((uintptr_t)(from + in_this_page));
  size_t count = can_read_all ? STACK_WORDS : in_this_page;
#pragma GCC unroll 16
  for (size_t index = 0; index < STACK_WORDS; index++) to[index] = index < count ? from[index] : 0;
}

CALLED_FROM_ASSEMBLY int take_call(struct hook *hook, uint64_t *words, const uint64_t *on_stack) {
  copy_stack_arguments(words + REGISTER_WORDS, on_stack);
  if (!LOAD(hook->real)) {
    int kept = errno;
    STORE(hook->real, behind_us(hook->name));
    errno = kept;
    if (!LOAD(hook->real)) return CUDA_ERROR_NOT_FOUND;
  }
  /* No other hooked function starts in this way. All its versions take the name, and then a place for the address. */
  if (hook->name[2] == 'G' && hook->name[3] == 'e') {
    int result = hook_call_real(hook, words);
    void **found = (void **)words[1];
    if (!result && *found) *found = hook_for((const char *)words[0], *found);
    return result;
  }
  hook_observer observe = LOAD(observer);
  return observe ? observe(hook, words) : hook_call_real(hook, words);
}

/* The table has one stub for each entry of `hooks`. */
__asm__(".pushsection .text\n"
        ".balign 16\n"
        "stubs:\n"
        "  .cfi_startproc\n"
        "  .set offset, 0\n"
        "  .rept " TEXT_OF(MAX_HOOKS) "\n"
        STUB("hooks + offset")
        "    .balign 16\n"
        "    .set offset, offset + 64\n"
        "  .endr\n"
        "gather:\n"
        GATHER
        "  .cfi_endproc\n"
        ".popsection");

#define LINKED(function)                                                    \
  CALLED_FROM_ASSEMBLY struct hook linked_##function = {.name = #function}; \
  __asm__(".pushsection .text\n"                                            \
          ".globl " #function "\n"                                          \
          ".type " #function ", @function\n" #function ":\n"                \
          STUB("linked_" #function)                                         \
          ".popsection");
#include "hooks_linked.h"
