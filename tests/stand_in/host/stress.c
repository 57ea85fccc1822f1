/* Threads that launch, mark, fork and switch at random until the process ends, all as STRESS_SEED decides. */
#include "host.h"

#include <sys/wait.h>

#include "nvtx.h"

enum { RETURN, EXIT_FROM_THREAD, EXIT_AT_ONCE, ENDINGS };

static Nvtx nvtx;
static Kernel *kernel;
static Graph *graph;
static _Atomic int is_ending, children;
static _Thread_local uint64_t random_state;

static unsigned below(unsigned bound) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 33) % bound;
}

static void mark(void) {
  enter_span(1 + below(4));
  nvtx.push_a("marked");
  nvtx.pop();
}

static void use_all_but_cuda(void) {
  mark();
  cupti_otel_pause();
  cupti_otel_resume();
}

static void use_cuda(void) {
  mark();
  launch("in_child", 2);
}

static void in_child(void (*work)(void)) {
  int status;
  children++;
  pid_t child = fork();
  if (!child) {
    alarm(45);
    work();
    /* Had the parent begun to exit, libc's own lock could be held. */
    if (is_ending || below(2)) _exit(0);
    exit(0);
  }
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  children--;
}

static void *launch_once(void *unused) {
  OK(stand_in_launch(kernel));
  return unused;
}

static void *act_for_ever(void *seed) {
  random_state = (uintptr_t)seed;
  for (pthread_t thread;; usleep(below(1000))) switch (below(16)) {
      case 0: nvtx.push_a("pushed"); break;
      case 1: nvtx.pop(); break;
      case 2: nvtx.end(nvtx.start_a("started")); break;
      case 3: mark(); break;
      case 4: cupti_otel_pause(); break;
      case 5:
      case 6: cupti_otel_resume(); break;
      case 7: OK(cudaDeviceSynchronize()); break;
      case 8:
        if (!is_ending) in_child(use_all_but_cuda);
        break;
      case 9:
        OK(pthread_create(&thread, NULL, launch_once, NULL));
        OK(pthread_join(thread, NULL));
        break;
      case 10:
        if (graph) OK(cudaGraphLaunch(graph, NULL));
        break;
      default: launch_once(NULL);
    }
  return NULL;
}

static void take_locks(void) {
  nvtx.register_a(NULL, "registered");
  cupti_otel_resume();
}

static void *take_locks_for_ever(void *unused) {
  for (;;) take_locks();
  return unused;
}

SCENARIO(fork_while_locks_are_held) {
  pthread_t thread;
  nvtx = load_nvtx();
  take_locks();
  OK(pthread_create(&thread, NULL, take_locks_for_ever, NULL));
  for (int count = 0; count < 50; count++) in_child(take_locks);
}

static void exit_with(int status) { exit(40 + status); }

SCENARIO(stress) {
  random_state = strtoull(getenv("STRESS_SEED"), NULL, 10) * 0x9e3779b97f4a7c15u;
  nvtx = load_nvtx();
  kernel = stand_in_kernel("add", 10 * MICROSECOND);
  cupti_otel();
  if (below(2)) mark();
  if (!below(4)) in_child(use_cuda);
  /* Otherwise the threads race to start CUDA, and fork while it starts. */
  if (below(2)) graph = capture_graph();
  unsigned threads = 1 + below(6), ending = below(ENDINGS), micros = below(1000 << below(10));
  printf("%u threads, ending %u after %u µs\n", threads, ending, micros);
  for (pthread_t thread; threads--;) OK(pthread_create(&thread, NULL, act_for_ever, (void *)(uintptr_t)below(~0u)));
  usleep(micros);
  is_ending = 1;
  /* A child that hangs must not go unseen. */
  while (children) usleep(100);
  if (ending == EXIT_FROM_THREAD) on_threads(1, exit_with);
  if (ending == EXIT_AT_ONCE) _exit(5);
}
