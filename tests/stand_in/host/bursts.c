/* Programs under which CUPTI is detached and attached again. Where the length of a run depends on that, a traced run
 * says on stderr how much it did. */
#include "host.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/wait.h>

typedef __typeof__(&cuLaunchKernel) Launch;

static Kernel *plain, *node;
static atomic_long rounds;

/* Launches and waits, as a decoding loop does. It rests too, or a debug build's worker could not keep up. */
static void step(void) {
  static Kernel *filler;
  if (!filler) filler = stand_in_kernel("filler", MICROSECOND);
  for (int count = 0; count < 50; count++) OK(stand_in_launch(filler));
  OK(cudaDeviceSynchronize());
  usleep(2000);
}

void step_until_detached(void) {
  do step();
  while (cupti_otel() && stand_in_has_subscriber());
}

static Graph *new_graph(Stream *stream) {
  Graph *graph, *executable;
  OK(cudaStreamBeginCapture(stream, 0));
  for (int count = 0; count < 3; count++) OK(cudaLaunchKernel(node, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
  OK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&executable, graph, 0));
  free(graph);
  return executable;
}

/* Each thread finds the driver's function in a way of its own. */
static Launch find_launch(int number) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found = NULL;
  if (number == 1) return cuLaunchKernel;
  if (number == 2) return dlsym(driver, "cuLaunchKernel");
  __typeof__(&cuGetProcAddress_v2) get_address = dlsym(driver, "cuGetProcAddress_v2");
  OK(get_address("cuGetProcAddress", (void **)&get_address, 12000, 0, NULL));
  OK(get_address("cuLaunchKernel", &found, 12000, number == 4 ? PER_THREAD_DEFAULT_STREAM : 0, NULL));
  return found;
}

static void launch_through_cycles(int number) {
  Launch launch_kernel = find_launch(number);
  Stream *stream;
  char *memory;
  enter_span(number);
  OK(cudaMalloc((void **)&memory, 8) || cudaStreamCreate(&stream));
  Graph *graph = new_graph(stream);
  long sent = 0, received, sent_before_cycle = 0;
  unsigned cycle = 0;
  do {
    if (++sent % 100 == 0) OK(cuGraphExecDestroy(graph)), graph = new_graph(stream);
    OK(launch_kernel(plain, 2, 3, 4, 1, 1, 1, 0, stream, NULL, NULL) || cudaGraphLaunch(graph, stream));
    OK(cudaMemcpyAsync(memory, &sent, 8, HOST_TO_DEVICE, stream));
    OK(cudaMemcpyAsync(&received, memory, 8, INFER_DIRECTION, stream) || cudaStreamSynchronize(stream));
    REQUIRE(received == sent);
    /* The worker paces the cycles. The rests grow while it is behind, or on a busy machine it would never catch up. */
    if (cycle != stand_in_times_finalized()) cycle = stand_in_times_finalized(), sent_before_cycle = sent;
    usleep(1000 + 200 * (sent - sent_before_cycle));
  } while (cupti_otel() && stand_in_times_finalized() < 25);
  rounds += sent;
}

SCENARIO(cycles) {
  plain = stand_in_kernel("plain", 5 * MICROSECOND), node = stand_in_kernel("node", 2 * MICROSECOND);
  on_threads(4, launch_through_cycles);
  if (cupti_otel()) fprintf(stderr, "%ld", rounds);
}

int cuDevicePrimaryCtxRelease_v2(int device);

/* A call that may change the contexts needs CUPTI at once. */
static void bring_cupti_back(void) {
  while (cupti_otel() && !stand_in_has_subscriber()) OK(cuDevicePrimaryCtxRelease_v2(0) || usleep(1000));
}

static void go_through_a_cycle(int unused) {
  (void)unused;
  step_until_detached();
  bring_cupti_back();
}

static void wait_for_a_cycle(void) { on_threads(1, go_through_a_cycle); }

