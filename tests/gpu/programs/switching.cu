// Four threads that capture, instantiate, update, replay and destroy graphs, and in between launch plain kernels and
// perhaps a graph with a conditional node. Each kernel counts itself, so a lost or doubled one changes the result.
// Usage: switching SECONDS [conditional]
#include <cuda_runtime.h>
#include <execinfo.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call) \
  if (cudaError_t error = call) fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(error)), _Exit(1)

using Count = unsigned long long;

__global__ void node(Count *total, int amount) { *total += amount; }
__global__ void plain(Count *total) { *total += 1; }
__global__ void loop_body(Count *total, cudaGraphConditionalHandle again) {
  cudaGraphSetConditional(again, ++*total % 4 != 0);
}

constexpr int THREADS = 4, REPLAYS = 12;
std::atomic<long> nodes, plains, loops;

cudaGraph_t capture(cudaStream_t stream, Count *total, int kernels, int amount) {
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  for (int index = 0; index < kernels; index++) node<<<1, 1, 0, stream>>>(total, amount);
  CHECK(cudaMemcpyAsync(total + 1, total, sizeof *total, cudaMemcpyDeviceToDevice, stream));
  CHECK(cudaMemsetAsync(total + 2, 0, sizeof *total, stream));
  CHECK(cudaStreamEndCapture(stream, &graph));
  return graph;
}

// A loop that runs until the total is a multiple of four.
cudaGraphExec_t conditional(Count *total) {
  cudaGraph_t graph;
  cudaGraphNode_t added;
  cudaGraphConditionalHandle again;
  CHECK(cudaGraphCreate(&graph, 0));
  CHECK(cudaGraphConditionalHandleCreate(&again, graph, 1, cudaGraphCondAssignDefault));
  cudaGraphNodeParams loop = {cudaGraphNodeTypeConditional};
  loop.conditional.handle = again, loop.conditional.type = cudaGraphCondTypeWhile, loop.conditional.size = 1;
  CHECK(cudaGraphAddNode(&added, graph, nullptr, nullptr, 0, &loop));
  void *arguments[] = {&total, &again};
  cudaKernelNodeParams body = {reinterpret_cast<void *>(loop_body), 1, 1, 0, arguments, nullptr};
  CHECK(cudaGraphAddKernelNode(&added, loop.conditional.phGraph_out[0], nullptr, 0, &body));
  cudaGraphExec_t executable;
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  return executable;
}

void work(double seconds, Count *total, cudaGraphExec_t loop) {
  cudaStream_t stream;
  Count expected = 0, found;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(cudaMemsetAsync(total, 0, sizeof *total, stream));
  auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (int round = 0; std::chrono::steady_clock::now() < end; round++) {
    int kernels = 3 + round % 7, amount = 1;
    cudaGraph_t graph = capture(stream, total, kernels, amount);
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiate(&executable, graph, 0));
    for (int replay = 0; replay < REPLAYS; replay++) {
      if (replay == REPLAYS / 2) {
        cudaGraphExecUpdateResultInfo outcome;
        cudaGraph_t changed = capture(stream, total, kernels, amount = 2);
        CHECK(cudaGraphExecUpdate(executable, changed, &outcome));
        CHECK(cudaGraphDestroy(changed));
      }
      if (replay % 4 == 1) CHECK(cudaStreamSynchronize(stream));
      plain<<<1, 1, 0, stream>>>(total);
      expected++, plains++;
      if (loop && replay % 4 == 2) {
        CHECK(cudaGraphLaunch(loop, stream));
        loops += 4 - expected % 4, expected += 4 - expected % 4;
      }
      CHECK(cudaGraphLaunch(executable, stream));
      expected += kernels * amount, nodes += kernels;
    }
    // While its last replay still runs.
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
  }
  CHECK(cudaMemcpyAsync(&found, total, sizeof found, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamSynchronize(stream));
  if (found != expected) fprintf(stderr, "the total is %llu and not %llu\n", found, expected), _Exit(1);
}

// A rare crash must say whose it is: ours, CUPTI's or the driver's.
void print_stack_at_a_crash() {
  static void *frames[64];
  // The first backtrace loads the unwinder, which a signal handler must not do.
  backtrace(frames, 1);
  struct sigaction action = {};
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int number) { backtrace_symbols_fd(frames, backtrace(frames, 64), STDERR_FILENO), raise(number); };
  for (int number : {SIGSEGV, SIGBUS, SIGABRT}) sigaction(number, &action, nullptr);
}

int main(int count, char **arguments) {
  print_stack_at_a_crash();
  Count *totals[THREADS];
  for (auto &total : totals) CHECK(cudaMalloc(&total, 3 * sizeof(Count)));
  // For one thread only: with one for each, this program fails on driver 580 even untraced.
  cudaGraphExec_t loop = count > 2 ? conditional(totals[0]) : nullptr;
  std::vector<std::thread> threads;
  for (int index = 0; index < THREADS; index++)
    threads.emplace_back(work, atof(arguments[1]), totals[index], index == 0 ? loop : nullptr);
  for (auto &thread : threads) thread.join();
  printf("node=%ld plain=%ld loop_body=%ld\n", nodes.load(), plains.load(), loops.load());
}
