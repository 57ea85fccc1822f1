/* The ways in which a process forks and ends. */
#include "host.h"

#include <signal.h>
#include <sys/wait.h>

#include "nvtx.h"

static void in_child(void (*work)(void)) {
  int status;
  pid_t child = fork();
  if (!child) {
    work();
    exit(0);
  }
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static Nvtx nvtx;

static void use_everything_in_vain(void) {
  nvtx.push_a("in child");
  enter_span(1);
  REQUIRE(stand_in_launch(stand_in_kernel("in_child", 1)) == NOT_INITIALIZED);
  nvtx.pop();
  cupti_otel_pause();
  flush();
}

SCENARIO(fork_after_start) {
  nvtx = load_nvtx();
  for (int count = 0; count < 20; count++) {
    launch("add", 1);
    in_child(use_everything_in_vain);
  }
  OK(cudaDeviceSynchronize());
}

static void launch_in_range(void) {
  nvtx.push_a("work");
  launch("add", 2);
  nvtx.pop();
  OK(cudaDeviceSynchronize());
}

SCENARIO(fork_before_start) {
  nvtx = load_nvtx();
  nvtx.push_a("setup");
  nvtx.pop();
  in_child(launch_in_range);
  in_child(launch_in_range);
  launch_in_range();
}

static void launch_and_exit(int number) {
  launch("add", 3);
  OK(cudaDeviceSynchronize());
  exit(number + 40);
}

SCENARIO(exit_from_thread) { on_threads(1, launch_and_exit); }

SCENARIO(exit_with_kernel_running) {
  launch("finished", 1);
  OK(cudaDeviceSynchronize());
  OK(stand_in_launch(stand_in_kernel("running", 600000ull * MILLISECOND)));
}

static void *launch_for_ever(void *kernel) {
  for (;; usleep(50)) OK(stand_in_launch(kernel));
}

SCENARIO(exit_while_launching) {
  pthread_t thread;
  launch("first", 1);
  for (int count = 0; count < 4; count++) OK(pthread_create(&thread, NULL, launch_for_ever, stand_in_kernel("add", 1)));
  usleep(50000);
}

static void clean_up(void) {
  nvtx.push_a("clean up");
  enter_span(1);
  launch("late", 1);
  nvtx.pop();
  cupti_otel_pause();
}

SCENARIO(cuda_in_exit_handler) {
  nvtx = load_nvtx();
  atexit(clean_up);
  launch("add", 3);
  OK(cudaDeviceSynchronize());
}

SCENARIO(exit_with_flush_stuck) {
  launch("add", 3);
  stand_in_hang("cuptiActivityFlushAll");
}

SCENARIO(killed) {
  launch("add", 3);
  wait_for_test();
  raise(SIGKILL);
}

SCENARIO(exit_at_once) {
  launch("add", 3);
  wait_for_test();
  _exit(5);
}