/* A thread can lose its core between the runtime and the hooks, where nothing holds CUPTI in place. */
SCENARIO(launch_across_a_cycle) {
  Stream *stream;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream));
  Graph *graph = new_graph(stream);
  OK(cudaGraphLaunch(graph, stream));
  launch("plain", 200);
  stand_in_interrupt_next_call(wait_for_a_cycle);
  OK(cudaGraphLaunch(graph, stream));
  /* One of these gets the id that the graph's launch had before the cycle. */
  launch("plain", 300);
  OK(cudaDeviceSynchronize());
}

static long resident_kib(void) {
  long pages;
  FILE *file = fopen("/proc/self/statm", "r");
  REQUIRE(fscanf(file, "%*d %ld", &pages) == 1 && !fclose(file));
  return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

SCENARIO(memory_across_a_cycle) {
  step_until_detached();
  flush();
  long before = resident_kib();
  bring_cupti_back();
  REQUIRE(!cupti_otel() || resident_kib() > before + 8192);
  step_until_detached();
  flush();
  REQUIRE(resident_kib() < before + 4096);
}

static void *step_for_ever(void *unused) {
  for (;;) step();
  return unused;
}

/* A child has no control thread to release a hold, and the exit must not wait for one either. */
SCENARIO(forks_and_an_exit_amid_cycles) {
  pthread_t thread;
  step();
  OK(pthread_create(&thread, NULL, step_for_ever, NULL));
  for (unsigned last = 3 + getpid() % 3; cupti_otel() && stand_in_times_finalized() < last; usleep(getpid() % 3000)) {
    int status;
    pid_t child = fork();
    if (!child) _exit(cudaDeviceSynchronize() != NOT_INITIALIZED);
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  }
}

static atomic_bool is_attaching;

static void *attach_slowly(void *unused) {
  bring_cupti_back();
  return unused;
}

static void *let_cupti_attach_soon(void *unused) {
  sleep(2);
  is_attaching = false;
  stand_in_hang(NULL);
  return unused;
}

static void tear_down_the_driver(void) { REQUIRE(!is_attaching); }

SCENARIO(exit_while_attaching) {
  pthread_t thread;
  /* This runs after the tracer's exit handlers, as the driver's own does. */
  atexit(tear_down_the_driver);
  step_until_detached();
  if (!cupti_otel()) return;
  stand_in_hang("cuptiSubscribe");
  OK(pthread_create(&thread, NULL, attach_slowly, NULL));
  while (!stand_in_has_hung()) usleep(1000);
  is_attaching = true;
  OK(pthread_create(&thread, NULL, let_cupti_attach_soon, NULL));
}

SCENARIO(cycles_to_the_cap) {
  Stream *stream;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream));
  for (int calm = 0; cupti_otel() && calm < 100; usleep(1000), rounds++) {
    Graph *graph = new_graph(stream);
    OK(cudaGraphLaunch(graph, stream) || cudaDeviceSynchronize() || cuGraphExecDestroy(graph));
    calm = stand_in_has_subscriber() && stand_in_times_finalized() >= 96 ? calm + 1 : 0;
  }
  REQUIRE(stand_in_times_finalized() <= 96);
  if (cupti_otel()) fprintf(stderr, "%ld", rounds);
}

SCENARIO(new_work_while_detached) {
  Stream *stream;
  node = stand_in_kernel("node", 2 * MICROSECOND);
  OK(cudaStreamCreate(&stream));
  Graph *early = new_graph(stream);
  step_until_detached();
  enter_span(1);
  /* A launch never waits for the worker to give up the sampler, so launches that all come at once may all go untimed. */
  for (int round = 0; round < 10; round++) {
    launch("late", 3);
    OK(cudaDeviceSynchronize() || usleep(5000));
  }
  cupti_otel_clear_span();
  for (int count = 0; count < 10; count++) OK(cudaGraphLaunch(early, stream));
  /* The new work has asked for a burst, which comes once the last has been paid for. */
  while (cupti_otel() && !stand_in_has_subscriber()) step();
  step_until_detached();
}

