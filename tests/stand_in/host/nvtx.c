#include "host.h"

#include "nvtx.h"

enum { CALLBACKS_TABLE = 1, CORE = 1, CORE_2 = 5, LAST_ID = 15 };

static Nvtx loading;
static void *unused;

static long do_nothing(void) { return 0; }

static int functions_of(int module, void ****table, unsigned *last_id) {
#define AT(function) (void **)&loading.function
  static void **core[LAST_ID + 2] = {
      NULL, &unused, &unused, &unused, AT(start_ex), AT(start_a), AT(start_w), AT(end), AT(push_ex), AT(push_a),
      AT(push_w), AT(pop), &unused, &unused, &unused, &unused};
  static void **core_2[LAST_ID + 2] = {
      NULL, &unused, AT(domain_start), AT(domain_end), AT(domain_push), AT(domain_pop), &unused, &unused, &unused,
      &unused, AT(register_a), AT(register_w), AT(create_domain_a), AT(create_domain_w), &unused, &unused};
  *table = module == CORE ? core : core_2;
  *last_id = LAST_ID + 1;
  return module == CORE || module == CORE_2;
}

static const void *export_table(uint32_t id) {
  static const struct { size_t size; void *functions_of; } callbacks = {sizeof callbacks, functions_of};
  return id == CALLBACKS_TABLE ? &callbacks : NULL;
}

Nvtx load_nvtx(void) {
  for (size_t slot = 0; slot < sizeof loading / sizeof(void *); slot++) ((void **)&loading)[slot] = do_nothing;
  const char *path = getenv("NVTX_INJECTION64_PATH");
  void *library = path ? dlopen(path, RTLD_LAZY) : NULL;
  if (library && !((int (*)(void *))dlsym(library, "InitializeInjectionNvtx2"))(export_table)) dlclose(library);
  return loading;
}
