/* NVTX ranges. */
#include "host.h"

#include "nvtx.h"

static Nvtx nvtx;

SCENARIO(nested_ranges) {
  nvtx = load_nvtx();
  nvtx.push_a("before CUDA");
  launch("first", 1);
  Nvtx of_library = load_nvtx();
  of_library.push_w(L"wïde");
  launch("second", 2);
  void *domain = of_library.create_domain_w(L"library");
  of_library.domain_push(domain, MESSAGE(REGISTERED, of_library.register_a(domain, "registered")));
  launch("third", 3);
  of_library.domain_pop(domain);
  nvtx.pop();
  nvtx.push_ex(MESSAGE(WIDE, L"by attributes"));
  launch("fourth", 4);
  of_library.pop();
  nvtx.pop();
  launch("outside", 5);
  OK(cudaDeviceSynchronize());
}

static uint64_t handed_over;

static void end_range(int number) {
  (void)number;
  nvtx.end(handed_over);
}

SCENARIO(started_ranges) {
  nvtx = load_nvtx();
  handed_over = nvtx.start_a("handed over");
  launch("add", 1);
  on_threads(1, end_range);
  void *domain = nvtx.create_domain_a("library");
  uint64_t range = nvtx.domain_start(domain, MESSAGE(REGISTERED, nvtx.register_w(domain, L"in a domain")));
  launch("add", 2);
  nvtx.domain_end(domain, range);
  range = nvtx.start_w(L"wïde");
  launch("add", 3);
  nvtx.end(range);
  range = nvtx.start_ex(MESSAGE(NARROW, "by attributes"));
  launch("add", 4);
  nvtx.end(range);
  OK(cudaDeviceSynchronize());
}

SCENARIO(careless_ranges) {
  static char long_name[5000];
  memset(long_name, 'x', sizeof long_name - 1);
  nvtx = load_nvtx();
  OK(cuInit(0));
  nvtx.pop();
  nvtx.end(12345);
  nvtx.push_a(NULL);
  nvtx.push_a(long_name);
  nvtx.pop();
  nvtx.pop();
  nvtx.push_a("never closed");
  launch("add", 1);
  OK(cudaDeviceSynchronize());
}

/* The inbox holds 65,536 notes, and a range takes three. So it has overflowed, and is all but full when CUDA starts. */
SCENARIO(many_ranges_before_cuda) {
  nvtx = load_nvtx();
  nvtx.push_a("program");
  for (int count = 0; count < 43680; count++) {
    nvtx.push_a("load");
    nvtx.pop();
  }
  launch("add", 100);
  nvtx.pop();
  OK(cudaDeviceSynchronize());
}

SCENARIO(hostile_names) {
  const char *name = getenv("HOSTILE_NAME");
  nvtx = load_nvtx();
  nvtx.push_a(name);
  launch(name, 3);
  nvtx.pop();
  OK(cudaDeviceSynchronize());
}