/* A server has a graph for each size of batch, and meets them one by one. */
SCENARIO(new_graphs_while_detached) {
  Stream *stream;
  node = stand_in_kernel("node", MILLISECOND);
  OK(cudaStreamCreate(&stream));
  step_until_detached();
  for (int count = 0; count < 20; count++) {
    OK(cudaGraphLaunch(new_graph(stream), stream) || cudaStreamSynchronize(stream));
    REQUIRE(!stand_in_has_subscriber());
  }
}

/* The kernel has been recorded before, so its launches take the hooks' fast path. */
SCENARIO(usual_launches_while_detached) {
  plain = stand_in_kernel("plain", MICROSECOND);
  OK(stand_in_launch(plain));
  step_until_detached();
  for (int count = 0; count < 1000; count++) OK(stand_in_launch(plain));
}

SCENARIO(unusual_launches_while_detached) {
  enum { TOO_MANY_THREADS = 2048 };
  Stream *stream;
  plain = stand_in_kernel("plain", MICROSECOND);
  OK(cudaStreamCreate(&stream) || stand_in_launch(plain));
  step_until_detached();
  for (int round = 0; round < 20; round++) {
    OK(cuLaunchKernel(plain, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    OK(cuLaunchKernel(plain, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
    REQUIRE(cuLaunchKernel(plain, 1, 1, 1, TOO_MANY_THREADS, 1, 1, 0, stream, NULL, NULL) == INVALID_VALUE);
  }
}

SCENARIO(fault_while_detached) {
  step_until_detached();
  stand_in_fault();
  REQUIRE(cudaDeviceSynchronize() == ILLEGAL_ADDRESS);
}

SCENARIO(shut_down_while_detached) {
  step_until_detached();
  if (cupti_otel()) cupti_otel()->shut_down();
  launch("after", 10);
  REQUIRE(!stand_in_has_subscriber());
}

static void step_for_half_a_second(void) {
  for (int count = 0; count < 250; count++) step();
}

SCENARIO(calls_past_the_hooks) {
  Kernel *hidden = stand_in_kernel("hidden", MICROSECOND);
  OK(stand_in_launch_past_hooks(hidden));
  step_for_half_a_second();
  REQUIRE(!stand_in_times_finalized());
}

SCENARIO(two_devices) {
  OK(cudaSetDevice(1) || cudaSetDevice(0));
  step_for_half_a_second();
  REQUIRE(!stand_in_times_finalized());
}

SCENARIO(open_capture) {
  Stream *stream;
  Graph *graph;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, 0));
  step_for_half_a_second();
  REQUIRE(!stand_in_times_finalized());
  OK(cudaStreamEndCapture(stream, &graph));
  step_until_detached();
}

SCENARIO(paused_once) {
  step();
  cupti_otel_pause();
  cupti_otel_resume();
  step_for_half_a_second();
  REQUIRE(!stand_in_times_finalized());
}

static void wait_long_or_capture(int number) {
  Stream *stream;
  OK(cudaStreamCreate(&stream));
  if (number == 1) {
    Kernel *slow = stand_in_kernel("slow", 2000ull * MILLISECOND);
    OK(cudaLaunchKernel(slow, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream) || cudaStreamSynchronize(stream));
    return;
  }
  usleep(200000);
  /* These take the fast path, which must leave the captured launches of the same kernel alone. */
  for (int count = 0; count < 10; count++) OK(cudaLaunchKernel(node, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
  /* CUPTI cannot come back for this, beside the other thread's wait. */
  OK(cuDevicePrimaryCtxRelease_v2(0));
  Graph *graph = new_graph(stream);
  for (int count = 0; count < 5; count++) OK(cudaGraphLaunch(graph, stream));
  sleep(2);
  /* CUPTI can come back now, and shows the graph's nodes at last. */
  bring_cupti_back();
  OK(cudaGraphLaunch(graph, stream) || cudaStreamSynchronize(stream));
}

SCENARIO(capture_beside_a_long_wait) {
  node = stand_in_kernel("node", MICROSECOND);
  OK(stand_in_launch(node));
  step_until_detached();
  on_threads(2, wait_long_or_capture);
}

SCENARIO(graph_with_a_copy_across_bursts) {
  Stream *stream;
  Graph *graph, *executable;
  char *memory;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaMalloc((void **)&memory, 16) || cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, 0));
  OK(cudaMemcpyAsync(memory, memory + 8, 8, DEVICE_TO_DEVICE, stream) || cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph, 0) || cudaGraphLaunch(executable, stream));
  step_until_detached();
  for (int count = 0; count < 4; count++) OK(cudaGraphLaunch(executable, stream));
  bring_cupti_back();
  for (int count = 0; count < 5; count++) OK(cudaGraphLaunch(executable, stream));
  OK(cudaDeviceSynchronize());
}

SCENARIO(launches_after_a_graph) {
  Stream *stream;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream) || cudaGraphLaunch(new_graph(stream), stream));
  launch("plain", 100);
  OK(cudaDeviceSynchronize());
  if (cupti_otel()) fprintf(stderr, "%lu", (unsigned long)stand_in_leaked_bytes());
}

/* Libraries release the primary context all the time, and only a reset ends it here. */
SCENARIO(context_released_in_a_capture_and_then_reset) {
  Stream *stream;
  Graph *graph;
  void *memory;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream) || cudaMalloc(&memory, 64) || cudaStreamBeginCapture(stream, 0));
  OK(cuDevicePrimaryCtxRelease_v2(0) || cudaLaunchKernel(node, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  launch("plain", 1);
  OK(cudaDeviceSynchronize() || cudaDeviceReset() || cudaMalloc(&memory, 8));
}

SCENARIO(green_context_destroyed) {
  void *memory;
  OK(cudaDeviceSynchronize() || cudaMalloc(&memory, 64) || cuGreenCtxDestroy(1) || cudaMalloc(&memory, 8));
}

SCENARIO(host_functions_and_frees_in_a_capture) {
  Stream *stream;
  Graph *graph;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, 0));
  OK(cuLaunchHostFunc(stream, free, NULL) || cuMemFreeAsync(NULL, stream) || cudaStreamEndCapture(stream, &graph));
  OK(cuLaunchHostFunc(stream, free, NULL) || cuMemFreeAsync(NULL, stream));
}

SCENARIO(graph_in_a_constructor) {
  launch("plain", 1);
  REQUIRE(dlopen(getenv("PLUGIN"), RTLD_NOW));
  OK(cudaDeviceSynchronize());
}

SCENARIO(changed_before_its_first_launch) {
  Stream *stream;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream));
  Graph *graph = new_graph(stream);
  OK(cuGraphExecUpdate_v2(graph, new_graph(stream), NULL));
  for (int count = 0; count < 4; count++) OK(cudaGraphLaunch(graph, stream));
}

SCENARIO(never_attached) {
  Stream *stream;
  node = stand_in_kernel("node", MICROSECOND);
  OK(cudaStreamCreate(&stream) || cudaGraphLaunch(new_graph(stream), stream));
  launch("plain", 100);
  REQUIRE(!stand_in_has_subscriber() && !stand_in_times_finalized());
}

/* The hooks stand in front of `dlsym`, which must go on meaning the same to each caller. */
SCENARIO(look_ups) {
  REQUIRE(dlsym(RTLD_NEXT, "scenario_look_ups") == NULL && dlerror());
  REQUIRE(dlsym(RTLD_DEFAULT, "scenario_look_ups") == (void *)scenario_look_ups && !dlerror());
  /* The hooks come after this program, so `RTLD_NEXT` would miss them only if they seemed to be its caller. */
  REQUIRE(dlsym(RTLD_NEXT, "cupti_otel_hooks_cover") == dlsym(RTLD_DEFAULT, "cupti_otel_hooks_cover"));
  /* The hooks export this name, and the stand-in lacks it. */
  REQUIRE(dlsym(RTLD_DEFAULT, "cuMemcpyAtoA_v2") == NULL && dlerror());
  launch("plain", 1);
}
